"""Validate each output's readings by the agent's rules, and record why a reading is dropped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from beamtwin.config.array_types import BoolArray, FloatArray, IndexArray
from beamtwin.config.measurements import UnusableValueError, reduce_reading
from beamtwin.config.variables import Condition, Measured
from beamtwin.training.readers.series import ABSENT, ARRAY, DISCONNECTED, INVALID, TEXT, SampleSeries, Seconds

from .intervals import IntervalSet, ReasonTimeline
from .plan import ImportPlan
from .steady_state import SteadyStateSegments, find_pre_violation_intervals, find_violations

FAULT_REASONS = {
    ABSENT: "no data: {} has no sample yet",
    DISCONNECTED: "disconnected: {}",
    INVALID: "invalid: {} is INVALID, missing or not finite",
    TEXT: "invalid: {} is not a number",
    ARRAY: "invalid: {} is an array, not one number",
}
RAMP_REASON = "ramp: moving, or within `safety.settle` of a move"
STUCK_REASON = "stuck: {} has lost its noise, so it is stuck or saturated"
LAG_REASON = "ramp: {} is not yet within `tolerance` of its setpoint"

DropIntervals = Iterator[tuple[IntervalSet, str]]  # intervals in which readings are dropped, with the reason


@dataclass
class OutputReadings:
    """The readings of one output, with their drop reasons."""

    times: Seconds
    segment_starts: Seconds  # of each reading's steady-state segment
    reason_codes: IndexArray  # values of `ReadingFilter.reason_codes`; 0 for a valid reading
    source_values: list[FloatArray]  # one array per source PV

    def mark_dropped(self, codes: IndexArray) -> None:
        """Apply `codes` [readings] to the readings that have no drop reason yet."""
        np.copyto(self.reason_codes, codes, where=self.reason_codes == 0)


class ReadingFilter:
    """Validates the readings in one time range. `series` must extend beyond it; no samples exist after `data_end`."""

    def __init__(self, plan: ImportPlan, series: Mapping[str, SampleSeries], data_end: float) -> None:
        self._plan = plan
        self._series = series
        self._segments = SteadyStateSegments(plan, series, data_end)
        self.reason_codes = {"": 0}
        self._fault_timeline = self._build_timeline(self._find_machine_faults())
        self._lag_timeline = self._build_timeline(
            (intervals, LAG_REASON.format(pv)) for pv, intervals in self._segments.readback_lags
        )

    def register_reason(self, reason: str) -> int:
        """Return the integer code of `reason`, assigning one if it is new."""
        return self.reason_codes.setdefault(reason, len(self.reason_codes))

    def filter_readings(self, name: str, spec: Measured, start: float, end: float) -> OutputReadings:
        """Return the readings of output `name` from `start` to `end` (Unix s), with their drop reasons."""
        series = self._series[spec.pv]
        indices = np.arange(*np.searchsorted(series.times, [max(start, 0), end]))
        segment_starts, is_settled, is_stuck = self._segments.classify_readings(series, indices)
        readings = OutputReadings(series.times[indices], segment_starts, np.zeros(len(indices), np.intp), [])
        lookup_times = np.maximum(readings.times, segment_starts)  # a reading may arrive just before its move
        sources = [series[indices], *(self._series[pv].sample_at(lookup_times) for pv in spec.sources[1:])]
        for pv, samples in zip(spec.sources, sources, strict=True):
            for is_faulty, reason in _find_faulty_samples(pv, samples, (ARRAY,)):
                readings.mark_dropped(np.where(is_faulty, self.register_reason(reason), 0))
        readings.mark_dropped(self._fault_timeline.get_codes(lookup_times))
        violations = self._find_violations(self._plan.outputs[name].valid_when.items())
        readings.mark_dropped(self._build_timeline(violations).get_codes(lookup_times))
        readings.mark_dropped(np.where(is_stuck, self.register_reason(STUCK_REASON.format(spec.pv)), 0))
        readings.mark_dropped(np.where(is_settled, 0, self.register_reason(RAMP_REASON)))
        readings.mark_dropped(self._lag_timeline.get_codes(lookup_times))
        for pv, samples in zip(spec.sources, sources, strict=True):
            readings.source_values.append(self._reduce_samples(readings, pv, samples, spec))
        return readings

    def _build_timeline(self, drop_intervals: DropIntervals) -> ReasonTimeline:
        return ReasonTimeline((intervals, self.register_reason(reason)) for intervals, reason in drop_intervals)

    def _find_machine_faults(self) -> DropIntervals:
        for spec in self._plan.inputs.values():
            if spec.pvs:
                yield from self._find_outages(spec.pvs[0])
        for pv in self._plan.context:
            yield from self._find_outages(pv, (TEXT, ARRAY))
        yield from self._find_violations(self._plan.global_conditions)

    def _find_outages(self, pv: str, allowed_kinds: tuple[int, ...] = ()) -> DropIntervals:
        for is_faulty, reason in _find_faulty_samples(pv, self._series[pv], allowed_kinds):
            yield IntervalSet.from_states(self._series[pv].times, is_faulty), reason

    def _find_violations(self, conditions: Iterable[tuple[str, Condition]]) -> DropIntervals:
        for pv, condition in conditions:
            series = self._series[pv]
            beam_off = f"beam off: {pv} fails its condition"
            yield from self._find_outages(pv, (ARRAY,) if condition.model_fields_set == {"max_age"} else ())
            if condition.max_age:
                stale = IntervalSet.from_open_bounds(
                    series.times + condition.max_age, np.append(series.times[1:], np.inf)
                )
                yield stale, f"stale: {pv} is more than {condition.max_age:g} s old"
            yield IntervalSet.from_states(series.times, find_violations(condition, series.values)), beam_off
            if self._plan.settle_seconds:
                yield find_pre_violation_intervals(series, condition), beam_off

    def _reduce_samples(self, readings: OutputReadings, pv: str, samples: SampleSeries, spec: Measured) -> FloatArray:
        """Reduce the `samples` of `pv` to scalars, and drop unusable `readings`. A scalar divisor is not reduced."""
        values = samples.values.copy()
        needs_reduction = (samples.kinds == ARRAY) | (pv == spec.pv and spec.reduce == "std")
        for index in np.flatnonzero(needs_reduction & (readings.reason_codes == 0)).tolist():
            try:
                values[index] = reduce_reading(pv, samples.get_value(index), spec)
            except UnusableValueError as error:
                readings.reason_codes[index] = self.register_reason(f"invalid: {error}")
        readings.mark_dropped(np.where(np.isfinite(values), 0, self.register_reason(FAULT_REASONS[INVALID].format(pv))))
        if pv == spec.divide_by:
            readings.mark_dropped(np.where(values == 0, self.register_reason(f"beam off: {pv} is 0"), 0))
        return values


def _find_faulty_samples(pv: str, samples: SampleSeries, allowed_kinds: tuple[int, ...]) -> list[tuple[BoolArray, str]]:
    if not samples.kinds.any():
        return []
    return [
        (samples.kinds == kind, reason.format(pv))
        for kind, reason in FAULT_REASONS.items()
        if kind not in allowed_kinds
    ]
