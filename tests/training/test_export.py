"""Tests of exported models in onnxruntime and lume-torch."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from beamtwin import load_model
from beamtwin.builtin.rfq.sigmoid_network import SigmoidNetwork
from beamtwin.cli.main import app
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import parse_config
from beamtwin.storage.manifest import UNTRAINED
from beamtwin.surrogate.networks.adapted import AdaptedNetwork
from beamtwin.surrogate.networks.base import NormalPrior
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.export.model_export import verify_export
from beamtwin.training.fitting.model_builder import build_model
from beamtwin.training.generation.generator import sample_inputs

onnxruntime = pytest.importorskip("onnxruntime", reason="needs the export extra")

# `cat` collides with the name of one of the exporter's intermediate values.
CONFIG = parse_config(
    """
inputs:
  SOLN:IN20:121:BDES: {range: [476000000.25, 476000001.75], units: Hz}
  on: {range: [1e-9, 3e-9], units: µA}
  cat: {range: [0, 4e-9], at_least: on}
outputs:
  1e3: {units: Hz}
  "null": {}
""".encode(),
    Path("awkward.yaml"),
)
ROWS = sample_inputs(CONFIG, 64, 0)
PEERS_PYTHON = Path(__file__).parents[2] / ".venv-peers" / "bin" / "python"

LUME_TORCH_SCRIPT = """
import json, sys, warnings
sys.modules["beamtwin"] = None
import torch
from lume_torch.models import TorchModel
warnings.simplefilter("error", UserWarning)
model = TorchModel(sys.argv[1])
rows = {name: torch.tensor(values, dtype=torch.float64) for name, values in json.load(sys.stdin).items()}
first = model.evaluate({name: values[0] for name, values in rows.items()})
outputs = model.evaluate({name: values.reshape(2, -1, 1) for name, values in rows.items()})
assert all(torch.isclose(first[name].squeeze(), outputs[name][0, 0, 0]) for name in outputs)
json.dump([{name: values.flatten().tolist() for name, values in outputs.items()},
           {item.name: [item.unit, item.value_range] for item in model.input_variables}], sys.stdout)
"""


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Return a saved model that has every exportable network kind: a residual ensemble on a sigmoid base network."""
    ranges = {name: spec.model_dump(mode="json", include={"range", "at_least"}) for name, spec in CONFIG.inputs.items()}
    architecture = {
        "base": {
            "kind": SigmoidNetwork.kind,
            "architecture": {"ranges": ranges, "outputs": 2, "depth": 1, "width": 8},
        },
        "patch": {"inputs": 5, "outputs": 2, "members": 2, "width": 4, "blocks": 1},
        "region": {"inputs": 3, "outputs": 2, "center_count": 2, "groups": 1},
        "has_input_correction": True,
    }
    network = AdaptedNetwork(**architecture).requires_grad_(False)
    rng = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        weight.normal_(0, 0.5, generator=rng)
    rows = np.column_stack(list(ROWS.values()))
    center = rows.mean(0)
    std = rows.std(0)
    values = {
        **dict.fromkeys(("lower_bound", "patch.lower_bound", "patch.min_z", "min_patch_input", "min_residual"), -1e30),
        **dict.fromkeys(("upper_bound", "patch.upper_bound", "patch.max_z", "max_patch_input", "max_residual"), 1e30),
        **{"gains": 1, "asinh_scale": [1, 1e6], "selection": np.eye(2), "residual_std": [1e-10, 1e-8]},
        **{"center": center, "region.period": [1, 0, 0], "region.inverse_period": [1, 0, 0]},
        **{
            "base.input_slope": 2,
            "base.input_offset": -1,
            "base.output_offset": [476e6, 0],
            "base.sigma": 0.01,
        },
        **{
            "patch.input_slope": [*1e-6 / std, 0, 1e6],
            "patch.input_offset": [*-1e-6 * center / std, 0, 0],
        },
        **{"patch.input_gain": [1e6, 1e6, 1e6, 0, 1], "patch.gain": [1e-6, 1], "patch.scale": [1e-3, 1e-7]},
        **{"patch.sigma_gain": [1e-10, 1e-8], "region.box_center": center, "region.group_membership": 1},
        **{"region.inverse_span": 0.5 / std, "region.inverse_radius_squared": 1},
    }
    for name, value in values.items():
        network.get_buffer(name).copy_(torch.from_numpy(np.array(value, float)))
    data = Dataset(rows, network.forward(torch.from_numpy(rows))[0].numpy(), ())
    model = build_model(CONFIG, network, architecture, data, np.arange(len(rows)), UNTRAINED)
    model.save(directory := tmp_path_factory.mktemp("export") / "model")
    return directory


