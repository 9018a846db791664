"""Tests of the default recipe on ill-conditioned data, evaluated on unseen rows."""

from pathlib import Path

import numpy as np
import pytest

from beamtwin import BeamtwinError
from beamtwin.config.load import parse_config
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.metrics import compute_conformal_factor, compute_score
from beamtwin.training.fitting.train import train_model

OUTPUT_FUNCTIONS = {
    "tiny": lambda x, y: 1e-13 * np.exp(2 * x + y),
    "negative": lambda x, y: -1e9 * np.exp(x * y),
    "frequency": lambda x, y: 476e6 + np.sin(2 * x) + y,
    "mostly_zero": lambda x, y: 500 * np.maximum(x + y - 0.6, 0),
    "share": lambda x, y: np.clip(70 + 90 * x + 20 * y, 0, 100),
    "signed": lambda x, y: x - y**2,
    "constant": lambda x, y: 0 * x + 3,
}


def create_config(outputs):
    """Return a config with the inputs x and y, and the names in `outputs`."""
    names = "".join(f"\n  {name}:" for name in outputs)
    text = f"inputs:\n  x: {{range: [-1, 1]}}\n  y: {{range: [999999, 1000001]}}\noutputs:{names}"
    return parse_config(text.encode(), Path("t.yaml"))


def sample_dataset(count, seed, outputs=OUTPUT_FUNCTIONS):
    """Return `count` uniform rows of `outputs`, which maps each name to a function of x and y."""
    x, y = np.random.default_rng(seed).uniform(-1, 1, (2, count))
    return Dataset(np.c_[x, y + 1e6], np.column_stack([function(x, y) for function in outputs.values()]), ())


def score_model(model, test_data):
    """Return the scores of `model` on `test_data` by output, and its predicted means."""
    mean, sigma = model.predict_rows(test_data.inputs)
    assert (sigma > 0).all()
    return dict(
        zip(model.manifest.outputs, map(compute_score, test_data.outputs.T, mean.T, sigma.T), strict=True)
    ), mean


def test_training_fits_and_calibrates_diverse_outputs_with_missing_values():
    data = sample_dataset(6000, seed=0)
    data.outputs[np.random.default_rng(1).random(data.outputs.shape) < 0.3] = np.nan
    model = train_model(create_config(OUTPUT_FUNCTIONS), data, "quick")
    output_scores, mean = score_model(model, sample_dataset(3000, seed=2))
    assert set(mean[:, -1]) == {3}
    del output_scores["constant"]
    assert all(result.r2 > 0.999 and 0.91 < result.coverage95 < 0.985 for result in output_scores.values()), (
        output_scores
    )
    assert output_scores["tiny"].mape < 1
    assert (mean[:, 3].min(), mean[:, 4].min(), mean[:, 4].max()) == pytest.approx((0, 0, 100), abs=1e-4)
    assert (mean[:, 3:5] >= 0).all()
    assert (mean[:, 4] <= 100).all()


def test_training_succeeds_on_fifty_rows():
    smooth = {name: OUTPUT_FUNCTIONS[name] for name in ("tiny", "frequency", "signed")}
    model = train_model(create_config(smooth), sample_dataset(50, 3, smooth))
    output_scores, _ = score_model(model, sample_dataset(1000, 4, smooth))
    assert all(result.r2 > 0.97 and result.coverage95 > 0.85 for result in output_scores.values()), output_scores
    assert model.manifest.training.held_out_rows == 50


def test_noise_triggers_early_stopping_and_sets_sigma():
    rng = np.random.default_rng(5)
    noisy = {"y_noisy": lambda x, y: x + rng.normal(0, 0.2, len(x))}
    model = train_model(create_config(noisy), sample_dataset(300, 6, noisy))
    test_data = sample_dataset(2000, 7, {"y_noisy": lambda x, y: x})
    mean, sigma = model.predict_rows(test_data.inputs)
    assert model.manifest.training.steps < 400
    assert np.std(mean - test_data.outputs) < 0.07
    assert 0.15 < np.median(sigma) < 0.27


