"""Live predictions and measurements, from readings to published values, without sockets."""

import math
import time
import weakref
from itertools import count

import numpy as np
import pytest
import toy_machine
from toy_tuner import ToyTuner

from beamtwin import load_model
from beamtwin.agent.prediction.arrays import ArrayOutputPublisher
from beamtwin.agent.prediction.live import LivePublisher
from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.agent.prediction.service import PredictionService
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.measurement import OutputMeasurer
from beamtwin.agent.pv.transport import Reading, make_reading
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.pvs import Alarm
from beamtwin.config.variables import Measured
from beamtwin.surrogate.inference.session import InferenceSession

VALID_READINGS = {"TOY:A:RB": 0.0, "TOY:B:RB": 5.0, "TOY:SOURCE": 10.0}


class PredictionHarness:
    """The toy machine's live predictions, with this object as their publisher."""

    def __init__(self, model, changes=()):
        config = toy_machine.create_config(changes)
        self.published = {}
        self.faults = []
        self.machine_state = MachineState(config)
        self.predictor = Predictor(config, model)
        service = PredictionService(self.predictor)
        arrays = ArrayOutputPublisher(config, service, self, self.faults.append)
        self.predictions = LivePublisher(
            self.machine_state, service, self, arrays, lambda fault, _: self.faults.append(fault)
        )

    def publish(self, values, alarm=Alarm.NONE, timestamp=None):
        """Record each of `values` in `published`, with its alarm."""
        self.published |= {name: (value, alarm) for name, value in values}

    def post_readings(self, values, age_seconds=0):
        """Deliver `values`, by PV name, as readings `age_seconds` old. Return the (value, alarm) of PRED:SPOT."""
        for pv, value in values.items():
            self.machine_state.update_reading(pv, make_reading(value, time.time_ns() - age_seconds * 10**9, 0))
        self.predictions.handle_pv_changes(list(values))
        return self.published["PRED:SPOT"]


def create_failing_step(error):
    """Return an inference step that raises `error`, or returns NaN if `error` is None."""

    def run_step(*_):
        if error:
            raise error
        return np.full((2, 1, 2), math.nan)

    return run_step


@pytest.mark.parametrize("error", [RuntimeError("broken"), None])
def test_prediction_is_invalid_while_model_raises_or_returns_nan(toy_model, error, monkeypatch):
    model = load_model(toy_model, "cpu")
    prediction_harness = PredictionHarness(model)
    valid_prediction = prediction_harness.post_readings(VALID_READINGS)
    with monkeypatch.context() as patch:
        patch.setattr(InferenceSession, "replay", create_failing_step(error))
        for _ in range(3):
            assert prediction_harness.post_readings(VALID_READINGS)[1] is Alarm.NO_INPUT
    assert prediction_harness.post_readings(VALID_READINGS) == valid_prediction
    assert [fault and "the model" in fault for fault in prediction_harness.faults] == [False, None, True, None]


@pytest.mark.parametrize("failing_call_index", [0, 1], ids=["map_estimate", "posterior_samples"])
def test_predictor_falls_back_to_cpu_after_cuda_error(toy_model, failing_call_index, monkeypatch):
    tuner = ToyTuner(load_model(toy_model, "cpu"), gain=1.1)
    tuner.observe_random_points(2)
    expected = tuner.predict_spot(0.5, 3)
    call_indices = count()
    original_replay = InferenceSession.replay

    def replay_or_fail(*args):
        if next(call_indices) == failing_call_index:
            raise RuntimeError("CUDA error")
        return original_replay(*args)

    monkeypatch.setattr(InferenceSession, "replay", replay_or_fail)
    monkeypatch.setattr(tuner.predictor.backend, "device", "cuda")
    assert tuner.predict_spot(0.5, 3) == expected
    assert tuner.predictor.device == "cpu"