def run_export(model, output_path, *options):
    """Run `beamtwin export` in this process, and return its result."""
    return CliRunner().invoke(app, ["export", str(model), "--out", str(output_path), *options], catch_exceptions=False)


def assert_matches_model(model, outputs):
    """Assert that `outputs` equal the predictions of `model` for `ROWS`."""
    expected = load_model(model).predict(ROWS)
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(outputs[name], values, rtol=0, atol=1e-4 * values.std(), err_msg=name)


def test_onnx_export_matches_model(model_directory, tmp_path):
    file = tmp_path / "model.onnx"
    assert "for onnx" in run_export(model_directory, file).stdout
    assert list(tmp_path.iterdir()) == [file]
    assert b".py" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    assert_matches_model(model_directory, dict(zip(names, session.run(None, ROWS), strict=True)))
    assert np.isnan(session.run(None, {name: np.array([np.inf]) for name in ROWS})).all()
    input_metadata = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])["on"]
    assert (input_metadata["units"], input_metadata["range"]) == ("µA", [1e-9, 3e-9])


@pytest.mark.skipif(not PEERS_PYTHON.exists(), reason="lume-torch is not installed; run `make install-peers`")
def test_lume_torch_export_matches_model_without_beamtwin(model_directory, tmp_path, caplog):
    run_export("lebt", directory := tmp_path / "lume")
    (directory / "notes.txt").write_text("mine")
    run_export(model_directory, directory)
    assert "SOLN:IN20:121:BDES: pass lume-torch a float64 tensor" in caplog.text
    assert sorted(file.suffix for file in directory.iterdir()) == [".pt", ".txt", ".yaml"]
    rows = json.dumps({name: values.tolist() for name, values in ROWS.items()}).encode()
    stdout = subprocess.check_output([PEERS_PYTHON, "-c", LUME_TORCH_SCRIPT, directory / "model.yaml"], input=rows)
    outputs, inputs = json.loads(stdout)
    assert_matches_model(model_directory, outputs)
    assert inputs["on"] == ["µA", [1e-9, 3e-9]]


def test_export_command_writes_nothing_to_stderr(run_cli):
    """Exporting imports triton, which reports leaks at exit if the final garbage collection is skipped."""
    assert run_cli("export", "lebt", "--out", "lume").stderr == ""


@pytest.mark.parametrize(("name", "reason"), [("rfq-design", "`features`"), ("lebt-phase-space", "is an array")])
def test_export_rejects_unsupported_model(tmp_path, name, reason):
    with pytest.raises(BeamtwinError, match=f"cannot be exported.*{reason}"):
        run_export(name, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("export_format", ["onnx", "lume-torch"])
def test_export_rejects_network_with_latent_parameters(model_directory, tmp_path, monkeypatch, export_format):
    # The base network reads the three inputs, and ignores the column of the latent parameter.
    forward = SigmoidNetwork.forward
    monkeypatch.setattr(SigmoidNetwork, "forward", lambda network, rows: forward(network, rows[:, :3]))
    monkeypatch.setattr(SigmoidNetwork, "get_latent_priors", lambda _: {"offset": NormalPrior(0.0, 1.0)})
    with pytest.raises(BeamtwinError, match="cannot be exported: it has latent parameters"):
        run_export(model_directory, tmp_path / "exported", "--format", export_format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("export_format", ["onnx", "lume-torch"])
def test_export_does_not_overwrite_unrelated_files(model_directory, tmp_path, export_format):
    (file := tmp_path / "model.yaml").write_text("model_class: TorchModel")
    for output_path in file, tmp_path, model_directory:
        with pytest.raises(BeamtwinError, match="exists, and is not"):
            run_export(model_directory, output_path, "--format", export_format)
    assert file.read_text() == "model_class: TorchModel"


def test_verify_export_detects_float32_inputs(model_directory):
    class Float32Export:
        def predict(self, rows):
            return np.hstack(loaded_model.predict_rows(rows.astype(np.float32).astype(float)))

    loaded_model = load_model(model_directory)
    with pytest.raises(BeamtwinError, match="where beamtwin gives"):
        verify_export(loaded_model, Float32Export())
