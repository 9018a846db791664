"""Find noisy, frozen and unresponsive signals in archived samples, by the agent's rules."""

from __future__ import annotations

import numpy as np

from beamtwin.config import signal_rules
from beamtwin.config.array_types import BoolArray, FloatArray, IndexArray
from beamtwin.config.steady_state import (
    ARRIVAL_SKEW_SECONDS,
    find_changes,
    find_segment_starts,
    get_previous,
    has_moved,
)
from beamtwin.config.variables import Input
from beamtwin.training.readers.series import SampleSeries

from .intervals import IntervalSet

NOISE_BLOCK_SECONDS = 30.0  # the blocks are aligned to the epoch, so that a result does not depend on the batches
MAX_LOOKAHEAD_SECONDS = 60.0  # within a batch's margin
HISTORY_SAMPLES = signal_rules.RECENT_SAMPLES + 1  # before a value's first sample, which `find_frozen_samples` reads


def estimate_block_noise(
    spec: Input, readback: SampleSeries, setpoint: SampleSeries | None, min_segment_seconds: float
) -> FloatArray | float:
    """Return the noise at each sample of `readback`, or 0 where it does not repeatedly exceed the tolerance.

    Without a `setpoint`, only changes that are faster than `min_segment_seconds` count as noise.
    """
    is_jump = has_moved(spec, readback.values, get_previous(readback.values))
    blocks, jump_counts = np.unique(readback.times[is_jump] // NOISE_BLOCK_SECONDS, return_counts=True)
    start_times = blocks[jump_counts >= signal_rules.MIN_NOISE_SAMPLES] * NOISE_BLOCK_SECONDS
    if not len(start_times):
        return 0.0
    noise = np.zeros(len(readback))
    for start_time in start_times:
        start, end = np.searchsorted(readback.times, [start_time, start_time + NOISE_BLOCK_SECONDS])
        block = readback[start:end]
        if setpoint is None:
            is_at_rest = np.median(np.diff(block.times)) < min_segment_seconds
        else:
            is_constant = ~find_changes(setpoint.sample_at(block.times + ARRIVAL_SKEW_SECONDS).values)
            is_at_rest = is_constant.mean() >= signal_rules.MAJORITY_FRACTION
        if is_at_rest:
            noise[start:end] = signal_rules.estimate_readback_noise(spec, block.values)
    return noise


def find_frozen_samples(series: SampleSeries, known_until: float, max_interval: float) -> tuple[BoolArray, BoolArray]:
    """Return where `series` starts, and where it repeats, a value that it kept for too long after being noisy.

    Only changes that are faster than `max_interval` (s) count as noise. There are no samples after `known_until`.
    """
    starts: IndexArray = np.flatnonzero(find_changes(series.values))
    durations = np.minimum(np.diff(series.times[starts], append=known_until), MAX_LOOKAHEAD_SECONDS)
    count = signal_rules.MIN_EVIDENCE_SAMPLES
    is_candidate = (durations > signal_rules.MIN_TIMEOUT_SECONDS) & (np.abs(series.values[starts]) > 0)
    is_candidate[:count] = False
    is_candidate[count:] &= np.diff(series.times[starts], prepend=0)[count:] < max_interval
    is_candidate[count:] &= starts[count:] - starts[:-count] == count
    is_frozen = np.zeros(len(series), bool)
    for index, duration in zip(starts[is_candidate].tolist(), durations[is_candidate].tolist(), strict=True):
        history = series[max(index - HISTORY_SAMPLES, 1) : index]
        intervals = np.diff(history.times)
        is_noisy = signal_rules.is_noisy(intervals, history.values[1:])
        is_frozen[index] = is_noisy and duration > signal_rules.compute_timeout(intervals)
    if not is_frozen.any():
        return is_frozen, is_frozen
    return is_frozen, is_frozen[find_segment_starts(find_changes(series.values))] & ~is_frozen


def find_unresponsive_intervals(spec: Input, setpoint: SampleSeries, readback: SampleSeries) -> IntervalSet:
    """Return the intervals in which `readback` has kept its value although `setpoint` has moved away from it."""
    is_move = find_changes(setpoint.values) & np.isfinite(get_previous(setpoint.values))
    move_times = setpoint.times[is_move]
    change_times = np.append(readback.times[find_changes(readback.values)], np.inf)
    next_change_times = change_times[np.searchsorted(change_times, move_times - ARRIVAL_SKEW_SECONDS)]
    is_behind = has_moved(spec, readback.sample_at(move_times).values, setpoint.values[is_move])
    end_times = np.minimum(next_change_times, np.append(move_times[1:], np.inf))
    return IntervalSet(move_times[is_behind], end_times[is_behind])
