"""`beamtwin machine` and `beamtwin check`."""

import math

import numpy as np
import toy_machine
from epics_harness import BEAMTWIN_COMMAND, wait_until


def test_virtual_machine_simulates_noise_drive_limits_and_slew(harness, run_cli):
    harness.start_machine("lebt")
    assert "problem" not in run_cli("check", "lebt", "--seconds", 1).stdout
    readback = harness.monitor("LEBT:Q2:RB")
    transmission = harness.monitor("LEBT:TRANSMISSION")
    wait_until(lambda: len(transmission) > 5)
    assert 98 < np.mean(transmission) < 102
    assert 0.05 < np.std(transmission) < 2

    assert not harness.put("LEBT:Q2:RB", 0)
    assert not harness.put("LEBT:Q2:SP", math.nan)
    assert harness.put("LEBT:Q2:SP", 3)
    assert harness.get("LEBT:Q2:SP") == 0  # the drive limit
    wait_until(lambda: abs(readback[-1]) < 0.02)
    assert sum(-7 < value < -0.3 for value in readback) >= 5
    wait_until(lambda: transmission[-1] < 50)

    harness.put("LEBT:PERMIT", 0)
    assert "warning  no permit now: LEBT:PERMIT is 0, not 1" in run_cli("check", "lebt", "--seconds", 1).stdout
    assert harness.stop_process("machine") == 0
    assert len(harness.read_log("machine").splitlines()) == 1


def test_check_reports_all_errors_and_warnings(toy_iocs, toy_model, run_cli):
    changes = {
        "inputs.a.readback": "TOY:A:TYPO",
        "inputs.a.units": "kA",
        "outputs.spot.measured": "TOY:SPOT.DESC",
    }
    toy_iocs.put("TOY:SOURCE", 10_000)
    toy_iocs.put("TOY:SPOT.DESC", "text")
    toy_iocs.put("TOY:B:SP.DRVH", 5)
    output = run_cli("check", toy_machine.write_config(toy_iocs.directory, toy_model, changes), fails=True).stdout
    for expected_text in (
        "inputs.a.units: the model is in A, not kA",
        "problem  TOY:A:TYPO is disconnected",
        "problem  TOY:SPOT.DESC is not a number",
        "warning  source is 10000, outside its range",
        "warning  b: the record's drive limits [0, 5]",
        "3 to fix",
    ):
        assert expected_text in output


def test_second_server_on_same_port_logs_warning(harness):
    harness.start_machine("lebt")
    harness.start_process(
        "second",
        [*BEAMTWIN_COMMAND, "machine", "lebt"],
        "machine",
        ready_text="Give each its own EPICS_CAS_SERVER_PORT",
    )
    assert "Another server" not in harness.read_log("machine")
