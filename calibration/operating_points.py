"""The calibration's data: a bounded list of operating points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from beamtwin.config.array_types import FloatArray

MAX_OBSERVATION_COUNT = 16  # in one operating point
MAX_REPEAT_COUNT = 4  # consecutive points with the same settings
MAX_POINT_COUNT = 120
PROTECTED_POINT_COUNT = 16  # the newest points, which are never pruned for being redundant
OUTLIER_STDS = 4.0  # robust standard deviations from a point's median
MAD_PER_SIGMA = 0.6745


@dataclass
class OperatingPoint:
    """Consecutive observations at the same settings. Inputs and outputs are in the model's order."""

    time: float  # s, Unix, of the last observation
    row: list[float]
    observations: list[list[float]]  # NaN where an output was not measured
    repeat_count: int = 0  # the number of immediately preceding points with the same settings
    after_change: bool = False  # a change of the machine was detected just before this point
    uncalibrated: list[float] = field(default_factory=list)  # the prediction for the array inputs at `time`
    standard_errors: list[float] = field(default_factory=list)  # of the first observation
    setpoints: tuple[float, ...] = ()  # of the knobs; not stored, so empty after a restart

    def add_observation(
        self, time: float, row: list[float], values: list[float], uncalibrated: Sequence[float]
    ) -> None:
        """Append the reading `values`, and update the running means of `row` and `uncalibrated`."""
        self.time = time
        self.observations = [*self.observations, values]
        self.row = self._update_means(self.row, row)
        self.uncalibrated = self._update_means(self.uncalibrated, uncalibrated)

    def _update_means(self, means: list[float], values: Sequence[float]) -> list[float]:
        return [mean + (value - mean) / len(self.observations) for mean, value in zip(means, values, strict=True)]


def summarize_observations(observations: FloatArray, noise: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the mean, count and sum of squared deviations of `observations` [n, outputs], without outliers.

    `noise` [outputs] is a lower bound on the robust standard deviation in the outlier test.
    """
    is_inlier = np.isfinite(observations)
    if len(observations) > 2:
        deviations = np.abs(observations - compute_column_medians(observations))
        is_inlier &= deviations <= OUTLIER_STDS * np.maximum(compute_column_medians(deviations) / MAD_PER_SIGMA, noise)
    count = is_inlier.sum(0).astype(np.float64)
    mean = np.where(is_inlier, observations, 0).sum(0) / count.clip(min=1)
    return mean, count, (np.where(is_inlier, observations - mean, 0) ** 2).sum(0)


def compute_column_medians(values: FloatArray) -> FloatArray:
    """Return the upper median of each column of `values`, ignoring NaNs."""
    medians: FloatArray = np.take_along_axis(np.sort(values, 0), np.isfinite(values).sum(0, keepdims=True) // 2, 0)
    return medians.ravel()


def prune_points(points: list[OperatingPoint], spans: FloatArray) -> None:
    """Remove redundant `points` in place: the middle of a long segment, then an old point near a newer one.

    `spans` [inputs] scale the distances.
    """
    if points[-1].repeat_count >= MAX_REPEAT_COUNT:
        _remove_point(points, len(points) - MAX_REPEAT_COUNT)
        points[-1].repeat_count -= 1
    if len(points) > MAX_POINT_COUNT:
        scaled_rows = np.array([point.row for point in points]) / spans
        distances = np.linalg.norm(scaled_rows[:, None] - scaled_rows, axis=2)
        distances[np.tril_indices(len(points))] = np.inf
        ages = points[-1].time - np.array([point.time for point in points])
        scores = (distances.min(1) + 0.01) / np.sqrt(ages.clip(min=1))
        _remove_point(points, int(scores[:-PROTECTED_POINT_COUNT].argmin()))


def _remove_point(points: list[OperatingPoint], index: int) -> None:
    points[index + 1].after_change |= points[index].after_change
    del points[index]
