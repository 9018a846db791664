"""Tests of array variables in configs, files and training."""

import json
import zipfile

import h5py
import numpy as np
import pytest
import spot_camera
import torch
from hypothesis import given
from hypothesis import strategies as st

from beamtwin import BeamtwinError, load_model
from beamtwin.builtin.lebt import paper_recipe
from beamtwin.builtin.lebt.autoencoders import StationAutoencoders
from beamtwin.config.columns import ArrayColumn
from beamtwin.config.load import load_config, parse_config
from beamtwin.config.variables import Column
from beamtwin.storage.compatibility import check_compatibility
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.data.table_writer import write_table
from beamtwin.training.evaluation.metrics import ArrayScoreAccumulator, compute_errors_by_loss
from beamtwin.training.fitting.array_fit import assign_array_setting_ids
from beamtwin.training.fitting.train import train_model
from beamtwin.training.generation.generator import generate_table, simulate_rows
from beamtwin.training.readers import array_stack
from beamtwin.training.readers.table_reader import read_table

PHASE_SPACE_CONFIG = load_config("lebt-phase-space")


def parse_camera_config(tmp_path, text=spot_camera.CONFIG):
    """Parse `text` as a config in `tmp_path`."""
    return parse_config(text.encode(), tmp_path / "own.yaml")


def save_table(path, table):
    """Write `table` to `path`, and return the path."""
    write_table(table, path)
    return path


@pytest.fixture(scope="module")
def phase_space_path(tmp_path_factory):
    """Return an HDF5 file of 300 `lebt-phase-space` rows, which has an .npz copy beside it."""
    directory = tmp_path_factory.mktemp("line")
    with generate_table(PHASE_SPACE_CONFIG, 300, 5, None, directory / "parts", lambda rows: None) as table:
        write_table(table, directory / "rows.npz")
        return save_table(directory / "rows.h5", table)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[12, 20]", "[12, 0]", r"own.yaml:4: inputs.laser.shape.1: should be greater than 0"),
        ("[12, 20]", "[2000, 2000]", "inputs.laser.shape: an array must have 2 to 1,048,576"),
        (
            "shape: 40",
            "shape: 40, axes: [{name: x, range: [0, 1]}, {name: y, range: [0, 1]}]",
            "expected one axis for each",
        ),
        ("shape: 40", "shape: 40, measured: PV", "outputs.profile.measured: unknown key"),
        ("outputs:", "objectives: {profile: minimize}\noutputs:", "must be a scalar output, not an array"),
        ("profile:", "LASER:", "inputs.laser has this name"),
    ],
)
def test_config_rejects_invalid_array_spec(tmp_path, old, new, message):
    with pytest.raises(BeamtwinError, match=message):
        parse_camera_config(tmp_path, spot_camera.CONFIG.replace(old, new))


