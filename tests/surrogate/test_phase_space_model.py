"""Tests of the built-in `lebt-phase-space` model."""

import numpy as np
import pandas as pd
import pytest
import torch
from phase_space_ioc import CONFIG, DETUNED_SETTINGS
from track_reference import RUN_NAMES, compute_entrance_images, get_station_transmissions, read_input_beam, read_run

from beamtwin import BeamtwinError, load_model
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.physics.tracker import track
from beamtwin.surrogate.inference.session import InferenceSession
from beamtwin.training.generation.generator import fix_unseen_inputs, sample_inputs


@pytest.fixture(scope="module")
def model():
    """Return the built-in model on the CPU."""
    return load_model("lebt-phase-space", "cpu")


def simulate_rows(count, **fixed_inputs):
    """Return `count` tracked rows with all images, holding `fixed_inputs` constant."""
    inputs = sample_inputs(fix_unseen_inputs(CONFIG, fixed_inputs), count, 77)
    return inputs | track(load_configured_tracker(CONFIG), inputs, 77, arrays=CONFIG.arrays)


@pytest.fixture(scope="module")
def entrance_image_set():
    """Return the entrance images of one beam, by name."""
    return {name: values[0] for name, values in simulate_rows(1).items() if name in CONFIG.array_inputs}


def test_model_is_accurate_and_calibrated_on_unseen_rows(model, caplog):
    truth = simulate_rows(200)
    predicted = model.predict(truth)
    errors = abs(predicted["transmission"] - truth["transmission"])
    assert np.quantile(errors, 0.95) < 0.7
    assert 0.88 < np.mean(errors < 1.96 * predicted["transmission_sigma"]) < 1
    assert abs(predicted["q4_x_xp"] - truth["q4_x_xp"]).sum() < 0.1 * truth["q4_x_xp"].sum()
    np.testing.assert_allclose(predicted["end_x_y"].sum(axis=(1, 2)) / 100, predicted["transmission"], atol=0.3)
    assert not caplog.text


def test_sextupole_beam_is_predicted_and_flagged_out_of_distribution(model, caplog):
    truth = simulate_rows(100, sextupole=100)
    assert np.quantile(abs(model.predict(truth)["transmission"] - truth["transmission"]), 0.95) < 2
    assert "have arrays outside the model's training distribution" in caplog.text


def test_saturated_images_are_out_of_distribution_and_low_noise_images_are_not(model):
    inputs = sample_inputs(CONFIG, 30, 78)
    low_noise = track(load_configured_tracker(CONFIG), inputs, 78, particles=200_000, arrays=CONFIG.array_inputs)
    assert not model.bind_arrays(low_noise).array_ood_mask.any()
    image = low_noise["entrance_y_yp"]
    saturated = np.minimum(image, 0.6 * image.max(axis=(1, 2), keepdims=True))
    assert model.bind_arrays(low_noise | {"entrance_y_yp": saturated}).array_ood_mask.all()


@pytest.mark.parametrize("counts", [1, 3, 30])
def test_low_count_images_are_rejected_or_out_of_distribution(model, entrance_image_set, counts):
    rng = np.random.default_rng(counts)
    sparse_images = {
        name: rng.multinomial(counts, image.ravel() / image.sum(), 20).reshape(20, 33, 33)
        for name, image in entrance_image_set.items()
    }
    bound_model = model.bind_arrays(sparse_images)
    assert all(
        row in bound_model.array_errors or is_out_of_distribution
        for row, is_out_of_distribution in enumerate(bound_model.array_ood_mask)
    )


@pytest.mark.parametrize("name", RUN_NAMES)
def test_model_matches_track_runs(model, reference_directory, name):
    run = read_run(reference_directory, name)
    inputs = compute_entrance_images(read_input_beam(reference_directory, run), CONFIG)
    actual = model.predict(inputs | dict(zip(CONFIG.inputs, run.quadrupoles_kv, strict=False)))
    expected = get_station_transmissions(run)
    assert len(expected) == 3 + name.startswith("nine")
    assert {output: actual[output] for output in expected} == pytest.approx(expected, abs=2)


