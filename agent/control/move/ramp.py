"""Ramp the knobs to their targets in guarded steps. No I/O."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.agent.control.dependent_bounds import DependentBounds
from beamtwin.agent.control.knob_bounds import KnobState, clip_to_interval, count_moves, is_same_setpoint
from beamtwin.agent.control.messages import format_readback_mismatch
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.control.requests import (
    PutStatus,
    PutStatusRequest,
    ReadRequest,
    SleepRequest,
    Steps,
    WriteRequest,
)
from beamtwin.agent.snapshot import MachineSnapshot, Measurement, Settings
from beamtwin.config.pvs import KnobResult, ProposalState
from beamtwin.config.schema import Config
from beamtwin.config.steady_state import ARRIVAL_SKEW_SECONDS
from beamtwin.storage.journal_entry import EntryKind, JournalEntry

from .guards import SLOW_INTERVAL_SECONDS, GuardMonitor, KnobChange, StaleReading, TravelLog
from .knob_ramp import MAX_READBACK_LAG_SECONDS, KnobRamp
from .segment import STEP_PERIOD_SECONDS, Segment, Step

TRAVEL_TOLERANCE = 1e-6  # as a fraction of `max_step`


@dataclass
class RampStopError(Exception):
    """The reason that a ramp stops, and the resulting proposal state."""

    reason: str
    state: ProposalState = ProposalState.ABORTED
    faulty_knobs: tuple[str, ...] = ()
    is_guard_violation: bool = False
    can_write: bool = True  # whether a self-ramping supply may still be sent a halting put


@dataclass(frozen=True)
class RampPlan:
    """A validated move: its start state, targets and guards."""

    snapshot: MachineSnapshot
    knobs: Mapping[str, KnobState]
    target: Settings  # positions of the knobs that move
    required_inputs: Collection[str]  # must stay readable during the ramp
    guard_baselines: Mapping[str, Measurement]  # the active guards, with each one's baseline reading and noise
    is_undo: bool = False
    note: str = ""
    reversed_knobs: Collection[str] = ()  # those in `target` that must return to their hysteresis branch
    stale_readings: Mapping[str, StaleReading] = field(default_factory=dict)  # by guard, from the previous move


class Ramp:
    """The execution of one move, or of a run's moves. Once `stop` is set, no further step is written."""

    _plan: RampPlan
    _travel_log: TravelLog
    snapshot: MachineSnapshot  # the latest

    def __init__(self, config: Config, persistent_state: PersistentState, proposal_id: int) -> None:
        self._config = config
        self._persistent_state = persistent_state
        self.proposal_id = proposal_id
        self.stop: RampStopError | None = None
        self.has_moved = False
        self.knob_ramps: dict[str, KnobRamp] = {}
        self.guards: dict[str, GuardMonitor] = {}
        self.ignored_guards: list[str] = []  # that failed during an undo
        self.unsent_steps: list[Settings] = []  # journalled but not put

    def request_stop(self, stop: RampStopError) -> None:
        """Set `stop`. The first request takes precedence, unless a later one forbids writes."""
        if self.stop is None or not stop.can_write:
            self.stop = stop

    def handle_setpoint_update(self, name: str, value: float) -> None:
        """Stop if the monitored `value` of the knob `name` is an external put, which a step could overwrite unseen."""
        if name in self.knob_ramps and not self.knob_ramps[name].consume_echo(value):
            self.request_stop(_make_external_put_error(self.knob_ramps[name], value))

    def estimate_resolutions(self) -> dict[str, float]:
        """Return the resolution of each setpoint record that is known to round."""
        resolutions = dict(self._persistent_state.move_history.resolutions)
        for name, knob_ramp in self.knob_ramps.items():
            resolutions[name] = knob_ramp.rounding.estimate_resolution(resolutions.get(name, 0.0))
        return {name: resolution for name, resolution in resolutions.items() if resolution}

    def execute_plan(self, plan: RampPlan) -> Steps[tuple[RampStopError | None, dict[str, KnobResult]]]:
        """Execute `plan`. Return the stop that ended it, if any, and the result by knob."""
        self._plan = plan
        self.snapshot = plan.snapshot
        self.knob_ramps = {name: KnobRamp(name, knob) for name, knob in plan.knobs.items()}
        self._travel_log = TravelLog()
        self.guards = {}
        for name, baseline in plan.guard_baselines.items():
            guard = self.guards[name] = GuardMonitor(self._config, name, baseline, self._travel_log, plan.is_undo)
            guard.start_move(plan.snapshot.measured[name], plan.snapshot.time, plan.stale_readings.get(name))
            if guard.has_timed_out and plan.is_undo:
                self._ignore_guard(name)
        stop = yield from self._ramp_to_target(plan.target, plan.reversed_knobs)
        return (yield from self.finish_move(stop))

    def finish_move(self, stop: RampStopError | None) -> Steps[tuple[RampStopError | None, dict[str, KnobResult]]]:
        """Roll back if `stop` is a guard violation and `on_violation` is "back". Return the stop and the results."""
        plan = self._plan
        target = plan.target
        arrival_result = KnobResult.REACHED
        is_complete = not stop
        if stop and stop.is_guard_violation and self._config.safety.on_violation == "back" and not self.stop:
            self.guards = {}  # the violated guard must not stop the rollback
            target = {
                name: clip_to_interval(plan.knobs[name].setpoint, self.knob_ramps[name].current_knob.hard_bounds)
                for name in target
            }
            rollback_stop = yield from self._ramp_to_target(target)
            arrival_result = KnobResult.RETURNED
            is_complete = not rollback_stop
            rollback_message = f"the rollback stopped: {rollback_stop.reason}" if rollback_stop else "rolled back"
            stop = replace(rollback_stop or stop, reason=f"{stop.reason}; {rollback_message}")
        results = {}
        for name, knob_ramp in self.knob_ramps.items():
            if stop and name in stop.faulty_knobs:
                results[name] = KnobResult.FAILED
            elif name not in target:
                results[name] = KnobResult.UNCHANGED
            elif is_complete or (knob_ramp.position == target[name] and knob_ramp.has_arrived(self.snapshot)):
                results[name] = arrival_result if knob_ramp.unconfirmed_position is None else KnobResult.STOPPED
            else:
                results[name] = KnobResult.RUNNING_ON if knob_ramp.is_self_ramping else KnobResult.STOPPED
        return stop, results

    def _ramp_to_target(self, target: Settings, reversed_knobs: Collection[str] = ()) -> Steps[RampStopError | None]:
        """Ramp to `target`, in equal moves if it is more than one step away, as after a run. Return any stop."""
        try:
            yield from self._wait_for_puts()  # a rollback may begin during a slow put
            start_knobs = {name: self.knob_ramps[name].current_knob for name in target}
            start = {
                **self._plan.snapshot.inputs,
                **{name: knob_ramp.stored_position for name, knob_ramp in self.knob_ramps.items()},
            }
            dependent_bounds = DependentBounds(self._config.inputs, start, {**start, **target})
            move_count = max(count_moves(start_knobs, target), 1)
            for remaining_count in reversed(range(move_count)):
                waypoint = {
                    name: end - (end - start[name]) * remaining_count / move_count for name, end in target.items()
                }
                turning_points = {
                    name: self.knob_ramps[name].current_knob.get_turning_point(value, name in reversed_knobs)
                    for name, value in waypoint.items()
                }
                turning_points = dependent_bounds.limit_overshoots(waypoint, turning_points)
                if turning_points != waypoint:
                    yield from self._ramp_linearly(turning_points, dependent_bounds)
                yield from self._ramp_linearly(waypoint, dependent_bounds)
                yield from self._wait_until_settled(waypoint)
        except RampStopError as stop:
            return (yield from self._halt_supplies(stop))
        return None

    def _ramp_linearly(self, target: Settings, dependent_bounds: DependentBounds) -> Steps[None]:
        """Move all knobs to `target` along one straight line, and wait for their readbacks."""
        segment = Segment(self.knob_ramps, target, dependent_bounds)
        has_arrived = False
        while True:
            step = segment.plan_step(self.snapshot, self._max_travel)
            if step.positions:
                if (yield from self._execute_step(step, segment.speeds)):
                    segment.fraction = step.fraction
                has_arrived = False
            elif has_arrived:
                return
            else:  # the end, unless a dependent range makes one knob wait for another
                segment.fraction = step.fraction
                has_arrived = step.fraction == 1
                yield from self._wait_for_readbacks(dict.fromkeys(target, 0.0) if has_arrived else segment.speeds)

    def _execute_step(self, step: Step, speeds: Settings) -> Steps[bool]:
        """Journal `step`, and put it once the readbacks and guards allow. Return False if it must be shortened."""
        try:
            yield from self._persistent_state.commit_entry(self._stage_write(step.positions))
        except CommandRefusedError as error:
            raise RampStopError(str(error), ProposalState.FAILED) from error
        yield from self._wait_for_readbacks(speeds)
        start_time = self.snapshot.time
        travel = step.travel - TRAVEL_TOLERANCE
        while stale_guards := [guard for guard in self.guards.values() if guard.remaining_travel < travel]:
            if self._max_travel < travel:
                return False
            self._check_guard_timeouts(stale_guards, start_time, is_confirming=False)
            lagging_knobs = [name for name in speeds if self.knob_ramps[name].lag]
            self._check_readback_timeouts(lagging_knobs, start_time + MAX_READBACK_LAG_SECONDS)
            yield from self._wait_for_readbacks(speeds)
        if self.snapshot.time > start_time + SLOW_INTERVAL_SECONDS:
            # The reading that ended the wait must not coincide with this put, as one that the put triggered would.
            yield SleepRequest(2 * ARRIVAL_SKEW_SECONDS)
            yield from self.poll_machine()
        for name, position in step.positions.items():
            if not self.knob_ramps[name].is_within_drive_limits(self.snapshot, position):
                raise RampStopError(f"the drive limits of {name} have changed", ProposalState.FAILED, (name,))
        put_time = self.snapshot.time
        start_positions = {name: self.knob_ramps[name].stored_position for name in step.positions}
        try:
            yield from self._put_setpoints(step.positions)
            completion_time = yield from self._wait_for_puts()
        finally:
            travels = {
                name: abs(self.knob_ramps[name].observed_position - position) / self._config.knobs[name].max_step
                for name, position in start_positions.items()
            }
            self._travel_log.add_travel(max(travels.values()))
        changed_knobs = [
            name
            for name, position in start_positions.items()
            if not is_same_setpoint(self._config.inputs[name], position, self.knob_ramps[name].stored_position)
        ]
        self._travel_log.add_changes(changed_knobs, KnobChange(put_time, completion_time))
        return True

    @property
    def _max_travel(self) -> float:
        return min((guard.max_travel for guard in self.guards.values()), default=math.inf)

    def _wait_for_puts(self) -> Steps[float]:
        """Poll until no put is pending. Return the time of the last snapshot before they completed."""
        pending_time = self.snapshot.time
        while any(knob_ramp.unconfirmed_position is not None for knob_ramp in self.knob_ramps.values()):
            yield from self.poll_machine()
            status: PutStatus = yield PutStatusRequest()
            self._apply_put_status(status)
            if status.pending:
                pending_time = self.snapshot.time
        return pending_time

    def _wait_for_readbacks(self, speeds: Settings) -> Steps[None]:
        """Poll at least once, and until no readback lags by more than its entry in `speeds` explains."""
        start_time = (yield from self.poll_machine()).time
        while lagging_knobs := [
            name for name, speed in speeds.items() if self.knob_ramps[name].is_lagging(self.snapshot, speed)
        ]:
            self._check_readback_timeouts(lagging_knobs, start_time)
            yield from self.poll_machine()

    def _wait_until_settled(self, target: Settings) -> Steps[None]:
        """Poll until the beam has settled, and every guard has a value that reflects only the new settings."""
        arrival_time = self.snapshot.time
        for guard in self.guards.values():
            guard.reset_confirmation()
        while True:
            yield from self.poll_machine()
            stale_guards = [guard for guard in self.guards.values() if not guard.has_confirmed_move(arrival_time)]
            if not stale_guards and self.snapshot.time >= arrival_time + self._config.safety.settle:
                break
            self._check_guard_timeouts(stale_guards, arrival_time, is_confirming=True)
        yield from self._wait_for_readbacks(dict.fromkeys(target, 0.0))

    def poll_machine(self) -> Steps[MachineSnapshot]:
        """Wait one step period and return a fresh snapshot. Raise `RampStopError` on a stop or a failed check."""
        if not self.stop:
            yield SleepRequest(STEP_PERIOD_SECONDS)
        if not self.stop:
            names = [*self.knob_ramps, *self.guards]
            self.snapshot = (yield ReadRequest(names, should_cancel=lambda: bool(self.stop))) or self.snapshot
        if self.stop:
            raise self.stop
        self._check_machine(self.snapshot)
        self._check_guards(self.snapshot)
        return self.snapshot

    def _check_machine(self, snapshot: MachineSnapshot) -> None:
        if snapshot.permit_fault:
            raise make_lost_permit_error(snapshot.permit_fault)
        if self._plan.is_undo:
            for name in snapshot.faults.keys() & self.guards.keys():
                self._ignore_guard(name)
        for name in (*self._plan.required_inputs, *self.guards):
            if name in snapshot.faults:
                raise RampStopError(f"{name}: {snapshot.faults[name]}", ProposalState.FAILED, (name,))
        for name, knob_ramp in self.knob_ramps.items():
            if not knob_ramp.check_setpoint(snapshot):
                raise _make_external_put_error(knob_ramp, snapshot.setpoints[name])
            knob_ramp.track_readback(snapshot)
            if not knob_ramp.has_arrived(snapshot) and (
                knob_ramp.is_readback_out_of_range(snapshot) or snapshot.time > knob_ramp.arrival_deadline
            ):
                raise _make_following_error(name, snapshot)

    def _check_guards(self, snapshot: MachineSnapshot) -> None:
        lags = [knob_ramp.lag / knob_ramp.knob.tune.max_step for knob_ramp in self.knob_ramps.values()]
        self._travel_log.add_sample(snapshot.time, max(lags, default=0.0))
        self._travel_log.motion_time = max(
            (
                self.knob_ramps[name].get_motion_time(change.put_time, snapshot)
                for name, change in self._travel_log.changes.items()
            ),
            default=-math.inf,
        )
        for name, guard in self.guards.items():
            guard.add_reading(snapshot.measured[name], snapshot.time)
            if reason := guard.find_violation():
                raise RampStopError(reason, is_guard_violation=True)

    def _check_readback_timeouts(self, lagging_knobs: Collection[str], start_time: float) -> None:
        for name in lagging_knobs:
            if self.snapshot.time - start_time >= self.knob_ramps[name].get_readback_timeout(self.snapshot):
                raise _make_following_error(name, self.snapshot)

    def _check_guard_timeouts(self, guards: Collection[GuardMonitor], start_time: float, is_confirming: bool) -> None:
        """Fail the move if one of `guards` has timed out since `start_time`. An undo continues without it."""
        for guard in guards:
            if not (reason := guard.check_timeout(start_time, is_confirming)):
                continue
            if self._plan.is_undo:
                self._ignore_guard(guard.name)
                continue
            for name, knob_ramp in self.knob_ramps.items():  # a stuck readback does not process a passive guard
                if not knob_ramp.has_arrived(self.snapshot):
                    raise _make_following_error(name, self.snapshot, f", and {reason}")
            raise RampStopError(reason, ProposalState.FAILED)

    def _ignore_guard(self, name: str) -> None:
        del self.guards[name]
        self.ignored_guards.append(name)

    def _stage_write(self, positions: Settings) -> JournalEntry:
        """Append the setpoints for `positions` to `unsent_steps`, and return their journal entry."""
        self.unsent_steps.append(
            {name: self.knob_ramps[name].knob.wrap_position(value) for name, value in positions.items()}
        )
        details = {"values": self.unsent_steps[-1]}
        if (resolutions := self.estimate_resolutions()) != self._persistent_state.move_history.resolutions:
            details["resolutions"] = resolutions
        return JournalEntry(EntryKind.WRITE, proposal=self.proposal_id, details=details)

    def _put_setpoints(self, positions: Settings) -> Steps[None]:
        self.has_moved = True
        for name, position in positions.items():
            self.knob_ramps[name].begin_put(position, self.snapshot)
        self._apply_put_status((yield WriteRequest(self.unsent_steps.pop())))

    def _apply_put_status(self, status: PutStatus) -> None:
        for name, setpoint in status.completed.items():
            for value in self.knob_ramps[name].complete_put(setpoint, self.snapshot.time):
                self.request_stop(_make_external_put_error(self.knob_ramps[name], value))
        if status.failures:
            reason = "; ".join(f"could not write {name}: {message}" for name, message in status.failures.items())
            raise RampStopError(reason, ProposalState.FAILED, tuple(status.failures))

    def _halt_supplies(self, stop: RampStopError) -> Steps[RampStopError]:
        """Halt the self-ramping supplies at their readbacks. Return `stop`, extended by any write failure."""
        ramping_knobs = [
            name
            for name, knob_ramp in self.knob_ramps.items()
            if knob_ramp.is_self_ramping and knob_ramp.unconfirmed_position is None
        ]
        if not ramping_knobs or not stop.can_write:
            return stop
        self.snapshot = yield ReadRequest(ramping_knobs, with_permits=False)
        positions = {name: self.knob_ramps[name].get_halt_position(self.snapshot) for name in ramping_knobs}
        if not (halt_positions := {name: position for name, position in positions.items() if position is not None}):
            return stop
        yield from self._persistent_state.log_entry(self._stage_write(halt_positions))
        if self.stop and not self.stop.can_write:
            return stop
        try:
            yield from self._put_setpoints(halt_positions)
        except RampStopError as failure:
            return RampStopError(
                f"{stop.reason}; {failure.reason}", ProposalState.FAILED, stop.faulty_knobs + failure.faulty_knobs
            )
        for name in halt_positions:
            self.knob_ramps[name].arrival_deadline = math.inf
        return stop


def make_lost_permit_error(permit_fault: str) -> RampStopError:
    """Return the stop for a permit that was lost with `permit_fault`."""
    return RampStopError(f"lost a permit: {permit_fault}")


def _make_external_put_error(knob_ramp: KnobRamp, value: float) -> RampStopError:
    mismatch = f"it is set to {value:.10g}, not {knob_ramp.knob.wrap_position(knob_ramp.stored_position):.10g}"
    if is_same_setpoint(knob_ramp.knob.spec, value, knob_ramp.knob.setpoint):
        mismatch += "; if its record rounds, `max_step` must be at least four times the resolution"
    return RampStopError(
        f"another client moved {knob_ramp.name}, or a put had no effect: {mismatch}", faulty_knobs=(knob_ramp.name,)
    )


def _make_following_error(name: str, snapshot: MachineSnapshot, suffix: str = "") -> RampStopError:
    mismatch = format_readback_mismatch(name, snapshot.inputs[name], snapshot.setpoints[name])
    return RampStopError(f"a readback does not follow: {mismatch}{suffix}", ProposalState.FAILED, (name,))
