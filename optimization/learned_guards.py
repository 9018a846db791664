"""The bounds of guards that the model does not predict, as constraints learned from their readings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from beamtwin.calibration.correction import convert_arrays
from beamtwin.calibration.guard_fit import BoundPosterior, BoundSamples, fit_bound
from beamtwin.calibration.guard_history import GuardSample, KnobMetric
from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config, Constraint

NOISE_MARGIN_SIGMAS = 3.0  # from the bound, since a single reading stops a ramp
MIN_MARGIN = 0.02  # fraction of the distance from the best reading to the bound
MIN_MARGIN_STEPS = 0.04  # at the steepest slope, since readings locate a threshold only to one ramp step
COMFORTABLE_FRACTION = 0.15  # of that distance; a bound whose readings all stay within it restricts nothing
MAX_CURRENT_DISTANCE = 0.3  # in steps, of a sample that stands for the current settings
SIGMAS_PER_VIOLATION = 1.0  # added to the margin for each after the second, since the fit is then overconfident
NOISE_SAMPLE_COUNT = 5  # nearest to the bound, from which the noise at the bound is estimated
# A violation may have had another cause than the knobs, so it expires. Each further violation extends the lifetime.
VIOLATION_LIFETIME_SECONDS = 3600.0
LIFETIME_GROWTH_FACTOR = 4.0
MAX_LIFETIME_GROWTH_COUNT = 4


class LearnedBound:
    """The `bound` of the guard `name`: an upper one if `sign` is 1, and a lower one if it is -1.

    `current` [inputs] are the current settings, in which `knob_indices` index the columns of the samples' rows.
    """

    def __init__(
        self,
        name: str,
        bound: float,
        sign: float,
        samples: Sequence[GuardSample],
        metric: KnobMetric,
        current: Tensor,
        knob_indices: list[int],
    ) -> None:
        self.name = name
        self._metric = metric
        self._current = current
        self._knob_indices = knob_indices
        samples = _drop_expired_violations(samples, bound, sign)
        excesses = np.array([sign * (sample.value - bound) for sample in samples])
        self.violation_count = _count_violations(excesses)
        scale = -excesses.min() if excesses.min() < 0 else excesses.max() or 1.0
        noises = np.array([sample.noise for sample in samples]) / scale
        self._samples = BoundSamples(
            np.array([sample.row for sample in samples], np.float64),
            excesses / scale,
            noises / np.sqrt([sample.reading_count for sample in samples]),
            np.array([sample.is_settled for sample in samples]),
        )
        noise = float(np.median(noises[np.abs(excesses).argsort()[:NOISE_SAMPLE_COUNT]]))
        self._margin = max(NOISE_MARGIN_SIGMAS * noise, MIN_MARGIN)
        distances = metric.compute_distances(current[knob_indices].tolist(), samples)
        self._nearest_index = len(samples) - 1 - int(distances[::-1].argmin())  # the newest, of equally near ones
        self._nearest_excess = float(self._samples.excesses[self._nearest_index])
        self.is_violated = bool(self._nearest_excess > 0 and distances.min() <= MAX_CURRENT_DISTANCE)

    @cached_property
    def posterior(self) -> BoundPosterior | None:
        """The fit on the settings' device, or None if the bound is comfortable or independent of the knobs."""
        if self._samples.excesses.max() < COMFORTABLE_FRACTION - 1:
            return None
        posterior = fit_bound(self._samples, self._metric)
        return posterior and convert_arrays(posterior, partial(torch.tensor, device=self._current.device))

    @cached_property
    def _fit_residual_margin(self) -> float:
        """How far inside the bound the mean is at any sample that violated it. Moves keep that much more margin."""
        assert self.posterior
        rows = self.posterior.rows[self._samples.excesses > 0]
        return max([0.0, *(-self.posterior.predict_mean(torch, rows)).tolist()])

    def list_satisfying_settings(self) -> Iterator[Tensor]:
        """Yield the settings [inputs] at which the bound was satisfied: settled with a margin first, then newest."""
        rows, excesses, sigmas, is_settled = self._samples
        is_better = excesses < self._nearest_excess - NOISE_MARGIN_SIGMAS * np.hypot(
            sigmas, sigmas[self._nearest_index]
        )
        ranks = 2 * is_settled + (excesses <= -self._margin)
        periods = self._metric.periods
        for index in sorted(
            np.flatnonzero(is_better & (excesses <= 0)), key=lambda index: (ranks[index], index), reverse=True
        ):
            changes = rows[index] - self._current[self._knob_indices].cpu().numpy()
            wraps = np.round(changes / np.where(periods == 0, 1, periods)) * periods
            settings = self._current.clone()
            settings[self._knob_indices] = settings.new_tensor(rows[index] - wraps)
            yield settings

    def compute_excess(self, settings: Tensor, sigmas: float, uses_margin: bool = True) -> Tensor:
        """Return how far the mean plus `sigmas` sigma at `settings` [rows, inputs] is beyond the limit, in steps.

        The limit is the bound, less the noise margin if `uses_margin`; or the current reading if that is worse.
        """
        assert self.posterior
        rows = settings[:, self._knob_indices]
        nearest_row = self.posterior.rows[self._nearest_index]
        mean, variance, covariance = self.posterior.predict_moments(
            torch, torch.cat([nearest_row[None], rows]), nearest_row
        )
        if sigmas > 0:
            sigmas += SIGMAS_PER_VIOLATION * max(self.violation_count - 2, 0)
        margin = uses_margin * (max(self._margin, MIN_MARGIN_STEPS * self.posterior.slope) + self._fit_residual_margin)
        # The reading at the nearest sample is known, so predict the change from it.
        change_sigma = (variance + variance[0] - 2 * covariance).clamp(min=1e-12).sqrt()
        excess = mean - mean[0] + sigmas * change_sigma + min(self._nearest_excess + margin, 0.0)
        if self.posterior.is_at_floor[self._nearest_index]:  # a censored reading is only an upper bound
            excess = excess.minimum(mean + sigmas * variance.sqrt() + margin)
        result: Tensor = excess[1:] / self.posterior.slope
        return result

    def predict_mean(self, settings: Tensor) -> Tensor:
        """Return the mean excess [rows] at `settings` [rows, inputs], in steps at the steepest slope."""
        assert self.posterior
        mean: Tensor = self.posterior.predict_mean(torch, settings[:, self._knob_indices]) / self.posterior.slope
        return mean

    def compute_variance_reduction(self, settings: Tensor, target: Tensor) -> Tensor:
        """Return the expected fraction [rows] of the variance at `target` that a reading at `settings` removes."""
        assert self.posterior
        rows = torch.cat([target[None], settings])[:, self._knob_indices]
        mean, variance, covariance = self.posterior.predict_moments(torch, rows, rows[0])
        noise_variance = (self._margin / NOISE_MARGIN_SIGMAS) ** 2 / NOISE_SAMPLE_COUNT
        uncensored_probability = torch.special.ndtr((mean - self.posterior.floor) / variance.sqrt())
        fractions: Tensor = uncensored_probability * covariance.square() / (variance[0] * (variance + noise_variance))
        return fractions[1:]


