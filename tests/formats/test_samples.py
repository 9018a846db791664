"""Every release's stored formats must remain readable. Never edit a sample: see docs/reference/formats.md."""

import csv
import io
import json
import sqlite3
from contextlib import closing
from importlib.metadata import version

import numpy as np
import pyarrow.parquet
import pytest
from epics_harness import wait_until
from format_samples import (
    CONFIG_FILE,
    DATABASE_FILE,
    EXPECTED_FILE,
    IMPORTED_FILE,
    SAMPLES_DIRECTORY,
    find_model_directories,
    invoke_cli,
    read_contents,
    unpack_samples,
)

from beamtwin import BeamtwinError, load_model
from beamtwin.config.builtin import MACHINES_DIRECTORY, list_builtin_machines
from beamtwin.config.registry import FEATURE_SETS, MODEL_KINDS
from beamtwin.storage.format_versions import FORMAT_VERSIONS
from beamtwin.storage.journal import JOURNAL_FILENAME, Journal
from beamtwin.storage.journal_entry import EntryKind, JournalEntry, JournalError
from beamtwin.storage.model_directory import read_manifest
from beamtwin.storage.observation_store import OBSERVATIONS_FILENAME, ObservationStore, ObservationStoreError

RELEASES = sorted(path.parent.name for path in SAMPLES_DIRECTORY.glob(f"*/{EXPECTED_FILE}"))
SAMPLE_MODELS = [(path.parents[1].name, path.stem) for path in sorted(SAMPLES_DIRECTORY.glob("*/predictions/*.npz"))]
CONTEXT_MANIFEST = SAMPLES_DIRECTORY / "unreleased" / "model.json"  # format 2, for the tensors of 0.1.0's stored model
# As fractions of a column's largest value. Rounding on another CPU moves a few tracked particles across a bin edge.
TOLERANCE = 1e-4
TRACKED_TOLERANCE = 2e-3


@pytest.fixture(params=RELEASES)
def sample_directory(request, tmp_path):
    """Return a temporary copy of each release's samples."""
    return unpack_samples(SAMPLES_DIRECTORY / request.param, tmp_path)


def read_expected(directory):
    """Return the contents that the release recorded for the samples in `directory`."""
    return json.loads((directory / EXPECTED_FILE).read_text())


def read_database_version(path):
    """Return the `user_version` of the SQLite database at `path`."""
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_every_kind_and_version_has_a_sample(tmp_path):
    assert version("beamtwin") in RELEASES
    directories = [unpack_samples(SAMPLES_DIRECTORY / release, tmp_path / release) for release in RELEASES]
    models = [(directory.name, name) for directory in directories for name in find_model_directories(directory)]
    assert sorted(models) == SAMPLE_MODELS

    def read_json_files(name):
        return [json.loads(path.read_text()) for path in tmp_path.rglob(name)]

    manifests = [*read_json_files("model.json"), json.loads(CONTEXT_MANIFEST.read_text())]
    assert {manifest["kind"] for manifest in manifests} == set(MODEL_KINDS)
    feature_names = {manifest["architecture"].get("features", {}).get("name") for manifest in manifests}
    assert feature_names - {None} == set(FEATURE_SETS)
    entry_kinds = {entry["kind"] for directory in directories for entry in read_expected(directory)["journal"]}
    assert entry_kinds == set(EntryKind)
    table_metadata = [pyarrow.parquet.read_schema(path).metadata for path in tmp_path.rglob(IMPORTED_FILE)]
    assert {
        "model": {manifest["format"] for manifest in manifests},
        "comparison": {comparison["format"] for comparison in read_json_files("comparison.json")},
        "journal": set(map(read_database_version, tmp_path.rglob(JOURNAL_FILENAME))),
        "observations": set(map(read_database_version, tmp_path.rglob(OBSERVATIONS_FILENAME))),
        "imported table": {int(metadata[b"beamtwin.import"]) for metadata in table_metadata},
    } == {name: set(range(1, latest_version + 1)) for name, latest_version in FORMAT_VERSIONS.items()}


