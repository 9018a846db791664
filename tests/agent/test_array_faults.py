"""Faulty array inputs are named, widen the sigmas and, once debounced, lower TRUST."""

import numpy as np
import pytest
import spot_camera
from array_faults import FAULTS, add_noise
from phase_space_ioc import CONFIG

from beamtwin import load_model
from beamtwin.agent.errors import ModelError
from beamtwin.agent.prediction.array_alarm import ArrayAlarm
from beamtwin.agent.prediction.encoded_arrays import encode_arrays
from beamtwin.agent.prediction.frozen_frames import FrozenFrameDetector
from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.config.load import load_config
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.physics.tracker import track
from beamtwin.surrogate.inference.array_inspection import ArrayFinding, compute_saturation_score
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.fitting.train import train_model

BEAM = {"alpha_x": 1.4, "beta_x": 1.3, "centroid_x": 1.5, "centroid_xp": -1.0, "distribution": 1.0}
TWO_ARRAY_CONFIG = spot_camera.CONFIG.replace("  profile: {shape: 40}\n", "").replace(
    "outputs:", "  pulse: {shape: 30}\noutputs:"
)


@pytest.fixture(scope="module")
def phase_space():
    """Return the built-in model, one beam's entrance images, and its true transmission at the default settings."""
    model = load_model("lebt-phase-space", "cpu")
    rows = {name: np.array([value]) for name, value in (BEAM | model.defaults).items()}
    tracked = track(load_configured_tracker(CONFIG), rows, 0, arrays=CONFIG.array_inputs)
    return model, {name: tracked[name][0].astype(float) for name in CONFIG.array_inputs}, tracked["transmission"][0]


def generate_noisy_table(row_count, seed):
    """Return rows of the spot camera, with a pulse that is not normalised and rises faster than it decays."""
    rng = np.random.default_rng(seed)
    table = spot_camera.generate_table(row_count, seed)
    height, decay = rng.uniform([1, 3], [2, 5], (row_count, 2)).T
    times = np.arange(30) / decay[:, None]
    pulse = add_noise(height[:, None] * times * np.exp(-times), 0.01, rng)
    laser = add_noise(table["Camera"], 0.01, rng)
    return {"lens": table["lens"], "Camera": laser, "pulse": pulse, "width": table["width"] * height}


@pytest.fixture(scope="module")
def user_model(tmp_path_factory):
    """Return a model of an image and a profile, trained as a user would."""
    directory = tmp_path_factory.mktemp("spot")
    (directory / "own.yaml").write_text(TWO_ARRAY_CONFIG)
    config = load_config(directory / "own.yaml")
    np.savez(directory / "rows.npz", **generate_noisy_table(300, 0))
    return train_model(config, load_training_data([directory / "rows.npz"], config), "quick")


@pytest.mark.parametrize("fault", ["transposed", "flipped rows", "flipped columns", "rotated by 90", "clipped at 30 %"])
def test_phase_space_fault_is_named_and_covered_by_sigma(phase_space, fault):
    model, frames, transmission = phase_space
    apply_fault, keyword = FAULTS[fault]
    faulty = frames | {"entrance_x_xp": apply_fault(frames["entrance_x_xp"])}
    assert model.find_array_problem(frames) is None
    assert f"entrance_x_xp seems {keyword}" in model.find_array_problem(faulty)
    predicted = model.predict(faulty)
    assert abs(predicted["transmission"] - transmission) < 2 * predicted["transmission_sigma"]


def test_fault_of_every_image_is_named(phase_space):
    model, frames, _ = phase_space
    assert model.find_array_problem({name: frame.T for name, frame in frames.items()}) == "every image seems transposed"


def test_faulty_image_is_not_fitted_and_widens_only_the_reported_sigma(phase_space):
    model, frames, _ = phase_space
    predictor = Predictor(CONFIG, model)
    faulty = frames | {"entrance_x_xp": frames["entrance_x_xp"].T}
    predictor.set_encoding(encode_arrays(model, {name: frame[None] for name, frame in faulty.items()}))
    prediction = predictor.predict_posterior(model.defaults)
    assert prediction.sigma["transmission"] < 10 < 45 < prediction.reported_sigma["transmission"]
    with pytest.raises(ModelError, match="transposed"):
        predictor.predict_observation(list(model.defaults.values()))


