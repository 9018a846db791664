"""The one place that decides whether a PV's reading is fresh, settled and responsive. No I/O."""

from __future__ import annotations

import math
import time
from typing import Protocol

import numpy as np

from beamtwin.config import signal_rules
from beamtwin.config.schema import Config

from .signal_history import SignalHistory
from .supply_monitor import SupplyMonitor
from .transport import DISCONNECTED, UNRESPONSIVE, Reading

MIN_REST_SECONDS = 0.25  # after a move, before an update can count as the record's own
MAX_FAILED_READS = 3
WARNING_DELAY_SECONDS = 3.0  # for a supply to respond, or a ramp to return from its overshoot


class Clock(Protocol):
    """The local clocks, as the `time` module provides them."""

    def monotonic(self) -> float:
        """Return the monotonic time in s."""

    def time(self) -> float:
        """Return the Unix time in s."""


class SignalMonitor:
    """The histories of a machine's PVs, its moves, and the resulting verdicts. Times are monotonic seconds.

    `faults` holds, by PV, why a connected and valid PV is nevertheless unusable. `evaluate_signals` updates it.
    """

    def __init__(self, config: Config, pvs: list[str], clock: Clock = time) -> None:
        self.clock = clock
        self._periods = {spec.readback: spec.period for spec in config.inputs.values()}
        self.histories = {pv: SignalHistory(self._periods.get(pv)) for pv in pvs}
        self.faults: dict[str, str] = {}
        self.move_count = 0
        self.move_time = -math.inf  # a setpoint or the context changed, or an input left its tolerance
        self.moved_input: str | None = None  # the cause of the last move
        self.knob_move_time = -math.inf  # as `move_time`, for knobs alone
        self._cause_time = -math.inf  # as `move_time`, without a readback's single step to its setpoint
        self._change_time = -math.inf  # an input changed at all
        self._evaluation_time = -math.inf
        self._settle_seconds = config.safety.settle
        self._rest_seconds = max(config.safety.settle, MIN_REST_SECONDS)
        self._supplies = {
            name: SupplyMonitor(spec, config.safety.settle) for name, spec in config.inputs.items() if spec.pvs
        }
        self._inputs_by_pv: dict[str, list[str]] = {}
        for name in self._supplies:
            for pv in dict.fromkeys(config.inputs[name].pvs):
                self._inputs_by_pv.setdefault(pv, []).append(name)
        self._array_pvs = {spec.readback for spec in config.array_inputs.values() if spec.readback}
        measured = [spec.measured for spec in config.outputs.values() if spec.measured]
        self._static_pvs = {pv for spec in measured if spec.static for pv in spec.sources}
        self._condition_pvs = {pv for pv, _ in config.conditions} - {pv for spec in measured for pv in spec.sources}
        self._condition_pvs -= self._inputs_by_pv.keys()
        # These may be silent for any time, or have their own `max_age`.
        exempt_pvs = {spec.setpoint for spec in config.inputs.values()} | {*config.context, *self._static_pvs}
        exempt_pvs |= {pv for pv, condition in config.conditions if condition.max_age}
        self._timed_pvs = [pv for pv in pvs if pv not in exempt_pvs]
        self._waveform_pvs: set[str] = set()
        self._stuck_values: dict[str, tuple[float, bool]] = {}  # by PV, (value, `is_exact`) of `mark_unresponsive`
        self._failed_read_counts: dict[str, int] = {}
        self._rest_updates: set[SignalHistory] = set()  # since the last move
        self._has_input_fault: bool | None = None  # cached until an input changes or `evaluate_signals` runs
        self._setpoint_timestamps: dict[str, int] = {}  # by knob, of the last change
        self._setpoint_lag: float | None = None  # of the last setpoint's timestamp; its clock may be the correct one

    def add_reading(self, pv: str, reading: Reading, is_polled: bool = False) -> None:
        """Record `reading` of `pv`, which is a monitor update unless `is_polled`."""
        if reading is DISCONNECTED:
            self._reset_history(pv)
            return
        if reading is UNRESPONSIVE:
            self._failed_read_counts[pv] = self._failed_read_counts.get(pv, 0) + 1
            return
        self._failed_read_counts.pop(pv, None)
        now = self.clock.monotonic()
        history = self.histories[pv]
        previous_value = history.value
        lag = self.clock.time() - reading.timestamp / 1e9
        lags = (lag,) if self._setpoint_lag is None else (lag, lag - self._setpoint_lag)
        value = reading.value if isinstance(reading.value, float) else self._summarize_value(pv, reading.value)
        if is_polled and not reading.timestamp and value != previous_value:  # it cannot be ordered against the monitor
            return
        input_names = self._inputs_by_pv.get(pv, ())
        if input_names:
            segment_start = self._supplies[input_names[0]].setpoint_time
        elif pv in self._condition_pvs:  # a permit that is toggled is not scanning
            segment_start = now if value != previous_value and value.is_integer() else -math.inf
        else:
            segment_start = self.move_time
        segment_id = segment_start if now >= segment_start + self._rest_seconds else None
        if history.add_reading(value, reading.timestamp, now, lags, is_polled, segment_id):
            if segment_id is not None and not input_names and pv not in self._condition_pvs:
                self._rest_updates.add(history)
            if pv in self.faults and not history.is_near(*self._stuck_values.get(pv, (math.nan, True))):
                del self.faults[pv]
                self._stuck_values.pop(pv, None)
        if history.value != previous_value and not math.isnan(history.value):
            for name in input_names:
                self._update_supply(name, pv, history, None if is_polled else lag, now)

    def _summarize_value(self, pv: str, value: object) -> float:
        """Return a number that changes with the array `value`. An array input is judged by its timestamps alone."""
        self._waveform_pvs.add(pv)
        return float(np.nansum(value)) if isinstance(value, np.ndarray) and pv not in self._array_pvs else 0.0

    def _reset_history(self, pv: str) -> None:
        self.histories[pv] = SignalHistory(self._periods.get(pv))
        self.faults.pop(pv, None)
        self._stuck_values.pop(pv, None)
        self._failed_read_counts.pop(pv, None)

    def _update_supply(self, name: str, pv: str, history: SignalHistory, lag: float | None, now: float) -> None:
        supply = self._supplies[name]
        spec = supply.spec
        self._change_time = now
        self._has_input_fault = None
        has_moved = False
        if pv == spec.setpoint and spec.tune:
            self._setpoint_timestamps[name] = history.timestamp
        if pv == spec.setpoint and supply.add_setpoint(history.value, now):
            has_moved = bool(spec.tune)
            if lag is not None and history.timestamp:
                self._setpoint_lag = lag
        if pv == spec.pvs[0]:
            has_moved |= supply.add_value(history, now)
        if has_moved:
            is_first_report = pv != spec.setpoint and supply.move_time == supply.setpoint_time > -math.inf
            cause_time = self._cause_time
            supply.move_time = now
            self.record_move(name)
            if is_first_report and supply.is_following(history, now):
                self._cause_time = cause_time
            if spec.tune:
                self.knob_move_time = now

    def record_move(self, input_name: str | None = None) -> None:
        """Outdate all readings so far, because the input `input_name`, or else the context, has changed."""
        self.move_time = self._cause_time = self.clock.monotonic()
        self.move_count += 1
        self.moved_input = input_name
        while self._rest_updates:  # a reading may overtake the move that caused it
            if (history := self._rest_updates.pop()).coincides_with(self.move_time):
                history.retract_update()

    def mark_unresponsive(self, pv: str, reason: str, is_exact: bool = False) -> None:
        """Give `pv` the fault `reason`, a predicate, until its value changes: beyond its noise, unless `is_exact`."""
        self._stuck_values[pv] = self.histories[pv].value, is_exact
        self.faults[pv] = reason

    def evaluate_signals(self) -> None:
        """Add the PVs that have stopped or frozen to `faults`."""
        self._has_input_fault = None
        previous_time = self._evaluation_time  # the updates that arrive during a stall may still be queued
        self._evaluation_time = self.clock.monotonic()
        for pv in self._timed_pvs:
            history = self.histories[pv]
            # A scalar's silence must be confirmed by a read, since its monitor posts only changes.
            silence = (previous_time if pv in self._waveform_pvs else history.check_time) - history.arrival_time
            if not signal_rules.MIN_TIMEOUT_SECONDS < silence < math.inf or pv in self.faults:
                continue
            if silence <= history.timeout or (not history.is_frozen and self._is_triggered(pv)):
                continue
            if not history.is_frozen:
                self.faults[pv] = f"has stopped updating; it updated every {history.update_interval:.2g} s"
            else:
                value_text = "" if self.is_waveform(pv) else f" at {history.value:.6g}"
                self.faults[pv] = f"is stuck or saturated{value_text}: its noise has vanished"

    def _is_triggered(self, pv: str) -> bool:
        """Return whether the last update of `pv` was a move, or came from an input that has since been at rest."""
        history = self.histories[pv]
        if input_names := self._inputs_by_pv.get(pv):
            supply = self._supplies[input_names[0]]
            if history.coincides_with(supply.move_time):
                return True
            return bool(supply.spec.setpoint and history.is_triggered_by(self.histories[supply.spec.setpoint]))
        return any(
            input_pv not in self.faults and history.is_triggered_by(self.histories[input_pv])
            for input_pv in self._inputs_by_pv
        )

    def is_waveform(self, pv: str) -> bool:
        """Return whether `pv` has held an array or a string."""
        return pv in self._waveform_pvs

    def is_settled(self, pv: str, knobs_only: bool = False) -> bool:
        """Return whether the last reading of `pv` belongs to the inputs' present values.

        With `knobs_only`, return whether it reflects the last move of a knob, whatever the readbacks show.
        """
        if not knobs_only and self.has_input_fault:
            return False
        move_time = self.knob_move_time if knobs_only else self.move_time
        now = self.clock.monotonic()
        if pv in self._static_pvs:
            return now >= move_time + self._settle_seconds
        history = self.histories[pv]
        if history.arrival_time > -math.inf:
            cause_time = move_time if knobs_only else self._cause_time
            return history.is_settled(move_time, cause_time, self._change_time, self._settle_seconds, now)
        # The first reading is of unknown age. Only the IOCs' clocks can show that it predates the settings.
        is_older = any(0 < history.timestamp < timestamp for timestamp in self._setpoint_timestamps.values())
        return history.connection_time >= move_time and now >= move_time + self._settle_seconds and not is_older

    def get_acquisition_time(self, pv: str) -> float:
        """Return the latest time at which the reading of `pv` is known to have been true."""
        if pv in self._static_pvs:
            return self.clock.monotonic()
        acquisition_time = self.histories[pv].acquisition_time
        is_held = -math.inf < acquisition_time < self.knob_move_time and self.is_settled(pv, knobs_only=True)
        return self.knob_move_time + self._settle_seconds if is_held else acquisition_time

    def get_age(self, pv: str) -> float:
        """Return the time in s since `pv` last updated."""
        return self.clock.monotonic() - self.histories[pv].age_origin

    def correct_timestamp(self, pv: str, reading: Reading) -> Reading:
        """Return the recorded `reading` of `pv`, with the local time if its IOC's clock is wrong."""
        unix_time = self.clock.time()
        if (
            self.histories[pv].has_wrong_clock
            or reading.timestamp > (unix_time + signal_rules.MAX_CLOCK_LEAD_SECONDS) * 1e9
        ):
            return reading._replace(timestamp=int(unix_time * 1e9))
        return reading

    def get_input_noise(self, name: str) -> float:
        """Return the standard deviation of the readback of the input `name`, from noise or quantisation."""
        supply = self._supplies.get(name)
        return supply.get_uncertainty(self.histories[supply.spec.pvs[0]], self.clock.monotonic()) if supply else 0.0

    @property
    def reversed_knobs(self) -> frozenset[str]:
        return frozenset(name for name, supply in self._supplies.items() if supply.is_reversed)

    @property
    def has_input_fault(self) -> bool:
        if self._has_input_fault is None:
            self._has_input_fault = bool(self.get_input_fault()) or not self._array_pvs.isdisjoint(self.faults)
        return self._has_input_fault

    def get_input_fault(self, min_seconds: float = 0.0) -> str | None:
        """Return why an input may not show the true setting, `min_seconds` or more after it last moved, or None."""
        now = self.clock.monotonic()
        for name, supply in self._supplies.items():
            spec = supply.spec
            history = self.histories[spec.pvs[0]]
            if fault := self.faults.get(spec.pvs[0]):
                return f"{name}: {spec.pvs[0]} {fault}"
            is_following = not (spec.readback and spec.setpoint) or supply.is_following(history, now)
            if is_following and not supply.is_reversed:
                continue
            if now < max(supply.move_time, supply.setpoint_time) + min_seconds:
                continue
            if not is_following:
                return (
                    f"{name}: {spec.readback} does not follow its setpoint: it reads {history.value:.6g}, "
                    f"not {supply.setpoint:.6g}"
                )
            approach = spec.tune and spec.tune.approach
            return f"{name} is on the wrong hysteresis branch: it was not approached from {approach}"
        return None

    def get_warning(self) -> str | None:
        """Return why a signal is failing although it is connected and valid, or None."""
        for pv, count in self._failed_read_counts.items():
            if count >= MAX_FAILED_READS:
                return f"{pv} {UNRESPONSIVE.fault}"
        input_fault = self.has_input_fault and self.get_input_fault(WARNING_DELAY_SECONDS)
        return input_fault or next((f"{pv} {fault}" for pv, fault in self.faults.items()), None)
