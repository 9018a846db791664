"""TRUST and the published sigma with faulty and with healthy diagnostics, on a simulated clock."""

import math
from contextlib import ExitStack

import numpy as np
import pytest
import toy_machine
from scipy.signal import lfilter
from simulated_toy import SimulatedToy, start_toy_twin

from beamtwin import load_model
from beamtwin.agent.observation import output_monitor
from beamtwin.agent.observation.resolution_estimator import ResolutionEstimator
from beamtwin.calibration.drift_detector import CusumDetector
from beamtwin.calibration.output_limits import find_physical_limits
from beamtwin.config.pvs import Alarm
from beamtwin.storage.observation_store import ObservationStore, Retraction, StoredObservation
from beamtwin.surrogate.model import Model
from beamtwin.training.data.observations import load_observations

TOUR = [(-0.2, 3.1), (0.25, 5.3), (0.6, 8.2), (-0.5, 6.7)]  # settings (a, b)
WITH_RUNS = {"safety.runs": {"reach": 3}}


@pytest.fixture(scope="module")
def model(toy_model):
    """Return the toy model, loaded on the CPU."""
    return load_model(toy_model, "cpu")


@pytest.fixture
def start(model):
    """Return a function that starts a simulated agent, and returns the toy machine and the twin."""
    with ExitStack() as stack:

        def start_agent(changes=(), model=model, **attributes):
            toy = SimulatedToy(**attributes)
            return toy, stack.enter_context(start_toy_twin(model, toy, changes))

        yield start_agent


def visit_settings(toy, twin, settings, seconds=3.0):
    """Stay for `seconds` at each (a, b) of `settings`."""
    for a, b in settings:
        toy.write_setpoints(a=a, b=b)
        twin.wait(seconds)


def count_sigmas(twin, value):
    """Return the distance of `value` from PRED:SPOT, in published sigmas."""
    return abs(value - twin.values["PRED:SPOT"]) / twin.values["PRED:SPOT:SIGMA"]


def list_stored_spots(twin):
    """Return the spots in the rows that retraining reads, and those in the stored operating points."""
    points = ObservationStore(twin.config.state).read_calibrations()[""]["visits"]
    spots = load_observations(twin.config).outputs[:, 0].tolist()
    return spots + [values[0] for point in points for values in point["readings"]]


@pytest.mark.parametrize("obstacle", ["not_calibrated", "no_permit", "failing_fit", "moving_knobs", "slow_diagnostic"])
def test_contradicting_measurement_raises_alarm_and_widens_sigma(start, obstacle):
    toy, twin = start({"calibrate": obstacle not in ("not_calibrated", "slow_diagnostic")}, spot_noise=0.01)
    toy.records.periods["TOY:SPOT"] = 2.0 if obstacle == "slow_diagnostic" else 0.1
    twin.wait(12)
    assert twin.values["TRUST"] == "OK"
    toy.records.process_record("TOY:PERMIT", float(obstacle != "no_permit"))
    twin.worker.fit_error = "out of memory" if obstacle == "failing_fit" else None
    toy.read_spot = lambda spot: spot + 0.4
    for step in range(45):
        if obstacle == "moving_knobs":
            toy.write_setpoints(a=-0.6 + 0.1 * math.sin(step / 3))
        twin.wait(0.2)
    assert twin.alarms["PRED:SPOT"] is Alarm.WARNING
    assert count_sigmas(twin, toy.true_spot + 0.4) < 3
    if obstacle != "failing_fit":
        assert "SUSPECT: the measurement of spot contradicts its prediction" in twin.values["MESSAGE"]
        toy.read_spot = float
        twin.wait_for_trust("OK")
        assert twin.values["PRED:SPOT:SIGMA"] < 0.05


@pytest.mark.parametrize("rest_seconds", [2, 10])
def test_calibration_learns_step_that_noise_free_diagnostic_posts_once(start, rest_seconds):
    toy, twin = start()
    twin.wait(rest_seconds)
    toy.compute_spot = lambda a, b: toy_machine.compute_spot(a, b) + 0.1234
    twin.wait(35)
    assert rest_seconds < 3 or "DRIFTED" in dict(twin.trust_changes).values()
    assert twin.values["PRED:SPOT"] == pytest.approx(toy.true_spot, abs=0.01)
    assert twin.values["TRUST"] == "OK"


