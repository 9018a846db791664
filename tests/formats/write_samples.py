"""Write this release's samples of the stored formats into a new directory beside this file.

    PYTHONPATH=tests/support python tests/formats/write_samples.py

It requires EPICS base. Networks are trained normally, but with narrow layers to keep the samples small.
"""

import getpass
import json
import re
import shutil
import socket
import sys
import tempfile
from contextlib import chdir, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import numpy as np
import spot_camera
import toy_machine
import yaml
from caproto import ErrorResponseReceived
from caproto.sync.client import write
from epics_harness import EpicsHarness, LoopbackNetwork, wait_until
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

from beamtwin import load_model
from beamtwin.builtin.rfq.paper_recipes import PAPER_RECIPES
from beamtwin.config.builtin import MACHINES_DIRECTORY
from beamtwin.storage.observation_store import ObservationStore
from beamtwin.training.data.table_writer import write_table
from beamtwin.training.fitting import ensemble_fit
from beamtwin.training.fitting.recipes import choose_recipe

PREDICTED_ROW_COUNT = 3
WEIGHT_PERIOD = 127  # a prime, so that the rows of a matrix differ
DATABASE = (
    toy_machine.DATABASE
    + toy_machine.PERMIT_DATABASE
    + '\nrecord(stringout, "TOY:SPECIES") { field(VAL, "argon") field(PINI, YES) }\n'
)
TOY_CHANGES = {
    "model": "models/plain",
    "context": "TOY:SPECIES",
    "inputs.a.tune.ramp_rate": 2,
    "inputs.b.tune.ramp_rate": 8,
    "inputs.b.column": {"name": "field", "scale": 2, "offset": -1},
    "outputs.spot.measured": {"pv": "TOY:SPOT", "scale": 1.1},
    "safety.runs": {"reach": 3},
}


def choose_narrow_recipe(name, row_count):
    """Return the recipe `name` for `row_count` rows, reduced to a minimal network."""
    return replace(choose_recipe(name, row_count), members=2, width=8, blocks=1)


def train_model(directory, name, config_text, data, *options):
    """Train the model `name` into `directory`/models. `data` is a table, or the number of rows to generate."""
    config_path = Path(f"{name}.yaml")
    data_path = Path(f"{name}.h5")
    config_path.write_text(config_text)
    if isinstance(data, int):
        invoke_cli("generate", config_path, "--samples", data, "--out", data_path)
    else:
        write_table(data, data_path)
    invoke_cli("train", config_path, "--data", data_path, "--out", directory / "models" / name, *options)


def format_reduced_image_config():
    """Return the YAML of `lebt-phase-space`, reduced to three images and one station."""
    content = yaml.safe_load((MACHINES_DIRECTORY / "lebt-phase-space.yaml").read_text())
    image_names = ("entrance_x_xp", "entrance_y_yp", "q2_x_xp")
    for section in ("inputs", "outputs"):
        content[section] = {
            key: spec for key, spec in content[section].items() if "shape" not in spec or key in image_names
        }
    for name in ("transmission", "transmission_q4", "transmission_q6"):
        del content["outputs"][name]
    return yaml.safe_dump(content | {"objectives": {}}, sort_keys=False)


def generate_toy_table(row_count, seed):
    """Return `row_count` rows of the toy machine, with `b` stored as the scaled column `field`."""
    table = toy_machine.generate_table(row_count, seed)
    return {"field": (table.pop("b") + 1) / 2, **table}


def write_models(directory):
    """Train the sample models into `directory`/models."""
    rfq_config = (MACHINES_DIRECTORY / "rfq-design.yaml").read_text()
    image_config = format_reduced_image_config()
    train_model(directory, "plain", toy_machine.format_config(TOY_CHANGES), generate_toy_table(100, 0))
    train_model(directory, "rfq-cells", rfq_config, 60)
    with patch.dict(PAPER_RECIPES, rfqnet1=replace(PAPER_RECIPES["rfqnet1"], depth=2, width=8)):
        train_model(directory, "sigmoid", rfq_config, 60, "--recipe", "rfqnet1", "--epochs", 300)
    train_model(directory, "components", spot_camera.CONFIG, spot_camera.generate_table(60, 0))
    train_model(directory, "optics", image_config, 60)
    train_model(directory, "autoencoders", image_config, 60, "--recipe", "paper", "--epochs", 1)
    compress_model(directory / "models" / "autoencoders")


def compress_model(directory):
    """Replace the autoencoder model in `directory` with a zip file.

    This kind has at least 2.6 MB of weights, so each tensor repeats its first `WEIGHT_PERIOD` values to be
    compressible.
    """
    model = load_model(directory, "cpu")
    for weights in model.network.parameters():
        weights.numpy()[...] = np.resize(weights.numpy().ravel()[:WEIGHT_PERIOD], weights.shape)
    model.network.loss_predictor[-1].bias.fill_(0.5)  # a transmission saturated at 0 or 100 % would hide a regression
    model.save(directory)
    shutil.make_archive(directory, "zip", directory)
    shutil.rmtree(directory)


