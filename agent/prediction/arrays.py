"""Encode array inputs and predict array outputs in background threads, at a limited rate."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from beamtwin.agent.errors import ModelError
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.config import pvs
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.pvs import Alarm, Publisher
from beamtwin.config.schema import Config
from beamtwin.surrogate.inference.array_inspection import ArrayFinding

from .array_alarm import ArrayAlarm
from .encoded_arrays import Arrays, EncodedArrays, encode_arrays
from .frozen_frames import FrozenFrameDetector
from .service import PredictionService
from .throttled_task import ThrottledTask

BATCH_DELAY_SECONDS = 0.01  # lets the other images of a set arrive
ALARM_POLL_SECONDS = 0.25


class ArrayInputEncoder:
    """Keeps the predictor's encoding of the array inputs current, and calls `on_change` after each update."""

    def __init__(
        self, config: Config, machine: MachineState, service: PredictionService, on_change: Callable[[], None]
    ) -> None:
        self._machine = machine
        self._service = service
        self._on_change = on_change
        self._names = list(config.array_inputs)
        self._name_by_pv = {pv: name for name in self._names for pv in machine.source_pvs[name][:1]}
        self._posted_names: set[str] = set()  # the inputs with a monitor update since the last encoding
        self._frozen_detectors = {name: FrozenFrameDetector() for name in self._names}
        self._alarm = ArrayAlarm()
        self._task = ThrottledTask(self._encode_arrays, config.array_rate, BATCH_DELAY_SECONDS)
        self._executor = ThreadPoolExecutor(1, "encoder")
        self.wait_until_done = self._task.wait_until_done

    async def run(self) -> None:
        """Encode the arrays on request, and update their alarm as time passes, until cancelled."""
        if self._names:
            await asyncio.gather(self._task.run(), self._run_alarm_loop())

    def handle_pv_changes(self, changed_pvs: list[str]) -> None:
        """Schedule an encoding if `changed_pvs` has an array PV, or if it is pending: a poll can validate an array."""
        posted_names = [self._name_by_pv[pv] for pv in changed_pvs if pv in self._name_by_pv]
        self._posted_names.update(posted_names)
        if self._service.predictor.encoding.is_pending or posted_names:
            self._task.request_run()

    def request_encoding(self) -> None:
        """Schedule an encoding if there are array inputs."""
        if self._names:
            self._task.request_run()

    async def _encode_arrays(self) -> None:
        try:
            arrays = {
                name: self._machine.get_array_input(name, self._machine.latest_readings)[None] for name in self._names
            }
        except UnusableValueError:  # `LivePublisher` reports the fault
            return
        initial_encoding = self._service.predictor.encoding
        model = self._service.predictor.backend.model
        await self._record_frames(arrays)
        try:
            encoding = await asyncio.get_running_loop().run_in_executor(self._executor, encode_arrays, model, arrays)
        except ModelError as error:
            if self._service.predictor.backend.try_cpu_fallback(error):
                self._task.request_run()
                return
            encoding = EncodedArrays({}, error_message=str(error))
        if self._service.predictor.encoding is not initial_encoding:  # an array became invalid, or the model changed
            self._task.request_run()
            return
        self._alarm.add_finding(encoding.finding, time.monotonic())
        self._service.predictor.set_encoding(encoding._replace(alarm=self._poll_alarm()))
        self._on_change()

    async def _record_frames(self, arrays: Arrays) -> None:
        frames = [(self._frozen_detectors[name], arrays[name][0]) for name in self._posted_names]
        self._posted_names = set()
        comparisons = await asyncio.get_running_loop().run_in_executor(
            self._executor, lambda: [detector.compare_frame(frame) for detector, frame in frames]
        )
        for (detector, frame), is_noisy in zip(frames, comparisons, strict=True):
            detector.add_frame(frame, is_noisy, time.monotonic())

    def _poll_alarm(self) -> ArrayFinding | None:
        now = time.monotonic()
        for name, detector in self._frozen_detectors.items():
            if detector.is_frozen(now):
                return ArrayFinding(math.inf, f"{name} seems frozen: its frames were noisy, and no longer change", True)
        return self._alarm.poll_alarm(now)

    async def _run_alarm_loop(self) -> None:
        while True:
            await asyncio.sleep(ALARM_POLL_SECONDS)
            encoding = self._service.predictor.encoding
            if not encoding.error_message and (alarm := self._poll_alarm()) != encoding.alarm:
                self._service.predictor.set_encoding(encoding._replace(alarm=alarm))
                self._on_change()


class PublishedRow(NamedTuple):
    """The input row of a published scalar prediction, with its alarm and timestamp."""

    row: list[float]
    alarm: Alarm
    timestamp: int | None


class ArrayOutputPublisher:
    """The publisher of the array outputs. `report_message` receives failure and recovery messages."""

    def __init__(
        self, config: Config, service: PredictionService, publisher: Publisher, report_message: Callable[[str], None]
    ) -> None:
        self._report_message = report_message
        self._is_failing = False
        self._specs = config.array_outputs
        self._service = service
        self._publisher = publisher
        self._task = ThrottledTask(self._predict_arrays, config.array_rate)
        self._executor = ThreadPoolExecutor(1, "arrays")
        self._requested_row: PublishedRow | None = None
        self._invalidation_count = 0
        self.run = self._task.run

    def request_prediction(self, published_row: PublishedRow) -> None:
        """Schedule a prediction of the array outputs for `published_row`."""
        if self._specs:
            self._requested_row = published_row
            self._task.request_run()

    def invalidate_outputs(self) -> None:
        """Publish NaN arrays with an alarm immediately, so that a stale image does not appear valid."""
        self._requested_row = None
        self._invalidation_count += 1
        nan_arrays = [
            (pvs.get_prediction_pv(name), np.full(spec.shape, math.nan)) for name, spec in self._specs.items()
        ]
        self._publisher.publish(nan_arrays, Alarm.NO_INPUT)

    async def _predict_arrays(self) -> None:
        if not (requested_row := self._requested_row):
            return
        invalidation_count = self._invalidation_count
        job = self._service.predictor.make_array_job(requested_row.row)
        try:
            arrays = await asyncio.get_running_loop().run_in_executor(self._executor, job)
        except ModelError as error:
            if self._service.predictor.backend.try_cpu_fallback(error):
                self._task.request_run()
                return
            if not self._is_failing:
                self._report_message(f"The array outputs are INVALID: {error}.")
            self._is_failing = True
            self.invalidate_outputs()
            return
        if self._is_failing:
            self._is_failing = False
            self._report_message("The array outputs are valid again.")
        for name in self._specs:
            if invalidation_count != self._invalidation_count:
                return
            self._publisher.publish(
                [(pvs.get_prediction_pv(name), arrays[name][0])], requested_row.alarm, requested_row.timestamp
            )
            await asyncio.sleep(0)  # let a pending prediction run between two arrays
