"""Batched, differentiable predictions of a model with its calibration applied."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from beamtwin.surrogate.model import Model

from .correction import Correction, convert_arrays


class PosteriorPrediction(NamedTuple):
    """The posterior predictive distribution. Each field but `samples` is [rows, outputs]."""

    mean: Tensor
    sigma: Tensor
    samples: Tensor  # [rows, samples, outputs]: the prediction for each sample of the gains and offsets
    residual_sigma: Tensor  # of the change from the current settings, in addition to the samples' variation


class CalibratedModel:
    """A `model` with an optional `correction`. Changes are relative to `current_row` [inputs]."""

    def __init__(self, model: Model, correction: Correction | None, current_row: Tensor) -> None:
        to_device = partial(torch.tensor, device=model.device)
        self._model = model
        self._current_row = current_row[None]
        self._ood_detector = convert_arrays(model.ood_detector, to_device)
        self.correction = convert_arrays(correction, to_device) if correction else None
        if self.correction:
            self._current_prediction = self._predict_network(self.correction, self._current_row, slice(None))

    def _predict_network(self, correction: Correction, rows: Tensor, sample_slice: slice) -> tuple[Tensor, Tensor]:
        """Return the network's means [rows, samples, outputs] for `sample_slice`, and the first sample's sigma."""
        effective_rows = correction.apply_gain_and_offset(torch, rows, sample_slice)
        means, sigmas = (
            tensor.reshape(*effective_rows.shape[:2], -1)
            for tensor in self._model.forward(effective_rows.flatten(0, 1))
        )
        return means, self._inflate_sigma(rows, sigmas[:, 0].detach())

    def _inflate_sigma(self, rows: Tensor, sigma: Tensor) -> Tensor:
        inflated: Tensor = self._ood_detector.inflate_sigma(
            torch, sigma, self._ood_detector.compute_squared_distance(torch, rows.detach())
        )
        return inflated

    def compute_compensations(self, row: Tensor) -> Tensor:
        """Return the changes [samples, inputs] of `row` that give each sample the mean of the effective inputs."""
        if not (correction := self.correction):
            return torch.zeros_like(row[None])
        effective_rows: Tensor = row * correction.gains + correction.offsets
        changes: Tensor = (effective_rows.mean(0) - effective_rows) / correction.gains
        return changes

    def __call__(self, rows: Tensor, sample_count: int | None = None) -> PosteriorPrediction:
        """Predict at `rows` [rows, inputs], from the first `sample_count` posterior samples, or from all."""
        if not (correction := self.correction):
            mean, sigma = self._model.forward(rows)
            sigma = self._inflate_sigma(rows, sigma)
            return PosteriorPrediction(mean, sigma, mean[:, None], sigma)
        means, sigma = self._predict_network(correction, rows, slice(sample_count))
        rows = torch.cat([self._current_row, rows])
        sigma = torch.cat([self._current_prediction[1], sigma])
        means = torch.cat([self._current_prediction[0][:, :sample_count], means])
        kernel_terms = correction.compute_kernel_terms(torch, rows, means[:, 0].detach(), sigma)
        values = correction.correct_means(torch, means, kernel_terms)
        mean = values.mean(1)
        deviations = values - mean[:, None]
        sigma = correction.compute_sigma(torch, mean.detach(), deviations, correction.compute_variance(kernel_terms))
        change_variance = correction.compute_change_variance(torch, rows, kernel_terms)
        residual_sigma = correction.convert_to_sigma(torch, mean.detach(), change_variance)
        return PosteriorPrediction(mean[1:], sigma[1:], values[1:], residual_sigma[1:])