def record_session(harness, config_path):
    """Operate an agent so that it stores every kind of journal entry, two calibrations and an undoable move."""

    def put_command(name, value):
        """Put with caproto, which sends the user and host names that `main` patches. Return whether it succeeded."""
        try:
            return write(f"TWIN:{name}", value, notify=True, repeater=False, timeout=20).status.success
        except ErrorResponseReceived:
            return False

    def request_proposal(verb="PROPOSE", value=1):
        assert put_command(verb, value), harness.message
        assert harness.wait_for_outcome() == "READY", harness.message
        return int(harness.get("TWIN:PROPOSAL:ID"))

    def apply_proposal(proposal_id):
        assert put_command("ACCEPT", proposal_id), harness.message
        assert harness.wait_for_outcome() == "APPLIED", harness.message
        return proposal_id

    def change_model(*arguments):
        previous_version = harness.get("TWIN:MODEL")
        invoke_cli("models", config_path, *arguments)
        wait_until(lambda: harness.get("TWIN:MODEL") != previous_version)

    def count_observations():
        return len(list(observation_store.read_observations()))

    observation_store = ObservationStore(config_path.parent / "state")
    harness.start_soft_ioc(DATABASE)
    harness.start_agent(config_path)
    wait_until(lambda: harness.get("TWIN:CAL:VISITS"))
    assert not put_command("ACCEPT", 99)
    assert not put_command("MAX:B", float("nan"))
    request_proposal()
    assert put_command("REJECT", 1)
    assert put_command("UNDO", apply_proposal(request_proposal()))
    assert harness.wait_for_outcome() == "IDLE"
    assert put_command("ACCEPT", request_proposal())
    assert put_command("ABORT", 1)
    assert harness.wait_for_outcome() == "ABORTED"
    apply_proposal(request_proposal("PROPOSE:RUN", 2))

    write_table(generate_toy_table(60, 1) | {"spot": 1.1 * generate_toy_table(60, 1)["spot"]}, Path("measured.csv"))
    invoke_cli("retrain", config_path, "--data", "measured.csv", "--no-recorded", "--report", "report.html")
    change_model("promote", 1, "--force")
    change_model("rollback")
    change_model("promote", 1, "--force")
    for species, source in (("xenon", 11), ("argon", 10)):
        previous_count = count_observations()
        assert harness.put("TOY:SPECIES", species)
        assert harness.put("TOY:SOURCE", source)  # for a fresh reading
        wait_until(lambda previous_count=previous_count: count_observations() > previous_count)
        wait_until(lambda: len(observation_store.read_calibrations()) == 2)
    apply_proposal(request_proposal("RESTORE", 1))
    for name, value in {"WEIGHT:SPOT": 2, "MIN:LOSS": -1, "MAX:B": 8, "LOCK:A": 1, "ENABLE": 0}.items():
        assert put_command(name, value), harness.message
    assert harness.stop_process("agent") == 0
    for lock in config_path.parent.rglob("*.lock"):
        lock.unlink()


def write_expected(directory):
    """Write each model's predictions, and the expected contents of the state, into `directory`."""
    copy_directory = unpack_samples(directory, Path("copy"))
    (directory / "predictions").mkdir()
    for name, model_directory in find_model_directories(copy_directory).items():
        model = load_model(model_directory, "cpu")
        rows = {key: model.sample[key][:PREDICTED_ROW_COUNT] for key in model.manifest.inputs}
        rows |= {key: arrays[0] for key, arrays in model.sample_arrays.items()}
        np.savez_compressed(directory / "predictions" / name, **rows, **model.predict(rows))
    lines = {key: ",\n".join(map(json.dumps, items)) for key, items in read_contents(copy_directory).items()}
    body = ",\n".join(f'"{key}": [\n{items}\n]' for key, items in lines.items())
    (directory / EXPECTED_FILE).write_text(f"{{\n{body}\n}}\n")


def check_anonymous(directory, names):
    """Assert that no file under `directory` contains any of `names`."""
    pattern = re.compile(rb"\b(%s)\b" % b"|".join(re.escape(name.strip("/").encode()) for name in names))
    for path in filter(Path.is_file, directory.rglob("*")):
        assert not (match := pattern.search(path.read_bytes())), f"{path}: {match.string[match.start() - 40 :][:80]}"


def main():
    """Write the samples, unless this version already has them."""
    if (output_directory := SAMPLES_DIRECTORY / version("beamtwin")).exists():
        sys.exit(
            f"{output_directory}: already exists, and a release's samples are immutable; increase the version first"
        )
    private_names = getpass.getuser(), socket.gethostname(), str(SAMPLES_DIRECTORY.parents[1])
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        chdir(temporary_directory),
        patch("getpass.getuser", lambda: "operator"),
        patch("socket.gethostname", lambda: "console"),
        patch.object(ensemble_fit, "choose_recipe", choose_narrow_recipe),
        closing(LoopbackNetwork()) as network,
        EpicsHarness(network, temporary_directory) as harness,
    ):
        write_models(directory := Path("samples"))
        (directory / CONFIG_FILE).write_text(toy_machine.format_config(TOY_CHANGES))
        (directory / DATABASE_FILE).write_text(DATABASE)
        record_session(harness, directory / CONFIG_FILE)
        invoke_cli("import", directory / CONFIG_FILE, "--recorded", "--out", directory / IMPORTED_FILE)
        write_expected(directory)
        for sidecar in directory.glob("state/*.sqlite-*"):  # a reader leaves an empty write-ahead log
            assert sidecar.suffix == ".sqlite-shm" or not sidecar.stat().st_size
            sidecar.unlink()
        check_anonymous(Path("copy"), [*private_names, temporary_directory])
        shutil.copytree(directory, output_directory)
    print(f"Wrote {output_directory}.")


if __name__ == "__main__":
    main()
