"""Build the journal entries for a move's intent and outcome. No I/O."""

from __future__ import annotations

from collections.abc import Mapping

from beamtwin.agent.control.commands import Command
from beamtwin.agent.control.knob_bounds import is_same_setpoint
from beamtwin.agent.control.messages import format_changes
from beamtwin.agent.control.persistent_state import PersistentState, has_moved
from beamtwin.agent.control.requests import Steps
from beamtwin.agent.snapshot import MachineSnapshot
from beamtwin.config.pvs import KnobResult, ProposalState
from beamtwin.storage.journal_entry import EntryKind, JournalEntry

from .ramp import Ramp, RampPlan, RampStopError

_RESULT_LABELS = {result: result.lower().replace("_", " ") for result in KnobResult}


def journal_intent(persistent_state: PersistentState, command: Command, proposal_id: int, plan: RampPlan) -> Steps[str]:
    """Journal the intent to execute `plan`, and return its message. No put may precede this write."""
    target = {name: plan.knobs[name].wrap_position(position) for name, position in plan.target.items()}
    start = {name: knob.setpoint for name, knob in plan.knobs.items()}
    message = f"{'Undoing' if plan.is_undo else 'Applying'} proposal {proposal_id}: {format_changes(start, target)}."
    measured = {name: measurement.value for name, measurement in plan.guard_baselines.items()}
    details = {"undo": plan.is_undo, "start": start, "target": target, "measured": measured}
    details["anchors"] = persistent_state.get_anchors(plan.knobs)
    yield from persistent_state.commit_entry(
        JournalEntry(EntryKind.INTENT, message, proposal_id, details, command.client)
    )
    return message


def make_outcome_entry(
    ramp: Ramp, plan: RampPlan, stop: RampStopError | None, results: Mapping[str, KnobResult]
) -> JournalEntry:
    """Return the outcome entry of `ramp`, given its `plan`, the `stop` that ended it if any, and `results` by knob."""
    end_setpoints = {name: knob_ramp.possible_setpoints for name, knob_ramp in ramp.knob_ramps.items()}
    changed_results = {name: result for name, result in results.items() if result != KnobResult.UNCHANGED}
    knob_summary = ", ".join(
        f"{name} {_RESULT_LABELS[result]} ({end_setpoints[name][0]:.6g})" for name, result in changed_results.items()
    )
    subject = f"{'The undo of proposal' if plan.is_undo else 'Proposal'} {ramp.proposal_id}"
    if stop:
        state = stop.state
        message = f"{subject} {stop.state.lower()}: {stop.reason}. {knob_summary}."
    elif plan.is_undo:
        state = ProposalState.IDLE
        message = f"Proposal {ramp.proposal_id} undone: {knob_summary}.{plan.note}"
    else:
        state = ProposalState.APPLIED
        message = f"{subject} applied: {knob_summary}.{plan.note}"
    was_rolled_back = (
        ramp.has_moved
        and not plan.is_undo
        and all(result == KnobResult.RETURNED for result in changed_results.values())
    )
    is_at_start = was_rolled_back or (plan.is_undo and not stop)
    is_unchanged = all(
        is_same_setpoint(knob.spec, value, knob.setpoint)
        for name, knob in plan.knobs.items()
        for value in end_setpoints[name]
    )
    is_undoable = ramp.has_moved and not (stop and is_unchanged)  # otherwise the previous move remains so
    details = {"state": state, "left": end_setpoints, "results": results, "moved": is_undoable, "back": is_at_start}
    details["unsent"] = ramp.unsent_steps
    details["resolutions"] = ramp.estimate_resolutions()
    return JournalEntry(EntryKind.OUTCOME, message, ramp.proposal_id, details)


def make_interrupted_entry(
    persistent_state: PersistentState, intent: JournalEntry, snapshot: MachineSnapshot
) -> JournalEntry:
    """Return the outcome entry for `intent`, a move during which the agent exited."""
    start = intent.details["start"]
    end_setpoints = {}
    for name, sent_values in persistent_state.last_setpoints.items():
        # Of the last two values sent, keep the one that matches the setpoint; otherwise both, newest first.
        matches = [value for value in sent_values if value == snapshot.setpoints.get(name)]
        end_setpoints[name] = [matches[0]] if matches else list(reversed(sent_values))
    has_any_moved = any(has_moved(values, start[name]) for name, values in end_setpoints.items())
    knob_summary = ", ".join(
        f"{name} is at {snapshot.setpoints[name]:.6g}"
        if name in snapshot.setpoints
        else f"{name} was last sent {end_setpoints[name][0]:.6g}"
        for name in intent.details["target"]
    )
    subject = "The undo of proposal" if intent.details["undo"] else "Proposal"
    message = f"{subject} {intent.proposal} was interrupted when the agent ended: {knob_summary}."
    message += f" UNDO {intent.proposal} ramps back." if has_any_moved else " Nothing had moved."
    results = dict.fromkeys(intent.details["target"], KnobResult.STOPPED)
    details = {
        "state": ProposalState.FAILED,
        "left": end_setpoints,
        "results": results,
        "moved": has_any_moved,
        "back": False,
    }
    return JournalEntry(EntryKind.OUTCOME, message, intent.proposal, details)
