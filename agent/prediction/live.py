"""Publish predictions, measurements and residuals whenever a PV reading changes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable

from beamtwin.agent.errors import ModelError
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.config import pvs
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.pvs import Alarm, Publisher, TrustState

from .arrays import ArrayOutputPublisher
from .detail_publisher import DetailPublisher
from .service import PredictionService
from .trust import Assessment

ALARM_BY_TRUST = dict.fromkeys(TrustState, Alarm.WARNING) | {
    TrustState.OK: Alarm.NONE,
    TrustState.NO_DATA: Alarm.NO_INPUT,
}
MODEL_FAULT_KEY = ""  # the key of a model error in `faults`, which is otherwise keyed by input name


class LivePublisher:
    """The publisher of the live PVs. It calls `on_fault(invalid_reason, warning)` whenever either changes."""

    def __init__(
        self,
        machine: MachineState,
        service: PredictionService,
        publisher: Publisher,
        arrays: ArrayOutputPublisher,
        on_fault: Callable[[str | None, str | None], None],
    ) -> None:
        self._machine = machine
        self._service = service
        predictor = service.predictor
        self._publisher = publisher
        self.details = DetailPublisher(service, publisher, arrays, self._handle_model_error)
        self._on_fault = on_fault
        self._input_indices = {name: index for index, name in enumerate(predictor.input_names)}
        self._array_inputs = predictor.manifest.array_inputs.keys()
        self._input_names = [*self._input_indices, *self._array_inputs]
        self._variables_by_pv: dict[str, list[str]] = {pv: [] for pv in machine.latest_readings}
        for name, sources in machine.source_pvs.items():
            for pv in sources:
                self._variables_by_pv[pv].append(name)
        self._pvs = list(map(pvs.get_prediction_pv, predictor.output_names))
        self.assessment = Assessment()
        self.warning: str | None = None
        self.row = [math.nan] * len(predictor.input_names)
        self.faults: dict[str, str] = {}
        self._last_report: tuple[dict[str, str], str | None] = {}, None
        self.trust: TrustState | None = None
        self._alarm = Alarm.NO_INPUT
        self.means = dict.fromkeys(predictor.output_names, math.nan)
        self._measured = dict.fromkeys(machine.measurers, math.nan)
        self.residuals = {name: math.nan for name in machine.measurers if name in self.means}
        for name in self._input_names:
            self._update_input(name)
        self._update_prediction(None)

    def handle_pv_changes(self, changed_pvs: list[str]) -> bool:
        """Update the variables that depend on `changed_pvs`. Return whether a prediction was attempted."""
        latest = self._machine.latest_readings
        timestamp = 0
        output_timestamps = {}
        should_predict = False
        for pv in changed_pvs:
            for name in self._variables_by_pv[pv]:
                if name in self._array_inputs:  # a valid array takes effect once it is encoded
                    should_predict |= self._update_input(name)
                elif name not in self._input_indices:
                    output_timestamps[name] = latest[pv].timestamp
                elif self._update_input(name) or pv == self._machine.source_pvs[name][0]:
                    timestamp = max(timestamp, latest[pv].timestamp)
                    should_predict = True
        if should_predict:
            self._update_prediction(timestamp)
        for name, timestamp in output_timestamps.items():
            self._update_measurement(name, timestamp, is_new_sample=True)
        return should_predict

    @property
    def has_usable_inputs(self) -> bool:
        return not self.faults or (
            self.faults.keys() == {MODEL_FAULT_KEY} and not self._service.predictor.encoding.error_message
        )

    def handle_model_change(self) -> None:
        """Reorder `row` to the input order of the predictor's new model."""
        input_names = self._service.predictor.input_names
        self.row = [self.row[self._input_indices[name]] for name in input_names]
        self._input_indices = {name: index for index, name in enumerate(input_names)}
        self.set_assessment(self.assessment)

    def set_assessment(self, assessment: Assessment) -> None:
        """Apply `assessment` to TRUST and the sigmas, from the next prediction on."""
        self.assessment = assessment
        self._service.predictor.trust.assessment = assessment

    def recompute_prediction(self) -> None:
        """Predict again after the predictor's array inputs or calibration changed."""
        self.details.mark_stale()
        self._update_prediction(self._get_newest_timestamp())

    def _get_newest_timestamp(self) -> int:
        input_pvs = (pv for name in self._input_names for pv in self._machine.source_pvs[name][:1])
        return max((self._machine.latest_readings[pv].timestamp for pv in input_pvs), default=0)

    def refresh_values(self) -> None:
        """Re-evaluate PV ages and moving averages, which change without a monitor update."""
        if any([self._update_input(name) for name in self._input_names]):  # noqa: C419 (must not short-circuit)
            self._update_prediction(None)
        for name in self._measured:
            self._update_measurement(name, None, is_new_sample=False)

    def _update_input(self, name: str) -> bool:
        """Read the input `name`, and return whether its usability, or an array input's fault, changed."""
        try:
            if name in self._input_indices:
                self.row[self._input_indices[name]] = self._machine.get_input(name, self._machine.latest_readings)
            else:
                self._machine.get_array_input(name, self._machine.latest_readings)
        except UnusableValueError as error:
            previous_fault = self.faults.get(name)
            self.faults[name] = f"{name}: {error}"
            if name in self._array_inputs:
                self._service.predictor.invalidate_encoding()
                return previous_fault != self.faults[name]
            return previous_fault is None
        return self.faults.pop(name, None) is not None

    def _update_prediction(self, timestamp: int | None) -> None:
        self.faults.pop(MODEL_FAULT_KEY, None)
        if not self.faults:
            if self._alarm is Alarm.NO_INPUT:  # inputs that connect together arrive in arbitrary order
                timestamp = self._get_newest_timestamp()
            try:
                self._publish_prediction(timestamp or None)
            except ModelError as error:
                self.faults[MODEL_FAULT_KEY] = str(error)
        self._report_faults()

    def _handle_model_error(self, error: ModelError) -> None:
        self.faults[MODEL_FAULT_KEY] = str(error)
        self._report_faults()

    def _report_faults(self) -> None:
        if self.faults and self.trust != TrustState.NO_DATA:
            self._publisher.publish([(pv, math.nan) for pv in self._pvs], Alarm.NO_INPUT)
            self.details.invalidate_details()
            self._publish_trust_and_residuals([math.nan] * len(self._pvs), TrustState.NO_DATA, None, None)
        # Strip numbers, so that a fault that quotes a changing value is reported only once.
        faults = {name: re.sub(r"-?[\d.]+(e[-+]\d+)?", "", fault) for name, fault in self.faults.items()}
        if (faults, self.warning) != self._last_report:
            self._last_report = faults, self.warning
            warning_message = f"{self.trust}: {self.warning}." if self.warning else None
            self._on_fault(self.invalid_reason, warning_message)

    def _publish_prediction(self, timestamp: int | None) -> None:
        """Publish the values first, and then the sigmas, which are slower because they need the posterior samples."""
        predictor = self._service.predictor
        means, ood_score = predictor.predict_map_estimate(self.row)
        trust, warning = predictor.evaluate_trust(self.row, ood_score)
        self._publisher.publish(list(zip(self._pvs, means, strict=True)), ALARM_BY_TRUST[trust], timestamp)
        if self.trust == TrustState.NO_DATA:
            self.trust = None  # so that a failure below invalidates the values just published
        self.details.update_details(self.row, ALARM_BY_TRUST[trust], timestamp)
        self._publish_trust_and_residuals(means, trust, warning, timestamp)

    @property
    def invalid_reason(self) -> str | None:
        """The reason that the predictions are INVALID, or None."""
        suffix = f" (and {len(self.faults) - 1} more)" if len(self.faults) > 1 else ""
        return next((fault + suffix for fault in self.faults.values()), None)

    def _publish_trust_and_residuals(
        self, means: list[float], trust: TrustState, warning: str | None, timestamp: int | None
    ) -> None:
        self._alarm = ALARM_BY_TRUST[trust]
        self.warning = warning
        if self.trust != trust:
            self.trust = trust
            self._publisher.publish([(pvs.TRUST, trust)], self._alarm)
        self.means = dict(zip(self._service.predictor.output_names, means, strict=True))
        self._publish_residuals(self.residuals, timestamp)

    def _update_measurement(self, name: str, timestamp: int | None, is_new_sample: bool) -> None:
        try:
            value = self._machine.measure_output(name, self._machine.latest_readings, is_new_sample)
        except UnusableValueError:
            value = math.nan
        previous_value = self._measured[name]
        self._measured[name] = value
        if value == previous_value or (math.isnan(value) and math.isnan(previous_value)):
            return
        alarm = Alarm.NO_INPUT if math.isnan(value) else Alarm.NONE
        self._publisher.publish([(pvs.get_measured_pv(name), value)], alarm, timestamp or None)
        if name in self.residuals:
            self._publish_residuals([name], timestamp or None)

    def _publish_residuals(self, names: Iterable[str], timestamp: int | None) -> None:
        valid_values: list[tuple[str, float]] = []
        invalid_values: list[tuple[str, float]] = []
        for name in names:
            previous_residual = self.residuals[name]
            residual = self._measured[name] - self.means[name]
            self.residuals[name] = residual
            if not math.isnan(residual):
                valid_values.append((pvs.get_residual_pv(name), residual))
            elif not math.isnan(previous_residual):
                invalid_values.append((pvs.get_residual_pv(name), residual))
        for values, alarm in ((valid_values, self._alarm), (invalid_values, Alarm.NO_INPUT)):
            if values:
                self._publisher.publish(values, alarm, timestamp)
