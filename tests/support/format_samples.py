"""Read a release's samples of the stored formats. Shared by the sample writer and the compatibility tests."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from typer.testing import CliRunner

from beamtwin.calibration.serialization import deserialize_points
from beamtwin.cli.main import app
from beamtwin.config.load import load_config
from beamtwin.storage.journal import read_journal
from beamtwin.storage.model_directory import read_manifest
from beamtwin.storage.model_store import ModelStore, apply_promotion
from beamtwin.storage.observation_store import ObservationStore
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.data.observations import load_observations

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "formats"
CONFIG_FILE = "machine.yaml"
DATABASE_FILE = "machine.db"
IMPORTED_FILE = "imported.parquet"
EXPECTED_FILE = "expected.json"


def invoke_cli(*arguments):
    """Run `beamtwin` with `arguments` in this process, assert that it succeeds, and return its stdout."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def unpack_samples(source_directory, directory):
    """Copy `source_directory` to `directory`, unzip its models, and return `directory`.

    Tests use a copy because opening a state directory may modify it.
    """
    shutil.copytree(source_directory, directory, dirs_exist_ok=True)
    for archive in directory.glob("models/*.zip"):
        shutil.unpack_archive(archive, archive.with_suffix(""))
    return directory


def find_model_directories(directory):
    """Return the model directories under `directory`, keyed by the stem of their predictions file."""
    model_directories = (path.parent for path in sorted(directory.rglob("model.json")))
    return {
        f"stored-{model_directory.name}" if model_directory.name.isdecimal() else model_directory.name: model_directory
        for model_directory in model_directories
    }


def read_contents(directory):
    """Return what this release reads from `directory`, as JSON data. NaN becomes a string so that it compares equal."""
    config = load_config(directory / CONFIG_FILE)
    store = ModelStore(config)
    manifest = read_manifest(apply_promotion(config).model)
    recorded = load_observations(config)
    imported = load_training_data([directory / IMPORTED_FILE], config)
    comparisons = {model_number: store.read_comparison(model_number) for model_number in store.list_numbers()}
    stored_keys = {
        "observations": "readings",
        "repeat_count": "repeats",
        "uncalibrated": "bare",
        "standard_errors": "errors",
    }
    content = {
        "journal": list(map(asdict, read_journal(config.state))),
        "observations": [
            [*origin, inputs.tolist(), outputs.tolist()]
            for origin, inputs, outputs in zip(
                recorded.origins[["time", "context"]].tolist(), recorded.inputs, recorded.outputs, strict=True
            )
        ],
        "visits": [
            {"context": context}
            | {stored_keys.get(name, name): value for name, value in asdict(point).items() if name != "setpoints"}
            for context, data in ObservationStore(config.state).read_calibrations().items()
            for point in deserialize_points(config, manifest, data)
        ],
        "imported": [[*row] for row in zip(imported.inputs.tolist(), imported.outputs.tolist(), strict=True)],
        "promoted": store.list_promoted(),
        "verdicts": [comparison and comparison.verdict for comparison in comparisons.values()],
        "versions": [
            read_manifest(model_directory).version for model_directory in find_model_directories(directory).values()
        ],
    }
    return json.loads(json.dumps(content), parse_constant=str)