def test_beam_loss_sets_no_beam_until_beam_returns(start):
    toy, twin = start()
    twin.wait(3)
    toy.read_spot = lambda spot: 0.0
    twin.wait_for_trust("NO_BEAM", 4)
    assert twin.alarms["PRED:SPOT"] is Alarm.WARNING
    assert "spot reads near zero" in twin.values["MESSAGE"]
    visit_settings(toy, twin, TOUR[:1])
    assert twin.values["TRUST"] == "NO_BEAM"
    toy.read_spot = float
    twin.wait_for_trust("OK")


def test_stopped_guard_lowers_trust(start):
    toy, twin = start()
    twin.wait(15)
    del toy.records.sources["TOY:LOSS"]
    twin.wait_for_trust("SUSPECT")
    assert "TOY:LOSS" in twin.values["MESSAGE"]


@pytest.mark.parametrize(
    ("cause", "expected_text"),
    [
        ("failing_fit", "cannot be fitted: out of memory"),
        ("dead_worker", "the worker process has failed"),
        ("endless_fit", "finished no calibration fit"),
        ("invalid_diagnostic", "no new observation of spot, because TOY:SPOT is empty or not finite"),
    ],
)
def test_calibration_that_cannot_learn_says_why(start, cause, expected_text):
    toy, twin = start()
    twin.worker.fit_error = "out of memory" if cause == "failing_fit" else None
    twin.worker.is_failing = cause == "dead_worker"
    twin.worker.fit_seconds = 1000 if cause == "endless_fit" else 0
    if cause == "invalid_diagnostic":
        toy.read_spot = lambda spot: math.nan
    twin.wait_for_trust("SUSPECT", 70 if cause == "endless_fit" else 20)
    assert expected_text in twin.values["MESSAGE"]


def test_diagnostic_that_valid_when_excludes_raises_no_alarm(start):
    _, twin = start({"outputs.spot.valid_when": {"TOY:SOURCE": {"min": 11}}})
    twin.wait(25)
    assert twin.values["TRUST"] == "OK"


def test_diagnostic_that_never_connects_raises_alarm_only_after_long_timeout(start, monkeypatch):
    monkeypatch.setattr(output_monitor, "CONNECTION_TIMEOUT_SECONDS", 20.0)
    _, twin = start({"outputs.spot.measured": "ABSENT"})
    twin.wait(25)
    assert twin.values["TRUST"] == "OK"
    twin.wait_for_trust("SUSPECT", 20)
    assert "ABSENT is disconnected" in twin.values["MESSAGE"]


def test_sigma_includes_jitter_from_noisy_readbacks(start):
    toy, twin = start(readback_noise=0.01, spot_noise=0.002)
    twin.wait(20)
    scores = []
    for _ in range(100):
        twin.wait(0.1)
        scores.append(count_sigmas(twin, toy.true_spot))
    assert 0.6 < np.sqrt(np.mean(np.square(scores))) < 1.4
    assert twin.values["TRUST"] == "OK"


@pytest.mark.parametrize("noise", [0.0, 0.005], ids=["identical", "noisy"])
def test_stuck_diagnostic_is_retracted_and_blocks_proposals_until_it_responds(start, noise):
    toy, twin = start(spot_noise=noise)
    visit_settings(toy, twin, [(-0.6, 2.0), (-0.43, 2.71)])
    stuck_value = toy.true_spot
    toy.read_spot = lambda spot: stuck_value
    visit_settings(toy, twin, [(0.25, 5.3), (-0.85, 0.7)][: 2 if noise else 1])
    twin.wait(30)
    assert twin.values["TRUST"] == "SUSPECT"
    assert "TOY:SPOT stayed" in twin.values["MESSAGE"]
    assert min(abs(spot - stuck_value) for spot in list_stored_spots(twin)) > 0.1
    assert twin.values["PRED:SPOT"] == pytest.approx(toy.true_spot, rel=0.05)
    assert twin.put("PROPOSE", 1) == "FAILED"
    assert "tuning resumes" in twin.values["MESSAGE"]
    toy.read_spot = float
    twin.wait_for_trust("OK")
    assert twin.put("PROPOSE", 1) != "FAILED"


