"""TRUST on the built-in machines, whose models have several outputs, physical limits and wide sigmas."""

from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
from simulated_machine import SimulatedMachine
from simulated_twin import start_twin

from beamtwin import load_model
from beamtwin.agent.observation.diagnostic import Diagnostic
from beamtwin.agent.observation.level_evidence import LevelEvidence
from beamtwin.config.load import load_config
from beamtwin.training.data.observations import load_observations

DETUNED_RFQ = {"solenoid1": 196.0}
get_model = cache(lambda kind: load_model(kind, "cpu"))


@pytest.fixture
def start():
    """Return a function that starts an agent on a built-in machine, whose truth is its model."""
    with ExitStack() as stack:

        def start_agent(kind, settings=(), **options):
            config = load_config(kind)
            machine = SimulatedMachine(config, get_model(kind).predict, settings, **options)
            return machine, stack.enter_context(start_twin(config, get_model(kind), machine.records))

        yield start_agent


def list_stored_transmissions(twin):
    """Return the transmissions in the rows that retraining reads."""
    values = load_observations(twin.config).outputs[:, 0]
    return values[np.isfinite(values)]


def test_run_ends_when_noisy_diagnostic_is_stuck(start):
    machine, twin = start("rfq", DETUNED_RFQ)
    start_value = machine.true_outputs["transmission"]
    machine.distortions["transmission"] = lambda _: machine.rng.normal(start_value, 0.3)
    twin.wait(5)
    assert twin.put("PROPOSE:RUN", 10) == "READY"
    twin.put("ACCEPT", twin.values["PROPOSAL:ID"])
    assert twin.values["PROPOSAL:DONE"] <= 5
    assert twin.values["TRUST"] == "SUSPECT"
    assert twin.put("PROPOSE", 1) == "FAILED"
    assert "RFQ:TRANSMISSION stayed near" in twin.values["MESSAGE"]
    assert not len(list_stored_transmissions(twin))


def test_one_ignored_move_lowers_trust_until_noisy_reading_changes(start):
    machine, twin = start("rfq", DETUNED_RFQ)
    start_value = machine.true_outputs["transmission"]
    machine.distortions["transmission"] = lambda _: machine.rng.normal(start_value, 0.3)
    twin.wait(4)
    machine.write_setpoints(solenoid1=214)
    twin.wait(4)
    assert twin.values["TRUST"] == "SUSPECT"
    error = twin.values["PRED:TRANSMISSION"] - machine.true_outputs["transmission"]
    assert abs(error) < 3 * twin.values["PRED:TRANSMISSION:SIGMA"]
    machine.distortions.clear()
    twin.wait_for_trust("OK", 30)


def test_round_reading_is_no_evidence_of_coarse_steps_after_several_moves(start):
    machine, twin = start("rfq")
    machine.distortions["transmission"] = lambda value: min(value, 60.0)
    start_value = machine.true_outputs["transmission"]
    twin.wait(3)
    for current in (208.0, 207.5, 207.0):
        machine.write_setpoints(solenoid1=current)
        assert 3 < start_value - machine.true_outputs["transmission"] < 10
        twin.wait(3)
    assert "stayed at exactly 60" in twin.values["MESSAGE"]
    assert 60 not in list_stored_transmissions(twin)


@pytest.mark.parametrize("seconds", [3.0, 3.5])
def test_period_in_which_beam_returns_is_not_observed(start, seconds):
    machine, twin = start("rfq")
    machine.distortions = dict.fromkeys(machine.config.outputs, lambda value: machine.rng.normal(0, 0.003 * value))
    twin.wait(seconds)
    assert twin.values["TRUST"] == "NO_BEAM"
    machine.distortions = {}
    twin.wait(5)
    assert twin.values["TRUST"] == "OK"
    assert list_stored_transmissions(twin) == pytest.approx([machine.true_outputs["transmission"]], rel=0.01)


@pytest.mark.parametrize("noise", [0.0, 8.0], ids=["silent", "noisy"])
def test_no_beam_lasts_while_objective_reads_zero_and_other_outputs_update(start, noise):
    machine, twin = start("rfq")
    twin.wait(3)
    machine.distortions["transmission"] = lambda _: 0.0
    twin.wait_for_trust("NO_BEAM", 5)
    change_count = len(twin.trust_changes)
    machine.distortions["transmission"] = lambda _: noise * machine.rng.standard_normal()
    twin.wait(6)
    assert not twin.trust_changes[change_count:]
    machine.distortions.clear()
    twin.wait(5)
    assert [state for _, state in twin.trust_changes[change_count:]] == ["OK"]


def test_readback_noise_at_edge_of_training_range_is_not_extrapolation(start):
    machine, twin = start("lebt", {"q1": 8.0}, readback_noise=2)
    twin.wait(5)
    change_count = len(twin.trust_changes)
    twin.wait(4)
    assert twin.values["TRUST"] == "OK"
    assert not twin.trust_changes[change_count:]
    machine.write_setpoints(q1=9.5)
    twin.wait_for_trust("EXTRAPOLATING", 1)


def test_coarse_reading_of_nearly_constant_output_raises_no_alarm(start):
    machine, twin = start("rfq")
    machine.distortions["energy"] = lambda value: float(f"{value:.2g}")
    machine.noise = 0.0
    for amplitude in (22.0, 22.6, 23.2, 22.4, 23.6, 22.8):
        machine.write_setpoints(rf_amplitude=amplitude)
        twin.wait(2.5)
        assert twin.values["TRUST"] == "OK"


def test_overflow_reading_leaves_no_trace_in_calibration(start):
    machine, twin = start("rfq")
    machine.distortions["transmission"] = lambda _: 9.9e37
    twin.wait(3)
    machine.distortions.clear()
    twin.wait(7)
    assert twin.values["TRUST"] == "OK"
    assert twin.values["PRED:TRANSMISSION:SIGMA"] < 0.5
    assert list_stored_transmissions(twin).max(initial=0) < 100


def test_repeated_coincidence_is_counted_once():
    evidence = LevelEvidence(80.0, 0.1)
    for change in (15.0, 15.2, 0.1, 14.9):
        evidence.add_move(change, 80.0, 0.1)
    assert evidence.is_suspect
    assert not evidence.is_stuck
    evidence.add_move(8.0, 80.0, 0.1)
    assert evidence.is_stuck


@pytest.mark.parametrize(("training_range", "is_floor"), [((0.1, 30.0), True), ((2.0, 9.0), False)])
def test_smallest_training_value_is_floor_only_near_zero(training_range, is_floor):
    diagnostic = Diagnostic("size", 0.0, 0.5, 1.0, training_range, (-np.inf, np.inf))
    assert diagnostic.is_at_floor(0.7 * training_range[0], 0.0) == is_floor