@pytest.mark.parametrize(("release", "name"), SAMPLE_MODELS)
def test_stored_model_reproduces_its_predictions(release, name, tmp_path):
    model = load_model(find_model_directories(unpack_samples(SAMPLES_DIRECTORY / release, tmp_path))[name], "cpu")
    with np.load(tmp_path / "predictions" / f"{name}.npz") as archive:
        stored = dict(archive)
    rows = {key: stored.pop(key) for key in (*model.manifest.inputs, *model.manifest.array_inputs)}
    predicted = model.predict(rows)
    relative_tolerance = TRACKED_TOLERANCE if model.manifest.kind == "corrected-optics/1" else TOLERANCE
    for key, values in stored.items():
        np.testing.assert_allclose(
            predicted[key], values, rtol=0, atol=relative_tolerance * abs(values).max(), equal_nan=False, err_msg=key
        )


def assert_resaved_model_is_identical(source_directory, output_directory):
    """Assert that loading and saving the model in `source_directory` reproduces its tensors and manifest."""
    load_model(source_directory, "cpu").save(output_directory)
    (tensors_path,) = source_directory.glob("*.safetensors")
    assert (output_directory / tensors_path.name).read_bytes() == tensors_path.read_bytes()
    # Saving writes the optional keys that the source omits, so the manifests are compared after parsing.
    expected = read_manifest(source_directory)
    resaved = read_manifest(output_directory)
    assert resaved == expected
    assert resaved.version == expected.version
    assert json.dumps(resaved.architecture) == json.dumps(expected.architecture)  # includes the order of the keys


@pytest.mark.parametrize(("release", "name"), SAMPLE_MODELS)
def test_resaved_sample_model_is_identical(release, name, tmp_path):
    model_directories = find_model_directories(unpack_samples(SAMPLES_DIRECTORY / release, tmp_path))
    assert_resaved_model_is_identical(model_directories[name], tmp_path / "resaved")


@pytest.mark.parametrize("name", list_builtin_machines())
def test_resaved_builtin_model_is_identical(name, tmp_path):
    assert_resaved_model_is_identical(MACHINES_DIRECTORY / name, tmp_path / "resaved")


def test_resaved_model_keeps_its_context(tmp_path):
    model_directory = unpack_samples(SAMPLES_DIRECTORY / "0.1.0", tmp_path) / "state" / "models" / "1"
    (model_directory / "model.json").write_bytes(CONTEXT_MANIFEST.read_bytes())
    assert read_manifest(model_directory).context == "TOY:SPECIES = 'argon'"
    assert_resaved_model_is_identical(model_directory, tmp_path / "resaved")


def test_stored_state_matches_expected_contents(sample_directory):
    assert read_contents(sample_directory) == read_expected(sample_directory)


def test_history_and_models_commands_read_stored_state(sample_directory):
    config = sample_directory / CONFIG_FILE
    stored = read_expected(sample_directory)
    texts = [entry["text"] for entry in stored["journal"]]
    exported = json.loads(invoke_cli("history", config, "--format", "json"), parse_constant=pytest.fail)
    assert [entry["details"] for entry in exported] == [entry["details"] for entry in stored["journal"]]
    table = csv.DictReader(io.StringIO(invoke_cli("history", config, "--format", "csv")))
    assert [row["text"] for row in table] == texts
    lines = invoke_cli("history", config)
    assert all(text in lines for text in texts)
    intent = find_last_entry(stored, "intent")
    snapshot = invoke_cli("history", config, "--proposal", intent["proposal"], "--snapshot", "after")
    assert f'"{find_last_entry(stored, "outcome")["details"]["left"]["b"][0]}"' in snapshot

    (current,) = (line for line in invoke_cli("models", config).splitlines() if line.startswith("* 1"))
    assert current.endswith(stored["verdicts"][0])
    assert "adapted/1" in invoke_cli("models", config, "show", 1)
    assert "Rolled back from model 1" in invoke_cli("models", config, "rollback")


def find_last_entry(stored, kind):
    """Return the last journal entry of `kind` in `stored`."""
    return next(entry for entry in reversed(stored["journal"]) if entry["kind"] == kind)


