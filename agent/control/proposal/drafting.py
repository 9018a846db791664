"""Draft proposals: an optimisation step, a tuning run, or a return to earlier settings. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from beamtwin.agent.control.commands import CommandRefusedError, require_readable
from beamtwin.agent.control.knob_bounds import (
    Interval,
    KnobState,
    clip_to_interval,
    get_knob_states,
    get_readback_timeout,
    intersect_intervals,
)
from beamtwin.agent.control.messages import format_readback_mismatch
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.control.proposal_data import RunAuthorization
from beamtwin.agent.control.requests import ReadRequest, SearchRequest, SleepRequest, Steps
from beamtwin.agent.snapshot import MachineSnapshot, Settings
from beamtwin.config.schema import Config
from beamtwin.optimization.problem import MoveOption, OptimizationProblem

from .guard_notes import format_guard_note
from .no_gain import explain_no_gain

POLL_PERIOD_SECONDS = 0.1
OBSERVATION_TIMEOUT_SECONDS = 15.0  # in addition to `settle`, for the observation of a proposal's start
CAUTIOUS_STEP_FRACTION = 0.5  # relative to `max_step`


@dataclass(frozen=True)
class ProposalDraft:
    """The options for a proposal, before it has an ID and predictions."""

    snapshot: MachineSnapshot
    options: Sequence[MoveOption]  # with settings of the knobs that move; empty if there is nothing to propose
    note: str = ""
    option_index: int = 0
    run: RunAuthorization | None = None
    is_restore: bool = False  # so no search has checked the constraints


def get_current_inputs(snapshot: MachineSnapshot, persistent_state: PersistentState) -> dict[str, float]:
    """Return the inputs in `snapshot`: setpoints for knobs, but readbacks for locked knobs, which may be off."""
    return {
        **snapshot.inputs,
        **{name: value for name, value in snapshot.setpoints.items() if name not in persistent_state.locks},
    }


def get_readback_offsets(snapshot: MachineSnapshot, persistent_state: PersistentState) -> dict[str, float]:
    """Return the offsets that convert `get_current_inputs` to readbacks, to which the calibration is fitted."""
    offsets = snapshot.calibration.readback_offsets
    return {name: offset for name, offset in offsets.items() if name not in persistent_state.locks}


def build_problem(
    config: Config, persistent_state: PersistentState, snapshot: MachineSnapshot, bounds: Mapping[str, Interval]
) -> OptimizationProblem:
    """Return the optimisation problem at `snapshot`, for the knob intervals `bounds`."""
    configured_resolutions = {name: tune.resolution for name, tune in config.knobs.items() if tune.resolution}
    return OptimizationProblem(
        get_current_inputs(snapshot, persistent_state),
        bounds,
        objectives=config.objectives,
        constraints=config.constraints,
        resolutions={
            **snapshot.calibration.resolutions,
            **persistent_state.move_history.resolutions,
            **configured_resolutions,
        },
        readback_offsets=get_readback_offsets(snapshot, persistent_state),
    )


def draft_improvement(config: Config, persistent_state: PersistentState) -> Steps[ProposalDraft]:
    """Draft one optimisation step, once the machine is at steady state and observed."""
    snapshot = yield from _wait_for_observation(config, persistent_state)
    return (yield from draft_move(config, persistent_state, snapshot))


def draft_run(config: Config, persistent_state: PersistentState, max_moves: int) -> Steps[ProposalDraft]:
    """Draft the first move of a run of up to `max_moves` moves, and the run's authorization."""
    assert config.safety.runs
    snapshot = yield from _wait_for_observation(config, persistent_state)
    knobs = get_knob_states(config, snapshot)
    anchor_values = persistent_state.get_anchors(knobs)
    target_bounds = {
        name: knob.get_run_bounds(anchor_values[name], config.safety.runs.reach)
        for name, knob in knobs.items()
        if name not in persistent_state.locks
    }
    box = {
        name: knobs[name].get_swept_bounds(target_bounds[name]) if name in target_bounds else (knob.setpoint,) * 2
        for name, knob in knobs.items()
    }
    authorization = RunAuthorization(max_moves, snapshot.setpoints, target_bounds, box)
    draft = yield from draft_move(config, persistent_state, snapshot, authorization)
    return replace(draft, run=authorization)


def draft_move(
    config: Config, persistent_state: PersistentState, snapshot: MachineSnapshot, run: RunAuthorization | None = None
) -> Steps[ProposalDraft]:
    """Draft one move from `snapshot`; with `run`, a move inside the run's bounds."""
    if fault := snapshot.calibration.diagnostic_fault:
        raise CommandRefusedError(f"{fault}; tuning resumes when its reading changes")
    knobs = get_knob_states(config, snapshot)
    caution_reason = snapshot.calibration.caution_reason
    anchor_values = persistent_state.get_anchors(knobs) if run is None else {}
    bounds = {}
    for name, knob in knobs.items():
        if name not in persistent_state.locks:
            bounds[name] = knob.get_proposal_bounds(
                anchor_values.get(name, knob.setpoint), CAUTIOUS_STEP_FRACTION if caution_reason else 1.0
            )
        if name in bounds and run:
            # A phase may have wrapped since the run began.
            wrap_offset = knob.unwrap_setpoint(run.start_setpoints[name]) - run.start_setpoints[name]
            low, high = run.target_bounds.get(name, (run.start_setpoints[name],) * 2)
            bounds[name] = intersect_intervals(knob.setpoint, bounds[name], (low + wrap_offset, high + wrap_offset))
    problem = replace(build_problem(config, persistent_state, snapshot, bounds), include_alternatives=not run)
    problem = replace(problem, allows_guard_trial=not run)  # a violation would end the run
    search_results: Sequence[MoveOption] = yield SearchRequest(problem)
    options = []
    for option in search_results:  # enforce the bounds independently of the search
        positions = {
            name: clip_to_interval(value, bounds[name]) for name, value in option.settings.items() if name in bounds
        }
        if settings := _get_changed_setpoints(knobs, positions):
            options.append(replace(option, settings=settings))
    immovable_knobs = ", ".join(name for name, knob in knobs.items() if knob.is_outside_drive_limits)
    notes = (
        format_guard_note(options[0].guard_effect) if options else (yield from explain_no_gain(config, knobs, problem)),
        f"Steps are halved, since {caution_reason}." if caution_reason else "",
        f"Outside the record's drive limits, and therefore not moved: {immovable_knobs}." if immovable_knobs else "",
    )
    return ProposalDraft(snapshot, options, " ".join(filter(None, notes)))


