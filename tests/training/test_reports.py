"""Tests of the HTML reports: metrics on known functions, degenerate data, escaping and output paths."""

import base64
import json
import re
from html import unescape
from importlib.metadata import EntryPoint, EntryPoints
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
import toy_machine
from cli_runner import invoke_cli
from hypothesis import given, settings
from hypothesis import strategies as st

from beamtwin import BeamtwinError
from beamtwin.config.ranges import InputRanges
from beamtwin.surrogate.configured_model import load_configured_model
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.evaluate import evaluate_dataset
from beamtwin.training.fitting.ensemble_fit import TargetColumn, TrainingJob, fit_ensemble
from beamtwin.training.reports import metrics, sections
from beamtwin.training.reports.evaluation import build_evaluation_report
from beamtwin.training.reports.figures import plot_predicted_vs_true
from beamtwin.training.reports.metrics import OutputPredictions
from beamtwin.training.reports.page import write_report
from beamtwin.training.reports.report_file import check_report_path

NO_TUNING_OVERRIDES = dict.fromkeys(("objectives", "constraints", "safety"))


@pytest.fixture
def create_model(monkeypatch):
    """Return a function that wraps `function` as the user module of the toy machine, with the config `changes`."""

    def wrap_function(function, changes=()):
        module = torch.nn.Module()
        module.forward = function
        monkeypatch.setattr(EntryPoint, "load", lambda entry_point: module)
        installed = EntryPoints([EntryPoint("known", "known:module", "beamtwin.models")])
        monkeypatch.setattr("importlib.metadata.entry_points", installed.select)
        return load_configured_model(toy_machine.create_config({"module": "known", **dict(changes)}))

    return wrap_function


def compute_known_outputs(rows):
    """Return the outputs 3a - b/2 and a² for `rows` [rows, 3]."""
    return torch.stack([3 * rows[:, 0] - 0.5 * rows[:, 1], rows[:, 0] ** 2], dim=1)


def build_noisy_page(model, row_count, noise):
    """Return the evaluation page of `model` on `row_count` of its own predictions, with Gaussian `noise` added."""
    rng = np.random.default_rng(0)
    inputs = InputRanges(model.manifest.inputs).map_from_unit_cube(rng.random((row_count, len(model.manifest.inputs))))
    means = model.predict_rows(inputs)[0]
    truth = means + noise * rng.normal(size=means.shape)
    return build_evaluation_report(model, evaluate_dataset(model, Dataset(inputs, truth, ())))


def extract_figure_texts(html):
    """Return the set of text labels of each SVG figure in `html`."""
    assert "could not be drawn" not in html
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', html)
    return [{text.strip() for text in ElementTree.fromstring(base64.b64decode(svg)).itertext()} for svg in images]


def test_coverage_is_nominal_for_calibrated_sigma_and_lower_for_half_sigma():
    errors = np.random.default_rng(0).normal(0, 2, 100_000)
    calibrated, overconfident = (OutputPredictions("y", "", 0 * errors, errors, 0 * errors + sigma) for sigma in (2, 1))
    assert metrics.compute_coverage(calibrated) == pytest.approx(metrics.COVERAGE_LEVELS, abs=0.005)
    assert metrics.compute_coverage(overconfident)[[1, 5]] == pytest.approx([0.264, 0.673], abs=0.005)  # erf(z / 2√2)


def test_error_by_range_shows_bias_and_is_relative_over_decades():
    rng = np.random.default_rng(0)
    truth = rng.uniform(0, 10, 100_000)
    output = OutputPredictions("y", "", truth, truth + rng.normal(1, truth / 10))
    bin_centers, (low, _, median, high, _) = metrics.compute_binned_quantiles(*metrics.compute_errors(output))
    assert bin_centers == pytest.approx(np.arange(10) + 0.5, abs=0.05)
    assert np.array([low, median, high]) == pytest.approx(1 + np.outer([-0.196, 0, 0.1], bin_centers), abs=0.06)
    truth = np.r_[0, np.geomspace(2e-9, 1e-3, 500)]
    output = OutputPredictions("y", "", truth, 1.02 * truth)
    assert metrics.compute_errors(output)[1] == pytest.approx(2)
    assert output.symlog_threshold == pytest.approx(1e-9)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([0.0, 1.0, 100.0]) | st.floats(-1e9, 1e9, width=32), min_size=1, max_size=90))
