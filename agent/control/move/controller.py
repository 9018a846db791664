"""Execute one move at a time, from an admitted ACCEPT or UNDO to its journalled outcome. No I/O."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from beamtwin.agent.control.commands import Command, CommandRefusedError
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.control.proposal.auto_propose import POST_MOVE_DELAY_SECONDS
from beamtwin.agent.control.proposal.state_machine import ProposalStateMachine
from beamtwin.agent.control.proposal_data import Proposal
from beamtwin.agent.control.requests import (
    AcknowledgeRequest,
    PublishRequest,
    PutStatusRequest,
    ReadRequest,
    SleepRequest,
    Steps,
)
from beamtwin.agent.snapshot import MachineSnapshot
from beamtwin.config.grid import FLOAT32_ROUNDING
from beamtwin.config.pvs import CommandName, KnobResult, ProposalState
from beamtwin.config.schema import Config
from beamtwin.storage.journal_entry import JournalEntry

from .guards import StaleReading
from .journal_entries import journal_intent, make_interrupted_entry, make_outcome_entry
from .planning import StaleProposalError, require_unchanged_array_prediction
from .ramp import Ramp, RampPlan, RampStopError
from .segment import STEP_PERIOD_SECONDS
from .tuning_run import TuningRun
from .verification import describe_violated_guards, require_effective_puts, require_guard_recovery

RampPlanner = Callable[[MachineSnapshot], Steps[RampPlan]]  # may raise `CommandRefusedError`


class MoveController:
    """The owner of the active ramp."""

    def __init__(self, persistent_state: PersistentState, proposals: ProposalStateMachine) -> None:
        self._persistent_state = persistent_state
        self._proposals = proposals
        self.ramp: Ramp | None = None  # from an ACCEPT or UNDO until its outcome
        self.applied_proposal: Proposal | None = None  # until its outcome is measured
        self._stale_readings: dict[str, StaleReading] = {}  # by guard, at the end of the last move

    def begin_move(self, config: Config, command: Command, make_plan: RampPlanner) -> Steps[None]:
        """Reserve the machine for `command` immediately, and return the steps of the move that `make_plan` plans."""
        if not self._persistent_state.is_enabled:
            raise CommandRefusedError("ENABLE is 0")
        self.ramp = Ramp(config, self._persistent_state, int(command.value))
        self._proposals.active_search = None
        return self._execute_move(config, command, self.ramp, make_plan)

    def report_interrupted_move(self, config: Config) -> Steps[None]:
        """Journal and publish the outcome of a move that the previous agent process left unfinished, if any."""
        if intent := self._persistent_state.unfinished_intent:
            snapshot = yield ReadRequest([*config.knobs], with_permits=False)
            yield from self._finish_move(config, make_interrupted_entry(self._persistent_state, intent, snapshot))

    def _execute_move(self, config: Config, command: Command, ramp: Ramp, make_plan: RampPlanner) -> Steps[None]:
        proposals = self._proposals
        accepted_proposal = proposals.ready_proposal if command.verb == CommandName.ACCEPT else None
        try:
            while (yield PutStatusRequest()).pending and not ramp.stop:  # a slow put may outlast an ABORT
                yield SleepRequest(STEP_PERIOD_SECONDS)
            if config.array_inputs and accepted_proposal:
                yield from require_unchanged_array_prediction(config, accepted_proposal)
            snapshot = yield ReadRequest([*config.all_inputs, *config.guards])
            if ramp.stop:
                raise CommandRefusedError(f"stopped before it began: {ramp.stop.reason}")
            if accepted_proposal and accepted_proposal is not proposals.ready_proposal:
                raise CommandRefusedError(f"proposal {accepted_proposal.id} {proposals.end_reason}")
            plan = replace((yield from make_plan(snapshot)), stale_readings=self._get_stale_readings(snapshot))
            accepted_proposal = accepted_proposal and accepted_proposal.add_start_measurements(snapshot)
            message = yield from journal_intent(self._persistent_state, command, ramp.proposal_id, plan)
        except CommandRefusedError as refusal:
            self.ramp = None
            if isinstance(refusal, StaleProposalError) and proposals.ready_proposal:
                yield from proposals.end_proposal(ProposalState.EXPIRED, str(refusal))
            raise
        end_reason = "has expired: an undo moved the machine" if plan.is_undo else "was accepted already"
        proposals.withdraw_proposal(ProposalState.APPLYING, end_reason)
        self.applied_proposal = None
        initial_results = {
            name: KnobResult.PENDING if name in plan.target else KnobResult.UNCHANGED for name in plan.knobs
        }
        yield PublishRequest(message, proposals.state, knob_results=initial_results)
        yield AcknowledgeRequest()
        if accepted_proposal and accepted_proposal.run:
            run = TuningRun(config, self._persistent_state, ramp, accepted_proposal)
            stop, results = yield from run.execute_moves(plan)
            plan = replace(plan, note=run.note)
        else:
            stop, results = yield from ramp.execute_plan(plan)
        try:
            if accepted_proposal and not stop:
                note = "" if accepted_proposal.run else require_effective_puts(ramp, plan)
                plan = replace(plan, note=plan.note + note + require_guard_recovery(config, ramp, plan))
        except RampStopError as failure:
            stop = failure
            results |= dict.fromkeys(failure.faulty_knobs, KnobResult.FAILED)
        if plan.is_undo and not stop:
            plan = replace(plan, note=plan.note + describe_violated_guards(config, ramp))
        if ramp.ignored_guards:
            plan = replace(plan, note=f"{plan.note} It had no new readings of {', '.join(ramp.ignored_guards)}.")
        if accepted_proposal and not accepted_proposal.run and not stop:
            self.applied_proposal = replace(accepted_proposal, settings=ramp.snapshot.setpoints)
        self._stale_readings = {name: guard.stale_reading for name, guard in ramp.guards.items()}
        yield from self._finish_move(config, make_outcome_entry(ramp, plan, stop, results))

    def _get_stale_readings(self, snapshot: MachineSnapshot) -> dict[str, StaleReading]:
        """Return the guards' readings at the end of the last move, unless another client has moved a knob since."""
        last_setpoints = self._persistent_state.last_setpoints
        is_unchanged = all(
            any(math.isclose(setpoint, value, rel_tol=FLOAT32_ROUNDING) for value in last_setpoints.get(name, ()))
            for name, setpoint in snapshot.setpoints.items()
        )
        return self._stale_readings if is_unchanged else {}

    def _finish_move(self, config: Config, entry: JournalEntry) -> Steps[None]:
        yield from self._persistent_state.log_entry(entry)
        self._proposals.state = state = entry.details["state"]
        self.ramp = None
        self._proposals.scheduler.delay_search(
            POST_MOVE_DELAY_SECONDS if state == ProposalState.APPLIED else config.safety.expires
        )
        yield PublishRequest(entry.text, state, knob_results=entry.details["results"])
