"""Fit a Gaussian process to the samples of one bound of a guard that the model does not predict.

A loss is often flat up to an aperture, and then steep or saturated. Readings on the flat parts are therefore censored:
they only bound the latent function (a Tobit likelihood), and are approximated by expectation propagation.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_ndtr

from beamtwin.config.array_types import FloatArray

from .correction import compute_squared_distances, evaluate_kernel
from .gaussian_process import AMPLITUDE, CONSTANT, LENGTH_SCALES, NOISE, Hyperprior, ResidualProcess
from .guard_history import KnobMetric

# Distances are in units of each knob's `max_step`. Excesses are scaled so that the best reading is -1 and the bound 0.
LENGTH_SCALE = 4.0  # times the square root of the knob count
MIN_SLOPE_DISTANCE = 0.05
SIGNIFICANT_SIGMAS = 4.0  # of the difference of two samples
RAMP_POSITION_SIGMA = 0.015  # the error in pairing a reading with a position during a ramp
SETTLED_POSITION_SIGMA = 0.002
FLOOR_WIDTH = 0.02  # of the excesses that are censored from below, in addition to the noise
FLOOR_SIGMAS = 4.0
MAX_FLOOR = -0.5
MAX_EXCESS = 1.0  # larger ones are censored, provided that some sample satisfies the bound
PROPAGATION_ITERATION_COUNT = 12
PROPAGATION_DAMPING = 0.5
MIN_SITE_PRECISION = 1e-4  # relative to the prior precision


class BoundSamples(NamedTuple):
    """The samples of one bound. Each field but `rows` [samples, knobs] is [samples]."""

    rows: FloatArray
    excesses: FloatArray  # beyond the bound; negative where it is satisfied
    sigmas: FloatArray  # of `excesses`
    is_settled: FloatArray


@dataclass(frozen=True)
class BoundPosterior:
    """The posterior of a bound's excess. `xp` is numpy or torch, matching the fields' type."""

    rows: Any  # [samples, knobs]
    steps: Any  # [knobs]
    periods: Any  # None if no knob is a phase
    distance_weights: Any  # [knobs]: 1 / (2 * length_scale**2)
    signal_variance: float
    constant_variance: float
    coefficients: Any  # [samples]
    whitening: Any  # [samples, samples]: the inverse of the covariance's Cholesky factor
    slope: float  # the steepest observed, per step
    floor: float  # excesses below this are not observable
    is_at_floor: Any  # [samples]

    def predict_mean(self, xp: Any, rows: Any) -> Any:
        """Return the mean [rows] at `rows` [rows, knobs]."""
        return self._compute_prior_covariance(xp, rows, self.rows) @ self.coefficients

    def predict_moments(self, xp: Any, rows: Any, reference_row: Any) -> tuple[Any, Any, Any]:
        """Return the mean and variance [rows] at `rows`, and the covariance [rows] with `reference_row` [knobs]."""
        cross_covariance = self._compute_prior_covariance(xp, rows, self.rows)
        whitened = cross_covariance @ self.whitening.T
        reference = self._compute_prior_covariance(xp, reference_row[None], self.rows)[0] @ self.whitening.T
        variance = self.signal_variance + self.constant_variance - (whitened * whitened).sum(1)
        covariance = self._compute_prior_covariance(xp, rows, reference_row[None])[:, 0] - whitened @ reference
        return cross_covariance @ self.coefficients, variance.clip(min=1e-12), covariance

    def _compute_prior_covariance(self, xp: Any, rows: Any, others: Any) -> Any:
        squared_distances = compute_squared_distances(xp, rows, others, self.steps, self.periods)
        return (
            self.signal_variance * evaluate_kernel(squared_distances @ self.distance_weights) + self.constant_variance
        )


def fit_bound(samples: BoundSamples, metric: KnobMetric) -> BoundPosterior | None:
    """Return the posterior for `samples`, or None if they show no significant dependence on the knobs."""
    rows, excesses, sigmas, is_settled = samples
    squared_distances = metric.compute_squared_distances(rows, rows)
    capped = excesses.clip(max=MAX_EXCESS if excesses.min() < 0 else np.inf)
    differences = capped[:, None] - capped
    difference_sigmas = np.hypot(sigmas[:, None], sigmas)
    if not (is_significant := differences > SIGNIFICANT_SIGMAS * difference_sigmas).any():
        return None
    distances = np.sqrt(squared_distances.sum(2)).clip(min=MIN_SLOPE_DISTANCE)
    slope = float(((differences - difference_sigmas) / distances)[is_significant].max())
    floor = min((excesses + 2 * sigmas).min() + FLOOR_WIDTH, MAX_FLOOR)
    is_at_floor = excesses < np.minimum(floor + FLOOR_SIGMAS * np.hypot(sigmas, slope * RAMP_POSITION_SIGMA), MAX_FLOOR)
    targets = np.where(is_at_floor, excesses.clip(min=floor) + sigmas, capped)
    signs = np.where(is_at_floor, -1.0, np.sign(excesses - capped))
    variances = sigmas**2 + (slope * np.where(is_settled, SETTLED_POSITION_SIGMA, RAMP_POSITION_SIGMA)) ** 2

    prior = _build_hyperprior(slope, rows.shape[1])
    zeros = np.zeros((1, len(rows)))
    process = ResidualProcess(
        targets=targets[None],
        jacobian=np.zeros((1, len(rows), 0)),
        model_sigmas=zeros,
        counts=zeros + 1,
        noise_squares=np.zeros(1),
        noise_dof=np.zeros(1),
        squared_distances=squared_distances,
        drift_covariance=zeros[..., None],
        jump_covariance=zeros[..., None],
        outlier_variances=variances[None],
    )
    approximation = _propagate_expectations(process, prior.mean, signs)
    hyperparameters = approximation.fit_hyperparameters(prior.mean, prior)
    approximation = _propagate_expectations(process, hyperparameters, signs)
    whitening = np.linalg.inv(np.linalg.cholesky(approximation.compute_covariance_terms(hyperparameters).total[0]))
    squares = np.exp(2 * hyperparameters[0])
    return BoundPosterior(
        rows,
        metric.steps,
        metric.periods if metric.periods.any() else None,
        0.5 / squares[LENGTH_SCALES],
        float(squares[AMPLITUDE]),
        float(squares[CONSTANT]),
        whitening.T @ (whitening @ approximation.targets[0]),
        whitening,
        slope,
        float(floor),
        is_at_floor,
    )


def _build_hyperprior(slope: float, knob_count: int) -> Hyperprior:
    """Return a hyperprior under which the slope in any direction has the standard deviation `slope`."""
    length_scale = LENGTH_SCALE * np.sqrt(knob_count)
    medians = np.ones(LENGTH_SCALES.start + knob_count)
    log_sigmas = np.full_like(medians, 0.5)
    medians[NOISE] = slope * SETTLED_POSITION_SIGMA
    log_sigmas[NOISE] = 1.5
    medians[[AMPLITUDE, CONSTANT]] = slope * length_scale, 1 + slope * length_scale
    medians[LENGTH_SCALES] = length_scale
    log_sigmas[LENGTH_SCALES] = 0.8
    return Hyperprior(np.log(medians)[None], log_sigmas)


def _propagate_expectations(
    process: ResidualProcess, hyperparameters: FloatArray, signs: FloatArray
) -> ResidualProcess:
    """Return `process` with each censored sample replaced by its Gaussian site, by parallel expectation propagation.

    `signs` [samples] are 1 where the target is a lower bound, -1 where it is an upper bound, and 0 elsewhere.
    """
    is_censored = signs != 0
    limits = process.targets[0]
    noise_variances = process.outlier_variances[0]
    min_precision = MIN_SITE_PRECISION * np.exp(-2 * hyperparameters[0, AMPLITUDE])
    prior_covariance = replace(process, outlier_variances=0 * process.outlier_variances).compute_covariance_terms(
        hyperparameters
    )
    precisions = np.where(is_censored, min_precision, 1 / noise_variances)
    targets = limits
    for _ in range(PROPAGATION_ITERATION_COUNT if is_censored.any() else 0):
        inverse = np.linalg.inv(prior_covariance.total[0] + np.diag(1 / precisions))
        cavity_means = targets - inverse @ targets / inverse.diagonal()
        cavity_variances = (1 / inverse.diagonal() - 1 / precisions).clip(min=0)
        total_sigmas = np.sqrt(cavity_variances + noise_variances)
        scores = (signs * (cavity_means - limits) / total_sigmas).clip(-30, 8)
        hazards = np.exp(-0.5 * scores**2 - log_ndtr(scores)) / np.sqrt(2 * np.pi)  # the inverse Mills ratio
        curvatures = hazards * (hazards + scores) / total_sigmas**2
        site_precisions = (curvatures / (1 - curvatures * cavity_variances)).clip(min=min_precision)
        site_targets = cavity_means + signs * total_sigmas / (hazards + scores)
        retained = (1 - PROPAGATION_DAMPING) * precisions
        updated = PROPAGATION_DAMPING * site_precisions
        targets = np.where(is_censored, (retained * targets + updated * site_targets) / (retained + updated), limits)
        precisions = np.where(is_censored, retained + updated, precisions)
    return replace(process, targets=targets[None], outlier_variances=1 / precisions[None])
