"""The entry point of the control core, which validates and dispatches every command and event. No I/O.

Each public method that returns `Steps` is one procedure, and several may run concurrently. A command is validated and
reserves its resources before its first request, so commands take effect in order of arrival.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from beamtwin.agent.control.proposal_data import Proposal
from beamtwin.agent.snapshot import CalibrationState, MachineSnapshot
from beamtwin.config.pvs import CommandName, ProposalState
from beamtwin.config.schema import Config
from beamtwin.storage.journal_entry import EntryKind, JournalEntry, JournalError

from .commands import BUTTON_VERBS, GOAL_VERBS, ID_VERBS, SWITCH_VERBS, Command, CommandRefusedError, OperatorAllowlist
from .knob_bounds import is_same_setpoint
from .move.controller import MoveController
from .move.planning import StaleProposalError, format_moved_reason, plan_accept, plan_undo, require_unchanged_inputs
from .move.ramp import Ramp, RampPlan, RampStopError
from .overrides import apply_overrides, update_switches
from .persistent_state import PersistentState
from .proposal.builder import make_result_entry
from .proposal.drafting import draft_choice, draft_improvement, draft_restore, draft_run
from .proposal.state_machine import ProposalStateMachine
from .requests import JournalRequest, PublishRequest, ResetRequest, Steps


class CommandHandler:
    """The dispatcher of commands and machine events to the proposal state machine and the move controller."""

    def __init__(
        self, config: Config, operators: OperatorAllowlist, persistent_state: PersistentState, model_version: str
    ) -> None:
        self._base_config = config
        self._config = apply_overrides(config, persistent_state.goal_overrides)
        self._operators = operators
        self.persistent_state = persistent_state
        self._proposals = ProposalStateMachine(persistent_state, model_version)
        self._move_controller = MoveController(persistent_state, self._proposals)
        self._is_closed = False

    @property
    def state(self) -> ProposalState:
        return self._proposals.state

    @property
    def ramp(self) -> Ramp | None:
        return self._move_controller.ramp

    def handle_command(self, command: Command) -> Steps[str | None]:
        """Authorise, journal and execute `command`. Return the reason if it is refused, else None."""
        if command.verb in BUTTON_VERBS and command.value == 0:
            return None
        try:
            self._authorize_command(command)
            steps = self._admit_command(command)
            yield from self.persistent_state.log_entry(self._make_entry(EntryKind.COMMAND, command, str(command)))
            yield from steps
        except CommandRefusedError as refusal:
            message = f"Refused {command}: {refusal}."
            yield PublishRequest(message)
            yield from self.persistent_state.log_entry(self._make_entry(EntryKind.REFUSAL, command, message))
            return str(refusal)
        return None

    def report_interrupted_move(self) -> Steps[None]:
        """Report a move that the previous agent process left unfinished. Complete this before handling commands."""
        return self._move_controller.report_interrupted_move(self._config)

    def close(self) -> None:
        """Stop any ramp, and refuse further proposals and moves."""
        self._is_closed = True
        self.interrupt_ramp(RampStopError("the agent is shutting down"))

    def interrupt_ramp(self, stop: RampStopError) -> None:
        """Request that the active ramp, if any, end with `stop`."""
        if self.ramp:
            self.ramp.request_stop(stop)

    @property
    def needs_monitor_updates(self) -> bool:
        """Whether setpoint and permit updates must be forwarded to this handler."""
        return bool(self.ramp or self._proposals.ready_proposal or self._move_controller.applied_proposal)

    @property
    def is_auto_enabled(self) -> bool:
        return (
            self._base_config.auto_propose
            if self.persistent_state.auto_propose is None
            else self.persistent_state.auto_propose
        )

    def invalidate_proposal(self, reason: str, should_stop: bool) -> Steps[None] | None:
        """Expire the ready or pending proposal for `reason`. If `should_stop`, also stop any ramp."""
        if should_stop:
            self.interrupt_ramp(RampStopError(reason))
            self._move_controller.applied_proposal = None
        return self._proposals.invalidate_proposal(reason)

    def handle_model_reload(self, version: str, message: str) -> Steps[None]:
        """Report `message` for a reload attempt that left `version` serving. A new version expires the proposal."""
        has_changed = version != self._proposals.model_version
        self._proposals.model_version = version
        expiry_steps = self.invalidate_proposal("the model has changed", should_stop=False) if has_changed else None
        if expiry_steps:
            message += f" Proposal {self.persistent_state.last_proposal_id} has expired."

        def publish_and_log() -> Steps[None]:
            yield from expiry_steps or ()
            yield PublishRequest(message)
            yield from self.persistent_state.log_entry(
                JournalEntry(EntryKind.SWAP, message, None, {"serving": version})
            )

        return publish_and_log()

    def handle_observation(self, calibration: CalibrationState) -> Steps[None] | None:
        """Report the measured and predicted result of the last move, once `calibration` has observed its objectives."""
        proposal = self._move_controller.applied_proposal
        required_outputs = self._config.objectives.keys() & self._config.calibrated_outputs.keys()
        if not (proposal and required_outputs and required_outputs <= calibration.observed_outputs.keys()):
            return None
        self._move_controller.applied_proposal = None
        entry = make_result_entry(
            self._config, proposal, calibration.observed_outputs, f"Proposal {proposal.id} was applied, and"
        )

        def publish_and_log() -> Steps[None]:
            if self.state == ProposalState.APPLIED:
                yield PublishRequest(entry.text)
            yield from self.persistent_state.log_entry(entry)

        return publish_and_log()

    def poll_auto_propose(self, snapshot: MachineSnapshot, state_key: object) -> Steps[None] | None:
        """Start an automatic search when `state_key` has changed, or expire a proposal that `snapshot` invalidates."""
        is_blocked = snapshot.faults or snapshot.permit_fault or snapshot.calibration.is_pending
        is_busy = self.ramp or self._proposals.ready_proposal or self._proposals.active_search or self._is_closed
        can_search = not (is_blocked or is_busy) and self.persistent_state.is_enabled and self._has_goals
        if self._proposals.scheduler.try_start_search(snapshot.time, state_key, can_search):
            return self._proposals.start_search(
                self._config, draft_improvement(self._config, self.persistent_state), is_requested=False
            )
        try:  # expire a proposal that ACCEPT would refuse, so that a new search can start
            if self._proposals.ready_proposal and not self.ramp:
                require_unchanged_inputs(self._config, self._proposals.ready_proposal, snapshot)
        except StaleProposalError as error:
            return self._proposals.end_proposal(ProposalState.EXPIRED, str(error))
        return None

    def check_expiry(self, now: float) -> Steps[None] | None:
        """Expire the ready proposal if it is older than `safety.expires` at the monotonic time `now`."""
        if (
            self._proposals.ready_proposal
            and not self.ramp
            and (reason := self._get_expiry_reason(self._proposals.ready_proposal, now))
        ):
            return self._proposals.end_proposal(ProposalState.EXPIRED, reason)
        return None

    def handle_setpoint_update(self, name: str, value: float) -> Steps[None] | None:
        """Check the monitored setpoint `value` of the knob `name` against the ramp and the proposals."""
        ready_proposal = self._proposals.ready_proposal
        applied_proposal = self._move_controller.applied_proposal
        is_same = partial(is_same_setpoint, self._config.inputs[name])
        if self.ramp:
            self.ramp.handle_setpoint_update(name, value)
        elif ready_proposal and not is_same(value, ready_proposal.start_setpoints[name]):
            return self._proposals.end_proposal(
                ProposalState.EXPIRED, format_moved_reason(name, ready_proposal.start_setpoints[name], value)
            )
        if applied_proposal and not is_same(value, applied_proposal.settings[name]):
            self._move_controller.applied_proposal = None
        return None

    def _authorize_command(self, command: Command) -> None:
        is_advice_only = not self._config.safety.operators
        if command.verb == CommandName.ABORT or (
            is_advice_only and command.verb in (CommandName.PROPOSE, CommandName.CHOOSE)
        ):
            return
        if is_advice_only:
            raise CommandRefusedError("the config lists no operators, so the agent only advises")
        if command.client not in self._operators:
            raise CommandRefusedError("not an operator")

    def _admit_command(self, command: Command) -> Steps[None]:
        """Validate `command` and reserve its resources immediately. Return its remaining steps."""
        verb = command.verb
        if verb == CommandName.ABORT:
            self.interrupt_ramp(RampStopError(str(command)))
            return self._publish_message(None if self.ramp else f"{command}: no ramp is running.")
        command.validate_value()
        if verb in (*SWITCH_VERBS, *GOAL_VERBS):
            return self._handle_switch(command)
        if self._is_closed:
            raise CommandRefusedError("the agent is shutting down")
        if self.ramp:
            raise CommandRefusedError(f"a ramp is in progress for proposal {self.ramp.proposal_id}; wait, or ABORT it")
        if self.state == ProposalState.SEARCHING and verb != CommandName.REJECT:
            raise CommandRefusedError("a search is running; wait, or REJECT it")
        return {
            CommandName.PROPOSE: self._handle_propose,
            CommandName.RUN: self._handle_run,
            CommandName.CHOOSE: self._handle_choose,
            CommandName.RESET: self._handle_reset,
            CommandName.RESTORE: self._handle_restore,
            CommandName.REJECT: self._handle_reject,
            CommandName.ACCEPT: self._handle_accept,
            CommandName.UNDO: self._handle_undo,
        }[verb](command)

    def _handle_switch(self, command: Command) -> Steps[None]:
        switches = update_switches(self._base_config, self.persistent_state.switches, command)
        invalidates_proposal = switches != self.persistent_state.switches and command.verb in (
            CommandName.LOCK,
            *GOAL_VERBS,
        )
        if invalidates_proposal or not switches["enabled"]:
            self.interrupt_ramp(RampStopError(str(command), can_write=switches["enabled"]))
        entry = JournalEntry(EntryKind.SWITCH, f"{command}.", None, switches, command.client)
        self.persistent_state.apply_entry(entry)
        self._config = apply_overrides(self._base_config, self.persistent_state.goal_overrides)
        self._proposals.scheduler.delay_search(0)
        if not self.is_auto_enabled and self.state != ProposalState.SEARCHING:
            self._proposals.active_search = None
        subject = "the locks" if command.verb == CommandName.LOCK else "the weights, targets or bounds"
        expiry_steps = (
            self.invalidate_proposal(f"{subject} have changed", should_stop=False) if invalidates_proposal else None
        )

        def publish_and_log() -> Steps[None]:
            yield PublishRequest(entry.text)
            yield from expiry_steps or ()
            try:  # journal the switches as they are now, so that the last entry holds the final state
                yield JournalRequest(replace(entry, details=self.persistent_state.switches))
            except JournalError as error:
                yield PublishRequest(
                    f"{command} applies, but the journal cannot be written ({error}); it is saved as soon as possible."
                )

        return publish_and_log()

    def _handle_propose(self, command: Command) -> Steps[None]:
        self._require_goals()
        return self._proposals.start_search(self._config, draft_improvement(self._config, self.persistent_state))

    @property
    def _has_goals(self) -> bool:
        return bool(self._config.objectives and self._config.knobs)

    def _require_goals(self) -> None:
        if not self._has_goals:
            raise CommandRefusedError("the config needs `objectives`, and an input with `tune`")

    def _handle_run(self, command: Command) -> Steps[None]:
        self._require_goals()
        if not (runs := self._config.safety.runs):
            raise CommandRefusedError("the config allows no runs; add `safety.runs`")
        if not 2 <= command.value <= runs.max_moves:
            raise CommandRefusedError(f"put a number of moves from 2 to {runs.max_moves}")
        return self._proposals.start_search(
            self._config, draft_run(self._config, self.persistent_state, int(command.value))
        )

    def _handle_choose(self, command: Command) -> Steps[None]:
        if not self._proposals.ready_proposal or not self._proposals.draft:
            raise CommandRefusedError("no proposal is ready")
        if not 1 <= command.value <= len(self._proposals.draft.options):
            raise CommandRefusedError(f"put an option's number, from 1 to {len(self._proposals.draft.options)}")
        return self._proposals.start_search(self._config, draft_choice(self._proposals.draft, int(command.value) - 1))

    def _handle_reset(self, command: Command) -> Steps[None]:
        expiry_steps = self.invalidate_proposal("the calibration was reset", should_stop=False)

        def reset_calibration() -> Steps[None]:
            error_message = yield ResetRequest()
            yield from expiry_steps or ()
            if error_message:
                raise CommandRefusedError(error_message)
            yield PublishRequest(f"{command}: the calibration is reset.")

        return reset_calibration()

    def _handle_restore(self, command: Command) -> Steps[None]:
        if command.value not in self.persistent_state.proposal_starts:
            raise CommandRefusedError(f"there was no proposal {command.value:.0f}")
        return self._proposals.start_search(
            self._config, draft_restore(self._config, self.persistent_state, int(command.value))
        )

    def _handle_reject(self, command: Command) -> Steps[None]:
        if not self._proposals.ready_proposal and self.state != ProposalState.SEARCHING:
            raise CommandRefusedError("no proposal is ready")
        self._proposals.scheduler.delay_search(self._config.safety.expires)
        if not self._proposals.ready_proposal:
            self._proposals.active_search = None
            return self._proposals.report_state(ProposalState.REJECTED, f"{command}: the search is cancelled.")
        return self._proposals.end_proposal(
            ProposalState.REJECTED, f"by {command.client.user}@{command.client.address}"
        )

    def _handle_accept(self, command: Command) -> Steps[None]:
        proposal = self._proposals.ready_proposal
        if not proposal:
            if command.value == self.persistent_state.last_proposal_id and self._proposals.end_reason:
                raise CommandRefusedError(
                    f"proposal {self.persistent_state.last_proposal_id} {self._proposals.end_reason}"
                )
            raise CommandRefusedError("no proposal is ready under that ID")
        if command.value != proposal.id:
            raise CommandRefusedError("that is not the ID of the proposal that is ready")

        def make_plan(snapshot: MachineSnapshot) -> Steps[RampPlan]:
            yield from ()  # makes this function a generator
            if reason := self._get_expiry_reason(proposal, snapshot.time):
                raise StaleProposalError(f"it has expired: {reason}")
            return plan_accept(self._config, proposal, snapshot)

        return self._move_controller.begin_move(self._config, command, make_plan)

    def _handle_undo(self, command: Command) -> Steps[None]:
        move = self.persistent_state.undoable_move
        if not move:
            raise CommandRefusedError("there is no move to undo; RESTORE proposes a return to earlier settings")
        if command.value != move.proposal_id:
            raise CommandRefusedError(
                f"only the last move, ID {move.proposal_id}, can be undone; use RESTORE for others"
            )
        make_plan = partial(plan_undo, self._config, self.persistent_state, move)
        return self._move_controller.begin_move(self._config, command, make_plan)

    def _get_expiry_reason(self, proposal: Proposal, now: float) -> str | None:
        max_age = self._config.safety.expires
        return f"it is over {max_age:g} s old" if now - proposal.creation_time > max_age else None

    def _publish_message(self, message: str | None) -> Steps[None]:
        if message:
            yield PublishRequest(message)

    def _make_entry(self, kind: EntryKind, command: Command, message: str) -> JournalEntry:
        has_proposal_id = command.verb in ID_VERBS and command.value in self.persistent_state.proposal_starts
        details = {
            "verb": command.verb,
            "value": command.value if math.isfinite(command.value) else None,
            "variable": command.variable,
        }
        return JournalEntry(kind, message, int(command.value) if has_proposal_id else None, details, command.client)
