"""The move search on analytic functions, and on the built-in LEBT model against its tracker."""

import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy_machine

from beamtwin import load_model
from beamtwin.calibration.calibrated_model import PosteriorPrediction
from beamtwin.config.load import load_config
from beamtwin.config.schema import Constraint, Objective
from beamtwin.optimization import idle_runner
from beamtwin.optimization.acquisition import estimate_lower_quantile
from beamtwin.optimization.candidate_evaluator import CandidateEvaluator, SearchBox
from beamtwin.optimization.move_search import search_move
from beamtwin.optimization.objectives import ObjectiveSet
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.physics.tracker import load_tracker, track

OVERSHOOT_RAMP = {"overshoot": torch.tensor([0.3, 0.0]).double()}


def run_search(
    cost,
    other=lambda x, y: x + y,
    sigma=lambda x, y: 0 * x + 1e-3,
    current=(0.0, 0.0),
    objective="minimize",
    ramp=None,
    resolution=0.0,
    **bounds,
):
    """Return the [x, y] in [-1, 1]² that the search proposes from `current`, or None if it finds no improvement.

    `cost`, `other` and `sigma` are functions of x and y. `bounds` (min, max) constrain `other`.
    """

    def predict_rows(rows, sample_count=None):
        x, y = rows.T
        mean = torch.stack([cost(x, y), other(x, y)], 1)
        sigmas = torch.stack([sigma(x, y)] * 2, 1)
        return PosteriorPrediction(mean, sigmas, mean[:, None], sigmas)

    constraints = {"other": Constraint(**bounds)} if bounds else {}
    objective_set = ObjectiveSet(
        {"cost": Objective.model_validate(objective)}, constraints, {"cost": 1, "other": 1}, torch.device("cpu")
    )
    ones = torch.ones(2, dtype=torch.float64)
    settings = search_move(
        CandidateEvaluator(
            predict_rows,
            objective_set,
            SearchBox(ones.new_tensor(current), -ones, ones, resolution * ones, **ramp or {}),
        )
    )
    return settings if settings is None else settings.tolist()


def evaluate_quadratic(x, y):
    """Return the squared distance of (`x`, `y`) from (0.6, 0.6)."""
    return (x - 0.6) ** 2 + (y - 0.6) ** 2


def test_search_finds_minimum():
    assert run_search(evaluate_quadratic) == pytest.approx([0.6, 0.6], abs=0.01)


def test_search_finds_maximum_on_boundary():
    assert run_search(evaluate_quadratic, objective="maximize") == [-1, -1]


def test_search_reaches_target():
    settings = run_search(evaluate_quadratic, objective={"target": 0.3})
    assert evaluate_quadratic(*settings) == pytest.approx(0.3, abs=0.005)


def test_search_escapes_local_minimum():
    assert run_search(
        lambda x, y: -torch.exp(-20 * (x**2 + y**2)) - 2 * torch.exp(-40 * evaluate_quadratic(x, y))
    ) == pytest.approx([0.6, 0.6], abs=0.02)


def test_search_keeps_margin_from_constraint():
    x, y = run_search(evaluate_quadratic, max=0.4)
    assert 0.38 < x + y <= 0.4 - 2e-3
    assert evaluate_quadratic(x, y) < evaluate_quadratic(0.2, 0.2) + 0.02


def test_search_prioritizes_feasibility_when_start_violates_constraint():
    assert sum(run_search(evaluate_quadratic, current=(0.6, 0.6), max=0.4)) <= 0.4
    assert run_search(evaluate_quadratic, current=(0.6, 0.6), max=-5) == [-1, -1]


def test_search_avoids_high_uncertainty():
    x, _ = run_search(lambda x, y: -x, sigma=lambda x, y: 1e-3 + 5 * (x - 0.5).relu())
    assert x == pytest.approx(0.5, abs=0.02)


def test_search_ignores_insignificant_improvement():
    assert run_search(evaluate_quadratic, current=(0.6, 0.6)) is None
    assert run_search(evaluate_quadratic, sigma=lambda x, y: 0 * x + 1) is None


def test_search_does_not_move_ineffective_knob():
    assert run_search(lambda x, y: x + 0 * y, current=(0, 0.3)) == [-1, 0.3]


def test_moves_are_multiples_of_resolution_within_bounds():
    assert run_search(evaluate_quadratic, current=(0.02, 0.03), resolution=0.25) == pytest.approx([0.52, 0.53])
    assert run_search(lambda x, y: -x, current=(0.1, 0.0), resolution=0.25) == pytest.approx([0.85, 0])
    assert run_search(evaluate_quadratic, current=(0.5, 0.5), resolution=0.25) is None


@pytest.mark.parametrize("sigmas", [1.96, 3.0])
def test_lower_quantile_estimate_fits_normal_and_skewed_samples(sigmas):
    scores = torch.special.ndtri((torch.arange(33.0).double() + 0.625) / 33.25)
    assert estimate_lower_quantile(5 + 2 * scores.flip(0), sigmas) == pytest.approx(5 - 2 * sigmas)
    skewed = scores.exp()  # mean - sigmas * std is far below zero for this distribution
    assert -0.5 < estimate_lower_quantile(skewed, sigmas) < skewed.quantile(0.05)


