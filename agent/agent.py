"""Connect the PV client, the predictor and the control core to a publisher."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from beamtwin.config import pvs
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.pvs import CommandName, Publisher, TrustState
from beamtwin.storage.journal_entry import ClientIdentity

from .control.command_handler import CommandHandler
from .control.commands import Command, CommandRefusedError, OperatorAllowlist
from .control.move.ramp import make_lost_permit_error
from .control.persistent_state import PersistentState
from .control.requests import PublishRequest, Steps
from .journal_writer import JournalWriter
from .metrics import AgentMetrics
from .model_reloader import ModelReloader, ServedModel
from .observation.calibrator import Calibrator
from .observation.guard_learner import GuardLearner
from .observation.trust_monitor import TrustMonitor
from .prediction.arrays import ArrayInputEncoder, ArrayOutputPublisher
from .prediction.live import LivePublisher
from .prediction.masking_publisher import MaskingPublisher
from .prediction.predictor import Predictor
from .prediction.whatif import WhatIfPublisher
from .pv.client import PVClient
from .pv.machine_state import MachineState
from .pv.mirror import mirror_inputs
from .pv.monitors import MonitorDispatcher
from .pv.poller import SignalPoller
from .pv.transport import DISCONNECTED
from .request_executor import RequestExecutor
from .status_publisher import StatusPublisher
from .worker_client import WorkerClient

log = logging.getLogger(__name__)

REFRESH_PERIOD_SECONDS = 0.1  # between updates of signal faults and moving averages
CONNECT_GRACE_HEARTBEATS = 3  # before a missing input is logged
SHUTDOWN_TIMEOUT_SECONDS = 5.0  # for a ramp to stop and be journalled


class Agent:
    """The owner of the agent's components and background tasks. Construct inside a running event loop."""

    def __init__(
        self,
        served_model: ServedModel,
        operators: OperatorAllowlist,
        journal_writer: JournalWriter,
        publisher: Publisher,
    ) -> None:
        config = served_model.config
        service = served_model.service
        self._config = config
        self._model_error = served_model.error_message
        self._publisher = publisher = publisher if config.has_model else MaskingPublisher(publisher, service)
        self._journal_writer = journal_writer
        self._service = service
        self._client = PVClient()
        self._machine = MachineState(config)
        self._metrics = AgentMetrics()
        past_entries = journal_writer.pop_past_entries()
        persistent_state = PersistentState(past_entries)
        self._status = StatusPublisher(config, persistent_state, publisher, past_entries)
        self._handler = CommandHandler(config, operators, persistent_state, service.predictor.manifest.version)
        self._worker = WorkerClient(config, service)
        self._array_inputs = ArrayInputEncoder(config, self._machine, service, self._recompute_predictions)
        self._array_outputs = ArrayOutputPublisher(config, service, publisher, self._publish_message)
        self._should_log_faults = False
        self._last_logged_fault: str | None = None
        self._whatif = WhatIfPublisher(config, service, publisher)
        self._live = LivePublisher(self._machine, service, publisher, self._array_outputs, self._on_prediction_fault)
        self._calibrator = Calibrator(
            config,
            self._machine,
            self._live,
            service,
            self._worker,
            publisher,
            self._on_calibration_update,
            self._on_invalidation,
        )
        self._trust_monitor = TrustMonitor(
            config, self._machine, self._live, service, self._calibrator, self._worker, self._recompute_predictions
        )
        self._guard_learner = GuardLearner(config, self._machine)
        self._executor = RequestExecutor(
            config,
            self._client,
            self._machine,
            journal_writer,
            service,
            self._array_inputs,
            self._worker,
            self._calibrator,
            self._guard_learner,
            self._status,
            self._metrics,
        )
        self._reloader = ModelReloader(
            served_model,
            self._worker,
            lambda: bool(self._handler.ramp),
            self._activate_model,
            self._report_model_reload,
        )
        self._whatif_inputs = {pvs.get_whatif_pv(name): name for name in config.inputs}
        self._variable_commands = pvs.get_override_pvs(config)
        self._setpoint_knobs = {pv: knob for knob, pv in self._machine.setpoint_pvs.items()}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._task_failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self, start_serving: Callable[[], Awaitable[None]]) -> None:
        """Run until cancelled. `start_serving` is awaited as soon as `handle_put` may be called.

        An unexpected exception in any task ends the agent, so that it restarts from its journal.
        """
        self._register_gauges()
        with (
            closing(self._client),
            closing(self._calibrator),
            closing(self._guard_learner),
            self._metrics.serve_http(self._config.metrics),
        ):
            try:
                self._calibrator.update_context([])
                dispatcher = MonitorDispatcher(self._client, self._machine, self._on_pv_change)
                self._spawn_task(SignalPoller(self._client, self._machine, dispatcher).run())
                self._publisher.publish([(pvs.MODEL, self._service.predictor.manifest.version)])
                self._publish_message(self._format_startup_message())
                self._start_prediction_tasks()
                await self._executor.run_steps(self._handler.report_interrupted_move())
                self._start_background_tasks()
                await start_serving()
                await self._task_failure
            finally:
                await self._stop_tasks()

    async def handle_put(self, pv: str, value: float, client: ClientIdentity) -> None:
        """Handle a put of `value` to the writable `pv` by `client`, or raise `CommandRefusedError`."""
        if pv in self._whatif_inputs:
            await self._whatif.set_input(self._whatif_inputs[pv], value)
            return
        verb, variable = self._variable_commands.get(pv) or (CommandName(pv), None)
        command = Command(verb, value, client, variable)
        response: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

        def send_response(refusal: str | None = None) -> None:
            if not response.done():
                response.set_result(refusal)

        async def execute_command() -> None:
            send_response(await self._executor.run_steps(self._handler.handle_command(command), send_response))

        self._spawn_task(execute_command())
        if refusal := await response:
            raise CommandRefusedError(refusal)

    def _start_prediction_tasks(self) -> None:
        for component in (self._array_inputs, self._array_outputs, self._live.details, self._whatif):
            self._spawn_task(component.run())
        self._spawn_task(self._live.details.run_jitter_loop())

    def _start_background_tasks(self) -> None:
        config = self._config
        self._spawn_task(self._run_heartbeat())
        self._spawn_task(mirror_inputs(config, self._machine, self._publisher))
        self._spawn_task(self._reloader.run())
        self._spawn_task(self._journal_writer.run_retry_loop(self._publish_message))
        self._spawn_task(self._trust_monitor.run())
        if config.calibrated_outputs or (config.objectives and config.knobs):
            self._spawn_task(self._worker.run())
        if config.learned_guards:
            self._spawn_task(self._guard_learner.run())
        if config.observed_outputs:
            self._spawn_task(self._calibrator.run_observation_loop())
        if config.calibrated_outputs:
            self._spawn_task(self._calibrator.run_fit_loop())
        self._spawn_task(self._run_refresh_loop())

    def _publish_message(self, message: str) -> None:
        self._status.publish_update(PublishRequest(message))

    def _format_startup_message(self) -> str:
        message = f"Started with {self._service.predictor.name} on the {self._service.predictor.device.upper()}."
        if self._model_error:
            message += f" {self._model_error}"
        if loss_message := self._handler.persistent_state.loss_message:
            message += f" {loss_message}"
        if self._journal_writer.error_message:
            cause = self._journal_writer.error_message
            return f"{message} Nothing can move: the journal cannot be opened or written ({cause})."
        return message if self._config.safety.operators else f"{message} No operators: advice only."

    def _update_context(self, changed_pvs: list[str]) -> None:
        """Select the model and the calibration of the context that `changed_pvs` have changed."""
        predictor = self._service.predictor
        with suppress(UnusableValueError):  # the calibrator reports an unknown context
            predictor = self._reloader.switch_context(self._machine.get_context(self._machine.latest_readings))
        if predictor is self._service.predictor:
            self._calibrator.update_context(changed_pvs)
        else:
            self._activate_model(predictor, changed_pvs)

    def _activate_model(self, new_predictor: Predictor, changed_pvs: list[str] | None = None) -> None:
        previous_name = self._service.predictor.name
        self._service.replace_predictor(new_predictor)
        self._publisher.publish([(pvs.MODEL, new_predictor.manifest.version)])
        self._live.handle_model_change()
        if changed_pvs:  # first, so that the previous context keeps the fit of its own model
            self._calibrator.update_context(changed_pvs)
        self._calibrator.handle_model_change()
        self._array_inputs.request_encoding()
        self._report_model_reload(f"Serving {new_predictor.name}, instead of {previous_name}.")

    def _report_model_reload(self, message: str) -> None:
        self._spawn_steps(self._handler.handle_model_reload(self._service.predictor.manifest.version, message))

    def _on_pv_change(self, changed_pvs: list[str], arrival_time: float) -> None:
        if self._config.context and not set(changed_pvs).isdisjoint(self._config.context):
            self._update_context(changed_pvs)
        if self._live.handle_pv_changes(changed_pvs) and not self._live.faults:
            self._metrics.prediction_seconds.observe(time.perf_counter() - arrival_time)
            self._whatif.initialize_inputs(self._live.row)
        self._array_inputs.handle_pv_changes(changed_pvs)
        self._calibrator.handle_pv_changes(changed_pvs)
        self._guard_learner.handle_pv_changes(changed_pvs)
        if not self._handler.needs_monitor_updates:
            return
        latest = self._machine.latest_readings
        if not self._config.safety.permits.keys().isdisjoint(changed_pvs):
            fault = self._machine.get_permit_fault(latest)
            if fault:  # stop even if the permit is restored before the ramp's next step
                self._handler.interrupt_ramp(make_lost_permit_error(fault))
        for knob in filter(None, map(self._setpoint_knobs.get, changed_pvs)):
            with suppress(UnusableValueError):
                self._spawn_steps(self._handler.handle_setpoint_update(knob, self._machine.get_setpoint(knob, latest)))

    def _spawn_steps(self, steps: Steps[None] | None) -> None:
        if steps:
            self._spawn_task(self._executor.run_steps(steps))

    def _on_calibration_update(self) -> None:
        self._recompute_predictions()
        self._spawn_steps(self._handler.handle_observation(self._calibrator.get_state()))

    def _on_invalidation(self, reason: str, should_stop: bool) -> None:
        self._spawn_steps(self._handler.invalidate_proposal(reason, should_stop))

    def _recompute_predictions(self) -> None:
        self._live.recompute_prediction()
        if not self._live.faults:
            self._whatif.initialize_inputs(self._live.row)
        self._whatif.request_prediction()

    def _on_prediction_fault(self, fault: str | None, warning: str | None = None) -> None:
        if self._service.predictor.encoding.is_pending:
            self._whatif.request_prediction()
        self._status.publish_warning(f"Predictions are INVALID: {fault}." if fault else warning)
        if self._should_log_faults and fault != self._last_logged_fault:
            self._last_logged_fault = fault
            log.warning("Predictions are %s.", f"INVALID: {fault}" if fault else "valid again")

    async def _run_heartbeat(self) -> None:
        start_time = time.monotonic()
        for heartbeat_count in count():
            self._publisher.publish([(pvs.HEARTBEAT, heartbeat_count)])
            self._spawn_steps(self._handler.check_expiry(time.monotonic()))
            if self._handler.is_auto_enabled:
                snapshot = replace(self._machine.take_snapshot({}), calibration=self._calibrator.get_state())
                self._spawn_steps(
                    self._handler.poll_auto_propose(
                        snapshot, (self._calibrator.segment_id, self._calibrator.update_count)
                    )
                )
            if heartbeat_count == CONNECT_GRACE_HEARTBEATS:
                self._should_log_faults = True
                if self._live.invalid_reason:
                    self._on_prediction_fault(self._live.invalid_reason)
            await asyncio.sleep(1 - (time.monotonic() - start_time) % 1)

    async def _run_refresh_loop(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_PERIOD_SECONDS)
            self._machine.signals.evaluate_signals()
            self._live.refresh_values()
            self._array_inputs.handle_pv_changes([])

    def _register_gauges(self) -> None:
        register_gauge = self._metrics.register_gauge
        machine = self._machine
        live = self._live
        service = self._service
        register_gauge(
            "pv_connected",
            "1 while a machine PV is connected",
            "pv",
            lambda: {pv: reading is not DISCONNECTED for pv, reading in machine.latest_readings.items()},
        )
        register_gauge(
            "trust",
            "1 for the present state of TRUST",
            "state",
            lambda: {trust: trust == live.trust for trust in TrustState},
        )
        register_gauge("residual", "Measured minus predicted", "output", lambda: live.residuals)
        register_gauge("model_info", "The model in use", "version", lambda: {service.predictor.manifest.version: 1})
        register_gauge("device_info", "Where inference runs", "device", lambda: {service.predictor.device: 1})
        register_gauge(
            "part_ok",
            "1 while a part works",
            "part",
            lambda: {
                "journal": not self._journal_writer.error_message,
                "model": not self._reloader.is_failing,
                "search": not self._worker.is_failing,
                "observations": not (self._calibrator.store.error_message or self._guard_learner.error_message),
            },
        )

    def _spawn_task(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        def on_task_done(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._task_failure.done():
                self._task_failure.set_exception(error)

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(on_task_done)

    async def _stop_tasks(self) -> None:
        self._handler.close()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while self._handler.ramp and time.monotonic() < deadline:  # noqa: ASYNC110 (no event to await)
            await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
