"""Search for a move subject to learned guards: return from a violation, limit the move, or explore their bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from .candidate_evaluator import CandidateEvaluator
from .exploration import MAX_LOSS_OF_SCALE
from .gradient_descent import compute_gradient, descend_with_adam
from .learned_guards import LearnedBound
from .move_search import STEP_FRACTIONS
from .problem import CONSTRAINT_MARGIN_SIGMAS, GuardAction, GuardEffect

OPTIMISTIC_SIGMAS = -1.0  # of the guard, at the target of a probe or a trial
SUFFICIENT_IMPROVEMENT_FRACTION = 0.35  # of the optimistic improvement; a safe move that achieves it is preferred
MIN_EXPLORATION_IMPROVEMENT = 0.02  # in output scales, of the optimistic target
MIN_EXPLORATION_FACTOR = 2.0  # the same, as a multiple of the minimum improvement
PROBE_FRACTIONS = (1.0, 0.5, 0.25, 0.12)  # of the move to the optimistic target
RETREAT_FRACTIONS = (0.0, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6)  # of the box
MIN_VARIANCE_REDUCTION = 0.25  # at the optimistic target, by a probe
TRIAL_SIGMAS = (0.0, -1.0, 0.0)  # of the guard, by the number of unexpired violations; beyond these, no trial
MAX_RETURN_TARGET_COUNT = 8
DESCENT_STEP_COUNT = 20
MIN_DESCENT = 0.05  # in steps at the guard's steepest slope

type SearchFunction = Callable[[CandidateEvaluator], Tensor | None]


class GuardedMove(NamedTuple):
    """The settings [inputs] of a move, or None if there is none, and how the guards affected it."""

    settings: Tensor | None
    effect: GuardEffect | None = None


def constrain_evaluator(
    evaluator: CandidateEvaluator, bounds: Sequence[LearnedBound], sigmas: float, uses_margin: bool = True
) -> CandidateEvaluator:
    """Return a copy of `evaluator` whose ramps keep `sigmas` sigma from each of `bounds` that has a posterior."""
    functions = [
        partial(bound.compute_excess, sigmas=sigmas, uses_margin=uses_margin) for bound in bounds if bound.posterior
    ]
    return evaluator.with_guards(functions)


def find_binding_bounds(
    evaluator: CandidateEvaluator, bounds: Sequence[LearnedBound], settings: Tensor
) -> list[LearnedBound]:
    """Return those of `bounds` that the ramp to `settings` may violate."""
    return [
        bound
        for bound in bounds
        if not constrain_evaluator(evaluator, [bound], CONSTRAINT_MARGIN_SIGMAS).is_guard_satisfied(settings[None])
    ]


def describe_effect(action: GuardAction, bounds: Sequence[LearnedBound]) -> GuardEffect:
    """Return the effect `action` with the names of the guards of `bounds`."""
    return GuardEffect(action, tuple(dict.fromkeys(bound.name for bound in bounds)))


def search_guarded_move(
    evaluator: CandidateEvaluator,
    bounds: Sequence[LearnedBound],
    search: SearchFunction,
    allows_probe: bool,
    allows_trial: bool,
) -> GuardedMove:
    """Return the next move subject to `bounds`. It is the result of `search(evaluator)` unless a bound restricts that.

    A probe is a safe move that measures a guard. A trial is a move that may violate one.
    """
    for bound in bounds:
        if bound.is_violated and bound.posterior:  # otherwise the knobs are not known to be the cause
            other_bounds = [other for other in bounds if not other.is_violated]
            restoring_evaluator = constrain_evaluator(evaluator, other_bounds, 0.0, uses_margin=False)
            if (settings := _find_return(restoring_evaluator, bound)) is not None:
                return GuardedMove(settings, describe_effect(GuardAction.RETURN, [bound]))
            if (settings := _find_descent(restoring_evaluator, bound)) is not None:
                return GuardedMove(settings, describe_effect(GuardAction.DESCENT, [bound]))
    unrestricted = search(evaluator)
    if unrestricted is None or not (binding_bounds := find_binding_bounds(evaluator, bounds, unrestricted)):
        return GuardedMove(unrestricted)
    safe_settings = search(constrain_evaluator(evaluator, bounds, CONSTRAINT_MARGIN_SIGMAS))
    safe_move = GuardedMove(safe_settings, describe_effect(GuardAction.LIMIT, binding_bounds))
    safe_improvement = _compute_improvement(evaluator, safe_settings)

    def is_worth_exploring(settings: Tensor | None) -> bool:
        improvement = _compute_improvement(evaluator, settings)
        threshold = max(MIN_EXPLORATION_IMPROVEMENT, MIN_EXPLORATION_FACTOR * evaluator.min_improvement)
        return improvement > threshold and safe_improvement < SUFFICIENT_IMPROVEMENT_FRACTION * improvement

    if not allows_probe or evaluator.current_violation or not is_worth_exploring(unrestricted):
        return safe_move
    target = search(constrain_evaluator(evaluator, bounds, OPTIMISTIC_SIGMAS))
    if target is None or not is_worth_exploring(target):
        return safe_move
    safe_evaluator = constrain_evaluator(evaluator, bounds, CONSTRAINT_MARGIN_SIGMAS)
    max_probe_loss = min(_compute_improvement(evaluator, unrestricted), MAX_LOSS_OF_SCALE)
    max_probe_loss = max(max_probe_loss, _compute_improvement(evaluator, target))
    for bound in find_binding_bounds(evaluator, bounds, target):
        if (settings := _find_probe(safe_evaluator, bound, target, max_probe_loss)) is not None:
            return GuardedMove(settings, describe_effect(GuardAction.PROBE, [bound]))
    violation_count = max(bound.violation_count for bound in binding_bounds)
    if not allows_trial or violation_count >= len(TRIAL_SIGMAS) or any(bound.is_violated for bound in bounds):
        return safe_move
    sigmas = TRIAL_SIGMAS[violation_count]
    trial = target if sigmas == OPTIMISTIC_SIGMAS else search(constrain_evaluator(evaluator, bounds, sigmas))
    if is_worth_exploring(trial):
        return GuardedMove(trial, describe_effect(GuardAction.TRIAL, binding_bounds))
    return safe_move


def _compute_improvement(evaluator: CandidateEvaluator, settings: Tensor | None) -> float:
    return 0.0 if settings is None else float(evaluator.evaluate_moves(settings[None]).improvement)


def _select_longest_feasible(evaluator: CandidateEvaluator, target: Tensor) -> Tensor | None:
    """Return the longest feasible move along the straight line to `target`, without the knobs that cannot follow it."""
    box = evaluator.box
    changes = target - box.current
    available_changes = target.clamp(box.low, box.high) - box.current
    is_movable = available_changes != 0
    if not is_movable.any():
        return None
    fraction = (available_changes / changes)[is_movable].min()
    end = box.current.lerp(target.where(is_movable, box.current), fraction)
    candidates = box.quantize_settings(box.current.lerp(end, end.new_tensor(STEP_FRACTIONS[:5])[:, None]))
    candidates = candidates[(candidates != box.current).any(1)]
    candidates = candidates[evaluator.is_feasible(candidates)]
    return candidates[0] if len(candidates) else None


def _find_return(evaluator: CandidateEvaluator, bound: LearnedBound) -> Tensor | None:
    """Return a move toward settings at which the violated `bound` was satisfied, or None."""
    box = evaluator.box
    for target in islice(bound.list_satisfying_settings(), MAX_RETURN_TARGET_COUNT):
        if (settings := _select_longest_feasible(evaluator, target)) is None:
            continue
        is_direct = bool(((settings != box.current) | (target - box.current).abs().le(box.resolution)).all())
        if is_direct or _compute_descent(evaluator, bound, settings) > 0:
            return settings
    return None


def _find_descent(evaluator: CandidateEvaluator, bound: LearnedBound) -> Tensor | None:
    """Return a move that is predicted to reduce the violation of `bound`, or None."""
    box = evaluator.box

    def compute_cost(points: Tensor) -> Tensor:
        settings = box.convert_to_settings(points)
        return bound.predict_mean(settings).clamp(min=-MIN_DESCENT) + box.compute_move_cost(settings)

    best = descend_with_adam(compute_cost, box.origin[None], DESCENT_STEP_COUNT)[0]
    settings = _select_longest_feasible(evaluator, box.convert_to_settings(best))
    return settings if settings is not None and _compute_descent(evaluator, bound, settings) > MIN_DESCENT else None


def _compute_descent(evaluator: CandidateEvaluator, bound: LearnedBound, settings: Tensor) -> float:
    current_mean, mean = bound.predict_mean(torch.stack([evaluator.box.current, settings]))
    return float(current_mean - mean)


def _find_probe(evaluator: CandidateEvaluator, bound: LearnedBound, target: Tensor, max_loss: float) -> Tensor | None:
    """Return the best feasible move that measures `bound` near `target` and loses at most `max_loss`, or None.

    Candidates go part of the way to `target`, and retreat from there along the gradient of the bound's mean.
    """
    box = evaluator.box
    gradient = compute_gradient(bound.predict_mean, target[None])[1][0] * box.width
    retreats = target.new_tensor(RETREAT_FRACTIONS)[:, None, None] * torch.nn.functional.normalize(gradient, dim=0)
    advances = box.current.lerp(target, target.new_tensor(PROBE_FRACTIONS)[:, None])
    candidates = box.quantize_settings((advances - retreats * box.width).flatten(0, 1))
    reductions = bound.compute_variance_reduction(candidates, target)
    terms = evaluator.evaluate_moves(candidates)
    target_improvement = _compute_improvement(evaluator, target)
    is_candidate = (reductions > MIN_VARIANCE_REDUCTION) & (candidates != box.current).any(1)
    is_candidate &= terms.improvement > -max_loss
    costs = -terms.improvement - reductions * target_improvement
    return evaluator.select_cheapest_feasible(candidates, costs, is_candidate)
