"""Evaluate candidate settings: their acquisition cost, and whether the ramp to them is safe."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from beamtwin.calibration.calibrated_model import PosteriorPrediction

from .acquisition import AcquisitionFunction, AcquisitionTerms
from .objectives import ObjectiveSet

MOVE_COST = 0.004  # of moving one knob across its box, in output scales of the objectives
MOVE_COST_SMOOTHING = 0.02  # fraction of the box, within which that cost is quadratic (pseudo-Huber)
KNOB_COST = 0.002  # of each knob that moves, as a fraction of the best acquisition value
MIN_KNOB_COST = 0.05  # the same, as a fraction of the minimum improvement
MIN_PREDICTED_IMPROVEMENT = 0.002  # in output scales, of unmeasured objectives
MIN_MEASURED_IMPROVEMENT = 0.0002  # in output scales, however low the noise is
MIN_DISTINCT_IMPROVEMENT = 0.01  # in output scales, of the upper confidence bound
DETECTABLE_NOISE_FRACTION = 0.7  # of one observation's noise; a smaller improvement is not detectable
MIN_INFORMATION_NATS = 0.08  # of a probe
CONSTRAINT_PENALTY = 30.0  # cost per unit of violation, during gradient descent
RISK_PENALTY = 4.0  # cost per unit of loss beyond `RISK_ONSET_FRACTION`
RISK_ONSET_FRACTION = 0.85  # of the maximum loss
RAMP_FRACTIONS = (0.3, 0.55, 0.8)  # of a ramp, at which violations are penalized during gradient descent
GUARD_TOLERANCE = 1e-4  # of a learned guard's excess
GUARD_CLEARANCE = 0.06  # of that excess, per box width of a move, so that a descent ends at a feasible point
GUARD_PENALTY = 10.0  # cost per unit of that excess
WAYPOINT_COUNT = 12  # on each segment of a ramp
SAFETY_BATCH_SIZE = 4  # candidates whose ramps are checked at once


class PredictFunction(Protocol):
    """Predicts at `rows` [rows, inputs], from the first `sample_count` posterior samples, or from all."""

    def __call__(self, rows: Tensor, sample_count: int | None = None, /) -> PosteriorPrediction: ...


@dataclass(frozen=True)
class SearchBox:
    """The bounds of one move. Tensors are [inputs]. A fixed input has low = current = high."""

    current: Tensor
    low: Tensor
    high: Tensor
    resolution: Tensor  # 0 for a continuous supply
    range_excess: Callable[[Tensor], Tensor] | None = None  # the violation of dependent ranges, if any
    overshoot: Tensor | None = None  # from a target to the point from which it is approached
    is_device_ramped: Tensor | None = None  # supplies that ramp themselves, and so deviate from the straight line

    @cached_property
    def width(self) -> Tensor:
        return self.high - self.low

    @cached_property
    def origin(self) -> Tensor:
        """The current settings as a point of the unit box."""
        return ((self.current - self.low) / self.width).nan_to_num()

    @cached_property
    def _inverse_width(self) -> Tensor:
        return 1 / torch.where(self.width == 0, 1.0, self.width)

    def convert_to_settings(self, points: Tensor) -> Tensor:
        """Map `points` [..., inputs] of the unit box to settings."""
        return torch.addcmul(self.low, points, self.width)

    def compute_excess(self, settings: Tensor) -> Tensor:
        """Return how far each row of `settings` violates the dependent ranges."""
        return self.range_excess(settings) if self.range_excess else settings.new_zeros(len(settings))

    def compute_move_cost(self, settings: Tensor) -> Tensor:
        """Return the smoothed L1 cost [rows] of the moves to `settings` [rows, inputs]."""
        fractions = (settings - self.current) * self._inverse_width
        return MOVE_COST * (fractions.square() + MOVE_COST_SMOOTHING**2).sqrt().sum(1)

    def compute_move_length(self, settings: Tensor) -> Tensor:
        """Return the Euclidean length of the moves to `settings` [..., inputs], in widths of the box."""
        length: Tensor = torch.linalg.vector_norm((settings - self.current) * self._inverse_width, dim=-1)
        return length

    def quantize_settings(self, settings: Tensor) -> Tensor:
        """Clamp `settings` to the box, and round each move to a multiple of its supply's resolution."""
        moves = settings.clamp(self.low, self.high) - self.current
        counts = (moves / self.resolution).round()
        min_counts = ((self.low - self.current) / self.resolution - 1e-9).ceil()
        max_counts = ((self.high - self.current) / self.resolution + 1e-9).floor()
        rounded = self.current + counts.clamp(min_counts, max_counts) * self.resolution
        is_negligible = moves.abs() < 1e-9 * self.width
        exact = torch.where(is_negligible, self.current, settings)
        return torch.where(self.resolution > 0, rounded, exact).clamp(self.low, self.high)

    def sample_ramp_points(self, settings: Tensor) -> Tensor:
        """Return a few differentiable points [points, rows, inputs] of the ramps to `settings`, the end first."""
        points = self.current.lerp(settings, settings.new_tensor([1.0, *RAMP_FRACTIONS])[:, None, None])
        approach = self._compute_approach(settings)
        return points if approach is settings else torch.cat([points, approach[None]])

    def _compute_approach(self, settings: Tensor) -> Tensor:
        """Return the turning points of the ramps to `settings`; `settings` itself if no knob has an overshoot."""
        if self.overshoot is None or not self.overshoot.any():
            return settings
        return settings + self.overshoot * ((settings - self.current) * self.overshoot > 0)

    def compute_waypoints(self, settings: Tensor) -> Tensor:
        """Return waypoints [rows, waypoints, inputs] on every path that a ramp to `settings` can take."""
        start = self.current.expand_as(settings)
        approach = self._compute_approach(settings)
        segments = [[start, approach]]
        if approach is not settings:
            segments.append([approach, settings])
        if self.is_device_ramped is not None:
            knob_masks = torch.diag(self.is_device_ramped)[self.is_device_ramped]
            for knob_mask in knob_masks:  # this supply arrives either first or last
                corners = torch.where(knob_mask, approach, start), torch.where(knob_mask, start, approach)
                segments += [[end, corner] for corner in corners for end in (start, approach)]
        fractions = torch.linspace(0, 1, WAYPOINT_COUNT + 1).to(settings)[1:, None]
        return torch.cat([begin[:, None].lerp(end[:, None], fractions) for begin, end in segments], 1)


