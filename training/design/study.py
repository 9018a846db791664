"""Design study: a Pareto search on the model, confirmed by the tracker, and a recommended design."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from beamtwin.config.array_types import BoolArray, FloatArray, IndexArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.optimization.cma_es import minimize_with_cma
from beamtwin.optimization.design_criteria import AchievementScalarizer, DesignCriteria
from beamtwin.optimization.design_space import DesignSpace
from beamtwin.optimization.pareto import find_non_dominated, search_pareto_front
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.physics.tracker import track
from beamtwin.surrogate.model import Model

log = logging.getLogger(__name__)

FRONT_BUDGET_FRACTION = 0.4  # of the model calls; the remainder search for the recommended design
LOCAL_SEARCH_STARTS = 24
MODEL_CALLS_PER_TRACKER_CALL = 8  # ratio of run times, for progress reporting only


@dataclass(frozen=True)
class EvaluatedDesigns:
    """Designs [rows, inputs] with their predicted outputs, and the tracker's (`confirmed`) if there is a tracker."""

    inputs: FloatArray
    predicted: FloatArray
    sigma: FloatArray
    confirmed: FloatArray | None

    @property
    def outputs(self) -> FloatArray:
        return self.predicted if self.confirmed is None else self.confirmed


@dataclass(frozen=True)
class DesignStudy:
    """The result of a design search: the Pareto front and its comparison with the default design."""

    front: EvaluatedDesigns  # the recommended design is first
    is_selected: BoolArray  # whether each design satisfies the config's `selection`
    reference: EvaluatedDesigns | None  # the default design, if every varied input has a default
    improvements: dict[str, float]  # by objective: the recommended design's, as a fraction; empty without `reference`

    def get_recommended_outputs(self, titles: tuple[str, str, str, str]) -> dict[str, FloatArray]:
        """Return the recommended design's predictions, sigmas and tracked outputs, and the reference's outputs.

        Each is [outputs], is keyed by its element of `titles`, and is omitted if the study lacks it.
        """
        front = self.front
        tables = front.predicted, front.sigma, front.confirmed, self.reference.outputs if self.reference else None
        return {title: rows[0] for title, rows in zip(titles, tables, strict=True) if rows is not None}


