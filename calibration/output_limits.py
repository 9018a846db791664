"""Limits of calibrated outputs, such as 0 and 100 for a transmission.

Only displayed values are clipped. The fit, drift detection and optimization use the diagnostics' own scale. Otherwise a
diagnostic that reads 2 % high would appear to drift, and its peak would appear flat.

A physical limit always holds, and readings far beyond it show a fault of the diagnostic. Any other limit is only a
property of the training rows, and such readings remove it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.model import Model

from .operating_points import OperatingPoint, compute_column_medians

MAX_EXCESS_FRACTION = 0.1  # of an output's magnitude: more than a diagnostic's noise and gain explain
GAIN_TOLERANCE_FRACTION = 0.04  # of an output's full scale: the gain error of a healthy diagnostic
EXCESS_SIGMAS = 4.0
# A limit is physical if `MIN_SATURATED_FRACTION` of the training rows are within this fraction of the range from it.
SATURATION_WIDTH_FRACTION = 0.01
MIN_SATURATED_FRACTION = 0.05
FULL_PERCENTAGE = 100.0
PERCENTAGE_MARGIN = 1.0  # by which a model that does not clamp its outputs may overshoot


def get_output_limits(model: Model) -> FloatArray:
    """Return the lower and upper limits [2, outputs] that were inferred from the training rows of `model`."""
    if limits := model.network.limits:
        return np.array([bound.tolist() for bound in limits])
    return np.tile([[-np.inf], [np.inf]], len(model.manifest.outputs))


def find_physical_limits(model: Model) -> FloatArray:
    """Return the limits [2, outputs] that no true value exceeds, or infinities.

    These are 100 for a percentage that never exceeded it, and each inferred limit at which training rows accumulate.
    """
    inferred_limits = get_output_limits(model)
    limits = np.tile([[-np.inf], [np.inf]], len(model.manifest.outputs))
    for index, (name, output) in enumerate(model.manifest.outputs.items()):
        low, high = output.range
        if low == high or name not in model.sample:
            continue
        distances = np.abs(model.sample[name] - inferred_limits[:, index, None])
        is_saturated = (distances <= SATURATION_WIDTH_FRACTION * (high - low)).mean(1) >= MIN_SATURATED_FRACTION
        limits[is_saturated, index] = inferred_limits[is_saturated, index]
        if output.units == "%" and low >= -PERCENTAGE_MARGIN and high <= FULL_PERCENTAGE + PERCENTAGE_MARGIN:
            limits[1, index] = FULL_PERCENTAGE
    return limits


def drop_violated_limits(limits: FloatArray, spans: FloatArray, points: Sequence[OperatingPoint]) -> FloatArray:
    """Return the inferred `limits` [2, outputs], with infinity for each that a reading in `points` far exceeds.

    `spans` [outputs] are the widths of the outputs' ranges.
    """
    if not points:
        return limits
    readings = np.array([point.observations[-1] for point in points])
    excess = np.array([limits[0] - readings, readings - limits[1]])
    is_violated = (excess > MAX_EXCESS_FRACTION * np.fmax(spans, compute_column_medians(np.abs(readings)))).any(1)
    return np.where(is_violated, [[-np.inf], [np.inf]], limits)


def get_gain_tolerance(limits: tuple[float, float], training_range: tuple[float, float]) -> float:
    """Return the excess over the physical `limits` that a healthy diagnostic of this `training_range` may show."""
    return GAIN_TOLERANCE_FRACTION * max(abs(bound) for bound in (*limits, *training_range) if math.isfinite(bound))


def find_limit_excess(
    points: Sequence[OperatingPoint], output_index: int, limits: tuple[float, float], tolerance: float, noise: float
) -> float:
    """Return the largest excess of an operating point over `limits`, negative if below them, or 0 within `tolerance`.

    `noise` is the standard deviation of one reading. Points that precede a change of the machine are ignored, since
    that change may be the diagnostic's repair. So are those that a later point at the same settings supersedes.
    """
    low, high = limits
    largest_excess = 0.0
    for next_point, point in pairwise([None, *reversed(points)]):
        if next_point and next_point.after_change:
            break
        assert point
        values = sorted(row[output_index] for row in point.observations if not math.isnan(row[output_index]))
        if not values or (next_point and next_point.repeat_count):
            continue
        # Of two middle values, the one nearer to the limits counts, so that one outlier is not enough.
        excess = max(values[(len(values) - 1) // 2] - high, 0.0) or min(values[len(values) // 2] - low, 0.0)
        if abs(excess) > max(tolerance + EXCESS_SIGMAS * noise / math.sqrt(len(values)), abs(largest_excess)):
            largest_excess = excess
    return largest_excess
