"""The agent's observation, calibration and proposals on synthetic machines."""

import numpy as np
import pytest
import yaml
from machine_family import OBJECTIVE, create_machine, create_narrow_peak, create_sharp_peak, write_config
from simulated_agent import start_agent
from tuning_session import count_moves_to_goal, run_session

from beamtwin.config.load import load_config

SEED = 0


@pytest.fixture
def start_simulation(tmp_path, monkeypatch):
    """Return a function that starts a simulated agent on a machine's nominal response. `edit` mutates its config."""
    monkeypatch.syspath_prepend(tmp_path)  # restores sys.path, to which each machine's module is added

    def start_with_config(machine, edit=lambda content: None):
        machine.rest_seconds = min(machine.rest_seconds, 3)
        path = write_config(machine, tmp_path, is_trained=False)
        content = yaml.safe_load(path.read_text())
        edit(content)
        path.write_text(yaml.safe_dump(content, sort_keys=False))
        return start_agent(machine, load_config(str(path)))

    return start_with_config


@pytest.mark.parametrize("index", range(6))
def test_tuning_reaches_narrow_peak_with_model_and_without_large_loss(start_simulation, index):
    with start_simulation(create_narrow_peak(SEED, index)) as agent:
        agent.wait(15)
        assert agent.publisher.values["CAL:MESSAGE"] == "Calibrated."
        moves = run_session(agent, 6)[0]
    assert moves[0]["score_change"] > -moves[0]["score_noise"]
    assert min(move["score_change"] for move in moves) > -10
    assert count_moves_to_goal([move["score"] for move in moves], 97) <= 6
    assert not any(move["set_aside"] for move in moves)


def test_improvement_intervals_cover_outcomes_and_idle_knobs_do_not_move(start_simulation):
    moves = []
    machines = [create_machine(SEED, index) for index in range(4, 16)]
    for machine in machines:
        with start_simulation(machine) as agent:
            moves += run_session(agent, 4)[0]
    assert any(machine.idle_knobs for machine in machines)
    assert not any(move["moved_idle_count"] for move in moves)
    assert np.mean([move["gain"][1] <= move["true_gain"] <= move["gain"][2] for move in moves]) >= 0.9
    assert min(move["score_change"] for move in moves) > -10


@pytest.mark.parametrize("index", [1, 5, 9, 13])
def test_knob_contributions_on_ridge_sum_to_one_over_moved_knobs(start_simulation, index):
    with start_simulation(create_machine(SEED, index)) as agent:
        for move_index in range(3):
            agent.wait(3)
            if not (options := agent.propose().options):
                assert move_index > 0, "no move was proposed"
                break
            fractions = options[0].contributions
            assert all(0 <= fraction <= 1 for fraction in fractions.values())
            assert sum(fractions.values()) == pytest.approx(0 if options[0].is_probe else 1)
            assert {name for name, fraction in fractions.items() if fraction} <= options[0].settings.keys()
            agent.apply_option(options[0])


@pytest.mark.parametrize("readback_offset", [0.0, 0.04])
def test_tuning_continues_with_moves_below_tolerance(start_simulation, readback_offset):
    machine = create_sharp_peak(SEED, 0)
    with start_simulation(machine) as agent:
        agent.readback_offsets = readback_offset
        assert machine.compute_score(machine.true_optimum + agent.config.inputs["k0"].get_tolerance(0)) < 98
        moves, reason = run_session(agent, 20)
    assert moves[-1]["score"] > 99.8
    assert "noise" in reason


def test_configured_resolution_quantizes_moves_and_is_named_in_no_gain(start_simulation):
    def set_resolutions(content):
        for spec in content["inputs"].values():
            spec["tune"]["resolution"] = 0.04

    machine = create_sharp_peak(SEED, 0)
    with start_simulation(machine, set_resolutions) as agent:
        moves, reason = run_session(agent, 30)
        step_counts = (agent.settings - machine.start) / 0.04
    assert step_counts == pytest.approx(step_counts.round(), abs=1e-6)
    assert moves[-1]["score"] > 95
    assert "because of the resolution of k" in reason


def test_resolution_of_quantizing_supply_is_estimated(start_simulation):
    with start_simulation(create_sharp_peak(SEED, 0)) as agent:
        agent.compute_supply_outputs = lambda setpoints: np.round(setpoints / 0.04) * 0.04
        agent.write_setpoints(agent.compute_supply_outputs(agent.settings))
        moves, reason = run_session(agent, 30)
        resolutions = agent.calibrator.get_state().resolutions
    assert len(moves) < 30, "it keeps proposing moves that the supplies ignore"
    assert resolutions
    assert np.median(list(resolutions.values())) == pytest.approx(0.04, rel=0.25)
    assert reason.startswith("No gain")


def test_no_gain_message_names_lock(start_simulation):
    with start_simulation(create_narrow_peak(SEED, 0)) as agent:
        name = agent.machine.knobs[np.abs(agent.machine.start - agent.machine.true_optimum).argmax()]
        agent.persistent_state.locks = frozenset([name])
        reason = run_session(agent, 20)[1]
    assert f"because of the locks on {name}: a move would otherwise improve {OBJECTIVE} by" in reason


def test_no_gain_message_names_limit_that_no_move_exceeds(start_simulation):
    machine = create_narrow_peak(SEED, 0)
    machine.start = machine.true_optimum - [1.5, 0, 0, 0]
    limit = float(machine.start[0] + 0.3)

    def lower_limit(content):
        content["inputs"]["k0"]["tune"]["limits"][1] = limit

    with start_simulation(machine, lower_limit) as agent:
        reason = run_session(agent, 20)[1]
        assert agent.settings[0] == pytest.approx(limit, abs=0.1)
        assert agent.settings[0] <= limit
    assert "because of the limits of k0" in reason


def test_no_gain_message_names_jointly_active_lock_and_limit(start_simulation):
    machine = create_machine(SEED, 7)  # two knobs, and a linear response

    def narrow_limits(content):
        for spec, value, span in zip(content["inputs"].values(), machine.start, machine.spans, strict=True):
            spec["tune"]["limits"] = [float(value + sign * 1e-4 * span) for sign in (-1, 1)]

    with start_simulation(machine, narrow_limits) as agent:
        agent.persistent_state.locks = frozenset(machine.knobs)
        reason = run_session(agent, 3)[1]
    assert "the locks on k" in reason
    assert "and the limits of k" in reason


def test_no_gain_message_names_constraint(start_simulation):
    machine = create_machine(SEED, 12)
    position = machine.compute_outputs(machine.start)[1]  # 0 at the optimum

    def add_constraint(content):
        content["constraints"] = {"monitor0": {"min" if position > 0 else "max": float(0.7 * position)}}

    with start_simulation(machine, add_constraint) as agent:
        reason = run_session(agent, 25)[1]
        assert machine.compute_outputs(agent.settings)[1] / position > 0.68
    assert "because of the constraints on monitor0" in reason
