"""Estimate the noise of a measured output from its settled readings alone. No I/O."""

from __future__ import annotations

import math

import numpy as np

from beamtwin.agent.pv.rest_samples import RestSamples
from beamtwin.agent.snapshot import Measurement
from beamtwin.calibration.drift_detector import MEDIAN_DIFFERENCE_SIGMAS
from beamtwin.config import signal_rules

MAX_FAST_INTERVAL_SECONDS = 0.5  # up to this, `Measurement.noise` has enough readings to ignore a step
SMALL_SAMPLE_COUNT = 4.0  # the estimate from n readings is inflated by 1 + this / n
MAX_NOISE_FACTOR = 2.0  # of the estimate from first differences, which one step among few readings cannot inflate


class NoiseEstimator:
    """The noise of one diagnostic, however slow, across moves. Neither a move nor a step of the machine is noise."""

    def __init__(self) -> None:
        self._samples = RestSamples()
        self._acquisition_time = -math.inf
        self._noise: float | None = None  # None until there are enough readings

    def add_measurement(self, measurement: Measurement, segment_id: int) -> None:
        """Record `measurement` if it is a new reading. `segment_id` identifies the steady-state segment."""
        if measurement.acquisition_time != self._acquisition_time:
            self._acquisition_time = measurement.acquisition_time
            settled_id = segment_id if measurement.is_settled else None
            self._samples.add_event(measurement.acquisition_time, measurement.value, settled_id)

    def update_estimate(self) -> None:
        """Estimate the noise from the readings so far."""
        values = self._samples.values
        self._noise = None
        if len(values) >= signal_rules.MIN_NOISE_SAMPLES and signal_rules.is_regular(self._samples.intervals):
            max_noise = MAX_NOISE_FACTOR * float(np.median(np.abs(np.diff(values)))) / MEDIAN_DIFFERENCE_SIGMAS
            self._noise = min(signal_rules.estimate_noise(values), max_noise) * (1 + SMALL_SAMPLE_COUNT / len(values))

    def get_noise(self, measurement: Measurement) -> float:
        """Return the standard deviation of `measurement`; 0 if it is unknown."""
        if self._noise is not None:
            return self._noise
        return measurement.noise if measurement.update_interval <= MAX_FAST_INTERVAL_SECONDS else 0.0
