"""Estimate each power supply's readback offset and resolution from observations. No I/O."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from beamtwin.config.schema import Config
from beamtwin.config.variables import Input, Tune

HISTORY_LENGTH = 9  # setpoints per knob; a resolution estimate expires when its move leaves the history
MISMATCH_FACTOR = 4.0  # ratio between a move and its readback change above which the supply did not follow
SIGNIFICANCE_SIGMAS = 5.0  # in standard deviations of an observation's readback


@dataclass
class _SetpointStatistics:
    """The observations of a knob at one setpoint."""

    setpoint: float
    offset: float = 0.0  # the mean of readback - setpoint
    squared_deviation_sum: float = 0.0
    count: int = 0

    def add_offset(self, offset: float) -> None:
        """Update the mean and the sum of squared deviations with `offset` (Welford's algorithm)."""
        self.count += 1
        deviation = offset - self.offset
        self.offset += deviation / self.count
        self.squared_deviation_sum += deviation * (offset - self.offset)


class _SupplyHistory:
    """The readback statistics of one supply at its recent setpoints."""

    def __init__(self, spec: Input, tune: Tune) -> None:
        self._spec = spec
        self._tune = tune
        self.history: deque[_SetpointStatistics] = deque(maxlen=HISTORY_LENGTH)

    def add_observation(self, setpoint: float, readback: float) -> None:
        """Add the offset of `readback` from `setpoint`, or clear the history if it exceeds the tolerance."""
        if not self._spec.is_close(readback, setpoint):  # switched off, or ramping
            self.history.clear()
            return
        if not self.history or self.history[-1].setpoint != setpoint:
            self.history.append(_SetpointStatistics(setpoint))
        self.history[-1].add_offset(self._spec.compute_difference(readback, setpoint))

    def estimate_resolution(self) -> float:
        """Return the supply's quantisation step as estimated from the recent moves, or 0 if none is detected."""
        history = list(self.history)
        degrees_of_freedom = sum(statistics.count - 1 for statistics in history)
        variance = sum(statistics.squared_deviation_sum for statistics in history) / max(degrees_of_freedom, 1)
        min_change = SIGNIFICANCE_SIGMAS * math.sqrt(variance)
        estimate = 0.0
        upper_bound = self._tune.max_resolution
        for previous, current in pairwise(history):
            move = self._spec.compute_difference(current.setpoint, previous.setpoint)
            response = abs(move + current.offset - previous.offset)
            if max(abs(move), response) <= min_change:
                continue
            if abs(move) > MISMATCH_FACTOR * response:
                estimate = max(estimate, MISMATCH_FACTOR * abs(move))
            elif response > min_change:  # at least one step
                upper_bound = min(upper_bound, response)
                estimate = max(estimate, response if response > MISMATCH_FACTOR * abs(move) else 0.0)
            # A supply with a coarser step could not arrive within its tolerance.
            upper_bound = min(upper_bound, 2 * self._spec.get_tolerance(current.setpoint))
        return min(estimate, upper_bound)


class SupplyEstimator:
    """An estimator of the readback offset and the resolution of each knob that has a readback."""

    def __init__(self, config: Config) -> None:
        self._supplies = {
            name: _SupplyHistory(config.inputs[name], tune)
            for name, tune in config.knobs.items()
            if config.inputs[name].readback
        }
        self.readback_offsets: dict[str, float] = {}  # readback - setpoint, at the last observed setpoints
        self.resolutions: dict[str, float] = {}  # only supplies that did not follow a recent move

    def add_observation(self, setpoints: Mapping[str, float], inputs: Mapping[str, float]) -> None:
        """Update the estimates from one observation's `setpoints` and its mean readbacks `inputs`."""
        self.readback_offsets = {}
        self.resolutions = {}
        for name, supply in self._supplies.items():
            supply.add_observation(setpoints[name], inputs[name])
            if supply.history:
                self.readback_offsets[name] = supply.history[-1].offset
            if resolution := supply.estimate_resolution():
                self.resolutions[name] = resolution
