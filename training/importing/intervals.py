"""Sets of time intervals, and a prioritized lookup over several such sets."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from beamtwin.config.array_types import BoolArray, IndexArray
from beamtwin.training.readers.series import Seconds


class IntervalSet:
    """Half-open intervals [start, end) in Unix s, which may overlap."""

    def __init__(self, starts: Seconds, ends: Seconds) -> None:
        is_nonempty = starts < ends
        self.starts = np.sort(starts[is_nonempty])
        self.ends = np.sort(ends[is_nonempty])

    @classmethod
    def from_open_bounds(cls, starts: Seconds, ends: Seconds) -> IntervalSet:
        """Return the open intervals (`starts`, `ends`)."""
        return cls(np.nextafter(starts, np.inf), ends)

    @classmethod
    def from_states(cls, times: Seconds, states: BoolArray) -> IntervalSet:
        """Return the intervals in which `states` is true. Each state lasts from its entry in `times` to the next."""
        bounds = np.append(times, np.inf)[np.diff(states, prepend=False, append=False)]
        return cls(bounds[::2], bounds[1::2])

    def contains(self, times: Seconds) -> BoolArray:
        """Return whether each of `times` is in any interval."""
        return np.searchsorted(self.starts, times, "right") > np.searchsorted(self.ends, times, "right")


class ReasonTimeline:
    """A precomputed step function from time to reason code, so that a reading costs one lookup for any PV count."""

    def __init__(self, coded_intervals: Iterable[tuple[IntervalSet, int]]) -> None:
        """Merge `coded_intervals`. Where they overlap, the earliest in the sequence takes precedence."""
        nonempty = [(intervals, code) for intervals, code in coded_intervals if len(intervals.starts)]
        bounds = (edges for intervals, _ in nonempty for edges in (intervals.starts, intervals.ends))
        self._bounds = np.unique(np.concatenate([[-np.inf], *bounds]))
        self._codes = np.zeros(len(self._bounds), np.intp)
        for intervals, code in reversed(nonempty):
            self._codes[intervals.contains(self._bounds)] = code

    def get_codes(self, times: Seconds) -> IndexArray:
        """Return the code at each of `times`, or 0 outside all intervals."""
        return self._codes[np.searchsorted(self._bounds, times, "right") - 1]
