"""Optimize a config's knobs on a calibrated model."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from beamtwin.calibration.calibrated_model import CalibratedModel, PosteriorPrediction
from beamtwin.calibration.correction import wrap_phases
from beamtwin.calibration.priors import compute_local_std
from beamtwin.config.ranges import InputRanges
from beamtwin.config.schema import Config
from beamtwin.surrogate.model import Model

from .alternatives import find_alternatives, predict_improvement
from .candidate_evaluator import CandidateEvaluator, SearchBox
from .exploration import list_acquisitions
from .guarded_search import (
    GuardedMove,
    constrain_evaluator,
    describe_effect,
    find_binding_bounds,
    search_guarded_move,
)
from .learned_guards import build_learned_bounds
from .move_search import CALIBRATED_BUDGET, CONSTRAINED_BUDGET, UNCALIBRATED_BUDGET, search_move
from .objectives import ObjectiveSet
from .problem import CONSTRAINT_MARGIN_SIGMAS, GuardAction, GuardEffect, MoveOption, OptimizationProblem


def optimize_settings(
    config: Config, model: Model, problem: OptimizationProblem, checkpoint: Callable[[], None] = lambda: None
) -> list[MoveOption]:
    """Return the options that solve `problem`, the best by the objectives' weights first; none if nothing improves.

    `checkpoint` is called before each prediction, and may raise to cancel.
    """
    with torch.no_grad():
        return _SettingsSearch(config, model.bind_arrays(problem.arrays), problem, checkpoint).find_options()


class _SettingsSearch:
    def __init__(
        self, config: Config, model: Model, problem: OptimizationProblem, checkpoint: Callable[[], None]
    ) -> None:
        self._model = model
        self._problem = problem
        self._checkpoint = checkpoint
        self._specs = {name: config.inputs[name] for name in model.manifest.inputs}
        self._output_names = list(model.manifest.outputs)
        self._objectives = {**config.objectives, **problem.objectives}
        self._current = self._build_row(problem.current[name] for name in self._specs)
        self._center = self._build_row(sum(spec.range) / 2 for spec in self._specs.values())
        periods = self._build_row(spec.period or 0 for spec in self._specs.values())
        self._periods = periods if periods.any() else None
        self._readback_offsets = self._build_row(problem.readback_offsets.get(name, 0.0) for name in self._specs)
        calibrated = CalibratedModel(model, problem.correction, self._convert_to_model_inputs(self._current))
        current_mean = calibrated(self._convert_to_model_inputs(self._current)[None]).mean[0]
        noises = calibrated.correction.compute_noise(torch, current_mean) if calibrated.correction else 0 * current_mean
        self._scales = self._compute_scales(current_mean.tolist())
        constraints = {**config.constraints, **problem.constraints} if problem.enforces_constraints else {}
        self._objective_set = ObjectiveSet(
            self._objectives,
            {name: limits for name, limits in constraints.items() if name in config.predicted_outputs},
            self._scales,
            model.device,
            dict(zip(self._output_names, noises.tolist(), strict=True)),
            model.network.limits,
        )
        self._learned_bounds = build_learned_bounds(
            config, {**config.constraints, **problem.constraints}, problem.guard_samples, [*self._specs], self._current
        )
        self._calibrated = calibrated  # storing an evaluator would keep the model in a reference cycle

    def find_options(self) -> list[MoveOption]:
        problem = self._problem
        evaluator = self._build_evaluator(self._calibrated, self._objective_set, self._build_box(self._objective_set))
        if problem.candidates:
            rows = [
                self._build_row({**problem.current, **candidate}[name] for name in self._specs)
                for candidate in problem.candidates
            ]
            guarded_evaluator = constrain_evaluator(evaluator, self._learned_bounds, 0.0, uses_margin=False)
            best_candidate = guarded_evaluator.select_best_by_mean(torch.stack(rows))
            return [] if best_candidate is None else [self._build_option(evaluator, best_candidate)]
        fast_evaluator = evaluator
        if problem.arrays:
            approximate_model = self._model.bind_encoding(self._model.encoded._replace(is_coarse=True))
            calibrated = CalibratedModel(
                approximate_model, problem.correction, self._convert_to_model_inputs(self._current)
            )
            fast_evaluator = self._build_evaluator(calibrated, evaluator.objective_set, evaluator.box)
        best, guard_effect = self._find_best_move(evaluator, fast_evaluator)
        if best is not None and fast_evaluator is not evaluator and not evaluator.is_feasible(best[None]):
            best = None
        if best is None:
            return []
        options = [self._build_option(evaluator, best, guard_effect)]
        is_improvement = guard_effect is None or guard_effect.action is GuardAction.LIMIT
        if problem.include_alternatives and len(self._objectives) > 1 and is_improvement:
            objective_indices = [self._output_names.index(name) for name in self._objectives]
            guarded_evaluator = constrain_evaluator(fast_evaluator, self._learned_bounds, CONSTRAINT_MARGIN_SIGMAS)
            scales = self._build_row(self._scales.values())
            alternatives = find_alternatives(guarded_evaluator, best, objective_indices, scales)
            options += [self._build_option(evaluator, settings, guard_effect) for settings in alternatives]
        return options

    def _find_best_move(self, evaluator: CandidateEvaluator, fast_evaluator: CandidateEvaluator) -> GuardedMove:
        """Search with `fast_evaluator`, for the acquisition functions that `evaluator` determines."""
        problem = self._problem
        ranges = self._current.new_tensor([spec.range for spec in self._model.manifest.outputs.values()]).T
        acquisitions = list_acquisitions(evaluator, problem.correction if problem.explores else None, ranges)

        def search_settings(search_evaluator: CandidateEvaluator) -> Tensor | None:
            budget = CONSTRAINED_BUDGET if search_evaluator.has_constraints else CALIBRATED_BUDGET
            if problem.correction is None or len(problem.correction.gains) == 1:
                budget = UNCALIBRATED_BUDGET
            moves = (search_move(search_evaluator.with_acquisition(function), budget) for function in acquisitions)
            return next((settings for settings in moves if settings is not None), None)

        if problem.enforces_constraints:
            return search_guarded_move(
                fast_evaluator, self._learned_bounds, search_settings, problem.explores, problem.allows_guard_trial
            )
        best = search_settings(fast_evaluator)
        bounds = [] if best is None else find_binding_bounds(fast_evaluator, self._learned_bounds, best)
        return GuardedMove(best, describe_effect(GuardAction.IGNORED, bounds) if bounds else None)

    def _build_option(
        self, evaluator: CandidateEvaluator, settings: Tensor, guard_effect: GuardEffect | None = None
    ) -> MoveOption:
        def select_knobs(values: Tensor) -> dict[str, float]:
            pairs = zip(self._specs, values.tolist(), strict=True)
            return {name: value for name, value in pairs if name in self._problem.bounds}

        improvements, contributions, is_probe = predict_improvement(evaluator, settings)
        improvement_by_name = dict(zip(self._output_names, improvements, strict=True))
        if guard_effect and guard_effect.action in {GuardAction.PROBE, GuardAction.RETURN, GuardAction.DESCENT}:
            is_probe = guard_effect.action is GuardAction.PROBE
        return MoveOption(
            select_knobs(settings),
            {name: improvement_by_name[name] for name in self._objectives},
            select_knobs(contributions),
            is_probe,
            guard_effect,
        )

    def _build_row(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float64, device=self._model.device)

    def _convert_to_model_inputs(self, rows: Tensor) -> Tensor:
        result: Tensor = wrap_phases(torch, rows + self._readback_offsets, self._center, self._periods)
        return result

    def _build_evaluator(
        self, calibrated: CalibratedModel, objective_set: ObjectiveSet, box: SearchBox
    ) -> CandidateEvaluator:
        def predict(rows: Tensor, sample_count: int | None = None) -> PosteriorPrediction:
            self._checkpoint()
            prediction = calibrated(self._convert_to_model_inputs(rows), sample_count)
            if self._problem.extra_sigma is None:
                return prediction
            return prediction._replace(sigma=prediction.sigma.hypot(self._build_row(self._problem.extra_sigma)))

        return CandidateEvaluator(predict, objective_set, box, calibrated.compute_compensations)

    def _compute_scales(self, values: list[float]) -> dict[str, float]:
        """Return each output's scale: its robust std or, if it has one sign, its magnitude in `values` if smaller."""
        if self._model.is_placeholder and self._problem.correction:
            return dict(zip(self._output_names, (2 * self._problem.correction.output_scale).tolist(), strict=True))
        scales = {}
        for (name, spec), value in zip(self._model.manifest.outputs.items(), values, strict=True):
            scale = spec.spread if self._model.is_placeholder else compute_local_std(self._model, name, value)
            if spec.range[0] * spec.range[1] > 0:  # improvements are small at the low end of several decades
                scale = min(scale, abs(value) or scale)
            scales[name] = scale or 1.0
        return scales

    def _build_box(self, objective_set: ObjectiveSet) -> SearchBox:
        ranges = InputRanges(self._specs)
        tunes = [spec.tune for spec in self._specs.values()]
        lows, highs = zip(
            *(self._compute_bounds(name, is_measured=objective_set.cost_noise > 0) for name in self._specs), strict=True
        )
        return SearchBox(
            self._current,
            self._build_row(lows),
            self._build_row(highs),
            resolution=self._build_row(self._problem.resolutions.get(name, 0.0) for name in self._specs),
            range_excess=ranges.compute_violation
            if ranges.has_dependent_bounds and self._problem.enforces_ranges
            else None,
            overshoot=self._build_row(tune.approach_offset if tune else 0 for tune in tunes),
            is_device_ramped=self._build_row(bool(tune and tune.ramp == "device") for tune in tunes) > 0,
        )

    def _compute_bounds(self, name: str, is_measured: bool) -> tuple[float, float]:
        """Return the bounds of input `name`. Unless `is_measured`, it moves no further outside the training range."""
        current = self._problem.current[name]
        low, high = self._problem.bounds.get(name, (current, current))
        covered_low, covered_high = self._model.manifest.inputs[name].covered
        if (
            is_measured
            or not self._problem.enforces_ranges
            or covered_high - covered_low >= (self._specs[name].period or torch.inf)
        ):
            return low, high
        return max(low, min(covered_low, current)), min(high, max(covered_high, current))