def _count_violations(excesses: FloatArray) -> int:
    """Return how often `excesses`, which are in order of time, become positive."""
    return int(((excesses[1:] > 0) & (excesses[:-1] <= 0)).sum())


def _drop_expired_violations(samples: Sequence[GuardSample], bound: float, sign: float) -> list[GuardSample]:
    excesses = np.array([sign * (sample.value - bound) for sample in samples])
    growth_count = min(max(_count_violations(excesses) - 1, 0), MAX_LIFETIME_GROWTH_COUNT)
    expiry_time = samples[-1].time - VIOLATION_LIFETIME_SECONDS * LIFETIME_GROWTH_FACTOR**growth_count
    return [
        sample for sample, excess in zip(samples, excesses, strict=True) if excess <= 0 or sample.time > expiry_time
    ]


def build_learned_bounds(
    config: Config,
    constraints: Mapping[str, Constraint],
    samples: Mapping[str, Sequence[GuardSample]],
    input_names: Sequence[str],
    current: Tensor,
) -> list[LearnedBound]:
    """Return the bounds in `constraints` of each guard that has `samples`. `current` is ordered as `input_names`."""
    metric = KnobMetric.from_config(config)
    knob_indices = [input_names.index(name) for name in config.knobs]
    return [
        LearnedBound(name, bound, sign, guard_samples, metric, current, knob_indices)
        for name, guard_samples in samples.items()
        for bound, sign in ((constraints[name].max, 1.0), (constraints[name].min, -1.0))
        if guard_samples and bound is not None and math.isfinite(bound)
    ]
