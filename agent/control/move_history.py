"""What the journal shows about past moves: their contexts, the records' rounding, and competing clients. No I/O."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from beamtwin.agent.snapshot import Settings
from beamtwin.config.variables import Input
from beamtwin.storage.journal_entry import EntryKind, JournalEntry

CONTENTION_MOVE_COUNT = 6  # of a knob's latest moves, among which reversals are counted
MIN_REVERSAL_COUNT = 2  # a single one is an ordinary manual correction
MIN_REVERSAL_FRACTION = 0.2  # of the move; a smaller change is a trim


class MoveHistory:
    """The part of the persistent state that describes past moves. Each detail that it uses is optional."""

    def __init__(self) -> None:
        self.contexts: dict[int, str] = {}  # by proposal ID; omitted if there was none, or it was not journalled
        self.last_inputs: Settings = {}  # at the last proposal
        self.resolutions: Settings = {}  # of the setpoint records that round
        self._start_setpoints: Settings = {}  # of the last intent
        self._is_undo = False
        self._end_setpoints: Settings = {}  # of the last outcome
        # By knob, for each of its latest moves: the start, the end, and the setpoint at the agent's next move.
        self._moves: dict[str, deque[list[float]]] = defaultdict(lambda: deque(maxlen=CONTENTION_MOVE_COUNT))

    def apply_entry(self, entry: JournalEntry) -> None:
        """Update the history from `entry`."""
        details = entry.details
        if entry.kind in (EntryKind.WRITE, EntryKind.OUTCOME):
            self.resolutions = details.get("resolutions", self.resolutions)
        if entry.kind == EntryKind.PROPOSAL and entry.proposal:
            self.last_inputs = details.get("inputs", {})
            if context := details.get("context"):
                self.contexts[entry.proposal] = context
        elif entry.kind == EntryKind.INTENT:
            self._start_setpoints = details["start"]
            self._is_undo = details["undo"]
            for name in self._start_setpoints.keys() & self._end_setpoints.keys():
                if moves := self._moves[name]:
                    moves[-1][2] += self._start_setpoints[name] - self._end_setpoints[name]
        elif entry.kind == EntryKind.OUTCOME:
            self._end_setpoints = {name: values[0] for name, values in details["left"].items()}
            for name in self._start_setpoints.keys() & self._end_setpoints.keys():
                if (end := self._end_setpoints[name]) != (start := self._start_setpoints[name]):
                    self._moves[name].append([end if self._is_undo else start, end, end])

    def list_contested_knobs(self, inputs: Mapping[str, Input], setpoints: Settings) -> list[str]:
        """Return the knobs, now at `setpoints`, whose latest moves another client has repeatedly reversed."""
        contested_knobs = []
        for name, setpoint in setpoints.items():
            moves = [list(move) for move in self._moves.get(name, ())]
            if moves and name in self._end_setpoints:
                moves[-1][2] += setpoint - self._end_setpoints[name]
            if sum(_is_reversal(inputs[name], move) for move in moves) >= MIN_REVERSAL_COUNT:
                contested_knobs.append(name)
        return contested_knobs


def _is_reversal(spec: Input, move: Sequence[float]) -> bool:
    start, end, later_setpoint = move
    change = spec.compute_difference(end, start)
    return bool(change) and spec.compute_difference(end, later_setpoint) / change >= MIN_REVERSAL_FRACTION
