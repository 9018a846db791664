"""Tests of design studies, on a machine with a known Pareto front and on the RFQ."""

import numpy as np
import pandas as pd
import pytest
import toy_machine

from beamtwin import load_model
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config
from beamtwin.config.ranges import InputRanges
from beamtwin.training.design.study import DesignOptimizer
from beamtwin.training.generation.generator import simulate_rows

TWO_OBJECTIVES = {"objectives": {"spot": "minimize", "halo": "minimize"}, "inputs.source.default": 10}


def run_toy_study(toy_model, changes, call_count=4000):
    """Run a two-objective study of the toy machine with the config `changes`, and return its result."""
    return DesignOptimizer(
        toy_machine.create_config(TWO_OBJECTIVES | changes), load_model(toy_model), call_count, 0
    ).run_study()


def test_study_finds_known_pareto_front(toy_model):
    study = run_toy_study(toy_model, {})
    a, b, source = study.front.inputs.T
    assert (source == 10).all()
    assert study.front.confirmed is None
    # Where the gradients of spot and halo oppose each other, (b - 6) = 2.5 (a - 0.3).
    assert np.median(np.abs(b - 6 - 2.5 * (a - 0.3))) < 0.5
    assert (a.min(), a.max()) == pytest.approx((-0.9, 0.3), abs=0.08)
    order = np.argsort(study.front.predicted[:, 0])
    assert (np.diff(study.front.predicted[order, 1]) < 1e-6).all()


def test_study_respects_constraints_dependent_ranges_and_selection(toy_model):
    changes = {"constraints.spot": {"max": 2}, "selection.halo": {"min": 0.7}, "inputs.b.at_least": "a + 6"}
    study = run_toy_study(toy_model, changes)
    a, b, _ = study.front.inputs.T
    assert (b >= a + 6).all()
    assert 1.9 < toy_machine.compute_spot(a, b).max() < 2.02
    assert study.is_selected[0]
    np.testing.assert_array_equal(study.is_selected, study.front.predicted[:, 1] >= 0.7)


def test_selection_can_bound_non_objective_output(toy_model):
    study = run_toy_study(toy_model, {"objectives": {"spot": "minimize"}, "selection.halo": {"max": 0.5}})
    assert study.is_selected.tolist() == [True, False]


def test_single_objective_study_reports_optimum_and_improvement(toy_model):
    changes = {"objectives": {"spot": "minimize"}, "inputs.a.default": -0.7, "inputs.b.default": 6}
    study = run_toy_study(toy_model, changes)
    assert toy_machine.compute_spot(*study.front.inputs[0]) < 1.01
    assert study.improvements == pytest.approx({"spot": 0.5}, abs=0.02)


def test_study_respects_call_budget(toy_model):
    model = load_model(toy_model)
    counts = []
    predict_rows = model.predict_rows

    def count_and_predict(rows):
        counts.append(len(rows))
        return predict_rows(rows)

    model.predict_rows = count_and_predict
    DesignOptimizer(toy_machine.create_config(TWO_OBJECTIVES), model, 1000, 0).run_study()
    assert 800 < sum(counts) <= 1000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objectives": None}, "objectives: missing"),
        ({"constraints.spot": {"max": 0.1}}, "constraints: no feasible design was found"),
    ],
)
def test_study_reports_missing_objectives_or_infeasible_constraints(toy_model, changes, message):
    with pytest.raises(BeamtwinError, match=message):
        DesignOptimizer(toy_machine.create_config(changes), load_model(toy_model), 400, 0).run_study()


def test_rfq_front_is_confirmed_and_improves_on_table_6(run_cli, tmp_path):
    stdout = run_cli("design", "rfq-design", "--out", "front.csv", "--calls", 8000, "--refine", 2000).stdout
    front = pd.read_csv(tmp_path / "front.csv")
    config = load_config("rfq-design")
    assert f"Found {len(front)} designs, {front['design.selected'].sum()} of them in the selection" in stdout
    assert not InputRanges(config.inputs).compute_violation(front[list(config.inputs)].to_numpy()).any()
    assert front.transmission_confirmed.min() > 59
    assert (front.transmission_predicted - front.transmission_confirmed).abs().median() < 1.5

    designs = {name: np.array([front[name][0], spec.default]) for name, spec in config.inputs.items()}
    recommended, table_6 = pd.DataFrame(simulate_rows(config, designs, seed=99)).itertuples()
    assert recommended.transmission == pytest.approx(front.transmission_confirmed[0], abs=0.3)
    assert recommended.transmission > table_6.transmission
    assert abs(recommended.energy - 0.07) < abs(table_6.energy - 0.07)
    assert recommended.length < table_6.length

    cells = pd.read_csv(tmp_path / "front-cells.csv")
    assert (len(cells), cells.Cell.iloc[-1], cells.Z.iloc[-2]) == (
        recommended.cells,
        f"{len(cells)}F",
        pytest.approx(recommended.length),
    )
    page = (tmp_path / "front.html").read_text()
    assert f">{front.transmission_confirmed[0]:.4g}<" in page
    assert page.count("<img") == 4


@pytest.mark.parametrize("file_name", ["front.csv", "front.html", "front-cells.csv"])
def test_design_does_not_overwrite_unrelated_files(run_cli, tmp_path, file_name):
    (tmp_path / file_name).write_text("a,b\n1,2\n")
    assert file_name in run_cli("design", "lebt", "--out", "front.csv", fails=True).stderr
    assert (tmp_path / file_name).read_text() == "a,b\n1,2\n"
