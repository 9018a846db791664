"""Multi-start CMA-ES in the unit cube, with successive halving. It tolerates discontinuities and noise."""

from __future__ import annotations

import math
from typing import Any

import cma
import numpy as np

from beamtwin.config.array_types import FloatArray

from .pareto import EvaluateFunction

POPULATION_SIZE = 20
INITIAL_STEP_SIZE = 0.08
MIN_GENERATION_COUNT = 10  # with a smaller budget, fewer starts are used
SURVIVOR_FRACTION = 0.4  # of the runs, after each round


class _CmaRun:
    def __init__(self, start: FloatArray, rng: np.random.Generator) -> None:
        options = {"bounds": [0, 1], "popsize": POPULATION_SIZE, "verbose": -9, "seed": math.nan, "minstd": 1e-6}
        options["randn"] = lambda *shape: rng.standard_normal(shape)
        self._dimension_count = len(start)
        padded = np.append(start, [0.5] if len(start) == 1 else [])  # cma requires at least two dimensions
        self._strategy = cma.CMAEvolutionStrategy(padded.clip(0, 1), INITIAL_STEP_SIZE, options)
        self._population: list[Any] = []
        self._quartile_history: list[FloatArray] = []

    def ask(self) -> FloatArray:
        self._population = self._strategy.ask()
        return np.array(self._population)[:, : self._dimension_count]

    def tell(self, fitness: FloatArray) -> None:
        """Report `fitness` [2, population]: costs, then violations. Any violation ranks below any cost."""
        order = np.lexsort(fitness)
        self._strategy.tell(self._population, order.argsort().astype(float).tolist())
        self._quartile_history.append(fitness[:, order[POPULATION_SIZE // 4]])

    @property
    def rank_key(self) -> tuple[float, ...]:
        """The (violation, cost) of the lower quartile, as a median over five generations to reduce noise."""
        return tuple(np.median(self._quartile_history[-5:], axis=0)[::-1])

    @property
    def mean(self) -> FloatArray:
        mean: FloatArray = self._strategy.result.xfavorite[: self._dimension_count]
        return mean


def minimize_with_cma(
    evaluate: EvaluateFunction, starts: FloatArray, evaluation_count: int, seed: int, round_count: int
) -> FloatArray:
    """Run CMA-ES from `starts` [n, dimensions], and return each run's final mean. Both are ordered best first.

    `evaluate` gives one cost per point. Each of the `round_count` rounds uses an equal part of `evaluation_count`, and
    eliminates the worse runs.
    """
    rng = np.random.default_rng(seed)
    generation_count = max(evaluation_count, 0) // round_count // POPULATION_SIZE
    runs = [_CmaRun(start, rng) for start in starts[: generation_count // MIN_GENERATION_COUNT]]
    if not runs:
        return starts
    eliminated: list[_CmaRun] = []
    for _ in range(round_count):
        for _ in range(generation_count // len(runs)):
            fitness = np.nan_to_num(evaluate(np.vstack([run.ask() for run in runs])), nan=1e300, posinf=1e300)
            for run, run_fitness in zip(runs, np.split(fitness, len(runs), axis=1), strict=True):
                run.tell(run_fitness)
        runs.sort(key=lambda run: run.rank_key)
        survivor_count = max(1, int(SURVIVOR_FRACTION * len(runs)))
        eliminated = runs[survivor_count:] + eliminated
        runs = runs[:survivor_count]
    return np.array([run.mean for run in runs + eliminated])
