"""Feed observations to the classifier, schedule calibration fits in the worker, and install their results."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass

from beamtwin.agent.errors import ModelError
from beamtwin.agent.prediction.live import LivePublisher
from beamtwin.agent.prediction.service import PredictionService
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.snapshot import CalibrationState
from beamtwin.agent.worker_client import WorkerClient
from beamtwin.calibration.correction import Calibration
from beamtwin.calibration.observation_classifier import ExpectedObservation, Observation, ObservationClassifier
from beamtwin.calibration.operating_points import OperatingPoint
from beamtwin.calibration.retraction import retract_readings
from beamtwin.calibration.serialization import deserialize_points, serialize_points
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.pvs import Publisher
from beamtwin.config.schema import Config
from beamtwin.optimization.worker import CalibrationJob
from beamtwin.storage.manifest import Manifest
from beamtwin.storage.observation_store import Retraction

from .calibration_publisher import CalibrationPublisher
from .fit_state import FitStateMachine
from .observer import AveragedReading, Observer
from .store_writer import StoreWriter
from .supply_estimator import SupplyEstimator

POLL_PERIOD_SECONDS = 0.1
RECORD_PERIOD_SECONDS = 60.0  # between stored observations in one steady-state segment
RETRY_DELAY_SECONDS = 5.0  # after a failed fit


@dataclass
class _ContextState:
    name: str
    manifest: Manifest  # defines the variable order of the operating points
    classifier: ObservationClassifier
    calibration: Calibration | None = None


class Calibrator:
    """The owner of the online calibration, with one classifier per context.

    `on_update()` is called when a calibration is installed. `on_invalidation(reason, should_stop)` is called when
    predicted improvements no longer apply; `should_stop` is whether a ramp must stop.
    """

    def __init__(
        self,
        config: Config,
        machine: MachineState,
        live: LivePublisher,
        service: PredictionService,
        worker: WorkerClient,
        publisher: Publisher,
        on_update: Callable[[], None],
        on_invalidation: Callable[[str, bool], None],
    ) -> None:
        self._config = config
        self._machine = machine
        self._live = live
        self._service = service
        self._worker = worker
        self._on_update = on_update
        self._on_invalidation = on_invalidation
        self._status = CalibrationPublisher(config, service, publisher)
        self._observer = Observer(config, machine, service.predictor.input_names)
        self._supplies = SupplyEstimator(config)
        self.store = StoreWriter(config)
        stored_points = self.store.load_points(service.predictor.manifest) if config.calibrated_outputs else {}
        self._contexts = {name: self._create_context(name, points) for name, points in stored_points.items()}
        self._context: _ContextState | None = None  # None while the context is unknown
        self._last_context_name: str | None = None
        self.fit = FitStateMachine()
        self._fit_requested = asyncio.Event()
        self._measured_segment_id = 0  # the last segment that has an observation
        self._first_values: dict[str, float] = {}  # of each output in that segment
        self._is_evaluating = False  # an observation is being compared with the model
        self._is_permitted = False
        self._last_record_time = -math.inf
        self.update_count = 0
        self.can_observe = False  # the permits, the context and the inputs are valid
        self.observation_times: dict[str, float] = {}  # monotonic, of the last observation of each output

    @property
    def segment_id(self) -> int:
        return self._observer.segment_id

    @property
    def context_name(self) -> str | None:
        return self._context.name if self._context else None

    @property
    def points(self) -> Sequence[OperatingPoint]:
        return self._context.classifier.points if self._context else ()

    def get_state(self) -> CalibrationState:
        """Return the calibration's state at the current settings, for the control core."""
        is_current_segment = self._measured_segment_id == self.segment_id
        caution_reason = self._service.predictor.get_caution_reason(self._live.row) if not self._live.faults else None
        diagnostic_fault = self._service.predictor.trust.assessment.diagnostic_fault
        if not self._config.calibrated_outputs:
            return CalibrationState(caution_reason, diagnostic_fault=diagnostic_fault)
        is_observing = self._observer.is_pending(time.monotonic()) or (self._is_evaluating and not is_current_segment)
        return CalibrationState(
            caution_reason,
            is_observing or self.fit.is_pending,
            self._first_values if is_current_segment and not self.fit.has_unfitted_data else {},
            self.no_beam_reason if is_current_segment else None,
            self._supplies.readback_offsets if is_current_segment else {},
            self._supplies.resolutions,
            diagnostic_fault,
        )

    def update_context(self, changed_pvs: Sequence[str]) -> None:
        """Select the context if `changed_pvs` is empty or has a context PV. Call before updating predictions."""
        if changed_pvs and set(changed_pvs).isdisjoint(self._config.context):
            return
        previous_context = self._context
        try:
            name = self._machine.get_context(self._machine.latest_readings)
            self._context = self._contexts[name] = self._get_context(name)
            self._service.predictor.set_context_error(None)
            if self._last_context_name not in (None, name):
                self._machine.signals.record_move()
            self._last_context_name = name
        except UnusableValueError as error:
            self._context = None
            self._service.predictor.set_context_error(f"the context is unknown: {error}")
        if self._context is not previous_context or not changed_pvs:
            self._restart_calibration()
        if previous_context and self._context is not previous_context:  # an unknown context has no proposal
            self._on_invalidation("the context has changed", True)

    def handle_model_change(self) -> None:
        """Refit the calibration for the predictor's new model, using the operating points that remain valid."""
        self._observer.set_input_order(self._service.predictor.input_names)
        if self._context:
            self._context = self._contexts[self._context.name] = self._get_context(self._context.name)
        self._restart_calibration()

    def handle_pv_changes(self, changed_pvs: Sequence[str]) -> None:
        """Forward `changed_pvs` to the observer, with the input row if the permits, context and inputs are valid."""
        if not changed_pvs or not self._config.safety.permits.keys().isdisjoint(changed_pvs) or not self._is_permitted:
            self._is_permitted = not self._machine.get_permit_fault(self._machine.latest_readings)
        self.can_observe = bool(self._is_permitted and self._context and self._live.has_usable_inputs)
        self._observer.handle_pv_changes(changed_pvs, self._live.row if self.can_observe else None, time.monotonic())

    def reset_context(self) -> str | None:
        """Discard the current context's calibration. Return an error message if the context is unknown."""
        if self._context:
            self._context = self._contexts[self._context.name] = self._create_context(self._context.name)
            self._supplies = SupplyEstimator(self._config)
            self._save_points(self._context)
            self._restart_calibration()
        return self._service.predictor.context_error

    def retract_readings(self, retraction: Retraction) -> None:
        """Remove the readings of `retraction` from the store and the current context, and refit without them."""
        self.store.retract_readings(retraction)
        if not (context := self._context):
            return
        points = retract_readings(self.points, list(context.manifest.outputs).index(retraction.name), retraction)
        if points is not None:
            self._context = self._contexts[context.name] = self._create_context(context.name, points)
            self._save_points(self._context)
            self._restart_calibration()
            self._on_invalidation(f"the diagnostic of {retraction.name} does not respond", False)

    async def run_observation_loop(self) -> None:
        """Poll the observer and process each observation, until cancelled."""
        while True:
            await asyncio.sleep(POLL_PERIOD_SECONDS)
            self.handle_pv_changes([])
            if self.fit.is_restoring:
                continue
            if (reading := self._observer.poll_observation(self._live.row, time.monotonic())) and self._context:
                await self._evaluate_observation(reading, self._context)

    async def run_fit_loop(self) -> None:
        """Refit the calibration whenever a fit is requested, and retry after a failure, until cancelled."""
        while True:
            await self._fit_requested.wait()
            self._fit_requested.clear()
            if not (context := self._context) or not context.classifier.points:
                self.fit.handle_no_points()
                continue
            encoding = self._service.predictor.encoding
            job = CalibrationJob(self._save_points(context), context.calibration, encoding.arrays)
            try:
                if encoding.error_message:
                    raise ModelError(encoding.error_message)
                context.calibration = await self._worker.refit_calibration(job)
            except ModelError as error:
                self.fit.handle_failure(str(error))
                self._install_calibration()
                await asyncio.sleep(RETRY_DELAY_SECONDS)
                self._fit_requested.set()
                continue
            if context is self._context:
                self.fit.handle_success(self._fit_requested.is_set())
                self._install_calibration()

    def close(self) -> None:
        """Wait for pending writes to the observation store."""
        self.store.close()

    def _create_context(self, name: str, points: Sequence[OperatingPoint] = ()) -> _ContextState:
        manifest = self._service.predictor.manifest
        return _ContextState(name, manifest, ObservationClassifier(self._config, manifest, points))

    def _get_context(self, name: str) -> _ContextState:
        """Return the context `name`, migrating its operating points lazily if the model has changed."""
        config = self._config
        manifest = self._service.predictor.manifest
        if not (cached_context := self._contexts.get(name)):
            return self._create_context(name)
        if cached_context.manifest is manifest:
            return cached_context
        data = serialize_points(config, cached_context.manifest, cached_context.classifier.points)
        return self._create_context(name, deserialize_points(config, manifest, data))

    def _restart_calibration(self) -> None:
        self._observer.restart_segment(None, time.monotonic())
        context = self._calibrated_context
        self.fit.restart(has_unfitted_points=bool(context and context.classifier.points and not context.calibration))
        if self.fit.is_pending:
            self._fit_requested.set()
        self._install_calibration()

    async def _evaluate_observation(self, reading: AveragedReading, context: _ContextState) -> None:
        segment_id = self.segment_id
        self._is_evaluating = True
        try:
            expected, uncalibrated = await self._service.run_query(
                lambda predictor: predictor.predict_observation(reading.row)
            )
        except ModelError:
            return
        finally:
            self._is_evaluating = False
        if segment_id == self.segment_id:  # a change of context or model also ends the segment
            self._add_observation(reading, context, expected, uncalibrated)

    def _add_observation(
        self,
        reading: AveragedReading,
        context: _ContextState,
        expected: ExpectedObservation | None,
        uncalibrated: list[float],
    ) -> None:
        classifier = context.classifier
        now = time.time()
        self.observation_times |= dict.fromkeys(reading.values, time.monotonic())
        values = [reading.values.get(name, math.nan) for name in context.manifest.outputs]
        standard_errors = [reading.standard_errors.get(name, math.nan) for name in context.manifest.outputs]
        inputs = dict(zip(context.manifest.inputs, reading.row, strict=True))
        self._supplies.add_observation(reading.setpoints, inputs)
        setpoints = list(reading.setpoints.values())
        input_noise = list(map(self._machine.get_input_noise, context.manifest.inputs))
        jitter_sigmas = self._service.predictor.trust.assessment.jitter_sigmas
        jitter = [jitter_sigmas.get(name, 0.0) for name in context.manifest.outputs]
        observation = Observation(
            now, reading.row, values, reading.is_repeated, uncalibrated, standard_errors, setpoints, input_noise, jitter
        )
        held_values = [reading.held_values.get(name, math.nan) for name in context.manifest.outputs]
        observation = observation._replace(held_values=held_values)
        was_drifted = classifier.drift_index is not None
        is_calibrated = bool(context.calibration or self.fit.error_message)
        is_fit_due = classifier.add_observation(observation, expected, is_calibrated)
        is_drifted = classifier.drift_index is not None
        has_beam = classifier.collapsed_index is None
        has_new_outputs = self._update_first_values(reading.values, has_beam)
        is_record_due = has_new_outputs or now - self._last_record_time >= RECORD_PERIOD_SECONDS
        if has_beam and is_record_due and not reading.is_repeated:
            self._last_record_time = now
            self.store.append_observation(now, context.name, inputs | reading.values)
        if not self._config.calibrated_outputs:
            return
        if has_new_outputs:
            self.fit.handle_first_measurement()
        if is_fit_due or has_new_outputs:
            self._fit_requested.set()
        if was_drifted or is_drifted:
            self._install_calibration()
        if was_drifted != is_drifted:  # proposals made since the drift began are invalid too
            self._on_invalidation("the machine has drifted", False)
        self._publish_message()

    def _update_first_values(self, values: dict[str, float], has_beam: bool) -> bool:
        """Keep the first of `values` for each output since the last move or beam loss. Return whether one is new."""
        known_values = self._first_values if self._measured_segment_id == self.segment_id else {}
        self._measured_segment_id = self.segment_id
        self._first_values = values | known_values if has_beam else {}
        return len(self._first_values) > len(known_values)

    @property
    def _calibrated_context(self) -> _ContextState | None:
        return self._context if self._config.calibrated_outputs else None

    def _install_calibration(self) -> None:
        if context := self._calibrated_context:
            self._service.predictor.set_calibration(context.calibration, context.classifier, self.fit.unfitted_reason)
        else:
            self._service.predictor.set_calibration(None, None, self.fit.unfitted_reason)
        self.update_count += 1
        self._status.publish_fit(len(context.classifier.points) if context else 0)
        self._publish_message()
        self._on_update()

    @property
    def no_beam_reason(self) -> str | None:
        """The evidence that the last observation had no beam, or None."""
        if not self._context or (output_index := self._context.classifier.collapsed_index) is None:
            return None
        return f"the beam seems to be off: {list(self._context.manifest.outputs)[output_index]} reads near zero"

    def _publish_message(self) -> None:
        name = self._context.name if self._context else ""
        self._status.publish_message(name, self.no_beam_reason, self.fit.error_message, self.store.error_message)

    def _save_points(self, context: _ContextState) -> list[OperatingPoint]:
        """Store the operating points of `context`, and return copies that later observations do not modify."""
        points = list(map(copy, context.classifier.points))
        self.store.save_points(context.name, context.manifest, points)
        return points
