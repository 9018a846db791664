"""Tests that every GPU code path agrees with the CPU, on fake CUDA and on real CUDA where it is available."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import spot_camera
import torch
import toy_machine
from fake_cuda import use_fake_cuda
from phase_space_ioc import DETUNED_SETTINGS
from toy_tuner import ToyTuner

from beamtwin import BeamtwinError, load_model
from beamtwin.builtin.rfq import paper_recipes
from beamtwin.builtin.rfq.architecture_scan import run_scan
from beamtwin.cli import main
from beamtwin.config.load import load_config, parse_config
from beamtwin.config.ranges import InputRanges
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.surrogate.configured_model import load_configured_model
from beamtwin.surrogate.inference.cuda_graph import capture_cuda_graph
from beamtwin.surrogate.inference.device import select_device
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.sources import user_module
from beamtwin.training.data.dataset import Dataset, load_training_data
from beamtwin.training.data.table_writer import write_table
from beamtwin.training.design.study import DesignOptimizer
from beamtwin.training.evaluation.evaluate import evaluate_dataset
from beamtwin.training.fitting import ensemble_fit
from beamtwin.training.fitting.ensemble_fit import TrainingJob
from beamtwin.training.fitting.recipes import choose_recipe
from beamtwin.training.fitting.train import train_model
from beamtwin.training.generation.generator import generate_table
from beamtwin.training.retraining.fine_tuning import fine_tune

TWO_OBJECTIVES = {"objectives": {"spot": "minimize", "halo": "minimize"}, "inputs.source.default": 10}
CONSTRAINT_OVERRIDES = {"constraints.halo": {"max": 1.2}, "inputs.b.at_least": "a + 1"}
CONSTRAINT_OVERRIDES |= {"inputs.b.tune.ramp": "device", "inputs.source.period": 4}


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["fake", CUDA])
def gpu_context(request):
    """Return a context manager factory inside which the device "cuda" is usable."""
    return use_fake_cuda if request.param == "fake" else nullcontext


@pytest.fixture
def run_on_both_devices(gpu_context):
    """Return a function that gives the results of `function("cpu")` and `function("cuda")`."""

    def run_on_devices(function):
        expected = function("cpu")
        with gpu_context():
            return expected, function("cuda")

    return run_on_devices


@pytest.fixture
def short_recipe(monkeypatch):
    """Shorten training: enough steps for a second optimiser basis, too few for rounding errors to diverge."""

    def choose_short_recipe(name, row_count):
        return replace(
            choose_recipe(name, row_count),
            max_steps=21,
            members=2,
            width=8,
            blocks=1,
            batch_size=32,
            learning_rate=1e-3,
        )

    monkeypatch.setattr(ensemble_fit, "choose_recipe", choose_short_recipe)


def copy_with_device(device, config):
    """Return a copy of `config` that uses `device`."""
    return config.model_copy(update={"device": device})


def create_toy_dataset(count, seed=0, gain=1.0):
    """Return `count` rows of the toy machine, with its outputs multiplied by `gain`."""
    columns = np.column_stack(list(toy_machine.generate_table(count, seed).values()))
    return Dataset(columns[:, :3].copy(), gain * columns[:, 3:], ())


def collect_predictions(model, device):
    """Return the batch, session and array predictions of `model`, each of shape [rows, values]."""
    assert model.device.type == device
    inputs = model.manifest.inputs
    bound_model = model.bind_arrays(model.sample_arrays)
    rows = InputRanges(inputs).map_from_unit_cube(np.random.default_rng(0).uniform(0.3, 0.7, (3, len(inputs))))
    session = InferenceSession(bound_model)
    session_results = []
    for row in rows:
        session.inputs[:] = row
        session_results.append(np.ravel(session(bound_model.encoded)))
    if not model.manifest.array_inputs:
        single_row = model.predict(dict(zip(inputs, rows[-1].tolist(), strict=True)))
        assert list(single_row.values())[::2] == pytest.approx(session_results[-1][: len(single_row) // 2], rel=1e-4)
    arrays = [values.reshape(-1, 1) for values in bound_model.predict_arrays(rows[:1]).values()]
    return [np.hstack(bound_model.predict_rows(rows)), np.array(session_results), *arrays]


def collect_reloaded_predictions(model, device, directory):
    """Save `model` under `directory`, reload it on `device`, and return its predictions."""
    assert model.device.type == device
    model.save(directory / device)
    return collect_predictions(Model.from_directory(directory / device, device), device)


def assert_arrays_close(expected, actual, tolerance):
    """Assert that the arrays of `actual` match `expected` within `tolerance` times each column's largest magnitude."""
    for expected_values, values in zip(expected, actual, strict=True):
        scales = np.abs(expected_values).max(axis=0) + 1e-12
        np.testing.assert_allclose(values / scales, expected_values / scales, rtol=0, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("name", ["lebt", "rfq-design", "lebt-phase-space"])
def test_batch_session_and_image_predictions_match_cpu(run_on_both_devices, name):
    assert_arrays_close(
        *run_on_both_devices(lambda device: collect_predictions(load_model(name, device), device)), 1e-3
    )


def test_gradients_through_host_optics_match_cpu(run_on_both_devices):
    def compute_gradients(device):
        model = load_model("lebt-phase-space", device)
        row = torch.tensor([[*DETUNED_SETTINGS.values()]], dtype=torch.float64, device=device, requires_grad=True)
        mean, _ = model.bind_arrays(model.sample_arrays).forward(row)
        return [torch.autograd.grad(mean.sum(), row)[0].T.cpu().numpy()]

    assert_arrays_close(*run_on_both_devices(compute_gradients), 1e-3)


@pytest.mark.parametrize(
    "operation",
    [
        lambda rows: rows + torch.ones(2),
        lambda rows: np.asarray(rows),
        lambda rows: torch.ones(2)[rows.long()],
        lambda rows: rows.normal_(generator=torch.Generator()),
        lambda rows: rows.long()[None] @ rows.long()[:, None],
    ],
    ids=["mixing", "numpy", "index", "generator", "integers"],
)
def test_fake_cuda_rejects_same_operations_as_cuda(gpu_context, operation):
    operation(torch.ones(2))
    with gpu_context(), pytest.raises((RuntimeError, TypeError), match=r"(?i)device|cuda"):
        operation(torch.ones(2, device="cuda"))


@pytest.mark.parametrize("operation", [torch.Tensor.tolist, lambda rows: rows[[0]], lambda rows: rows.new_tensor(1)])
def test_fake_cuda_rejects_synchronization_during_graph_capture(operation):
    """Not run on real CUDA, where a failed capture can break later tests."""
    with use_fake_cuda(), pytest.raises(RuntimeError, match="while a graph is captured"):
        capture_cuda_graph(lambda: operation(torch.ones(2, device="cuda")))


def test_auto_device_selects_gpu_and_scores_match_cpu(run_on_both_devices, toy_model):
    def compute_mapes(device):
        model = load_model(toy_model, "auto" if device == "cuda" else device)
        assert model.device.type == device
        return [score.mape for score in evaluate_dataset(model, create_toy_dataset(1500, 1)).scores.values()]

    expected, actual = run_on_both_devices(compute_mapes)
    assert actual == pytest.approx(expected, rel=1e-2)


def test_calibration_and_calibrated_proposal_match_cpu(run_on_both_devices, toy_model):
    def calibrate_and_propose(device):
        tuner = ToyTuner(load_model(toy_model, device), gain=1.12)
        tuner.observe_random_points(3)
        actual = tuner.predict_spot(0, 5), tuner.search_options(0, 3)[0].settings
        assert tuner.predictor.device == device  # The predictor would mask an error by falling back to the CPU.
        return actual

    expected, actual = run_on_both_devices(calibrate_and_propose)
    assert actual[0] == pytest.approx(expected[0], rel=0.05)
    assert actual[1] == pytest.approx(expected[1], abs=0.3)


def test_constrained_multi_objective_proposals_match_cpu(run_on_both_devices, toy_model):
    config = toy_machine.create_config(TWO_OBJECTIVES | CONSTRAINT_OVERRIDES)
    problem = OptimizationProblem({"a": 0.6, "b": 2.0, "source": 10.0}, {"a": (-0.9, 0.9), "b": (0, 9)})
    expected, actual = run_on_both_devices(
        lambda device: optimize_settings(config, load_model(toy_model, device), problem)
    )
    assert len(actual) > 1
    assert actual[0].settings == pytest.approx(expected[0].settings, abs=0.1)


def test_design_study_matches_cpu(run_on_both_devices, toy_model):
    config = toy_machine.create_config({"inputs.source.default": 10})
    studies = run_on_both_devices(
        lambda device: DesignOptimizer(config, load_model(toy_model, device), 300, 0).run_study()
    )
    assert_arrays_close(*([study.front.predicted[:1, :1]] for study in studies), 0.02)


@pytest.mark.parametrize(("recipe", "row_count"), [("default", 100), ("thorough", 2600)])
def test_ensemble_training_matches_cpu(run_on_both_devices, short_recipe, tmp_path, recipe, row_count):
    config = toy_machine.create_config({"focus.spot": {"max": 2}})
    data = create_toy_dataset(row_count)

    def train_and_predict(device):
        return collect_reloaded_predictions(
            train_model(copy_with_device(device, config), data, recipe, test_split=True), device, tmp_path
        )

    assert_arrays_close(*run_on_both_devices(train_and_predict), 0.05)


@pytest.mark.gpu
def test_full_training_and_search_find_optimum_on_cuda(tmp_path):
    toy_machine.train_model(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert model.device.type == "cuda"
    problem = OptimizationProblem({"a": 0.1, "b": 4.0, "source": 9.0}, {"a": (-1, 1), "b": (0, 10)})
    actual = optimize_settings(toy_machine.create_config(), model, problem)[0].settings
    assert actual == pytest.approx(toy_machine.OPTIMAL_SETTINGS, abs=0.4)


def test_rfq_paper_training_matches_cpu(run_on_both_devices, tmp_path):
    """An epoch has one full and one partial batch. Each is warmed up, captured and replayed."""
    config = toy_machine.create_config({"inputs.b.at_least": "a + 0"})
    data = create_toy_dataset(1400)

    def train_and_predict(device):
        return collect_reloaded_predictions(
            train_model(copy_with_device(device, config), data, "rfqnet1", epochs=6), device, tmp_path
        )

    assert_arrays_close(*run_on_both_devices(train_and_predict), 1e-3)


def test_architecture_scan_matches_cpu(run_on_both_devices):
    recipe = paper_recipes.PaperRecipe("scan", 1, 1, epochs=6)
    data = create_toy_dataset(200)

    def scan_on_device(device):
        trials = run_scan(copy_with_device(device, toy_machine.create_config()), data, recipe, [1], [4, 8], 0).trials
        return [array for trial in trials for array in (trial.losses, trial.predictions)]

    assert_arrays_close(*run_on_both_devices(scan_on_device), 1e-4)


def test_repeated_retraining_matches_cpu(run_on_both_devices, short_recipe, toy_model, tmp_path):
    def retrain_and_predict(device):
        job = TrainingJob(copy_with_device(device, toy_machine.create_config()), "quick", 0, float)
        model = load_model(toy_model, device)
        for seed in 1, 2:
            model = fine_tune(job, model, create_toy_dataset(14, seed, gain=1.2))
        return [array[:, :2] for array in collect_reloaded_predictions(model, device, tmp_path)]

    assert_arrays_close(*run_on_both_devices(retrain_and_predict), 0.05)


def create_camera_dataset(directory):
    """Return the config of the spot camera and a dataset that is stored in `directory`."""
    config = parse_config(spot_camera.CONFIG.encode(), directory / "own.yaml")
    write_table(spot_camera.generate_table(60, 0), directory / "rows.npz")
    return config, load_training_data([directory / "rows.npz"], config)


def test_array_training_matches_cpu(run_on_both_devices, short_recipe, tmp_path):
    config, data = create_camera_dataset(tmp_path)

    def train_and_predict(device):
        return collect_reloaded_predictions(train_model(copy_with_device(device, config), data), device, tmp_path)

    assert_arrays_close(*run_on_both_devices(train_and_predict), 0.05)


@pytest.fixture(scope="module")
def phase_space_dataset(tmp_path_factory):
    """Return 40 simulated rows of `lebt-phase-space`."""
    directory = tmp_path_factory.mktemp("line")
    config = load_config("lebt-phase-space")
    with generate_table(config, 40, 5, None, directory / "parts", float) as table:
        write_table(table, directory / "rows.npz")
    return load_training_data([directory / "rows.npz"], config)


@pytest.mark.parametrize(("recipe", "epochs"), [("quick", None), ("paper", 1)])
def test_image_model_training_matches_cpu(
    run_on_both_devices, short_recipe, phase_space_dataset, tmp_path, recipe, epochs
):
    def train_and_predict(device):
        model = train_model(
            copy_with_device(device, load_config("lebt-phase-space")), phase_space_dataset, recipe, epochs=epochs
        )
        return collect_reloaded_predictions(model, device, tmp_path)

    assert_arrays_close(*run_on_both_devices(train_and_predict), 0.1)


@pytest.mark.parametrize("gpu_context", [CUDA], indirect=True)  # Fake CUDA would take a second.
def test_proposal_from_images_matches_cpu(run_on_both_devices):
    config = load_config("lebt-phase-space")
    bounds = {name: (value - 0.5, value + 0.5) for name, value in DETUNED_SETTINGS.items()}

    def predict_improvement(device):
        model = load_model("lebt-phase-space", device)
        best = optimize_settings(config, model, OptimizationProblem(DETUNED_SETTINGS, bounds, model.sample_arrays))[0]
        return best.improvements["transmission"].expected

    expected, actual = run_on_both_devices(predict_improvement)
    assert actual == pytest.approx(expected, rel=0.1)


class PortableModule(torch.nn.Module):
    """A user module that runs on any device."""

    def __init__(self):
        super().__init__()
        self.mixing = torch.nn.Parameter(torch.arange(6.0).view(3, 2))

    def forward(self, rows):
        return rows @ self.mixing, torch.full((len(rows), 2), 0.5)


class CpuOnlyModule(torch.nn.Module):
    """A user module that creates a CPU tensor in `forward`."""

    def forward(self, rows):
        return rows @ torch.ones(3, 2, dtype=rows.dtype)


def create_module_config(monkeypatch, entry_point):
    """Return a toy config whose `module` resolves to `entry_point`."""
    monkeypatch.setattr(user_module, "load_entry_point", lambda group, name: entry_point)
    return toy_machine.create_config({"module": "user"})


@pytest.mark.parametrize("entry_point", [PortableModule, PortableModule()], ids=["class", "instance"])
def test_user_module_serves_on_cpu_and_gpu_simultaneously(gpu_context, monkeypatch, entry_point):
    config = create_module_config(monkeypatch, entry_point)
    with gpu_context():
        models = {device: load_configured_model(copy_with_device(device, config)) for device in ("cuda", "cpu")}
        assert_arrays_close(
            collect_predictions(models["cpu"], "cpu"), collect_predictions(models["cuda"], "cuda"), 1e-5
        )


def test_cpu_only_user_module_falls_back_to_cpu(gpu_context, monkeypatch, caplog):
    config = create_module_config(monkeypatch, CpuOnlyModule)
    with gpu_context():
        assert load_configured_model(config).device.type == "cpu"
        assert "same device" in caplog.text
        with pytest.raises(BeamtwinError, match="same device"):
            load_configured_model(copy_with_device("cuda", config))


def test_select_device_avoids_gpu_without_kernel_image(caplog):
    with use_fake_cuda(), patch.object(torch.Tensor, "item", side_effect=RuntimeError("no kernel image")):
        assert select_device("auto").type == "cpu"
        assert "(no kernel image)" in caplog.text
        with pytest.raises(BeamtwinError, match="the GPU cannot be used"):
            select_device("cuda")


def test_cli_reports_gpu_out_of_memory(monkeypatch):
    monkeypatch.setattr(main, "app", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    for name in "gc", "atexit", "logging":
        monkeypatch.setattr(main, name, Mock())
    with pytest.raises(SystemExit, match=r"the GPU failed \(CUDA out of memory\)"):
        main.main()


@pytest.mark.parametrize("recipe", ["quick", "rfqnet1", "arrays", "paper"])
def test_training_is_independent_of_default_dtype(short_recipe, phase_space_dataset, tmp_path, recipe):
    """Importing Xopt sets torch's default dtype to float64."""
    config, data = {
        "arrays": create_camera_dataset(tmp_path),
        "paper": (load_config("lebt-phase-space"), phase_space_dataset),
    }.get(recipe, (toy_machine.create_config(), create_toy_dataset(60)))
    options = {"recipe_name": "quick"} if recipe in ("quick", "arrays") else {"recipe_name": recipe, "epochs": 1}

    def train_and_predict(default_dtype):
        torch.set_default_dtype(default_dtype)
        try:
            return collect_reloaded_predictions(
                train_model(copy_with_device("cpu", config), data, **options), "cpu", tmp_path
            )
        finally:
            torch.set_default_dtype(torch.float32)

    assert_arrays_close(train_and_predict(torch.float32), train_and_predict(torch.float64), 0)
