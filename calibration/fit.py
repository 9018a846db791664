"""Fit a calibration to operating points: fit them with and without the network, and average the two fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config
from beamtwin.surrogate.model import Model

from .correction import Calibration, Correction
from .fit_data import FitData
from .gain_offset_fit import GainOffsetFit, sample_standard_normal
from .gaussian_process import AMPLITUDE, CONSTANT, LENGTH_SCALES, NOISE, Hyperprior, build_hyperprior
from .model_averaging import Hypothesis, average_hypotheses, compute_model_weights
from .model_free_fit import build_model_free_hypothesis, fit_model_free_outputs
from .network_fit import NetworkFit
from .observation_support import compute_support_precision
from .operating_points import OperatingPoint, compute_column_medians
from .priors import choose_sample_count, estimate_prior_widths, fit_output_transform

COLD_START_FIT_COUNT = 5  # additional fits, if there is no previous calibration
DECISIVE_EVIDENCE = 15.0  # nats for the network, beyond which the model-free fit is not optimized
FIRST_PRIOR_INFLATION = 1.5  # of the gain and offset priors: one setting cannot determine their scale
# Indices into `Calibration.hyperparameters`.
WITH_NETWORK = 0
MODEL_FREE = 1


def fit_calibration(
    config: Config,
    model: Model,
    points: Sequence[OperatingPoint],
    previous: Calibration | None = None,
    checkpoint: Callable[[], None] = lambda: None,
) -> Calibration:
    """Fit a calibration of `model` to `points`, warm-started from `previous`.

    `model` must be conditioned on the current array inputs. `checkpoint` is called often, and may raise to cancel.
    """
    for _ in range(0 if previous else min(len(points) - 1, COLD_START_FIT_COUNT)):
        previous = _fit_once(config, model, points, previous, checkpoint)
    return _fit_once(config, model, points, previous, checkpoint)


def _fit_once(
    config: Config,
    model: Model,
    points: Sequence[OperatingPoint],
    previous: Calibration | None,
    checkpoint: Callable[[], None],
) -> Calibration:
    input_count = len(model.manifest.inputs)
    medians = np.array([compute_column_medians(np.array(point.observations, dtype=np.float64)) for point in points])
    transform, robust_stds = fit_output_transform(model, medians)
    hyperpriors = [
        build_hyperprior(robust_stds, len(config.knobs), input_count, with_model) for with_model in (True, False)
    ]
    if previous:
        parameters = previous.parameters
        hyperparameters = previous.hyperparameters.copy()
    else:
        parameters = sample_standard_normal(choose_sample_count(model), 2 * input_count, 0)
        hyperparameters = np.array([hyperprior.mean for hyperprior in hyperpriors])
    noise = np.exp(hyperparameters[MODEL_FREE if model.is_placeholder else WITH_NETWORK, :, NOISE])
    data = FitData(config, model, points, transform, robust_stds, noise)
    indices = data.measured_indices
    network_prior, model_free_prior = (hyperprior.select_outputs(indices) for hyperprior in hyperpriors)
    prior_widths = estimate_prior_widths(parameters)
    prior_factors = FIRST_PRIOR_INFLATION ** (1 / data.setting_count**2) * prior_widths
    input_priors = data.nominal_priors.scale_sigmas(prior_factors)
    parameters = parameters / prior_widths

    model_free = build_model_free_hypothesis(data, hyperparameters[MODEL_FREE, indices])
    if model.is_placeholder:
        averaged = model_free = fit_model_free_outputs(model_free, model_free_prior, np.arange(len(indices)))
        weights = np.zeros(len(indices))
        deviations = data.targets[None]
    else:
        gain_offset_fit = GainOffsetFit(model, input_priors, data.rows, indices, transform, checkpoint)
        network, linearization, network_costs = NetworkFit(data, gain_offset_fit, prior_factors, network_prior).run(
            parameters, hyperparameters[WITH_NETWORK, indices], is_cold_start=previous is None
        )
        weights, model_free = _weigh_network(network_costs, model_free, model_free_prior, data.setting_count)
        averaged = average_hypotheses(network, model_free, weights)
        deviations = data.targets - weights[:, None] * linearization.means
        parameters = linearization.parameters
        hyperparameters[WITH_NETWORK, indices] = network.hyperparameters
    hyperparameters[MODEL_FREE, indices] = model_free.hyperparameters

    gains, offsets = input_priors.compute_gains_and_offsets(parameters)
    correction = _build_correction(data, gains, offsets, weights, averaged, deviations)
    if not np.isfinite(correction.coefficients).all():
        raise ArithmeticError("the model gives no finite prediction for an observation")
    return Calibration(correction, parameters * prior_widths, hyperparameters)


def _weigh_network(
    network_costs: FloatArray, model_free: Hypothesis, hyperprior: Hyperprior, setting_count: int
) -> tuple[FloatArray, Hypothesis]:
    """Return the network's weights [outputs], and `model_free` fitted where `network_costs` are not decisive."""

    def compute_log_bayes_factors(hypothesis: Hypothesis) -> FloatArray:
        return hypothesis.process.compute_evidence_costs(hypothesis.hyperparameters, hyperprior) - network_costs

    log_bayes_factors = compute_log_bayes_factors(model_free)
    undecided_indices = np.flatnonzero(log_bayes_factors < DECISIVE_EVIDENCE)
    if undecided_indices.size and setting_count > 1:
        model_free = fit_model_free_outputs(model_free, hyperprior, undecided_indices)
        log_bayes_factors = compute_log_bayes_factors(model_free)
    return compute_model_weights(log_bayes_factors, setting_count), model_free


