"""Tests of the RFQ paper's recipes, architecture scan and file formats."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from beamtwin import load_model
from beamtwin.builtin.rfq.paper_recipes import PAPER_RECIPES, PreprocessedData
from beamtwin.builtin.rfq.sigmoid_fit import fit_sigmoid_networks
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.fitting.folds import split_train_test
from beamtwin.training.fitting.train import train_model
from beamtwin.training.generation.generator import sample_inputs, simulate_rows
from beamtwin.training.readers.table_reader import read_table

CONFIG = load_config("rfq-design").model_copy(update={"device": "cpu"})
AUTHORS_COLUMNS = {
    "Transmission": "transmission",
    "Length": "length",
    "Energy": "energy",
    "#Cells": "cells",
    "E_Long": "emit_long",
    "E_X": "emit_x",
    "E_Y": "emit_y",
}


@pytest.fixture(scope="module")
def design_rows():
    """Return a data frame of simulated RFQ designs."""
    return pd.DataFrame(simulate_rows(CONFIG, sample_inputs(CONFIG, 1500, 3), 3, particles=256)).dropna()


@pytest.fixture(scope="module")
def design_path(design_rows, tmp_path_factory):
    """Return a Parquet file of `design_rows`."""
    design_rows.to_parquet(path := tmp_path_factory.mktemp("rfq") / "rows.parquet")
    return path


@pytest.fixture(scope="module")
def dataset(design_path):
    """Return the dataset of `design_path`."""
    return load_training_data([design_path], CONFIG)


def format_as_table(rows, separator):
    """Return `rows` in the authors' text table format, with `separator` between the cells."""
    lines = [[*CONFIG.inputs, "|", *AUTHORS_COLUMNS]]
    for row in rows.to_dict("records"):
        lines.append(
            [
                *(repr(row[name]) for name in CONFIG.inputs),
                "|",
                *(repr(row[name]) for name in AUTHORS_COLUMNS.values()),
            ]
        )
    return "".join(f"{separator.join(cell.rjust(len(separator) * 4) for cell in line)}\r\n" for line in lines)


def format_as_json(rows, convert):
    """Return `rows` in the authors' JSON format, with `convert` applied to each value."""
    samples = {
        str(number): {
            "dvar": {f"DVAR{position}": convert(row[name]) for position, name in enumerate(CONFIG.inputs, 1)},
            "obj": {f"OBJ{position}": convert(row[name]) for position, name in enumerate(CONFIG.outputs, 1)},
            "numcells": int(row["cells"]),
        }
        for number, row in enumerate(rows.to_dict("records"))
    }
    return json.dumps({"samples": samples}, indent=1, sort_keys=True)


@pytest.mark.parametrize(
    ("format_rows", "option"),
    [
        (format_as_table, " "),
        (format_as_table, "\t"),
        (format_as_table, " \t "),
        (format_as_json, float),
        (format_as_json, repr),
    ],
)
def test_reader_loads_authors_table_and_json_formats(design_rows, dataset, tmp_path, format_rows, option):
    (tmp_path / "theirs.txt").write_text(format_rows(design_rows[:40], option), newline="")
    loaded = load_training_data([tmp_path / "theirs.txt"], CONFIG)
    for attribute in ("inputs", "outputs", "auxiliary"):
        np.testing.assert_array_equal(getattr(loaded, attribute), getattr(dataset, attribute)[:40])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"samples": [1]}', "expected a JSON table of the form"),
        ('{"samples": {"0": {"dvar": {"Bmax": 1}', "not readable as JSON"),
        ('{"samples": {"7": {"dvar": {"Bmax": "ten"}}}}', "sample 7: Bmax: 'ten' is not a number"),
        ('{"samples": {"7": {"dvar": {"Bmax": true}}}}', "is not a number"),
        ("Bmax mX1 | Length Energy\n9 40 | 100 1\n9 | 100 1\n", "bad:3: expected 4 cells, got 3"),
    ],
)
def test_reader_rejects_corrupt_authors_file(tmp_path, text, message):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(BeamtwinError, match=message):
        load_training_data([tmp_path / "bad"], CONFIG)


@pytest.mark.parametrize("text", ["# x y z\n1 2 3\n4 5 6", "# run 3 of 5\nx  y z\n1 2 3\n# run 2\n\n 4 5 6\n"])
def test_whitespace_table_can_have_comments(tmp_path, text):
    (tmp_path / "table").write_text(text)
    assert read_table(tmp_path / "table").read_numbers("x").tolist() == [1, 4]


def test_scan_does_not_overwrite_its_data(run_cli, design_rows, tmp_path):
    design_rows.to_csv(tmp_path / "scan.csv")
    stderr = run_cli("scan", "rfq-design", "--data", "scan.csv", "--out", ".", fails=True).stderr
    assert "scan.csv: contains a table with different columns" in stderr


