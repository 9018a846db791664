"""Fit the hypothesis that the network is wrong: a Gaussian process of the observations alone."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from beamtwin.config.array_types import FloatArray, IndexArray

from .fit_data import FitData
from .gaussian_process import Hyperprior
from .model_averaging import Hypothesis


def build_model_free_hypothesis(data: FitData, hyperparameters: FloatArray) -> Hypothesis:
    """Return the Gaussian process of `data` about its constant mean, with the unfitted `hyperparameters`."""
    targets = data.targets - data.constant_mean[:, None]
    jacobian = np.zeros((*targets.shape, 0))
    process = data.build_process(targets, jacobian, np.zeros_like(targets), data.compute_drift_covariance())
    return Hypothesis(process, hyperparameters)


def fit_model_free_outputs(hypothesis: Hypothesis, hyperprior: Hyperprior, indices: IndexArray) -> Hypothesis:
    """Return `hypothesis` with fitted hyperparameters and outlier variances for the outputs at `indices`."""
    hyperparameters = hypothesis.hyperparameters.copy()
    process = hypothesis.process.select_outputs(indices).downweight_outliers(hyperparameters[indices])
    hyperparameters[indices] = process.fit_hyperparameters(hyperparameters[indices], hyperprior.select_outputs(indices))
    outlier_variances = hypothesis.process.outlier_variances.copy()
    outlier_variances[indices] = process.outlier_variances
    return Hypothesis(replace(hypothesis.process, outlier_variances=outlier_variances), hyperparameters)
