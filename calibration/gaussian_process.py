"""One Gaussian process per output for the residual of the gain and offset fit, with MAP hyperparameters."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from beamtwin.config.array_types import FloatArray, IndexArray

from .correction import evaluate_kernel

# Columns of the log hyperparameters. `LENGTH_SCALES` has one column for each input.
NOISE = 0
AMPLITUDE = 1
CONSTANT = 2
DRIFT = 3
JUMP = 4
LENGTH_SCALES = slice(5, None)
NOISE_FLOOR_FRACTION = 0.05  # of the noise variance, which averaging within one operating point cannot remove
MISSING_VALUE_VARIANCE = 1e6
RESTART_LOG_NOISE_RATIO = 0.7  # log(noise / its prior mean), above which the fit gets a second start
MAX_LOG_DEVIATION = 5.0  # of a hyperparameter from its prior mean
MAX_EVALUATION_COUNT = 12  # of the hyperparameters' posterior
OUTLIER_SIGMAS = 5.0  # of the leave-one-out prediction
MAX_OUTLIER_FRACTION = 0.1  # of the operating points
MIN_OUTLIER_TEST_POINTS = 6
DOWNWEIGHTED_SIGMAS = 2.5  # an outlier is down-weighted to this; removing it would bias the noise estimate low


class Hyperprior(NamedTuple):
    """Independent normal priors of the log hyperparameters."""

    mean: FloatArray  # [outputs, hyperparameters]
    sigma: FloatArray  # [hyperparameters]

    def select_outputs(self, indices: IndexArray) -> Hyperprior:
        """Return the hyperprior of the outputs at `indices`."""
        return Hyperprior(self.mean[indices], self.sigma)


class CovarianceTerms(NamedTuple):
    """The covariance of a `ResidualProcess` and its factors. Each but `amplitudes` is [outputs, points, points]."""

    amplitudes: FloatArray  # [outputs, points]: the kernel's standard deviation
    correlation: FloatArray
    signal: FloatArray  # the kernel's covariance
    total: FloatArray  # with the constant, drift, jump and noise terms


def build_hyperprior(robust_stds: FloatArray, knob_count: int, input_count: int, with_model: bool) -> Hyperprior:
    """Return the hyperprior for outputs with transformed `robust_stds` [outputs], with or without the network."""
    medians = np.empty((len(robust_stds), 5 + input_count))
    medians[:, NOISE] = np.minimum(0.01, robust_stds / 2)
    medians[:, AMPLITUDE] = robust_stds * (0.03 if with_model else 1.0)
    medians[:, CONSTANT] = np.hypot(0.01, 0.02 * robust_stds) if with_model else robust_stds / 2
    medians[:, DRIFT] = 0.01  # fraction of an input's range in one hour
    medians[:, JUMP] = 0.05  # fraction of an input's range
    medians[:, LENGTH_SCALES] = (0.2 if with_model else 0.3) * np.sqrt(max(knob_count, 2))  # in ranges
    return Hyperprior(np.log(medians), np.array([1.0, 1.3, 0.7, 1.0, 1.0] + [0.5 if with_model else 0.3] * input_count))


@dataclass(frozen=True)
class ResidualProcess:
    """The model targets = jacobian @ parameters + Gaussian process + noise, with standard normal parameters.

    Arrays are [outputs, points, ...] unless noted.
    """

    targets: FloatArray
    jacobian: FloatArray
    model_sigmas: FloatArray  # the network's sigma
    counts: FloatArray  # of observations
    noise_squares: FloatArray  # [outputs]: the within-point sum of squares
    noise_dof: FloatArray  # [outputs]: its degrees of freedom
    squared_distances: FloatArray  # [points, points, inputs]
    drift_covariance: FloatArray  # for a unit drift rate
    jump_covariance: FloatArray  # for a unit jump at each detected change point
    outlier_variances: FloatArray  # added to the variance of an outlier

    def select_outputs(self, indices: IndexArray) -> ResidualProcess:
        """Return the process of the outputs at `indices`."""
        arrays = {name: array[indices] for name, array in vars(self).items() if name != "squared_distances"}
        return replace(self, **arrays)

    def compute_covariance_terms(self, hyperparameters: FloatArray) -> CovarianceTerms:
        """Return the covariance at the operating points, for the log `hyperparameters` [outputs, n]."""
        squares = np.exp(2 * hyperparameters)
        amplitudes = np.sqrt(squares[:, AMPLITUDE, None] + self.model_sigmas**2)
        correlation = evaluate_kernel((self.squared_distances @ (0.5 / squares[:, LENGTH_SCALES]).T).transpose(2, 0, 1))
        signal_covariance = amplitudes[:, :, None] * amplitudes[:, None] * correlation
        constant, drift, jump = (squares[:, index, None, None] for index in (CONSTANT, DRIFT, JUMP))
        covariance = signal_covariance + constant + drift * self.drift_covariance + jump * self.jump_covariance
        np.einsum("onn->on", covariance)[:] += (
            self._compute_noise_variance(squares) + self.outlier_variances + MISSING_VALUE_VARIANCE * (self.counts == 0)
        )
        return CovarianceTerms(amplitudes, correlation, signal_covariance, covariance)

    def _compute_noise_variance(self, squares: FloatArray) -> FloatArray:
        return np.asarray(squares[:, NOISE, None] * (1 / self.counts.clip(min=1) + NOISE_FLOOR_FRACTION))

    def compute_posterior(self, covariance: FloatArray) -> MarginalPosterior:
        """Marginalize the parameters by the Woodbury identity, given `covariance` [outputs, points, points]."""
        inverse = np.linalg.inv(covariance)
        weighted_jacobian = inverse @ self.jacobian
        precisions = self.jacobian.mT @ weighted_jacobian
        information = np.matvec(weighted_jacobian.mT, self.targets)
        deviances = np.linalg.slogdet(covariance)[1] + np.vecdot(self.targets, np.matvec(inverse, self.targets))
        parameter_covariance = np.linalg.inv(np.eye(weighted_jacobian.shape[2]) + precisions.sum(0))
        coefficients = np.matvec(inverse, self.targets) - weighted_jacobian @ (
            parameter_covariance @ information.sum(0)
        )
        return MarginalPosterior(
            inverse - weighted_jacobian @ parameter_covariance @ weighted_jacobian.mT,
            coefficients,
            deviances,
            precisions,
            information,
        )

    def compute_hyperparameter_costs(self, hyperparameters: FloatArray, prior: Hyperprior) -> FloatArray:
        """Return each output's -log `prior` of `hyperparameters`, plus the -log likelihood of `noise_squares`."""
        noise = hyperparameters[:, NOISE]
        squared_z_scores = (((hyperparameters - prior.mean) / prior.sigma) ** 2).sum(1)
        costs: FloatArray = 0.5 * (squared_z_scores + self.noise_squares * np.exp(-2 * noise)) + self.noise_dof * noise
        return costs

    def compute_evidence_costs(self, hyperparameters: FloatArray, prior: Hyperprior) -> FloatArray:
        """Return each output's -log evidence, given its first point, at the MAP `hyperparameters`."""
        posterior = self.compute_posterior(self.compute_covariance_terms(hyperparameters).total)
        first_indices = (self.counts > 0).argmax(1)
        return posterior.compute_conditional_costs(first_indices) + self.compute_hyperparameter_costs(
            hyperparameters, prior
        )

    def downweight_outliers(self, hyperparameters: FloatArray) -> ResidualProcess:
        """Return a copy with larger variances for a few leave-one-out outliers. Many would be a real signal."""
        point_count = self.targets.shape[1]
        if point_count < MIN_OUTLIER_TEST_POINTS:
            return self
        process = self
        for _ in range(math.ceil(MAX_OUTLIER_FRACTION * point_count)):
            posterior = process.compute_posterior(process.compute_covariance_terms(hyperparameters).total)
            z_scores = posterior.compute_loo_z_scores() * (process.counts < 3)
            is_outlier = (z_scores > OUTLIER_SIGMAS) & (z_scores == z_scores.max(1, keepdims=True))
            if not is_outlier.any():
                break
            loo_residuals = posterior.coefficients / np.einsum("onn->on", posterior.precision)
            extra_variances = is_outlier * (loo_residuals / DOWNWEIGHTED_SIGMAS) ** 2
            process = replace(process, outlier_variances=process.outlier_variances + extra_variances)
        return process

    def compute_cost_and_gradient(self, hyperparameters: FloatArray, prior: Hyperprior) -> tuple[float, FloatArray]:
        """Return the -log posterior of `hyperparameters` [outputs, n], and its gradient."""
        amplitudes, correlation, signal_covariance, covariance = self.compute_covariance_terms(hyperparameters)
        posterior = self.compute_posterior(covariance)
        squares = np.exp(2 * hyperparameters)
        covariance_gradient = posterior.precision - posterior.coefficients[:, :, None] * posterior.coefficients[:, None]
        signal_gradient = covariance_gradient * signal_covariance
        point_count = len(self.squared_distances)
        gradient = np.empty_like(hyperparameters)
        gradient[:, NOISE] = np.vecdot(np.einsum("onn->on", covariance_gradient), self._compute_noise_variance(squares))
        gradient[:, NOISE] += self.noise_dof - self.noise_squares / squares[:, NOISE]
        gradient[:, AMPLITUDE] = (signal_gradient.sum(2) / amplitudes**2).sum(1) * squares[:, AMPLITUDE]
        for index, term in ((CONSTANT, 1.0), (DRIFT, self.drift_covariance), (JUMP, self.jump_covariance)):
            gradient[:, index] = (covariance_gradient * term).sum((1, 2)) * squares[:, index]
        distance_gradient = (signal_gradient * correlation).reshape(
            -1, point_count**2
        ) @ self.squared_distances.reshape(point_count**2, -1)
        gradient[:, LENGTH_SCALES] = 0.5 * distance_gradient / squares[:, LENGTH_SCALES]
        gradient += (hyperparameters - prior.mean) / prior.sigma**2
        return posterior.cost + float(self.compute_hyperparameter_costs(hyperparameters, prior).sum()), gradient

    def fit_hyperparameters(self, start: FloatArray, prior: Hyperprior) -> FloatArray:
        """Return the MAP hyperparameters, by L-BFGS-B from `start` [outputs, n]."""

        def evaluate_cost(flat: FloatArray) -> tuple[float, FloatArray]:
            hyperparameters = flat.reshape(start.shape).clip(
                prior.mean - MAX_LOG_DEVIATION, prior.mean + MAX_LOG_DEVIATION
            )
            value, gradient = self.compute_cost_and_gradient(hyperparameters, prior)
            return value, gradient.ravel()

        # Explaining a poor fit as noise is a local optimum, so also start with noise and signal exchanged.
        swapped = start.copy()
        is_noisy = start[:, NOISE] > prior.mean[:, NOISE] + RESTART_LOG_NOISE_RATIO
        swapped[is_noisy, NOISE] = prior.mean[is_noisy, NOISE]
        swapped[is_noisy, AMPLITUDE] = np.maximum(
            start[is_noisy, AMPLITUDE], start[is_noisy, NOISE] + RESTART_LOG_NOISE_RATIO
        )
        options = {"maxfun": MAX_EVALUATION_COUNT, "gtol": 0.2}
        results = [
            minimize(evaluate_cost, initial.ravel(), jac=True, method="L-BFGS-B", options=options)  # type: ignore[call-overload]
            for initial in ([start, swapped] if is_noisy.any() else [start])
        ]
        best: FloatArray = min(results, key=lambda result: result.fun).x.reshape(start.shape)
        return best.clip(prior.mean - MAX_LOG_DEVIATION, prior.mean + MAX_LOG_DEVIATION)


