"""The uncertainty of an output whose model has no sigma: only nearby observations bound its error."""

from __future__ import annotations

import numpy as np

from beamtwin.config.array_types import BoolArray, FloatArray

from .correction import Correction, compute_squared_distances, evaluate_kernel
from .gaussian_process import MISSING_VALUE_VARIANCE

NUGGET = 1e-3  # of the unit kernel, so that two points that differ by readback noise do not determine a slope
MAX_UNEXPLAINED_FRACTION = 0.5  # of the prior variance; above it, the observations do not support a sigma


def compute_support_precision(correlation: FloatArray, is_measured: BoolArray) -> FloatArray:
    """Invert the kernel `correlation` [outputs, points, points] over the points where `is_measured`."""
    diagonal = np.where(is_measured, NUGGET, MISSING_VALUE_VARIANCE)
    return np.linalg.inv(correlation + diagonal[:, :, None] * np.eye(is_measured.shape[1]))


def compute_support_sigma(correction: Correction, row: FloatArray, mean: FloatArray) -> FloatArray:
    """Return the sigma [outputs] of the model's error at `row` [inputs], where the prediction is `mean`.

    It is zero at an operating point and grows with the distance. It is NaN far from all, and if never measured.
    """
    squared_distances = compute_squared_distances(np, row[None], correction.rows, correction.span, correction.period)
    correlation = evaluate_kernel(squared_distances[0] @ correction.distance_weights).T
    unexplained = 1 - np.vecdot(correlation, np.matvec(correction.support_precision, correlation))
    variance = correction.support_variance * (unexplained - NUGGET).clip(min=0)
    return np.where(unexplained > MAX_UNEXPLAINED_FRACTION, np.nan, correction.convert_to_sigma(np, mean, variance))
