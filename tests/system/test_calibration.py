"""Calibration, contexts, drift and runs through real PVs."""

import math
import sqlite3
from contextlib import closing

import pytest
import toy_machine
from epics_harness import wait_until

# SCREEN reads the spot at 10 Hz with 1 % noise. The supply of b has a gain error that the model lacks.
DATABASE = (
    toy_machine.DATABASE
    + toy_machine.PERMIT_DATABASE
    + """
record(ao, "TOY:GAIN") { field(VAL, 1.3) field(PINI, YES) }
record(stringout, "TOY:SPECIES") { field(VAL, "argon") field(PINI, YES) }
record(calc, "TOY:SCREEN") {
    field(SCAN, ".1 second") field(INPA, "TOY:A:RB") field(INPB, "TOY:B:RB") field(INPC, "TOY:GAIN")
    field(CALC, "(1+(A-0.3)**2+((B*C-6)/5)**2)*(0.983+0.034*RNDM)")
}
"""
)
CONFIG_CHANGES = {
    "outputs.spot.measured": "TOY:SCREEN",
    "context": "TOY:SPECIES",
    "safety.runs": {"reach": 3},
    "inputs.a.tune.ramp_rate": 5,
    "inputs.b.tune.ramp_rate": 20,
}


def compute_true_spot(harness):
    """Return the noise-free spot size at the IOC's current readbacks and gain."""
    return toy_machine.compute_spot(harness.get("TOY:A:RB"), harness.get("TOY:GAIN") * harness.get("TOY:B:RB"))


def test_run_tunes_miscalibrated_machine_and_calibration_survives_restart(harness, epics_base, toy_model):
    harness.start_soft_ioc(DATABASE)
    config = toy_machine.write_config(harness.directory, toy_model, CONFIG_CHANGES)
    harness.start_agent(config)
    assert harness.put("TWIN:PROPOSE:RUN", 7)
    assert harness.wait_for_outcome() == "READY", harness.message
    proposal_values = [harness.get(f"TWIN:PROPOSAL:{name}") for name in ("KIND", "MOVES", "LOW:B", "HIGH:B")]
    assert proposal_values == ["RUN", 7, 0, 8]
    assert harness.put("TWIN:ACCEPT", 1)
    assert harness.wait_for_outcome() == "APPLIED", harness.message
    assert compute_true_spot(harness) < 1.03
    assert harness.put("TWIN:UNDO", 1)
    assert harness.wait_for_outcome() == "IDLE"
    assert (harness.get("TOY:A:SP"), harness.get("TOY:B:SP")) == tuple(toy_machine.START_SETTINGS.values())

    def is_calibrated():
        return harness.get("TWIN:PRED:SPOT") == pytest.approx(compute_true_spot(harness), rel=0.015)

    wait_until(is_calibrated)
    assert harness.get("TWIN:PRED:SPOT:RAW") == pytest.approx(
        toy_machine.compute_spot(**toy_machine.START_SETTINGS), rel=0.01
    )
    assert harness.get("TWIN:CAL:GAIN:B") > 1.02
    harness.propose()
    harness.put("TOY:SPECIES", "xenon")
    harness.wait_for_value("TWIN:PROPOSAL:STATE", "EXPIRED")
    assert harness.get("TWIN:CAL:VISITS") <= 1

    harness.stop_process("agent")
    harness.put("TOY:SPECIES", "argon")
    harness.start_agent(config)
    wait_until(lambda: harness.get("TWIN:CAL:VISITS") > 2 and is_calibrated())
    point_count = harness.get("TWIN:CAL:VISITS")
    harness.put("TOY:GAIN", 1.0)
    wait_until(lambda: harness.get("TWIN:TRUST") == "DRIFTED" or is_calibrated())
    assert harness.put("TWIN:CAL:RESET", 1)
    assert harness.get("TWIN:CAL:VISITS") <= 1 < point_count


def test_agent_without_model_records_calibrates_and_probes(harness, epics_base, run_cli):
    harness.start_soft_ioc(DATABASE)
    (harness.directory / "toy.yaml").write_text(toy_machine.format_config(CONFIG_CHANGES))
    harness.start_agent("toy.yaml")
    assert harness.get("TWIN:MODEL") == "none"
    proposal_id = harness.propose()
    assert harness.get("TWIN:PROPOSAL:KIND") == "PROBE"
    assert "Steps are halved, since there is no model." in harness.message
    assert harness.get("TWIN:TRUST") == "OK"
    assert "trust" not in harness.message
    assert harness.get("TWIN:PRED:SPOT") == pytest.approx(compute_true_spot(harness), rel=0.03)
    assert math.isnan(harness.get("TWIN:PRED:SPOT:RAW"))
    assert 0 < abs(harness.get("TWIN:PROPOSAL:SET:B") - toy_machine.START_SETTINGS["b"]) <= 1
    harness.put("TWIN:ACCEPT", proposal_id)
    harness.wait_for_message("measured spot")
    assert "(promised" in run_cli("history", "toy.yaml").stdout
    with closing(sqlite3.connect(harness.directory / "state" / "observations.sqlite")) as connection:
        assert connection.execute("SELECT context FROM observations").fetchall() == [("TOY:SPECIES = 'argon'",)] * 2
