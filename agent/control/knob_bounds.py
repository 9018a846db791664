"""The intervals within which a knob may move."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from beamtwin.agent.snapshot import MachineSnapshot
from beamtwin.config.grid import FLOAT32_ROUNDING, FLOAT64_ROUNDING, round_to_float32
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input, Tune

Interval = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
MAX_READBACK_INTERVAL_SECONDS = 20.0  # a longer one is a pause, not a scan period


def clip_to_interval(value: float, interval: Interval) -> float:
    """Return `value` clipped to `interval`."""
    return min(max(value, interval[0]), interval[1])


def intersect_intervals(current_value: float, *intervals: Interval) -> Interval:
    """Return the intersection of `intervals`, after extending each to contain `current_value`."""
    return (
        max(min(low, current_value) for low, _ in intervals),
        min(max(high, current_value) for _, high in intervals),
    )


def is_same_setpoint(spec: Input, value: float, reference: float) -> bool:
    """Return whether the setpoint `value` is `reference`, or is that number in a single-precision record."""
    difference = spec.compute_difference(value, reference)
    rounding = FLOAT64_ROUNDING * max(abs(value), spec.span)
    return abs(difference) <= rounding or round_to_float32(value - difference) == value


def get_readback_timeout(name: str, tune: Tune, snapshot: MachineSnapshot) -> float:
    """Return the seconds to wait for the readback of the knob `name`: its `timeout`, and one update interval."""
    return tune.readback_timeout + min(snapshot.input_intervals.get(name, 0.0), MAX_READBACK_INTERVAL_SECONDS)


@dataclass(frozen=True)
class KnobState:
    """A knob's limits, setpoint and readback at one instant. A position is a setpoint with its phase unwrapped."""

    spec: Input
    tune: Tune
    setpoint: float
    readback: float
    drive_limits: Interval

    @property
    def _limits(self) -> Interval:
        return max(self.tune.limits[0], self.drive_limits[0]), min(self.tune.limits[1], self.drive_limits[1])

    @property
    def _spans_full_period(self) -> bool:
        return self._limits[1] - self._limits[0] >= (self.spec.period or math.inf)

    @property
    def is_outside_drive_limits(self) -> bool:
        return clip_to_interval(self.setpoint, self.drive_limits) != self.setpoint

    @property
    def hard_bounds(self) -> Interval:
        """The allowed positions. A knob outside its configured limits may move only toward them."""
        if self.is_outside_drive_limits:
            return self.setpoint, self.setpoint  # the record would clamp any put, causing a jump with no rate limit
        return (
            UNBOUNDED
            if self._spans_full_period
            else intersect_intervals(self.setpoint, self.tune.limits, self.drive_limits)
        )

    @property
    def step_size(self) -> float:
        """`max_step` less the approach overshoot, which counts in both directions because an undo may need it."""
        return self.tune.max_step - abs(self.tune.approach_offset)

    @property
    def step_bounds(self) -> Interval:
        return self._get_bounds_within(self.step_size)

    def _get_bounds_within(self, distance: float) -> Interval:
        return intersect_intervals(
            self.setpoint, self.hard_bounds, (self.setpoint - distance, self.setpoint + distance)
        )

    def get_proposal_bounds(self, anchor: float, step_fraction: float = 1.0) -> Interval:
        """Return the bounds of `step_fraction` of a step, in the window around `anchor`, with room for overshoot."""
        return self._get_window_bounds(anchor, step_fraction * self.step_size)

    def get_run_bounds(self, anchor: float, step_count: float) -> Interval:
        """Return the bounds of `step_count` steps, inside the window around `anchor`, with room for overshoot.

        A phase stays within a quarter period, so that the shortest path back retraces the moves.
        """
        return self._get_window_bounds(anchor, min(step_count * self.step_size, (self.spec.period or math.inf) / 4.01))

    def _get_window_bounds(self, anchor: float, distance: float) -> Interval:
        anchor = self.unwrap_setpoint(anchor)
        window = self.tune.window or math.inf
        low, high = intersect_intervals(self.setpoint, self.hard_bounds, (anchor - window, anchor + window))
        offset = self.tune.approach_offset
        return intersect_intervals(
            self.setpoint, self._get_bounds_within(distance), (low - min(offset, 0), high - max(offset, 0))
        )

    def get_swept_bounds(self, target_bounds: Interval) -> Interval:
        """Return the interval that ramps between targets in `target_bounds` may cover, including overshoot."""
        offset = self.tune.approach_offset
        return intersect_intervals(
            self.setpoint, self.hard_bounds, (target_bounds[0] + min(offset, 0), target_bounds[1] + max(offset, 0))
        )

    def unwrap_setpoint(self, value: float) -> float:
        """Return the position of the setpoint `value`: the nearest equivalent, for a phase that spans a full period."""
        if self._spans_full_period:
            return self.setpoint + self.spec.compute_difference(value, self.setpoint)
        return value

    def is_distinct(self, value: float) -> bool:
        """Return whether the setpoint `value` differs from the current one by more than rounding."""
        rounding = (self.tune.resolution or 0.0) / 2 + FLOAT32_ROUNDING * abs(value)
        return abs(self.spec.compute_difference(value, self.setpoint)) > rounding + 1e-9 * self.spec.span

    def wrap_position(self, position: float) -> float:
        """Return the setpoint to write for `position`, wrapping a full-period phase into its limits."""
        return (
            clip_to_interval(self.spec.wrap_phase(position, self._limits), self._limits)
            if self._spans_full_period
            else position
        )

    def get_turning_point(self, target: float, is_reversed: bool = False) -> float:
        """Return the position to reach first, so that `target` is approached from the configured side.

        A knob that `is_reversed` is on the other hysteresis branch, and needs the whole overshoot as its approach.
        """
        offset = self.tune.approach_offset
        is_outside_limits = not self._spans_full_period and clip_to_interval(target, self._limits) != target
        if (target + offset * is_reversed - self.setpoint) * offset <= 0 or is_outside_limits:
            return target
        return target + offset if self._spans_full_period else clip_to_interval(target + offset, self._limits)


def count_moves(knobs: Mapping[str, KnobState], target: Mapping[str, float]) -> int:
    """Return the number of moves that `knobs` need to reach the positions `target`."""
    step_counts = [abs(position - knobs[name].setpoint) / knobs[name].step_size for name, position in target.items()]
    return math.ceil(max(step_counts, default=0) * (1 - 1e-6))


def get_knob_states(config: Config, snapshot: MachineSnapshot) -> dict[str, KnobState]:
    """Return the state of each knob of `config` in `snapshot`."""
    return {
        name: KnobState(
            config.inputs[name],
            tune,
            snapshot.setpoints[name],
            snapshot.inputs[name],
            snapshot.drive_limits.get(name, UNBOUNDED),
        )
        for name, tune in config.knobs.items()
    }
