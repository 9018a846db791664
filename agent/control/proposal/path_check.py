"""Check the predicted constraints along a ramp that no search has checked. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import pairwise

from beamtwin.agent.control.knob_bounds import KnobState, count_moves
from beamtwin.agent.control.requests import PredictRequest, Steps
from beamtwin.agent.snapshot import Prediction, Settings
from beamtwin.config.schema import Config, Constraint

WAYPOINTS_PER_MOVE = 10
MAX_WAYPOINT_COUNT = 40  # on one segment
RELATIVE_TOLERANCE = 1e-3  # of the predicted value; a smaller worsening is negligible


def find_path_violations(
    config: Config,
    inputs: Settings,
    offsets: Settings,
    knobs: Mapping[str, KnobState],
    target: Settings,
    reversed_knobs: Collection[str] = (),
) -> Steps[dict[str, str]]:
    """Return a description of each predicted constraint that the ramp of `knobs` to `target` breaks or worsens.

    The ramp starts at `inputs`, and the model takes the inputs plus `offsets`. A prediction may raise `ModelError`.
    """
    constraints = {name: bounds for name, bounds in config.constraints.items() if name in config.predicted_outputs}
    if not constraints or not target:
        return {}
    path_means = []
    for waypoint in _list_waypoints(knobs, target, reversed_knobs):
        model_inputs = {name: value + offsets.get(name, 0.0) for name, value in {**inputs, **waypoint}.items()}
        prediction: Prediction = yield PredictRequest(model_inputs)
        path_means.append(prediction.unclipped_mean)
    violations = {}
    for name, bounds in constraints.items():
        values = [means[name] for means in path_means]
        worst_value = max(reversed(values), key=bounds.compute_violation)
        worsening = bounds.compute_violation(worst_value) - bounds.compute_violation(values[0])
        if worsening > RELATIVE_TOLERANCE * abs(worst_value):
            location = "" if worst_value == values[-1] else " on the way"
            violations[name] = (
                f"{name} is predicted to go from {values[0]:.4g} to {worst_value:.4g}{location}, "
                f"{_format_bound(bounds, worst_value)}"
            )
    return violations


def _list_waypoints(
    knobs: Mapping[str, KnobState], target: Settings, reversed_knobs: Collection[str]
) -> list[dict[str, float]]:
    """Return points on the ramp from the setpoints of `knobs` to `target`, including both ends and any overshoot."""
    start = {name: knobs[name].setpoint for name in target}
    turning_points = {name: knobs[name].get_turning_point(end, name in reversed_knobs) for name, end in target.items()}
    corners = [start, target] if turning_points == target else [start, turning_points, target]
    count = min(WAYPOINTS_PER_MOVE * max(count_moves(knobs, target), 1), MAX_WAYPOINT_COUNT)
    return [start] + [
        {name: begin[name] + (end[name] - begin[name]) * index / count for name in target}
        for begin, end in pairwise(corners)
        for index in range(1, count + 1)
    ]


def _format_bound(bounds: Constraint, value: float) -> str:
    if bounds.max is not None and value > bounds.max:
        return f"above its max of {bounds.max:g}"
    return f"below its min of {bounds.min:g}"
