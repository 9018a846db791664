"""Tests of a user's torch module that is installed as an entry point."""

import json
import os
import sys

import numpy as np
import pytest
import toy_machine
from epics_harness import wait_until

from beamtwin import BeamtwinError, load_model
from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.config.load import load_config
from beamtwin.config.measurements import INVALID_SEVERITY
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.evaluate import evaluate_dataset

PLUGIN_SOURCE = """
import torch

class Toy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.best = torch.nn.Parameter(torch.tensor([0.3, 6.0]))

    def forward(self, rows):
        a, b, source = rows.T
        spot = (1 + (a - self.best[0]) ** 2 + ((b - self.best[1]) / 5) ** 2) * source / 10
        return torch.stack([spot, a + b / 10], dim=1)

class Branching(torch.nn.Module):
    def forward(self, rows):
        return (rows[:, :2] if rows[0, 0] > 0 else -rows[:, :2]), torch.full((len(rows), 2), 0.5)

class Narrow(torch.nn.Module):
    def forward(self, rows):
        return rows[:, 0]

class Detached(Toy):
    def forward(self, rows):
        return super().forward(rows).detach()

class Undefined(Toy):
    def forward(self, rows):
        return rows[:, :2].log()

offsets = iter(range(2))

class Unrepeatable(Toy):
    def __init__(self):
        super().__init__()
        self.best.data += next(offsets)

def number():
    return 3

def broken():
    raise OSError("no weights")
"""
ENTRY_POINT_NAMES = (
    "Toy",
    "Branching",
    "Narrow",
    "Detached",
    "Undefined",
    "Unrepeatable",
    "number",
    "broken",
    "absent",
)


@pytest.fixture
def write_module_config(tmp_path, monkeypatch):
    """Install the plug-in, and return a function that writes a toy config for the entry point `name`."""
    (dist_info := tmp_path / "packages" / "own_models-1.dist-info").mkdir(parents=True)
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: own-models\nVersion: 1\n")
    entries = "".join(f"{name} = own_models:{name}\n" for name in ENTRY_POINT_NAMES)
    (dist_info / "entry_points.txt").write_text(f"[beamtwin.models]\n{entries}")
    (dist_info.parent / "own_models.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(dist_info.parent)
    monkeypatch.setenv("PYTHONPATH", str(dist_info.parent), prepend=os.pathsep)
    monkeypatch.delitem(sys.modules, "own_models", raising=False)

    def write_config(name, changes=()):
        (file := tmp_path / "toy.yaml").write_text(toy_machine.format_config({"module": name, **dict(changes)}))
        return file

    return write_config


def test_agent_serves_calibrates_and_tunes_user_module(write_module_config, toy_iocs):
    harness = toy_iocs
    harness.start_agent(write_module_config("Toy"))
    wait_until(lambda: harness.get("TWIN:CAL:VISITS"))
    assert harness.get("TWIN:MODEL").startswith("Toy-")
    assert harness.get("TWIN:PRED:SPOT:RAW") == pytest.approx(toy_machine.compute_spot(**toy_machine.START_SETTINGS))
    wait_until(lambda: harness.get("TWIN:PRED:SPOT:SIGMA") < 0.1 and harness.get("TWIN:WHATIF:PRED:SPOT:SIGMA") < 0.1)
    assert harness.put("TWIN:WHATIF:A", -0.4)
    assert harness.get("TWIN:WHATIF:PRED:SPOT:SIGMA") > 3 * harness.get("TWIN:PRED:SPOT:SIGMA")
    assert harness.put("TWIN:WHATIF:A", 0.9)
    harness.propose()
    for pv in ("PRED:HALO", "WHATIF:PRED:HALO", "PROPOSAL:PRED:HALO", "WHATIF:PRED:SPOT"):
        sigma = harness.get(f"TWIN:{pv}:SIGMA")
        assert (np.isnan(sigma), sigma.severity) == (True, INVALID_SEVERITY), pv
        assert harness.get(f"TWIN:{pv}").severity < INVALID_SEVERITY
    assert [harness.get(f"TWIN:PROPOSAL:SET:{knob}") for knob in "AB"] == pytest.approx([-0.1, 4], abs=0.01)


def test_missing_sigma_is_unknown_in_predict_and_evaluate(write_module_config):
    model = load_model(write_module_config("Toy"))
    table = toy_machine.generate_table(20, 0)
    assert np.isnan(model.predict(table)["spot_sigma"]).all()
    assert np.isnan(model.predict({"a": 0.0, "b": 5.0, "source": 10.0})["halo_sigma"])
    columns = np.column_stack(list(table.values()))
    score = evaluate_dataset(model, Dataset(columns[:, :3], columns[:, 3:], ())).scores["spot"]
    assert (score.coverage95, score.r2) == (None, pytest.approx(1))


def test_search_without_sigma_is_cautious_and_keeps_a_margin_from_constraints(write_module_config):
    config = load_config(write_module_config("Toy", {"constraints.halo": {"max": 0.2}}))
    model = load_model(config.file)
    predictor = Predictor(config, model)
    current = toy_machine.START_SETTINGS | {"source": 10.0}
    assert predictor.get_caution_reason(list(current.values())) == "the uncertainty of spot is unknown"
    problem = predictor.complete_problem(OptimizationProblem(current, {"a": (-0.9, 0.9), "b": (0, 9)}))
    settings = optimize_settings(config, model, problem)[0].settings
    assert -0.1 < settings["a"] + settings["b"] / 10 < 0.1


def test_session_preserves_module_branches_and_sigmas(write_module_config):
    session = InferenceSession(load_model(write_module_config("Branching")))
    for a in (0.5, -0.5):
        session.inputs[:] = a, 2, 10
        np.testing.assert_allclose(session(), [[0.5, 2 * np.sign(a)], [0.5, 0.5]])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Narrow", r"returned the shape \[1024\], not a tensor of \[1024, 2\]"),
        ("Detached", "no gradient"),
        ("Undefined", "no finite prediction at a -"),
        ("Unrepeatable", "two instances give different predictions"),
        ("number", "not a torch.nn.Module"),
        ("broken", "OSError: no weights"),
        ("absent", "failed to load"),
        ("Tyo", "Toy"),
        ("os:getcwd", "no installed package"),
    ],
)
def test_load_model_reports_invalid_user_module(write_module_config, name, message):
    with pytest.raises(BeamtwinError, match=f"toy.yaml: module: .*{message}"):
        load_model(write_module_config(name))


@pytest.mark.parametrize("is_nested", [False, True])
def test_model_directory_cannot_load_user_module(write_module_config, toy_model, tmp_path, is_nested):
    load_model(toy_model).save(directory := tmp_path / "model")
    overrides = {"kind": "module", "architecture": {"name": "Toy", "outputs": 2}}
    if is_nested:
        overrides = {
            "kind": "adapted/1",
            "architecture": {"base": overrides, "patch": {}, "region": {}, "shifted": 0},
        }
    (directory / "model.json").write_text(json.dumps(json.loads((directory / "model.json").read_text()) | overrides))
    with pytest.raises(BeamtwinError, match="has no 'module' network"):
        load_model(directory)
    assert "own_models" not in sys.modules
