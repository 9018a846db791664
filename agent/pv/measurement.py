"""Compute an output's measured value and its noise from PV readings."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping

from beamtwin.config.measurements import UnusableValueError, combine_readings, reduce_reading
from beamtwin.config.signal_rules import estimate_noise
from beamtwin.config.variables import Measured

from .transport import Reading

MAX_NOISE_READINGS = 30
NOISE_WINDOW_SECONDS = 10.0
MAX_MAGNITUDE = 1e37  # instruments report an overflow as 9.9e37, FLT_MAX or DBL_MAX


class _MovingAverage:
    """A time-weighted mean over `window` seconds. A monitor sends no updates while its value is constant."""

    def __init__(self, window: float) -> None:
        self._window = window
        self.samples: deque[tuple[float, float, float]] = deque()  # (start time, value, integral up to the start time)

    def add_sample(self, now: float, value: float) -> None:
        """Append `value`, which applies from the time `now`."""
        self.samples.append((now, value, self._extend_integral(self.samples[-1], now) if self.samples else 0.0))

    def compute_mean(self, now: float) -> float:
        """Drop expired samples and return the mean over the window that ends at `now`."""
        while len(self.samples) > 1 and self.samples[1][0] <= now - self._window:
            self.samples.popleft()
        start_time = max(now - self._window, self.samples[0][0])
        if len(self.samples) == 1 or start_time >= now:
            return self.samples[-1][1]
        integral = self._extend_integral(self.samples[-1], now) - self._extend_integral(self.samples[0], start_time)
        return integral / (now - start_time)

    @staticmethod
    def _extend_integral(sample: tuple[float, float, float], end_time: float) -> float:
        start_time, value, integral = sample
        return integral + value * (end_time - start_time)


class OutputMeasurer:
    """The measurement of one output. `readings` must hold a valid reading of each source PV; `now` is in seconds."""

    def __init__(self, spec: Measured) -> None:
        self._spec = spec
        self._averages = [_MovingAverage(spec.window) for _ in spec.sources]
        self._recent_values: deque[tuple[float, float]] = deque(maxlen=MAX_NOISE_READINGS)

    def add_readings(self, readings: Mapping[str, Reading], now: float) -> None:
        """Add `readings`, received at `now`, to the moving averages and the noise estimate."""
        source_values = self.reduce_sources(readings)
        self._recent_values.append((now, self.combine_sources(source_values)))
        if self._spec.window:
            for average, source_value in zip(self._averages, source_values, strict=True):
                average.add_sample(now, source_value)

    def clear_history(self) -> None:
        """Discard all samples, so that no average spans an interval without beam or connection."""
        self._recent_values.clear()
        for average in self._averages:
            average.samples.clear()

    def compute_value(self, readings: Mapping[str, Reading], now: float) -> float:
        """Return the output's moving average at `now`, or its value from `readings` if there are no samples."""
        if self._averages[0].samples:
            return self.combine_sources([average.compute_mean(now) for average in self._averages])
        return self.combine_sources(self.reduce_sources(readings))

    def estimate_noise(self, now: float) -> float:
        """Return the standard deviation of `compute_value` from the samples just before `now`; 0 if too few."""
        recent_values = [
            value for sample_time, value in self._recent_values if now - sample_time < NOISE_WINDOW_SECONDS
        ]
        return estimate_noise(recent_values) / math.sqrt(len(self._averages[0].samples) or 1)

    def reduce_sources(self, readings: Mapping[str, Reading]) -> list[float]:
        """Return one scalar per source PV of `readings`. A scalar divisor is not reduced."""
        (pv, value), *divisors = ((pv, readings[pv].value) for pv in self._spec.sources)
        divisor_values = [
            value if isinstance(value, float) else reduce_reading(pv, value, self._spec) for pv, value in divisors
        ]
        reduced_value = reduce_reading(pv, value, self._spec)
        if abs(reduced_value) > MAX_MAGNITUDE:
            raise UnusableValueError(f"{pv} reports an overflow: {reduced_value:g}")
        return [reduced_value, *divisor_values]

    def combine_sources(self, source_values: list[float]) -> float:
        """Return the scaled value or ratio of `source_values`. Raise `UnusableValueError` if it is not finite."""
        value: float = (
            math.nan if self._spec.divide_by and source_values[1] == 0 else combine_readings(source_values, self._spec)
        )
        if not math.isfinite(value):
            raise UnusableValueError(f"{self._spec.divide_by or self._spec.pv} gives no finite measurement")
        return value
