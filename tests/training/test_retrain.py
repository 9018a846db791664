"""Tests of retraining, candidate evaluation and the model store, on the toy machine."""

import shutil
import sqlite3

import numpy as np
import pandas as pd
import pytest
import toy_machine
from hypothesis import given, settings
from hypothesis import strategies as st
from retraining_harness import RetrainingHarness

from beamtwin import BeamtwinError, load_model
from beamtwin.storage.journal import read_journal
from beamtwin.storage.model_store import ModelStore
from beamtwin.storage.observation_store import ObservationStore, StoredObservation, get_variable_definitions
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.training.data.dataset import ORIGIN_DTYPE, Dataset
from beamtwin.training.data.observations import load_observations
from beamtwin.training.retraining.measurements import MeasurementSelection, load_measurements
from beamtwin.training.retraining.steady_state_segments import aggregate_segments, select_holdout

LOW_REGION = ([-0.9, 1, 9.9], [-0.5, 3, 10.1])
HIGH_REGION = ([0.4, 7, 9.9], [0.8, 9, 10.1])
FULL_RANGE = [-1, 0, 8], [1, 10, 12]


@pytest.fixture
def retraining(tmp_path, toy_model):
    """Return a harness whose initial model is `toy_model`."""
    return RetrainingHarness(tmp_path, toy_model)


def read_report(retraining):
    """Return the HTML report of model 1, and assert that all its figures were drawn."""
    page = (retraining.config.state / "models" / "1" / "report.html").read_text()
    assert "could not be drawn" not in page
    return page


def compute_perturbed_spot(a, b, source):
    """Return the toy spot size with an offset and a sinusoidal error."""
    return toy_machine.compute_spot(a, b, source) + 0.5 + 0.1 * np.sin(6 * a)


@pytest.fixture(scope="module")
def retrained_template(tmp_path_factory, toy_model):
    """Return the directory of a harness that has retrained model 1 on `LOW_REGION`, and the output of `retrain`."""
    harness = RetrainingHarness(tmp_path_factory.mktemp("retrained"), toy_model)
    harness.record_observations(LOW_REGION, 100, compute_perturbed_spot)
    return harness.directory, harness("retrain")


@pytest.fixture
def retrained(retrained_template, tmp_path, toy_model):
    """Return a harness in a copy of `retrained_template`."""
    shutil.copytree(retrained_template[0], tmp_path, dirs_exist_ok=True)
    return RetrainingHarness(tmp_path, toy_model)


def test_import_exports_recorded_observations(retrained):
    exported = retrained.directory / "recorded.parquet"
    assert "Kept 100 of 100" in retrained("import", "--recorded", "--out", exported)
    assert list(pd.read_parquet(exported)["spot"]) == list(load_observations(retrained.config).outputs[:, 0])


def test_retrain_reports_comparison(retrained_template, retrained):
    assert "better than toy-" in retrained_template[1]
    page = read_report(retrained)
    errors = ModelStore(retrained.config).read_comparison(1).outputs["spot"]
    assert all(f">{error:.3g}<" in page for error in (errors.incumbent, errors.candidate))
    assert 'alt="Loss curve"' in page


def test_patch_acts_only_on_measured_region_and_outputs(retrained, toy_model):
    base = load_model(toy_model)
    patched = retrained.load_stored_model(1)
    base_error = retrained.compute_mean_error(base, LOW_REGION, compute_perturbed_spot)
    assert retrained.compute_mean_error(patched, LOW_REGION, compute_perturbed_spot) < base_error / 20
    distant_rows = retrained.sample_rows(([0, 0, 8], [1, 10, 12]), 200)
    means, sigmas = patched.predict_rows(distant_rows)
    np.testing.assert_allclose(means, base.predict_rows(distant_rows)[0], rtol=1e-12)
    assert (sigmas[:, 0] > 0.1).all()  # The sigma reflects the observed model error.
    uniform_rows = retrained.sample_rows(FULL_RANGE, 200)
    unmeasured = [np.array(model.predict_rows(uniform_rows))[..., 1] for model in (patched, base)]
    np.testing.assert_allclose(*unmeasured, rtol=1e-9)


def test_session_matches_batch_prediction_of_patched_model(retrained):
    model = retrained.load_stored_model(1)
    session = InferenceSession(model)
    for row in (*retrained.sample_rows(LOW_REGION, 3), *retrained.sample_rows(FULL_RANGE, 20)):
        session.inputs[:] = row
        np.testing.assert_allclose(session(), np.array(model.predict_rows(row[None]))[:, 0], 1e-3, 1e-5)


def test_worse_external_model_is_neither_promoted_nor_stored(retrained, toy_model):
    retrained("models", "promote")
    with pytest.raises(BeamtwinError, match=r"not promoted\. It is worse than .* in spot"):
        retrained("models", "promote", toy_model)
    assert ModelStore(retrained.config).list_numbers() == [1]


