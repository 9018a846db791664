"""Decide how far a prediction can be trusted: the TRUST state, and whether it supports a proposal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from beamtwin.config.pvs import TrustState
from beamtwin.config.ranges import InputRanges
from beamtwin.config.schema import Config
from beamtwin.config.variables import TOLERANCE_SIGMAS
from beamtwin.storage.manifest import Manifest

from .encoded_arrays import EncodedArrays
from .installed_calibration import InstalledCalibration


class TrustAlarm(NamedTuple):
    """A TRUST state other than OK, and its reason."""

    state: TrustState
    reason: str


@dataclass(frozen=True)
class Assessment:
    """What the machine's signals imply about the predictions, at any row."""

    alarm: TrustAlarm | None = None
    extra_sigmas: Mapping[str, float] = field(default_factory=dict)  # by output; added in quadrature
    diagnostic_fault: str | None = None  # why an objective's diagnostic cannot guide tuning
    jitter_sigmas: Mapping[str, float] = field(default_factory=dict)  # the part of `extra_sigmas` from readback noise
    input_noise: Mapping[str, float] = field(default_factory=dict)  # the standard deviation of each noisy readback


class TrustEvaluator:
    """The trust rules for the model of `manifest`, given the latest `assessment`. Rows are in the model's order."""

    def __init__(self, config: Config, manifest: Manifest) -> None:
        self.assessment = Assessment()
        self.context_warning: str | None = None  # why the model may not apply in the present context
        self.ranges = InputRanges({name: config.inputs[name] for name in manifest.inputs})
        self._required_outputs = [
            name for name in (*config.objectives, *config.constraints) if name in config.predicted_outputs
        ]
        self._training_ranges = []
        self._range_tolerances = []
        for name, trained_input in manifest.inputs.items():
            spec = config.inputs[name]
            low = max(trained_input.covered[0], spec.range[0])
            high = min(trained_input.covered[1], spec.range[1])
            # The tolerance keeps readback noise from toggling TRUST for a knob at the edge of the range.
            tolerance = min(spec.get_tolerance(low), spec.span / 100) if spec.readback else spec.span * 1e-6
            self._range_tolerances.append(tolerance)
            self._training_ranges.append((name, low - tolerance, high + tolerance))

    def evaluate_row(
        self, row: Sequence[float], ood_score: float, calibration: InstalledCalibration, encoding: EncodedArrays
    ) -> tuple[TrustState, str | None]:
        """Return the TRUST state at `row`, whose out-of-distribution score is `ood_score`, and its reason unless OK."""
        if encoding.alarm and encoding.alarm.is_fault:  # first, since it also explains a contradicting measurement
            return TrustState.SUSPECT, encoding.alarm.reason
        if alarm := self.assessment.alarm:
            return alarm
        if drifted_output := calibration.drifted_output:
            return TrustState.DRIFTED, f"{drifted_output} persistently disagrees with the calibrated model"
        if self.context_warning:
            return TrustState.EXTRAPOLATING, self.context_warning
        for value, (name, low, high) in zip(row, self._training_ranges, strict=True):
            if not low <= value <= high and max(low - value, value - high) > self._get_noise_margin(name):
                return TrustState.EXTRAPOLATING, f"{name} is outside the training range"
        if calibration.unfitted_reason:
            return TrustState.EXTRAPOLATING, calibration.unfitted_reason
        if encoding.alarm:
            return TrustState.EXTRAPOLATING, encoding.alarm.reason
        if self.ranges.describe_violation(row, self._range_tolerances) and self._exceeds_noise_margins(row):
            return TrustState.EXTRAPOLATING, "an input is outside its dependent range"
        if ood_score > 1:
            reference_data = "every observation" if calibration.is_model_free else "the training rows"
            return TrustState.EXTRAPOLATING, f"the inputs, taken together, are far from {reference_data}"
        return TrustState.OK, None

    def _get_noise_margin(self, name: str) -> float:
        return TOLERANCE_SIGMAS * self.assessment.input_noise.get(name, 0.0)

    def _exceeds_noise_margins(self, row: Sequence[float]) -> bool:
        """Return whether `row` is outside a dependent range by more than the readbacks' noise explains."""
        pairs = zip(self._range_tolerances, self._training_ranges, strict=True)
        tolerances = [tolerance + self._get_noise_margin(name) for tolerance, (name, _, _) in pairs]
        return bool(self.ranges.describe_violation(row, tolerances))

    def get_unobserved_reason(self, calibration: InstalledCalibration) -> str | None:
        """Return an error message if `calibration` lacks an objective, a constraint or every output, else None."""
        unobserved = calibration.unobserved_outputs
        names = [name for name in self._required_outputs if name in unobserved]
        if not names and unobserved == calibration.output_names:
            names = unobserved
        return f"there is no model, and no observation of {names[0]} yet" if names else None

    def get_unmodeled_reason(self, calibration: InstalledCalibration, without_sigma: Sequence[str]) -> str | None:
        """Return a warning if an objective or constraint is in `without_sigma`, or mostly model-free; else None."""
        if names := [name for name in without_sigma if name in self._required_outputs]:
            return f"the uncertainty of {names[0]} is unknown"
        if calibration.is_model_free:
            return "there is no model"
        names = [name for name in calibration.model_free_outputs if name in self._required_outputs]
        return f"the model does not describe {names[0]} on this machine" if names else None
