"""Deadbands, wrong clocks, noise and hysteresis on a C IOC, as the agent and `beamtwin check` see them."""

import re
import time

import pytest
import toy_machine
from epics_harness import wait_until
from imperfect_machine import start_machines

from beamtwin.storage.observation_store import ObservationStore


def test_agent_observes_true_settings_despite_deadband_clocks_and_hysteresis(harness, epics_base, toy_model):
    (machine,) = start_machines(harness, "TOY:")
    machine.set_fault("readback", "deadbanded", 0.7)
    machine.set_fault("readback", "clock_skewed", "ahead", knob="a")
    machine.set_fault("diagnostic", "clock_skewed", "behind")
    toy_machine.start_agent(harness, toy_model, machine.config_changes | {"inputs.b.tune.approach": "below"})

    def read_observed_settings():
        return [row.values["b"] for row in ObservationStore(harness.directory / "state").read_observations()]

    harness.put("TOY:B:SP", 2.5)
    harness.put("TOY:A:SP", -0.5)
    wait_until(lambda: 2.5 in read_observed_settings(), message=lambda: harness.message)
    assert harness.get("TWIN:INPUT:B") == 2.5
    prediction = harness.get("TWIN:PRED:SPOT")
    assert prediction == pytest.approx(machine.read_truth().spot, abs=0.05)
    assert prediction.timestamp == pytest.approx(time.time(), abs=30)

    harness.put("TOY:B:SP", 2.2)
    harness.wait_for_value("TWIN:TRUST", "SUSPECT")
    assert "b is on the wrong hysteresis branch" in harness.message
    assert set(read_observed_settings()) <= {2, 2.5}


def test_check_reports_signal_statistics_and_names_faults(harness, epics_base, toy_model, run_cli):
    (machine,) = start_machines(harness, "TOY:")
    machine.set_fault("readback", "noisy", 0.1)
    machine.set_fault("readback", "deadbanded", 0.25, knob="a")
    machine.set_fault("diagnostic", "clock_skewed", "behind")
    machine.set_fault("diagnostic", "saturated", 1.2)
    machine.set_fault("guard", "stopped")
    harness.put("TOY:SOURCE.SCAN", ".1 second")
    harness.put("TOY:SOURCE.DISV", 0)
    config_path = toy_machine.write_config(harness.directory, toy_model, machine.config_changes)
    output = run_cli("check", config_path, "--seconds", 4).stdout
    statistics = re.search(r"TOY:B:RB: (\S+) Hz, noise (\S+), clock offset (\S+) s, deadband (\S+)", output)
    rate, noise, clock_offset, deadband = map(float, statistics.groups())
    assert rate == pytest.approx(10, rel=0.3)
    assert noise == pytest.approx(0.1, rel=0.6)
    assert (clock_offset, deadband) == pytest.approx((0, 0), abs=0.5)
    for pattern in (
        r"TOY:A:RB: .* deadband 0.25",
        r"warning  TOY:A:RB has a monitor deadband",
        r"warning  b is noisy",
        r"warning  TOY:SOURCE has stopped: its SCAN is 0.1 s",
        r"warning  TOY:SPOT: its clock is 4\d s behind",
        r"warning  spot: TOY:SPOT processes, but its value does not change",
        r"warning  spot measures 1.2, where the model predicts 2\.[2-7]",
        r"warning  loss: TOY:LOSS did not update in 4 s.*`static: true`",
    ):
        assert re.search(pattern, output), output
    assert "warning  TOY:PERMIT" not in output