def test_second_retraining_is_cumulative_and_can_be_rolled_back(retrained):
    base = load_model(retrained.config_path)
    assert "Promoted model 1" in retrained("models", "promote")
    rows = retrained.sample_rows(HIGH_REGION, 100)
    table = pd.DataFrame(rows, columns=["TOY:A:RB", "b", "source"]).assign(spot=0.8 * compute_perturbed_spot(*rows.T))
    table.to_csv(retrained.directory / "more.csv", index=False)
    retrained("retrain", "--data", retrained.directory / "more.csv", "--no-recorded")  # excludes `LOW_REGION`
    retrained("models", "promote", 2)
    second = load_model(retrained.config_path)
    assert retrained.compute_mean_error(second, LOW_REGION, compute_perturbed_spot) < 0.02
    assert retrained.compute_mean_error(second, HIGH_REGION, lambda *row: 0.8 * compute_perturbed_spot(*row)) < 0.02
    assert f"* 2       {second.manifest.version}" in retrained("models", "list")
    assert "observations.sqlite, more.csv" in retrained("models", "show")

    for expected in (retrained.load_stored_model(1), base):
        retrained("models", "rollback")
        assert load_model(retrained.config_path).manifest.version == expected.manifest.version
    with pytest.raises(BeamtwinError, match="nothing to roll back"):
        retrained("models", "rollback")
    assert [entry.details["promoted"] for entry in read_journal(retrained.config.state)] == [[1], [1, 2], [1], []]


def test_candidate_worse_on_latest_data_requires_force(retraining):
    retraining.record_observations(LOW_REGION, 40, compute_perturbed_spot)
    retraining.record_observations(LOW_REGION, 10, toy_machine.compute_spot)
    assert "worse than" in retraining("retrain")
    assert "The candidate is worse than" in read_report(retraining)
    with pytest.raises(BeamtwinError, match="--force"):
        retraining("models", "promote", 1)
    assert ModelStore(retraining.config).list_promoted() == []
    retraining("models", "promote", 1, "--force")
    assert [entry.details["forced"] for entry in read_journal(retraining.config.state)] == [True]


def test_new_operating_point_is_held_out_unless_learn_all(retraining, caplog):
    retraining.record_observations(LOW_REGION, 80, compute_perturbed_spot)
    retraining.record_observations(HIGH_REGION, 20, compute_perturbed_spot)
    assert "as good as" in retraining("retrain", "--learn-all")
    assert retraining.compute_mean_error(retraining.load_stored_model(1), HIGH_REGION, compute_perturbed_spot) < 0.1
    retraining("retrain")
    assert "20 of the 20 latest settings are far" in caplog.text
    assert retraining.compute_mean_error(retraining.load_stored_model(2), HIGH_REGION, compute_perturbed_spot) > 0.3


def test_recent_measurements_supersede_those_before_machine_change(retraining):
    retraining.record_observations(LOW_REGION, 200, lambda *row: 0.7 * toy_machine.compute_spot(*row))
    retraining.record_observations(LOW_REGION, 130, compute_perturbed_spot)
    retraining("retrain")
    assert retraining.compute_mean_error(retraining.load_stored_model(1), LOW_REGION, compute_perturbed_spot) < 0.02


def test_fitted_input_errors_correct_unmeasured_outputs(retraining):
    retraining.record_observations(FULL_RANGE, 120, lambda a, b, source: toy_machine.compute_spot(a, 0.85 * b, source))
    retraining("retrain")
    predicted = retraining.load_stored_model(1).predict({"a": 0, "b": 9, "source": 10})
    assert predicted["halo"] == pytest.approx(0.85 * 0.9, abs=0.04)


def test_retrain_creates_first_model_when_none_exists(tmp_path):
    retraining = RetrainingHarness(tmp_path, "none")
    retraining.config_path.write_text(toy_machine.format_config({"outputs.halo": None}))
    retraining.record_observations(FULL_RANGE, 80, toy_machine.compute_spot)
    assert "the first model" in retraining("retrain")
    assert "The candidate is the first model" in read_report(retraining)
    retraining("models", "promote")
    assert retraining.compute_mean_error(load_model(retraining.config_path), FULL_RANGE, toy_machine.compute_spot) < 0.1


def test_retrain_reports_why_data_is_unusable(retraining, toy_model, caplog):
    with pytest.raises(BeamtwinError, match="has no measurements"):
        retraining("retrain")
    with pytest.raises(BeamtwinError, match=r"cannot be evaluated: .* no measurements"):
        retraining("models", "promote", toy_model)
    retraining.record_observations(LOW_REGION, 12, compute_perturbed_spot, "ION = 'argon'")
    retraining.record_observations(LOW_REGION, 5, compute_perturbed_spot, "ION = 'xenon'")
    with pytest.raises(BeamtwinError, match=r"--context: .* ION = 'argon'; ION = 'xenon'"):
        retraining("retrain")
    with pytest.raises(BeamtwinError, match="from only 12 settings"):
        retraining("retrain", "--context", "argon")
    assert not len(
        load_observations(RetrainingHarness(retraining.directory, toy_model, {"inputs.b.units": "kV"}).config)
    )
    assert "b: dropped from 17 observations" in caplog.text


