"""Choose the exploration weight and the risk limit of the acquisition function from the calibration's state."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor

from beamtwin.calibration.correction import Correction

from .acquisition import AcquisitionFunction
from .candidate_evaluator import CandidateEvaluator

EXPLORATION_SIGMAS = 0.7  # of the residual, in the upper confidence bound
LAST_EXPLORATION_SIGMAS = 2.0  # the same, in the last attempt with a model that fits poorly
# Residuals, as fractions of an output's robust std.
GOOD_RESIDUAL = 0.035  # up to this, the residual is not explored
POOR_RESIDUAL = 0.06  # from this, it is explored with full weight
DOMINANT_RESIDUAL = 0.2  # from this, the posterior samples are uninformative about a move

RISK_SIGMAS = 2.0  # 1 move in 40 may lose more than the limit
MAX_LOSS_OF_VALUE = 0.065  # fraction of an objective's current value
MAX_LOSS_OF_SCALE = 0.22  # fraction of its scale
MIN_LOSS_LIMIT_NOISE_FACTOR = 4.0  # times the noise of one observation, so that a probe's effect is detectable
RESIDUAL_RISK_SIGMAS = 1.0  # of the residual, where that counts toward a move's risk
MAX_LOSS_OF_POTENTIAL = 2.0  # times the improvement to the best training value, if the residual is dominant
RESTORING_LOSS_FACTORS = (1.0, 3.0, 10.0, math.inf)  # on the limit, in turn, while a constraint is violated

# Before any response is observed the posterior lies near a level set, and the samples underestimate its tails.
FIRST_RISK_SIGMAS = 3.6
FIRST_MIN_REGRET = 3.4  # see `AcquisitionFunction`; the wider first prior raises the regret 2.25 times
FIRST_MAX_LOSS_NOISE_FACTOR = 2.0  # times the noise of one observation


def list_acquisitions(
    evaluator: CandidateEvaluator, correction: Correction | None, ranges: Tensor
) -> list[AcquisitionFunction]:
    """Return the acquisition functions to try in order, until one finds a move.

    `ranges` [2, outputs] are the minimum and maximum of the model's training rows.
    """
    objective_set = evaluator.objective_set
    if correction is None or not objective_set.cost_noise:
        return [AcquisitionFunction()]
    residuals = objective_set.weights.new_tensor(correction.relative_residual)
    is_objective = objective_set.weights > 0
    acquisitions = [AcquisitionFunction()]
    if evaluator.is_observation_informative:
        is_residual_dominant = bool(residuals[is_objective].min() > DOMINANT_RESIDUAL)
        acquisitions = [_limit_risk_by_potential(evaluator, ranges) if is_residual_dominant else _limit_risk(evaluator)]
        if evaluator.current_violation:
            # Restoring a constraint has a necessary cost, and the limit is relaxed until a move makes progress.
            limited = replace(acquisitions[0], seeks_information=False, exempts_expected_loss=True)
            factors = RESTORING_LOSS_FACTORS
            return [replace(limited, max_loss=factor * limited.max_loss) for factor in factors]
        if correction.setting_count == 1:
            acquisitions.insert(0, _limit_first_risk(evaluator))
            acquisitions = [replace(acquisition, min_regret=FIRST_MIN_REGRET) for acquisition in acquisitions]
    misfit = ((residuals - GOOD_RESIDUAL) / (POOR_RESIDUAL - GOOD_RESIDUAL)).clamp(0, 1) * is_objective
    if misfit.any():
        sigmas = EXPLORATION_SIGMAS * misfit
        acquisitions = [replace(acquisition, exploration_sigmas=sigmas) for acquisition in acquisitions]
    if misfit.max() == 1:
        acquisitions.append(replace(acquisitions[-1], exploration_sigmas=LAST_EXPLORATION_SIGMAS * misfit))
    return acquisitions


def _limit_risk(evaluator: CandidateEvaluator) -> AcquisitionFunction:
    max_loss = min(MAX_LOSS_OF_VALUE * _compute_current_value(evaluator), MAX_LOSS_OF_SCALE)
    max_loss = max(max_loss, MIN_LOSS_LIMIT_NOISE_FACTOR * _compute_noise(evaluator))
    return AcquisitionFunction(seeks_information=True, risk_sigmas=RISK_SIGMAS, max_loss=max_loss)


def _limit_first_risk(evaluator: CandidateEvaluator) -> AcquisitionFunction:
    return AcquisitionFunction(
        seeks_information=True,
        risk_sigmas=FIRST_RISK_SIGMAS,
        residual_risk_sigmas=RESIDUAL_RISK_SIGMAS,
        max_loss=FIRST_MAX_LOSS_NOISE_FACTOR * _compute_noise(evaluator),
        large_improvement=max(_compute_current_value(evaluator), 1.0),
    )


def _limit_risk_by_potential(evaluator: CandidateEvaluator, ranges: Tensor) -> AcquisitionFunction:
    """Limit the loss by the remaining potential improvement, since small moves barely improve a poor model."""
    objective_set = evaluator.objective_set
    potential = float(
        (objective_set.compute_costs(evaluator.current_prediction.mean[0]) - objective_set.find_min_costs(ranges))
        @ objective_set.weights
    )
    return AcquisitionFunction(
        risk_sigmas=RESIDUAL_RISK_SIGMAS,
        residual_risk_sigmas=RESIDUAL_RISK_SIGMAS,
        max_loss=max(_limit_risk(evaluator).max_loss, MAX_LOSS_OF_POTENTIAL * potential),
    )


def _compute_current_value(evaluator: CandidateEvaluator) -> float:
    """Return the objectives' magnitude, or their distance from their targets, in weighted output scales."""
    return float(
        evaluator.objective_set.compute_costs(evaluator.current_prediction.mean[0]).abs()
        @ evaluator.objective_set.weights
    )


def _compute_noise(evaluator: CandidateEvaluator) -> float:
    return max(evaluator.objective_set.cost_noise, evaluator.min_improvement)
