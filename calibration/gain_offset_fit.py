"""Fit the inputs' gains and offsets through the network, by randomized maximum likelihood.

Each sample is fitted to its own perturbed observations and prior mean. The samples approximate the posterior even where
it is curved, as it is after a few moves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch

from beamtwin.config.array_types import BoolArray, FloatArray, IndexArray
from beamtwin.surrogate.model import Model

from .correction import AsinhTransform, wrap_phases
from .gaussian_process import MISSING_VALUE_VARIANCE
from .operating_points import MAX_POINT_COUNT
from .priors import InputPriors

MAX_EXACT_JACOBIAN_POINTS = 12  # with more points the samples are similar, and share one Jacobian
MAX_UNDERDETERMINED_READINGS = 3  # per input
RESTART_COST_MARGIN = 8.0  # a sample whose cost exceeds the median by this, beyond chance, is restarted
LOG_FIT_PREDICTION_RATIO = 0.03  # a smaller transformed prediction, relative to its observation, needs a log fit
LOG_FIT_SCALE_FACTOR = 1e-30  # makes the asinh transform logarithmic
LOG_FIT_SIGMA = 0.2  # of a transformed observation, during the log-scale fit
LOG_FIT_STEP_COUNT = 10
COST_TOLERANCE = 0.7  # a sample has converged when its predicted cost decrease is below this


class Linearization(NamedTuple):
    """The network linearized at the operating points, for each sample. Arrays are [samples, outputs, points, ...]."""

    parameters: FloatArray  # [samples, 2 * inputs]: gain errors, then offsets, in prior sigmas
    means: FloatArray  # transformed
    sigmas: FloatArray  # transformed
    jacobian: FloatArray  # of `means`, with respect to each input

    def replace_samples(self, indices: IndexArray, other: Linearization) -> Linearization:
        """Return a copy with the samples at `indices` replaced by those of `other`."""
        arrays = [array.copy() for array in self]
        for array, replacement in zip(arrays, other, strict=True):
            array[indices] = replacement
        return Linearization(*arrays)

    def select_samples(self, indices: IndexArray) -> Linearization:
        """Return the samples at `indices`."""
        return Linearization(*(array[indices] for array in self))


@cache
def sample_standard_normal(sample_count: int, dimension_count: int, seed: int) -> FloatArray:
    """Return [sample_count, dimension_count]: a row of zeros, then moment-matched standard normal rows.

    Each column has the exact mean and variance. With enough rows, the columns are also exactly uncorrelated.
    """
    rows = np.random.default_rng(seed).standard_normal((dimension_count, sample_count - 1)).T
    if len(rows) > dimension_count:
        u, _, vt = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
        rows = u @ vt
    if len(rows):
        rows = (rows - rows.mean(0)) / rows.std(0, ddof=1)
    return np.vstack([np.zeros((1, dimension_count)), rows])


class GaussianLikelihood:
    """The likelihood of the transformed `targets` [outputs, points], with `covariance` [outputs, points, points]."""

    def __init__(self, targets: FloatArray, covariance: FloatArray) -> None:
        self._targets = targets
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance))

    def compute_residuals(self, linearization: Linearization) -> FloatArray:
        """Return the whitened residuals [samples, outputs * points]: `targets` - `linearization.means`."""
        residuals: FloatArray = np.matvec(self._whitening, self._targets - linearization.means)
        return residuals.reshape(len(residuals), -1)

    def whiten_jacobian(self, jacobian: FloatArray) -> FloatArray:
        """Whiten `jacobian` [samples, outputs, points, parameters] to [samples, outputs * points, parameters]."""
        whitened: FloatArray = self._whitening @ jacobian
        return whitened.reshape(len(jacobian), -1, jacobian.shape[-1])

    def sample_noise(self, sample_count: int) -> FloatArray:
        """Return whitened noise [samples, outputs * points]. A point's noise is unchanged when points are added."""
        output_count, point_count = self._targets.shape
        noise = sample_standard_normal(sample_count, output_count * max(MAX_POINT_COUNT, point_count), 1)
        return noise.reshape(sample_count, output_count, -1)[..., :point_count].reshape(sample_count, -1)