def _build_correction(
    data: FitData,
    gains: FloatArray,
    offsets: FloatArray,
    model_weights: FloatArray,
    hypothesis: Hypothesis,
    deviations: FloatArray,
) -> Correction:
    """Condition `hypothesis` on the targets' `deviations` [samples, outputs, points] from the weighted network."""

    def expand_to_all_outputs(values: FloatArray, fill_value: float = 0.0) -> FloatArray:
        expanded = np.full((len(data.transform.scale), *values.shape[1:]), fill_value)
        expanded[data.measured_indices] = values
        return expanded

    priors = data.nominal_priors
    constant_mean = data.constant_mean * (1 - model_weights)
    residuals = (deviations - constant_mean[:, None]) * data.is_measured
    terms = hypothesis.process.compute_covariance_terms(hypothesis.hyperparameters)
    relative_residual = np.maximum(terms.amplitudes[:, -1] / data.robust_stds, 1 - model_weights)
    precision = np.linalg.inv(terms.total)
    squares = np.exp(2 * hypothesis.hyperparameters)
    mean_squared_residual = (residuals[0] ** 2).sum(1) / data.is_measured.sum(1)
    return Correction(
        gains,
        offsets,
        priors.center,
        priors.span,
        priors.period if priors.period.any() else None,
        data.rows,
        data.transform,
        data.setting_count,
        model_weights=expand_to_all_outputs(model_weights, 1.0),
        relative_residual=expand_to_all_outputs(relative_residual),
        constant_mean=expand_to_all_outputs(constant_mean),
        noise=expand_to_all_outputs(np.sqrt(squares[:, NOISE])),
        signal_variance=expand_to_all_outputs(squares[:, AMPLITUDE]),
        constant_variance=expand_to_all_outputs(squares[:, CONSTANT]),
        distance_weights=expand_to_all_outputs(0.5 / squares[:, LENGTH_SCALES], 1.0).T,
        amplitudes=expand_to_all_outputs(terms.amplitudes)[:, None],
        coefficients=expand_to_all_outputs(precision @ residuals.transpose(1, 2, 0)),
        precision=expand_to_all_outputs(precision),
        support_variance=expand_to_all_outputs(data.robust_stds**2 + mean_squared_residual),
        support_precision=expand_to_all_outputs(compute_support_precision(terms.correlation, data.is_measured)),
    )
