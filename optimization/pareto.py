"""Pareto front search in the unit cube, with pymoo's NSGA-II and NSGA-III."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.config import Config as PymooConfig
from pymoo.core.problem import Problem
from pymoo.optimize import minimize
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting
from pymoo.util.ref_dirs import get_reference_directions

from beamtwin.config.array_types import FloatArray, IndexArray

PymooConfig.warnings["not_compiled"] = False  # it would be printed among the results

EvaluateFunction = Callable[[FloatArray], tuple[FloatArray, FloatArray]]
"""Maps points [n, dimensions] to costs [n, objectives] and violations [n], which are 0 where feasible."""

MAX_NSGA2_OBJECTIVE_COUNT = 3  # with more objectives, crowding distance no longer spreads a front
DIRECTION_SAMPLE_COUNT = 2000  # the distances among pymoo's default 10,000 take 2 s and 800 MB


class _BatchedProblem(Problem):  # type: ignore[misc]
    def __init__(self, evaluate: EvaluateFunction, dimension_count: int, objective_count: int) -> None:
        super().__init__(n_var=dimension_count, n_obj=objective_count, n_ieq_constr=1, xl=0.0, xu=1.0)
        self._evaluate_points = evaluate

    def _evaluate(self, points: FloatArray, out: dict[str, Any], *_: Any, **__: Any) -> None:
        out["F"], out["G"] = self._evaluate_points(points)


def search_pareto_front(
    evaluate: EvaluateFunction, dimension_count: int, objective_count: int, evaluation_count: int, seed: int
) -> FloatArray:
    """Return points [n, dimension_count] spread on or near the Pareto front, in `evaluation_count` evaluations."""
    population_size = int(np.clip(evaluation_count**0.5, 10, 256))
    if objective_count <= MAX_NSGA2_OBJECTIVE_COUNT:
        algorithm = NSGA2(population_size, eliminate_duplicates=False)
    else:
        shape = objective_count, max(population_size, objective_count)
        initial_directions = get_reference_directions(
            "reduction", *shape, n_sample_points=DIRECTION_SAMPLE_COUNT, seed=1
        )
        directions = get_reference_directions("energy", *shape, X=initial_directions, seed=1)
        algorithm = NSGA3(directions, eliminate_duplicates=False)
    generation_count = max(1, evaluation_count // algorithm.pop_size)
    problem = _BatchedProblem(evaluate, dimension_count, objective_count)
    points: FloatArray = minimize(problem, algorithm, ("n_gen", generation_count), seed=seed).pop.get("X")
    return points


def find_non_dominated(costs: FloatArray) -> IndexArray:
    """Return the sorted indices of the non-dominated rows of `costs` [n, objectives]."""
    indices: IndexArray = np.sort(NonDominatedSorting().do(costs, only_non_dominated_front=True))
    return indices