@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.data())
def test_stack_reads_any_rows_across_files(lengths, data):
    shape = (array_stack.MAX_ELEMENTS_PER_READ // 2**5,)
    full_array = np.broadcast_to(np.arange(sum(lengths))[:, None], (sum(lengths), *shape))
    columns = [ArrayColumn(chunk, shape, Column(name="a")) for chunk in np.split(full_array, np.cumsum(lengths)[:-1])]
    indices = data.draw(st.lists(st.integers(0, sum(lengths) - 1), max_size=6))
    assert array_stack.ArrayStack(columns).read_rows(np.array(indices, int))[:, -1].tolist() == indices


def test_generated_files_match_tracker_and_compress_tenfold(phase_space_path):
    with h5py.File(phase_space_path) as hdf5, np.load(phase_space_path.with_suffix(".npz")) as npz:
        inputs = {name: hdf5[name][:] for name in (*PHASE_SPACE_CONFIG.inputs, *PHASE_SPACE_CONFIG.unseen)}
        expected = simulate_rows(PHASE_SPACE_CONFIG, inputs, 5, with_arrays=True)
        for file in (hdf5, npz):
            np.testing.assert_equal({name: values[:] for name, values in file.items()}, expected)
    assert phase_space_path.stat().st_size < 300 * 30 * 33 * 33 * 4 / 10


def test_commands_train_on_arrays_from_npz_and_hdf5(run_cli, tmp_path):
    first, second, test_rows = (spot_camera.generate_table(400, seed) for seed in range(3))
    first["Camera"][3] = 0
    first["Camera"][4, 0, 0] = np.nan
    first["profile"][5, 7] = np.nan
    np.savez(tmp_path / "a.npz", **first, edges=np.arange(41), note=np.array(["text"]))
    save_table(tmp_path / "b.h5", second | {"Camera": second["Camera"].reshape(400, -1)})
    save_table(tmp_path / "fresh.h5", test_rows)
    run_cli(
        "init",
        "--data",
        "a.npz",
        "--inputs",
        "lens,camera",
        "--outputs",
        "profile,width",
        "--out",
        "own.yaml",
    )
    train_result = run_cli(
        "train", "own.yaml", "--data", "a.npz", "--data", "b.h5", "--recipe", "quick", "--out", "model"
    )
    assert "rows with invalid arrays; first error: Camera" in train_result.stderr
    scores = json.loads(run_cli("evaluate", "model", "--data", "fresh.h5", "--json").stdout)["outputs"]
    assert scores["width"]["mape"] < 2
    assert scores["profile"]["mape"] < 5
    run_cli("predict", "model", "--input", "fresh.h5", "--out", "found.npz")
    with np.load(tmp_path / "found.npz") as predicted:
        assert predicted["profile"].min() >= 0
        assert 100 * abs(predicted["profile"] - test_rows["profile"]).sum() / test_rows[
            "profile"
        ].sum() == pytest.approx(scores["profile"]["mape"], rel=1e-3)
    assert (
        "a table with different columns"
        in run_cli("predict", "model", "--input", "b.h5", "--out", "b.h5", fails=True).stderr
    )


@pytest.mark.parametrize("dropped", [("laser", "width"), ("lens", "profile")])
def test_training_accepts_only_array_inputs_or_only_array_outputs(tmp_path, dropped):
    text = "\n".join(line for line in spot_camera.CONFIG.splitlines() if not line.strip().startswith(dropped))
    camera_config = parse_camera_config(tmp_path, text)
    table = spot_camera.generate_table(150, 0)
    table |= {
        "width": table["width"] / (1 + table["lens"]),
        "profile": np.outer(table["lens"], np.arange(40) - 9),
    }
    train_model(camera_config, load_training_data([save_table(tmp_path / "a.h5", table)], camera_config), "quick").save(
        tmp_path / "model"
    )
    model = load_model(tmp_path / "model")
    check_compatibility(camera_config, model.manifest)
    ((name, score),) = model.manifest.training.scores.items()
    assert score.r2 > 0.98
    assert model.predict(table)[name].shape == table[name].shape
    with pytest.raises(BeamtwinError, match=r"shape: the model's shape is"):
        check_compatibility(
            parse_camera_config(tmp_path, text.replace("[12, 20]", "[20, 12]").replace("40", "41")), model.manifest
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: {"Camera": table["Camera"].mT}, r"has an array of \[20, 12\] in each row"),
        (lambda table: {"Camera": table["lens"]}, "has one value in each row"),
        (lambda table: {"lens": table["profile"]}, "not a scalar; give its variable that `shape`"),
        (lambda table: {"lens": table["lens"][1:]}, "'lens' has 29 rows, and others have 30"),
        (lambda table: {"profile": table["profile"][1:]}, "all columns must have the same length"),
        (lambda table: {"Camera": np.array([print] * 30)}, "Object arrays cannot be loaded"),
    ],
)
def test_training_data_rejects_mismatched_arrays(tmp_path, change, message):
    table = spot_camera.generate_table(30, 0)
    np.savez(tmp_path / "a.npz", **table | change(table))
    with pytest.raises(BeamtwinError, match=message):
        load_training_data([tmp_path / "a.npz"], parse_camera_config(tmp_path))


def test_reader_rejects_unknown_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "sheet.ods", "w") as archive:
        archive.writestr("content.xml", "")
    with pytest.raises(BeamtwinError, match=r"sheet\.ods: unsupported format; expected CSV"):
        read_table(tmp_path / "sheet.ods")


def test_reader_rejects_corrupt_array(tmp_path, phase_space_path):
    with h5py.File(phase_space_path) as file:
        offset = file["end_x_y"].id.get_chunk_info(0).byte_offset
    content = bytearray(phase_space_path.read_bytes())
    content[offset : offset + 99] = bytes(99)
    (tmp_path / "bad.h5").write_bytes(content)
    with pytest.raises(BeamtwinError, match="damaged HDF5"):
        load_training_data([tmp_path / "bad.h5"], PHASE_SPACE_CONFIG).read_arrays(["end_x_y"])


def test_unused_matrix_does_not_determine_row_count(tmp_path):
    table = read_table(save_table(tmp_path / "a.h5", {"a": np.arange(8.0), "b": np.ones(8), "response": np.eye(6)}))
    assert list(table.read_numbers("a")) == list(range(8))


def test_large_array_offset_loses_no_precision(tmp_path):
    camera_config = parse_camera_config(tmp_path)
    table = spot_camera.generate_table(200, 0)
    table["profile"] += 162.5e6
    model = train_model(
        camera_config, load_training_data([save_table(tmp_path / "a.h5", table)], camera_config), "quick"
    )
    assert 0 < abs(model.predict(table)["profile"] - table["profile"]).mean() < 0.05
    assert 0.9 < model.manifest.training.scores["profile"].r2 < 1


