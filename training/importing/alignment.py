"""Align PV samples into rows, each the mean of the valid readings in one period and one steady-state segment."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beamtwin.config.array_types import FloatArray, IndexArray
from beamtwin.config.context_names import format_context_term
from beamtwin.config.measurements import combine_readings
from beamtwin.config.steady_state import compute_averaging_seconds, find_changes
from beamtwin.config.variables import Input
from beamtwin.training.readers.series import NO_DATA_SENTINEL, SampleSeries, Seconds, merge_series

from .output_table import RowBatch
from .plan import ImportPlan
from .reading_filter import ReadingFilter
from .signal_quality import HISTORY_SAMPLES
from .steady_state import compute_horizon

PRECEDING_SAMPLES = 3


def align_streams(
    plan: ImportPlan,
    streams: Mapping[str, Iterator[SampleSeries]],
    time_range: tuple[float, float] = (-math.inf, math.inf),
    data_end: float = math.inf,
) -> Iterator[RowBatch]:
    """Yield the rows within `time_range` (Unix s), independent of how each PV's stream is chunked.

    No samples exist after `data_end`. A disconnection is reported only by a PV's next sample, so a row is emitted only
    after every stream has passed it.
    """
    period = compute_averaging_seconds(plan.measured.values())
    margin = 2 * compute_horizon(plan) + period
    batch_start = time_range[0]
    buffers = dict.fromkeys(plan.pvs, NO_DATA_SENTINEL)
    stream_times = dict.fromkeys(plan.pvs, -math.inf)  # latest time of each unfinished stream
    while batch_start < time_range[1]:
        for _ in range(len(stream_times)):  # a batch has a cost per PV, so read as many chunks as there are streams
            slowest_pv = min(stream_times, key=stream_times.__getitem__)
            if (chunk := next(streams[slowest_pv], None)) is None:
                del stream_times[slowest_pv]
            else:
                buffers[slowest_pv] = merge_series(
                    _slice_with_history(buffers[slowest_pv], batch_start - margin, math.inf), chunk
                )
                stream_times[slowest_pv] = float(buffers[slowest_pv].times[-1])
        complete_until = min(stream_times.values(), default=math.inf)
        if (batch_end := min(np.floor((complete_until - margin) / period) * period, time_range[1])) > batch_start:
            nearby_series = {
                pv: _slice_with_history(series, batch_start - margin, batch_end + margin)
                for pv, series in buffers.items()
            }
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                batch = _build_batch(plan, nearby_series, (batch_start, batch_end), period, data_end)
            yield batch
            batch_start = batch_end


def _slice_with_history(series: SampleSeries, start: float, end: float) -> SampleSeries:
    """Slice `series` to `start`..`end`, plus the preceding samples that change detection needs.

    However long the value has been constant at `start`, those include its first sample and the history before that.
    """
    first, last = np.searchsorted(series.times, [start, end], "right")
    first = max(first - PRECEDING_SAMPLES, 0)
    earlier_indices = np.flatnonzero(series.values[:first] != series.values[first])
    value_start = int(earlier_indices[-1]) + 1 if len(earlier_indices) else 0
    history_start = max(value_start - HISTORY_SAMPLES, 0)
    if first - value_start <= 1:
        return series[history_start : last + 1]
    return merge_series(series[history_start : value_start + 1], series[first : last + 1])


def _build_batch(
    plan: ImportPlan,
    series: Mapping[str, SampleSeries],
    time_range: tuple[float, float],
    period: float,
    data_end: float,
) -> RowBatch:
    reading_filter = ReadingFilter(plan, series, data_end)
    measured = plan.measured
    output_readings = {name: reading_filter.filter_readings(name, spec, *time_range) for name, spec in measured.items()}
    times = np.concatenate([readings.times for readings in output_readings.values()])
    segment_starts = np.concatenate([readings.segment_starts for readings in output_readings.values()])
    reason_codes = np.concatenate([readings.reason_codes for readings in output_readings.values()])
    order = np.argsort(times, kind="stable")
    times = times[order]
    segment_starts = segment_starts[order]
    reason_codes = reason_codes[order]
    is_row_start = find_changes(_compute_period_indices(times, period)) | find_changes(segment_starts)
    is_row_start[:1] = True
    row_indices = np.cumsum(is_row_start) - 1
    row_count = int(is_row_start.sum())

    columns = {}
    unsorted_rows = np.empty_like(row_indices)
    unsorted_rows[order] = row_indices
    rows_per_output = np.split(
        unsorted_rows, np.cumsum([len(readings.times) for readings in output_readings.values()])[:-1]
    )
    for (name, readings), output_rows in zip(output_readings.items(), rows_per_output, strict=True):
        is_valid = readings.reason_codes == 0
        means = [
            _average_by_row(values[is_valid], output_rows[is_valid], row_count) for values in readings.source_values
        ]
        values = combine_readings(means, measured[name])
        columns[name] = np.where(np.isfinite(values), values, np.nan)
    has_output = np.asarray(np.isfinite(list(columns.values())).any(axis=0))
    columns = {name: values[has_output] for name, values in columns.items()}

    drop_codes = reason_codes[is_row_start][~has_output]
    drop_codes[drop_codes == 0] = reading_filter.register_reason("beam off: no finite measurement")
    counts = np.bincount(drop_codes, minlength=len(reading_filter.reason_codes)).tolist()
    dropped = +Counter(dict(zip(reading_filter.reason_codes, counts, strict=True)))  # unary + removes zero counts

    is_used = (reason_codes == 0) & has_output[row_indices]
    times = times[is_used]
    segment_starts = segment_starts[is_used]
    last_indices = np.flatnonzero(np.diff(row_indices[is_used], append=row_count))
    lookup_times = np.maximum(times, segment_starts)
    for name, spec in plan.inputs.items():
        columns[name] = (
            _average_input(spec, series[spec.pvs[0]], lookup_times, last_indices)
            if spec.pvs
            else np.full(len(last_indices), spec.default)
        )
    contexts = _label_contexts(
        {pv: series[pv] for pv in plan.context}, lookup_times[last_indices], segment_starts[last_indices]
    )
    dropped_readings = int(np.count_nonzero(reason_codes[has_output[row_indices]]))
    return RowBatch(times[last_indices], "", contexts, columns, dropped, dropped_readings)


def _average_input(spec: Input, series: SampleSeries, lookup_times: Seconds, last_indices: IndexArray) -> FloatArray:
    """Return the mean per row of the input at `lookup_times`. `last_indices` locates each row's last reading.

    Readings that share a row and an input sample are grouped, so the cost does not grow with the output count.
    """
    preceding_readings = np.searchsorted(lookup_times, series.times) - 1  # the last reading before each sample
    events = np.concatenate([last_indices, preceding_readings])
    order = np.argsort(events, kind="stable")
    events = events[order]
    ends_row = order < len(last_indices)
    group_sizes = np.diff(events, prepend=-1)
    groups = np.flatnonzero(group_sizes)
    rows: IndexArray = (np.cumsum(ends_row) - ends_row)[groups]
    values = series.values[groups - rows - 1]  # every earlier event that does not end a row is a sample
    if len(values) > len(last_indices):
        values = _average_by_row(values, rows, len(last_indices), spec.compute_difference, group_sizes[groups])
    if spec.period:
        is_outside = (values < spec.range[0]) | (values > spec.range[1])
        values[is_outside] = list(map(spec.wrap_phase, values[is_outside].tolist()))
    return values


def _label_contexts(series: Mapping[str, SampleSeries], lookup_times: Seconds, segment_starts: Seconds) -> Any:
    """Return the context label of each row, which is constant within a steady-state segment."""
    if not series:
        return ""
    _, first_indices, segments = np.unique(segment_starts, return_index=True, return_inverse=True)
    segment_samples = {pv: pv_series.sample_at(lookup_times[first_indices]) for pv, pv_series in series.items()}
    labels = [
        ", ".join(format_context_term(pv, samples.get_value(index)) for pv, samples in segment_samples.items())
        for index in range(len(first_indices))
    ]
    return np.array(labels, object)[segments]


def _compute_period_indices(times: Seconds, period: float) -> FloatArray:
    """Return the period index of each of `times`, with bounds that equal the batch bounds in floating point."""
    indices = np.floor(times / period)
    return np.asarray(indices - (times < indices * period) + (times >= (indices + 1) * period))


def _average_by_row(
    values: FloatArray,
    rows: IndexArray,
    row_count: int,
    difference: Any = np.subtract,
    weights: IndexArray | None = None,
) -> FloatArray:
    """Average `values` by the ascending `rows`, relative to each row's first value so that a constant stays exact."""
    first_values = np.full(row_count, np.nan)
    is_row_start = np.diff(rows, prepend=-1) > 0
    first_values[rows[is_row_start]] = values[is_row_start]
    offsets = difference(values, first_values[rows])
    sums = np.bincount(rows, offsets if weights is None else offsets * weights, row_count)
    return np.asarray(first_values + sums / np.bincount(rows, weights, row_count))
