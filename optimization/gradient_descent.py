"""Minimize a batched, differentiable cost in the unit box, with projected Adam and L-BFGS-B."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from scipy.optimize import Bounds, OptimizeResult, minimize
from torch import Tensor

from beamtwin.config.array_types import FloatArray

type CostFunction = Callable[[Tensor], Tensor]  # points [rows, dimensions] to costs [rows]

INITIAL_STEP_SIZE = 0.12  # fraction of the box
FINAL_STEP_SIZE = 0.004
CANDIDATE_COUNT = 2  # iterates returned from each descent
STALLED_ITERATION_COUNT = 2


@cache
def sample_sobol(count: int, dimension_count: int) -> Tensor:
    """Return the first `count` points [count, dimension_count] of a scrambled Sobol sequence with a fixed seed."""
    sobol = torch.quasirandom.SobolEngine(dimension_count, scramble=True, seed=0)  # type: ignore[no-untyped-call]
    return sobol.draw(count, dtype=torch.float64)


def compute_gradient(compute_cost: CostFunction, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cost [rows] of `points`, and its gradient [rows, dimensions]."""
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        cost = compute_cost(points)
        (gradient,) = torch.autograd.grad(cost.sum(), points)
    return cost.detach(), gradient.nan_to_num()


def descend_with_adam(compute_cost: CostFunction, points: Tensor, step_count: int) -> Tensor:
    """Run `step_count` steps of projected Adam from each of `points`. Return each run's best iterates, by cost."""
    momentum = torch.zeros_like(points)
    variance = torch.zeros_like(points)
    iterates = []
    costs = []
    for step in range(step_count):
        cost, gradient = compute_gradient(compute_cost, points)
        iterates.append(points)
        costs.append(cost)
        # Normalize, or one large penalty gradient would inflate the variance and stall all later steps.
        gradient = torch.nn.functional.normalize(gradient, eps=1e-30)
        momentum.lerp_(gradient, max(0.3, 1 / (step + 1)))
        variance.lerp_(gradient.square(), max(0.1, 1 / (step + 1)))
        step_size = INITIAL_STEP_SIZE * (FINAL_STEP_SIZE / INITIAL_STEP_SIZE) ** ((step / (step_count - 1)) ** 2)
        points = points.addcdiv(momentum, variance.sqrt() + 1e-6, value=-step_size).clamp(0, 1)
    best_costs, best_indices = torch.stack(costs).nan_to_num(torch.inf).topk(CANDIDATE_COUNT, 0, largest=False)
    candidates = torch.stack(iterates).take_along_dim(best_indices[..., None], 0).flatten(0, 1)
    return candidates[best_costs.flatten().argsort()]


def refine_with_lbfgs(
    compute_cost: CostFunction,
    start: Tensor,
    first_step: float,
    cost_tolerance: float,
    max_evaluation_count: int,
) -> Tensor:
    """Run L-BFGS-B from the point `start`, until the cost decreases by less than `cost_tolerance`.

    `first_step` is the length of the first trial step. Return the best point that was evaluated.
    """
    evaluations: list[tuple[float, Tensor]] = []
    iteration_costs: list[float] = []
    scale = 0.0  # L-BFGS-B's first step is the gradient itself

    def evaluate_cost(coordinates: FloatArray) -> tuple[float, FloatArray]:
        nonlocal scale
        point = start.new_tensor(coordinates)
        costs, gradients = compute_gradient(compute_cost, point[None])
        evaluations.append((float(costs.nan_to_num(torch.inf)), point))
        gradient = gradients[0].cpu().numpy()
        projected = np.where(gradient > 0, coordinates > 0, coordinates < 1) * gradient
        scale = scale or first_step / (float(np.linalg.norm(projected)) or 1.0)
        return scale * min(evaluations[-1][0], 1e30), scale * gradient

    def stop_if_stalled(intermediate_result: OptimizeResult) -> None:
        iteration_costs.append(intermediate_result.fun / scale)
        recent_costs = [evaluations[0][0], *iteration_costs][-STALLED_ITERATION_COUNT - 1 :]
        if len(recent_costs) > STALLED_ITERATION_COUNT and recent_costs[0] - recent_costs[-1] < cost_tolerance:
            raise StopIteration

    options = {"maxfun": max_evaluation_count, "maxls": 6, "ftol": 0.0, "gtol": 1e-9}
    minimize(  # type: ignore[call-overload]
        evaluate_cost,
        start.cpu().numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, 1),
        callback=stop_if_stalled,
        options=options,
    )
    return min(evaluations, key=lambda evaluation: evaluation[0])[1]
