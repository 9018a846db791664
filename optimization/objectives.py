"""A config's objectives and constraints as functions of predictions."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from beamtwin.config.schema import Constraint, Objective

from .problem import CONSTRAINT_MARGIN_SIGMAS

PESSIMISM_SIGMAS = 1.0  # added to the predicted cost of an unmeasured objective


class ObjectiveSet:
    """Weighted objectives and constraints of predictions [n, outputs], each output scaled by its `scales` entry.

    `noises` holds the noise sigma of one observation of each calibrated output. `limits` are the outputs' physical
    lower and upper limits.
    """

    def __init__(
        self,
        objectives: Mapping[str, Objective],
        constraints: Mapping[str, Constraint],
        scales: Mapping[str, float],
        device: torch.device,
        noises: Mapping[str, float] | None = None,
        limits: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        def build_output_tensor(values: Mapping[str, float | None], default: float) -> Tensor:
            row = [default if (value := values.get(name)) is None else value for name in scales]
            return torch.tensor(row, dtype=torch.float64, device=device)

        total_weight = sum(objective.weight for objective in objectives.values()) or 1.0
        self._inverse_std = 1 / build_output_tensor({name: scale or None for name, scale in scales.items()}, 1.0)
        self.weights = self._inverse_std * build_output_tensor(
            {name: objective.weight / total_weight for name, objective in objectives.items()}, 0.0
        )
        signs = {"minimize": 1.0, "maximize": -1.0, "target": 0.0}
        self._signs = build_output_tensor({name: signs[objective.goal] for name, objective in objectives.items()}, 0.0)
        self._targets = build_output_tensor({name: objective.target for name, objective in objectives.items()}, 0.0)
        self._lower_bounds = build_output_tensor({name: bounds.min for name, bounds in constraints.items()}, -torch.inf)
        self._upper_bounds = build_output_tensor({name: bounds.max for name, bounds in constraints.items()}, torch.inf)
        lower, upper = limits or (build_output_tensor({}, -torch.inf), build_output_tensor({}, torch.inf))
        self._min_costs = self.find_min_costs(torch.stack([lower, upper]).to(self.weights))
        self.output_noise = build_output_tensor(noises or {}, 0.0)
        self.cost_noise = float((self.output_noise * self.weights).norm())
        self.has_constraints = bool(constraints)

    def compute_costs(self, mean: Tensor) -> Tensor:
        """Return each output's cost at `mean` [..., outputs], in the output's units. Lower is better."""
        return torch.where(self._signs == 0, (mean - self._targets).abs(), mean * self._signs)

    def compute_total_cost(self, mean: Tensor) -> Tensor:
        """Return the weighted sum of the costs at `mean` [..., outputs]."""
        return self.compute_costs(mean) @ self.weights

    def find_min_costs(self, ranges: Tensor) -> Tensor:
        """Return each output's minimum cost within `ranges` [2, outputs]; 0 for a target."""
        return torch.where(self._signs == 0, 0.0, torch.where(self._signs > 0, ranges[0], -ranges[1]))

    def compute_max_improvement(self, costs: Tensor) -> Tensor:
        """Return how far `costs` [..., outputs] can fall before a target or a limit, such as 100 % transmission."""
        return (costs - self._min_costs).relu()

    def compute_violation(self, mean: Tensor, sigma: Tensor | float) -> Tensor:
        """Return the violation [n] in output scales; 0 where `mean` meets all constraints with a `sigma` margin."""
        margin = CONSTRAINT_MARGIN_SIGMAS * sigma
        return (
            (self._lower_bounds - mean + margin).relu() + (mean + margin - self._upper_bounds).relu()
        ) @ self._inverse_std
