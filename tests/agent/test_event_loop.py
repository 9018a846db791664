"""Slow or unnecessary computation is kept off the event loop."""

import asyncio
import math
import threading
import time
from contextlib import closing
from copy import copy

import pytest
import toy_machine
from toy_tuner import ToyTuner

from beamtwin import load_model
from beamtwin.agent.observation import calibrator
from beamtwin.agent.prediction import detail_publisher
from beamtwin.agent.prediction.arrays import ArrayOutputPublisher
from beamtwin.agent.prediction.live import LivePublisher
from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.agent.prediction.row_estimator import RowEstimator
from beamtwin.agent.prediction.service import PredictionService
from beamtwin.agent.prediction.whatif import WhatIfPublisher
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.transport import make_reading
from beamtwin.calibration.operating_points import OperatingPoint
from beamtwin.calibration.serialization import serialize_points
from beamtwin.config.pvs import Alarm
from beamtwin.storage.observation_store import ObservationStore

START_READINGS = {"TOY:A:RB": 0.0, "TOY:B:RB": 5.0, "TOY:SOURCE": 10.0}


class PredictionHarness:
    """The live and what-if predictions, with this object as their publisher."""

    def __init__(self, config, predictor):
        self.published = {}
        self.machine_state = MachineState(config)
        self.service = PredictionService(predictor)
        arrays = ArrayOutputPublisher(config, self.service, self, print)
        self.live = LivePublisher(self.machine_state, self.service, self, arrays, lambda *_: None)
        self.whatif = WhatIfPublisher(config, self.service, self)

    def publish(self, values, alarm=Alarm.NONE, timestamp=None):
        """Record each of `values` in `published`, with its alarm and timestamp."""
        self.published |= {name: (value, alarm, timestamp) for name, value in values}

    def post_readings(self, values):
        """Deliver `values`, by PV name, as monitor updates."""
        for pv, value in values.items():
            self.machine_state.update_reading(pv, make_reading(value, time.time_ns(), 0))
        self.live.handle_pv_changes(list(values))

    @property
    def is_sigma_current(self):
        """Whether the published sigma has the alarm and timestamp of the published prediction."""
        return self.published["PRED:SPOT:SIGMA"][1:] == self.published["PRED:SPOT"][1:]

    async def wait_for_sigma(self):
        """Wait until `is_sigma_current`."""
        while not self.is_sigma_current:  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    def run_scenario(self, scenario):
        """Run the coroutine function `scenario` alongside the background prediction tasks."""

        async def main():
            coroutines = self.live.details.run(), self.live.details.run_jitter_loop(), self.whatif.run()
            async with asyncio.timeout(20), asyncio.TaskGroup() as group:
                tasks = list(map(group.create_task, coroutines))
                await scenario()
                for task in tasks:
                    task.cancel()

        asyncio.run(main())


@pytest.fixture(scope="module")
def tuner(toy_model):
    """Return a `ToyTuner` that is calibrated on two observations."""
    tuner = ToyTuner(load_model(toy_model, "cpu"), gain=1.1)
    tuner.observe_random_points(2)
    return tuner


@pytest.fixture
def slow_harness(tuner, monkeypatch):
    """Return a `PredictionHarness` whose predictor is marked slow, as for a network that tracks particles."""
    monkeypatch.setattr(Predictor, "is_slow", True)
    return PredictionHarness(tuner.config, tuner.predictor)


def test_slow_sigmas_and_what_ifs_are_computed_in_one_worker_thread(tuner, slow_harness, monkeypatch):
    expected = tuner.predict_spot(0.5, 5.0)
    thread_ids = set()
    original_estimate = RowEstimator.predict_posterior

    def record_thread(*args):
        thread_ids.add(threading.get_ident())
        return original_estimate(*args)

    monkeypatch.setattr(RowEstimator, "predict_posterior", record_thread)

    async def run_steps():
        slow_harness.post_readings(START_READINGS)
        await asyncio.sleep(0.001)
        slow_harness.post_readings({"TOY:A:RB": 0.5})
        await slow_harness.wait_for_sigma()
        await slow_harness.whatif.set_input("a", 0.2)

    slow_harness.run_scenario(run_steps)
    assert len(thread_ids) == 1
    assert threading.get_ident() not in thread_ids
    assert tuple(slow_harness.published[f"PRED:SPOT{suffix}"][0] for suffix in ("", ":SIGMA", ":RAW")) == expected
    assert (
        slow_harness.published["WHATIF:PRED:SPOT"][0]
        == tuner.predictor.predict_posterior({"a": 0.2, "b": 5.0, "source": 10.0}).mean["spot"]
    )


