"""Immutable values that the agent's components exchange: the machine's state and predictions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Settings = Mapping[str, float]


class Measurement(NamedTuple):
    """A measured output's value, noise and freshness. The defaults describe a reading that is always current."""

    value: float
    noise: float = 0.0  # standard deviation
    acquisition_time: float = math.inf  # s, monotonic; -inf if the PV has never been seen to update
    update_interval: float = 0.0  # s, between updates at constant settings; 0 if unknown
    is_settled: bool = True  # whether the reading reflects the present settings


@dataclass(frozen=True)
class CalibrationState:
    """The state of the calibration at the current settings."""

    caution_reason: str | None = None  # why steps from these settings should be reduced
    is_pending: bool = False  # an observation is being taken or fitted
    observed_outputs: Settings = field(default_factory=dict)  # measured at these settings, and already fitted
    no_beam_reason: str | None = None
    readback_offsets: Settings = field(default_factory=dict)  # readback - setpoint, by knob
    resolutions: Settings = field(default_factory=dict)  # estimated, for supplies that did not follow a move
    diagnostic_fault: str | None = None  # why an objective's diagnostic cannot guide tuning


@dataclass(frozen=True)
class MachineSnapshot:
    """The machine at one instant. An unreadable variable is omitted, and its reason is in `faults`."""

    time: float  # s, monotonic
    inputs: Settings  # readbacks, where there are any
    setpoints: Settings  # by knob
    drive_limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    measured: Mapping[str, Measurement] = field(default_factory=dict)
    faults: Mapping[str, str] = field(default_factory=dict)  # by input or output
    permit_fault: str | None = None
    calibration: CalibrationState = field(default_factory=CalibrationState)
    input_noise: Settings = field(default_factory=dict)  # standard deviation, by input
    input_intervals: Settings = field(default_factory=dict)  # s, between a readback's updates; 0 if unknown
    context: str | None = None  # None if it is unknown; empty if the config has none
    reversed_knobs: frozenset[str] = frozenset()  # last set against the direction of their `approach`
    objective_readings: Mapping[str, Measurement] = field(default_factory=dict)  # only the usable ones


@dataclass(frozen=True)
class Prediction:
    """The posterior mean and sigma by output name. `sigma` is finite, for decisions; users see `reported_sigma`."""

    mean: Mapping[str, float]
    sigma: Mapping[str, float]
    clipped_excess: Mapping[str, float] = field(default_factory=dict)  # unclipped mean - mean
    unmodeled_sigma: Mapping[str, float] = field(default_factory=dict)  # of errors that `sigma` omits; NaN if unknown

    @property
    def reported_sigma(self) -> dict[str, float]:
        """The total sigma by output name, which is NaN if it is unknown."""
        return {name: math.hypot(sigma, self.unmodeled_sigma.get(name, 0.0)) for name, sigma in self.sigma.items()}

    @property
    def unclipped_mean(self) -> dict[str, float]:
        """The expected diagnostic readings. A diagnostic with too high a gain can exceed 100 %."""
        return {name: mean + self.clipped_excess.get(name, 0.0) for name, mean in self.mean.items()}