def test_run_ends_without_harm_when_diagnostic_sticks(start):
    toy, twin = start(WITH_RUNS)
    visit_settings(toy, twin, [(-0.6, 2.0), (-0.13, 4.21)])
    start_spot = toy.true_spot
    toy.read_spot = lambda spot: start_spot
    assert twin.put("PROPOSE:RUN", 10) == "READY"
    twin.put("ACCEPT", 1)
    assert twin.values["TRUST"] == "SUSPECT"
    assert twin.values["PROPOSAL:DONE"] <= 2
    assert toy.true_spot <= start_spot


@pytest.mark.parametrize(("ceiling", "start_time"), [(1.5, 0), (1.1234, 0), (1.5, 5)])
def test_saturated_diagnostic_is_suspect_before_and_after_move(start, ceiling, start_time):
    toy, twin = start(read_spot=lambda spot: min(spot, ceiling))
    if start_time:
        visit_settings(toy, twin, [(0.137, 5.219), (0.411, 6.873)], start_time)
        toy.write_setpoints(a=-0.6, b=2.0)
    twin.wait(30)
    assert twin.values["TRUST"] == "SUSPECT"
    assert count_sigmas(twin, toy.true_spot) < 3
    visit_settings(toy, twin, [(-0.8, 2.0)])
    assert f"stayed at exactly {ceiling}" in twin.values["MESSAGE"]
    assert ceiling not in list_stored_spots(twin)
    visit_settings(toy, twin, [(0.31, 5.9)])
    twin.wait_for_trust("OK")


@pytest.mark.parametrize(
    "attributes",
    [
        {"read_spot": lambda spot: round(spot / 0.125) * 0.125},
        {"compute_spot": lambda a, b: 1.1 * toy_machine.compute_spot(a + 0.1, 1.3 * b)},
        {"compute_spot": lambda a, b: 2.3 - a**2 + np.sin(b / 2) / 3},
        {"compute_spot": lambda a, b: 2.3 - a**2 + np.sin(b / 2) / 3, "spot_noise": 0.02},
    ],
    ids=["quantised", "miscalibrated", "wrong_model", "wrong_model_with_noise"],
)
def test_responsive_diagnostic_stays_usable_and_reaches_ok(start, attributes):
    toy, twin = start(**attributes)
    twin.wait(8)
    assert twin.values["TRUST"] == "OK"
    for settings in [(-0.59, 2.0), (-0.58, 2.02), *TOUR]:
        visit_settings(toy, twin, [settings])
        assert twin.alarms["MEAS:SPOT"] is Alarm.NONE
    twin.wait_for_trust("OK", 30)


def test_readback_that_lags_its_diagnostic_is_no_move(start):
    toy, twin = start({"safety.settle": 0.05})
    toy.records.periods["TOY:B:RB"] = 2.0
    twin.wait(2.5)
    for b in (4.0, 2.2, 2.0):
        visit_settings(toy, twin, [(-0.6, b)], 4)
        assert twin.alarms["MEAS:SPOT"] is Alarm.NONE


def test_quantised_noisy_diagnostic_recovers_at_its_next_step(start):
    toy, twin = start()
    rng = np.random.default_rng(0)
    toy.read_spot = lambda spot: round(spot + rng.normal(0, 0.04), 1)
    twin.wait(8)
    toy.read_spot = lambda spot: 2.4
    visit_settings(toy, twin, [(-0.6, 2.0), (0.2, 5.0)])
    assert "stayed at exactly 2.4" in twin.values["MESSAGE"]
    toy.read_spot = lambda spot: 2.3
    twin.wait_until(lambda: twin.alarms["MEAS:SPOT"] is Alarm.NONE, 1)


