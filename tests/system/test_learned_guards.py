"""A guard with `model: false` is learned from its readings, against EPICS base's C IOC."""

import pytest
import toy_machine
from imperfect_machine import start_machines

pytestmark = pytest.mark.usefixtures("epics_base")

MAX_LOSS = 1.0
WALL_POSITION = 2.6  # of knob b, which starts at 2 and has its optimum at 6


def accept_proposal(harness):
    """Propose and accept. Return the proposal's message and the move's final state."""
    proposal_id = harness.propose()
    message = harness.message
    assert harness.put("TWIN:ACCEPT", proposal_id), harness.message
    return message, harness.wait_for_outcome()


def test_violated_guard_is_restored_and_avoided_after_restart(harness, toy_model):
    (machine,) = start_machines(harness, "TOY:", has_clocks=False)
    machine.set_loss(base=0, slope=40, onset=WALL_POSITION)
    changes = machine.config_changes | {"inputs.a.tune": None, "inputs.b.tune.ramp_rate": 2}
    toy_machine.start_agent(harness, toy_model, changes)

    states = []
    while "ABORTED" not in states:
        assert len(states) < 4, states
        states.append(accept_proposal(harness)[1])
    assert machine.read_truth().loss > MAX_LOSS

    message, state = accept_proposal(harness)
    assert "The guard on loss is violated" in message
    assert state == "APPLIED", harness.message
    assert machine.read_truth().loss <= MAX_LOSS
    returned_position = machine.read_truth().b

    harness.stop_process("agent")
    toy_machine.start_agent(harness, toy_model, changes)
    message, state = accept_proposal(harness)
    assert "guard on loss" in message
    assert returned_position < machine.read_truth().b < returned_position + 1  # unguarded, it would move by 2
    # The positions at which the ramps were sampled decide between a move with the margin and a labelled trial.
    if "tests a new direction" not in message:
        assert state == "APPLIED", harness.message
        assert machine.read_truth().loss <= MAX_LOSS
    assert "Traceback" not in harness.read_log("agent")