def draft_choice(draft: ProposalDraft, option_index: int) -> Steps[ProposalDraft]:
    """Return `draft` with the option at `option_index` selected."""
    yield from ()  # makes this function a generator
    return replace(draft, option_index=option_index)


def draft_restore(config: Config, persistent_state: PersistentState, proposal_id: int) -> Steps[ProposalDraft]:
    """Draft a move of at most one step along the straight line to the start settings of `proposal_id`."""
    snapshot = yield from _wait_for_steady_state(config, persistent_state)
    knobs = get_knob_states(config, snapshot)
    origin = persistent_state.proposal_starts[proposal_id]
    requested_positions = {
        name: knob.unwrap_setpoint(origin[name])
        for name, knob in knobs.items()
        if name in origin and knob.is_distinct(origin[name])
    }
    end_positions = {
        name: clip_to_interval(end_position, knobs[name].hard_bounds)
        for name, end_position in requested_positions.items()
        if name not in persistent_state.locks
    }
    displacements = {
        name: end_position - knobs[name].setpoint
        for name, end_position in end_positions.items()
        if end_position != knobs[name].setpoint
    }
    fraction = min(
        (
            (clip_to_interval(end_positions[name], knobs[name].step_bounds) - knobs[name].setpoint) / displacement
            for name, displacement in displacements.items()
        ),
        default=1.0,
    )
    is_complete = fraction > 1 - 1e-9
    positions = (
        end_positions
        if is_complete
        else {name: knobs[name].setpoint + fraction * displacement for name, displacement in displacements.items()}
    )
    if not requested_positions:
        note = f"The knobs are where proposal {proposal_id} began."
    elif is_complete:
        note = f"It returns to where proposal {proposal_id} began."
    else:
        note = f"It goes {fraction:.0%} of the way to where proposal {proposal_id} began; RESTORE again for more."
    if restricted_knobs := [
        name for name in requested_positions if end_positions.get(name) != requested_positions[name]
    ]:
        note += f" Locks or limits restrict {', '.join(restricted_knobs)}."
    context = persistent_state.move_history.contexts.get(proposal_id)
    if config.context and context not in (None, snapshot.context):
        note += f" Those settings were for the context {context}, not {snapshot.context}."
    settings = _get_changed_setpoints(knobs, positions)
    return ProposalDraft(snapshot, [MoveOption(settings)] if settings else [], note, is_restore=True)


def _get_changed_setpoints(knobs: Mapping[str, KnobState], positions: Settings) -> dict[str, float]:
    return {
        name: knobs[name].wrap_position(position)
        for name, position in positions.items()
        if abs(position - knobs[name].setpoint) > 0  # also false for NaN
    }


def _wait_for_observation(config: Config, persistent_state: PersistentState) -> Steps[MachineSnapshot]:
    """Return a snapshot once any pending observation is fitted, since a short wait costs less than a wasted move."""
    snapshot = yield from _wait_for_steady_state(config, persistent_state)
    deadline = snapshot.time + config.safety.settle + OBSERVATION_TIMEOUT_SECONDS
    while snapshot.calibration.is_pending and snapshot.time < deadline:
        yield SleepRequest(POLL_PERIOD_SECONDS / 2)
        snapshot = yield from _wait_for_steady_state(config, persistent_state)
    if snapshot.calibration.no_beam_reason:
        raise CommandRefusedError(f"{snapshot.calibration.no_beam_reason}; if the last move caused that, UNDO it")
    return snapshot


def _wait_for_steady_state(config: Config, persistent_state: PersistentState) -> Steps[MachineSnapshot]:
    """Return a snapshot once the readback of every unlocked knob agrees with its setpoint, whoever is ramping it."""
    start_time = None
    while True:
        snapshot: MachineSnapshot = yield ReadRequest([*config.all_inputs], with_permits=False)
        require_readable(config.all_inputs, snapshot)
        if start_time is None:
            start_time = snapshot.time
        moving_knobs = [
            name
            for name in config.knobs
            if name not in persistent_state.locks
            and not config.inputs[name].is_close(
                snapshot.inputs[name], snapshot.setpoints[name], snapshot.input_noise.get(name, 0.0)
            )
        ]
        if not moving_knobs:
            return snapshot
        for name in moving_knobs:
            if snapshot.time - start_time >= get_readback_timeout(name, config.knobs[name], snapshot):
                mismatch = format_readback_mismatch(name, snapshot.inputs[name], snapshot.setpoints[name])
                raise CommandRefusedError(f"{mismatch}; wait for it to arrive, or increase its `tolerance`")
        yield SleepRequest(POLL_PERIOD_SECONDS)
