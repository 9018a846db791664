"""CUSUM drift detector, which distinguishes a change of the machine from noise and outliers."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from beamtwin.config.array_types import BoolArray, FloatArray

# Each observation's contribution is clipped, so that an alarm requires at least four.
# In sigmas, for the upper and lower CUSUMs:
CLIP_SIGMAS = 3.0
SLACK_SIGMAS = 0.8
# In sigmas, for the CUSUM of absolute residuals:
ABSOLUTE_CLIP_SIGMAS = 3.75
ABSOLUTE_SLACK_SIGMAS = 1.75
ALARM_LEVEL = 7.0
WARNING_LEVEL = 1.5  # a sum above this may be the start of an alarm
IN_CONTROL_LEVEL = 3.0  # the variance is updated only while the sums are below this
INITIAL_VARIANCE = 1.5  # of the standardized residuals
VARIANCE_WINDOW = 40  # observations, in the exponential moving average of that variance
CORRELATION_WINDOW = 100  # observations, in the exponential moving average of the lag-1 autocorrelation
NEGLIGIBLE_CORRELATION = 0.1  # the sampling error of that estimate; only the excess counts
MAX_CORRELATION = 0.7  # beyond this, a slow drift would hide itself
CORRELATION_CLIP_SIGMAS = 2.0
JITTER_WINDOW = 20  # differences between consecutive predictions
MEDIAN_DIFFERENCE_SIGMAS = 0.954  # the median absolute difference of two normal samples


class CusumDetector:
    """Upper, lower and absolute-value cumulative sums of each output's standardized residuals.

    Noise that is correlated from one observation to the next accumulates like a drift, so the residuals are scaled by
    their long-run standard deviation, as for a first-order autoregressive process.
    """

    def __init__(self, output_count: int) -> None:
        self._previous_scores = np.zeros(output_count)
        self._covariance = np.full(output_count, NEGLIGIBLE_CORRELATION)  # of consecutive scores
        self._correlation = np.zeros(output_count)  # as last estimated in control, which excludes a step
        self._sums = np.zeros((3, output_count))
        self._variance = np.full(output_count, INITIAL_VARIANCE)

    @property
    def is_above_warning_level(self) -> bool:
        return bool(self._sums.max() > WARNING_LEVEL)

    def add_residuals(self, residuals: FloatArray) -> int | None:
        """Add `residuals` [outputs], in sigmas or NaN. Return the index of an output that raises the alarm, or None."""
        is_measured = np.isfinite(residuals)
        scores = np.where(is_measured, residuals, 0) / np.sqrt(self._variance.clip(min=1))
        self._update_correlation(scores, is_measured)
        scores *= np.sqrt((1 - self._correlation) / (1 + self._correlation))
        clipped_scores = scores.clip(-CLIP_SIGMAS, CLIP_SIGMAS)
        increments = np.array([clipped_scores, -clipped_scores, np.abs(scores).clip(max=ABSOLUTE_CLIP_SIGMAS)])
        increments -= [[SLACK_SIGMAS], [SLACK_SIGMAS], [ABSOLUTE_SLACK_SIGMAS]]
        self._sums = (self._sums + is_measured * increments).clip(min=0)
        is_in_control = is_measured & (self._sums.max(0) <= IN_CONTROL_LEVEL)  # a drift must not inflate the variance
        squares = np.where(is_measured, residuals**2, 0).clip(max=CLIP_SIGMAS**2)
        self._variance += is_in_control * (squares - self._variance) / VARIANCE_WINDOW
        if self._sums.max() <= ALARM_LEVEL:
            return None
        alarm_index = int(self._sums.max(0).argmax())
        self._sums[:] = 0
        self._covariance = self._correlation + NEGLIGIBLE_CORRELATION
        return alarm_index

    def _update_correlation(self, scores: FloatArray, is_measured: BoolArray) -> None:
        correlation = (self._covariance - NEGLIGIBLE_CORRELATION).clip(0, MAX_CORRELATION)
        self._correlation = np.where(self._sums.max(0) <= WARNING_LEVEL, correlation, self._correlation)
        scores = scores.clip(-CORRELATION_CLIP_SIGMAS, CORRELATION_CLIP_SIGMAS)
        self._covariance += is_measured * (scores * self._previous_scores - self._covariance) / CORRELATION_WINDOW
        self._previous_scores = np.where(is_measured, scores, self._previous_scores)


class PredictionJitter:
    """The shot-to-shot noise that array inputs, such as camera images, add to the prediction at constant settings."""

    def __init__(self) -> None:
        self._previous: Sequence[float] = ()
        self._differences = deque[FloatArray](maxlen=JITTER_WINDOW)

    @property
    def sigma(self) -> FloatArray | float:
        """The standard deviation [outputs]. It is a median estimate, so a step in the arrays does not inflate it."""
        return np.median(self._differences, axis=0) / MEDIAN_DIFFERENCE_SIGMAS if self._differences else 0.0

    def add_prediction(self, prediction: Sequence[float], has_moved: bool) -> None:
        """Add an uncalibrated `prediction` [outputs], which is empty if the model has no array inputs."""
        if len(prediction) and len(self._previous) and not has_moved:
            self._differences.append(np.abs(np.subtract(prediction, self._previous)))
        self._previous = prediction
