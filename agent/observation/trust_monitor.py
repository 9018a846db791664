"""Assess the published predictions against the measurements, and lower TRUST when they cannot be believed."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from beamtwin.agent.errors import ModelError
from beamtwin.agent.prediction.live import LivePublisher
from beamtwin.agent.prediction.service import PredictionService
from beamtwin.agent.prediction.trust import Assessment, TrustAlarm
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.worker_client import WorkerClient
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.pvs import TrustState
from beamtwin.config.schema import Config

from .calibrator import POLL_PERIOD_SECONDS, Calibrator
from .diagnostic import list_diagnostics
from .learning_watchdog import FitWatchdog
from .output_monitor import OutputMonitor
from .response_monitor import OperatingState
from .sensitivity import propagate_input_sigmas

log = logging.getLogger(__name__)

BLOCK_SECONDS = 1.0
JITTER_PERIOD_SECONDS = 5.0  # between two propagations of the readbacks' noise at constant settings
SIGMA_TOLERANCE = 0.15  # relative; a smaller change of a sigma is not worth publishing the predictions again
NOISE_GROWTH_FACTOR = 1.3  # of a readback's noise; likewise


class TrustMonitor:
    """The source of the `Assessment` of `live`. `on_change()` must publish the predictions again.

    It polls, so it needs neither monitor updates, observations nor fits, and is not on a prediction's path.
    """

    def __init__(
        self,
        config: Config,
        machine: MachineState,
        live: LivePublisher,
        service: PredictionService,
        calibrator: Calibrator,
        worker: WorkerClient,
        on_change: Callable[[], None],
    ) -> None:
        self._config = config
        self._machine = machine
        self._live = live
        self._service = service
        self._calibrator = calibrator
        self._worker = worker
        self._on_change = on_change
        now = time.monotonic()
        self._manifest = service.predictor.manifest
        self._outputs = [
            OutputMonitor(config, machine, service, calibrator, diagnostic)
            for diagnostic in list_diagnostics(config, service.predictor.backend.model)
        ]
        self._context_name: str | None = None
        self._segment_id = calibrator.segment_id
        self._segment_time = now
        self._setpoints: dict[str, float] = {}  # the last readable ones, by knob
        self._block_time = now
        self._fit_watchdog = FitWatchdog(now)
        self._fit_reason: str | None = None
        self._jitter_sigmas: dict[str, float] = {}
        self._input_noise: dict[str, float] = {}
        self._jitter_time = -math.inf

    async def run(self) -> None:
        """Update the assessment periodically, until cancelled."""
        while True:
            await asyncio.sleep(POLL_PERIOD_SECONDS)
            now = time.monotonic()
            self._follow_machine(now)
            state = OperatingState(now, list(self._live.row), self._setpoints, self._segment_time)
            predictions = self._live.means
            for output in self._outputs:
                output.sample_measurement(now, predictions[output.name])
            await self._check_responses(state)
            is_block_end = now >= self._block_time + BLOCK_SECONDS - POLL_PERIOD_SECONDS / 2
            if is_block_end:
                self._block_time = now
                await self._end_block(state)
            self._publish_assessment(is_block_end)

    def _follow_machine(self, now: float) -> None:
        """Track the model, the context, the steady-state segment and the setpoints."""
        predictor = self._service.predictor
        if predictor.manifest is not self._manifest or self._calibrator.context_name != self._context_name:
            self._manifest = predictor.manifest
            self._context_name = self._calibrator.context_name
            diagnostics = list_diagnostics(self._config, predictor.backend.model)
            for output, diagnostic in zip(self._outputs, diagnostics, strict=True):
                output.restart_tests(diagnostic)
        if self._calibrator.segment_id != self._segment_id:
            self._segment_id = self._calibrator.segment_id
            self._segment_time = now
        setpoints = dict(self._setpoints)
        for knob in self._machine.setpoint_pvs:
            with suppress(UnusableValueError):
                setpoints[knob] = self._machine.get_setpoint(knob, self._machine.latest_readings)
        if setpoints != self._setpoints:
            self._setpoints = setpoints
            for output in self._outputs:
                output.postpone_observation(now)

    async def _check_responses(self, state: OperatingState) -> None:
        for output in self._outputs:
            is_current = self._calibrator.segment_id == self._segment_id  # a change of model also ends the segment
            if is_current and not self._live.faults:
                with suppress(ModelError):  # the live prediction reports it
                    await output.check_response(state)

    async def _end_block(self, state: OperatingState) -> None:
        await self._update_jitter(state)
        for output in self._outputs:
            output.end_block(state, self._get_sigma(output.name, self._jitter_sigmas))
            await asyncio.sleep(0)  # a hundred outputs take milliseconds
        if self._config.calibrated_outputs:
            fit = self._calibrator.fit
            error_message = "the worker process has failed" if self._worker.is_failing else fit.error_message
            self._fit_reason = self._fit_watchdog.check_fits(
                state.now, error_message, fit.is_pending, self._calibrator.update_count
            )

    async def _update_jitter(self, state: OperatingState) -> None:
        """Compute the sigma that the readbacks' noise gives each prediction."""
        is_due = self._jitter_time <= state.segment_time or state.now > self._jitter_time + JITTER_PERIOD_SECONDS
        predictor = self._service.predictor
        input_noise = {name: noise for name in predictor.input_names if (noise := self._machine.get_input_noise(name))}
        if self._live.faults or not (is_due or input_noise.keys() - self._input_noise.keys()):
            return
        self._input_noise = input_noise
        self._jitter_time = state.now
        noises = [input_noise.get(name, 0.0) for name in predictor.input_names]
        with suppress(ModelError):
            self._jitter_sigmas = await propagate_input_sigmas(predictor, list(self._live.row), noises)

    def _get_sigma(self, name: str, extra_sigmas: Mapping[str, float]) -> float:
        """Return the published sigma of the output `name` with `extra_sigmas`; NaN if it is unknown."""
        sigmas = self._live.details.model_sigmas
        sigma = sigmas[self._service.predictor.output_names.index(name)] if sigmas else math.nan
        return math.hypot(sigma, extra_sigmas.get(name, 0.0))

    def _iter_alarms(self) -> Iterator[tuple[TrustState, str | None]]:
        """Yield each state with its reason or None. Causes precede their symptoms."""
        yield TrustState.NO_BEAM, self._calibrator.no_beam_reason
        yield TrustState.SUSPECT, self._machine.get_signal_warning()
        for output in self._outputs:
            yield TrustState.SUSPECT, output.diagnostic_reason
        yield TrustState.SUSPECT, self._fit_reason
        for output in self._outputs:
            yield TrustState.SUSPECT, output.observation_reason
        if not self._service.predictor.calibration.drifted_output:  # DRIFTED is the more specific state
            for output in self._outputs:
                yield TrustState.SUSPECT, output.contradiction_reason

    def _publish_assessment(self, is_block_end: bool) -> None:
        previous = self._live.assessment
        alarm = next((TrustAlarm(state, reason) for state, reason in self._iter_alarms() if reason), None)
        objective_faults = (output.fault_reason for output in self._outputs if output.name in self._config.objectives)
        diagnostic_fault = next(filter(None, objective_faults), None)
        has_new_state = (alarm and alarm.state) != (previous.alarm and previous.alarm.state)
        if not (is_block_end or has_new_state or diagnostic_fault != previous.diagnostic_fault):
            return
        extra_sigmas = dict(self._jitter_sigmas)
        for output in self._outputs:
            extra_sigmas[output.name] = math.hypot(extra_sigmas.get(output.name, 0.0), output.error_sigma)
        has_new_sigma = any(
            abs(self._get_sigma(name, extra_sigmas) - self._get_sigma(name, previous.extra_sigmas))
            > SIGMA_TOLERANCE * self._get_sigma(name, previous.extra_sigmas)
            for name in extra_sigmas
        )
        has_new_noise = any(
            noise > NOISE_GROWTH_FACTOR * previous.input_noise.get(name, 0.0)
            for name, noise in self._input_noise.items()
        )
        if has_new_state:
            log.warning("%s", f"TRUST is {alarm.state}: {alarm.reason}." if alarm else "The TRUST alarm has cleared.")
        if has_new_sigma or has_new_noise or (alarm, diagnostic_fault) != (previous.alarm, previous.diagnostic_fault):
            nonzero_sigmas = {name: sigma for name, sigma in extra_sigmas.items() if sigma}
            self._live.set_assessment(
                Assessment(alarm, nonzero_sigmas, diagnostic_fault, self._jitter_sigmas, self._input_noise)
            )
            self._on_change()
