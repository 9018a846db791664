"""The readings that show how a PV behaves while the settings are constant."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.signal_rules import HISTORY_LENGTH


class RestSamples:
    """A PV's latest events within steady-state segments, joined as if there had been no moves between them.

    A segment's events count from the first that repeats or reverses, which excludes the end of a ramp. The
    changes of a phase are wrapped to ±`period` / 2.
    """

    def __init__(self, period: float | None = None) -> None:
        self._period = period
        self._samples = deque[tuple[float, float]](maxlen=HISTORY_LENGTH)  # (interval, change of value)
        self.sample_count = 0  # including those that have left the history
        self.last_interval = 0.0  # s, between the latest two events that shared a segment
        self._previous_interval = 0.0
        self._segment_id: float | None = None
        self._time = -math.inf
        self._value = math.nan
        self._change = math.nan
        self._has_reversed = False

    def add_event(self, time: float, value: float, segment_id: float | None) -> None:
        """Record `value` at `time` (s, on any one clock) in the segment `segment_id`, which is None during a move."""
        change = math.remainder(value - self._value, self._period) if self._period else value - self._value
        self._previous_interval = self.last_interval
        if segment_id is not None and segment_id == self._segment_id and time > self._time and math.isfinite(change):
            self.last_interval = time - self._time
            self._has_reversed = self._has_reversed or change == 0 or change * self._change < 0
            if self._has_reversed:
                self._samples.append((self.last_interval, change))
                self.sample_count += 1
            self._change = change
        else:
            self._has_reversed = False
            self._change = math.nan
        self._segment_id = segment_id
        self._time = time
        if math.isfinite(value):
            self._value = value
        else:
            self._segment_id = None

    def retract_event(self) -> None:
        """Forget the latest event, and end its segment."""
        if self._has_reversed:
            self._samples.pop()
            self.sample_count -= 1
        self.last_interval = self._previous_interval
        self._has_reversed = False
        self._segment_id = None

    @property
    def intervals(self) -> FloatArray:
        return np.array([interval for interval, _ in self._samples])

    @property
    def values(self) -> FloatArray:
        """The accumulated changes, shifted to end at the latest value."""
        totals = np.cumsum([change for _, change in self._samples])
        return np.asarray(totals - totals[-1:] + self._value)
