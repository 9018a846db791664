"""Detect steady-state segments in archived samples by the agent's rules."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from beamtwin.config.array_types import BoolArray, FloatArray, IndexArray
from beamtwin.config.context_names import format_context_term
from beamtwin.config.measurements import iter_bound_checks
from beamtwin.config.steady_state import (
    ARRIVAL_SKEW_SECONDS,
    OBSERVATION_SECONDS,
    find_changes,
    find_segment_starts,
    get_previous,
    has_moved,
    is_after_move,
    is_constant,
    is_settled,
    is_triggered_by_move,
)
from beamtwin.config.variables import Condition, Input
from beamtwin.training.readers.series import GOOD, TEXT, SampleSeries, Seconds

from .intervals import IntervalSet
from .plan import ImportPlan
from .signal_quality import estimate_block_noise, find_frozen_samples, find_unresponsive_intervals

SAMPLE_TIMEOUT_SECONDS = 60.0  # for a readback to reach its setpoint, or for the next reading
MAX_POLL_SECONDS = 10.0  # between the samples of a polled PV


def compute_horizon(plan: ImportPlan) -> float:
    """Return the maximum time in s, before or after a reading, that affects whether it is settled."""
    return SAMPLE_TIMEOUT_SECONDS + plan.settle_seconds + 2 * OBSERVATION_SECONDS


def find_violations(condition: Condition, values: FloatArray) -> BoolArray:
    """Return where `values` violate any bound of `condition`."""
    is_violated = np.zeros(len(values), bool)
    for is_outside, *_ in iter_bound_checks(condition, values):
        is_violated |= is_outside
    return is_violated


def _find_change_windows(
    series: SampleSeries, is_changed: BoolArray, is_selected: BoolArray, min_duration: float
) -> tuple[Seconds, Seconds]:
    """Return the start and end times between which each selected change occurred. A polled PV reports it late."""
    ends = series.times[is_selected]
    previous_times = get_previous(series.times)[is_selected]
    is_polled = ~get_previous(is_changed)[is_selected]
    polled_starts = np.maximum(previous_times + ARRIVAL_SKEW_SECONDS, ends - MAX_POLL_SECONDS)
    return np.where(is_polled, polled_starts, ends - min_duration), ends


def find_pre_violation_intervals(series: SampleSeries, condition: Condition) -> IntervalSet:
    """Return the intervals before `series` reports a violation of `condition`, in which it may already apply."""
    is_violated = find_violations(condition, series.values) & (series.kinds == GOOD)
    is_changed = find_changes(is_violated) | find_changes(series.kinds)
    return IntervalSet.from_open_bounds(
        *_find_change_windows(series, is_changed, is_changed & is_violated, ARRIVAL_SKEW_SECONDS)
    )


def _find_readback_lag(
    spec: Input, setpoint: SampleSeries, readback: SampleSeries, noise: FloatArray | float, move_times: Seconds
) -> IntervalSet:
    """Return the intervals after `move_times` in which `readback` is outside the tolerance of `setpoint`."""
    after_moves = IntervalSet.from_open_bounds(move_times - ARRIVAL_SKEW_SECONDS, move_times + SAMPLE_TIMEOUT_SECONDS)
    sample_times = (series.times[after_moves.contains(series.times)] for series in (setpoint, readback))
    times = np.sort(np.concatenate([after_moves.starts, after_moves.ends, *sample_times]), kind="stable")
    indices = readback.find_indices(times)
    sample_noise = np.broadcast_to(noise, len(readback))[indices]
    is_lagging = has_moved(spec, readback.values[indices], setpoint.sample_at(times).values, sample_noise)
    return IntervalSet.from_states(times, is_lagging & after_moves.contains(times))


class SteadyStateSegments:
    """The segments between consecutive moves. Recovery from a fault and a context change also count as moves."""

    def __init__(self, plan: ImportPlan, series: Mapping[str, SampleSeries], data_end: float) -> None:
        """Find the moves in `series`, which has no samples after `data_end`."""
        self._settle_seconds = plan.settle_seconds
        self._horizon = compute_horizon(plan)
        self._min_segment_seconds = plan.settle_seconds + OBSERVATION_SECONDS
        self._change_windows = [(np.empty(0), np.empty(0))]
        self.readback_lags: list[tuple[str, IntervalSet]] = []
        move_times = [np.array([-np.inf])]
        for spec in plan.inputs.values():
            move_times += self._find_input_moves(spec, series)
        for pv, condition in plan.global_conditions:
            is_met = ~find_violations(condition, series[pv].values) & (series[pv].kinds == GOOD)
            move_times.append(series[pv].times[is_met & ~get_previous(is_met)])
        move_times += [self._find_context_changes(pv, series[pv]) for pv in plan.context]
        self._bounds = np.r_[np.unique(np.concatenate(move_times)), data_end]
        self._uncertain_intervals = IntervalSet.from_open_bounds(*np.hstack(self._change_windows))

    def _find_input_moves(self, spec: Input, series: Mapping[str, SampleSeries]) -> list[Seconds]:
        """Return the times at which the setpoint and the readback of `spec` moved, and extend `readback_lags`."""
        setpoint = series[spec.setpoint] if spec.setpoint else None
        move_times = [] if setpoint is None else [self._register_moves(setpoint, find_changes(setpoint.values))]
        if not spec.readback:
            return move_times
        readback = series[spec.readback]
        noise = estimate_block_noise(spec, readback, setpoint, self._min_segment_seconds)
        if setpoint is not None and self._settle_seconds:
            self.readback_lags += [
                (spec.readback, _find_readback_lag(spec, setpoint, readback, noise, move_times[0])),
                (spec.readback, find_unresponsive_intervals(spec, setpoint, readback)),
            ]
        return [*move_times, self._find_readback_moves(spec, readback, noise)]

    def _register_moves(self, series: SampleSeries, is_changed: BoolArray) -> Seconds:
        is_good = series.kinds == GOOD
        is_changed = (is_changed | ~get_previous(is_good)) & is_good
        if self._settle_seconds:
            self._change_windows.append(_find_change_windows(series, is_changed, is_changed & get_previous(is_good), 0))
        return np.compress(is_changed, series.times)

    def _find_readback_moves(self, spec: Input, series: SampleSeries, noise: FloatArray | float) -> Seconds:
        """Return the times of jumps, and of drifts that exceed the tolerance within the minimum segment duration."""
        values = series.values
        is_jump = has_moved(spec, values, get_previous(values), noise) | np.isnan(get_previous(values))
        reference_indices = series.find_indices(series.times - self._min_segment_seconds)
        reference_indices = np.maximum(reference_indices, find_segment_starts(is_jump))
        # A setpoint already gives the start time of the move, so no change window is needed.
        jump_times = (
            series.times[is_jump & np.isfinite(values)] if spec.setpoint else self._register_moves(series, is_jump)
        )
        return np.append(jump_times, series.times[has_moved(spec, values, values[reference_indices], noise)])

    def _find_context_changes(self, pv: str, series: SampleSeries) -> Seconds:
        if series.objects is None:
            return self._register_moves(series, find_changes(series.values))
        labels = np.array([format_context_term(pv, series.get_value(index)) for index in range(len(series))])
        is_readable = (series.kinds == GOOD) | (series.kinds >= TEXT)
        return np.compress(find_changes(labels) & is_readable, series.times)

    def classify_readings(self, readings: SampleSeries, indices: IndexArray) -> tuple[Seconds, BoolArray, BoolArray]:
        """Return, for `readings` at `indices`, each one's segment start time and whether it is settled or stuck."""
        times = readings.times[indices]
        segments = np.searchsorted(self._bounds[:-1], times + ARRIVAL_SKEW_SECONDS, "right")
        starts = self._bounds[segments - 1]
        ends = self._bounds[segments]
        is_frozen, is_stuck = find_frozen_samples(readings, self._bounds[-1], self._min_segment_seconds)
        if not self._settle_seconds:
            return starts, np.ones(len(times), bool), is_stuck[indices]
        next_times = np.r_[readings.times, np.inf][indices + 1]
        previous_interval = times - readings.times[indices - 1]
        known_until = np.minimum(ends, times + self._horizon)
        silent_until = np.minimum(next_times, known_until)
        # A reading before `settle` has elapsed is valid if its value still holds afterwards.
        is_only_reading = is_triggered_by_move(times, starts) & is_after_move(next_times, known_until)
        is_held = is_constant(times, silent_until, previous_interval) & (silent_until > starts + self._settle_seconds)
        is_valid = is_settled(times, starts, self._settle_seconds) | is_only_reading | (is_held & ~is_frozen[indices])
        is_long_enough = ends >= starts + self._min_segment_seconds  # excludes the steps of a ramp
        return starts, is_valid & is_long_enough & ~self._uncertain_intervals.contains(times), is_stuck[indices]
