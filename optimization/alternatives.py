"""Pareto alternatives to the best move, and the predicted improvement of a move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .acquisition import estimate_lower_quantile
from .candidate_evaluator import MIN_DISTINCT_IMPROVEMENT, CandidateEvaluator
from .move_search import list_knob_subsets
from .problem import Improvement

MAX_OPTION_COUNT = 5
PARETO_EVALUATION_COUNT = 900
PARETO_SAMPLE_COUNT = 3
MIN_OPTION_DISTANCE = 0.1  # fraction of the Pareto front's extent
Z95 = 1.96
MIN_IMPROVEMENT_SIGMAS = 0.5  # a move whose improvement is less significant than this is a probe


def find_alternatives(
    evaluator: CandidateEvaluator, best: Tensor, objective_indices: Sequence[int], scales: Tensor
) -> list[Tensor]:
    """Return Pareto-optimal settings that each improve an objective, by farthest-point sampling from `best`.

    `objective_indices` index the outputs, and `scales` [outputs] scale their costs.
    """
    from .pareto import find_non_dominated, search_pareto_front  # pymoo is slow to import

    objective_set = evaluator.objective_set
    box = evaluator.box

    def convert_to_settings(points: Any) -> Tensor:
        return box.quantize_settings(box.convert_to_settings(box.low.new_tensor(points)))

    def evaluate_points(points: Any) -> tuple[Any, Any]:
        mean, sigma, *_ = evaluator.predict(settings := convert_to_settings(points), PARETO_SAMPLE_COUNT)
        violation = objective_set.compute_violation(mean, sigma) + box.compute_excess(settings)
        return objective_set.compute_costs(mean)[:, objective_indices].cpu().numpy(), violation.cpu().numpy()

    front = convert_to_settings(
        search_pareto_front(evaluate_points, len(best), len(objective_indices), PARETO_EVALUATION_COUNT, seed=0)
    )
    mean, sigma, *_ = evaluator.predict(front := torch.cat([best[None], front]))
    costs = (
        (objective_set.compute_costs(mean) - objective_set.compute_costs(evaluator.current_prediction.mean)) / scales
    )[:, objective_indices]
    is_usable = torch.zeros(len(front), dtype=torch.bool, device=front.device)
    is_usable[find_non_dominated(costs.cpu().numpy())] = True
    is_usable &= evaluator.is_feasible(front) & (costs < -MIN_DISTINCT_IMPROVEMENT).any(1)
    if evaluator.current_violation:
        is_usable &= objective_set.compute_violation(mean, sigma) == 0
    normalized_costs = costs / (costs.amax(0) - costs.amin(0)).clamp(min=MIN_DISTINCT_IMPROVEMENT)
    selected_indices = [0]
    while len(selected_indices) < MAX_OPTION_COUNT:
        distance, farthest_index = (
            torch.cdist(normalized_costs, normalized_costs[selected_indices]).amin(1) * is_usable
        ).max(0)
        if distance < MIN_OPTION_DISTANCE:
            break
        selected_indices.append(int(farthest_index))
    indices = sorted(selected_indices[1:], key=lambda index: float(costs[index, 0]))
    return [_drop_ineffective_knobs(evaluator, front[index], objective_indices, scales) for index in indices]


def _drop_ineffective_knobs(
    evaluator: CandidateEvaluator, settings: Tensor, objective_indices: Sequence[int], scales: Tensor
) -> Tensor:
    """Return the move to `settings` without the knobs that improve no objective."""
    objective_set = evaluator.objective_set
    prediction = evaluator.predict(settings[None])
    costs = objective_set.compute_costs(prediction.mean)
    violation = objective_set.compute_violation(prediction.mean, prediction.sigma)

    def compute_cost_increase(rows: Tensor) -> Tensor:
        mean, sigma, *_ = evaluator.predict(rows)
        increase = ((objective_set.compute_costs(mean) - costs) / scales)[:, objective_indices].amax(1)
        return increase.where(objective_set.compute_violation(mean, sigma) <= violation, torch.inf)

    subsets = list_knob_subsets(compute_cost_increase, evaluator.box.current, settings)
    subsets = torch.cat([subsets[:1], subsets[compute_cost_increase(subsets) < MIN_DISTINCT_IMPROVEMENT / 2]])
    return next((subset for subset in subsets[1:].flip(0) if evaluator.is_feasible(subset[None])), settings)


def predict_improvement(evaluator: CandidateEvaluator, settings: Tensor) -> tuple[list[Improvement], Tensor, bool]:
    """Return each output's improvement at `settings`, each input's fraction of it, and whether the move is a probe.

    An improvement's interval includes the noise of the observation that will measure it. An input's fraction is
    proportional to the weighted improvement that is lost without it.
    """
    objective_set = evaluator.objective_set
    is_moved = settings != evaluator.box.current
    masks = torch.diag(is_moved)[is_moved]
    prediction = evaluator.predict(torch.cat([settings[None], torch.where(masks, evaluator.box.current, settings)]))
    costs = objective_set.compute_costs(prediction.samples)
    samples = (objective_set.compute_costs(evaluator.current_prediction.samples[0]) - costs[0]).T  # [outputs, samples]
    improvements = samples.mean(1)
    residual_width = Z95 * prediction.residual_sigma[0]
    lower_width = (improvements - estimate_lower_quantile(samples, Z95)).hypot(residual_width)
    upper_width = (improvements + estimate_lower_quantile(-samples, Z95)).hypot(residual_width)
    upper_width = torch.minimum(upper_width, objective_set.compute_max_improvement(costs[0].mean(0)))
    noise_width = Z95 * objective_set.output_noise
    rows = torch.stack(
        [improvements, improvements - lower_width.hypot(noise_width), improvements + upper_width.hypot(noise_width)], 1
    )

    improvement = improvements @ objective_set.weights
    is_probe = bool(
        objective_set.cost_noise
        and improvement < MIN_IMPROVEMENT_SIGMAS * (lower_width * objective_set.weights).norm() / Z95
        and not evaluator.current_violation
    )
    contributions = torch.zeros_like(settings)
    contributions[is_moved] = ((costs[1:] - costs[0]).mean(1) @ objective_set.weights).relu()
    has_fractions = improvement > 0 and contributions.sum() > 0 and not is_probe
    fractions = contributions / contributions.sum() if has_fractions else torch.zeros_like(settings)
    return [Improvement(*row) for row in rows.tolist()], fractions, is_probe