class MarginalPosterior(NamedTuple):
    """The posterior of a `ResidualProcess`, with the gain and offset parameters marginalized."""

    precision: FloatArray  # [outputs, points, points]
    coefficients: FloatArray  # [outputs, points]: precision @ targets
    deviances: FloatArray  # [outputs]: -2 log likelihood with the parameters at zero
    precisions: FloatArray  # [outputs, parameters, parameters]: each output's Fisher information
    information: FloatArray  # [outputs, parameters]: each output's information vector

    @property
    def cost(self) -> float:
        """The -log marginal likelihood."""
        return 0.5 * float(
            self.deviances.sum() + _compute_marginal_term(self.precisions.sum(0), self.information.sum(0))
        )

    def compute_output_costs(self) -> FloatArray:
        """Return each output's -log likelihood, given the other outputs."""
        others = _compute_marginal_term(
            self.precisions.sum(0) - self.precisions, self.information.sum(0) - self.information
        )
        return 0.5 * (self.deviances + _compute_marginal_term(self.precisions.sum(0), self.information.sum(0)) - others)

    def compute_conditional_costs(self, first_indices: IndexArray) -> FloatArray:
        """Return each output's -log likelihood, given the other outputs and its own first point.

        `first_indices` [outputs] index those points. A constant would explain them as well as any model.
        """
        selectors = np.eye(self.coefficients.shape[1])[first_indices]
        covariances = np.linalg.solve(self.precision, selectors[..., None])[..., 0]
        variances = np.vecdot(covariances, selectors).clip(min=1e-300)
        first_costs = 0.5 * (np.vecdot(covariances, self.coefficients) ** 2 / variances + np.log(variances))
        costs: FloatArray = self.compute_output_costs() - first_costs
        return costs

    def compute_loo_z_scores(self) -> FloatArray:
        """Return the absolute standardized leave-one-out residuals [outputs, points]."""
        precisions: FloatArray = np.einsum("onn->on", self.precision).clip(min=1e-300)
        return np.asarray(np.abs(self.coefficients) / np.sqrt(precisions))


def _compute_marginal_term(precision: FloatArray, information: FloatArray) -> FloatArray:
    """Return the change in -2 log likelihood from marginalizing the parameters."""
    posterior_precision = np.eye(precision.shape[-1]) + precision
    result: FloatArray = np.linalg.slogdet(posterior_precision)[1] - np.vecdot(
        information, np.linalg.solve(posterior_precision, information[..., None])[..., 0]
    )
    return result
