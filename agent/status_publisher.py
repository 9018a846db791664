"""Publish the agent's status PVs: message, history, proposal and switches."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from textwrap import shorten

from beamtwin.agent.control.proposal_data import Proposal
from beamtwin.config import pvs
from beamtwin.config.pvs import Alarm, CommandName, ProposalKind, ProposalState, Publisher, PVValue
from beamtwin.config.schema import Config
from beamtwin.storage.journal_entry import JournalEntry

from .control.overrides import apply_overrides, get_goal_values
from .control.persistent_state import PersistentState
from .control.requests import PublishRequest
from .prediction.sigma_publication import publish_with_unknowns

log = logging.getLogger(__name__)

MAX_HISTORY_EVENTS = 12
MAX_EVENT_LENGTH = 140  # in HISTORY; the newest event is not truncated


class StatusPublisher:
    """The publisher of the status PVs. `past_entries` seed the HISTORY PV."""

    def __init__(
        self,
        config: Config,
        persistent_state: PersistentState,
        publisher: Publisher,
        past_entries: Sequence[JournalEntry] = (),
    ) -> None:
        self._config = config
        self._persistent_state = persistent_state
        self._publisher = publisher
        self._last_event = ""
        self._history = deque(
            (
                _format_history_line(entry.time, entry.text)
                for entry in past_entries[-MAX_HISTORY_EVENTS:]
                if entry.text
            ),
            MAX_HISTORY_EVENTS,
        )
        self._warning: str | None = None
        self._published_values: dict[str, PVValue] = {}
        self._publish_changes(
            {pvs.PROPOSAL_ID: persistent_state.last_proposal_id, pvs.PROPOSAL_STATE: ProposalState.IDLE}
        )
        self._publish_changes(
            {pvs.get_result_pv(knob): pvs.KnobResult.UNCHANGED for knob in config.knobs} | self._get_switch_values()
        )

    def publish_update(self, update: PublishRequest) -> None:
        """Publish `update`. The proposal ID is sent after the proposal's values, and the state is sent last."""
        log.info("%s", update.message)
        if update.state == ProposalState.SEARCHING:
            self._invalidate_proposal_pvs()
        if update.proposal:
            self._publish_proposal(update.proposal)
        if update.completed_moves is not None:
            self._publish_changes({pvs.PROPOSAL_DONE: update.completed_moves})
        self._last_event = update.message
        self._publish_history(update.message)
        self._publish_message()
        changes: dict[str, PVValue] = {
            pvs.get_result_pv(knob): result
            for knob, result in update.knob_results.items()
            if knob in self._config.knobs
        }
        changes |= self._get_switch_values()
        if update.state:
            changes[pvs.PROPOSAL_STATE] = update.state
        self._publish_changes(changes)

    def publish_warning(self, warning: str | None) -> None:
        """Publish `warning` about the predictions after the last event in MESSAGE, so that both stay visible."""
        self._warning = warning
        self._publish_message()

    def _publish_message(self) -> None:
        self._publisher.publish([(pvs.MESSAGE, " ".join(filter(None, (self._last_event, self._warning))))])

    def _publish_history(self, event: str) -> None:
        older_lines = [shorten(line, MAX_EVENT_LENGTH, placeholder=" ...") for line in reversed(self._history)]
        self._history.append(_format_history_line(time.time(), event))
        self._publisher.publish([(pvs.HISTORY, "\n".join([self._history[-1], *older_lines][:MAX_HISTORY_EVENTS]))])

    def _get_switch_values(self) -> dict[str, PVValue]:
        persistent_state = self._persistent_state
        switches: dict[str, PVValue] = {
            pvs.get_override_pv(CommandName.LOCK, knob): knob in persistent_state.locks for knob in self._config.knobs
        }
        auto_propose = persistent_state.auto_propose
        undoable_move = persistent_state.undoable_move
        switches |= get_goal_values(apply_overrides(self._config, persistent_state.goal_overrides))
        switches[CommandName.AUTO] = self._config.auto_propose if auto_propose is None else auto_propose
        switches[CommandName.ENABLE] = persistent_state.is_enabled
        switches[pvs.UNDO_ID] = undoable_move.proposal_id if undoable_move else 0
        return switches

    def _publish_changes(self, values: dict[str, PVValue]) -> None:
        self._publisher.publish(
            [(pv, value) for pv, value in values.items() if self._published_values.get(pv) != value]
        )
        self._published_values |= values

    def _invalidate_proposal_pvs(self) -> None:
        pv_names = pvs.append_sigma_pvs(map(pvs.get_proposal_prediction_pv, self._config.predicted_outputs))
        pv_names += (
            pv
            for knob in self._config.knobs
            for pv in (pvs.get_proposed_pv(knob), pvs.get_contribution_pv(knob), *pvs.get_travel_bound_pvs(knob))
        )
        pv_names += (pv for name in self._config.objectives for pv in pvs.get_improvement_pvs(name))
        options = [(pvs.get_options_pv(name), [math.nan]) for name in self._config.objectives]
        empty_table: pvs.TableValue = {column: [] for column in pvs.TABLE_COLUMNS}
        self._publisher.publish(
            [*((pv, math.nan) for pv in pv_names), *options, (pvs.PROPOSAL_TABLE, empty_table)], Alarm.UNDEFINED
        )

    def _publish_proposal(self, proposal: Proposal) -> None:
        option = proposal.option
        run = proposal.run
        rows = []
        if run:
            kind = ProposalKind.RUN
        elif proposal.violations:
            kind = ProposalKind.OVERRIDE
        elif option.is_probe:
            kind = ProposalKind.PROBE
        else:
            kind = ProposalKind.MOVE
        self._publish_changes({pvs.PROPOSAL_DONE: 0})
        values: list[tuple[str, PVValue]] = [
            (pvs.PROPOSAL_KIND, kind),
            (pvs.PROPOSAL_MOVES, run.max_moves if run else 1),
            (pvs.PROPOSAL_OPTIONS, len(proposal.option_predictions)),
            (pvs.PROPOSAL_OPTION, proposal.option_index + 1),
        ]
        for name in self._config.objectives:
            values.append(
                (pvs.get_options_pv(name), [prediction.mean[name] for prediction in proposal.option_predictions])
            )
            undefined_values = [(pv, math.nan) for pv in pvs.get_improvement_pvs(name)]
            if name in option.improvements:
                values += zip(pvs.get_improvement_pvs(name), proposal.reported_improvements[name], strict=True)
            else:
                self._publisher.publish(undefined_values, Alarm.UNDEFINED)
        for knob, setting in proposal.settings.items():
            values += [
                (pvs.get_proposed_pv(knob), setting),
                (pvs.get_contribution_pv(knob), option.contributions.get(knob, 0.0)),
            ]
            values += zip(
                pvs.get_travel_bound_pvs(knob),
                run.swept_bounds[knob] if run else sorted((proposal.start_setpoints[knob], setting)),
                strict=True,
            )
            rows.append(
                (proposal.id, knob, self._config.inputs[knob].units, proposal.start_setpoints[knob], setting, 0.0)
            )
        start_means = proposal.start_prediction.mean
        for name, mean in proposal.expected.mean.items():
            pv = pvs.get_proposal_prediction_pv(name)
            sigma = proposal.expected.reported_sigma[name]
            alarm = Alarm.WARNING if name in proposal.violations else Alarm.NONE
            publish_with_unknowns(self._publisher, [(pv, mean)], alarm)
            values.append((pvs.get_sigma_pv(pv), sigma))
            rows.append((proposal.id, name, self._config.outputs[name].units, start_means[name], mean, sigma))
        table = dict(zip(pvs.TABLE_COLUMNS, zip(*rows, strict=True), strict=True))
        publish_with_unknowns(self._publisher, [*values, (pvs.PROPOSAL_TABLE, table), (pvs.PROPOSAL_ID, proposal.id)])


def _format_history_line(timestamp: float, message: str) -> str:
    return f"{time.strftime('%b %d %H:%M:%S', time.localtime(timestamp))} {' '.join(message.split())}"