def test_observation_store_limits_size_and_recovers_from_partial_write(retraining):
    store = ObservationStore(retraining.config.state, 100_000)
    values = {"a": 0, "b": 1, "source": 9, "spot": 2}
    store.append_observations(
        *(StoredObservation(time, "", get_variable_definitions(retraining.config), values) for time in range(1000))
    )
    for start in range(1000, 5000, 100):
        store.append_observations(
            *(
                StoredObservation(start + step, "", get_variable_definitions(retraining.config), values)
                for step in range(100)
            )
        )
    times = [observation.time for observation in store.read_observations()]
    assert times == list(range(5000 - len(times), 5000))
    assert 80_000 < store.path.stat().st_size < 120_000

    writer = sqlite3.connect(store.path)
    crash_directory = retraining.directory / "crashed"
    writer.execute("PRAGMA cache_size = 1")
    writer.execute("UPDATE observations SET time = 0")
    crash_directory.mkdir()
    # Copy the files in mid-transaction, to simulate a crash.
    for file in retraining.config.state.glob("observations*"):
        (crash_directory / file.name).write_bytes(file.read_bytes())
    writer.close()
    assert [observation.time for observation in ObservationStore(crash_directory).read_observations()] == times


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(12, 40), st.integers(1, 4)), min_size=2, max_size=6), st.booleans())
def test_holdout_takes_whole_latest_runs_and_one_row_per_segment(runs, labelled):
    rng = np.random.default_rng(0)
    config = toy_machine.create_config()
    segments = [
        (str(run) if labelled else "", repeat_count)
        for run, (count, repeat_count) in enumerate(runs)
        for _ in range(count)
    ]
    labels, repeat_counts = zip(*segments, strict=True)
    rows = rng.uniform(*FULL_RANGE, (len(segments), 3)).repeat(repeat_counts, axis=0)
    rows += rng.normal(0, 1e-4, rows.shape)
    origins = np.array([(time, run, "", 0) for time, run in enumerate(np.repeat(labels, repeat_counts))], ORIGIN_DTYPE)
    data = aggregate_segments(config, Dataset(rows, rows[:, :1], (None,), origins=origins))
    is_held_out = select_holdout(config, data)
    assert len(data) == len(segments)
    assert 3 <= is_held_out.sum() <= len(data) - 10
    assert is_held_out[is_held_out.argmax() :].all()
    assert not labelled or set(data.origins["run"][is_held_out]).isdisjoint(data.origins["run"][~is_held_out])


def test_outliers_second_cluster_and_dead_diagnostic_do_not_affect_other_regions(retraining, toy_model):
    retraining.record_observations(HIGH_REGION, 3, toy_machine.compute_spot)
    retraining.record_observations(([0.6, 1, 9.9], [0.8, 2, 10.1]), 40, lambda *row: 0)
    retraining.record_observations(LOW_REGION, 100, lambda *row: 0)
    retraining("retrain")
    intermediate_rows = retraining.sample_rows(([-0.2, 0, 8], [0.2, 10, 12]), 300)
    models = retraining.load_stored_model(1), load_model(toy_model)
    np.testing.assert_allclose(*(model.predict_rows(intermediate_rows)[0] for model in models), rtol=1e-9)


def test_correction_is_continuous_across_phase_wrap(tmp_path, toy_model):
    retraining = RetrainingHarness(tmp_path, toy_model, {"inputs.a.period": 2})
    retraining.record_observations(
        ([0.85, 1, 9.9], [1.15, 3, 10.1]),
        80,
        lambda a, *other_inputs: toy_machine.compute_spot((a + 1) % 2 - 1, *other_inputs) + 0.5,
    )
    retraining("retrain")
    rows = np.array([[a, 2, 10] for a in (0.9, -0.9, 0.5, -0.5)])
    new, old = (load_model(model).predict_rows(rows)[0][:, 0] for model in (tmp_path / "state/models/1", toy_model))
    assert new - old == pytest.approx([0.5, 0.5, 0, 0], abs=0.05)


def test_load_measurements_deduplicates_runs_and_combines_date_and_time_columns(retraining):
    rows = pd.DataFrame(toy_machine.generate_table(30, 0)).assign(
        Date="2026-03-20", Time=[f"09:{59 - n}:00" for n in range(30)]
    )
    rows.to_csv(retraining.directory / "run.csv", index=False)
    retraining("import", retraining.directory / "run.csv", "--out", retraining.directory / "run.parquet")
    data = load_measurements(
        retraining.config,
        MeasurementSelection([retraining.directory / "run.csv", retraining.directory / "run.parquet"]),
    )
    assert data.inputs[:, 0] == pytest.approx(list(rows["a"][::-1]))