def test_agent_resumes_from_stored_state(sample_directory, harness, epics_base):
    stored = read_expected(sample_directory)
    move = find_last_entry(stored, "intent")
    harness.start_soft_ioc((sample_directory / DATABASE_FILE).read_text())
    for knob, value in move["details"]["target"].items():
        assert harness.put(f"TOY:{knob.upper()}:SP", value)
    assert harness.put("TOY:SOURCE", 10.5)  # for a reading that is newer than the setpoints
    harness.start_agent(sample_directory / CONFIG_FILE)
    assert harness.get("TWIN:MODEL") == find_last_entry(stored, "swap")["details"]["serving"]
    switches = [harness.get(f"TWIN:{name}", datatype=float) for name in ("ENABLE", "LOCK:A", "MAX:B", "MIN:LOSS")]
    assert switches == [0, 1, 8, -1]
    point_count = sum("argon" in point["context"] for point in stored["visits"])
    wait_until(lambda: harness.get("TWIN:CAL:VISITS") >= point_count > 1)
    # The store grows once the stored operating points are fitted.
    observation_store = ObservationStore(sample_directory / "state")
    wait_until(lambda: len(list(observation_store.read_observations())) > len(stored["observations"]), 60)

    for name, value in (("ENABLE", 1), ("LOCK:A", 0), ("UNDO", move["proposal"])):
        assert harness.put(f"TWIN:{name}", value), harness.message
    assert harness.wait_for_outcome() == "IDLE", harness.message
    assert {knob: harness.get(f"TOY:{knob.upper()}:SP") for knob in "ab"} == move["details"]["start"]
    assert harness.stop_process("agent") == 0
    current_contents = read_contents(sample_directory)
    for section in ("journal", "observations"):
        assert current_contents[section][: len(stored[section])] == stored[section]


def read_files(directory):
    """Return the bytes of each file under `directory`, except empty files and SQLite's shared-memory index."""
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".sqlite-shm")
    return {path: content for path in paths if (content := path.read_bytes())}


@pytest.mark.parametrize(
    ("name", "commands"),
    [
        (
            "models/plain/model.json",
            ["models promote models/plain", "train --data imported.parquet --out models/plain"],
        ),
        ("state/models/1/model.json", ["models show 1", "retrain"]),
        ("state/models/1/comparison.json", ["models show 1"]),
        (f"state/{JOURNAL_FILENAME}", ["history", "models", "models rollback", "models promote 1", "retrain"]),
        (f"state/{OBSERVATIONS_FILENAME}", ["retrain", "import --recorded --out imported.parquet"]),
        (IMPORTED_FILE, ["retrain --data imported.parquet", "import --recorded --out imported.parquet"]),
    ],
)
def test_newer_format_is_rejected_and_not_modified(name, commands, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_samples(SAMPLES_DIRECTORY / RELEASES[-1], tmp_path))
    if (path := tmp_path / name).suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99, "new": True}))
    elif path.suffix == ".parquet":
        table = pyarrow.parquet.read_table(path).replace_schema_metadata({"beamtwin.import": "99"})
        pyarrow.parquet.write_table(table, path)
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA user_version = 99")
    initial_contents = read_files(tmp_path)
    for verb, *options in map(str.split, commands):
        with pytest.raises(BeamtwinError, match=f"{path.name}: format 99, .*upgrade beamtwin"):
            invoke_cli(verb, CONFIG_FILE, *options)
    if path.name == JOURNAL_FILENAME:  # the agent's write path
        with pytest.raises(JournalError, match="upgrade beamtwin"):
            Journal(path.parent).append(JournalEntry(EntryKind.NOTE))
    elif path.name == OBSERVATIONS_FILENAME:
        with pytest.raises(ObservationStoreError, match="upgrade beamtwin"):
            ObservationStore(path.parent).save_calibration("", {})
    assert read_files(tmp_path) == initial_contents


def test_manifest_is_not_subject_to_config_validation(tmp_path):
    path = unpack_samples(SAMPLES_DIRECTORY / RELEASES[-1], tmp_path) / "models" / "optics" / "model.json"
    manifest = json.loads(path.read_text())
    manifest["array_outputs"]["q2_x_xp"]["axes"][0]["units"] = "longer than a config allows"
    path.write_text(json.dumps(manifest))
    assert read_manifest(path.parent).model_dump(mode="json")["array_outputs"] == manifest["array_outputs"]