@dataclass
class CandidateEvaluator:
    """Scores and selects candidate settings [rows, inputs] by the acquisition function and the constraints."""

    predict: PredictFunction
    objective_set: ObjectiveSet
    box: SearchBox
    compute_compensations: Callable[[Tensor], Tensor] | None = None  # see `CalibratedModel`
    acquisition: AcquisitionFunction = field(default_factory=AcquisitionFunction)
    guards: Sequence[Callable[[Tensor], Tensor]] = ()  # the excess [rows] of each learned guard at given settings

    @property
    def has_constraints(self) -> bool:
        return self.objective_set.has_constraints or bool(self.guards)

    @cached_property
    def current_prediction(self) -> PosteriorPrediction:
        with torch.no_grad():
            current = self.predict(self.box.current[None])
        violation = self.objective_set.compute_violation(current.mean, current.sigma)
        if not (self.objective_set.compute_total_cost(current.mean) + violation).isfinite():
            raise ArithmeticError("the model gives no finite prediction for the current settings")
        return current

    @cached_property
    def tolerated_violation(self) -> Tensor:
        """The current violation, with the sigma margin. A ramp need not be safer than its start."""
        return self.objective_set.compute_violation(self.current_prediction.mean, self.current_prediction.sigma)

    @cached_property
    def current_violation(self) -> Tensor:
        """The violation of the mean prediction at the current settings."""
        return self.objective_set.compute_violation(self.current_prediction.mean, 0.0)

    def is_ramp_safe(self, settings: Tensor) -> Tensor:
        """Return whether each ramp to `settings` keeps the constraints' margins, or is no worse than its start."""
        if not self.objective_set.has_constraints or not len(settings):
            return torch.ones(len(settings), dtype=torch.bool, device=settings.device)
        mean, sigma, *_ = self.predict(self.box.compute_waypoints(settings).flatten(0, 1))
        is_safe = self.objective_set.compute_violation(mean, 0.0) <= self.current_violation * (1 + 1e-6)
        if not self.current_violation:
            is_safe &= self.objective_set.compute_violation(mean, sigma) <= self.tolerated_violation * (1 + 1e-6)
        return is_safe.view(len(settings), -1).all(1)

    def is_guard_satisfied(self, settings: Tensor) -> Tensor:
        """Return whether each ramp to `settings` satisfies `guards`, or is no worse than its start."""
        is_satisfied = torch.ones(len(settings), dtype=torch.bool, device=settings.device)
        for compute_excess in self.guards if len(settings) else ():
            limit = compute_excess(self.box.current[None]).relu() + GUARD_TOLERANCE
            excess = compute_excess(self.box.compute_waypoints(settings).flatten(0, 1))
            is_satisfied &= (excess <= limit).view(len(settings), -1).all(1)
        return is_satisfied

    def is_feasible(self, settings: Tensor) -> Tensor:
        """Return whether each row of `settings` has a safe ramp and does not worsen a dependent-range violation."""
        is_feasible = self.is_ramp_safe(settings) & self.is_guard_satisfied(settings)
        if excess := self.box.range_excess:
            is_feasible &= excess(settings) <= excess(self.box.current[None])
        return is_feasible

    def with_acquisition(self, acquisition: AcquisitionFunction) -> CandidateEvaluator:
        """Return a copy that uses `acquisition`."""
        evaluator = copy(self)  # shares the cached prediction
        evaluator.acquisition = acquisition
        return evaluator

    def with_guards(self, guards: Sequence[Callable[[Tensor], Tensor]]) -> CandidateEvaluator:
        """Return a copy that uses `guards`."""
        evaluator = copy(self)
        evaluator.guards = guards
        return evaluator

    @property
    def min_improvement(self) -> float:
        """The smallest improvement that justifies a move."""
        if not self.objective_set.cost_noise:
            return MIN_PREDICTED_IMPROVEMENT
        return max(MIN_MEASURED_IMPROVEMENT, DETECTABLE_NOISE_FRACTION * self.objective_set.cost_noise)

    @property
    def is_observation_informative(self) -> bool:
        """Whether observing the objectives would discriminate between the samples of the gains and offsets."""
        return self.objective_set.cost_noise > 0 and self.current_prediction.samples.shape[1] > 1

    def evaluate_moves(self, settings: Tensor) -> AcquisitionTerms:
        """Return the acquisition terms of the moves to `settings`."""
        return self.acquisition.evaluate_moves(self.objective_set, self.current_prediction, self.predict(settings))

    def compute_penalty(self, settings: Tensor, prediction: PosteriorPrediction) -> Tensor:
        """Return the penalty [rows] for violating constraints and dependent ranges at `settings`."""
        violation = self.box.compute_excess(settings)
        if self.objective_set.has_constraints:
            violation = violation + self.objective_set.compute_violation(prediction.mean, prediction.sigma)
        return CONSTRAINT_PENALTY * violation

    def compute_cost(self, settings: Tensor, sample_count: int | None = None) -> Tensor:
        """Return the cost [rows] to minimize at `settings`, with penalty terms for the hard limits."""
        cost = self.box.compute_move_cost(settings)
        if self.has_constraints:
            ramp_points = self.box.sample_ramp_points(settings)
            clearance = GUARD_CLEARANCE * self.box.compute_move_length(ramp_points)
            for compute_excess in self.guards:
                excess = compute_excess(ramp_points.flatten(0, 1)).view(len(ramp_points), -1)
                cost = cost + GUARD_PENALTY * (excess + clearance).amax(0).relu()
        if self.objective_set.has_constraints:
            ramp_prediction = self.predict(ramp_points.flatten(0, 1), sample_count)
            violations = self.objective_set.compute_violation(ramp_prediction.mean, ramp_prediction.sigma).view(
                len(ramp_points), -1
            )
            cost = cost + CONSTRAINT_PENALTY * (violations[1:] - self.tolerated_violation).relu().amax(0)
            prediction = PosteriorPrediction(*(tensor[: len(settings)] for tensor in ramp_prediction))
        else:
            prediction = self.predict(settings, sample_count)
        terms = self.acquisition.evaluate_moves(self.objective_set, self.current_prediction, prediction)
        cost = cost + self.compute_penalty(settings, prediction) - self.acquisition.compute_value(terms)
        if (max_loss := self.acquisition.max_loss) < math.inf:
            excess = (terms.value_at_risk - RISK_ONSET_FRACTION * max_loss).relu()
            slope = RISK_PENALTY + self.acquisition.information_value / max_loss
            cost = cost + slope * smooth_l1_loss(excess, 0 * excess, reduction="none", beta=max_loss)
        return cost

    def select_best(self, settings: Tensor) -> Tensor | None:
        """Return the best row of `settings` that is feasible and justifies a move, or None."""
        prediction = self.predict(settings)
        terms = self.acquisition.evaluate_moves(self.objective_set, self.current_prediction, prediction)
        knob_counts = (settings != self.box.current).sum(1)
        values = self.acquisition.compute_value(terms)
        knob_cost = (KNOB_COST * values.nan_to_num().max()).clamp(min=MIN_KNOB_COST * self.min_improvement)
        move_costs = self.box.compute_move_cost(settings) + knob_cost * knob_counts
        costs = move_costs - values
        is_move = costs.isfinite() & (knob_counts > 0) & (terms.value_at_risk <= self.acquisition.max_loss)
        if not self.current_violation:
            return self.select_cheapest_feasible(settings, costs, is_move & self._meets_acceptance_thresholds(terms))
        # Restoring feasibility takes priority over any improvement.
        violations = self.objective_set.compute_violation(prediction.mean, prediction.sigma)
        if (best := self.select_cheapest_feasible(settings, costs, is_move & (violations == 0))) is not None:
            return best
        reduces_violation = self.objective_set.compute_violation(prediction.mean, 0.0) < 0.95 * self.current_violation
        return self.select_cheapest_feasible(settings, violations + move_costs, is_move & reduces_violation)

    def _meets_acceptance_thresholds(self, terms: AcquisitionTerms) -> Tensor:
        is_worthwhile = terms.improvement > self.min_improvement
        is_worthwhile |= terms.improvement + terms.exploration_bonus > max(
            MIN_DISTINCT_IMPROVEMENT, self.min_improvement
        )
        is_worthwhile |= (terms.information_gain > MIN_INFORMATION_NATS) & (self.acquisition.compute_value(terms) > 0)
        return is_worthwhile

    def select_cheapest_feasible(self, settings: Tensor, costs: Tensor, is_candidate: Tensor) -> Tensor | None:
        """Return the feasible row of `settings` with the lowest of `costs` where `is_candidate`, or None."""
        candidates = settings[is_candidate][costs[is_candidate].argsort()]
        for batch in torch.split(candidates, SAFETY_BATCH_SIZE):
            if (is_feasible := self.is_feasible(batch)).any():
                return batch[is_feasible][0]
        return None

    def select_best_by_mean(self, settings: Tensor) -> Tensor | None:
        """Return the feasible row of `settings` with the lowest violation, then the lowest mean cost, or None."""
        mean = self.predict(settings).mean
        is_feasible = self.is_feasible(settings)
        violation = self.objective_set.compute_violation(mean, 0.0)
        if not is_feasible.any():
            return None
        is_feasible &= violation == violation[is_feasible].min()
        return settings[self.objective_set.compute_total_cost(mean).where(is_feasible, torch.inf).argmin()]