def test_error_by_range_gives_ordered_bins_for_any_values(values):
    truth = np.array(values)
    bin_centers, quantiles = metrics.compute_binned_quantiles(
        *metrics.compute_errors(OutputPredictions("y", "", truth, truth + 1))
    )
    assert (np.diff(bin_centers) > 0).all()
    assert quantiles.shape == (5, len(bin_centers))
    assert np.isfinite(quantiles).all()


def test_sensitivities_match_known_slopes_and_stay_in_range(create_model):
    model = create_model(compute_known_outputs, {"inputs.b.at_least": "a + 6"})
    rows = InputRanges(model.manifest.inputs).map_from_unit_cube(np.random.default_rng(1).random((500, 3)))
    steps, changes = metrics.compute_sensitivities(model, rows)
    assert steps == pytest.approx([0.2, 1, 0.4])
    assert changes[:, 0] == pytest.approx([0.6, 0.5, 0])
    assert changes[:, 1] == pytest.approx([0.4 / 3**0.5, 0, 0], rel=0.1)  # the rms of 2a times the step
    # A positive step would exceed the range at a = 1, and violate `at_least` when b is on its bound.
    for row, change in (([1, 9, 10], 1 - 0.8**2), ([0.5, 6.5, 10], 0.5**2 - 0.3**2), ([-1, 5, 10], np.nan)):
        assert metrics.compute_sensitivities(model, np.array([row], float))[1][0, 1] == pytest.approx(
            change, nan_ok=True
        )


@pytest.mark.parametrize(
    ("rows", "noise", "sigma", "expected_text", "is_good"),
    [
        (2000, 0.01, 0.01, "closely: the lowest R² is 0.998", True),
        (2000, 0.01, 0.005, "too narrow for spot, halo", False),
        (2000, 0.3, 0.3, "under 0.9 for 1 of 2 outputs, down to 0.", False),
        (1, 0.01, 0.01, "No verdict", False),
    ],
)
def test_verdict_reflects_scores(create_model, rows, noise, sigma, expected_text, is_good):
    model = create_model(lambda rows: (compute_known_outputs(rows), torch.full((len(rows), 2), sigma)))
    page = build_noisy_page(model, rows, noise)
    assert (expected_text in page.verdict, page.is_good) == (True, is_good), page.verdict


def test_wide_model_report_shows_worst_outputs_and_most_sensitive_inputs(create_model):
    wide_overrides = {"inputs": {f"x{index}": {"range": [0, 1]} for index in range(100)}}
    wide_overrides["outputs"] = {f"y{index}": {} for index in range(50)}
    page = build_noisy_page(
        create_model(lambda rows: rows[:, 50:], NO_TUNING_OVERRIDES | wide_overrides),
        300,
        np.r_[[0.001] * 38, [0.1] * 12],
    )
    assert len(page.score_tables[0].rows) == 50
    assert "The 12 worst outputs are plotted. Omitted: y" in page.omissions[0]
    assert "provides no sigma" in page.remarks[0]
    assert "interval" not in page.verdict
    parts_by_title = {section.title: section.blocks for section in page.sections if section.blocks}
    assert "Interval coverage" not in parts_by_title
    _, table = parts_by_title["Input sensitivities"]
    assert table.headers[2:] == [f"y{index}" for index in range(44, 50)]
    assert [row[0] for row in table.rows[8:]] == [f"x{index}" for index in range(88, 100)]
    assert [cell.text for cell in table.rows[-1][-2:]] == ["0", "0.1"]


def test_loss_curve_shows_overfitting_and_selected_step():
    rng = np.random.default_rng(0)
    job = TrainingJob(toy_machine.create_config(), "quick", 0, lambda fraction: None)
    rows = rng.random((40, 3))
    noise = rng.normal(size=(40, 2))
    targets = [TargetColumn(noise[:, 0], "", 1)]
    fitted = fit_ensemble(job, Dataset(rows, noise, ()), rows, np.arange(40), targets, single_holdout=True)
    (curve,) = job.loss_curves
    assert fitted.steps == curve.steps[np.argmin(curve.held_out)] < curve.steps[-1]
    assert curve.training[-1] < min(curve.training[0], curve.held_out[-1])


def test_subsampled_correlation_plot_keeps_worst_rows():
    truth = np.linspace(1, 2, 200_000)
    scatter, worst, _ = (
        plot_predicted_vs_true([OutputPredictions("y", "", truth, truth + (truth == truth[77]))]).axes[0].lines
    )
    assert len(scatter.get_xdata()) == 3000
    assert truth[77] + 1 in worst.get_ydata()


