"""A simulated machine with power supplies, hidden errors and noise. It uses no sockets or clock."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.arrays import Array
from beamtwin.config.ranges import compute_initial_values
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input

from .configured_tracker import load_configured_tracker
from .tracker import track

log = logging.getLogger(__name__)

OFFSET_TO_GAIN_RATIO = 0.25  # a supply's rms offset, as a fraction of its range, over its rms gain error
DETUNING_RANK = 3  # rank of the selected trial, counted from the highest cost
DETUNING_TRIAL_COUNT = 40


@dataclass(frozen=True)
class MachineImperfections:
    """The deviations of a virtual machine from its ideal tracker."""

    error_seed: int | None = None  # seed of the hidden errors; None disables them
    noise: float = 0.005  # rms noise of a diagnostic, as a fraction of its reading
    lag: float = 0.0  # time constant of each supply, in seconds
    hysteresis: float = 0.0  # width of each magnet's hysteresis loop, as a fraction of its range
    gain_error: float = 0.02  # rms relative gain error of each supply, one of the hidden errors
    drift: float = 0.0  # rms drift rate of each supply, as a fraction of its range per hour


class PowerSupply:
    """A slew-limited supply with lag and hysteresis. The readback shows `output`, and `field` acts on the beam."""

    def __init__(
        self, spec: Input, initial_value: float, imperfections: MachineImperfections, gain: float, offset: float
    ) -> None:
        self._spec = spec
        self._imperfections = imperfections
        self.gain = gain
        self.offset = offset
        self.drift_rate = 0.0  # change of `offset` per second
        tune = spec.tune
        if tune and tune.ramp_rate:  # a supply that the agent ramps in steps must slew faster than the ramp
            self._slew_rate = tune.ramp_rate * (1 if tune.ramp == "device" else 4)
        else:
            self._slew_rate = spec.span / 4
        self.jump_to(initial_value)

    def jump_to(self, value: float) -> None:
        """Set the setpoint, output and magnetisation to `value` instantly."""
        self.setpoint = self._demand = self.output = self._magnetization = value

    def write_setpoint(self, value: float) -> None:
        """Set the setpoint to `value`, silently clamped to the drive limits as in a C IOC."""
        self.setpoint = min(max(value, self._spec.range[0]), self._spec.range[1])

    def advance(self, seconds: float) -> None:
        """Advance the slew, lag, drift and hysteresis by `seconds`."""
        remaining = self._spec.compute_difference(self.setpoint, self._demand)
        max_change = self._slew_rate * seconds
        self._demand += min(max(remaining, -max_change), max_change)
        response = 1 - math.exp(-seconds / self._imperfections.lag) if self._imperfections.lag else 1
        self.output += (self._demand - self.output) * response
        self.offset += self.drift_rate * seconds
        backlash = self._imperfections.hysteresis * self._spec.span / 2
        self._magnetization = min(max(self._magnetization, self.output - backlash), self.output + backlash)

    @property
    def field(self) -> float:
        return self.gain * self._spec.wrap_phase(self._magnetization) + self.offset


class VirtualMachine:
    """The config's tracker behind simulated supplies and diagnostics. `seed` seeds the noise."""

    def __init__(self, config: Config, imperfections: MachineImperfections, seed: int = 0) -> None:
        self._config = config
        self._imperfections = imperfections
        self._tracker = load_configured_tracker(config)
        self._last_failure = ""
        self._rng = np.random.default_rng(seed)
        error_rng = np.random.default_rng(imperfections.error_seed)
        error_scale = 0.0 if imperfections.error_seed is None else 1.0
        self.hidden_errors = {
            name: error_scale * error_rng.normal(0, rms) for name, rms in self._tracker.hidden_errors.items()
        }
        self.supplies = {}
        for name, initial_value in compute_initial_values(config.inputs).items():
            spec = config.inputs[name]
            rms = [imperfections.gain_error, OFFSET_TO_GAIN_RATIO * imperfections.gain_error * spec.span]
            gain, offset = error_rng.normal(0, rms) * (error_scale if spec.setpoint else 0.0)
            self.supplies[name] = PowerSupply(spec, initial_value, imperfections, 1 + float(gain), float(offset))
        for name, spec in config.inputs.items():
            if spec.setpoint and imperfections.drift:
                self.supplies[name].drift_rate = float(error_rng.normal(0, imperfections.drift * spec.span / 3600))

    def advance(self, seconds: float) -> None:
        """Advance every supply by `seconds`."""
        for supply in self.supplies.values():
            supply.advance(seconds)

    def sample_readback(self, name: str) -> float:
        """Return a noisy readback of the input `name`."""
        spec = self._config.inputs[name]
        output = self.supplies[name].output
        return spec.wrap_phase(output + self._rng.normal(0, spec.get_tolerance(output) / 20))

    def compute_true_outputs(self) -> dict[str, float]:
        """Return the current value of each output, without diagnostic noise."""
        results = self._track_current_state({})
        return {name: float(results[name][0]) for name in self._config.outputs}

    def sample_array_inputs(self) -> dict[str, NDArray[Any]]:
        """Return each array input as measured in one shot."""
        results = self._track_current_state(self._config.array_inputs)
        return {name: results[name][0] for name in self._config.array_inputs}

    def _track_current_state(self, arrays: Mapping[str, Array]) -> dict[str, NDArray[Any]]:
        row = {name: supply.field for name, supply in self.supplies.items()} | self.hidden_errors
        rows = {name: np.array([value]) for name, value in row.items()}
        seed = int(self._rng.integers(2**32))
        return track(self._tracker, rows, seed, arrays=arrays, failed=self._log_failure)

    def _log_failure(self, row: int, reason: str) -> None:
        if reason != self._last_failure:
            log.warning("The simulator failed, so the diagnostics have no value: %s", reason)
        self._last_failure = reason

    def sample_readings(self, value: float, count: int = 1) -> list[float]:
        """Return `count` noisy readings of an output whose true value is `value`."""
        readings: list[float] = (value * self._rng.normal(1, self._imperfections.noise, count)).tolist()
        return readings

    def detune_knobs(self) -> None:
        """Offset each knob by up to `max_step`, using a random trial with a high cost in the first objective."""
        initial_settings = {name: self.supplies[name].setpoint for name in self._config.knobs}
        trials = []
        for _ in range(DETUNING_TRIAL_COUNT):
            settings = {
                name: float(np.clip(initial_settings[name] + tune.max_step * self._rng.uniform(-1, 1), *tune.limits))
                for name, tune in self._config.knobs.items()
            }
            self._jump_to(settings)
            trials.append((self._compute_cost(), settings))
        self._jump_to(sorted(trials, key=lambda trial: trial[0])[-DETUNING_RANK][1])

    def _jump_to(self, settings: dict[str, float]) -> None:
        for name, value in settings.items():
            self.supplies[name].jump_to(value)

    def _compute_cost(self) -> float:
        """Return the cost of the first objective, or 0 if there is none."""
        for name, objective in self._config.objectives.items():
            return objective.compute_cost(float(np.nan_to_num(self.compute_true_outputs()[name])))
        return 0.0

    def choose_harmful_move(self) -> tuple[str, float]:
        """Return a knob and a setting one `max_step` away that raise the cost by at least half the maximum increase."""
        moves = []
        for name, tune in self._config.knobs.items():
            for step in (-tune.max_step, tune.max_step):
                trial = copy(self)
                trial.supplies = self.supplies | {name: copy(self.supplies[name])}
                trial.supplies[name].jump_to(float(np.clip(self.supplies[name].setpoint + step, *tune.limits)))
                moves.append((trial._compute_cost(), name, trial.supplies[name].setpoint))
        max_cost = max(moves)[0]
        min_cost = min((self._compute_cost() + max_cost) / 2, max_cost)
        harmful = [move for move in moves if move[0] >= min_cost]
        return harmful[self._rng.integers(len(harmful))][1:]
