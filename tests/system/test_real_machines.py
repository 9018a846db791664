"""The config keys for real hardware, tested with the example configs, an imperfect virtual machine and C IOCs."""

import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy_machine
import yaml
from epics_harness import wait_until

from beamtwin.config.load import load_config
from beamtwin.config.measurements import INVALID_SEVERITY

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
QUADRUPOLES = [f"QUAD:LTUH:{unit_number}" for unit_number in (620, 640, 660, 680)]
LCLS_START = np.array([-33.0, 37, -52, 40])
LCLS_OPTIMUM = np.array([-33.0, 42, -57, 40])

# Each BACT slews to its BCTRL at 1 kG/s.
LCLS_DATABASE = """
record(ao, "EVNT:SYS0:1:LCLSBEAMRATE") { field(VAL, 120) field(PINI, YES) }
record(waveform, "GDET:FEE1:361:ENRCHSTCUHBR") {
    field(FTVL, DOUBLE) field(NELM, 120) field(SCAN, "1 second")
}
record(waveform, "CBLM:UNDH:1375:I1_LOSSHSTBR") {
    field(FTVL, DOUBLE) field(NELM, 120) field(SCAN, ".1 second")
}
""" + "".join(
    f"""
record(ao, "{name}:BCTRL") {{ field(VAL, {start}) field(PINI, YES) }}
record(calc, "{name}:BACT") {{
    field(VAL, {start}) field(INPA, "{name}:BCTRL") field(SCAN, ".1 second") field(PINI, YES)
    field(CALC, "VAL+MAX(-0.1,MIN(0.1,A-VAL))")
}}
"""
    for name, start in zip(QUADRUPOLES, LCLS_START, strict=True)
)


def read_quadrupoles(harness, suffix="BCTRL"):
    """Return the value [quadrupoles] of each quadrupole's PV that ends in `suffix`."""
    return np.array([harness.get(f"{name}:{suffix}") for name in QUADRUPOLES])


