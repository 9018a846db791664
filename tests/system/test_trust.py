"""Alarms for diagnostics that fail quietly, through the PVs of a C IOC. One agent serves all tests."""

import pytest
import toy_machine
from epics_harness import EpicsHarness, wait_until
from imperfect_machine import start_machines

from beamtwin import load_model
from beamtwin.storage.observation_store import ObservationStore
from beamtwin.surrogate.model import Model

MINOR_SEVERITY = 1
SPOT_LIMIT = 2.5  # a physical limit, just above the spot at the start settings


@pytest.fixture(scope="module")
def running_machine(loopback_network, epics_base, toy_model, tmp_path_factory):
    """Yield an `ImperfectMachine` whose agent's model has training rows that accumulate at `SPOT_LIMIT`."""
    with EpicsHarness(loopback_network, tmp_path_factory.mktemp("trust")) as harness:
        model = load_model(toy_model, "cpu")
        model.network.upper_bound[0] = SPOT_LIMIT
        sample = {**model.sample, "spot": model.sample["spot"].clip(max=SPOT_LIMIT)}
        Model(model.manifest, model.network, sample).save(harness.directory / "model")
        (machine,) = start_machines(harness, "TOY:", has_clocks=False)
        toy_machine.start_agent(harness, harness.directory / "model", machine.config_changes)
        yield machine
        assert "Traceback" not in harness.read_log("agent")


@pytest.fixture
def machine(running_machine):
    """Return the machine without faults, at its start settings, with a new calibration."""
    harness = running_machine.harness
    for restore in (running_machine.clear_faults, running_machine.reset):
        restore()
        wait_until(lambda: harness.get("TWIN:MEAS:SPOT") == pytest.approx(running_machine.read_truth().spot))
        harness.wait_for_heartbeat(0.3)  # the trust monitor has then seen a stuck reading change
    assert harness.put("TWIN:CAL:RESET", 1)
    wait_until(lambda: harness.get("TWIN:CAL:VISITS") > 0, 120)
    harness.wait_for_value("TWIN:TRUST", "OK")
    return running_machine


def wait_for_alarm(harness, state, expected_text):
    """Wait until TRUST is `state`, with `expected_text` in MESSAGE and an alarm on the prediction."""
    harness.wait_for_value("TWIN:TRUST", state)
    harness.wait_for_message(expected_text)
    assert harness.get("TWIN:PRED:SPOT").severity == MINOR_SEVERITY


def test_beam_loss_sets_no_beam(machine):
    machine.set_beam(False)
    wait_for_alarm(machine.harness, "NO_BEAM", "spot reads near zero")


def test_contradicting_measurement_raises_alarm_without_observations(machine):
    machine.set_permit(False)
    machine.harness.wait_for_value("TWIN:PERMITTED", 0)
    machine.set_fault("diagnostic", "gain", 0.7)
    wait_for_alarm(machine.harness, "SUSPECT", "the measurement of spot contradicts its prediction")
    wait_until(lambda: machine.harness.get("TWIN:PRED:SPOT:SIGMA") > 0.6)


def test_diagnostic_that_reads_high_keeps_physical_limit(machine):
    machine.set_fault("diagnostic", "gain", 1.15)
    wait_for_alarm(machine.harness, "SUSPECT", "scale is suspect")
    assert machine.harness.get("TWIN:PRED:SPOT") <= SPOT_LIMIT
    wait_until(lambda: machine.harness.get("TWIN:PRED:SPOT:SIGMA") > 0.3)


@pytest.mark.parametrize(("fault", "stuck_value"), [("frozen", 2.45), ("saturated", 1.2)])
def test_unresponsive_diagnostic_is_retracted_and_refuses_proposals(machine, fault, stuck_value):
    harness = machine.harness
    store = ObservationStore(harness.directory / "state")
    machine.set_fault("diagnostic", fault)
    wait_until(lambda: harness.get("TWIN:MEAS:SPOT") == pytest.approx(stuck_value))
    stuck_time = harness.get("TWIN:HEARTBEAT").timestamp
    harness.wait_for_heartbeat(0.6)  # the agent has then paired the reading with steady settings
    harness.put("TOY:A:SP", -0.1)
    wait_for_alarm(harness, "SUSPECT", f"TOY:SPOT stayed at exactly {stuck_value}")
    harness.put("TWIN:PROPOSE", 1)
    harness.wait_for_message("tuning resumes when its reading changes")
    harness.wait_for_heartbeat(2)
    assert harness.get("TWIN:PRED:SPOT") == pytest.approx(machine.read_truth().spot, rel=0.02)
    spots = [row.values.get("spot") for row in store.read_observations() if row.time > stuck_time]
    assert pytest.approx(stuck_value) not in spots