def test_multi_objective_options_do_not_move_ineffective_knob(toy_model):
    tune = {"limits": [8, 12], "max_step": 1, "ramp_rate": 1}
    changes = {"inputs.source.setpoint": "TOY:SOURCE:SP", "inputs.source.tune": tune}
    config = toy_machine.create_config(changes | {"objectives.halo": "minimize"})
    model = load_model(toy_model, "cpu")
    model.network.layers[0][0][:, 2] = 0  # disconnects `source`
    bounds = {"a": (-0.5, 0.5), "b": (1, 5), "source": (9, 11)}
    options = optimize_settings(config, model, OptimizationProblem({"a": 0, "b": 3, "source": 10}, bounds))
    assert len(options) > 1
    assert {option.settings["source"] for option in options} == {10}


def test_proposal_respects_dependent_range(toy_model):
    config = toy_machine.create_config({"inputs.b.at_most": "a + 4"})
    problem = OptimizationProblem({"a": 0, "b": 3, "source": 10}, {"a": (-0.5, 0.5), "b": (1, 5)})
    settings = optimize_settings(config, load_model(toy_model), problem)[0].settings
    assert 3.9 < settings["b"] - settings["a"] <= 4 + 1e-6


def test_lebt_proposals_improve_tracked_transmission():
    config = load_config("lebt")
    model = load_model("lebt")
    tracker = load_tracker("lebt")
    rng = np.random.default_rng(11)

    def track_transmission(row):
        return track(tracker, {name: np.array([value]) for name, value in row.items()}, 0)["transmission"][0]

    for _ in range(8):
        row = {name: rng.uniform(*spec.range) if spec.tune else spec.default for name, spec in config.inputs.items()}
        bounds = {
            name: tuple(np.clip([row[name] - 2, row[name] + 2], *tune.limits)) for name, tune in config.knobs.items()
        }
        settings = optimize_settings(config, model, OptimizationProblem(row, bounds))[0].settings
        assert all(low <= settings[name] <= high for name, (low, high) in bounds.items())
        sampled = track(tracker, {name: rng.uniform(*interval, 1000) for name, interval in bounds.items()}, 0)[
            "transmission"
        ]
        assert track_transmission(row | settings) > max(track_transmission(row), sampled.max() - 1)


@pytest.mark.parametrize(("load", "runnable_count", "wait_seconds"), [(0, 0, 0), (0, 0, 0.2), (1e4, 0, 0), (0, 1e4, 0)])
def test_starved_search_reruns_at_normal_priority(load, runnable_count, wait_seconds, monkeypatch):
    monkeypatch.setattr(idle_runner, "_count_runnable_threads", lambda: runnable_count)
    monkeypatch.setattr(idle_runner.os, "getloadavg", lambda: (load, 0, 0))
    clock = iter([0, wait_seconds])
    fake_time = SimpleNamespace(monotonic=clock.__next__, thread_time=lambda: 0, sleep=lambda _: None)
    monkeypatch.setattr(idle_runner, "time", fake_time)
    executing_thread = idle_runner.IdleRunner().run(lambda check: check() or threading.current_thread())
    assert (executing_thread is threading.current_thread()) == bool(load or runnable_count or wait_seconds)


def evaluate_ridge(x, y):
    """Return a Gaussian ridge of height 1 along x = 0.3."""
    return torch.exp(-40 * (x - 0.3) ** 2)


def test_search_does_not_cross_infeasible_region():
    x, y = run_search(evaluate_quadratic, other=evaluate_ridge, max=0.5)
    assert x < 0.17
    assert y == pytest.approx(0.6, abs=0.1)


def test_search_shortens_move_whose_device_ramp_would_violate_constraint():
    constraint = {"other": lambda x, y: x - y, "max": 0.2}
    assert run_search(evaluate_quadratic, **constraint) == pytest.approx([0.6, 0.6], abs=0.02)
    x, _ = run_search(evaluate_quadratic, ramp={"is_device_ramped": torch.tensor([True, False])}, **constraint)
    assert 0.1 < x < 0.2


def test_search_shortens_move_whose_overshoot_would_violate_constraint():
    constraint = {"other": lambda x, y: x, "max": 0.7}
    assert run_search(evaluate_quadratic, **constraint) == pytest.approx([0.6, 0.6], abs=0.02)
    x, _ = run_search(evaluate_quadratic, ramp=OVERSHOOT_RAMP, **constraint)
    assert 0.2 < x < 0.7 - 0.3


def test_search_changes_direction_if_overshoot_violates_constraint_for_every_shortened_move():
    x, y = run_search(evaluate_quadratic, ramp=OVERSHOOT_RAMP, other=lambda x, y: x - y, max=0.2)
    assert x + 0.3 - y <= 0.2
    assert [x, y] == pytest.approx([0.55, 0.65], abs=0.03)


def test_multi_objective_options_are_distinct_and_non_dominated(toy_model):
    config = toy_machine.create_config({"objectives.halo": "minimize"})
    model = load_model(toy_model)
    options = optimize_settings(
        config, model, OptimizationProblem({"a": 0, "b": 3, "source": 10}, {"a": (-0.5, 0.5), "b": (1, 5)})
    )
    improvements = sorted(
        (option.improvements["spot"].expected, option.improvements["halo"].expected) for option in options
    )
    assert 3 <= len(improvements) <= 5
    assert (np.diff(improvements, axis=0) * [1, -1] > 0).all()


def test_search_leaves_no_reference_cycle_to_model(toy_model):
    """The worker receives a new model at each reload, and rarely runs the cycle collector."""
    model = load_model(toy_model, "cpu")
    model_ref = weakref.ref(model)
    gc.disable()
    try:
        assert optimize_settings(
            toy_machine.create_config(), model, OptimizationProblem({"a": 0.1, "b": 4, "source": 9}, {"a": (-1, 1)})
        )
        del model
        assert model_ref() is None
    finally:
        gc.enable()
