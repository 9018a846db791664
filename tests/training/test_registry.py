"""Tests of the registries: a new model kind, declared capabilities, and names that are not registered."""

import json
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import toy_machine
from cli_runner import invoke_cli

from beamtwin import BeamtwinError, builtin, load_model
from beamtwin.config.load import load_config
from beamtwin.config.registry import MODEL_KINDS, RECIPES, register_model_kind
from beamtwin.training.fitting.train import train_model
from beamtwin.training.readers.table_reader import read_table

GUIDE = Path(__file__).parents[2] / "docs" / "how-to" / "add-model-kind.md"


@pytest.fixture
def ridge_kind(tmp_path, monkeypatch):
    """Follow the guide: add its file to `beamtwin.builtin`, and run its registration line there."""
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", GUIDE.read_text(), re.DOTALL | re.MULTILINE))
    (tmp_path / "ridge.py").write_text(blocks["python"])
    (registration,) = blocks["diff"].splitlines()
    monkeypatch.setattr(builtin, "__path__", [*builtin.__path__, str(tmp_path)])
    with patch.dict(MODEL_KINDS), patch.dict(RECIPES):
        exec(registration.removeprefix("+"), vars(builtin).copy())
        yield
    sys.modules.pop("beamtwin.builtin.ridge", None)


def test_new_model_kind_is_trained_saved_loaded_and_predicts(ridge_kind, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(0, 1, 500), "y": rng.uniform(100, 200, 500)})
    table["z"] = 3 * table.x - 0.02 * table.y + 7 + rng.normal(0, 0.1, 500)
    table.loc[:9, "z"] = np.nan
    table.assign(w=table.x).to_csv(tmp_path / "rows.csv", index=False)
    config_path = tmp_path / "linear.yaml"
    config_path.write_text("inputs: {x: {range: [0, 1]}, y: {range: [100, 200]}}\noutputs: {z: , w: }")
    assert "beamtwin.builtin.ridge" not in sys.modules

    invoke_cli("train", config_path, "--data", tmp_path / "rows.csv", "--recipe", "ridge", "--out", tmp_path / "model")

    model = load_model(tmp_path / "model")
    assert (model.manifest.kind, model.manifest.training.recipe) == ("ridge/1", "ridge")
    assert 40 <= model.manifest.training.held_out_rows <= 60
    assert model.manifest.training.scores["z"].r2 > 0.98
    predicted = model.predict({"x": np.array([0.0, 1.0]), "y": np.array([100.0, 150.0])})
    assert predicted["z"] == pytest.approx([5, 7], abs=0.05)
    assert predicted["z_sigma"] == pytest.approx([0.1, 0.1], rel=0.15)


def test_registered_name_cannot_be_replaced():
    target = MODEL_KINDS["adapted/1"]
    with pytest.raises(ValueError, match="'adapted/1' is already registered"):
        register_model_kind("adapted/1", "other:Network")
    assert MODEL_KINDS["adapted/1"] == target


@pytest.mark.parametrize(
    ("machine", "recipe", "epochs", "message"),
    [
        ("lebt", "quik", None, "unknown recipe 'quik'; did you mean 'quick'"),
        ("lebt", "quick", 5, "--epochs: only for the recipes paper, rfqnet1, rfqnet2; quick has no epoch count"),
        ("lebt", "paper", None, "paper needs a config with `features: lebt-optics`"),
        ("lebt-phase-space", "rfqnet1", None, "the recipe rfqnet1 does not support arrays"),
    ],
)
def test_training_rejects_undeclared_capability_before_reading_data(machine, recipe, epochs, message):
    with pytest.raises(BeamtwinError, match=message):
        train_model(load_config(machine), None, recipe, epochs=epochs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": "rfq-cell"}, "features: unknown features 'rfq-cell'; did you mean 'rfq-cells'"),
        ({"tracker": "parmteqm"}, "tracker: `tracker: parmteqm` and `cell_table: FILE` require each other"),
        ({"tracker": "rfq", "cell_table": "RFQ.OUT"}, "cell_table: `tracker: parmteqm` and `cell_table: FILE`"),
    ],
)
def test_config_is_validated_against_registries(changes, message):
    with pytest.raises(BeamtwinError, match=message):
        toy_machine.create_config(changes)


@pytest.mark.parametrize("key", ["kind", "features"])
def test_model_directory_cannot_name_a_module(toy_model, tmp_path, monkeypatch, key):
    (tmp_path / "unregistered.py").write_text("Target = dict")
    monkeypatch.syspath_prepend(tmp_path)
    manifest_path = shutil.copytree(toy_model, tmp_path / "model") / "model.json"
    manifest = json.loads(manifest_path.read_text())
    if key == "kind":
        manifest["kind"] = "unregistered:Target"
    else:
        manifest["architecture"]["features"] = {"name": "unregistered:Target", "inputs": []}
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(BeamtwinError, match="this release has no 'unregistered:Target'"):
        load_model(manifest_path.parent)
    assert "unregistered" not in sys.modules


@pytest.mark.parametrize("text", ['{"os:getcwd": {}}', "7"])
def test_json_table_without_registered_key_is_rejected(tmp_path, text):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(BeamtwinError, match=r'expected a JSON table of the form \{"samples"'):
        read_table(tmp_path / "rows.json")