@dataclass(frozen=True)
class GainOffsetFit:
    """The nonlinear least-squares fit of the gains and offsets. It calls `checkpoint` before each network pass."""

    model: Model
    priors: InputPriors
    rows: FloatArray  # [points, inputs]
    measured_indices: IndexArray  # into the model's outputs
    transform: AsinhTransform
    checkpoint: Callable[[], None]

    def linearize(self, parameters: FloatArray) -> Linearization:
        """Evaluate the network and its Jacobian at the operating points, for `parameters` [samples, 2 * inputs]."""
        self.checkpoint()
        gains, offsets = self.priors.compute_gains_and_offsets(parameters)
        effective_rows = wrap_phases(
            np, gains[:, None] * self.rows + offsets[:, None], self.priors.center, self.priors.period
        )
        exact_count = len(parameters) if len(self.rows) <= MAX_EXACT_JACOBIAN_POINTS or self.is_underdetermined else 1
        exact_rows, other_rows = (
            torch.from_numpy(
                array.reshape(len(array) * len(self.rows), -1 if array.size else effective_rows.shape[2])
            ).to(self.model.device)
            for array in (effective_rows[:exact_count], effective_rows[exact_count:])
        )
        mean, sigma = self.model.forward(exact_rows.requires_grad_())
        gradients = [
            torch.autograd.grad(mean[:, output].sum(), exact_rows, retain_graph=True)[0]
            for output in self.measured_indices
        ]
        predictions = [(mean, sigma), self.model.forward(other_rows)] if len(other_rows) else [(mean, sigma)]
        means, sigmas = (
            torch.cat(array).detach().cpu().numpy().reshape(*effective_rows.shape[:2], -1)
            for array in zip(*predictions, strict=True)
        )
        shrinkage_weight, variance = self.transform.compute_shrinkage(
            means[0], self.model.ood_detector.inflate_sigma(np, sigmas[0], self._ood_scores)
        )
        transformed = self.transform.transform_and_shrink(np, means, shrinkage_weight)
        transform_slope = (shrinkage_weight / np.hypot(means, self.transform.scale))[
            :exact_count, :, self.measured_indices
        ].mT
        input_jacobian = (
            torch.stack(gradients)
            .cpu()
            .numpy()
            .reshape(len(gradients), exact_count, *effective_rows.shape[1:])
            .swapaxes(0, 1)
        )
        transformed, transformed_sigmas = (
            np.broadcast_to(array, means.shape)[:, :, self.measured_indices].mT
            for array in (transformed, np.sqrt(variance))
        )
        return Linearization(
            parameters,
            transformed,
            transformed_sigmas,
            np.broadcast_to(input_jacobian * transform_slope[..., None], (*transformed.shape, effective_rows.shape[2])),
        )

    @property
    def is_underdetermined(self) -> bool:
        """Whether the readings are so few that the posterior is wide and curved."""
        point_count, input_count = self.rows.shape
        return bool(point_count * len(self.measured_indices) <= MAX_UNDERDETERMINED_READINGS * input_count)

    @cached_property
    def _ood_scores(self) -> FloatArray:
        return np.asarray(self.model.ood_detector.compute_squared_distance(np, self.rows))

    def compute_parameter_jacobian(self, jacobian: FloatArray) -> FloatArray:
        """Apply the chain rule to `jacobian` [..., points, inputs], giving [..., points, 2 * inputs]."""
        return np.concatenate(
            [jacobian * self.rows * self.priors.gain_sigma, jacobian * self.priors.offset_sigma], axis=-1
        )

    def fit_on_log_scale(self, current: Linearization, targets: FloatArray, is_measured: BoolArray) -> Linearization:
        """Return a starting point for `minimize_cost`, where the network predicts a tiny fraction of a reading.

        The tail of a peak is flat on the asinh scale of `targets` [outputs, points], but has a usable gradient on a log
        scale.
        """
        is_in_tail = np.median(np.abs(current.means), 0) < LOG_FIT_PREDICTION_RATIO * np.abs(targets)
        if not (is_in_tail & is_measured & (np.abs(targets) > 1)).any():
            return current
        scale = self.transform.scale.copy()
        factors = np.where((is_in_tail & is_measured).any(1), LOG_FIT_SCALE_FACTOR, 1.0)
        scale[self.measured_indices] *= factors
        log_fit = replace(self, transform=AsinhTransform(scale, 0.0, self.transform.prior_variance, -np.inf, np.inf))
        variances = np.where(is_measured, LOG_FIT_SIGMA**2, MISSING_VALUE_VARIANCE)
        covariance = variances[:, None] * np.eye(len(self.rows))
        likelihood = GaussianLikelihood(np.arcsinh(np.sinh(targets) / factors[:, None]), covariance)
        return self.linearize(
            log_fit.minimize_cost(log_fit.linearize(current.parameters), likelihood, LOG_FIT_STEP_COUNT).parameters
        )

    def minimize_cost(
        self, current: Linearization, likelihood: GaussianLikelihood, max_step_count: int
    ) -> Linearization:
        """Take up to `max_step_count` Levenberg-Marquardt steps per sample. High-cost ones restart from sample 0."""
        sample_count, parameter_count = current.parameters.shape
        prior_means = sample_standard_normal(sample_count, parameter_count, 0)
        noise = likelihood.sample_noise(sample_count)
        compute_residuals = likelihood.compute_residuals

        def compute_costs(linearization: Linearization, perturbation: float = 1.0) -> FloatArray:
            arrays = (
                compute_residuals(linearization) + perturbation * noise,
                linearization.parameters - perturbation * prior_means,
            )
            total: FloatArray = np.nan_to_num(sum((array**2).sum(1) for array in arrays) / 2, nan=np.inf)
            return total

        damping = np.ones(sample_count)
        step_lengths = np.ones(sample_count)  # damping does not shorten a step in a well-determined direction
        for step in range(max_step_count):
            unperturbed_costs = compute_costs(current, 0.0)
            source_indices = np.arange(sample_count)
            source_indices[0] = unperturbed_costs.argmin()
            if step > 1:
                max_cost = np.median(unperturbed_costs) + RESTART_COST_MARGIN + np.sqrt(parameter_count)
                source_indices[unperturbed_costs > max_cost] = source_indices[0]
            current = current.select_samples(source_indices)
            is_restarted = source_indices != np.arange(sample_count)
            damping[is_restarted] = step_lengths[is_restarted] = 1
            jacobian = likelihood.whiten_jacobian(self.compute_parameter_jacobian(current.jacobian))
            negative_gradient = (
                jacobian.mT @ (compute_residuals(current) + noise)[..., None]
                + (prior_means - current.parameters)[..., None]
            )
            change = np.linalg.solve(
                jacobian.mT @ jacobian + damping[:, None, None] * np.eye(parameter_count), negative_gradient
            )
            change = step_lengths[:, None] * np.nan_to_num(change[..., 0])
            decreases = np.vecdot(change, negative_gradient[..., 0]) / 2
            if decreases.mean() < COST_TOLERANCE:
                break
            is_active = decreases > COST_TOLERANCE
            is_active[0] = True  # `linearize` takes the network's sigma from the first sample
            active_indices = np.flatnonzero(is_active)
            trial = current.replace_samples(
                active_indices, self.linearize(current.parameters[active_indices] + change[active_indices])
            )
            is_better = compute_costs(trial) < compute_costs(current)
            improved_indices = np.flatnonzero(is_better)
            current = current.replace_samples(improved_indices, trial.select_samples(improved_indices))
            is_worse = is_active & ~is_better
            damping = np.where(is_worse, damping * 4, (damping / 2).clip(min=1))
            step_lengths = np.where(is_worse, step_lengths / 2, (step_lengths * 2).clip(max=1))
        return current
