"""The acquisition function: a move's mean improvement, information gain and risk.

An improvement is a decrease of `ObjectiveSet.compute_total_cost` from the current settings, in weighted output scales.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from beamtwin.calibration.calibrated_model import PosteriorPrediction

from .objectives import PESSIMISM_SIGMAS, ObjectiveSet

TAIL_FRACTION = 0.4  # of the samples, from which a quantile is extrapolated
MAX_LOSS_PER_IMPROVEMENT = 0.7  # the additional loss allowed per unit of a large improvement


class AcquisitionTerms(NamedTuple):
    """The terms of the acquisition function. Each is [rows]."""

    improvement: Tensor  # the posterior mean, minus a margin for unmeasured objectives
    exploration_bonus: Tensor  # of the upper confidence bound, for the residual
    information_gain: Tensor  # nats about the gains and offsets, from one observation
    value_at_risk: Tensor  # the loss at a pessimistic quantile; negative if even that is an improvement


@dataclass(frozen=True)
class AcquisitionFunction:
    """An upper confidence bound plus an information gain term, subject to a limit on the value at risk."""

    exploration_sigmas: Tensor | float = 0.0  # by output, of the residual in the upper confidence bound
    seeks_information: bool = False  # whether the search may set `information_value`
    min_regret: float = 1.5  # times the minimum improvement; a smaller regret justifies no probe
    information_value: float = 0.0  # the improvement that one nat is worth
    risk_sigmas: float = 0.0  # the quantile of the samples at which a move's loss is evaluated
    residual_risk_sigmas: float = 0.0  # of the residual, added to that in quadrature
    max_loss: float = math.inf
    large_improvement: float = math.inf  # a move with about this expected improvement may risk more
    exempts_expected_loss: bool = False  # whether only the loss beyond the expected one counts toward `max_loss`

    def evaluate_moves(
        self, objective_set: ObjectiveSet, current: PosteriorPrediction, prediction: PosteriorPrediction
    ) -> AcquisitionTerms:
        """Return the terms for the moves from the one row of `current` to each row of `prediction`."""
        costs = objective_set.compute_costs(prediction.samples)
        changes = objective_set.compute_costs(current.samples[:, : costs.shape[1]]) - costs  # [rows, samples, outputs]
        improvements = changes @ objective_set.weights
        improvement = improvements.mean(1)
        exploration_bonus = information = loss = torch.zeros_like(improvement)
        if (unmeasured_weights := objective_set.weights * (objective_set.output_noise == 0)).any():
            sigma = (changes.var(1, correction=0) + prediction.residual_sigma.square() + 1e-300).sqrt()
            improvement = improvement - PESSIMISM_SIGMAS * sigma @ unmeasured_weights
        if isinstance(self.exploration_sigmas, Tensor):
            bonus = self.exploration_sigmas * prediction.residual_sigma
            exploration_bonus = (
                torch.minimum(bonus, objective_set.compute_max_improvement(costs.mean(1)) / 2) @ objective_set.weights
            )
        if self.information_value:
            measured_weights = objective_set.weights - unmeasured_weights
            signal = (prediction.samples - current.samples[:, : costs.shape[1]]).var(1) @ measured_weights.square()
            noise = objective_set.cost_noise**2 + prediction.residual_sigma.square() @ measured_weights.square()
            information = 0.5 * torch.log1p(signal / noise)
        if self.max_loss < math.inf:
            loss = -estimate_lower_quantile(improvements, self.risk_sigmas)
            if self.residual_risk_sigmas:
                mean = improvements.mean(1)
                residual = self.residual_risk_sigmas * prediction.residual_sigma @ objective_set.weights
                loss = (loss + mean).hypot(residual) - mean
            if self.large_improvement < math.inf:
                ratio = (improvement / self.large_improvement).clamp(0, 1)
                loss = loss - MAX_LOSS_PER_IMPROVEMENT * ratio * improvement
            if self.exempts_expected_loss:
                loss = loss + improvements.mean(1).clamp(max=0)
        return AcquisitionTerms(improvement, exploration_bonus, information, loss)

    def compute_value(self, terms: AcquisitionTerms) -> Tensor:
        """Return the acquisition value [rows] of `terms`, before the risk penalty and the move cost."""
        return terms.improvement + terms.exploration_bonus + self.information_value * terms.information_gain


def estimate_lower_quantile(samples: Tensor, sigmas: float) -> Tensor:
    """Estimate the quantile of `samples` [..., samples] that a normal distribution has `sigmas` below its mean.

    A line is fitted to the lower tail of the normal probability plot. This follows a skewed distribution, and
    extrapolates beyond the smallest sample.
    """
    return samples.sort(-1).values @ _compute_quantile_weights(samples.shape[-1], sigmas).to(samples)


@cache
def _compute_quantile_weights(sample_count: int, sigmas: float) -> Tensor:
    weights = torch.zeros(sample_count, dtype=torch.float64, device="cpu")
    if sample_count == 1:
        return weights + 1
    ranks = torch.arange(1, max(math.ceil(TAIL_FRACTION * sample_count), 2) + 1).to(weights)
    scores = torch.special.ndtri((ranks - 0.375) / (sample_count + 0.25))  # Blom's plotting positions
    centered = scores - scores.mean()
    weights[: len(ranks)] = 1 / len(ranks) - (sigmas + scores.mean()) * centered / centered.square().sum()
    return weights
