"""Divide one straight segment of a ramp into steps. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from beamtwin.agent.control.dependent_bounds import DependentBounds
from beamtwin.agent.control.knob_bounds import UNBOUNDED
from beamtwin.agent.snapshot import MachineSnapshot, Settings

from .knob_ramp import KnobRamp

STEP_PERIOD_SECONDS = 0.05
RELATIVE_TOLERANCE = 1e-9


class Step(NamedTuple):
    """One step of a segment."""

    fraction: float  # of the segment that is complete after the step
    positions: Settings  # of the knobs that are put
    travel: float  # the largest change, as a fraction of its knob's `max_step`


class Segment:
    """The straight line from the positions of `knob_ramps` to `target`, at the rate that the slowest knob allows."""

    def __init__(self, knob_ramps: Mapping[str, KnobRamp], target: Settings, dependent_bounds: DependentBounds) -> None:
        self._knob_ramps = knob_ramps
        self._target = target
        self._dependent_bounds = dependent_bounds
        self.fraction = 0.0
        self._displacements = {
            name: end - knob_ramps[name].position for name, end in target.items() if end != knob_ramps[name].position
        }
        tunes = {name: knob_ramps[name].knob.tune for name in self._displacements}
        self._rates = {name: tune.ramp_rate for name, tune in tunes.items() if tune.ramp == "agent" and tune.ramp_rate}
        duration = max((abs(self._displacements[name]) / rate for name, rate in self._rates.items()), default=0.0)
        self._duration = max(math.ceil(duration / STEP_PERIOD_SECONDS), 1) * STEP_PERIOD_SECONDS
        self._travel = max((abs(self._displacements[name]) / tune.max_step for name, tune in tunes.items()), default=0)
        self.speeds = {name: self._displacements[name] / self._duration for name in self._rates}

    def plan_step(self, snapshot: MachineSnapshot, max_travel: float) -> Step:
        """Return the next step, of at most `max_travel`, which is infinite if no guard paces the ramp.

        A knob that a dependent range or its record's rounding holds back may need further steps at a `fraction` of 1.
        """
        travel = self._travel * STEP_PERIOD_SECONDS / self._duration
        fraction = self.fraction + min(travel, max_travel) / self._travel if self._travel else 1.0
        fraction = 1.0 if fraction > 1 - RELATIVE_TOLERANCE else fraction
        occupied = {name: knob_ramp.get_occupied_interval(snapshot) for name, knob_ramp in self._knob_ramps.items()}
        positions = {}
        step_travel = 0.0
        for name, displacement in self._displacements.items():
            knob_ramp = self._knob_ramps[name]
            max_step = knob_ramp.knob.tune.max_step
            is_on_line = name in self._rates or max_travel < math.inf
            position = self._target[name] - displacement * (1 - fraction) * is_on_line
            max_change = min(self._rates.get(name, math.inf) * STEP_PERIOD_SECONDS, max_travel * max_step)
            if abs(position - knob_ramp.position) > max_change + RELATIVE_TOLERANCE * abs(displacement):
                position = knob_ramp.position + math.copysign(max_change, displacement)
            start = self._target[name] - displacement
            position = knob_ramp.limit_position(
                position,
                self._dependent_bounds.get_interval(name, occupied),
                (start - max_step, start + max_step) if knob_ramp.rounding.has_rounded else UNBOUNDED,
            )
            progress = (position - knob_ramp.position) / displacement
            if progress > RELATIVE_TOLERANCE or (progress > 0 and position == self._target[name]):
                positions[name] = position
                step_travel = max(step_travel, abs(position - knob_ramp.position) / max_step)
        return Step(fraction, positions, step_travel)