def test_evaluate_prints_only_json_and_escapes_report_text(create_model, tmp_path):
    def compute_degenerate_outputs(rows):
        return torch.stack([10 ** (4 * rows[:, 0]), 0 * rows[:, 0]], dim=1), torch.ones(len(rows), 2)

    changes = {"outputs.spot.units": r"$\q$<i>", "outputs.halo.units": "毫\x01", "inputs.a.units": "<script>"}
    create_model(compute_degenerate_outputs)
    (config := tmp_path / "toy.yaml").write_text(toy_machine.format_config({"module": "known", **changes}))
    table = pd.DataFrame(toy_machine.generate_table(40, 0)).assign(spot=lambda rows: 10 ** (4 * rows.a) / 1.25, halo=0)
    table.loc[:9, "spot"] = np.nan
    table.to_csv(data := tmp_path / "<img src=x>.csv", index=False)
    stdout = invoke_cli("evaluate", config, "--data", data, "--json", "--report", page := tmp_path / "new" / "a.html")
    assert json.loads(stdout)["outputs"]["spot"]["mape"] == pytest.approx(25)
    html = page.read_text()
    assert not re.search(r"<script|<i>|<img src=x|https?:|href=", html)
    assert re.search(r">spot<.*?>\$\\q\$&lt;i&gt;<.*?>30<.*?>25<", html, re.DOTALL)
    assert data.name in unescape(html)
    assert "constant or have too few values: halo" in html
    assert {r"true ($\q$<i>)", "true (毫)"} <= extract_figure_texts(html)[0]


def test_design_writes_report_and_keeps_table_on_report_failure(toy_model, tmp_path, monkeypatch):
    changes = {"inputs.a.default": -0.7, "inputs.b.default": 6, "inputs.source.default": 10}
    config = toy_machine.write_config(tmp_path, toy_model, changes | {"inputs.a.description": "<b>"})
    command = "design", config, "--calls", 400, "--out"
    assert f"Wrote {tmp_path / 'a.html'}" in invoke_cli(*command, tmp_path / "a.csv")
    html = (tmp_path / "a.html").read_text()
    best = pd.read_csv(tmp_path / "a.csv").iloc[0]
    assert int(re.search(r"improves on the defaults by at least (\d+) %", html)[1]) == pytest.approx(50, abs=3)
    assert all(fragment in html for fragment in (f">{best.a:.6g}<", f">{best.spot_predicted:.4g}<", "&lt;b&gt;"))
    assert {"recommended", "defaults", "spot (mm)"} <= extract_figure_texts(html)[0]

    monkeypatch.setattr(sections, "compute_sensitivities", lambda model, rows: 1 / 0)
    with pytest.raises(BeamtwinError, match=r"a\.html: not written .* other results are unaffected"):
        invoke_cli(*command, tmp_path / "b.csv", "--report", tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text() == html
    assert {path.name for path in tmp_path.iterdir()} == {"toy.yaml", "a.csv", "a.html", "b.csv"}


def test_report_survives_single_row_and_figure_failure(create_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sections, "plot_binned_errors", lambda outputs, truth: 1 / 0)
    write_report(lambda: build_noisy_page(create_model(compute_known_outputs), 1, 0.1), tmp_path / "a.html")
    html = (tmp_path / "a.html").read_text()
    assert (html.count("could not be drawn"), html.count("<img")) == (1, 1)
    assert "division by zero" in caplog.text


@pytest.mark.parametrize("command", ["evaluate", "design", "retrain", "scan"])
def test_commands_reject_unrelated_report_file_before_running(command, toy_model, tmp_path):
    (page := tmp_path / "notes.html").write_text("<!doctype html>\n<p>Mine")
    pd.DataFrame(toy_machine.generate_table(40, 0)).to_csv(data := tmp_path / "rows.csv", index=False)
    config = toy_machine.write_config(tmp_path, toy_model)
    options = ["--out", tmp_path / "front.csv"] if command == "design" else ["--data", data]
    with pytest.raises(BeamtwinError, match=r"notes\.html: exists and is not a report; [^()]*$"):
        invoke_cli(command, config, *options, "--report", page)
    assert page.read_text().endswith("Mine")
    assert {path.name for path in tmp_path.iterdir()} == {"notes.html", "rows.csv", "toy.yaml"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("file.csv", "ends in .html"),
        ("file/a.html", "cannot be written"),
        ("directory.html", "exists and is not a report"),
    ],
)
def test_report_path_check_rejects_unusable_path(tmp_path, name, message):
    (tmp_path / "file").touch()
    (tmp_path / "directory.html").mkdir()
    with pytest.raises(BeamtwinError, match=message):
        check_report_path(tmp_path / name)
