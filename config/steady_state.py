"""The steady-state rules that the agent, the archive importer and retraining share.

An argument typed `Any` is a scalar or an array, and the result has its shape. Times are in s, on any one clock.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .array_types import BoolArray, IndexArray
from .variables import TOLERANCE_SIGMAS, Input, Measured

OBSERVATION_SECONDS = 1.0  # averaging time of an observation, unless a `window` is longer
ARRIVAL_SKEW_SECONDS = 0.05  # maximum difference between the arrival times of a move and of a reading that it triggers
MAX_MISSED_UPDATES = 3.0  # a PV that is silent for more update intervals than this is constant, not slow


def compute_averaging_seconds(specs: Iterable[Measured]) -> float:
    """Return the duration over which the readings of the diagnostics `specs` are averaged into one observation."""
    return max([OBSERVATION_SECONDS, *(spec.window for spec in specs)])


def has_moved(spec: Input, value: Any, reference: Any, noise: Any = 0.0) -> Any:
    """Return where the array `value` differs from `reference` by more than the tolerance of `spec`. NaN is not a move.

    `noise` is the readback's standard deviation, as in `spec.get_tolerance`.
    """
    tolerance = np.maximum(_interpolate_tolerance(spec, reference), TOLERANCE_SIGMAS * noise)
    return abs(spec.compute_difference(value, reference)) > tolerance


def _interpolate_tolerance(spec: Input, references: NDArray[Any]) -> Any:
    """Evaluate the scalar `spec.get_tolerance`, which is piecewise linear in the magnitude, at all `references`."""
    breakpoints = spec.span * np.array([0, 0.1, 1, 3, 1e12])
    tolerances = [spec.get_tolerance(magnitude) for magnitude in breakpoints]
    return tolerances[0] if tolerances[0] == tolerances[-1] else np.interp(np.abs(references), breakpoints, tolerances)


def is_settled(time: Any, move_time: Any, settle_seconds: float) -> Any:
    """Return whether `time` is at least `settle_seconds` after `move_time`."""
    return time >= move_time + settle_seconds


def is_after_move(reading_time: Any, move_time: Any) -> Any:
    """Return whether a reading at `reading_time` can reflect the move at `move_time`, allowing for arrival skew."""
    return reading_time + ARRIVAL_SKEW_SECONDS >= move_time


def is_triggered_by_move(reading_time: Any, move_time: Any) -> Any:
    """Return whether `reading_time` coincides with `move_time`, as for a record that its inputs trigger."""
    return is_after_move(reading_time, move_time) & is_after_move(move_time, reading_time)


def is_constant(reading_time: Any, silent_until: Any, update_interval: Any) -> Any:
    """Return whether a PV with no update from `reading_time` to `silent_until` still has the value of that reading.

    A monitor posts no update while its value is constant. `update_interval` is the PV's interval before the reading.
    """
    return silent_until - reading_time > MAX_MISSED_UPDATES * update_interval


def get_previous(values: NDArray[Any]) -> NDArray[Any]:
    """Return the predecessor of each of `values` [samples, ...]. The first is its own predecessor."""
    return np.concatenate([values[:1], values[:-1]])


def find_changes(values: NDArray[Any]) -> BoolArray:
    """Return whether each of `values` [samples, ...] differs from its predecessor."""
    return np.asarray(values != get_previous(values))


def find_segment_starts(is_start: BoolArray) -> IndexArray:
    """Return the index at which each sample's segment starts. Segments start at 0 and where `is_start` [samples]."""
    return np.maximum.accumulate(np.where(is_start, np.arange(len(is_start)), 0))
