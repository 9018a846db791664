"""The readings of one guard that the model does not predict, as a bounded list of samples over the knobs.

A reading is the sum of a function of the knobs and a background, which is everything else that affects it. A change
of the reading at constant settings is a change of the background, and so shifts every sample.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config

from .correction import compute_squared_distances
from .operating_points import MAX_OBSERVATION_COUNT, MAX_POINT_COUNT

# Distances are Euclidean, in units of each knob's `max_step`.
SAME_SETTINGS_DISTANCE = 1e-3
RAMP_SAMPLE_SPACING = 0.15
RAMP_VALUE_SPACING = 0.1  # fraction of the readings' range
CHANGE_SIGMAS = 4.0  # of the noise; a larger change at constant settings is a step of the background
MIN_NOISE_DIFFERENCES = 4
MAX_NOISE_DIFFERENCES = 30
MEDIAN_DIFFERENCE_SIGMAS = 0.954  # median absolute difference of successive samples of Gaussian noise
SETTLED_RETENTION_FACTOR = 10.0  # on the pruning score of a settled sample
PROTECTED_SAMPLE_COUNT = 30  # the newest samples, which are never pruned


class GuardSample(NamedTuple):
    """The mean of `reading_count` readings at the knob positions `row`."""

    time: float  # s, Unix, of the last reading
    row: Sequence[float]  # in the order of the config's knobs
    value: float
    noise: float = 0.0  # standard deviation of one reading
    reading_count: int = 1
    is_settled: bool = False  # taken at constant settings, not during a ramp


@dataclass(frozen=True)
class KnobMetric:
    """The distance between knob positions. Fields are [knobs]."""

    steps: FloatArray  # each knob's `max_step`
    periods: FloatArray  # 0 for a knob that is not a phase

    @classmethod
    def from_config(cls, config: Config) -> KnobMetric:
        """Build the metric of the knobs of `config`."""
        return cls(
            np.array([tune.max_step for tune in config.knobs.values()], np.float64),
            np.array([config.inputs[name].period or 0.0 for name in config.knobs], np.float64),
        )

    def compute_squared_distances(self, rows: FloatArray, others: FloatArray) -> FloatArray:
        """Return the squared distances [rows, others, knobs] along each knob."""
        periods = self.periods if self.periods.any() else None
        return np.asarray(compute_squared_distances(np, rows, others, self.steps, periods))

    def compute_distances(self, row: Sequence[float], samples: Sequence[GuardSample]) -> FloatArray:
        """Return the distance [samples] from `row` to each of `samples`."""
        others = np.array([sample.row for sample in samples], np.float64).reshape(len(samples), len(row))
        return np.asarray(np.sqrt(self.compute_squared_distances(np.array([row]), others)[0].sum(1)))


class GuardHistory:
    """The samples of one guard in one context, oldest first. `data` is an earlier result of `serialize`."""

    def __init__(self, metric: KnobMetric, data: Mapping[str, Any] | None = None) -> None:
        self._metric = metric
        # The values of these samples exclude the background.
        self._samples = [GuardSample(**sample) for sample in data["samples"]] if data else []
        self._background: float = data["background"] if data else 0.0
        self._min_reading: float = data["min"] if data else np.inf
        self._max_reading: float = data["max"] if data else -np.inf
        self._differences: deque[float] = deque(maxlen=MAX_NOISE_DIFFERENCES)
        self._last_reading: GuardSample | None = None

    def serialize(self) -> dict[str, Any]:
        """Return the history as JSON data. This is part of a stored format: see docs/reference/formats.md."""
        return {
            "samples": [sample._asdict() for sample in self._samples],
            "background": self._background,
            "min": self._min_reading,
            "max": self._max_reading,
        }

    def get_samples(self) -> list[GuardSample]:
        """Return the samples at the present background, clipped to the range of all readings so far."""
        return [
            sample._replace(value=min(max(sample.value + self._background, self._min_reading), self._max_reading))
            for sample in self._samples
        ]

    def add_reading(self, reading: GuardSample) -> bool:
        """Add one `reading`, whose `noise` is a lower bound. Return False if it only refines the newest sample."""
        self._min_reading = min(self._min_reading, reading.value)
        self._max_reading = max(self._max_reading, reading.value)
        sample = reading._replace(value=reading.value - self._background, noise=self._estimate_noise(reading))
        distances = self._metric.compute_distances(reading.row, self._samples)
        repeated_indices = np.flatnonzero(distances <= SAME_SETTINGS_DISTANCE).tolist()
        for index in repeated_indices:
            if self._samples[index].is_settled:
                return sample.is_settled and self._update_settled_sample(index, sample)
        if sample.is_settled:
            self._samples = [other for index, other in enumerate(self._samples) if index not in repeated_indices]
        elif self._is_last_sample_redundant(sample, distances):
            self._samples.pop()
        self._samples.append(sample)
        while len(self._samples) > MAX_POINT_COUNT:
            del self._samples[self._find_least_informative_index()]
        return True

    def _estimate_noise(self, reading: GuardSample) -> float:
        previous = self._last_reading
        self._last_reading = reading
        if previous and previous.is_settled and reading.is_settled and previous.row == reading.row:
            self._differences.append(abs(reading.value - previous.value))
        if len(self._differences) < MIN_NOISE_DIFFERENCES:
            return reading.noise
        return max(reading.noise, statistics.median(self._differences) / MEDIAN_DIFFERENCE_SIGMAS)

    def _update_settled_sample(self, index: int, sample: GuardSample) -> bool:
        """Merge `sample` into the one at `index`, which becomes the newest. Return whether it was not already."""
        previous = self._samples.pop(index)
        change = sample.value - previous.value
        if abs(change) > CHANGE_SIGMAS * sample.noise:
            self._background += change
            # The step occurred at an unknown time since `previous`, so remove it from the later samples that show it.
            self._samples[index:] = [
                later._replace(value=later.value - change) if (later.value - previous.value) / change > 0.5 else later
                for later in self._samples[index:]
            ]
        elif previous.reading_count < MAX_OBSERVATION_COUNT:
            count = previous.reading_count + 1
            previous = previous._replace(value=previous.value + change / count, reading_count=count)
        else:  # an exponential moving average follows a slow drift
            self._background += change / MAX_OBSERVATION_COUNT
        is_revisit = index < len(self._samples)
        if is_revisit:  # a copy keeps its index, where it may separate two violations
            self._samples.insert(index, previous._replace(is_settled=False))
        self._samples.append(previous._replace(time=sample.time, noise=sample.noise))
        return is_revisit

    def _is_last_sample_redundant(self, sample: GuardSample, distances: FloatArray) -> bool:
        """Return whether the newest sample adds nothing between its predecessor and `sample`, which follows it."""
        if len(self._samples) < 2 or self._samples[-1].is_settled or distances[-2] > RAMP_SAMPLE_SPACING:
            return False
        values = [self._samples[-2].value, self._samples[-1].value, sample.value]
        tolerance = RAMP_VALUE_SPACING * (self._max_reading - self._min_reading) + CHANGE_SIGMAS * sample.noise
        return bool(max(values) - min(values) <= tolerance and distances[-1] <= distances[-2])

    def _find_least_informative_index(self) -> int:
        """Return the index of an old sample whose position and value are close to those of its neighbors in time."""
        rows = np.array([sample.row for sample in self._samples]) / self._metric.steps
        values = np.array([sample.value for sample in self._samples])
        value_spacing = RAMP_VALUE_SPACING * (self._max_reading - self._min_reading) or 1.0
        gaps = np.linalg.norm(np.diff(rows, axis=0), axis=1) + np.abs(np.diff(values)) / value_spacing
        weights = [SETTLED_RETENTION_FACTOR if sample.is_settled else 1.0 for sample in self._samples]
        ages = np.arange(len(values), 0, -1)
        scores = (np.append(gaps, 0) + np.insert(gaps, 0, gaps[0]) + RAMP_SAMPLE_SPACING) * weights / ages**2
        return int(scores[:-PROTECTED_SAMPLE_COUNT].argmin())
