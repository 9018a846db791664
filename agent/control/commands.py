"""Protocol-independent commands and the allowlist of operators."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import ip_address

from beamtwin.agent.snapshot import MachineSnapshot
from beamtwin.config.pvs import CommandName
from beamtwin.storage.journal_entry import ClientIdentity

# Displays put 0 to these when the button is released.
BUTTON_VERBS = (
    CommandName.PROPOSE,
    CommandName.REJECT,
    CommandName.ABORT,
    CommandName.RESET,
    CommandName.RUN,
    CommandName.CHOOSE,
)
ID_VERBS = (CommandName.ACCEPT, CommandName.UNDO, CommandName.RESTORE)
INTEGER_VERBS = (CommandName.RUN, CommandName.CHOOSE)
SWITCH_VERBS = (CommandName.ENABLE, CommandName.LOCK, CommandName.AUTO)
GOAL_VERBS = (CommandName.WEIGHT, CommandName.TARGET, CommandName.MIN, CommandName.MAX)


class CommandRefusedError(Exception):
    """A command was refused. The message gives the client the reason."""


def require_readable(names: Iterable[str], snapshot: MachineSnapshot) -> None:
    """Raise `CommandRefusedError` if any of the variables `names` has a fault in `snapshot`."""
    for name in names:
        if name in snapshot.faults:
            raise CommandRefusedError(f"{name}: {snapshot.faults[name]}")


@dataclass(frozen=True)
class Command:
    """A client's put to a command PV."""

    verb: CommandName
    value: float
    client: ClientIdentity
    variable: str | None = None  # for a verb that has a PV per variable

    def validate_value(self) -> None:
        """Raise `CommandRefusedError` unless `value` has the type that `verb` takes."""
        if self.verb in (*ID_VERBS, *INTEGER_VERBS):
            if not (math.isfinite(self.value) and self.value == int(self.value)):
                raise CommandRefusedError("put a proposal's ID" if self.verb in ID_VERBS else "put an integer")
        elif self.verb not in GOAL_VERBS and self.value not in (0, 1):
            raise CommandRefusedError("put 1" if self.verb in BUTTON_VERBS else "put 0 or 1")

    def __str__(self) -> str:
        verb = f"{self.verb} {self.variable}" if self.variable else self.verb
        return f"{verb} {self.value:.12g} by {self.client.user}@{self.client.address}"


class OperatorAllowlist:
    """Allowed (user, IP address) pairs; a user of None matches any. The host name that a client claims is ignored."""

    def __init__(self, allowed: Iterable[tuple[str | None, str]]) -> None:
        self._allowed = {(user, normalize_address(address)) for user, address in allowed}

    def __contains__(self, client: ClientIdentity) -> bool:
        address = normalize_address(client.address)
        return (client.user, address) in self._allowed or (None, address) in self._allowed


def normalize_address(address: str) -> str:
    """Return the canonical form of `address`: a dual-stack socket reports 127.0.0.1 as ::ffff:127.0.0.1."""
    try:
        parsed_address = ip_address(address)
    except ValueError:
        return address
    return str(getattr(parsed_address, "ipv4_mapped", None) or parsed_address)
