"""The life cycle of a proposal, from its search until it is accepted or withdrawn. No I/O."""

from __future__ import annotations

from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.control.proposal_data import Proposal
from beamtwin.agent.control.requests import AcknowledgeRequest, PublishRequest, Steps
from beamtwin.agent.errors import ModelError
from beamtwin.config.pvs import ProposalState
from beamtwin.config.schema import Config
from beamtwin.storage.journal_entry import EntryKind, JournalEntry

from .auto_propose import AutoProposeScheduler
from .builder import register_proposal
from .drafting import ProposalDraft


class ProposalStateMachine:
    """The proposal's state. Each method changes the state immediately, and returns steps for the remaining I/O."""

    def __init__(self, persistent_state: PersistentState, model_version: str) -> None:
        self._persistent_state = persistent_state
        self.model_version = model_version
        self.state = ProposalState.IDLE
        self.ready_proposal: Proposal | None = None  # the proposal that may be accepted
        self.draft: ProposalDraft | None = None  # the draft of the ready proposal
        self.end_reason = ""  # why the last proposal can no longer be accepted
        self.active_search: Steps[ProposalDraft] | None = None  # None once finished or cancelled
        self._invalidation_reason: str | None = None  # set if the active search's result is already stale
        self.scheduler = AutoProposeScheduler()

    def start_search(self, config: Config, draft_steps: Steps[ProposalDraft], is_requested: bool = True) -> Steps[None]:
        """Start the search `draft_steps`. An automatic search (not `is_requested`) publishes only a new result."""
        if is_requested:
            self.withdraw_proposal(ProposalState.SEARCHING, "was replaced by a new search")
            self.scheduler.delay_search(0)
        self.active_search = draft_steps
        self._invalidation_reason = None
        return self._run_search(config, draft_steps, is_requested)

    def _run_search(self, config: Config, draft_steps: Steps[ProposalDraft], is_requested: bool) -> Steps[None]:
        if is_requested:
            yield PublishRequest("Searching.", self.state)
            yield AcknowledgeRequest()
        proposal = None
        version = self.model_version
        try:
            draft = yield from draft_steps
            state = ProposalState.NO_GAIN
            message = draft.note
            if draft.options and self.active_search is draft_steps:
                proposal, message = yield from register_proposal(config, self._persistent_state, version, draft)
        except (CommandRefusedError, ModelError) as error:
            state = ProposalState.FAILED
            message = f"No proposal: {error}."
        if self.active_search is not draft_steps:  # cancelled or replaced in the meantime
            return
        self.active_search = None
        if proposal is None:
            if is_requested or (state == ProposalState.NO_GAIN and self.state != ProposalState.NO_GAIN):
                yield from self.report_state(state, message)
            return
        self.state = ProposalState.READY
        self.ready_proposal = proposal
        self.draft = draft
        yield PublishRequest(message, self.state, proposal)
        if self._invalidation_reason:
            yield from self.end_proposal(ProposalState.EXPIRED, self._invalidation_reason)

    def invalidate_proposal(self, reason: str) -> Steps[None] | None:
        """Expire the ready proposal for `reason`, or else the one that the active search will produce."""
        self._invalidation_reason = reason
        self.scheduler.allow_search()
        return self.end_proposal(ProposalState.EXPIRED, reason) if self.ready_proposal else None

    def withdraw_proposal(self, state: ProposalState, end_reason: str) -> None:
        """Clear the ready proposal and enter `state`. `end_reason` completes the sentence "proposal N …"."""
        self.state = state
        self.ready_proposal = None
        self.end_reason = end_reason

    def end_proposal(self, state: ProposalState, reason: str) -> Steps[None]:
        """End the ready proposal for `reason`, with `state` EXPIRED or REJECTED."""
        assert self.ready_proposal
        proposal_id = self.ready_proposal.id
        is_expired = state == ProposalState.EXPIRED
        self.withdraw_proposal(state, f"has expired: {reason}" if is_expired else f"was rejected {reason}")
        self.scheduler.allow_search()
        return self.report_state(state, f"Proposal {proposal_id} {self.end_reason}.", proposal_id)

    def report_state(self, state: ProposalState, message: str, proposal_id: int | None = None) -> Steps[None]:
        """Enter `state`, and return steps that journal `message` and publish it with the state current at that time."""
        self.state = state

        def publish_and_log() -> Steps[None]:
            yield PublishRequest(message, self.state)
            yield from self._persistent_state.log_entry(
                JournalEntry(EntryKind.NOTE, message, proposal_id, {"state": state})
            )

        return publish_and_log()
