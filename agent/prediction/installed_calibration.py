"""The calibration that a predictor applies, and what it implies for each output."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from beamtwin.calibration.correction import Correction
from beamtwin.calibration.observation_classifier import ObservationClassifier
from beamtwin.config.array_types import FloatArray


@dataclass(frozen=True)
class InstalledCalibration:
    """A `correction`, and the `classifier` whose drift alarm applies to it. Both are None if uncalibrated."""

    output_names: list[str]  # all the model's outputs
    is_model_free: bool
    correction: Correction | None = None
    classifier: ObservationClassifier | None = None
    unfitted_reason: str | None = None  # set while `correction` does not reflect the observations

    @property
    def drifted_output(self) -> str | None:
        """The output that raised the drift alarm, or None."""
        index = self.classifier.drift_index if self.classifier else None
        return None if index is None else self.output_names[index]

    @property
    def drift_sigma(self) -> FloatArray | None:
        """The additional sigma [model outputs] during a drift alarm, or None."""
        return self.classifier.drift_sigma if self.classifier and self.drifted_output else None

    @cached_property
    def unobserved_outputs(self) -> list[str]:
        """The outputs that cannot be predicted yet, because there is neither a model nor an observation."""
        if not self.is_model_free:
            return []
        if not self.correction:
            return self.output_names
        return [name for name, noise in zip(self.output_names, self.correction.noise, strict=True) if not noise]

    @property
    def model_weights(self) -> dict[str, float]:
        """By output, the network's weight in [0, 1] against the observations alone; empty if uncalibrated."""
        weights = self.correction.model_weights.tolist() if self.correction else ()
        return dict(zip(self.output_names, weights, strict=False))

    @property
    def model_free_outputs(self) -> list[str]:
        """The outputs for which the fit to observations alone has more weight than the network."""
        return [name for name, weight in self.model_weights.items() if weight < 0.5]
