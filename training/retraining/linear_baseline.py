"""Robust linear regression of a model's residuals, as a baseline and for change point detection."""

from __future__ import annotations

import numpy as np

from beamtwin.config.array_types import FloatArray

RIDGE_PENALTY = 1e-3
IRLS_ITERATIONS = 4
CHANGE_ERROR_RATIO = 2.0  # error of the full history over that of the best window, above which there was a change
ACCEPTABLE_ERROR_RATIO = 1.25  # error of the selected window over that of the best
WINDOW_SHRINK_FACTOR = 0.8  # between consecutive window lengths
VALIDATION_FRACTION = 0.1
MIN_VALIDATION_ROWS = 8
MAX_VALIDATION_ROWS = 200


def compute_linear_residuals(features: FloatArray, values: FloatArray, fit_rows: slice = slice(None)) -> FloatArray:
    """Return the absolute residuals [rows] of a robust linear fit of `values` to `features` [rows, features].

    The fit is a ridge regression on `fit_rows` by iteratively reweighted least squares with Huber weights.
    """
    scaled = (features - features[fit_rows].mean(0)) / (features.std(0) + 1e-300)
    design_matrix = np.column_stack([scaled, np.ones(len(scaled))])
    weights = np.ones(len(values))[fit_rows]
    ridge = RIDGE_PENALTY * np.diag([*np.ones(features.shape[1]), 0])
    for _ in range(IRLS_ITERATIONS):
        weighted = design_matrix[fit_rows].T * weights
        coefficients = np.linalg.solve(weighted @ design_matrix[fit_rows] + ridge, weighted @ values[fit_rows])
        residuals: FloatArray = np.abs(design_matrix @ coefficients - values)
        weights = 1 / np.maximum(residuals[fit_rows] / (np.median(residuals[fit_rows]) or np.inf), 1)
    return residuals


def find_last_change_point(features: FloatArray, values: FloatArray) -> int:
    """Return the first index of the time-ordered `values` from which a linear fit predicts the latest rows well."""
    validation_count = int(np.clip(VALIDATION_FRACTION * len(values), MIN_VALIDATION_ROWS, MAX_VALIDATION_ROWS))
    end = len(values) - validation_count
    window_length = end
    errors = {}
    while window_length >= 2 * (features.shape[1] + 4):
        start = end - window_length
        residuals = compute_linear_residuals(features[start:], values[start:], slice(window_length))
        errors[start] = residuals[window_length:].mean()
        window_length = int(window_length * WINDOW_SHRINK_FACTOR)
    if not errors or errors[0] <= CHANGE_ERROR_RATIO * min(errors.values()):
        return 0
    return next(start for start, error in errors.items() if error <= ACCEPTABLE_ERROR_RATIO * min(errors.values()))
