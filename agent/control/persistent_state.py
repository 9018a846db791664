"""Control state that is derived entirely from journal entries, and therefore survives a restart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from beamtwin.agent.snapshot import Settings
from beamtwin.storage.journal_entry import EntryKind, JournalEntry, JournalError

from .commands import CommandRefusedError
from .knob_bounds import KnobState
from .move_history import MoveHistory
from .overrides import GoalOverrides
from .requests import JournalRequest, Steps


@dataclass
class MoveRecord:
    """An accepted proposal's effect on the machine."""

    proposal_id: int
    start_setpoints: Settings  # includes every knob
    start_guard_values: Settings
    # By knob: one value, or two if it is unknown whether the last put took effect.
    end_setpoints: dict[str, list[float]] = field(default_factory=dict)


def has_moved(end_setpoints: list[float], start_setpoint: float) -> bool:
    """Return whether any of a knob's possible `end_setpoints` differs from `start_setpoint`."""
    return set(end_setpoints) != {start_setpoint}


class PersistentState:
    """The switches, proposal IDs and move history, rebuilt by replaying the journal `entries`."""

    def __init__(self, entries: Iterable[JournalEntry] = ()) -> None:
        self.last_proposal_id = 0
        self.is_enabled = True
        self.loss_message: str | None = None  # from a loss of stored state until an operator enables writes
        self.locks: frozenset[str] = frozenset()
        self.auto_propose: bool | None = None  # None until an operator sets it
        self.goal_overrides: GoalOverrides = {}
        self.proposal_starts: dict[int, Settings] = {}  # start setpoints by proposal ID
        self._anchors: Settings = {}  # setpoints at the start of tuning: the centres of the windows
        self.last_setpoints: dict[str, list[float]] = {}  # each knob's possible setpoints after the agent's last put
        self.undoable_move: MoveRecord | None = None
        self.unfinished_intent: JournalEntry | None = None  # an intent with no outcome
        self.move_history = MoveHistory()
        for entry in entries:
            self.apply_entry(entry)

    @property
    def switches(self) -> dict[str, Any]:
        return {
            "enabled": self.is_enabled,
            "locks": sorted(self.locks),
            "auto": self.auto_propose,
            "aims": self.goal_overrides,
        }

    def get_anchors(self, knobs: Mapping[str, KnobState]) -> dict[str, float]:
        """Return the setpoint of each of `knobs` at the start of tuning. An external move resets a knob's anchor."""
        return {
            name: self._anchors[name]
            if any(knob.spec.is_close(knob.setpoint, value) for value in self.last_setpoints.get(name, ()))
            else knob.setpoint
            for name, knob in knobs.items()
        }

    def commit_entry(self, entry: JournalEntry) -> Steps[None]:
        """Journal `entry` and then apply it. Raise `CommandRefusedError` if the write fails."""
        try:
            yield JournalRequest(entry)
        except JournalError as error:
            raise CommandRefusedError(f"the journal cannot be written ({error})") from error
        self.apply_entry(entry)

    def log_entry(self, entry: JournalEntry) -> Steps[None]:
        """Apply `entry` and then journal it, ignoring a write failure. Use for events that have already happened."""
        self.apply_entry(entry)
        with suppress(JournalError):
            yield JournalRequest(entry)

    def apply_entry(self, entry: JournalEntry) -> None:
        """Update the state from `entry` without writing it."""
        details = entry.details
        self.last_proposal_id = max(self.last_proposal_id, entry.last_proposal_id)
        self.move_history.apply_entry(entry)
        if entry.kind == EntryKind.SWITCH:
            self._apply_switches(entry)
        elif entry.kind == EntryKind.PROPOSAL and entry.proposal:
            self.proposal_starts[entry.proposal] = details["start"]
        elif entry.kind == EntryKind.INTENT:
            self.unfinished_intent = entry
            self._anchors = details["anchors"]
            self.last_setpoints = {knob: [value] for knob, value in details["start"].items()}
        elif entry.kind == EntryKind.WRITE:
            self.last_setpoints = self.last_setpoints | {
                knob: [self.last_setpoints[knob][-1], value] for knob, value in details["values"].items()
            }
        elif entry.kind == EntryKind.OUTCOME and self.unfinished_intent:
            self._apply_outcome(self.unfinished_intent, entry)

    def _apply_switches(self, entry: JournalEntry) -> None:
        details = entry.details
        self.is_enabled = details["enabled"]
        self.locks = frozenset(details["locks"])
        self.auto_propose = details.get("auto")
        self.goal_overrides = details.get("aims", {})
        if self.is_enabled:
            self.loss_message = None
        elif details.get("lost"):  # the last move in the journal may not be the last one that was made
            self.loss_message = entry.text
            self.undoable_move = None
            self.unfinished_intent = None

    def _apply_outcome(self, intent: JournalEntry, outcome: JournalEntry) -> None:
        self.unfinished_intent = None
        self.last_setpoints = outcome.details["left"]
        if outcome.details["back"]:
            self.undoable_move = None
        elif outcome.details["moved"] and intent.proposal:
            partly_undone_move = self.undoable_move if intent.details["undo"] else None
            move = partly_undone_move or MoveRecord(
                intent.proposal, intent.details["start"], intent.details["measured"]
            )
            self.undoable_move = MoveRecord(
                move.proposal_id, move.start_setpoints, move.start_guard_values, self.last_setpoints
            )
