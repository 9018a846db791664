"""Tests of model prediction, loading and saving."""

import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toy_machine

from beamtwin import BeamtwinError, load_model
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.base import Network

ROW = {"a": 0.1, "b": 4.0, "source": 9.0}


def test_predict_returns_same_container_type_as_input(toy_model):
    model = load_model(toy_model)
    single_row = model.predict(ROW)
    assert list(single_row) == ["spot", "spot_sigma", "halo", "halo_sigma"]
    assert single_row["spot"] == pytest.approx(toy_machine.compute_spot(**ROW), abs=0.02)
    assert model.predict({**ROW, "b": [1, 4]})["spot"][1] == pytest.approx(single_row["spot"])
    frame = model.predict(pd.DataFrame([ROW, {**ROW, "a": None}], index=["x", "y"]).rename(columns={"b": "TOY:B:SP"}))
    assert frame.loc["x"].to_dict() == pytest.approx(single_row, rel=1e-4)
    assert frame.loc["y"].isna().all()
    assert len(model.predict(pd.DataFrame(columns=list(ROW)))) == 0


@pytest.mark.parametrize("name", ["lebt", "rfq-design"])
def test_single_row_matches_batch_for_any_keys_and_threads(name):
    model = load_model(name, "cpu")
    rng = np.random.default_rng(0)
    rows = []
    for index in range(120):
        row = {key: float(column[index]) for key, column in model.sample.items() if key in model.defaults}
        keys = rng.permutation(list(row))[: rng.integers(10, len(row) + 1)]
        rows.append({key.upper() if index % 2 else key: row[key] for key in keys.tolist()})
    rows[7][next(iter(rows[7]))] = np.inf
    with torch.inference_mode():
        model.predict(rows[0])
    with ThreadPoolExecutor(4) as pool:
        predictions = list(pool.map(model.predict, rows))
    for row, prediction in zip(rows, predictions, strict=True):
        batch = model.predict({key: [value] for key, value in row.items()})
        assert prediction == pytest.approx({key: value[0] for key, value in batch.items()}, 1e-3, 1e-4, nan_ok=True)


def test_prediction_is_independent_of_batch_size():
    model = load_model("lebt", "cpu")
    rows = np.random.default_rng(0).uniform(
        *np.transpose([s.range for s in model.manifest.inputs.values()]), (5000, 13)
    )
    chunked = np.concatenate([model.predict_rows(chunk) for chunk in np.split(rows, 50)], axis=1)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    np.testing.assert_allclose(model.predict_rows(rows), chunked, rtol=1e-3, atol=1e-4)
    with ThreadPoolExecutor(1) as new_pool:
        assert torch.get_num_threads() == new_pool.submit(torch.get_num_threads).result() == 2
    torch.set_num_threads(thread_count)


def test_prediction_is_unchanged_by_autocast_and_pickling(toy_model):
    batch = {**ROW, "b": np.ma.array([4.0, 5.0], mask=[False, True])}
    expected = [load_model(toy_model, "cpu").predict(rows) for rows in (ROW, batch)]
    assert np.isnan(expected[1]["spot"]).tolist() == [False, True]
    model = pickle.loads(pickle.dumps(load_model(toy_model, "cpu")))
    with torch.autocast("cpu"):
        np.testing.assert_equal([model.predict(rows) for rows in (ROW, batch)], expected)


def test_predict_works_in_forked_process():
    script = """
import multiprocessing, beamtwin
model = beamtwin.load_model("lebt", "cpu")
model.predict({"q1": [5.0] * 600})
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(len(pool.apply_async(model.predict, [{"q1": [5.0] * 600}]).get(60)["transmission"]))
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", script]) == b"600\n"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"a": 0, "b": 1}, "no column for 'source'"),
        ({**ROW, "a": "high"}, "'a' does not hold numbers"),
        ({**ROW, "a": [1, 2], "b": [1, 2, 3]}, "differ in length"),
        ({**ROW, "a": [[1, 2], [3, 4]]}, "'a'"),
        ({**ROW, "a": 10**400}, "'a' does not hold numbers"),
        (pd.DataFrame([[0, 1, 2, 9]], columns=["a", *ROW]), "several columns are called 'a'"),
        ([0, 1, 2], "a mapping or a data frame"),
    ],
)
def test_predict_rejects_invalid_rows(toy_model, rows, message):
    with pytest.raises(BeamtwinError, match=message):
        load_model(toy_model).predict(rows)


def test_session_matches_batch_prediction(toy_model):
    rows = np.column_stack(list(toy_machine.generate_table(1500, 1).values()))[:, :3].copy()
    model = load_model(toy_model, "cpu")
    expected = np.stack(model.predict_rows(rows), axis=1)
    session = InferenceSession(model)
    for row, result in zip(rows[:20], expected, strict=False):
        session.inputs[:] = row
        np.testing.assert_allclose(session(), result, rtol=1e-3, atol=1e-5)


def test_network_receives_host_computed_features(toy_model):
    class DoublingNetwork(Network):
        feature_count = 1

        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(2.0))

        def compute_features(self, rows, encoded):
            return np.floor(rows[:, 2:])

        def forward(self, rows):
            return self.gain * rows[:, [0, 3]], torch.ones(len(rows), 2, dtype=rows.dtype)

    model = Model(load_model(toy_model).manifest, DoublingNetwork(), {})
    session = InferenceSession(model)
    session.inputs[:] = 0.25, 0, 9.5
    assert session()[0] == [0.5, 18]
    assert model.predict({"a": 0.25, "b": 0, "source": 9.5})["halo"] == 18


def edit_manifest(directory, **changes):
    """Apply `changes` to the manifest of the model in `directory`."""
    file = directory / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: edit_manifest(directory, format=3), "format 3, but this release reads up to format 2"),
        (lambda directory: edit_manifest(directory, kind="os.system"), "no 'os.system' network"),
        (lambda directory: edit_manifest(directory, architecture={"width": 3}), "does not match the tensors"),
        (lambda directory: edit_manifest(directory, outputs={}), "does not match the tensors"),
        (lambda directory: edit_manifest(directory, inputs=3), r"damaged \(inputs"),
        (lambda directory: (directory / "model.json").write_text("{"), "damaged"),
        (lambda directory: next(directory.glob("*.safetensors")).write_bytes(b"0" * 99), "missing or damaged"),
    ],
)
def test_load_model_rejects_corrupt_directory(toy_model, tmp_path, corrupt, message):
    corrupt(directory := Path(shutil.copytree(toy_model, tmp_path / "model")))
    with pytest.raises(BeamtwinError, match=message):
        load_model(directory)


@pytest.mark.parametrize("rename_count_before_crash", [0, 1, 2])
def test_save_replaces_model_atomically(toy_model, tmp_path, monkeypatch, rename_count_before_crash):
    directory = Path(shutil.copytree(toy_model, tmp_path / "model"))
    (directory / "notes.txt").write_text("mine")
    replace = Path.replace
    renamed_paths = []

    def replace_until_crash(source, target):
        if len(renamed_paths) == rename_count_before_crash:
            raise OSError("simulated crash")
        renamed_paths.append(replace(source, target))

    monkeypatch.setattr(Path, "replace", replace_until_crash)
    is_complete = rename_count_before_crash == 2
    if is_complete:
        load_model("lebt").save(directory)
    else:
        with pytest.raises(OSError, match="simulated crash"):
            load_model("lebt").save(directory)
    assert load_model(directory).manifest.name == ("lebt" if is_complete else "toy")
    assert (directory / "notes.txt").exists()
    assert not is_complete or len(list(directory.iterdir())) == 3
