"""Moves and undos on imperfect records of a C IOC. One agent serves the whole file."""

from itertools import pairwise

import pytest
import toy_machine
from epics_harness import EpicsHarness, wait_until
from imperfect_machine import ImperfectMachine, format_machine_database, format_permit_database
from toy_machine import START_SETTINGS

CONFIG_CHANGES = {
    "context": "TOY:SPECIES",
    "constraints.halo": {"max": 5},
    "inputs.a.tune.timeout": 30,
    "inputs.a.tune.ramp_rate": 1,
    "inputs.b.tune.timeout": 30,
}
SPECIES_RECORD = 'record(longout, "TOY:SPECIES") { field(VAL, 1) field(PINI, YES) }'
MINOR_SEVERITY = 1


@pytest.fixture(scope="module")
def shared_machine(loopback_network, epics_base, toy_model, tmp_path_factory):
    """Yield the imperfect machine, with one agent."""
    with EpicsHarness(loopback_network, tmp_path_factory.mktemp("ramp_equipment")) as harness:
        harness.start_soft_ioc(format_machine_database("TOY:") + format_permit_database("TOY:") + SPECIES_RECORD)
        machine = ImperfectMachine(harness)
        toy_machine.start_agent(harness, toy_model, machine.config_changes | CONFIG_CHANGES)
        yield machine
        assert "Traceback" not in harness.read_log("agent")


@pytest.fixture
def machine(shared_machine):
    """Return the shared machine at its start settings, with no fault and no ramp."""
    shared_machine.harness.put("TWIN:ABORT", 1)
    shared_machine.harness.wait_for_outcome()
    shared_machine.reset()
    return shared_machine


def accept_move(harness, expected_state="APPLIED"):
    """Propose and accept a move, assert that it ends in `expected_state`, and return its ID."""
    proposal_id = harness.propose()
    assert harness.put("TWIN:ACCEPT", proposal_id), harness.message
    assert harness.wait_for_outcome() == expected_state, harness.message
    return proposal_id


def undo_move(machine, proposal_id):
    """Undo the move `proposal_id`, and assert that the machine is back at its start settings."""
    assert machine.harness.put("TWIN:UNDO", proposal_id), machine.harness.message
    assert machine.harness.wait_for_outcome() == "IDLE", machine.harness.message
    assert machine.read_truth()[:2] == pytest.approx(tuple(START_SETTINGS.values()))


def assert_undo_refused(harness, proposal_id, expected_text):
    """Assert that undoing `proposal_id` is refused with `expected_text`."""
    assert not harness.put("TWIN:UNDO", proposal_id)
    assert expected_text in harness.message


def test_undo_is_refused_for_context_predicted_constraint_and_trim(machine):
    harness = machine.harness
    proposal_id = accept_move(harness)
    harness.put("TOY:SPECIES", 2)
    harness.wait_for_heartbeat(0)
    assert_undo_refused(harness, proposal_id, "but the context is now")
    harness.put("TOY:SPECIES", 1)
    harness.wait_for_heartbeat(0)

    assert harness.put("TWIN:MIN:HALO", 0)  # the halo is -0.4 at the start, and 0.3 after a full step
    assert_undo_refused(harness, proposal_id, "below its min of 0")
    assert harness.put("TWIN:RESTORE", proposal_id)
    assert harness.wait_for_outcome() == "READY"
    assert harness.message.startswith("WARNING: this move would violate a constraint: halo")
    assert harness.get("TWIN:PROPOSAL:KIND") == "OVERRIDE"
    assert harness.get("TWIN:PROPOSAL:PRED:HALO").severity == MINOR_SEVERITY

    harness.put("TOY:B:SP", harness.get("TOY:B:SP") + 1e-4)
    harness.wait_for_value("TWIN:PROPOSAL:STATE", "EXPIRED")
    assert harness.put("TWIN:MIN:HALO", -5)
    assert_undo_refused(harness, proposal_id, "b has moved since")


def test_rounding_setpoint_moves_undoes_and_detects_external_put(machine):
    harness = machine.harness
    machine.set_fault("setpoint", "quantised")
    undo_move(machine, accept_move(harness))
    machine.set_fault("setpoint", "slow", 0.1, knob="a")  # so that the ramp outlasts a delay of this test
    toy_machine.start_ramp(harness)
    harness.put("TOY:B:SP", 1.8)
    assert harness.wait_for_outcome() == "ABORTED"
    assert "another client moved b" in harness.message


def test_quantised_and_slow_readbacks_move_and_undo(machine):
    machine.set_fault("readback", "quantised", 0.2, knob="a")
    for setpoint in (0.03, -0.17, -0.37, START_SETTINGS["a"]):  # replaces the exact readbacks of other tests
        machine.harness.put("TOY:A:SP", setpoint)
        machine.harness.wait_for_value("TOY:A:RB", pytest.approx(round(setpoint / 0.2) * 0.2))
    machine.set_fault("readback", "slow", "1 second")
    undo_move(machine, accept_move(machine.harness))


def test_slow_put_is_aborted_and_undone(machine):
    harness = machine.harness
    machine.set_fault("setpoint", "slow_put")
    proposal_id = harness.propose()
    assert harness.put("TWIN:ACCEPT", proposal_id), harness.message
    wait_until(lambda: harness.get("TOY:B:SP") > machine.read_truth().b)
    harness.put("TWIN:ABORT", 1)
    assert harness.wait_for_outcome() == "ABORTED", harness.message
    undo_move(machine, proposal_id)


def test_slow_guard_paces_ramp_and_stops_it_near_limit(machine):
    harness = machine.harness
    machine.set_fault("guard", "slow", "1 second")
    machine.set_loss(slope=1.5, onset=START_SETTINGS["b"] + 0.3)
    machine.set_fields({"LOSS.MDEL": -1})
    readings = harness.monitor("TOY:LOSS")
    setpoints = harness.monitor("TOY:B:SP")
    wait_until(lambda: len(readings) > 3)  # the agent has then seen the new scan period
    accept_move(harness, "ABORTED")
    assert "loss went from" in harness.message
    assert 1 < machine.read_truth().loss < 1.6  # it would be 2.75 at the target
    positions = [max(value for value in setpoints if value.timestamp <= reading.timestamp) for reading in readings[1:]]
    assert max(end - start for start, end in pairwise([START_SETTINGS["b"], *positions])) <= 0.4 + 1e-6


def test_stopped_guard_fails_move_but_allows_undo(machine):
    harness = machine.harness
    proposal_id = harness.propose()
    machine.set_fault("guard", "stopped")
    assert harness.put("TWIN:ACCEPT", proposal_id), harness.message
    assert harness.wait_for_outcome() == "FAILED"
    assert "TOY:LOSS" in harness.message
    assert machine.read_truth().b <= START_SETTINGS["b"] + 0.4 + 1e-6
    undo_move(machine, proposal_id)


def test_proposal_reports_client_that_keeps_reversing_moves(machine):
    """The fixture reversed the moves of the previous tests, if they ran."""
    harness = machine.harness
    for _ in range(2):
        harness.propose()
        if "another client keeps moving" not in harness.message:
            accept_move(harness)
            machine.reset()
    harness.propose()
    assert "another client keeps moving a, b back" in harness.message