def test_published_prediction_stays_valid_during_cpu_fallback(toy_model, monkeypatch):
    prediction_harness = PredictionHarness(load_model(toy_model, "cpu"))
    valid_prediction = prediction_harness.post_readings(VALID_READINGS)
    backend = prediction_harness.predictor.backend
    monkeypatch.setattr(backend, "device", "cuda")
    cpu_replay = InferenceSession.replay
    cuda_replay = create_failing_step(RuntimeError("CUDA error"))
    monkeypatch.setattr(
        InferenceSession, "replay", lambda *args: (cuda_replay if backend.device == "cuda" else cpu_replay)(*args)
    )
    assert prediction_harness.post_readings(VALID_READINGS) == valid_prediction
    assert backend.device == "cpu"


def test_replacement_predictor_inherits_context_error_and_pending_arrays(toy_model):
    config = toy_machine.create_config()
    model = load_model(toy_model, "cpu")
    service = PredictionService(Predictor(config, model))
    service.predictor.set_context_error("the context is unknown")
    service.predictor.invalidate_encoding()
    previous_predictor = weakref.ref(service.predictor)
    service.replace_predictor(Predictor(config, model))
    assert previous_predictor() is None
    assert service.predictor.context_error == "the context is unknown"
    assert service.predictor.encoding.is_pending


@pytest.mark.parametrize(
    ("condition", "values", "age_seconds", "expected_text"),
    [
        ({"max_age": 5}, {}, 60, "TOY:SOURCE is more than 5 s old"),
        ({"min": 11}, {}, 0, "TOY:SOURCE is 10, below 11"),
        ({"CUP": 1}, {"CUP": 0}, 0, "CUP is 0, not 1"),
        ({"CUP": {"max": 1}}, {}, 0, "CUP is disconnected"),
        ({}, {"TOY:SOURCE": np.ones(3)}, 0, "TOY:SOURCE is an array"),
        ({}, {"TOY:SOURCE": "words"}, 0, "TOY:SOURCE is not a number"),
    ],
)
def test_unusable_input_invalidates_prediction_and_reports_reason(
    toy_model, condition, values, age_seconds, expected_text
):
    prediction_harness = PredictionHarness(load_model(toy_model), {"inputs.source.valid_when": condition})
    value, alarm = prediction_harness.post_readings(VALID_READINGS | values, age_seconds)
    assert math.isnan(value)
    assert alarm is Alarm.NO_INPUT
    assert expected_text in prediction_harness.faults[-1]


def test_ratio_measurement_divides_time_weighted_averages():
    measurer = OutputMeasurer(Measured(pv="OUT", divide_by="IN", scale=100, window=2))
    for now, numerator, denominator in ((0, 9.0, 9.0), (10, 1.0, 4.0), (11.5, 3.0, 4.0)):
        measurer.add_readings(readings := {"OUT": Reading(numerator), "IN": Reading(denominator)}, now)
    assert measurer.compute_value(readings, 12) == pytest.approx(100 * (1.5 * 1 + 0.5 * 3) / 2 / 4)
    assert measurer.compute_value(readings, 20) == pytest.approx(75)
    measurer.clear_history()
    with pytest.raises(UnusableValueError, match="IN gives no finite"):
        measurer.compute_value({"OUT": Reading(1.0), "IN": Reading(0.0)}, 21)


@pytest.mark.parametrize(("reduction", "expected"), [("p80", 80), ("mean", 50), ("max", 100), ("sum", 5050)])
def test_waveform_reduction_uses_only_last_samples(reduction, expected):
    buffer = make_reading(np.r_[np.full(50, 1e6), np.arange(101.0), np.nan], 0, 0)
    assert OutputMeasurer(Measured(pv="W", reduce=reduction, last=102)).compute_value({"W": buffer}, 0) == expected


def test_noise_estimate_uses_only_recent_readings():
    measurer = OutputMeasurer(Measured(pv="W"))
    for index, value in enumerate(np.random.default_rng(0).normal(5, 2, 30)):
        measurer.add_readings({"W": Reading(float(value))}, index / 10)
    assert 1 < measurer.estimate_noise(3) < 3
    assert measurer.estimate_noise(60) == 0
