"""A running agent reloads its model after promotions and rollbacks."""

import json

import numpy as np
import pytest
import reload_traffic
from epics_harness import wait_until

from beamtwin import load_model
from beamtwin.config.load import load_config
from beamtwin.config.measurements import INVALID_SEVERITY
from beamtwin.storage.journal import read_journal
from beamtwin.storage.model_store import ModelStore
from beamtwin.training.retraining.promotion import roll_back


def create_model_variant(model_directory, halo_offset=0.0):
    """Return the toy model with `halo_offset` added to its halo, and with inputs `a` and `b` swapped in order."""
    model = load_model(model_directory)
    order = [1, 0, 2]
    network = model.network
    for name in ("input_slope", "input_offset", "input_gain", "input_shift"):
        network.get_buffer(name).copy_(network.get_buffer(name)[order])
    network.layers[0][0].copy_(network.layers[0][0][:, order])
    network.offset[1] += halo_offset
    inputs = {name: model.manifest.inputs[name] for name in ("b", "a", "source")}
    model.manifest = model.manifest.model_copy(update={"inputs": inputs})
    return model


def test_reload_drops_no_update_waits_for_ramp_and_rejects_invalid_models(start_toy_agent, toy_model):
    harness = start_toy_agent()
    config = load_config(harness.directory / "toy.yaml")
    store = ModelStore(config)
    initial_version = harness.get("TWIN:MODEL")
    for halo_offset in (10, 20, np.nan, 30, 40, 50):
        store.add_model(create_model_variant(toy_model, halo_offset).save, None)

    with reload_traffic.generate_traffic(harness, "TOY:B:SP", "TOY:B:RB", "TWIN:PRED:HALO", 2.0) as traffic:
        for model_number in (1, 2):
            harness.wait_for_value("TWIN:MODEL", reload_traffic.force_promote(config, model_number))
    assert (traffic.dropped_updates, traffic.interruptions) == ([], [])
    harness.put("TOY:B:SP", 2)
    wait_until(lambda: harness.get("TWIN:PRED:HALO") == pytest.approx(20 - 0.4, abs=0.05))
    assert harness.get("TWIN:WHATIF:PRED:HALO") == pytest.approx(20 - 0.4, abs=0.05)

    current_version = harness.get("TWIN:MODEL")
    next(store.get_directory(4).glob("*.safetensors")).write_bytes(b"truncated")
    for model_number, change in ((5, {"format": 99}), (6, {"outputs": {}})):
        manifest_path = store.get_directory(model_number) / "model.json"
        manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | change))
    for model_number, reason in ((3, "no finite"), (4, "damaged"), (5, "upgrade beamtwin"), (6, "not among")):
        store.set_promoted(store.list_promoted(), [1, 2, model_number], "Manual promotion.")
        harness.wait_for_message(reason)
        assert f"Still serving model {current_version}" in harness.message
        assert harness.get("TWIN:MODEL") == current_version
        assert harness.get("TWIN:PRED:HALO").severity < INVALID_SEVERITY

    harness.stop_process("agent")
    harness.start_agent("toy.yaml")
    assert harness.get("TWIN:MODEL") == current_version
    assert "The promoted model cannot be used" in harness.message
    roll_back(config)
    harness.wait_for_message("the current model again")
    proposal_id = harness.propose()
    roll_back(config)
    harness.wait_for_value("TWIN:PROPOSAL:STATE", "EXPIRED")
    assert not harness.put("TWIN:ACCEPT", proposal_id)
    assert "the model has changed" in harness.message

    proposal_id = harness.propose()
    assert harness.get("TWIN:PROPOSAL:PRED:HALO") > 3  # the initial model predicts a halo below 1
    assert harness.put("TWIN:ACCEPT", proposal_id)
    roll_back(config)
    harness.wait_for_value("TWIN:MODEL", initial_version)
    wait_until(lambda: [entry.kind for entry in read_journal(config.state)].count("swap") == 9)
    kinds = [entry.kind for entry in read_journal(config.state) if entry.kind in ("outcome", "swap")]
    assert (kinds[-2:], harness.get("TWIN:PROPOSAL:STATE")) == (["outcome", "swap"], "APPLIED")
    wait_until(lambda: harness.get("TWIN:CAL:VISITS") >= 2 and harness.get("TWIN:TRUST") == "OK")
    assert harness.get("TWIN:PRED:SPOT") == pytest.approx(harness.get("TOY:SPOT"), rel=0.02)