@pytest.mark.parametrize("halo", [0.0, None], ids=["reads_zero", "unaffected_by_knob"])
def test_constant_output_that_can_be_true_is_not_unresponsive(model, halo):
    toy = SimulatedToy()
    values = toy.records.values
    toy.records.sources["HALO"] = lambda: values["TOY:A:SP"] + values["TOY:B:SP"] / 10 if halo is None else halo
    with start_toy_twin(model, toy, {"outputs.halo.measured": "HALO", "calibrate": False}) as twin:
        twin.wait(3)
        if halo is None:
            toy.records.process_record("TOY:SOURCE", 11.5)
            twin.wait(3)
        else:
            visit_settings(toy, twin, TOUR)
        assert twin.alarms["MEAS:HALO"] is Alarm.NONE


@pytest.mark.parametrize(("gain", "expected_trust"), [(1.02, "OK"), (1.15, "SUSPECT")])
def test_physical_limit_holds_when_diagnostic_reads_high(start, toy_model, gain, expected_trust):
    limited_model = load_model(toy_model, "cpu")
    limited_model.network.upper_bound[0] = 2.0
    sample = {**limited_model.sample, "spot": limited_model.sample["spot"].clip(max=2.0)}
    toy, twin = start(
        WITH_RUNS,
        model=Model(limited_model.manifest, limited_model.network, sample),
        compute_spot=lambda a, b: min(toy_machine.compute_spot(a, b), 2.0),
        read_spot=lambda spot: gain * spot,
        spot_noise=0.002,
    )
    twin.wait(15)
    assert (twin.values["PRED:SPOT"], twin.values["TRUST"]) == (2.0, expected_trust)
    assert count_sigmas(twin, gain * 2.0) < 3
    if expected_trust == "SUSPECT":
        visit_settings(toy, twin, [(-0.1, 4.0)], 8)
        assert "scale is suspect" in twin.values["MESSAGE"]
        assert twin.put("PROPOSE:RUN", 8) == "READY"
        assert twin.put("ACCEPT", 1) == "APPLIED"
        assert toy.true_spot < 1.03


def test_only_percentage_or_saturated_bound_is_physical_limit(model):
    assert find_physical_limits(load_model("lebt", "cpu"))[1, 0] == 100
    assert np.isinf(find_physical_limits(model)).all()


@pytest.mark.parametrize(
    ("values", "expected_step"),
    [([85.0], 5.0), ([61.234567], 0.0), ([50.123, 55.719, 60.0], 0.0), ([0.1 + 0.3 * n for n in (3, 10, 21, 40)], 0.3)],
)
def test_resolution_is_largest_common_step(values, expected_step):
    estimator = ResolutionEstimator()
    for value in values:
        estimator.add_value(value)
    assert estimator.estimate_step(25.0) == pytest.approx(expected_step)


def test_retraction_removes_only_matching_readings(tmp_path):
    store = ObservationStore(tmp_path)
    rows = [{"a": 1, "spot": 6}, {"a": 2, "spot": 6, "halo": 6}, {"a": 3, "spot": 6}, {"a": 6, "spot": 7}]
    store.append_observations(*(StoredObservation(time, "", {}, row) for time, row in enumerate(rows)))
    store.retract_readings(Retraction("spot", 5.9, 6.1, start_time=1), ["a"])
    assert [row.values for row in store.read_observations()] == [rows[0], {"a": 2, "halo": 6}, rows[3]]


def test_drift_detector_tolerates_correlated_noise_but_detects_step():
    rng = np.random.default_rng(0)
    detector = CusumDetector(4)
    noise = lfilter([0.8], [1, -0.6], rng.normal(size=(3600, 4)), axis=0)  # unit variance, correlation 0.6
    assert sum(detector.add_residuals(residuals) is not None for residuals in noise) <= 3
    assert 1 in [detector.add_residuals(residuals + np.array([0, 6, 0, 0])) for residuals in noise[:8]]