def test_recipes_match_paper_and_share_one_split(dataset):
    rfqnet1, rfqnet2 = (PreprocessedData(CONFIG, dataset, PAPER_RECIPES[name], 0) for name in ("rfqnet1", "rfqnet2"))
    assert [tuple(weight.shape[1:]) for weight in rfqnet1.network.weights] == [
        (15, 100),
        *[(100, 100)] * 4,
        (100, 6),
    ]
    assert len(rfqnet2.network.weights) == 7
    assert {recipe.epochs for recipe in PAPER_RECIPES.values()} == {2500}
    assert (len(rfqnet1.test), len(rfqnet1.training)) == (len(dataset) // 5, len(dataset) - len(dataset) // 5)
    np.testing.assert_array_equal(rfqnet1.test.inputs, split_train_test(CONFIG, dataset, 0)[1].inputs)
    for uncut, cut in (rfqnet1.test, rfqnet2.test), (rfqnet1.training, rfqnet2.training):
        np.testing.assert_array_equal(uncut[uncut.outputs[:, 0] >= 60].inputs, cut.inputs)
    for scaled in rfqnet1.inputs, rfqnet1.targets:
        assert torch.stack(scaled.aminmax(dim=0)).abs() == pytest.approx(1)
    assert np.abs(np.corrcoef(rfqnet1.inputs.T) - np.eye(15)).max() < 0.12
    np.testing.assert_array_equal(rfqnet1.inputs[:, -1], 1 - 2 * (rfqnet1.training.auxiliary[:, 0] % 2))


def test_ablations_remove_parity_or_decorrelation(dataset):
    recipe = PAPER_RECIPES["rfqnet1"]
    assert PreprocessedData(CONFIG, dataset, replace(recipe, use_parity=False), 0).inputs.shape[1] == 14
    assert (
        np.corrcoef(PreprocessedData(CONFIG, dataset, replace(recipe, use_decorrelation=False), 0).inputs.T)[1, 2] > 0.6
    )


def test_parity_uses_cell_count_from_file(dataset):
    with_counts = PreprocessedData(
        CONFIG, replace(dataset, auxiliary=dataset.auxiliary + 1), PAPER_RECIPES["rfqnet1"], 0
    )
    without_counts = PreprocessedData(
        CONFIG, replace(dataset, auxiliary=dataset.auxiliary * np.nan), PAPER_RECIPES["rfqnet1"], 0
    )
    assert torch.equal(with_counts.inputs[:, -1], -without_counts.inputs[:, -1])


def test_training_loop_matches_adam_on_mean_squared_error(dataset):
    prepared = PreprocessedData(CONFIG, dataset, PAPER_RECIPES["rfqnet1"], 0)
    rows = torch.arange(1000)[None]
    initial_layers, _ = fit_sigmoid_networks(prepared.inputs, prepared.targets, rows, (2, 8), 0, 0, print)
    reference_network = torch.nn.Sequential(
        *(layer for size in ((15, 8), (8, 8), (8, 6)) for layer in (torch.nn.Linear(*size), torch.nn.Sigmoid()))
    )[:-1]
    for linear, (weight, bias) in zip(reference_network[::2], initial_layers, strict=True):
        linear.load_state_dict({"weight": weight[0].T, "bias": bias[0, 0]})
    optimizer = torch.optim.Adam(reference_network.parameters(), 0.001)
    expected = []
    for _ in range(30):
        optimizer.zero_grad()
        (
            loss := torch.nn.functional.mse_loss(reference_network(prepared.inputs[:1000]), prepared.targets[:1000])
        ).backward()
        optimizer.step()
        expected.append(loss.item())
    losses = fit_sigmoid_networks(prepared.inputs, prepared.targets, rows, (2, 8), 30, 0, lambda fraction: None)[1]
    assert losses[:, 0] == pytest.approx(expected, rel=1e-4)


def test_paper_model_is_stored_scored_and_served(dataset, tmp_path):
    train_model(CONFIG, dataset, "rfqnet2", epochs=3).save(tmp_path)
    model = load_model(tmp_path)
    test = split_train_test(CONFIG, dataset, 0)[1]
    test = test[test.outputs[:, 0] >= 60]
    mean, sigma = model.predict_rows(test.inputs)
    assert model.manifest.training.scores["length"].mape == pytest.approx(
        100 * np.abs(mean / test.outputs - 1)[:, 2].mean()
    )
    step = InferenceSession(model)
    for row in range(3):
        step.inputs[:] = test.inputs[row]
        np.testing.assert_allclose(step(), [mean[row], sigma[row]], rtol=1e-6)


def test_default_recipe_uses_cell_features_and_excludes_test_rows(dataset):
    model = train_model(CONFIG, dataset, "quick", test_split=True)
    test = split_train_test(CONFIG, dataset, 0)[1]
    record = model.manifest.training
    assert (record.rows, record.held_out_rows) == (len(dataset), len(test))
    assert not np.isin(model.sample["mtau1"], test.inputs[:, 5]).any()
    assert record.scores["energy"].mape < 1  # Without cell features, the discrete cell count leaves 1.8 %.


def test_scan_prints_table_and_writes_report(run_cli, design_path, tmp_path):
    sizes = ["--depth", 1, "--width", 2, "--width", 40, "--epochs", 300, "--min-transmission", 60]
    stdout = run_cli("scan", "rfq-design", "--data", design_path, *sizes, "--out", "scan").stdout
    assert "The best is depth 1, width 40." in stdout
    table = pd.read_csv(tmp_path / "scan" / "scan.csv")
    assert len(table) == 10
    assert f"{table.r2[5:].mean():.4f}" in stdout
    assert (table.length_mape[5:] < 15).all()
    assert table.length_mape.nunique() == 10
    page = (tmp_path / "scan" / "report.html").read_text()
    assert f"The best is depth 1, width 40, with R² {table.r2[5:].mean():.4f} ± {table.r2[5:].std():.1g}." in page
    assert page.count("<img") == 6
