"""Map PV readings to the config's inputs, measurements, context and permits."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Iterable, Mapping

import numpy as np

from beamtwin.agent.snapshot import MachineSnapshot, Measurement
from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import find_array_error
from beamtwin.config.context_names import format_context_term
from beamtwin.config.measurements import UnusableValueError, iter_bound_checks
from beamtwin.config.schema import Config
from beamtwin.config.variables import Condition

from .measurement import OutputMeasurer
from .signal_monitor import Clock, SignalMonitor
from .transport import DISCONNECTED, Reading

Readings = Mapping[str, Reading]


class MachineState:
    """The latest monitor readings and their interpretation. Getters may raise `UnusableValueError`."""

    def __init__(self, config: Config, clock: Clock = time) -> None:
        self._config = config
        self.measurers = {name: OutputMeasurer(spec.measured) for name, spec in config.outputs.items() if spec.measured}
        # The PVs on which each input and each measured output depends.
        self.source_pvs = {name: (*spec.pvs[:1], *spec.valid_when) for name, spec in config.all_inputs.items()}
        self.source_pvs |= {
            name: (*spec.measured.sources, *spec.valid_when) for name, spec in config.outputs.items() if spec.measured
        }
        self.setpoint_pvs = {name: pv for name in config.knobs if (pv := config.inputs[name].setpoint)}
        variable_pvs = [pv for pvs in self.source_pvs.values() for pv in pvs]
        variable_pvs += [pv for spec in config.inputs.values() for pv in spec.pvs]
        self.latest_readings = dict.fromkeys([*variable_pvs, *config.safety.permits, *config.context], DISCONNECTED)
        self.max_ages = {pv: condition.max_age for pv, condition in config.conditions if condition.max_age}
        self._clock = clock
        self.signals = SignalMonitor(config, list(self.latest_readings), clock)

    def update_reading(self, pv: str, reading: Reading, is_polled: bool = False) -> None:
        """Make `reading` the latest of `pv`. It is a monitor update, or the reply to a read if `is_polled`."""
        self.signals.add_reading(pv, reading, is_polled)
        self.latest_readings[pv] = self.signals.correct_timestamp(pv, reading)

    def get_signal_warning(self) -> str | None:
        """Return why a signal is failing although it is connected and valid, or None."""
        return self.signals.get_warning()

    def get_input_noise(self, name: str) -> float:
        """Return the learnt standard deviation of the readback of the input `name`; 0 if it has none."""
        return self.signals.get_input_noise(name)

    def mark_unresponsive(self, name: str, reason: str, is_exact: bool = False) -> None:
        """Make the output `name` unusable until its reading changes: beyond its noise, unless `is_exact`.

        `reason` is a predicate of its PV's name.
        """
        self.signals.mark_unresponsive(self.source_pvs[name][0], reason, is_exact)

    def get_measurement(self, name: str, readings: Readings | None = None) -> Measurement:
        """Return the output `name` with its noise and freshness, from the latest readings.

        With `readings`, which a ramp has read, only the moves of knobs count against its freshness.
        """
        pv = self.source_pvs[name][0]
        return Measurement(
            self.measure_output(name, readings or self.latest_readings),
            self.measurers[name].estimate_noise(self._clock.monotonic()),
            self.signals.get_acquisition_time(pv),
            self.signals.histories[pv].update_interval,
            self.signals.is_settled(pv, knobs_only=readings is not None),
        )

    def get_scalar(self, pv: str, readings: Readings) -> float:
        """Return the scalar value of `pv` in `readings`."""
        value, _, fault, _ = readings[pv]
        if fault or not isinstance(value, float):
            raise UnusableValueError(f"{pv} {fault or 'is an array, not one number'}")
        return value

    def get_input(self, name: str, readings: Readings) -> float:
        """Return the input `name` from its readback, else its setpoint, else its default. A phase is wrapped."""
        spec = self._config.inputs[name]
        pv = spec.readback or spec.setpoint
        value = self.get_scalar(pv, readings) if pv else spec.default or 0.0
        if spec.valid_when:
            self.require_conditions(spec.valid_when, readings)
        return spec.wrap_phase(value) if spec.period else value

    def get_array_input(self, name: str, readings: Readings) -> FloatArray:
        """Return the array input `name` from `readings`, validated and reshaped to its configured shape."""
        spec = self._config.array_inputs[name]
        pv = self.source_pvs[name][0]
        value, _, fault, _ = readings[pv]
        # A waveform is flat, whereas an NTNDArray has a shape.
        actual_shape, expected_shape = (
            tuple(size for size in shape if size != 1) for shape in (np.shape(value), spec.shape)
        )
        if not fault and actual_shape not in (expected_shape, (spec.size,)):
            actual_text, expected_text = (
                " x ".join(map(str, shape or [1])) for shape in (actual_shape, expected_shape)
            )
            fault = f"has {actual_text} elements, not {expected_text}"
            if len(expected_shape) > 1:
                fault += f" = {spec.size}"
        fault = fault or find_array_error(spec, value)
        if fault:
            raise UnusableValueError(f"{pv} {fault}")
        self.require_conditions(spec.valid_when, readings)
        return np.reshape(value, spec.shape)

    def get_setpoint(self, name: str, readings: Readings) -> float:
        """Return the setpoint of the knob `name` in `readings`. A phase is wrapped into the knob's limits."""
        spec = self._config.inputs[name]
        return spec.wrap_phase(self.get_scalar(self.setpoint_pvs[name], readings), self._config.knobs[name].limits)

    def measure_output(self, name: str, readings: Readings, is_new_sample: bool = False) -> float:
        """Return the measured output `name`. If `is_new_sample`, first add `readings` to its moving average."""
        measurer = self.measurers[name]
        now = self._clock.monotonic()
        try:
            self._require_valid_sources(name, readings)
            if is_new_sample:
                measurer.add_readings(readings, now)
            return measurer.compute_value(readings, now)
        except UnusableValueError:
            measurer.clear_history()
            raise

    def get_source_values(self, name: str) -> list[float]:
        """Return the latest scalar value of each source PV of the output `name`, without averaging."""
        self._require_valid_sources(name, self.latest_readings)
        return self.measurers[name].reduce_sources(self.latest_readings)

    def _require_valid_sources(self, name: str, readings: Readings) -> None:
        for pv in self.source_pvs[name]:
            if fault := readings[pv].fault or self.signals.faults.get(pv):
                raise UnusableValueError(f"{pv} {fault}")
        self.require_conditions(self._config.outputs[name].valid_when, readings)

    def get_context(self, readings: Readings) -> str:
        """Return the context name that the context PVs in `readings` define; empty if the config has none."""
        terms = []
        for pv in self._config.context:
            value, _, fault, _ = readings[pv]
            if fault and not isinstance(value, str):
                raise UnusableValueError(f"{pv} {fault}")
            terms.append(format_context_term(pv, value))
        return ", ".join(terms)

    def require_conditions(self, conditions: Mapping[str, Condition], readings: Readings) -> None:
        """Raise `UnusableValueError` unless `readings` satisfy all `conditions`, which are keyed by PV."""
        for pv, condition in conditions.items():
            if fault := readings[pv].fault or self.signals.faults.get(pv):
                raise UnusableValueError(f"{pv} {fault}")
            if condition.max_age and self.signals.get_age(pv) > condition.max_age:
                raise UnusableValueError(f"{pv} is more than {condition.max_age:g} s old")
            value = readings[pv].value
            for is_violated, relation, bound in iter_bound_checks(condition, value):
                if not isinstance(value, float) or is_violated:
                    raise UnusableValueError(f"{pv} is {self.get_scalar(pv, readings):g}, {relation} {bound:g}")

    def get_permit_fault(self, readings: Readings) -> str | None:
        """Return the first permit violation in `readings`, or None."""
        try:
            self.require_conditions(self._config.safety.permits, readings)
        except UnusableValueError as error:
            return str(error)
        return None

    def list_pvs(self, names: Iterable[str]) -> list[str]:
        """Return the source and setpoint PVs of the inputs and outputs `names`."""
        return [pv for name in names for pv in (*self.source_pvs[name], self.setpoint_pvs.get(name)) if pv]

    def take_snapshot(self, fresh_readings: Readings) -> MachineSnapshot:
        """Return a snapshot from `fresh_readings`, using the latest monitor readings for all other PVs."""
        for pv, reading in fresh_readings.items():
            if reading is not DISCONNECTED:  # the monitor reports it
                self.signals.add_reading(pv, reading, is_polled=True)
        self.signals.evaluate_signals()
        readings = ChainMap(dict(fresh_readings), self.latest_readings)
        inputs = {}
        setpoints = {}
        measured = {}
        faults = {}
        for name in (*self._config.all_inputs, *self._config.guards):
            try:
                if name in self.setpoint_pvs:
                    setpoints[name] = self.get_setpoint(name, readings)
                if name in self.measurers:
                    measured[name] = self.get_measurement(name, readings)
                elif name in self._config.array_inputs:
                    self.get_array_input(name, readings)
                else:
                    inputs[name] = self.get_input(name, readings)
            except UnusableValueError as error:
                faults[name] = str(error)
        drive_limits = {name: limits for name, pv in self.setpoint_pvs.items() if (limits := readings[pv].drive_limits)}
        return MachineSnapshot(
            self._clock.monotonic(),
            inputs,
            setpoints,
            drive_limits,
            measured,
            faults,
            self.get_permit_fault(readings),
            input_noise={name: noise for name in inputs if (noise := self.get_input_noise(name))},
            input_intervals={
                name: self.signals.histories[self.source_pvs[name][0]].update_interval for name in self.setpoint_pvs
            },
            reversed_knobs=self.signals.reversed_knobs,
        )
