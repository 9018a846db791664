"""Diagnose a NO_GAIN result by searching a relaxed problem. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from beamtwin.agent.control.knob_bounds import KnobState, clip_to_interval
from beamtwin.agent.control.requests import PredictRequest, SearchRequest, Steps
from beamtwin.agent.errors import ModelError
from beamtwin.agent.snapshot import Prediction
from beamtwin.config.schema import Config
from beamtwin.optimization.problem import CONSTRAINT_MARGIN_SIGMAS, MoveOption, OptimizationProblem

MAX_LISTED_KNOBS = 5  # per restriction
AT_LIMIT_STEP_FRACTION = 0.05  # a knob within this fraction of a step is at its limit


def explain_no_gain(config: Config, knobs: Mapping[str, KnobState], problem: OptimizationProblem) -> Steps[str]:
    """Return the reason that the search for `problem` found no move, as a sentence for the operator."""
    try:
        return f"No gain, because {(yield from _find_reason(config, knobs, problem))}."
    except ModelError as error:
        return f"No gain; the reason is unknown, since {error}."


def _find_reason(config: Config, knobs: Mapping[str, KnobState], problem: OptimizationProblem) -> Steps[str]:
    problem = replace(problem, include_alternatives=False, explores=False)
    relaxed_problem = _relax_problem(knobs, problem)
    options: Sequence[MoveOption] = yield SearchRequest(relaxed_problem)
    if not options:
        cause = (
            "the model's uncertainty" if config.objectives.keys().isdisjoint(config.calibrated_outputs) else "the noise"
        )
        return f"no settings within one step are better beyond {cause}"
    if unrelaxed_options := (yield SearchRequest(problem)):  # with `explores` off, the risk is not limited
        return f"of the risk of a loss{_format_improvement(unrelaxed_options[0])}"
    prediction: Prediction = yield PredictRequest({**relaxed_problem.current, **options[0].settings})
    restrictions = list(_list_restrictions(config, knobs, problem, options[0], prediction))
    cause = " and ".join(restrictions) or "the limits of the model's input ranges"
    return f"of {cause}{_format_improvement(options[0])}"


def _relax_problem(knobs: Mapping[str, KnobState], problem: OptimizationProblem) -> OptimizationProblem:
    """Return `problem` without locks, constraints, resolutions and active knob limits."""
    bounds = {}
    for name, knob in knobs.items():
        low, high = problem.bounds.get(name, knob.step_bounds)
        bounds[name] = (
            knob.setpoint - knob.step_size if knob.setpoint - low <= AT_LIMIT_STEP_FRACTION * knob.step_size else low,
            knob.setpoint + knob.step_size if high - knob.setpoint <= AT_LIMIT_STEP_FRACTION * knob.step_size else high,
        )
    current_inputs = {**problem.current, **{name: knob.setpoint for name, knob in knobs.items()}}
    return replace(
        problem,
        current=current_inputs,
        bounds=bounds,
        resolutions={},
        enforces_constraints=False,
        enforces_ranges=False,
    )


def _list_restrictions(
    config: Config,
    knobs: Mapping[str, KnobState],
    problem: OptimizationProblem,
    option: MoveOption,
    prediction: Prediction,
) -> Iterator[str]:
    """Yield each restriction of `problem` that the relaxed `option`, with its `prediction`, violates."""
    settings = option.settings
    binding_guards = option.guard_effect.names if option.guard_effect else ()
    moved_knobs = [name for name, knob in knobs.items() if settings[name] != knob.setpoint]
    moved_knobs.sort(key=lambda name: -option.contributions.get(name, 0.0))
    bounds = {name: problem.bounds.get(name, knobs[name].step_bounds) for name in moved_knobs}
    for label, names in {
        "the locks on": [name for name in moved_knobs if name not in problem.bounds],
        "the limits of": [
            name for name in moved_knobs if clip_to_interval(settings[name], bounds[name]) != settings[name]
        ],
        "the constraints on": [
            name for name in config.constraints if name in binding_guards or _is_binding(config, prediction, name)
        ],
        "the resolution of": [
            name
            for name in moved_knobs
            if abs(settings[name] - knobs[name].setpoint) < problem.resolutions.get(name, 0)
        ],
    }.items():
        if names:
            unlisted_count = len(names) - MAX_LISTED_KNOBS
            suffix = f" and {unlisted_count} more" if unlisted_count > 0 else ""
            yield f"{label} {', '.join(names[:MAX_LISTED_KNOBS])}{suffix}"


def _is_binding(config: Config, prediction: Prediction, name: str) -> bool:
    if name not in prediction.mean:
        return False
    margin = CONSTRAINT_MARGIN_SIGMAS * prediction.sigma[name]
    value = prediction.unclipped_mean[name]
    return any(config.constraints[name].compute_violation(value + change) for change in (-margin, margin))


def _format_improvement(option: MoveOption) -> str:
    descriptions = [
        f"{name} by {improvement.expected:.3g}"
        for name, improvement in option.improvements.items()
        if improvement.expected > 0
    ]
    return f": a move would otherwise improve {' and '.join(descriptions)}" if descriptions else ""