def test_repeated_shots_of_one_setting_form_one_split_group(tmp_path):
    camera_config = parse_camera_config(tmp_path)
    table = {name: values.repeat(16, axis=0) for name, values in spot_camera.generate_table(25, 0).items()}
    data = load_training_data([save_table(tmp_path / "a.h5", table)], camera_config)
    assert (
        len(set(zip(assign_array_setting_ids(camera_config, data), table["lens"], strict=True)))
        == assign_array_setting_ids(camera_config, data).max() + 1
        == 25
    )


def test_simulate_reproduces_generated_table_with_held_inputs(run_cli, tmp_path):
    run_cli("generate", "lebt-phase-space", "--samples", 3, "--hold", "sextupole=300", "--out", "a.h5")
    run_cli("simulate", "lebt-phase-space", "--input", "a.h5", "--out", "b.npz")
    with h5py.File(tmp_path / "a.h5") as first, np.load(tmp_path / "b.npz") as second:
        np.testing.assert_equal(dict(second), {name: values[:] for name, values in first.items()})
    scores = run_cli(
        "evaluate",
        "lebt-phase-space",
        "--data",
        "b.npz",
        "--json",
        "--by-loss",
        "transmission",
        "--report",
        "a.html",
    )
    assert sum(decile["rows"] for decile in json.loads(scores.stdout)["by_loss"]) == 3
    page = (tmp_path / "a.html").read_text()
    image = json.loads(scores.stdout)["outputs"]["q2_x_y"]
    assert f"{image['r2']:.4f}" in page.split(">q2_x_y<")[1].split("</tr>")[0]
    assert page.count("<img") == 4


def test_array_scores_and_loss_decile_bounds_match_hand_calculation():
    truth = 1e9 + np.arange(12.0).reshape(3, 2, 2)
    errors = ArrayScoreAccumulator()
    errors.add_batch(truth[:1], truth[:1] + 1)
    errors.add_batch(truth[1:], np.stack([truth[1] - 1, np.full((2, 2), np.nan)]))
    assert (errors.compute_score().abs95, errors.compute_score().r2) == (4, 1 - 8 / 32)
    deciles = compute_errors_by_loss(np.array([100, 91, 90, 0, np.nan]), np.array([99, 90, 92, 3, 0]))
    assert deciles == [(2, 1), (1, 2), *[(0, None)] * 7, (1, 3)]


def test_correction_network_learns_optics_error_from_two_projections(tmp_path, phase_space_path):
    two_projection_config = PHASE_SPACE_CONFIG.model_copy(
        update={"array_inputs": dict(list(PHASE_SPACE_CONFIG.array_inputs.items())[:2])}
    )
    with np.load(phase_space_path.with_suffix(".npz")) as file:
        table = {
            name: 0.8 * values if name.startswith(("transmission", "end_")) else values for name, values in file.items()
        }
    scores = train_model(
        two_projection_config,
        load_training_data([save_table(tmp_path / "a.h5", table)], two_projection_config),
        "quick",
    ).manifest.training.scores
    assert scores["transmission"].abs95 < 3  # The uncorrected optics have errors of up to 20 points.
    assert scores["end_x_xp"].mape < 30


def test_paper_recipe_trains_only_each_stage_modules(phase_space_path, monkeypatch):
    run_stage = paper_recipe._run_stage
    trained_modules = []

    def record_stage(job, network, batches, stage, steps):
        before = {name: tensor.clone() for name, tensor in network.named_parameters()}
        batch = next(batches)
        loss_before = paper_recipe._compute_loss(network, batch, stage).item()
        run_stage(job, network, batches, stage, steps)
        assert paper_recipe._compute_loss(network, batch, stage).item() < loss_before
        updated_names = {name for name, tensor in network.named_parameters() if not torch.equal(tensor, before[name])}
        trained_modules.append((stage.learning_rate, {name.split(".")[0] for name in updated_names}))

    monkeypatch.setattr(paper_recipe, "_run_stage", record_stage)
    data = load_training_data([phase_space_path], PHASE_SPACE_CONFIG)
    model = train_model(PHASE_SPACE_CONFIG, data, "paper", epochs=4)
    image_modules = {"encoders", "steps", "decoders"}
    assert trained_modules == [
        (0.01, image_modules),
        (0.01, {"loss_predictor"}),
        (0.001, {*image_modules, "loss_predictor"}),
    ]
    assert isinstance(model.network, StationAutoencoders)
    assert list(model.network.latent_sizes.values()) == [32, 32, 16, 16, 16, 16]
    model.save(phase_space_path.parent / "paper")
    table = read_table(phase_space_path)
    np.testing.assert_equal(
        load_model(phase_space_path.parent / "paper").predict_columns(table), model.predict_columns(table)
    )