def test_lcls_example_tunes_self_ramping_supplies(harness, epics_base, run_cli):
    content = yaml.safe_load((EXAMPLES_DIRECTORY / "lcls_quadrupoles.yaml").read_text())
    # the simulated gas detector is independent of the magnets
    content["safety"]["settle"] = 0.1
    content["calibrate"] = False
    (harness.directory / "lcls.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    low, high = np.array([spec["range"] for spec in content["inputs"].values()]).T
    rows = np.random.default_rng(0).uniform(low, high, (2500, 4))
    table = pd.DataFrame(rows, columns=[f"{name}:BCTRL" for name in QUADRUPOLES])
    table.assign(pulse_intensity_p80=2 * np.exp(-(((rows - LCLS_OPTIMUM) / 8) ** 2).sum(1))).to_csv(
        harness.directory / "runs.csv"
    )
    run_cli("train", "lcls.yaml", "--data", "runs.csv", "--out", "lcls-model", "--recipe", "quick")
    harness.start_soft_ioc(LCLS_DATABASE)
    harness.put("GDET:FEE1:361:ENRCHSTCUHBR", np.linspace(0, 1, 101))
    harness.put("CBLM:UNDH:1375:I1_LOSSHSTBR", [-1.0, -3.0])
    assert "pulse_energy measures 0.8 mJ" in run_cli("check", "lcls.yaml", "--seconds", 1).stdout
    harness.start_agent("lcls.yaml")
    wait_until(lambda: harness.get("TWIN:MEAS:PULSE_ENERGY") == pytest.approx(0.8))
    assert harness.get("TWIN:MEAS:UNDULATOR_LOSS") == 2

    pulse_energies = iter(np.arange(0.81, 1, 0.01))

    def start_move():
        pulse_energy = next(pulse_energies)  # a reading that never changed would count as stuck
        harness.put("GDET:FEE1:361:ENRCHSTCUHBR", np.full(101, pulse_energy))
        harness.wait_for_value("TWIN:MEAS:PULSE_ENERGY", pytest.approx(pulse_energy))
        harness.wait_for_heartbeat(0.2)
        start = harness.get(f"{QUADRUPOLES[1]}:BACT")
        proposal_id = harness.propose()
        assert harness.put("TWIN:ACCEPT", proposal_id), harness.message
        wait_until(lambda: harness.get(f"{QUADRUPOLES[1]}:BACT") > start + 0.15)
        return proposal_id

    proposal_id = start_move()
    assert read_quadrupoles(harness)[1] < 38  # the guard divides the move into stages
    harness.put("TWIN:ABORT", 1)
    assert harness.wait_for_outcome() == "ABORTED"
    wait_until(lambda: read_quadrupoles(harness, "BACT")[1] == read_quadrupoles(harness)[1])
    assert 37.1 < read_quadrupoles(harness)[1] < 37.9
    assert harness.put("TWIN:UNDO", proposal_id)
    assert harness.wait_for_outcome() == "IDLE"

    for _ in range(5):  # steps are halved while the simulated detector contradicts the model
        if read_quadrupoles(harness)[1] > LCLS_START[1] + 2.3:
            break
        start_move()
        assert harness.wait_for_outcome() == "APPLIED", harness.message
    assert (read_quadrupoles(harness) - LCLS_START)[1:3] == pytest.approx([2.4, -2.4])  # limited by `window`

    # The trip comes last, because later proposals would avoid the settings at which it occurred.
    for name, value in zip(QUADRUPOLES, LCLS_START, strict=True):
        harness.put(f"{name}:BCTRL", value)
    wait_until(lambda: read_quadrupoles(harness, "BACT") == pytest.approx(LCLS_START))
    start_move()
    harness.put("CBLM:UNDH:1375:I1_LOSSHSTBR", [-40.0, -50.0])
    assert harness.wait_for_outcome() == "ABORTED"
    assert "undulator_loss went from 2 to 45" in harness.message
    assert harness.get("TWIN:PROPOSAL:RESULT:Q640") == "RETURNED"
    assert list(read_quadrupoles(harness)) == list(LCLS_START)

    harness.put("EVNT:SYS0:1:LCLSBEAMRATE", 0)
    wait_until(lambda: harness.get("TWIN:MEAS:PULSE_ENERGY").severity == INVALID_SEVERITY)


def test_front_end_example_tunes_machine_with_errors_lag_and_hysteresis(harness):
    path = EXAMPLES_DIRECTORY / "frib_front_end.yaml"
    knobs = {name: spec for name, spec in load_config(path).inputs.items() if spec.tune}
    harness.start_machine(path, "--detuned", "--errors", 3, "--lag", 0.15, "--hysteresis", 1)
    harness.start_agent(path, "--state", "state")
    harness.wait_for_value("TWIN:TRUST", "OK")
    initial_transmission = wait_until(lambda: (value := harness.get("TWIN:MEAS:TRANSMISSION")).severity == 0 and value)
    updates_by_knob = {name: harness.monitor(spec.setpoint) for name, spec in knobs.items()}
    assert harness.put("TWIN:ACCEPT", harness.propose())
    assert harness.wait_for_outcome() == "APPLIED", harness.message
    wait_until(lambda: harness.get("TWIN:MEAS:TRANSMISSION") > initial_transmission + 15)
    moved_updates = [updates for updates in updates_by_knob.values() if len(updates) > 1]
    assert any(updates[-1] < updates[0] for updates in moved_updates)
    assert all(updates[-1] > updates[-2] for updates in moved_updates)  # each knob approaches from below

    proposal_id = int(harness.get("TWIN:UNDO:ID"))
    assert harness.put("TWIN:UNDO", proposal_id)
    harness.put("FE_LEBT:DOOR_RSTS", 1)
    assert harness.wait_for_outcome() == "ABORTED"
    harness.put("FE_LEBT:DOOR_RSTS", 0)
    assert harness.put("TWIN:UNDO", proposal_id), harness.message
    harness.send_signal("machine", signal.SIGSTOP)
    assert harness.wait_for_outcome() in ("ABORTED", "FAILED")
    harness.send_signal("machine", signal.SIGCONT)
    harness.put("FE_LEBT:FC_D0800:IN_RSTS", 0)
    wait_until(lambda: harness.get("TWIN:PRED:TRANSMISSION:RESIDUAL").severity == INVALID_SEVERITY)


def test_periodic_knob_is_predicted_and_ramped_across_wrap(harness, epics_base, run_cli):
    (harness.directory / "rf.yaml").write_text("""
        inputs:
          phase:
            {range: [-180, 180], period: 360, setpoint: "RF:SP", readback: "RF:RB",
             tune: {limits: [-180, 180], max_step: 40, ramp_rate: 100}}
        outputs: {gain: }
        objectives: {gain: maximize}
        safety: {operators: [{host: localhost}], settle: 0}
    """)
    phases = np.linspace(-180, 180, 2500)
    pd.DataFrame({"phase": phases, "gain": np.cos(np.radians(phases + 140))}).to_parquet(
        harness.directory / "scan.parquet"
    )
    run_cli("train", "rf.yaml", "--data", "scan.parquet", "--out", "model", "--recipe", "quick")
    harness.start_soft_ioc("""
        record(ao, "RF:SP") {
            field(VAL, 160) field(DRVL, -180) field(DRVH, 180) field(PINI, YES) field(FLNK, "RF:RB")
        }
        record(calc, "RF:RB") { field(INPA, "RF:SP") field(CALC, "A<0?A+360:A") }
    """)
    harness.start_agent("rf.yaml")
    updates = harness.monitor("RF:SP")
    assert harness.put("TWIN:ACCEPT", harness.propose())
    assert harness.wait_for_outcome() == "APPLIED", harness.message
    assert updates[-1] == pytest.approx(-160)
    assert harness.get("RF:RB") == pytest.approx(200)
    assert harness.get("TWIN:TRUST") == "OK"
    assert min(map(abs, updates)) >= 159.99
    assert harness.get("TWIN:PRED:GAIN") == pytest.approx(np.cos(np.radians(20)), abs=0.02)


def test_agent_monitors_and_writes_over_pv_access(harness, epics_base_pva, toy_model):
    harness.start_soft_ioc(toy_machine.DATABASE + toy_machine.PERMIT_DATABASE, program="softIocPVA")
    path = toy_machine.write_config(harness.directory, toy_model)
    path.write_text(path.read_text().replace("TOY:", "pva://TOY:"))
    harness.start_agent(path)
    harness.wait_for_value("TWIN:TRUST", "OK")
    assert harness.get("TWIN:PRED:SPOT").raw_stamp == max(
        harness.get(f"TOY:{pv}").raw_stamp for pv in ("A:RB", "B:RB", "SOURCE")
    )
    harness.put("TOY:A:SP.DRVH", -0.4)
    proposal_id = harness.propose()
    harness.put("TOY:PERMIT", 0)
    assert not harness.put("TWIN:ACCEPT", proposal_id)
    harness.put("TOY:PERMIT", 1)
    assert harness.put("TWIN:ACCEPT", proposal_id)
    assert harness.wait_for_outcome() == "APPLIED", harness.message
    assert (harness.get("TOY:A:SP"), harness.get("TOY:B:SP")) == (-0.4, pytest.approx(4))
    harness.send_signal("machine", signal.SIGSTOP)
    harness.wait_for_value("TWIN:TRUST", "NO_DATA", timeout=15)
    harness.send_signal("machine", signal.SIGCONT)
    harness.wait_for_value("TWIN:TRUST", "OK")
    assert harness.stop_process("agent") == 0
