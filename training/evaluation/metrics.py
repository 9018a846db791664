"""Prediction accuracy metrics and conformal calibration of sigma."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.storage.manifest import Score

Z_SCORE_95 = 1.96
EMPTY_SCORE = Score(mape=None, r2=None, abs95=None, coverage95=None)


def compute_score(actual: FloatArray, mean: FloatArray, sigma: FloatArray) -> Score:
    """Score the predicted `mean` and `sigma` [rows] against `actual`, over the rows where both values are finite."""
    is_finite = np.isfinite(actual) & np.isfinite(mean)
    if not is_finite.any():
        return EMPTY_SCORE
    actual = actual[is_finite]
    errors = np.abs(mean[is_finite] - actual)
    sigma = sigma[is_finite]
    nonzero = actual != 0
    return Score(
        mape=100 * np.mean(errors[nonzero] / np.abs(actual[nonzero])) if nonzero.any() else None,
        r2=1 - np.mean(errors**2) / np.var(actual) if np.ptp(actual) else None,
        abs95=np.quantile(errors, 0.95),
        coverage95=None if np.isnan(sigma).all() else float(np.mean(errors <= Z_SCORE_95 * sigma)),
    )


def compute_conformal_factor(actual: FloatArray, mean: FloatArray, sigma: FloatArray) -> float:
    """Return the factor on `sigma` with which 1.96 sigma covers 95 % of new rows (split conformal prediction)."""
    ratios = np.sort((np.abs(mean - actual) / sigma)[np.isfinite(actual)])
    if not len(ratios):
        return 1.0
    rank = min(math.ceil(0.95 * (len(ratios) + 1)), len(ratios))
    return float(ratios[rank - 1]) / Z_SCORE_95 or 1.0


def compute_held_out_score(actual: FloatArray, mean: FloatArray, sigma: FloatArray) -> Score:
    """Score each half of the rows with `sigma` calibrated on the other half.

    Calibrating and scoring on the same rows would give 95 % coverage by construction.
    """
    is_first_half = np.cumsum(np.isfinite(actual)) % 2 == 0
    factors = [
        compute_conformal_factor(actual[half], mean[half], sigma[half]) for half in (~is_first_half, is_first_half)
    ]
    return compute_score(actual, mean, sigma * np.where(is_first_half, *factors))


class ArrayScoreAccumulator:
    """An incremental score of an array output. A row's error is the sum of its elements' absolute errors."""

    def __init__(self) -> None:
        self._row_errors: list[FloatArray] = [np.empty(0)]
        self._absolute_sum = self._squared_error = 0.0
        self._reference_row: Any = None  # subtracted before summing, to avoid cancellation at a large offset
        self._sum: Any = 0.0
        self._sum_of_squares = 0.0

    def add_batch(self, actual: NDArray[Any], predicted: NDArray[Any]) -> None:
        """Accumulate `actual` and `predicted` [rows, *shape], skipping rows with non-finite values."""
        actual = actual.reshape(len(actual), -1).astype(np.float64)
        residuals = predicted.reshape(actual.shape) - actual
        if not (is_finite := np.isfinite(residuals).all(axis=1)).any():
            return
        actual = actual[is_finite]
        residuals = residuals[is_finite]
        self._reference_row = actual[0] if self._reference_row is None else self._reference_row
        self._row_errors.append(np.abs(residuals).sum(axis=1))
        self._absolute_sum += np.abs(actual).sum()
        self._squared_error += np.square(residuals).sum()
        self._sum += (actual - self._reference_row).sum(axis=0)
        self._sum_of_squares += np.square(actual - self._reference_row).sum()

    def compute_score(self) -> Score:
        """Return the score of all accumulated rows."""
        if not len(errors := np.concatenate(self._row_errors)):
            return EMPTY_SCORE
        total_sum_of_squares = self._sum_of_squares - np.square(self._sum).sum() / len(errors)
        return Score(
            mape=100 * errors.sum() / self._absolute_sum if self._absolute_sum else None,
            r2=1 - self._squared_error / total_sum_of_squares if total_sum_of_squares > 0 else None,
            abs95=np.quantile(errors, 0.95),
            coverage95=None,
        )


def compute_errors_by_loss(actual: FloatArray, mean: FloatArray) -> list[tuple[int, float | None]]:
    """Return (row count, 95th percentile absolute error) for each 10-point bin of beam loss, in ascending order.

    `actual` and `mean` [rows] are transmissions in %. The percentile of an empty bin is None.
    """
    is_finite = np.isfinite(actual) & np.isfinite(mean)
    bin_indices = ((100 - actual[is_finite]) // 10).clip(0, 9)
    errors = np.abs(mean - actual)[is_finite]
    groups = [errors[bin_indices == index] for index in range(10)]
    return [(len(group), float(np.quantile(group, 0.95)) if len(group) else None) for group in groups]