def test_sigma_is_not_published_after_its_input_became_invalid(tuner, slow_harness, monkeypatch):
    estimate_started = threading.Event()
    input_invalidated = threading.Event()
    original_estimate = RowEstimator.predict_posterior

    def estimate_after_invalidation(*args):
        estimate_started.set()
        return original_estimate(*args) if input_invalidated.wait(20) else False

    monkeypatch.setattr(RowEstimator, "predict_posterior", estimate_after_invalidation)

    async def run_steps():
        input_invalidated.set()
        await slow_harness.whatif.set_input("a", 0.0)
        estimate_started.clear()
        input_invalidated.clear()
        slow_harness.post_readings(START_READINGS)
        await asyncio.to_thread(estimate_started.wait, 20)
        slow_harness.post_readings({"TOY:A:RB": math.nan})
        input_invalidated.set()
        await slow_harness.whatif.set_input("a", 0.1)  # queued behind the sigma computation

    slow_harness.run_scenario(run_steps)
    assert slow_harness.published["PRED:SPOT:SIGMA"][1] is Alarm.NO_INPUT


def test_worker_thread_error_invalidates_prediction(slow_harness, monkeypatch):
    monkeypatch.setattr(RowEstimator, "predict_posterior", lambda *_: 1 / 0)

    async def run_steps():
        slow_harness.post_readings(START_READINGS)
        await slow_harness.wait_for_sigma()
        slow_harness.post_readings({"TOY:A:RB": 0.3})  # a new reading must not clear the alarm while the error persists
        assert slow_harness.published["PRED:SPOT"][1] is Alarm.NO_INPUT

    slow_harness.run_scenario(run_steps)
    assert slow_harness.published["PRED:SPOT"][1] is Alarm.NO_INPUT
    assert "ZeroDivisionError" in slow_harness.live.invalid_reason


def test_sigma_updates_immediately_after_move_and_is_delayed_after_jitter(tuner, monkeypatch):
    monkeypatch.setattr(detail_publisher, "JITTER_DELAY_SECONDS", 0.01)
    prediction_harness = PredictionHarness(tuner.config, tuner.predictor)

    async def run_steps():
        for values in (START_READINGS, {"TOY:B:RB": 5.1}):
            prediction_harness.post_readings(values)
            assert prediction_harness.is_sigma_current
        prediction_harness.post_readings({"TOY:B:RB": 5.11})
        assert prediction_harness.published["PRED:SPOT"][0] == tuner.predict_spot(0.0, 5.11)[0]
        assert not prediction_harness.is_sigma_current
        await prediction_harness.wait_for_sigma()

    prediction_harness.run_scenario(run_steps)
    assert prediction_harness.published["PRED:SPOT:RAW"][0] == tuner.predict_spot(0.0, 5.11)[2]


def test_model_reload_converts_operating_points_only_for_contexts_in_use(toy_model, tmp_path, monkeypatch):
    config = toy_machine.create_config({"context": "MODE", "state": str(tmp_path)})
    model = load_model(toy_model, "cpu")
    for mode in range(1, 6):
        points = [OperatingPoint(0.0, [0.0, 5.0, 10.0], [[1.0, math.nan]])] * mode
        ObservationStore(config.state).save_calibration(
            f"MODE = {mode}", serialize_points(config, model.manifest, points)
        )
    prediction_harness = PredictionHarness(config, Predictor(config, model))
    live_calibrator = calibrator.Calibrator(
        config,
        prediction_harness.machine_state,
        prediction_harness.live,
        prediction_harness.service,
        None,
        prediction_harness,
        lambda: None,
        lambda *_: None,
    )
    converted_counts = []

    def record_conversion(*args):
        converted_counts.append(len(args[2]))
        return serialize_points(*args)

    monkeypatch.setattr(calibrator, "serialize_points", record_conversion)

    def count_points(mode):
        prediction_harness.post_readings({"MODE": mode})
        live_calibrator.update_context(["MODE"])
        return prediction_harness.published["CAL:VISITS"][0]

    with closing(live_calibrator):
        assert count_points(2) == 2
        new_model = copy(model)
        new_model.manifest = model.manifest.model_copy()
        prediction_harness.service.replace_predictor(Predictor(config, new_model))
        live_calibrator.handle_model_change()
        assert converted_counts == [2]
        assert [count_points(mode) for mode in (4, 2, 4)] == [4, 2, 4]
        assert converted_counts == [2, 4]
