"""Build, format and journal a proposal, and compare its predicted and measured improvements. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.agent.control.knob_bounds import get_knob_states
from beamtwin.agent.control.messages import format_changes
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.control.proposal_data import Proposal
from beamtwin.agent.control.requests import PredictRequest, Steps
from beamtwin.agent.snapshot import Prediction, Settings
from beamtwin.config.ranges import InputRanges
from beamtwin.config.schema import Config
from beamtwin.storage.journal_entry import EntryKind, JournalEntry

from .drafting import ProposalDraft, get_current_inputs, get_readback_offsets
from .path_check import find_path_violations

MIN_LISTED_CONTRIBUTION = 0.1  # a knob's fraction of the improvement
MAX_LISTED_KNOBS = 3


def build_proposal(
    config: Config, persistent_state: PersistentState, draft: ProposalDraft, proposal_id: int
) -> Steps[Proposal]:
    """Return the proposal `proposal_id` for `draft`, with predictions at the start and for every option.

    Raise `CommandRefusedError` if the move would leave a dependent range.
    """
    snapshot = draft.snapshot
    inputs = get_current_inputs(draft.snapshot, persistent_state)
    option = draft.options[draft.option_index]
    ranges = InputRanges(config.inputs)
    start_row = [inputs[name] for name in config.inputs]
    end_row = [option.settings.get(name, inputs[name]) for name in config.inputs]
    range_error = ranges.describe_violation(end_row)  # possible if a lock blocks part of a restore
    if range_error and not ranges.describe_violation(start_row):
        raise CommandRefusedError(f"after this move {range_error}")
    offsets = get_readback_offsets(snapshot, persistent_state)

    def request_prediction(settings: Settings) -> PredictRequest:
        return PredictRequest({name: value + offsets.get(name, 0.0) for name, value in {**inputs, **settings}.items()})

    start_prediction: Prediction = yield request_prediction({})
    option_predictions: list[Prediction] = []
    for candidate in draft.options:
        option_predictions.append((yield request_prediction(candidate.settings)))
    knobs = get_knob_states(config, snapshot)
    reversed_knobs = [
        name
        for name, knob in knobs.items()
        if name in snapshot.reversed_knobs and name not in persistent_state.locks and not knob.is_outside_drive_limits
    ]
    violations = {}
    if draft.is_restore or reversed_knobs:
        target = {name: knobs[name].setpoint for name in reversed_knobs}
        target |= {name: knobs[name].unwrap_setpoint(value) for name, value in option.settings.items()}
        violations = yield from find_path_violations(config, inputs, offsets, knobs, target, reversed_knobs)
    return Proposal(
        proposal_id,
        snapshot.time,
        snapshot.inputs,
        snapshot.setpoints,
        {**snapshot.setpoints, **option.settings},
        start_prediction,
        option_predictions[draft.option_index],
        option,
        option_predictions,
        draft.option_index,
        {},
        draft.run,
        offsets,
        reversed_knobs=reversed_knobs,
        violations=violations,
    ).add_start_measurements(snapshot)


def register_proposal(
    config: Config, persistent_state: PersistentState, model_version: str, draft: ProposalDraft
) -> Steps[tuple[Proposal, str]]:
    """Assign `draft` the next ID and journal it. Return the proposal and its message.

    The ID is on disk before it is published, so that it cannot be reused after a restart.
    """
    proposal_id = persistent_state.last_proposal_id = persistent_state.last_proposal_id + 1
    proposal = yield from build_proposal(config, persistent_state, draft, proposal_id)
    moved_setpoints = {name: proposal.start_setpoints[name] for name in proposal.option.settings}
    contested_knobs = persistent_state.move_history.list_contested_knobs(config.inputs, moved_setpoints)
    message = _format_proposal(config, proposal, draft.note, contested_knobs)
    details = {
        "start": proposal.start_setpoints,
        "settings": proposal.settings,
        "inputs": proposal.inputs,
        "model": model_version,
        "context": draft.snapshot.context,
        "present": proposal.start_prediction.mean,
        "expected": proposal.expected.mean,
        "sigma": proposal.expected.reported_sigma,
        "gains": proposal.reported_improvements,
        "shares": proposal.option.contributions,
        "probe": proposal.option.is_probe,
        "doubt": draft.snapshot.calibration.caution_reason,
        "run": {"moves": proposal.run.max_moves, "box": proposal.run.swept_bounds} if proposal.run else None,
    }
    yield from persistent_state.commit_entry(JournalEntry(EntryKind.PROPOSAL, message, proposal_id, details))
    return proposal, message


def _format_proposal(config: Config, proposal: Proposal, note: str, contested_knobs: Sequence[str]) -> str:
    expected = proposal.expected
    option = proposal.option
    run = proposal.run
    improvements = ", ".join(
        format_changes(proposal.start_prediction.mean, {name: expected.mean[name]}, digits=4)
        + _format_interval(proposal, name, "gain")
        for name in config.objectives
    )

    def list_violations(mean: Mapping[str, float]) -> str:
        return ", ".join(
            name for name, bounds in config.constraints.items() if name in mean and bounds.compute_violation(mean[name])
        )

    contributions = sorted(option.contributions.items(), key=lambda pair: -pair[1])[:MAX_LISTED_KNOBS]
    contributors = ", ".join(
        f"{name} {fraction:.0%}" for name, fraction in contributions if fraction >= MIN_LISTED_CONTRIBUTION
    )
    subject = f"Proposal {proposal.id}"
    if run:
        subject += f" is a run of up to {run.max_moves} moves within its bounds. The first"
    start_violations = list_violations(proposal.start_prediction.unclipped_mean)
    end_violations = list_violations(expected.unclipped_mean)
    sentences = (
        f"WARNING: this move would violate a constraint: {'; '.join(proposal.violations.values())}."
        if proposal.violations
        else "",
        f"WARNING: another client keeps moving {', '.join(contested_knobs)} back; another agent or tuner may have a "
        "different target, so stop one of them or lock the knob."
        if contested_knobs
        else "",
        f"{subject} expects {improvements}." if improvements else f"{subject}.",
        "It is a probe: the move is chosen mainly for its information." if option.is_probe else "",
        f"The improvement comes from {contributors}." if contributors else "",
        f"It restores the constraints on {start_violations}." if start_violations and option.improvements else "",
        f"It leaves the constraints on {end_violations} violated." if end_violations else "",
        f"It is option {proposal.option_index + 1} of {len(proposal.option_predictions)}; CHOOSE offers the others."
        if len(proposal.option_predictions) > 1
        else "",
        note,
        f"It returns {', '.join(proposal.reversed_knobs)} to the hysteresis branch of `approach`, with an overshoot."
        if proposal.reversed_knobs
        else "",
        f"It moves {format_changes(proposal.start_setpoints, option.settings)}.",
    )
    return " ".join(filter(None, sentences))


def _format_interval(proposal: Proposal, name: str, label: str) -> str:
    if not (improvement := proposal.reported_improvements.get(name)):
        return ""
    if math.isnan(improvement.low):
        return f" ({label} {improvement.expected:.3g}, with an unknown uncertainty)"
    return f" ({label} {improvement.expected:.3g}, from {improvement.low:.3g} to {improvement.high:.3g})"


def make_result_entry(config: Config, proposal: Proposal, observed: Settings, subject: str) -> JournalEntry:
    """Return the journal entry that compares the `observed` outputs with the prediction of `proposal`.

    It states an improvement only for an objective that was also measured before the move.
    """
    start = proposal.start_measurements
    improvements = {
        name: objective.compute_cost(start[name]) - objective.compute_cost(observed[name])
        for name, objective in config.objectives.items()
        if name in observed and name in start
    }

    def format_outcome(name: str) -> str:
        if name not in improvements:
            expected = proposal.expected.mean[name]
            return f"{name} {observed[name]:.4g} (expected {expected:.4g}; no reading before the move)"
        change = format_changes(start, {name: observed[name]}, digits=4)
        return f"{change}, a gain of {improvements[name]:.3g}{_format_interval(proposal, name, 'promised')}"

    outcomes = "; ".join(format_outcome(name) for name in config.objectives if name in observed)
    details = {
        "settings": proposal.settings,
        "start": start,
        "measured": observed,
        "gains": improvements,
        "expected": proposal.expected.mean,
        "sigma": proposal.expected.reported_sigma,
        "promised": proposal.reported_improvements,
    }
    return JournalEntry(EntryKind.RESULT, f"{subject} measured {outcomes}.", proposal.id, details)
