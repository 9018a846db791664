"""The contents of a proposal."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from beamtwin.agent.snapshot import MachineSnapshot, Prediction, Settings
from beamtwin.optimization.problem import Improvement, MoveOption


@dataclass(frozen=True)
class RunAuthorization:
    """The limits that an operator authorises by accepting a run."""

    max_moves: int
    start_setpoints: Settings
    target_bounds: Mapping[str, tuple[float, float]]  # by unlocked knob
    swept_bounds: Mapping[str, tuple[float, float]]  # by knob, including overshoot; published as the run's box


@dataclass(frozen=True)
class Proposal:
    """Proposed setpoints, with the machine state and the predictions on which they are based."""

    id: int
    creation_time: float  # s, monotonic
    inputs: Settings  # the readings at `creation_time`
    start_setpoints: Settings  # includes every knob
    settings: Settings  # the proposed setpoint of every knob
    start_prediction: Prediction
    expected: Prediction
    option: MoveOption
    option_predictions: Sequence[Prediction]
    option_index: int  # the index of `option` in `option_predictions`
    start_measurements: Settings  # only the outputs that were measured at `start_setpoints`
    run: RunAuthorization | None
    readback_offsets: Settings = field(default_factory=dict)  # added to `settings` for the predictions
    reversed_knobs: Sequence[str] = ()  # that the move returns to their hysteresis branch, even if it keeps their value
    violations: Mapping[str, str] = field(default_factory=dict)  # by output: how the ramp is predicted to violate it

    @property
    def reported_improvements(self) -> dict[str, Improvement]:
        """The improvements of `option`, each with a NaN interval if its objective's sigma is unknown."""
        sigmas = self.expected.reported_sigma
        return {
            name: improvement._replace(low=math.nan, high=math.nan) if math.isnan(sigmas[name]) else improvement
            for name, improvement in self.option.improvements.items()
        }

    def add_start_measurements(self, snapshot: MachineSnapshot) -> Proposal:
        """Return a copy with the measurements in `snapshot`, which was taken at `start_setpoints`.

        An averaged observation takes precedence over a single reading.
        """
        readings = {name: reading.value for name, reading in snapshot.objective_readings.items() if reading.is_settled}
        measurements = {**self.start_measurements, **readings, **snapshot.calibration.observed_outputs}
        return replace(self, start_measurements=measurements)
