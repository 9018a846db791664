"""The transitions of the calibrator's fit state."""

import pytest

from beamtwin.agent.observation.fit_state import FitState, FitStateMachine

EVENTS = {
    "restore": lambda machine: machine.restart(has_unfitted_points=True),
    "reset": lambda machine: machine.restart(has_unfitted_points=False),
    "measure": FitStateMachine.handle_first_measurement,
    "fit": lambda machine: machine.handle_success(is_refit_requested=False),
    "fit_stale": lambda machine: machine.handle_success(is_refit_requested=True),
    "fail": lambda machine: machine.handle_failure("crashed"),
    "skip": FitStateMachine.handle_no_points,
}
RESTORING_REASON = "the calibration is being restored"
FAILURE_REASON = "the calibration cannot be fitted"


@pytest.mark.parametrize(
    ("events", "state", "is_pending", "unfitted_reason"),
    [
        ("restore", FitState.RESTORING, True, RESTORING_REASON),
        ("restore fit", FitState.CURRENT, False, None),
        ("restore fail", FitState.FAILED_OUTDATED, False, FAILURE_REASON),
        ("measure", FitState.OUTDATED, True, None),
        ("measure skip", FitState.CURRENT, False, None),
        ("measure fit_stale", FitState.OUTDATED, True, None),
        ("fit_stale", FitState.CURRENT, False, None),
        ("fail measure", FitState.FAILED_OUTDATED, False, FAILURE_REASON),
        ("fail measure skip", FitState.FAILED, False, FAILURE_REASON),
        ("fail measure fit", FitState.CURRENT, False, None),
        ("measure fail reset", FitState.CURRENT, False, None),
    ],
)
def test_events_lead_to_expected_state(events, state, is_pending, unfitted_reason):
    machine = FitStateMachine()
    for event in events.split():
        EVENTS[event](machine)
    assert (machine.state, machine.is_pending, machine.unfitted_reason) == (state, is_pending, unfitted_reason)
