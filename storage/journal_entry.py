"""The types of journal entries."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

MAX_NAME_LENGTH = 100


class EntryKind(StrEnum):
    """The kind of a journal entry. Each comment lists the stored keys of its `details`."""

    COMMAND = "command"  # verb, value, variable
    REFUSAL = "refusal"  # as for COMMAND
    # start, settings, inputs, present, expected, sigma, model, gains, shares, probe, doubt, run, context
    PROPOSAL = "proposal"
    INTENT = "intent"  # undo, start, target, measured, anchors
    WRITE = "write"  # values, resolutions (if changed); on disk before they are put
    OUTCOME = "outcome"  # state, left, results, moved, back, unsent, resolutions
    SWITCH = "switch"  # enabled, locks, auto, aims; of a recovery also last_proposal, lost
    # "start" has only measured values, and "gains" only the objectives in it
    RESULT = "result"  # settings, start, measured, gains, expected, sigma, promised
    NOTE = "note"  # state
    MODEL = "model"  # promoted, highest; of a promotion also forced, comparison
    SWAP = "swap"  # serving


@dataclass(frozen=True)
class ClientIdentity:
    """The sender of a command. `address` comes from the connection; `user` and `host` are unauthenticated."""

    user: str = ""
    host: str = ""
    address: str = ""

    def __post_init__(self) -> None:
        """Truncate and sanitize `user` and `host`, since they reach logs, terminals and screens."""
        for name in ("user", "host"):
            value = getattr(self, name)[:MAX_NAME_LENGTH]
            sanitized = "".join(character if character.isprintable() else "?" for character in value)
            object.__setattr__(self, name, sanitized)


@dataclass(frozen=True)
class JournalEntry:
    """One record of the journal. `proposal` is the ID of the proposal that it belongs to, if any."""

    kind: EntryKind
    text: str = ""
    proposal: int | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    client: ClientIdentity = field(default_factory=ClientIdentity)
    time: float = 0.0  # Unix time, set by the journal

    @property
    def last_proposal_id(self) -> int:
        """The highest proposal ID that this entry shows to be in use, or 0."""
        proposal_id: int = (self.proposal or 0) if self.kind == EntryKind.PROPOSAL else 0
        return max(proposal_id, int(self.details.get("last_proposal", 0)))


class JournalError(Exception):
    """The journal cannot be opened, or an entry was not written to disk."""
