"""What the config and the model say about the diagnostic of one predicted output."""

from __future__ import annotations

import math
from dataclasses import dataclass

from beamtwin.calibration.output_limits import find_physical_limits, get_gain_tolerance
from beamtwin.config.schema import Config
from beamtwin.surrogate.model import Model

MIN_SCALE_FRACTION = 0.1  # of a reading; applies where the training rows vary less, or where there are none
EXTREME_FRACTION = 0.01  # of the training range: the distance within which a reading is at one of its ends
MAX_FLOOR_FRACTION = (
    0.1  # of the far end of the training range; a near end above this is a floor only if it is physical
)
PLATEAU_FRACTION = 0.05  # of the training range's upper end; allows for a diagnostic's gain error


@dataclass(frozen=True)
class Diagnostic:
    """The measurement of the output `name`. Values are in that output's units."""

    name: str
    window_seconds: float  # of its moving average
    response_seconds: float  # from the end of a move until the average reflects it
    robust_std: float  # over the training rows; 0 without a model
    training_range: tuple[float, float]
    physical_limits: tuple[float, float]  # infinite where there is none

    @property
    def gain_tolerance(self) -> float:
        """The excess over a physical limit that an ordinary gain error explains."""
        return get_gain_tolerance(self.physical_limits, self.training_range)

    def get_scale(self, value: float) -> float:
        """Return the scale on which the output varies, near the reading `value`."""
        return max(self.robust_std, MIN_SCALE_FRACTION * abs(value))

    def compute_tolerated_excess(self, value: float) -> float:
        """Return the excess of `value` over the physical limits, up to `gain_tolerance`."""
        low, high = self.physical_limits
        return min(max(low - value, value - high, 0.0), self.gain_tolerance)

    def is_at_floor(self, value: float, noise: float) -> bool:
        """Return whether `value` is within `noise` of zero, or at a floor of a one-signed training range.

        A loss stays there over a wide region of settings, whose edge a model misplaces.
        """
        low, high = self.training_range
        if abs(value) <= noise:
            return True
        near_end, far_end = sorted((abs(low), abs(high)))
        is_floor = near_end <= MAX_FLOOR_FRACTION * far_end or math.isfinite(self.physical_limits[high <= 0])
        return low * high >= 0 and is_floor and abs(value) <= near_end + EXTREME_FRACTION * (high - low) + noise

    def is_near_maximum(self, value: float) -> bool:
        """Return whether `value` is near or above the largest value in the training rows."""
        high = self.training_range[1]
        return value >= high - PLATEAU_FRACTION * abs(high)

    def is_at_ceiling(self, value: float, noise: float) -> bool:
        """Return whether `value` is at the upper physical limit, as a full transmission is, given its `noise`."""
        return value >= self.physical_limits[1] - EXTREME_FRACTION * self.get_scale(value) - noise


def list_diagnostics(config: Config, model: Model) -> list[Diagnostic]:
    """Return the diagnostic of each output of `config` that is both measured and predicted by `model`."""
    limits = dict(zip(model.manifest.outputs, find_physical_limits(model).T.tolist(), strict=True))
    return [
        Diagnostic(
            name,
            spec.measured.window,
            config.safety.settle + spec.measured.window,
            model.manifest.outputs[name].spread,
            model.manifest.outputs[name].range,
            tuple(limits[name]),
        )
        for name, spec in config.predicted_outputs.items()
        if spec.measured
    ]
