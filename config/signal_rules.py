"""The rules by which the agent, `check` and the archive importer decide whether a signal is usable.

`values` are a PV's consecutive readings at constant settings, and `intervals` the time in s that preceded each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .array_types import FloatArray
from .variables import Input

Samples = Sequence[float] | FloatArray

HISTORY_LENGTH = 64  # readings from which a signal's statistics are estimated
MIN_NOISE_SAMPLES = 5
MIN_EVIDENCE_SAMPLES = 8
RECENT_SAMPLES = 16
MEDIAN_ABSOLUTE_SIGMAS = 0.6745  # of a normal distribution
OUTLIER_SIGMAS = 4.0
MIN_REVERSAL_FRACTION = 1 / 3  # white noise reverses at 2/3 of its samples, and a ramp at none
MAJORITY_FRACTION = 0.75
# (number of intervals, relative spread) that show a scanning record. A person's puts are never so regular.
PERIODICITY_CRITERIA = ((3, 0.01), (MIN_EVIDENCE_SAMPLES, 0.1))
NOISY_INTERVAL_SPREAD = 0.6
TIMEOUT_INTERVALS = 4.0
MIN_TIMEOUT_SECONDS = 3.0
MAX_NOISE_TOLERANCES = 4.0  # a readback that scatters by more than this is moving, not noisy
MAX_LATENCY_SECONDS = 5.0  # or two update intervals; a timestamp that is older on arrival comes from a wrong clock
MAX_CLOCK_LEAD_SECONDS = 1.0
MAX_GAIN_ERROR = 0.1  # of a readback against its setpoint


def estimate_noise(values: Samples) -> float:
    """Return the standard deviation of the white noise in `values`, ignoring trends and steps; 0 if too few."""
    if len(values) < MIN_NOISE_SAMPLES:
        return 0.0
    deviations = np.abs(np.diff(values, 2)) / math.sqrt(6)  # second differences cancel a linear trend
    inliers = deviations[deviations <= OUTLIER_SIGMAS * np.median(deviations) / MEDIAN_ABSOLUTE_SIGMAS]
    return float(np.sqrt(np.mean(inliers**2))) if len(inliers) else 0.0


def estimate_readback_noise(spec: Input, values: Samples) -> float:
    """Return the noise of the readback of `spec` from its `values`, or 0 if they show motion instead."""
    if len(values) < MIN_EVIDENCE_SAMPLES:
        return 0.0
    deviations = spec.compute_difference(np.asarray(values), values[-1])  # type: ignore[arg-type]
    noise = estimate_noise(deviations) if is_stationary(deviations) else 0.0  # type: ignore[arg-type]
    return noise if noise <= MAX_NOISE_TOLERANCES * spec.get_tolerance(values[-1]) else 0.0


def is_stationary(values: Samples) -> bool:
    """Return whether `values` repeat or reverse often, unlike those of a record that updates only while it ramps."""
    changes = np.diff(values)
    return len(changes) > 1 and bool(np.mean(~(changes[1:] * changes[:-1] > 0)) >= MIN_REVERSAL_FRACTION)


def is_regular(intervals: Samples, spread: float = NOISY_INTERVAL_SPREAD) -> bool:
    """Return whether most `intervals` are within the fraction `spread` of their median."""
    median = np.median(intervals)
    return bool(np.mean(np.abs(np.subtract(intervals, median)) <= spread * median) >= MAJORITY_FRACTION)


def is_periodic(intervals: Samples, values: Samples) -> bool:
    """Return whether updates with `intervals` and `values` show a record that processes by itself."""
    return any(
        len(intervals) >= count and is_regular(intervals[-count:], spread) and is_stationary(values[-count - 1 :])
        for count, spread in PERIODICITY_CRITERIA
    )


def is_noisy(intervals: Samples, values: Samples) -> bool:
    """Return whether value changes with `intervals` and `values` show noise that makes a repeated value improbable."""
    if len(values) < MIN_EVIDENCE_SAMPLES:
        return False
    recent_values = values[-RECENT_SAMPLES:]
    levels = np.round(np.subtract(recent_values, values[-1]) / (np.ptp(recent_values) or 1.0), 4)
    is_sustained = len(intervals) >= HISTORY_LENGTH and bool(np.max(intervals) < MIN_TIMEOUT_SECONDS)
    return (
        len(np.unique(levels)) >= MAJORITY_FRACTION * len(levels)
        and (is_sustained or is_regular(intervals[-RECENT_SAMPLES:]))
        and (is_stationary(recent_values) or is_stationary(values))  # smoothed noise has long runs
    )


def compute_timeout(intervals: Samples) -> float:
    """Return the time in s without an update after which a periodic or noisy signal with `intervals` has stopped."""
    return max(TIMEOUT_INTERVALS * float(np.max(intervals[-RECENT_SAMPLES:])), MIN_TIMEOUT_SECONDS)


def is_plausible_lag(lag: float, update_interval: float) -> bool:
    """Return whether a reading that arrives `lag` seconds after its timestamp can come from a correct clock."""
    return -MAX_CLOCK_LEAD_SECONDS <= lag <= max(MAX_LATENCY_SECONDS, 2 * update_interval)


def is_following(offset: Any, reference_offset: Any, setpoint_change: Any, tolerance: Any) -> Any:
    """Return whether a readback has followed `setpoint_change`, given its offsets from the setpoint after and before.

    The arguments are scalars or arrays.
    """
    max_change = tolerance + MAX_GAIN_ERROR * abs(setpoint_change)
    return (abs(offset) <= tolerance) | (abs(offset - reference_offset) <= max_change)