def test_training_is_reproducible_by_seed():
    def train_and_predict(seed):
        return train_model(create_config(OUTPUT_FUNCTIONS), sample_dataset(40, 0), "quick", seed).predict_rows(
            sample_dataset(5, 1).inputs
        )[0]

    assert (train_and_predict(1) == train_and_predict(1)).all()
    assert (train_and_predict(1) != train_and_predict(2)).any()


def test_near_duplicate_rows_do_not_inflate_held_out_score():
    rng = np.random.default_rng(8)
    unique_rows = sample_dataset(40, 9, {"pure_noise": lambda x, y: rng.normal(size=len(x))})
    repeated = Dataset(
        np.tile(unique_rows.inputs, (10, 1)) + rng.normal(0, 1e-4, (400, 2)), np.tile(unique_rows.outputs, (10, 1)), ()
    )
    assert train_model(create_config(["pure_noise"]), repeated).manifest.training.scores["pure_noise"].r2 < 0.3


def test_sentinel_values_in_inputs_and_outputs_are_excluded(caplog):
    signed = {"signed": OUTPUT_FUNCTIONS["signed"]}
    data = sample_dataset(200, 0, signed)
    data.inputs[0, 0] = -9999
    data.outputs[1:16] = -9999
    model = train_model(create_config(signed), data, "quick")
    assert score_model(model, sample_dataset(500, 1, signed))[0]["signed"].r2 > 0.99
    assert model.manifest.outputs["signed"].spread < 1
    assert "dropped 1 rows" in caplog.text
    assert "treating 15 values such as -9999" in caplog.text


def test_noisy_output_does_not_stop_training_of_clean_output():
    rng = np.random.default_rng(2)
    outputs = {"clean": lambda x, y: np.sin(5 * x) * np.cos(3 * y)}
    outputs |= {f"noisy{index}": lambda x, y: x + rng.normal(size=len(x)) for index in range(3)}
    output_scores, _ = score_model(
        train_model(create_config(outputs), sample_dataset(400, 0, outputs)), sample_dataset(2000, 1, outputs)
    )
    assert output_scores["clean"].abs95 < 0.03
    assert output_scores["noisy0"].r2 > 0.2  # The noise limits R² to 0.25.


def test_input_spanning_decades_is_fitted_in_every_decade():
    def sample_log_uniform(count, seed):
        exponent = np.random.default_rng(seed).uniform(-6, 0, (count, 1))
        return Dataset(np.c_[10**exponent, np.full(count, 1e6)], np.sin(exponent), ())

    assert (
        score_model(
            train_model(create_config(["wave"]), sample_log_uniform(200, 0), "quick"), sample_log_uniform(500, 1)
        )[0]["wave"].r2
        > 0.99
    )


def test_training_rejects_too_few_rows():
    with pytest.raises(BeamtwinError, match=r"outputs\.tiny: the data has 5 finite values"):
        train_model(create_config(OUTPUT_FUNCTIONS), sample_dataset(5, 0))


def test_training_rejects_wrong_units():
    data = sample_dataset(50, 0)
    data.inputs[:, 1] /= 1000
    with pytest.raises(BeamtwinError, match=r"inputs\.y: the data ranges from .* mostly outside `range`"):
        train_model(create_config(OUTPUT_FUNCTIONS), data)


def test_scores_match_hand_calculation():
    truth = np.array([0, 1, 2, 4, np.nan])
    mean = np.array([0.1, 1.1, 1.8, 4, 9])
    result = compute_score(truth, mean, np.full(5, 0.06))
    assert dict(result) == pytest.approx({"mape": 20 / 3, "r2": 1 - 0.06 / 8.75, "abs95": 0.185, "coverage95": 0.75})


def test_conformal_factor_recovers_standard_deviation():
    errors = np.random.default_rng(0).normal(0, 3, 20_000)
    assert compute_conformal_factor(errors, np.zeros(20_000), np.ones(20_000)) == pytest.approx(3, rel=0.03)
