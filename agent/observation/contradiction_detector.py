"""Detect a measurement that contradicts the published prediction, without relying on observations or fits. No I/O."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

from beamtwin.agent.prediction.row_estimator import MIN_NOISE_FRACTION
from beamtwin.agent.snapshot import Measurement
from beamtwin.calibration.drift_detector import MEDIAN_DIFFERENCE_SIGMAS

from .diagnostic import Diagnostic

ALARM_SIGMAS = 4.0
AGREEMENT_SIGMAS = 3.0
# In blocks. The alarm leaves time for the fit that follows a move, and for a second reading of a slow diagnostic.
MIN_ALARM_COUNT = 4
MAX_ALARM_COUNT = 7
ALARM_CLEAR_COUNT = 2
ARRIVAL_MARGIN_SECONDS = 0.3  # for a reading to arrive and be polled
MAX_LAG_SECONDS = 120.0
MAX_INDEPENDENT_READINGS = 4  # credited to one block, since consecutive readings are correlated
SCATTER_LAG = 4  # blocks between the residuals whose difference measures correlated noise
SCATTER_WINDOW = 60  # such differences
MIN_SCATTER_COUNT = 2 * SCATTER_LAG + 1  # so that one step cannot determine their median


class ContradictionDetector:
    """The test of one `diagnostic`. `add_sample` collects residuals, and `end_block` tests their median.

    `error_sigma` is the size of a significant residual, or 0. A residual raises `is_alarm` only if it also exceeds
    the diagnostic's resolution and ordinary gain error.
    """

    def __init__(self, diagnostic: Diagnostic) -> None:
        self._diagnostic = diagnostic
        self._predictions = deque[tuple[float, float]]()  # (time, value), over the diagnostic's lag
        self._unsettled_time = -math.inf
        self._measurement = Measurement(math.nan)
        self._block_residuals: list[float] = []
        self._block_values: list[float] = []
        self._steady_residuals = deque[float](maxlen=SCATTER_LAG + 1)
        self._differences = deque[float](maxlen=SCATTER_WINDOW)
        self._was_significant = False
        self._disagreement_count = 0
        self._agreement_count = 0
        self.residual = 0.0  # of the last block
        self.error_sigma = 0.0
        self.is_alarm = False

    def add_sample(self, now: float, measurement: Measurement, prediction: float) -> None:
        """Compare `measurement` with the published `prediction` at the monotonic time `now`.

        While the inputs move, a reading may reflect any prediction within the diagnostic's lag, so its residual is its
        distance from their range.
        """
        lag = self._diagnostic.response_seconds + measurement.update_interval + ARRIVAL_MARGIN_SECONDS
        self._predictions.append((now, prediction))
        while self._predictions[0][0] < now - min(lag, MAX_LAG_SECONDS):
            self._predictions.popleft()
        if not measurement.is_settled:
            self._unsettled_time = now
        if now <= self._unsettled_time + self._diagnostic.window_seconds:
            values = [value for _, value in self._predictions]
            prediction = min(max(measurement.value, min(values)), max(values))
            self._steady_residuals.clear()
        self._measurement = measurement
        self._block_residuals.append(measurement.value - prediction)
        self._block_values.append(measurement.value)

    def end_block(self, sigma: float, resolution: float) -> None:
        """Test the samples since the last call, given the prediction's `sigma` and the diagnostic's `resolution`."""
        if not self._block_residuals:
            self.error_sigma = 0.0
            self._count_agreement()
            return
        self.residual = median(self._block_residuals)
        value = median(self._block_values)
        total_sigma = math.hypot(sigma, self._estimate_noise())
        self._block_residuals = []
        self._block_values = []
        self._update_scatter()

        min_sigma = math.hypot(MIN_NOISE_FRACTION * self._diagnostic.get_scale(value), resolution / math.sqrt(12))
        error = abs(self.residual) - self._diagnostic.compute_tolerated_excess(value)
        self._update_alarm(error, math.hypot(total_sigma, min_sigma))
        is_significant = abs(self.residual) > AGREEMENT_SIGMAS * total_sigma
        self.error_sigma = abs(self.residual) if self.is_alarm or (is_significant and self._was_significant) else 0.0
        self._was_significant = is_significant

    def clear_alarm(self) -> None:
        """End the alarm, and count disagreements from zero."""
        self._disagreement_count = 0
        self.is_alarm = False

    def _estimate_noise(self) -> float:
        """Return the standard deviation of a block's residual: from white noise, or as observed if that is larger."""
        reading_count = 1 if self._diagnostic.window_seconds else len(set(self._block_values))
        white_noise = self._measurement.noise / math.sqrt(min(reading_count, MAX_INDEPENDENT_READINGS))
        if len(self._differences) < MIN_SCATTER_COUNT:
            return self._measurement.noise
        return max(white_noise, median(self._differences) / MEDIAN_DIFFERENCE_SIGMAS)

    def _update_scatter(self) -> None:
        self._steady_residuals.append(self.residual)
        if len(self._steady_residuals) > SCATTER_LAG:
            self._differences.append(abs(self.residual - self._steady_residuals[0]))

    def _update_alarm(self, error: float, sigma: float) -> None:
        alarm_count = min(MIN_ALARM_COUNT + int(self._measurement.update_interval), MAX_ALARM_COUNT)
        if error > ALARM_SIGMAS * sigma:
            self._agreement_count = 0
            self._disagreement_count += 1
            self.is_alarm |= self._disagreement_count >= alarm_count
        elif error <= AGREEMENT_SIGMAS * sigma:
            self._count_agreement()

    def _count_agreement(self) -> None:
        self._agreement_count += 1
        if self._agreement_count >= ALARM_CLEAR_COUNT:
            self.clear_alarm()
