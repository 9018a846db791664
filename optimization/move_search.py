"""Optimize the acquisition function for the next move, and remove the knobs that it does not need."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .candidate_evaluator import CandidateEvaluator
from .gradient_descent import CostFunction, compute_gradient, descend_with_adam, refine_with_lbfgs, sample_sobol

# Backtracking fractions of a move, in case the full move is unsafe.
STEP_FRACTIONS = (1.0, 0.9, 0.75, 0.5, 0.25, 0.1, 0.03, 0.01, 0.003, 0.001)
START_STEP_FRACTIONS = (0.5, 0.2, 0.05, 0.01, 0.002)
MAX_FIRST_STEP = 0.05  # of the refinement, as a fraction of the box
REFINEMENT_TOLERANCE = 0.03  # fraction of the regret, or of the minimum improvement
MAX_REFINEMENT_EVALUATIONS = 40
THOMPSON_SAMPLE_COUNT = 6
PROBE_START_COUNT = 3
LINE_SEARCH_STEPS = (0.0, 0.006, 0.025, 0.08, 0.22)  # fractions of the box
INFORMATION_VALUE = 0.7  # of one nat, as a fraction of the expected regret
LARGE_IMPROVEMENT = 3.0  # times the regret; at this improvement, information has no value


class SearchBudget(NamedTuple):
    """The numbers of points, starts and Adam steps in the global search."""

    screened_count: int  # points evaluated on the MAP sample
    candidate_count: int  # of those, evaluated on `sample_count` samples
    start_count: int
    step_count: int
    sample_count: int | None = None  # until the refinement; None for all


UNCALIBRATED_BUDGET = SearchBudget(512, 12, 12, 40)
CALIBRATED_BUDGET = SearchBudget(192, 12, 3, 5, 7)  # a row costs one prediction per sample
CONSTRAINED_BUDGET = SearchBudget(256, 24, 4, 30)  # an optimum on a constraint takes more steps


def search_move(evaluator: CandidateEvaluator, budget: SearchBudget = UNCALIBRATED_BUDGET) -> Tensor | None:
    """Return the best settings [inputs] by `evaluator`, or None if no move is justified."""
    points = starts = _search_globally(evaluator, budget)
    regret = 0.0
    if evaluator.acquisition.seeks_information:
        regret, sample_optima = _estimate_regret(evaluator, points[0])
        # A move with a large improvement is long, and so already informative.
        improvement = float(evaluator.evaluate_moves(evaluator.box.convert_to_settings(points[:1])).improvement)
        information_value = INFORMATION_VALUE * (regret - max(improvement, 0.0) / LARGE_IMPROVEMENT)
        if regret > evaluator.acquisition.min_regret * evaluator.min_improvement and information_value > 0:
            acquisition = replace(evaluator.acquisition, information_value=information_value)
            evaluator = evaluator.with_acquisition(acquisition)
            starts = torch.cat([points[:1], points[0].lerp(sample_optima[:PROBE_START_COUNT], 0.4)])
    tolerance = REFINEMENT_TOLERANCE * max(evaluator.min_improvement, regret)
    points = torch.cat([_refine_best(evaluator, starts, tolerance)[None], points])
    box = evaluator.box
    settings = box.convert_to_settings(points)
    best = evaluator.select_best(box.quantize_settings(settings[:1]))
    if best is None or evaluator.has_constraints:
        shortened = box.current.lerp(settings[:3], settings.new_tensor(STEP_FRACTIONS)[:, None, None])
        # Quantization can reduce a small move to zero, so also try one resolution step of each supply.
        steps = torch.diag(box.resolution * (settings[0] - box.current).sign())[box.resolution > 0]
        candidates = torch.cat([shortened.flatten(0, 1), settings[3:], box.current + steps])
        best = evaluator.select_best(box.quantize_settings(candidates))
    if best is None:
        return None
    return evaluator.select_best(list_knob_subsets(evaluator.compute_cost, box.current, best))


def list_knob_subsets(compute_cost: CostFunction, current: Tensor, settings: Tensor) -> Tensor:
    """Return the moves from `current` to `settings` that omit zero, one, two or more of the moved knobs.

    Knobs are omitted in increasing order of their individual effect on `compute_cost`, which takes settings.
    """
    is_moved = settings != current
    masks = torch.diag(is_moved)[is_moved]
    costs = compute_cost(torch.cat([settings[None], torch.where(masks, current, settings)]))
    masks = masks[(costs[1:] - costs[0]).abs().argsort()]
    return torch.cat([settings[None], torch.where(masks.cumsum(0) > 0, current, settings)[:-1]])


def _compute_point_cost(evaluator: CandidateEvaluator, sample_count: int | None, points: Tensor) -> Tensor:
    return evaluator.compute_cost(evaluator.box.convert_to_settings(points), sample_count)


def _select_best(evaluator: CandidateEvaluator, points: Tensor, count: int, sample_count: int | None) -> Tensor:
    return points[_compute_point_cost(evaluator, sample_count, points).nan_to_num(torch.inf).argsort()[:count]]


def _search_globally(evaluator: CandidateEvaluator, budget: SearchBudget) -> Tensor:
    """Screen Sobol points, run Adam from the best of them, and return the best iterates, ordered by cost."""
    if budget.sample_count:  # too few samples to estimate a tail
        evaluator = evaluator.with_acquisition(replace(evaluator.acquisition, max_loss=torch.inf))
    origin = evaluator.box.origin
    # Half of the points fill the box; the others are contracted toward the current settings.
    radii = torch.linspace(0.05, 2, budget.screened_count).to(origin).clamp(max=1)[:, None]
    points = origin.lerp(sample_sobol(budget.screened_count, len(origin)).to(origin), radii)
    points = _select_best(evaluator, points, budget.candidate_count, 1)
    points = _select_best(evaluator, points, budget.start_count - 1, budget.sample_count)
    compute_cost = partial(_compute_point_cost, evaluator, budget.sample_count)
    return descend_with_adam(compute_cost, torch.cat([origin[None], points]), budget.step_count)


def _refine_best(evaluator: CandidateEvaluator, starts: Tensor, tolerance: float) -> Tensor:
    """Return the local optimum, over all samples, from the best of the points `starts`."""
    origin = evaluator.box.origin
    if evaluator.acquisition.max_loss < torch.inf:  # the global search omitted the risk limit
        shortened = origin.lerp(starts[1], origin.new_tensor(START_STEP_FRACTIONS)[:, None])
        starts = torch.cat([starts[: PROBE_START_COUNT + 1], shortened])
    start = _select_best(evaluator, starts, 1, None)[0]
    first_step = min(MAX_FIRST_STEP, float((start - origin).norm()) / 2 or MAX_FIRST_STEP)
    compute_cost = partial(_compute_point_cost, evaluator, None)
    return refine_with_lbfgs(compute_cost, start, first_step, tolerance, MAX_REFINEMENT_EVALUATIONS)


def _estimate_regret(evaluator: CandidateEvaluator, best: Tensor) -> tuple[float, Tensor]:
    """Return the expected value of perfect information near the point `best`, and the optima of some samples.

    As in Thompson sampling, each sample is optimized separately: by a line search along its gradient, and by
    compensating its gains and offsets. The mean gradient is subtracted, since it reflects only the incomplete
    convergence of `best`.
    """
    sample_count = min(THOMPSON_SAMPLE_COUNT, evaluator.current_prediction.samples.shape[1] - 1)

    def compute_sample_costs(points: Tensor) -> Tensor:
        """Return the cost of `points` [samples, ..., inputs], each under its own sample."""
        settings = evaluator.box.convert_to_settings(points).flatten(0, -2)
        prediction = evaluator.predict(settings, sample_count + 1)
        costs = (
            evaluator.objective_set.compute_total_cost(prediction.samples[:, 1:])
            + evaluator.compute_penalty(settings, prediction)[:, None]
        )
        return costs.view(sample_count, -1, sample_count).diagonal(dim1=0, dim2=2).T

    points = best.expand(sample_count, -1)
    gradient = compute_gradient(compute_sample_costs, points)[1]
    mean_gradient = gradient.mean(0)
    mean_gradient = mean_gradient * _find_free_directions(best, mean_gradient)
    gradient = gradient - mean_gradient
    gradient = gradient * _find_free_directions(points, gradient)
    directions = -gradient / gradient.abs().amax(1, keepdim=True).clamp(min=1e-30)
    changes = [directions * step for step in LINE_SEARCH_STEPS]
    if evaluator.compute_compensations:
        box = evaluator.box
        compensations = evaluator.compute_compensations(box.convert_to_settings(best))[1 : sample_count + 1]
        changes.append((compensations / box.width).where(box.width > 0, 0.0))
    trials = (best + torch.stack(changes, 1)).clamp(0, 1)
    costs = (compute_sample_costs(trials) - trials @ mean_gradient).nan_to_num(torch.inf)
    min_costs, indices = costs.min(1)
    regret = float((costs[:, 0] - min_costs).nan_to_num().mean())
    return regret, trials.take_along_dim(indices[:, None, None], 1)[:, 0]


def _find_free_directions(points: Tensor, gradient: Tensor) -> Tensor:
    """Return a mask of the coordinates in which a step against `gradient` stays inside the unit box."""
    return torch.where(gradient > 0, points > 0, points < 1)
