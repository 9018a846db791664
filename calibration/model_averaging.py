"""Bayesian model averaging between the network and a model-free Gaussian process."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from beamtwin.config.array_types import FloatArray

from .gaussian_process import AMPLITUDE, CONSTANT, ResidualProcess

PRIOR_LOG_ODDS = 5.0  # in favor of the network
MAX_EVIDENCE_PER_SETTING = 3.0  # nats; neither hypothesis is exact, so no one setting is decisive
MIN_WEIGHT = 0.02  # a hypothesis with a lower posterior probability is dropped
USEFUL_RESIDUAL_FRACTION = 0.05  # fraction of an output's robust std
USEFUL_RESIDUAL_LOG_WIDTH = 0.5


class Hypothesis(NamedTuple):
    """A Gaussian process of the residuals, with its log hyperparameters [measured outputs, n]."""

    process: ResidualProcess
    hyperparameters: FloatArray


def compute_residual_costs(relative_amplitudes: FloatArray) -> FloatArray:
    """Return the -log prior that a useful network leaves residuals of `relative_amplitudes`, in robust stds."""
    excess = np.log(relative_amplitudes / USEFUL_RESIDUAL_FRACTION).clip(min=0)
    costs: FloatArray = 0.5 * (excess / USEFUL_RESIDUAL_LOG_WIDTH) ** 2
    return costs


def compute_model_weights(log_bayes_factors: FloatArray, setting_count: int) -> FloatArray:
    """Return the network's weight in [0, 1] for each output.

    `log_bayes_factors` [outputs] favour the network where positive. `setting_count` is the number of
    distinct settings that were observed; the first says nothing about a response.
    """
    evidence = np.maximum(log_bayes_factors, -MAX_EVIDENCE_PER_SETTING * (setting_count - 1))
    probabilities = expit(PRIOR_LOG_ODDS + evidence)
    weights: FloatArray = ((probabilities - MIN_WEIGHT) / (1 - 2 * MIN_WEIGHT)).clip(0, 1)
    return weights


def average_hypotheses(network: Hypothesis, model_free: Hypothesis, weights: FloatArray) -> Hypothesis:
    """Return one Gaussian process for the mixture in which `network` has the `weights` [outputs].

    The variances match the mixture's. The noise, drift rates and length scales are geometric means.
    """

    def mix_arrays(network_array: FloatArray, model_free_array: FloatArray) -> FloatArray:
        fractions = weights.reshape(-1, *[1] * (network_array.ndim - 1))
        return fractions * network_array + (1 - fractions) * model_free_array

    hyperparameters = mix_arrays(network.hyperparameters, model_free.hyperparameters)
    variances = mix_arrays(np.exp(2 * network.hyperparameters), np.exp(2 * model_free.hyperparameters))
    hyperparameters[:, [AMPLITUDE, CONSTANT]] = np.log(variances[:, [AMPLITUDE, CONSTANT]]) / 2
    process = replace(
        network.process,
        model_sigmas=network.process.model_sigmas * np.sqrt(weights[:, None]),
        drift_covariance=mix_arrays(network.process.drift_covariance, model_free.process.drift_covariance),
        jump_covariance=mix_arrays(network.process.jump_covariance, model_free.process.jump_covariance),
        outlier_variances=mix_arrays(network.process.outlier_variances, model_free.process.outlier_variances),
    )
    return Hypothesis(process, hyperparameters)
