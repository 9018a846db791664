"""Group consecutive rows with equal settings into steady-state segments, and hold out the latest segments."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from beamtwin.config.array_types import BoolArray, FloatArray
from beamtwin.config.schema import Config
from beamtwin.config.signal_rules import estimate_noise
from beamtwin.config.steady_state import find_changes, find_segment_starts, get_previous, has_moved
from beamtwin.config.variables import TOLERANCE_SIGMAS, Input, Tolerance
from beamtwin.training.data.dataset import Dataset

from .measurements import get_origins

SEGMENT_TAIL_ROWS = 100  # their median represents the segment
HOLDOUT_FRACTION = 0.2  # this and the following row counts are per output, with one row per segment
MIN_HOLDOUT_ROWS = 3
MAX_HOLDOUT_ROWS = 1000
MIN_TRAINING_ROWS = 10

GroupIds = NDArray[np.int64]


def aggregate_segments(config: Config, data: Dataset) -> Dataset:
    """Reduce each segment of `data` to the median of its last rows, so that it counts once whatever its duration.

    With array inputs, which differ in every row, `data` is returned unchanged.
    """
    if config.array_inputs:
        return data
    segments = _label_segments(config, data)
    tail_rows = (
        pd.DataFrame(np.hstack([data.inputs, data.outputs]), index=segments).groupby(level=0).tail(SEGMENT_TAIL_ROWS)
    )
    inputs, outputs = np.split(tail_rows.groupby(level=0).median().to_numpy(copy=True), [len(config.inputs)], 1)
    return replace(data[np.diff(segments, append=-1) != 0], inputs=inputs, outputs=outputs)


def _label_segments(config: Config, data: Dataset) -> GroupIds:
    """Return each row's segment ID. A segment ends with its run, or when an input jumps or drifts."""
    tolerances = np.array(list(map(_estimate_tolerance, config.inputs.values(), data.inputs.T)))
    is_jump = find_changes(_label_runs(data))
    for tolerance, values in zip(tolerances, data.inputs.T, strict=True):
        aperiodic_spec = Input.model_construct(range=(0, 1), tolerance=Tolerance.model_construct(absolute=tolerance))
        is_jump |= has_moved(aperiodic_spec, values, get_previous(values))
    drift_bins = np.round((data.inputs - data.inputs[find_segment_starts(is_jump)]) / (2 * tolerances))
    return np.cumsum(is_jump | find_changes(drift_bins).any(axis=1))


def _estimate_tolerance(spec: Input, values: FloatArray) -> float:
    """Return the largest change that is not a move. A readback-only input may jitter, or be a knob that is scanned."""
    tolerance = spec.get_tolerance(sum(spec.range) / 2)
    if spec.tolerance or spec.setpoint or not spec.pvs:
        return tolerance if spec.tolerance and tolerance else spec.span / 200
    return float(np.clip(TOLERANCE_SIGMAS * estimate_noise(values), spec.span / 50, tolerance))


def _label_runs(data: Dataset) -> GroupIds:
    """Return each row's run ID, or -1 for none. Among several files, each one without times is a run."""
    origins = get_origins(data)
    runs = origins["run"]
    is_file_run = np.isnan(origins["time"]) & (len(data.files) > 1)
    run_ids = pd.factorize(runs)[0] * len(data.files) + origins["file"]
    return np.where((runs != "") | is_file_run, run_ids, -1)


def select_holdout(config: Config, data: Dataset) -> BoolArray:
    """Return the rows of `data` to hold out: each output's latest fifth, in whole runs or else whole segments."""
    segments = _label_segments(config, data)
    runs = _label_runs(data)
    is_held_out = np.zeros(len(data), bool)
    for is_measured in np.isfinite(data.outputs).T:
        for groups in (np.where(runs < 0, -1 - segments, runs), segments):
            is_selected = np.isin(groups, _select_latest_groups(groups[is_measured]))
            holdout_count = (is_measured & is_selected).sum()
            if holdout_count >= MIN_HOLDOUT_ROWS and is_measured.sum() - holdout_count >= MIN_TRAINING_ROWS:
                break
        is_held_out |= is_selected
    return is_held_out


def _select_latest_groups(groups: GroupIds) -> GroupIds:
    group_ids, rows_from_end, sizes = np.unique(np.flip(groups), return_index=True, return_counts=True)
    order = rows_from_end.argsort()  # latest first
    cumulative_sizes = sizes[order].cumsum()
    target_size = np.clip(HOLDOUT_FRACTION * len(groups), MIN_HOLDOUT_ROWS, MAX_HOLDOUT_ROWS)
    group_count = 1 + (cumulative_sizes < target_size).sum()
    max_group_count = max(1, (cumulative_sizes <= len(groups) / 2).sum())
    return group_ids[order[: min(group_count, max_group_count)]]


def describe_measurements(data: Dataset) -> str:
    """Return the row count, time range and runs of `data` as text."""
    origins = get_origins(data)
    times = origins["time"][np.isfinite(origins["time"])]
    runs = list(dict.fromkeys(filter(None, origins["run"])))
    description = f"{len(data)} settings"
    if len(times):
        first, last = (datetime.fromtimestamp(time) for time in (times.min(), times.max()))
        description += f" from {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M}"
    if runs:
        description += f", of {', '.join(runs)}" if len(runs) <= 3 else f", of {len(runs)} runs"
    return description
