"""Low-latency evaluation of the network and its correction for a single row."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from beamtwin.calibration.correction import Correction, compute_squared_distances
from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.base import ArrayEncoding

# Without a model, a row further than this fraction of the ranges from every operating point is out of distribution.
MAX_POINT_DISTANCE = 0.15
MIN_NOISE_FRACTION = 0.005  # floor of the observation noise, relative to the output's robust standard deviation


class RowEstimate(NamedTuple):
    """The posterior summary for one row. Each field is [outputs], in the model's output order."""

    map_estimate: FloatArray
    mean: FloatArray
    sigma: FloatArray  # about the mean
    noise: FloatArray  # standard deviation of an observation
    uncalibrated: FloatArray


class RowEstimator:
    """A two-stage predictor: `predict_posterior` completes the last call of `predict_map_estimate`."""

    def __init__(self, model: Model) -> None:
        self._single_session = InferenceSession(model)
        self._get_batch_session = cache(partial(InferenceSession, model))
        self._ood_detector = model.ood_detector
        self._is_model_free = model.is_placeholder
        self._row = np.zeros((1, len(model.manifest.inputs)))
        self.has_row = False  # whether `predict_map_estimate` has been called

    def warm_up(self, sample_count: int) -> None:
        """Build and cache the inference session for a batch of `sample_count` posterior samples."""
        self._get_batch_session(sample_count)

    def compute_ood_score(self, row: Sequence[float] | FloatArray, correction: Correction | None) -> float:
        """Return the out-of-distribution score of `row` [inputs]; above 1 is far from the data."""
        if self._is_model_free and correction:
            squared_distances = compute_squared_distances(
                np, np.array([row]), correction.rows, correction.span, correction.period
            )
            return float(squared_distances.sum(2).min()) / MAX_POINT_DISTANCE**2
        return float(self._ood_detector.compute_squared_distance(np, np.asarray(row)))

    def predict_map_estimate(
        self, row: Sequence[float], encoded: ArrayEncoding, correction: Correction | None
    ) -> tuple[FloatArray, float]:
        """Return the maximum a posteriori outputs [outputs] at `row` [inputs], and its out-of-distribution score."""
        self._row[0] = row
        self.has_row = True
        self._single_session.rows[:] = (
            correction.apply_gain_and_offset(np, self._row, slice(1))[0] if correction else self._row
        )
        self._mean, self._sigma = self._single_session.replay(encoded)
        self._ood_score = self.compute_ood_score(self._row[0], correction)
        if self._ood_score > 1 and not self._is_model_free:
            self._sigma = self._ood_detector.inflate_sigma(np, self._sigma, np.array([self._ood_score]))
        if not correction:
            return self._mean[0], self._ood_score
        self._kernel_terms = correction.compute_kernel_terms(np, self._row, self._mean, self._sigma)
        return correction.correct_means(np, self._mean[None], self._kernel_terms)[0, 0], self._ood_score

    def predict_posterior(self, encoded: ArrayEncoding, correction: Correction | None) -> RowEstimate:
        """Return the posterior summary for the row last passed to `predict_map_estimate`."""
        if not correction:
            mean = self._mean[0].copy()
            return RowEstimate(
                mean, mean, self._sigma[0].copy(), MIN_NOISE_FRACTION * self._ood_detector.robust_stds, mean
            )
        means, uncalibrated = self._predict_samples(encoded, correction)
        values = correction.correct_means(np, means[None], self._kernel_terms)
        mean = values.mean(1)
        sigma = correction.compute_sigma(np, mean, values - mean, correction.compute_variance(self._kernel_terms))
        min_noise = MIN_NOISE_FRACTION * (
            correction.output_scale if self._is_model_free else self._ood_detector.robust_stds
        )
        return RowEstimate(
            values[0, 0], mean[0], sigma[0], np.maximum(correction.compute_noise(np, mean[0]), min_noise), uncalibrated
        )

    def _predict_samples(self, encoded: ArrayEncoding, correction: Correction) -> tuple[FloatArray, FloatArray]:
        """Return the network's means for the samples [samples, outputs] and for the uncalibrated row [outputs]."""
        session = self._get_batch_session(len(correction.gains))
        session.rows[:] = correction.apply_gain_and_offset(np, self._row)[0]
        session.rows[0] = self._row[0]  # sample 0 is already computed, so its slot takes the uncalibrated row
        map_estimate = self._mean[0].copy()
        means = session.replay(encoded)[0].copy()
        uncalibrated = means[0].copy()
        means[0] = map_estimate
        return means, uncalibrated
