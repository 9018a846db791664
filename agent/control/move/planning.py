"""Validate an ACCEPT or UNDO against a fresh snapshot, and plan its ramp. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping

from beamtwin.agent.control.commands import CommandRefusedError, require_readable
from beamtwin.agent.control.knob_bounds import KnobState, clip_to_interval, get_knob_states, is_same_setpoint
from beamtwin.agent.control.messages import format_difference
from beamtwin.agent.control.persistent_state import MoveRecord, PersistentState, has_moved
from beamtwin.agent.control.proposal.drafting import get_current_inputs, get_readback_offsets
from beamtwin.agent.control.proposal.path_check import find_path_violations
from beamtwin.agent.control.proposal_data import Proposal
from beamtwin.agent.control.requests import PredictRequest, Steps
from beamtwin.agent.errors import ModelError
from beamtwin.agent.snapshot import MachineSnapshot, Prediction, Settings
from beamtwin.config.ranges import InputRanges
from beamtwin.config.schema import Config

from .ramp import RampPlan

BEAM_CHANGE_SIGMAS = 3.0
BEAM_CHANGE_FRACTION = 0.02


class StaleProposalError(CommandRefusedError):
    """The conditions under which the proposal was made have changed."""


def _require_permits(snapshot: MachineSnapshot) -> None:
    if snapshot.permit_fault:
        raise CommandRefusedError(f"no permit: {snapshot.permit_fault}")


def format_moved_reason(name: str, old_value: float, new_value: float) -> str:
    """Return the expiry reason for the input `name` having changed from `old_value` to `new_value`."""
    return f"the machine has moved: {name} went {format_difference(old_value, new_value)}"


def require_unchanged_inputs(config: Config, proposal: Proposal, snapshot: MachineSnapshot) -> None:
    """Raise `StaleProposalError` if a setpoint or input in `snapshot` differs from the start of `proposal`."""
    for name, old_value in proposal.start_setpoints.items():
        if not is_same_setpoint(config.inputs[name], new_value := snapshot.setpoints.get(name, old_value), old_value):
            raise StaleProposalError(format_moved_reason(name, old_value, new_value))
    for name, old_value in proposal.inputs.items():
        new_value = snapshot.inputs.get(name, old_value)
        noise = math.sqrt(2) * snapshot.input_noise.get(name, 0.0)  # of the difference between two samples
        if not config.inputs[name].is_close(new_value, old_value, noise):
            raise StaleProposalError(format_moved_reason(name, old_value, new_value))


def plan_accept(config: Config, proposal: Proposal, snapshot: MachineSnapshot) -> RampPlan:
    """Return the plan that applies `proposal` from `snapshot`, or raise `CommandRefusedError`."""
    _require_permits(snapshot)
    require_readable([*config.all_inputs, *config.guards], snapshot)
    require_unchanged_inputs(config, proposal, snapshot)
    knobs = get_knob_states(config, snapshot)
    target = {}
    for name, knob in knobs.items():
        if (value := proposal.settings[name]) != proposal.start_setpoints[name] or name in proposal.reversed_knobs:
            target[name] = clip_to_interval(knob.unwrap_setpoint(value), knob.step_bounds)
            if not knob.spec.is_close(target[name], value):
                raise StaleProposalError(f"the limits of {name} no longer allow {value:.6g}")
    baselines = {name: snapshot.measured[name] for name in config.guards}
    return RampPlan(snapshot, knobs, target, config.all_inputs, baselines, reversed_knobs=proposal.reversed_knobs)


def require_unchanged_array_prediction(config: Config, proposal: Proposal) -> Steps[None]:
    """Raise `StaleProposalError` if the current array inputs change the prediction of `proposal` significantly.

    The arrays are compared by their effect, since no two camera frames are equal.
    """
    offsets = proposal.readback_offsets
    readbacks = {name: value + offsets.get(name, 0.0) for name, value in proposal.settings.items()}
    try:
        prediction: Prediction = yield PredictRequest({**proposal.inputs, **readbacks})
    except ModelError as error:
        raise CommandRefusedError(str(error)) from error
    for name in (name for name in (*config.objectives, *config.constraints) if name in prediction.mean):
        expected_value = proposal.expected.unclipped_mean[name]
        current_value = prediction.unclipped_mean[name]
        combined_sigma = math.hypot(prediction.sigma[name], proposal.expected.sigma[name])
        max_change = BEAM_CHANGE_SIGMAS * combined_sigma + BEAM_CHANGE_FRACTION * abs(expected_value)
        if abs(current_value - expected_value) > max_change:
            raise StaleProposalError(
                f"the beam has changed: {name} would now be {current_value:.4g}, not {expected_value:.4g}"
            )


def plan_undo(
    config: Config, persistent_state: PersistentState, move: MoveRecord, snapshot: MachineSnapshot
) -> Steps[RampPlan]:
    """Return the plan that reverts `move` from `snapshot`, or raise `CommandRefusedError`."""
    _require_permits(snapshot)
    require_readable(config.knobs, snapshot)
    _require_same_context(config, persistent_state, move, snapshot)
    knobs = get_knob_states(config, snapshot)
    target = {}
    clipped_knobs = []
    for name, end_setpoints in move.end_setpoints.items():
        if name not in knobs:
            if has_moved(end_setpoints, move.start_setpoints[name]):
                raise CommandRefusedError(f"{name} was moved, and the config no longer tunes it")
            continue
        knob = knobs[name]
        if not _is_at_end_of_move(knob, end_setpoints, persistent_state.move_history.resolutions.get(name, 0.0)):
            difference = format_difference(end_setpoints[0], knob.setpoint)
            raise CommandRefusedError(f"{name} has moved since, {difference}; RESTORE proposes a return")
        if has_moved(end_setpoints, move.start_setpoints[name]):
            if name in persistent_state.locks:
                raise CommandRefusedError(f"{name} is locked")
            origin = knob.unwrap_setpoint(move.start_setpoints[name])
            target[name] = clip_to_interval(origin, knob.hard_bounds)
            if target[name] != origin:
                clipped_knobs.append(name)
    note = f" The limits keep {', '.join(clipped_knobs)} short of the start." if clipped_knobs else ""
    note += yield from _require_safe_return(config, persistent_state, move, snapshot, knobs, target)
    # Neither an unreadable diagnostic nor a constraint that was violated at the start may block an undo.
    baselines = {}
    for name, bounds in config.guards.items():
        if reading := snapshot.measured.get(name):
            values = reading.value, move.start_guard_values.get(name, reading.value)
            baselines[name] = reading._replace(value=max(values, key=bounds.compute_violation))
    return RampPlan(snapshot, knobs, target, snapshot.inputs, baselines, is_undo=True, note=note)


def _require_same_context(
    config: Config, persistent_state: PersistentState, move: MoveRecord, snapshot: MachineSnapshot
) -> None:
    context = persistent_state.move_history.contexts.get(move.proposal_id)
    if not config.context or context in (None, snapshot.context):
        return
    if snapshot.context is None:
        raise CommandRefusedError(f"the move was made in the context {context}, and the present context is unknown")
    raise CommandRefusedError(
        f"the move was made in the context {context}, but the context is now {snapshot.context}; "
        f"RESTORE {move.proposal_id} proposes its settings anyway"
    )


def _is_at_end_of_move(knob: KnobState, end_setpoints: list[float], resolution: float) -> bool:
    """Return whether `knob` is at one of `end_setpoints`. If there are several, they were put but not read back."""
    max_rounding = 0.0 if len(end_setpoints) == 1 else (resolution or knob.tune.resolution or 0.0) / 2
    return any(
        is_same_setpoint(knob.spec, knob.setpoint, value)
        or abs(knob.spec.compute_difference(knob.setpoint, value)) < max_rounding * (1 + 1e-6)
        for value in end_setpoints
    )


def _require_safe_return(
    config: Config,
    persistent_state: PersistentState,
    move: MoveRecord,
    snapshot: MachineSnapshot,
    knobs: Mapping[str, KnobState],
    target: Settings,
) -> Steps[str]:
    """Raise `CommandRefusedError` if the ramp to `target` leaves a dependent range or worsens a predicted constraint.

    Return a note if there is no prediction, which must not block an undo.
    """
    known_inputs = {**persistent_state.move_history.last_inputs, **get_current_inputs(snapshot, persistent_state)}
    inputs = {name: known_inputs.get(name, math.nan) for name in config.inputs}
    ranges = InputRanges(config.inputs)
    range_error = ranges.describe_violation([*{**inputs, **target}.values()])
    if range_error and not ranges.describe_violation([*inputs.values()]):
        raise CommandRefusedError(f"after it {range_error}")
    offsets = get_readback_offsets(snapshot, persistent_state)
    try:
        violations = yield from find_path_violations(config, inputs, offsets, knobs, target)
    except ModelError as error:
        return f" The predicted constraints were not checked: {error}."
    if violations:
        raise CommandRefusedError(
            f"it would violate a constraint: {'; '.join(violations.values())}; "
            f"RESTORE {move.proposal_id} proposes the return anyway"
        )
    return ""
