"""Fit the hypothesis that the network describes the machine, up to input gains and offsets and a small residual."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from beamtwin.config.array_types import FloatArray

from .fit_data import FitData
from .gain_offset_fit import GainOffsetFit, GaussianLikelihood, Linearization
from .gaussian_process import AMPLITUDE, Hyperprior, ResidualProcess
from .model_averaging import Hypothesis, compute_residual_costs
from .priors import OFFSET_SIGMA

# Maximum Levenberg-Marquardt steps, before and after the hyperparameters are fitted.
STEP_COUNTS = (3, 2)
UNDERDETERMINED_STEP_COUNTS = (16, 4)  # an unconverged fit would inflate the residual


@dataclass(frozen=True)
class NetworkFit:
    """Alternating fits of the gains and offsets, and of the hyperparameters of their residual."""

    data: FitData
    gain_offset_fit: GainOffsetFit
    prior_factors: FloatArray  # [2 * inputs]: the parameters' prior sigmas, relative to the nominal ones
    hyperprior: Hyperprior

    def run(
        self, parameters: FloatArray, hyperparameters: FloatArray, is_cold_start: bool
    ) -> tuple[Hypothesis, Linearization, FloatArray]:
        """Fit from `parameters` and `hyperparameters`. Return the fit, its linearization and its -log evidences."""
        data = self.data
        fit = self.gain_offset_fit
        linearization = fit.linearize(parameters)
        if is_cold_start:
            linearization = fit.fit_on_log_scale(linearization, data.targets, data.is_measured)
        step_counts = UNDERDETERMINED_STEP_COUNTS if fit.is_underdetermined else STEP_COUNTS
        covariance = self._build_process(linearization).compute_covariance_terms(hyperparameters).total
        linearization = fit.minimize_cost(linearization, GaussianLikelihood(data.targets, covariance), step_counts[0])
        process = self._build_process(linearization).downweight_outliers(hyperparameters)
        hyperparameters = process.fit_hyperparameters(hyperparameters, self.hyperprior)
        covariance = process.compute_covariance_terms(hyperparameters).total
        linearization = fit.minimize_cost(linearization, GaussianLikelihood(data.targets, covariance), step_counts[1])
        # The parameters' prior has adaptive widths, so the evidence treats it as centered on their fit.
        residuals = (data.targets - linearization.means.mean(0)) * data.is_measured
        costs = replace(process, targets=residuals).compute_evidence_costs(hyperparameters, self.hyperprior)
        costs += compute_residual_costs(np.exp(hyperparameters[:, AMPLITUDE]) / data.robust_stds)
        return Hypothesis(process, hyperparameters), linearization, costs

    def _build_process(self, linearization: Linearization) -> ResidualProcess:
        """Return the residual's Gaussian process, with the network linearized statistically, by the samples' mean.

        The tangent at one sample would attribute to the residual what a curved posterior explains.
        """
        fit = self.gain_offset_fit
        jacobian = fit.compute_parameter_jacobian(linearization.jacobian.mean(0))
        targets = self.data.targets - linearization.means.mean(0)
        if not fit.is_underdetermined:  # otherwise large parameters do not imply a poor network
            targets = targets + jacobian @ linearization.parameters.mean(0)
        # Drift also affects each input's gain and offset.
        drift_jacobian = jacobian * np.tile(fit.priors.can_drift, 2) / (OFFSET_SIGMA * self.prior_factors)
        drift_covariance = (self.data.compute_drift_covariance() + drift_jacobian @ drift_jacobian.mT) / 4
        return self.data.build_process(targets, jacobian, linearization.sigmas[0], drift_covariance)