def test_prediction_is_independent_of_image_brightness(model, entrance_image_set):
    gains = 1e-30, 0.3, 1, 7, 1e5, 1e200
    scaled = {
        name: gain * image.astype(float) for gain, (name, image) in zip(gains, entrance_image_set.items(), strict=True)
    }
    before, after = (model.predict(DETUNED_SETTINGS | arrays) for arrays in (entrance_image_set, scaled))
    for name in before:
        np.testing.assert_allclose(after[name], before[name], rtol=1e-4, atol=1e-4)


def test_predict_broadcasts_images_and_accepts_them_in_data_frame(model, entrance_image_set):
    single_row = model.predict(DETUNED_SETTINGS | entrance_image_set)
    assert (np.shape(single_row["transmission"]), single_row["end_x_y"].shape) == ((), (33, 33))
    batch = model.predict(
        DETUNED_SETTINGS | {name: image.ravel() for name, image in entrance_image_set.items()} | {"q1": [7.0, 6.0]}
    )
    assert batch["transmission"][1] == pytest.approx(single_row["transmission"], abs=1e-4)
    frame = model.predict(pd.DataFrame([DETUNED_SETTINGS | entrance_image_set] * 2, index=["a", "b"]))
    np.testing.assert_allclose(frame.loc["b", "end_x_y"], single_row["end_x_y"], rtol=1e-4)


@pytest.mark.parametrize(
    ("fill", "message"),
    [(0, "is all zero"), (np.nan, "not finite"), (-1, "no element above"), (3, "no beam")],
)
def test_unusable_image_gives_nan_row_and_logs_reason(model, entrance_image_set, caplog, fill, message):
    stack = np.stack([entrance_image_set["entrance_x_y"], np.full((33, 33), fill)])
    actual = model.predict(entrance_image_set | {"entrance_x_y": stack})
    assert all(np.isfinite(values[0]).all() and np.isnan(values[1]).all() for values in actual.values())
    assert "in row 2, entrance_x_y" in caplog.text
    assert message in caplog.text


def test_predict_rejects_misshapen_or_missing_image(model, entrance_image_set):
    with pytest.raises(BeamtwinError, match=r"'entrance_x_y' has the shape \(32, 32\)"):
        model.predict(entrance_image_set | {"entrance_x_y": np.ones((32, 32))})
    with pytest.raises(BeamtwinError, match="no column for 'entrance_x_xp'"):
        model.predict(DETUNED_SETTINGS)


def test_gradients_match_finite_differences(model):
    bound_model = model.bind_arrays(model.sample_arrays)
    settings = np.array([[*DETUNED_SETTINGS.values()]])
    rows = torch.tensor(settings, requires_grad=True)
    bound_model.forward(rows)[0][0, 0].backward()
    above, below = (bound_model.predict_rows(settings + step * np.eye(6))[0][:, 0] for step in (0.1, -0.1))
    slopes = (above - below) / 0.2
    assert np.linalg.norm(rows.grad[0].numpy() - slopes) < 0.25 * np.linalg.norm(slopes)


def test_proposal_improves_transmission_of_imaged_beam(model):
    hidden_inputs = {name: values for name, values in simulate_rows(1).items() if name in CONFIG.unseen}
    arrays = {name: values for name, values in simulate_rows(1).items() if name in CONFIG.array_inputs}
    bounds = {name: (value - 2, value + 2) for name, value in DETUNED_SETTINGS.items()}
    proposed = optimize_settings(CONFIG, model, OptimizationProblem(DETUNED_SETTINGS, bounds, arrays))[0].settings
    rows = {name: np.array([DETUNED_SETTINGS[name], proposed[name]]) for name in DETUNED_SETTINGS}
    truth = track(
        load_configured_tracker(CONFIG), rows | {name: values.repeat(2) for name, values in hidden_inputs.items()}, 0
    )
    assert truth["transmission"][0] + 20 < truth["transmission"][1] > truth["transmission_q2"][1] - 3


def test_session_matches_batch_prediction(model):
    session = InferenceSession(bound_model := model.bind_arrays(model.sample_arrays))
    for row in np.array([[*DETUNED_SETTINGS.values()], [7, -7.3, 6.4, -5.7, 6.1, -6.6]]):
        session.inputs[:] = row
        np.testing.assert_allclose(
            session(bound_model.encoded), np.vstack(bound_model.predict_rows(row[None])), rtol=1e-3
        )
