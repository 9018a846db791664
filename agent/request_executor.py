"""Execute the requests of the control core."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, assert_never

from beamtwin.agent.errors import ModelError
from beamtwin.agent.snapshot import MachineSnapshot, Measurement
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.schema import Config
from beamtwin.storage.journal_entry import JournalError

from .control.requests import (
    AcknowledgeRequest,
    JournalRequest,
    PredictRequest,
    PublishRequest,
    PutStatusRequest,
    ReadRequest,
    Request,
    ResetRequest,
    SearchRequest,
    SleepRequest,
    Steps,
    WriteRequest,
)
from .journal_writer import JournalWriter
from .metrics import AgentMetrics
from .observation.calibrator import Calibrator
from .observation.guard_learner import GuardLearner
from .prediction.arrays import ArrayInputEncoder
from .prediction.service import PredictionService
from .pv.client import PVClient
from .pv.machine_state import MachineState
from .setpoint_writer import SetpointWriter
from .status_publisher import StatusPublisher
from .worker_client import WorkerClient

STOP_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class RequestExecutor:
    """The I/O side of the control core: executes requests on the PV client, journal, predictor and worker."""

    config: Config
    client: PVClient
    machine: MachineState
    journal_writer: JournalWriter
    service: PredictionService
    array_inputs: ArrayInputEncoder
    worker: WorkerClient
    calibrator: Calibrator
    guard_learner: GuardLearner
    status: StatusPublisher
    metrics: AgentMetrics

    @cached_property
    def _setpoint_writer(self) -> SetpointWriter:
        return SetpointWriter(self.config, self.client, self.machine)

    async def run_steps[Result](self, steps: Steps[Result], acknowledge: Callable[[], None] = lambda: None) -> Result:
        """Execute each request that the generator `steps` yields, and return the generator's result.

        `acknowledge` is called for an `AcknowledgeRequest`. `JournalError` and `ModelError` are thrown into `steps`.
        """
        response: Any = None
        pending_error: Exception | None = None
        while True:
            try:
                request = steps.throw(pending_error) if pending_error else steps.send(response)
            except StopIteration as stop_iteration:
                result: Result = stop_iteration.value
                return result
            try:
                response = await self._execute_request(request, acknowledge)
                pending_error = None
            except (JournalError, ModelError) as error:
                pending_error = error

    async def _execute_request(self, request: Request, acknowledge: Callable[[], None]) -> Any:
        match request:
            case ReadRequest():
                return await self._read_cancellable(request)
            case WriteRequest(values):
                return await self._setpoint_writer.write_setpoints(values)
            case PutStatusRequest():
                return self._setpoint_writer.collect_status()
            case JournalRequest(entry):
                self.metrics.count_entry(entry)
                await self.journal_writer.append_entry(entry)
            case SleepRequest(seconds):
                await asyncio.sleep(seconds)
            case SearchRequest(problem):
                await self.array_inputs.wait_until_done()
                self.service.predictor.require_ready()
                problem = replace(problem, guard_samples=self.guard_learner.get_samples())
                with self.metrics.search_seconds.time():
                    return await self.worker.search_options(self.service.predictor.complete_problem(problem))
            case PredictRequest(inputs):
                await self.array_inputs.wait_until_done()
                wrapped_inputs = {name: self.config.inputs[name].wrap_phase(value) for name, value in inputs.items()}
                return await self.service.run_query(lambda predictor: predictor.predict_posterior(wrapped_inputs))
            case PublishRequest():
                self.status.publish_update(request)
            case ResetRequest():
                self.guard_learner.reset_context()
                return self.calibrator.reset_context()
            case AcknowledgeRequest():
                acknowledge()
            case _:
                assert_never(request)
        return None

    async def _read_cancellable(self, request: ReadRequest) -> MachineSnapshot | None:
        """Return a snapshot, or None once `request.should_cancel` is true: a stop must not wait for a slow IOC."""
        read_task = asyncio.create_task(self._read_snapshot(request))
        try:
            while not read_task.done():
                if request.should_cancel and request.should_cancel():
                    return None
                await asyncio.wait([read_task], timeout=STOP_POLL_SECONDS)
            return read_task.result()
        finally:
            read_task.cancel()

    async def _read_snapshot(self, request: ReadRequest) -> MachineSnapshot:
        machine = self.machine
        readings = await self.client.read_pvs(
            machine.list_pvs(request.names), with_limits=machine.setpoint_pvs.values()
        )
        if request.with_permits:  # read last, so that a slow read cannot make them stale before the write
            readings |= await self.client.read_pvs(self.config.safety.permits)
        snapshot = replace(
            machine.take_snapshot(readings),
            calibration=self.calibrator.get_state(),
            objective_readings=self._measure_objectives(),
        )
        self.guard_learner.add_snapshot(snapshot)
        with suppress(UnusableValueError):
            snapshot = replace(snapshot, context=machine.get_context(machine.latest_readings))
        if snapshot.permit_fault:
            return snapshot
        for name in snapshot.setpoints:
            if fault := self.client.get_write_fault(machine.setpoint_pvs[name]):
                return replace(snapshot, permit_fault=f"{machine.setpoint_pvs[name]} {fault}")
        return snapshot

    def _measure_objectives(self) -> dict[str, Measurement]:
        measurements = {}
        for name in self.config.objectives.keys() & self.machine.measurers.keys():
            with suppress(UnusableValueError):
                measurements[name] = self.machine.get_measurement(name)
        return measurements
