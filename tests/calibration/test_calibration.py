"""Calibration of a miscalibrated machine from noisy observations, including outliers and beam loss."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy_machine
from toy_tuner import ToyTuner

from beamtwin import load_model
from beamtwin.agent.errors import ModelError
from beamtwin.agent.startup import make_model_free_config
from beamtwin.calibration.calibrated_model import CalibratedModel
from beamtwin.calibration.drift_detector import CusumDetector
from beamtwin.calibration.fit import fit_calibration
from beamtwin.calibration.gaussian_process import ResidualProcess, build_hyperprior
from beamtwin.calibration.observation_classifier import ExpectedObservation, Observation, ObservationClassifier
from beamtwin.calibration.operating_points import MAX_POINT_COUNT, OperatingPoint
from beamtwin.calibration.output_limits import drop_violated_limits
from beamtwin.calibration.serialization import deserialize_points, serialize_points
from beamtwin.config.load import load_config
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.out_of_distribution import OutOfDistributionDetector

TEST_POINTS = np.random.default_rng(5).uniform([-0.8, 1.5], [0.8, 8.5], (40, 2)).tolist()


@pytest.fixture(scope="module")
def model(toy_model):
    """Return the toy model, loaded on the CPU."""
    return load_model(toy_model, "cpu")


def compute_errors(tuner):
    """Return the rms errors of PRED and of RAW at `TEST_POINTS`, and the coverage of the 95 % interval."""
    true_values = np.array([tuner.compute_true_spot(*point) for point in TEST_POINTS])
    mean, sigma, uncalibrated = np.transpose([tuner.predict_spot(*point) for point in TEST_POINTS])
    rms = (np.sqrt(np.mean((predicted - true_values) ** 2)) for predicted in (mean, uncalibrated))
    return *rms, np.mean(np.abs(mean - true_values) < 1.96 * sigma)


@pytest.mark.parametrize("noise", [0.0, 0.003, 0.03])
def test_calibration_estimates_supply_gain_and_noise(model, noise):
    tuner = ToyTuner(model, gain=1.12, noise=noise)
    tuner.observe_random_points(25)
    calibrated_error, uncalibrated_error, coverage = compute_errors(tuner)
    assert calibrated_error < uncalibrated_error / 3
    assert coverage >= 0.85
    correction = tuner.predictor.calibration.correction
    assert 6 * correction.gains[0, 1] + correction.offsets[0, 1] == pytest.approx(6 * 1.12, abs=0.25)
    assert correction.noise[0] == pytest.approx(noise, rel=0.5, abs=0.003)


def test_calibration_is_robust_to_outliers_and_beam_loss(model):
    tuner = ToyTuner(model, gain=1.12)
    for outlier_factor in (0.0, 1.6, 9.9e37, 0.001, 0.5):
        tuner.observe_random_points(6)
        a, b = tuner.rng.uniform([-0.9, 1], [0.9, 9]).tolist()
        tuner.observe(a, b, spot=outlier_factor * tuner.compute_true_spot(a, b))
    tuner.observe_random_points(1)
    calibrated_error, uncalibrated_error, _ = compute_errors(tuner)
    assert calibrated_error < uncalibrated_error / 3
    assert tuner.classifier.drift_index is None


def test_prolonged_beam_loss_leaves_calibration_unchanged(model):
    tuner = ToyTuner(model, gain=1.12)
    tuner.observe_random_points(8)
    before = tuner.predict_spot(0, 5)
    for a in [0.0] * 30 + [0.5] * 30:
        tuner.observe(a, 5, spot=0.002)
    assert (tuner.classifier.collapsed_index, tuner.predict_spot(0, 5)) == (0, before)
    tuner.observe(0.5, 5)
    assert (tuner.classifier.collapsed_index, tuner.classifier.drift_index) == (None, None)


def test_near_zero_reading_of_signed_output_is_not_beam_loss(model):
    tuner = ToyTuner(model, toy_machine.create_config({"outputs.halo.measured": "HALO"}))
    tuner.observe(-0.6, 2, halo=0.001)
    assert tuner.classifier.points[0].observations[0][1] == 0.001


def test_repeated_beam_loss_is_attributed_to_settings_unless_beam_was_observed_there(model):
    for had_beam in (False, True):
        tuner = ToyTuner(model)
        observations = [(0, None), (0.5, 0.0), (0, None)]
        if had_beam:
            observations += [(0.5, None), (0, None)]
        for a, spot in [*observations, (0.5, 0.0)]:
            tuner.observe(a, 5, spot)
        assert (tuner.classifier.collapsed_index is not None) == had_beam


def test_gain_step_sets_drifted_widens_sigma_and_recovers(model):
    tuner = ToyTuner(model)
    tuner.observe_random_points(8)

    def observe_trust_states(observation_count):
        states = []
        for _ in range(observation_count):
            tuner.observe(0, 2)
            states.append(tuner.predictor.evaluate_trust([0, 2, 10])[0])
        return states

    assert set(observe_trust_states(100)) == {"OK"}
    tuner.observe(0, 2, spot=3.0)
    assert set(observe_trust_states(10)) == {"OK"}
    baseline_sigma = tuner.predict_spot(0, 2)[1]
    tuner.gain = 1.09
    assert tuner.compute_true_spot(0, 2) / toy_machine.compute_spot(0, 2) == pytest.approx(0.968, abs=0.002)
    assert observe_trust_states(10)[-1] == "DRIFTED"
    assert tuner.predict_spot(0, 2)[1] > 2 * baseline_sigma
    assert observe_trust_states(20)[-1] == "OK"
    assert tuner.predict_spot(0, 2)[0] == pytest.approx(tuner.compute_true_spot(0, 2), rel=0.008)


@pytest.mark.parametrize("step_index", [1, 2, 3, 5])
def test_calibration_follows_gain_step_soon_after_move(model, step_index):
    tuner = ToyTuner(model, gain=1.3, noise=0.003)
    tuner.observe_random_points(7)
    for index in range(step_index + 12):
        tuner.gain = 1.3 if index < step_index else 1.0
        tuner.observe(-0.6, 2)
    assert tuner.predict_spot(-0.6, 2)[0] == pytest.approx(tuner.compute_true_spot(-0.6, 2), rel=0.01)


def test_calibration_follows_slow_drift(model):
    tuner = ToyTuner(model)
    for gain in np.linspace(0.85, 1.15, 40):
        tuner.gain = gain
        tuner.time += 60
        tuner.observe_random_points(1)
    calibrated_error, uncalibrated_error, _ = compute_errors(tuner)
    assert calibrated_error < uncalibrated_error / 3


def test_drift_detector_ignores_noise_and_outliers_but_detects_alternating_errors():
    rng = np.random.default_rng(0)
    detector = CusumDetector(6)
    residuals = rng.normal(size=(3000, 6)) + 50 * (rng.random((3000, 6)) < 0.005)
    assert sum(detector.add_residuals(row) is not None for row in residuals) <= 1
    assert 2 in [detector.add_residuals(np.array([0, np.nan, 6.0 * (-1) ** step, 0, 0, 0])) for step in range(5)]


@pytest.mark.parametrize(("step", "expected_drift_index"), [(0.0, None), (0.2, 0)])
def test_prediction_jitter_from_array_inputs_neither_raises_nor_hides_drift(model, step, expected_drift_index):
    classifier = ObservationClassifier(ToyTuner(model).config, model.manifest)
    random = np.random.default_rng(0)
    for time in range(60):
        prediction = 2 + random.normal(0, 0.05, 2)  # five times the expected sigma
        values = (2 + step * (time >= 50) + random.normal(0, 0.01, 2) * [1, np.nan]).tolist()
        observation = Observation(time, [0.0, 5.0, 10.0], values, uncalibrated=prediction.tolist())
        classifier.add_observation(observation, ExpectedObservation(prediction, np.full(2, 0.01)))
        assert time >= 50 or classifier.drift_index is None
    assert classifier.drift_index == expected_drift_index


@pytest.mark.parametrize("is_fitted", [True, False])
def test_drift_is_not_reported_before_first_fit(model, is_fitted):
    classifier = ObservationClassifier(toy_machine.create_config(), model.manifest)
    uncalibrated = ExpectedObservation(np.ones(2), np.full(2, 0.01))
    for timestamp in range(20):
        classifier.add_observation(Observation(timestamp, [0.0, 5.0, 10.0], [1.3, np.nan]), uncalibrated, is_fitted)
    assert (classifier.drift_index is not None) == is_fitted


def test_search_model_matches_published_predictions(model):
    tuner = ToyTuner(model, gain=1.12)
    tuner.observe_random_points(5)
    rows = torch.tensor([[0.1, 4.0, 10.0], [-0.7, 8.0, 10.0]], dtype=torch.float64)
    search_prediction = CalibratedModel(model, tuner.predictor.calibration.correction, rows[0])(rows)
    for row, mean, sigma in zip(rows.tolist(), search_prediction.mean, search_prediction.sigma, strict=True):
        prediction = tuner.predictor.predict_posterior(dict(zip(tuner.predictor.input_names, row, strict=True)))
        assert list(prediction.mean.values()) == pytest.approx(mean, rel=1e-4)
        assert list(prediction.sigma.values()) == pytest.approx(sigma, rel=1e-2)
    assert search_prediction.residual_sigma[0].max() < 1e-4 < search_prediction.residual_sigma[1].max()


@pytest.mark.parametrize(("gain", "is_limited"), [(1.03, True), (1.6, False)])
def test_prediction_is_clipped_to_output_limit_unless_readings_far_exceed_it(toy_model, gain, is_limited):
    limited_model = load_model(toy_model, "cpu")
    limited_model.network.upper_bound[0] = 2.0
    tuner = ToyTuner(limited_model, noise=0.001)
    tuner.compute_true_spot = lambda a, b: gain * min(toy_machine.compute_spot(a, b), 2.0)
    tuner.observe_random_points(6)
    for _ in range(12):
        tuner.observe(-0.8, 2.0)
    prediction = tuner.predictor.predict_posterior({"a": -0.8, "b": 2.0, "source": 10.0})
    expected = 2.0 if is_limited else pytest.approx(2 * gain, rel=0.01)
    assert (tuner.predict_spot(-0.8, 2.0)[0], prediction.mean["spot"]) == (expected, expected)
    assert prediction.unclipped_mean["spot"] == pytest.approx(2 * gain, rel=0.01)
    assert tuner.predictor.evaluate_trust([-0.8, 2.0, 10.0])[0] != "DRIFTED"


def test_percentage_without_model_can_be_negative():
    config = make_model_free_config(toy_machine.create_config({"outputs.spot.units": "%"}))
    tuner = ToyTuner(Model.create_placeholder(config), config)
    tuner.observe(0.0, 5.0, spot=2.0)
    tuner.observe(0.5, 5.0, spot=-0.05)
    assert tuner.predict_spot(0.5, 5.0)[0] == pytest.approx(-0.05, abs=0.04)


def test_output_limit_is_removed_by_one_point_far_beyond_it():
    points = [SimpleNamespace(observations=[[value]]) for value in [*[3.0] * 50, -1.0]]
    limits = np.array([[0.0], [100.0]])
    spans = np.array([5.0])
    assert drop_violated_limits(limits, spans, points[:-1]).tolist() == [[0], [100]]
    assert drop_violated_limits(limits, spans, points).tolist() == [[-np.inf], [100]]


def test_gaussian_process_gradient_matches_finite_difference():
    rng = np.random.default_rng(0)
    points = rng.random((7, 3))
    ages = np.minimum.outer(*[rng.random(7)] * 2) * np.ones((2, 1, 1))
    targets, jacobian, model_sigmas = (0.02 * rng.normal(size=shape) for shape in ((2, 7), (2, 7, 4), (2, 7)))
    counts = rng.integers(0, 4, (2, 7)).astype(float)
    squared_distances = (points[:, None] - points) ** 2
    process = ResidualProcess(
        targets,
        jacobian,
        model_sigmas,
        counts,
        np.full(2, 1e-3),
        np.full(2, 5),
        squared_distances,
        ages,
        ages**2,
        0 * targets,
    )
    prior = build_hyperprior(np.ones(2), 3, 3, with_model=True)
    hyperparameters = prior.mean + rng.normal(0, 0.3, (2, 8))
    step = 1e-5 * rng.normal(size=(2, 8))
    difference = (
        process.compute_cost_and_gradient(hyperparameters + step, prior)[0]
        - process.compute_cost_and_gradient(hyperparameters - step, prior)[0]
    )
    assert difference == pytest.approx(
        2 * np.vdot(process.compute_cost_and_gradient(hyperparameters, prior)[1], step), rel=1e-4
    )


def test_stored_points_reproduce_calibration_unless_pvs_changed(model):
    tuner = ToyTuner(model, gain=1.12)
    tuner.observe_random_points(12)
    data = json.loads(json.dumps(serialize_points(tuner.config, model.manifest, tuner.classifier.points)))
    initial_errors = compute_errors(tuner)
    tuner.predictor.set_calibration(
        fit_calibration(tuner.config, model, deserialize_points(tuner.config, model.manifest, data)), None
    )
    assert compute_errors(tuner)[0] == pytest.approx(initial_errors[0], abs=0.01)
    for change in ({"inputs.a.setpoint": "OTHER"}, {"outputs.spot.measured": {"pv": "TOY:SPOT", "scale": 2}}):
        assert deserialize_points(toy_machine.create_config(change), model.manifest, data) == []


def test_point_count_is_bounded_and_long_steady_state_evicts_no_other_points(model):
    classifier = ObservationClassifier(toy_machine.create_config(), model.manifest)
    rng = np.random.default_rng(0)
    for timestamp in range(2000):
        row = rng.uniform([-1, 0, 8], [1, 10, 12]).tolist() if timestamp < 200 else [0, 5, 10]
        classifier.add_observation(Observation(timestamp, row, [1.0, 0.0]), None)
    assert len(classifier.points) == MAX_POINT_COUNT
    assert sum(point.row == [0, 5, 10] for point in classifier.points) == 4


def test_tuning_converges_to_optimum_that_uncalibrated_model_misses(model):
    tuner = ToyTuner(model, gain=1.3, noise=0.003)
    assert tuner.compute_true_spot(**toy_machine.OPTIMAL_SETTINGS) > 1.12
    final_settings, applied_options = tuner.tune(**toy_machine.START_SETTINGS, max_move_count=20)
    assert len(applied_options) < 20
    assert tuner.compute_true_spot(*final_settings) < 1.015
    first_option = applied_options[0]
    assert not first_option.is_probe
    assert sum(first_option.contributions.values()) == pytest.approx(1)
    true_improvement = tuner.compute_true_spot(**toy_machine.START_SETTINGS) - tuner.compute_true_spot(
        **first_option.settings
    )
    assert first_option.improvements["spot"].low < true_improvement < first_option.improvements["spot"].high


def test_no_probe_is_proposed_at_full_transmission():
    config = load_config("lebt")
    model = load_model("lebt", "cpu")
    inputs = {name: spec.default for name, spec in config.inputs.items()}
    row = list(inputs.values())
    point = OperatingPoint(0, row, model.predict_rows(np.array([row]))[0].tolist())
    bounds = {name: (inputs[name] - 0.7, inputs[name] + 0.7) for name in config.knobs}
    problem = OptimizationProblem(inputs, bounds, correction=fit_calibration(config, model, [point]).correction)
    assert point.observations[0][0] > 99.5
    assert optimize_settings(config, model, problem) == []


def test_prediction_after_readback_jitter_matches_full_recomputation(model):
    tuner = ToyTuner(model, gain=1.12)
    tuner.observe_random_points(5)
    tuner.predict_spot(0.5, 5)
    jittered = tuner.predict_spot(0.502, 5.01)
    tuner.predict_spot(0, 1)
    assert jittered == pytest.approx(tuner.predict_spot(0.502, 5.01), rel=0.02)


def test_tuning_without_model_probes_then_converges():
    config = make_model_free_config(toy_machine.create_config())
    tuner = ToyTuner(Model.create_placeholder(config), config, noise=0.003)
    with pytest.raises(ModelError, match="there is no model, and no observation of spot yet"):
        tuner.predictor.require_ready()
    for spot in (None, None, 1000.0):
        tuner.observe(**toy_machine.START_SETTINGS, spot=spot)
    final_settings, applied_options = tuner.tune(**toy_machine.START_SETTINGS, max_move_count=25, step_scale=0.5)
    assert applied_options[0].is_probe
    assert tuner.compute_true_spot(*final_settings) < 1.05
    assert tuner.predictor.evaluate_trust([*final_settings, 10])[0] == "OK"
    assert tuner.predictor.evaluate_trust([-1, 10, 8])[0] == "EXTRAPOLATING"


@pytest.mark.parametrize("spot", [0.3, 1.0, 1.9, 30.0])
def test_model_weight_stays_one_with_single_setting(model, spot):
    tuner = ToyTuner(model)
    tuner.compute_true_spot = lambda a, b: spot
    for _ in range(40):
        tuner.observe(0, 5)
    assert tuner.predictor.calibration.model_weights["spot"] == 1
    assert tuner.predict_spot(0, 5)[0] == pytest.approx(spot, rel=0.02)


def test_points_with_equal_setpoints_count_as_one_setting_despite_jitter(model):
    def count_settings(*setpoints):
        points = [
            OperatingPoint(index, [0.002 * index, 5, 10], [[1.2, np.nan]], setpoints=(value, 5))
            for index, value in enumerate(setpoints)
        ]
        return fit_calibration(toy_machine.create_config(), model, points).correction.setting_count

    assert count_settings(0, 0, 0) == 1
    assert count_settings(0, 0.002, 0) == 2


def test_model_weight_decays_gradually_for_wrong_model(model):
    tuner = ToyTuner(model)
    tuner.compute_true_spot = lambda a, b: 2.5 - a**2 + np.sin(b / 2)
    weights = []
    for _ in range(25):
        tuner.observe_random_points(1)
        weights.append(tuner.predictor.calibration.model_weights["spot"])
    assert weights[0] == 1
    assert weights[1] > 0.8
    assert any(0 < weight < 1 for weight in weights)
    assert weights[-1] == 0
    calibrated_error, uncalibrated_error, _ = compute_errors(tuner)
    assert calibrated_error < uncalibrated_error / 10


def test_calibrated_prediction_is_bounded_when_network_extrapolates(model):
    tuner = ToyTuner(model)
    for a in (1.0, 1.2, 1.4):
        tuner.observe(a, 5, spot=1.5)
    _, max_output = model.manifest.outputs["spot"].range
    mean, _, uncalibrated = tuner.predict_spot(12, -60)
    assert abs(uncalibrated) > 5 * max_output > abs(mean)


def test_in_range_inputs_can_be_jointly_out_of_distribution(model):
    latent = np.random.default_rng(0).uniform(-1, 1, 500)
    sample = {
        **model.sample,
        "a": latent,
        "b": 5 + 5 * latent,
        "source": np.resize(model.sample["source"], 500),
    }
    tuner = ToyTuner(Model(model.manifest, model.network, sample))
    assert tuner.predictor.evaluate_trust([0.8, 9, 10]) == ("OK", None)
    assert "taken together" in tuner.predictor.evaluate_trust([0.8, 1, 10])[1]
    assert tuner.predict_spot(0.8, 1)[1] > 10 * ToyTuner(model).predict_spot(0.8, 1)[1]


@pytest.mark.parametrize("name", ["lebt", "rfq"])
def test_uniformly_sampled_box_is_in_distribution(name):
    model = load_model(name, "cpu")
    low, high = np.transpose([spec.range for spec in model.manifest.inputs.values()])
    rows = np.random.default_rng(0).uniform(low, high, (2000, len(low)))
    assert (
        OutOfDistributionDetector.from_sample(model.manifest, model.sample).compute_squared_distance(np, rows).max() < 1
    )


def test_calibration_generalizes_across_periodic_input_wrap():
    phase = {"range": [-180, 180], "period": 360, "setpoint": "PHASE"}
    config = make_model_free_config(toy_machine.create_config({"inputs.a": phase}))
    tuner = ToyTuner(Model.create_placeholder(config), config)
    tuner.compute_true_spot = lambda a, b: 2 + np.cos(np.radians(a - 120))
    for a in range(0, 180, 25):
        tuner.observe(a, 5)
    assert tuner.predict_spot(-178, 5)[0] == pytest.approx(tuner.compute_true_spot(-178, 5), abs=0.06)