class DesignOptimizer:
    """A design search that evaluates up to `model_budget` designs on the model and `tracker_budget` on the tracker."""

    def __init__(
        self,
        config: Config,
        model: Model,
        model_budget: int,
        tracker_budget: int,
        seed: int = 0,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        if config.array_inputs:
            name = next(iter(config.array_inputs))
            raise BeamtwinError(f"{config.file}: inputs.{name}: a design search needs scalar inputs")
        if not config.objectives:
            raise BeamtwinError(f"{config.file}: objectives: missing; a design needs at least one")
        for name in config.constraints:
            if name in config.predicted_outputs:
                continue
            if config.tracker:
                raise BeamtwinError(
                    f"{config.file}: constraints.{name}: a design can constrain only predicted outputs; "
                    "remove `model: false`, and retrain"
                )
            log.warning("constraints.%s: ignored, because this output is measured but not predicted", name)
        self._config = config
        self._model = model
        self._seed = seed
        self._space = DesignSpace(config, model)
        self._criteria = DesignCriteria(config, model)
        self._tracker = load_configured_tracker(config) if config.tracker else None
        self._model_budget = model_budget
        self._tracker_budget = tracker_budget if self._tracker else 0
        total_cost = model_budget + MODEL_CALLS_PER_TRACKER_CALL * self._tracker_budget
        self._progress: Callable[[int], None] = lambda cost: progress(cost / total_cost)
        self._particle_seeds = count(seed << 32)  # each tracker call samples new particles

    def run_study(self) -> DesignStudy:
        """Return the front, led by the design that maximizes the minimum improvement over the objectives.

        Improvements are relative to the default design or, without one, to the front's nadir point.
        """
        space = self._space
        criteria = self._criteria
        front_budget = round(FRONT_BUDGET_FRACTION * self._model_budget)
        points = search_pareto_front(
            self._predict_costs, len(space.varied_names), len(criteria.objective_indices), front_budget, self._seed
        )
        costs, violations = self._predict_costs(points)
        front_costs = costs[violations == violations.min()]
        reference = None if space.reference is None else self._evaluate_designs(space.reference)
        if reference and not np.isfinite(criteria.compute_costs(reference.outputs)).all():
            reference = None
        scalarizer = AchievementScalarizer(
            criteria,
            criteria.compute_costs(reference.outputs)[0] if reference else front_costs.max(axis=0),
            front_costs,
        )

        # Reserve model calls for the evaluation of `points` above, and two more of `points` and the finalists.
        local_budget = self._model_budget - front_budget - 4 * len(points) - 4 * LOCAL_SEARCH_STARTS - 7
        finalists = self._refine_finalists(points, scalarizer, local_budget)
        rows, range_violation = space.convert_to_rows(
            np.unique(np.vstack([points, finalists, space.reference_points]), axis=0)
        )
        # Track the front again with new particles, to remove the selection bias of the first evaluation.
        front = self._evaluate_designs(self._rank_front(self._evaluate_designs(rows[range_violation == 0]), scalarizer))
        improvements = {}
        if reference:
            fractions = scalarizer.compute_improvements(criteria.compute_costs(front.outputs))[0]
            improvements = dict(zip(self._config.objectives, fractions.tolist(), strict=True))
        return DesignStudy(
            front, criteria.compute_violations(front.outputs, use_selection=True) == 0, reference, improvements
        )

    def _refine_finalists(self, points: FloatArray, scalarizer: AchievementScalarizer, model_budget: int) -> FloatArray:
        """Run a local search from the best `points` and the defaults, on the model and then on the tracker."""

        def evaluate_on_model(points: FloatArray) -> tuple[FloatArray, FloatArray]:
            costs, violations = self._predict_costs(points, with_selection=True)
            return scalarizer.scalarize_costs(costs), violations

        def evaluate_on_tracker(points: FloatArray) -> tuple[FloatArray, FloatArray]:
            rows, range_violation = self._space.convert_to_rows(points)
            outputs = np.full((len(rows), len(self._model.manifest.outputs)), np.nan)
            outputs[range_violation == 0] = self._track_rows(rows[range_violation == 0], high_accuracy=False)
            self._progress(MODEL_CALLS_PER_TRACKER_CALL * len(points))
            violations = self._criteria.compute_violations(outputs) + self._criteria.compute_violations(
                outputs, use_selection=True
            )
            return scalarizer.scalarize_costs(self._criteria.compute_costs(outputs)), violations

        starts = np.vstack(
            [points[np.lexsort(evaluate_on_model(points))[:LOCAL_SEARCH_STARTS]], self._space.reference_points]
        )
        model_optima = minimize_with_cma(evaluate_on_model, starts, model_budget, self._seed, round_count=1)
        tracker_optima = minimize_with_cma(
            evaluate_on_tracker, model_optima, self._tracker_budget, self._seed, round_count=4
        )
        return np.vstack([model_optima, tracker_optima])

    def _rank_front(self, designs: EvaluatedDesigns, scalarizer: AchievementScalarizer) -> FloatArray:
        """Return the inputs [rows, inputs] of the feasible, non-dominated `designs`, best first."""
        feasible = np.flatnonzero(self._criteria.compute_violations(designs.outputs) == 0)
        if not len(feasible):
            raise BeamtwinError(
                f"{self._config.file}: constraints: no feasible design was found; relax the constraints"
            )
        costs = self._criteria.compute_costs(designs.outputs)
        is_unselected = self._criteria.compute_violations(designs.outputs, use_selection=True) > 0
        # A design outside the selection must not dominate designs inside it.
        groups = [group for group in (feasible, feasible[~is_unselected[feasible]]) if len(group)]
        front_indices = np.unique(np.concatenate([group[find_non_dominated(costs[group])] for group in groups]))
        ranked: IndexArray = front_indices[
            np.lexsort([scalarizer.scalarize_costs(costs[front_indices]), is_unselected[front_indices]])
        ]
        return designs.inputs[ranked]

    def _predict_costs(self, points: FloatArray, with_selection: bool = False) -> tuple[FloatArray, FloatArray]:
        """Return the costs and constraint violations at `points`, both penalized by the model's sigma."""
        rows, range_violation = self._space.convert_to_rows(points)
        mean, sigma = self._model.predict_rows(rows)
        self._progress(len(points))
        violations = self._criteria.compute_violations(mean, sigma) + range_violation
        violations += self._criteria.compute_violations(mean, use_selection=True) if with_selection else 0
        return np.nan_to_num(self._criteria.compute_costs(mean, sigma)), np.nan_to_num(violations)

    def _track_rows(self, rows: FloatArray, high_accuracy: bool) -> FloatArray:
        assert self._tracker
        particles = self._tracker.precise_particle_count if high_accuracy else self._tracker.particle_count // 2
        inputs = dict(zip(self._model.manifest.inputs, rows.T, strict=True))
        is_trackable = self._tracker.can_track(inputs)
        inputs = {name: column[is_trackable] for name, column in inputs.items()}
        results = track(self._tracker, inputs, next(self._particle_seeds), particles=particles)
        outputs = np.full((len(rows), len(self._model.manifest.outputs)), np.nan)
        for index, name in enumerate(self._model.manifest.outputs):
            outputs[is_trackable, index] = results.get(name, np.nan)
        return outputs

    def _evaluate_designs(self, rows: FloatArray) -> EvaluatedDesigns:
        confirmed = self._track_rows(rows, high_accuracy=True) if self._tracker else None
        return EvaluatedDesigns(rows, *self._model.predict_reported_rows(rows), confirmed)