@pytest.mark.parametrize(
    ("name", "apply_fault", "keyword"),
    [
        *(("laser", *FAULTS[fault]) for fault in ("transposed", "flipped rows", "clipped at 30 %", "inverted")),
        ("laser", lambda frame: frame + 0.5 * frame.max(), "pedestal"),
        ("pulse", np.flip, "reversed"),
        ("pulse", np.negative, "wrong sign"),
        ("pulse", lambda pulse: 1000 * pulse, "wrong scale"),
        ("pulse", lambda pulse: pulse + 0.5, "pedestal"),
        ("pulse", *FAULTS["clipped at 80 %"][:1], "saturated"),
    ],
)
def test_user_model_fault_is_named_and_covered_by_sigma(user_model, name, apply_fault, keyword):
    table = generate_noisy_table(20, 1)
    arrays = {"laser": table["Camera"], "pulse": table["pulse"]}
    arrays[name] = np.array(list(map(apply_fault, arrays[name])))
    reasons = [finding.reason or "" for finding in user_model.bind_inspected_arrays(arrays).array_findings]
    assert sum(f"{name} seems" in reason and keyword in reason for reason in reasons) >= 16, reasons
    predicted = user_model.predict(arrays | {"lens": table["lens"]})
    assert (abs(predicted["width"] - table["width"]) < 5 * predicted["width_sigma"]).all()


def test_clean_noisy_frames_are_rarely_flagged(user_model):
    table = generate_noisy_table(500, 2)
    findings = user_model.bind_inspected_arrays({"laser": table["Camera"], "pulse": table["pulse"]}).array_findings
    assert sum(bool(finding.reason) for finding in findings) < 10


def test_noise_that_training_lacked_widens_sigma_without_a_finding(tmp_path):
    model = spot_camera.train_spot_model(tmp_path, 150, 0.0)
    table = spot_camera.generate_table(100, 1)
    table["Camera"] = add_noise(table["Camera"], 0.02, np.random.default_rng(0))
    assert (
        sum(bool(finding.reason) for finding in model.bind_inspected_arrays({"laser": table["Camera"]}).array_findings)
        < 5
    )
    predicted = model.predict(table)
    assert (abs(predicted["width"] - table["width"]) < 5 * predicted["width_sigma"]).all()
    assert np.median(predicted["width_sigma"]) < 0.5


def test_quantized_peak_is_not_saturated():
    y, x = np.indices((200, 200)) - 99.5
    spot = np.exp(-(x**2 + y**2) / 5000)
    assert compute_saturation_score((200 * spot).astype(np.uint8)) <= 1
    assert compute_saturation_score((280 * spot).clip(max=255).astype(np.uint8)) > 1


def poll_alarms(findings):
    """Return whether the alarm is raised after each of `findings`, at 5 frames a second."""
    alarm = ArrayAlarm()
    states = []
    for index, finding in enumerate(findings):
        alarm.add_finding(finding, index / 5)
        states.append(alarm.poll_alarm(index / 5) is not None)
    return states


def test_alarm_debounces_marginal_findings_only():
    clean = ArrayFinding(0.2)
    marginal = ArrayFinding(1.5, "seems flipped", is_fault=True)
    mixed_set = ArrayFinding(9, "contradict", is_fault=True, may_be_transient=True)
    assert not any(poll_alarms([marginal, marginal, marginal, clean, mixed_set, clean] * 5))
    assert poll_alarms([*[marginal] * 7, ArrayFinding(0.9), clean]) == [False] * 5 + [True] * 3 + [False]
    assert poll_alarms([marginal._replace(score=9), clean]) == [True, False]


def feed_frames(frames, interval=0.2):
    """Return a detector that has seen `frames`, and whether it was frozen after each."""
    detector = FrozenFrameDetector()
    states = []
    for index, frame in enumerate(frames):
        detector.add_frame(frame, detector.compare_frame(frame), index * interval)
        states.append(detector.is_frozen(index * interval))
    return detector, states


def test_only_a_noisy_camera_freezes():
    spots = spot_camera.generate_table(40, 0)["Camera"]
    noisy = list(add_noise(spots[:1].repeat(40, axis=0), 0.01, np.random.default_rng(0)))
    assert feed_frames(noisy[:10] + [noisy[9]] * 12 + noisy[10:11])[1][-2:] == [True, False]
    assert not any(feed_frames([*spots, *[spots[-1]] * 50])[1])  # a noise-free simulation at rest
    assert not any(feed_frames(np.repeat(noisy, 15, axis=0)[:90])[1])  # a record that scans faster than its camera
    assert feed_frames(noisy)[0].is_frozen(40)  # a stream that stops
    assert not feed_frames(noisy[:10])[0].is_frozen(1e4)  # a few scans on demand
