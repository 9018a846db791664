"""A retrained model applies only in its context: the store's commands, and the agent's catalog."""

import json
import math
import shutil

import pytest
from epics_harness import wait_until
from retraining_harness import RetrainingHarness
from toy_machine import DATABASE, PERMIT_DATABASE, START_SETTINGS, compute_spot

from beamtwin import BeamtwinError, load_model
from beamtwin.agent.check.models import ModelCheck
from beamtwin.agent.model_reloader import load_initial_model
from beamtwin.storage.model_directory import read_manifest
from beamtwin.storage.model_store import ModelStore

ARGON = "ION = 'argon'"
XENON = "ION = 'xenon'"
NEON = "ION = 'neon'"
CHANGES = {"context": "ION"}
REGION = ([-0.9, 1, 9.9], [-0.3, 3, 10.1])


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, toy_model):
    """Return a directory in which model 1 is promoted for argon, and then model 2 for xenon."""
    retraining = RetrainingHarness(tmp_path_factory.mktemp("contexts"), toy_model, CHANGES)
    retraining.record_observations(REGION, 30, lambda *row: 1.3 * compute_spot(*row), ARGON)
    retraining.record_observations(REGION, 30, lambda *row: 0.7 * compute_spot(*row), XENON)
    for context in ("argon", "xenon"):
        retraining("retrain", "--context", context)
        retraining("models", "promote")
    return retraining.directory


@pytest.fixture
def retraining(template_directory, tmp_path, toy_model):
    """Return a harness on a copy of `template_directory`."""
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    return RetrainingHarness(tmp_path, toy_model, CHANGES)


def select_models(retraining):
    """Return the numbers of the models for argon, xenon and neon."""
    store = ModelStore(retraining.config)
    return list(map(store.assign_models(store.list_promoted()).select_model, (ARGON, XENON, NEON)))


def downgrade_to_format_1(retraining):
    """Rewrite the stored manifests as the release without contexts wrote them."""
    for path in retraining.config.state.glob("models/*/model.json"):
        manifest = json.loads(path.read_text())
        del manifest["context"]
        path.write_text(json.dumps(manifest | {"format": 1}))


def test_each_context_is_retrained_from_and_served_by_a_model_that_is_valid_there(retraining, toy_model, caplog):
    base_version = read_manifest(toy_model).version
    assert [retraining.load_stored_model(number).manifest.context for number in (1, 2)] == [ARGON, XENON]
    assert ModelStore(retraining.config).read_comparison(2).incumbent == base_version
    assert select_models(retraining) == [1, 2, None]
    scopes = [f"for {XENON}", f"for {ARGON}", "for every other context"]
    model_check = ModelCheck(retraining.config)
    assert [(level, text.partition(":")[0]) for level, text in model_check.results] == [("ok", s) for s in scopes]
    values = START_SETTINGS | {"source": 10.0, "spot": 0.7 * compute_spot(**START_SETTINGS)}
    assert [len(list(model_check.check_present_values(values, name))) for name in (XENON, ARGON)] == [0, 1]
    current_lines = [line for line in retraining("models").splitlines()[:-1] if line.startswith("*")]
    assert all(scope in line for scope, line in zip(reversed(scopes), current_lines, strict=True))
    assert f"valid only for {ARGON}" in retraining("models", "show", 1)
    assert load_model(retraining.config_path).manifest.version == base_version
    assert f"is not used here, but the agent serves it for {ARGON}" in caplog.text


def test_promotion_and_rollback_change_one_context(retraining, toy_model):
    with pytest.raises(BeamtwinError, match=f"already the current model for {ARGON}"):
        retraining("models", "promote", 1)
    assert f"to {read_manifest(toy_model).version}, for {XENON}" in retraining("models", "rollback")
    assert select_models(retraining) == [1, None, None]
    with pytest.raises(BeamtwinError, match=f"valid only for {XENON}"):
        retraining("models", "promote", 2, "--context", "argon")
    assert "in place of their own models" in retraining("models", "promote", toy_model, "--force")
    assert select_models(retraining) == [3, 3, 3]


def test_context_of_format_1_model_is_inferred_from_the_observations(retraining):
    downgrade_to_format_1(retraining)
    assert select_models(retraining) == [1, 2, None]
    store = ModelStore(retraining.config)
    (store.get_directory(2) / "comparison.json").unlink()
    assignment = store.assign_models([2])
    assert "does not record which" in assignment.get_warning(ARGON)
    assert (assignment.select_model(NEON), assignment.get_warning(NEON)) == (None, None)


def test_model_of_another_context_is_untrusted_if_no_other_is_available(retraining, tmp_path):
    (directory := tmp_path / "other").mkdir()
    config = RetrainingHarness(directory, ModelStore(retraining.config).get_directory(1), CHANGES).config
    catalog = load_initial_model(config).catalog
    predictor = catalog.select_predictor(XENON)
    row = [-0.7, 2.0, 10.0]
    for context, state, is_unknown in ((XENON, "EXTRAPOLATING", True), (ARGON, "OK", False)):
        predictor.set_context_warning(catalog.assignment.get_warning(context))
        assert predictor.evaluate_trust(row)[0] == state
        assert math.isnan(predictor.predict_details(row)[0][0]) == is_unknown


def test_damaged_model_of_one_context_leaves_the_others_in_service(retraining):
    next(ModelStore(retraining.config).get_directory(1).glob("*.safetensors")).write_bytes(b"truncated")
    served_model = load_initial_model(retraining.config)
    assert "damaged" in served_model.error_message
    assert served_model.catalog.assignment.active_keys == [2, None]


def test_agent_switches_model_with_context_and_follows_a_rollback(retraining, harness, epics_base, toy_model):
    ion_record = 'record(stringout, "ION") { field(VAL, "neon") field(PINI, YES) }'
    harness.start_soft_ioc("\n".join([DATABASE, PERMIT_DATABASE, ion_record]))
    harness.start_agent(retraining.config_path)
    versions = [read_manifest(toy_model).version, *(retraining.load_stored_model(n).manifest.version for n in (1, 2))]

    def wait_for_model(number, factor):
        harness.wait_for_value("TWIN:MODEL", versions[number])
        expected = pytest.approx(factor * compute_spot(**START_SETTINGS), rel=0.04)
        wait_until(lambda: harness.get("TWIN:PRED:SPOT:RAW") == expected, message=lambda: harness.message)

    for ion, number, factor in (("neon", 0, 1), ("argon", 1, 1.3), ("neon", 0, 1), ("xenon", 2, 0.7)):
        assert harness.put("ION", ion)
        wait_for_model(number, factor)
    retraining("models", "rollback")
    wait_for_model(0, 1)
    assert harness.put("ION", "argon")
    wait_for_model(1, 1.3)
    assert "Traceback" not in harness.read_log("agent")
