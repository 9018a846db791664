"""Costs, constraint violations and scalarization for design studies."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config, Constraint
from beamtwin.surrogate.model import Model

from .objectives import PESSIMISM_SIGMAS, ObjectiveSet


class DesignCriteria:
    """The objectives, constraints and selection bounds of a design study, as functions of the model's outputs."""

    def __init__(self, config: Config, model: Model) -> None:
        self._config = config
        self._outputs = model.manifest.outputs
        self.objective_indices = [list(self._outputs).index(name) for name in config.objectives]
        self.robust_stds = np.array([self._outputs[name].spread or 1.0 for name in config.objectives])
        self._constraints = self._build_objective_set(config.constraints)
        self._selection = self._build_objective_set(config.selection)

    def _build_objective_set(self, bounds: Mapping[str, Constraint]) -> ObjectiveSet:
        robust_stds = {name: output.spread for name, output in self._outputs.items()}
        return ObjectiveSet(self._config.objectives, bounds, robust_stds, torch.device("cpu"))

    def compute_costs(self, outputs: FloatArray, sigma: FloatArray | None = None) -> FloatArray:
        """Return the costs [n, objectives] of `outputs` [n, outputs], plus a pessimistic margin if `sigma` is given."""
        costs = self._constraints.compute_costs(torch.from_numpy(outputs)).numpy()
        return (costs if sigma is None else costs + PESSIMISM_SIGMAS * sigma)[:, self.objective_indices]

    def compute_violations(
        self, outputs: FloatArray, sigma: FloatArray | None = None, *, use_selection: bool = False
    ) -> FloatArray:
        """Return the violations [n] of the constraints, or of the selection bounds if `use_selection`.

        A violation is infinite where `outputs` [n, outputs] has no value for an objective.
        """
        objective_set = self._selection if use_selection else self._constraints
        # An output without bounds may be missing.
        is_bounded = np.isin(
            list(self._outputs), [*(self._config.selection if use_selection else self._config.constraints)]
        )
        mean, margin = (
            torch.from_numpy(np.where(is_bounded, values, 0.0)) for values in (outputs, 0.0 if sigma is None else sigma)
        )
        violations = objective_set.compute_violation(mean, margin.expand_as(mean)).numpy()
        return np.where(np.isfinite(self.compute_costs(outputs).sum(axis=1) + violations), violations, np.inf)

    def compute_ideal_point(self, costs: FloatArray) -> FloatArray:
        """Return the ideal point [objectives]: a target, 100 %, or 0 if positive; otherwise the minimum of `costs`."""
        ideal = costs.min(axis=0)
        for index, (name, objective) in enumerate(self._config.objectives.items()):
            minimum, maximum = self._outputs[name].range
            if objective.goal == "target" or (objective.goal == "minimize" and minimum >= 0):
                ideal[index] = 0.0
            elif objective.goal == "maximize" and self._outputs[name].units == "%" and maximum <= 100:
                ideal[index] = -100.0
        return ideal


class AchievementScalarizer:
    """An augmented Chebyshev achievement function, scaled from the `reference` costs to the ideal point of `front`."""

    def __init__(self, criteria: DesignCriteria, reference: FloatArray, front: FloatArray) -> None:
        self._reference = reference
        self._distance_to_ideal = np.maximum(
            reference - criteria.compute_ideal_point(front), 1e-3 * criteria.robust_stds
        )

    def compute_improvements(self, costs: FloatArray) -> FloatArray:
        """Return the improvements of `costs` [n, objectives], as fractions of the distance to the ideal point."""
        return np.asarray((self._reference - costs) / self._distance_to_ideal)

    def scalarize_costs(self, costs: FloatArray) -> FloatArray:
        """Return a cost [n] that is the negative of the smallest improvement; the mean improvement breaks ties."""
        improvements = self.compute_improvements(costs)
        scalar_costs: FloatArray = -(improvements.min(axis=1) + 0.02 * improvements.mean(axis=1))
        return scalar_costs
