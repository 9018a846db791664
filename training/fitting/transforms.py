"""Data-driven selection of the asinh transform that standardizes each variable."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from beamtwin.config.array_types import FloatArray


@dataclass(frozen=True)
class SinhTransform:
    """The map value = offset + scale * sinh(gain * z + shift), clipped to `lower_bound`..`upper_bound`.

    The field names are the buffer names of `ResidualEnsemble`.
    """

    offset: float
    scale: float
    gain: float
    shift: float
    lower_bound: float
    upper_bound: float

    def standardize(self, values: FloatArray | float) -> FloatArray:
        """Return the standardized z for `values`."""
        return np.asarray((np.arcsinh((values - self.offset) / self.scale) - self.shift) / self.gain)


def choose_output_transform(values: FloatArray, units: str) -> SinhTransform:
    """Return a transform that standardizes the finite `values` [rows], in `units`, to mean 0 and variance 1."""
    lower_bound, upper_bound = _infer_bounds(values, units)
    median = float(np.median(values))
    if lower_bound == upper_bound:
        return SinhTransform(median, abs(median) * 1e-9 or 1e-30, 1.0, 0.0, lower_bound, upper_bound)
    if math.isfinite(upper_bound - lower_bound):  # bounded: nearly linear, so that absolute errors count equally
        offset = median
        scale = 10 * (upper_bound - lower_bound)
    elif _is_one_sided_skewed(values):  # logarithmic, except for the few values nearest zero
        offset = 0.0
        scale = float(np.quantile(np.abs(values), 0.05)) / 3
        lower_bound, upper_bound = (0.0, upper_bound) if median > 0 else (lower_bound, 0.0)
    else:  # linear in the bulk of the values, logarithmic in long tails
        distances = np.abs(values - median)
        offset = median
        scale = 4 * float(np.median(distances[distances > 0]))
    return _fit_standardization(values, offset, scale, lower_bound, upper_bound)


def choose_input_transform(values: FloatArray) -> SinhTransform:
    """Return a standardizing transform that is nearly linear, or logarithmic if `values` span decades."""
    if is_log_distributed(values):
        return _fit_standardization(values, 0.0, float(np.abs(values).min()), -math.inf, math.inf)
    return _fit_standardization(
        values, float(np.median(values)), 100 * float(np.ptp(values)) or 1.0, -math.inf, math.inf
    )


def is_log_distributed(values: FloatArray) -> bool:
    """Return whether `values` have one sign and are distributed over decades."""
    magnitudes = np.abs(values)
    return _is_one_sided_skewed(values) and bool(
        magnitudes.max() > 50 * magnitudes.min() and magnitudes.mean() > 2 * np.median(magnitudes)
    )


def _fit_standardization(
    values: FloatArray, offset: float, scale: float, lower_bound: float, upper_bound: float
) -> SinhTransform:
    arguments = np.arcsinh((values - offset) / scale)
    return SinhTransform(
        offset, scale, float(arguments.std()) or 1.0, float(arguments.mean()), lower_bound, upper_bound
    )


def _infer_bounds(values: FloatArray, units: str) -> tuple[float, float]:
    """Return the output's physical bounds, inferred from `units` of % or from `values` that saturate at a bound."""
    minimum = float(values.min())
    maximum = float(values.max())
    if minimum == maximum:
        return minimum, maximum
    if units == "%" and minimum >= 0 and maximum <= 100:
        return 0.0, 100.0
    for full_scale in (1.0, 100.0):
        is_saturated = np.count_nonzero(values == full_scale) > 1 or np.mean(values > 0.99 * full_scale) > 0.05
        if minimum >= 0 and maximum <= full_scale and is_saturated:
            return 0.0, full_scale
    return (0.0 if minimum == 0 else -math.inf), (0.0 if maximum == 0 else math.inf)


def _is_one_sided_skewed(values: FloatArray) -> bool:
    """Return whether `values` have one sign, span more than a factor of two, and are skewed away from zero."""
    magnitudes = np.abs(values)
    one_sign = bool((values > 0).all() or (values < 0).all())
    return one_sign and magnitudes.max() > 2 * magnitudes.min() and bool(magnitudes.mean() > np.median(magnitudes))
