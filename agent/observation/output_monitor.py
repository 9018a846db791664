"""Apply every test of the trust monitor to one measured output, and act on a faulty diagnostic."""

from __future__ import annotations

import math
import time

from beamtwin.agent.prediction.service import PredictionService
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.transport import DISCONNECTED
from beamtwin.agent.snapshot import Measurement
from beamtwin.calibration.output_limits import find_limit_excess
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.schema import Config

from .calibrator import Calibrator
from .contradiction_detector import ContradictionDetector
from .diagnostic import Diagnostic
from .learning_watchdog import CONNECTION_TIMEOUT_SECONDS, ObservationWatchdog
from .noise_estimator import NoiseEstimator
from .response_monitor import DiagnosticFault, OperatingState, ResponseMonitor

UNKNOWN_SIGMA_FRACTION = 0.03  # of the output's scale; replaces an unknown sigma in the contradiction test


class OutputMonitor:
    """The findings about one output. Each `*_reason` is None while its test passes."""

    def __init__(
        self,
        config: Config,
        machine: MachineState,
        service: PredictionService,
        calibrator: Calibrator,
        diagnostic: Diagnostic,
    ) -> None:
        self._config = config
        self._machine = machine
        self._service = service
        self._calibrator = calibrator
        self.name = diagnostic.name
        self._measurement: Measurement | str = "it has not been read"  # or the reason that it is unusable
        self._noise_estimator = NoiseEstimator()
        self._noise = 0.0
        self._connection_deadline = time.monotonic() + CONNECTION_TIMEOUT_SECONDS  # until `_pv` first connects
        self._pv = machine.source_pvs[self.name][0]
        self._fault: DiagnosticFault | None = None  # until the reading leaves the retracted values
        self.restart_tests(diagnostic)

    def restart_tests(self, diagnostic: Diagnostic) -> None:
        """Start over with the `diagnostic` of another model or context."""
        self._diagnostic = diagnostic
        self._index = list(self._service.predictor.manifest.outputs).index(self.name)
        self._contradiction = ContradictionDetector(diagnostic)
        self._response = ResponseMonitor(self._config, self._service, diagnostic)
        values = {row[self._index] for point in self._calibrator.points for row in point.observations[:1]}
        self._response.has_responded = sum(map(math.isfinite, values)) > 1
        self._watchdog = ObservationWatchdog(diagnostic, time.monotonic())
        self._limit_excess = 0.0
        self.observation_reason: str | None = None

    @property
    def error_sigma(self) -> float:
        """The known size of the prediction's error, or 0."""
        return max(self._contradiction.error_sigma, self._response.unverified_error, abs(self._limit_excess))

    @property
    def fault_reason(self) -> str | None:
        """The reason that the diagnostic is stuck or saturated."""
        return f"{self._pv} {self._fault.reason}" if self._fault else None

    @property
    def diagnostic_reason(self) -> str | None:
        """The reason that the diagnostic is in doubt."""
        if self._response.unverified_error:
            return (
                f"{self.name} reads a constant value far from the model's; its diagnostic may be saturated or stuck, "
                "which a move will show"
            )
        if self._limit_excess:
            limit = self._diagnostic.physical_limits[self._limit_excess > 0]
            return f"{self.name} has read beyond its physical limit of {limit:g}, so its diagnostic's scale is suspect"
        return self.fault_reason

    @property
    def contradiction_reason(self) -> str | None:
        """The reason that the measurement contradicts the prediction."""
        if not self._contradiction.is_alarm:
            return None
        return f"the measurement of {self.name} contradicts its prediction"

    def postpone_observation(self, now: float) -> None:
        """Record that a setpoint changed at `now`, so that no observation is due."""
        self._watchdog.restart_timer(now)

    def sample_measurement(self, now: float, prediction: float) -> None:
        """Read the measurement at `now`, and compare it with the published `prediction`."""
        try:
            measurement = self._machine.get_measurement(self.name)
        except UnusableValueError as error:
            self._measurement = str(error)
            self._retract_frozen_readings(now)
            return
        if self._fault and self._fault.retraction.low <= measurement.value <= self._fault.retraction.high:
            self._declare_fault(self._fault)  # a reconnection or one noisy reading has cleared the mark
            return
        self._fault = None
        if not self._diagnostic.window_seconds:  # successive moving averages are not independent
            self._noise_estimator.add_measurement(measurement, self._calibrator.segment_id)
            measurement = measurement._replace(noise=self._noise_estimator.get_noise(measurement))
        self._measurement = measurement
        self._noise = measurement.noise
        if math.isfinite(prediction) and self.name not in self._service.predictor.calibration.unobserved_outputs:
            self._contradiction.add_sample(now, measurement, prediction)

    def _retract_frozen_readings(self, now: float) -> None:
        """Retract what was learnt before the signal layer found the reading frozen."""
        signals = self._machine.signals
        reason = signals.faults.get(self._pv) if signals.histories[self._pv].is_frozen else None
        if reason and (retraction := self._response.get_frozen_retraction(now)):
            self._declare_fault(DiagnosticFault(reason, retraction))
        self._response.discard_references()

    def _declare_fault(self, fault: DiagnosticFault) -> None:
        self._fault = fault
        self._measurement = f"{self._pv} {fault.reason}"
        self._response.discard_references()
        self._machine.mark_unresponsive(self.name, fault.reason, fault.is_exact)
        self._calibrator.retract_readings(fault.retraction)

    async def check_response(self, state: OperatingState) -> None:
        """Test whether the diagnostic responds to moves. If not, declare it unusable and retract its readings."""
        if isinstance(self._measurement, str):
            return
        if not self._calibrator.can_observe or self._calibrator.no_beam_reason:
            self._response.discard_references()
            return
        predictor = self._service.predictor
        fault = await self._response.check_reading(self._measurement, state)
        if fault and predictor is self._service.predictor and self._is_still_reading(fault):  # other tasks have run
            self._declare_fault(fault)

    def _is_still_reading(self, fault: DiagnosticFault) -> bool:
        """Return whether the present reading is one of those that `fault` retracts."""
        try:
            return fault.retraction.low <= self._machine.get_measurement(self.name).value <= fault.retraction.high
        except UnusableValueError:
            return False

    def end_block(self, state: OperatingState, sigma: float) -> None:
        """Run the tests that span a block. `sigma` is the prediction's, or NaN if unknown."""
        diagnostic = self._diagnostic
        self._noise_estimator.update_estimate()
        if math.isnan(sigma):
            sigma = UNKNOWN_SIGMA_FRACTION * diagnostic.robust_std
        self._contradiction.end_block(sigma, self._response.resolution)
        if self._calibrator.no_beam_reason:  # it explains the residual, and no alarm should outlast it
            self._contradiction.clear_alarm()
        if any(map(math.isfinite, diagnostic.physical_limits)):
            self._limit_excess = find_limit_excess(
                self._calibrator.points, self._index, diagnostic.physical_limits, diagnostic.gain_tolerance, self._noise
            )
        if self._machine.latest_readings[self._pv] is not DISCONNECTED:
            self._connection_deadline = -math.inf
        if state.now < self._connection_deadline or not self._is_observation_expected():
            self._watchdog.restart_timer(state.now)
        self.observation_reason = self._watchdog.check_observations(
            state.now,
            self._measurement,
            self._calibrator.observation_times.get(self.name, -math.inf),
            state.now - state.segment_time,
        )

    def _is_observation_expected(self) -> bool:
        """Return whether the calibration should be receiving observations of this output."""
        try:
            self._machine.require_conditions(self._config.outputs[self.name].valid_when, self._machine.latest_readings)
        except UnusableValueError:
            return False
        calibrator = self._calibrator
        return (
            self.name in self._config.calibrated_outputs and calibrator.can_observe and not calibrator.fit.is_restoring
        )
