"""Pair the readings of guards with `model: false` with the knob positions at which they were taken. No I/O."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from beamtwin.agent.snapshot import MachineSnapshot, Measurement
from beamtwin.calibration.guard_history import GuardHistory, GuardSample, KnobMetric
from beamtwin.config.schema import Config

MAX_POSITION_COUNT = 1200  # a minute of ramp steps
ARRIVAL_SKEW_SECONDS = 0.02  # by which a violating reading may precede the setpoint update that caused it
PAIRING_DELAY_SECONDS = 0.1  # a reading waits this long for that update
MIN_REST_SECONDS = 0.3  # longer than the pause between two steps of a ramp
REPEAT_PERIOD_SECONDS = 60.0  # a constant reading is recorded again, so that old violations expire


class _Position(NamedTuple):
    time: float  # s, monotonic, from which `row` applies
    row: list[float]


class _PendingReading(NamedTuple):
    name: str
    measurement: Measurement  # with a finite `acquisition_time`
    position: _Position  # when it was received
    receipt_time: float  # s, monotonic
    unix_time: float


class GuardRecorder:
    """The histories of the learned guards in one context. `data` holds their serialized histories, by name."""

    def __init__(self, config: Config, data: Mapping[str, Any]) -> None:
        self._config = config
        metric = KnobMetric.from_config(config)
        self._histories = {name: GuardHistory(metric, data.get(name)) for name in config.learned_guards}
        self._positions: deque[_Position] = deque(maxlen=MAX_POSITION_COUNT)
        self._pending: deque[_PendingReading] = deque()
        self._last_reading_keys: dict[str, object] = {}
        self._settled_row: list[float] | None = None
        self.has_new_samples = False  # the caller clears it

    def serialize(self) -> dict[str, Any]:
        """Return the histories as JSON data, by name."""
        return {name: history.serialize() for name, history in self._histories.items()}

    def get_samples(self) -> dict[str, list[GuardSample]]:
        """Return the samples by guard, including every reading so far."""
        self._record_pending_readings(math.inf)
        return {name: history.get_samples() for name, history in self._histories.items()}

    def suspend(self) -> None:
        """Drop the pending readings, since they may belong to the next context."""
        self._pending.clear()
        self._last_reading_keys.clear()

    def add_snapshot(self, snapshot: MachineSnapshot, move_time: float, unix_time: float) -> None:
        """Record the knobs and guards in `snapshot`, taken at `unix_time`. A knob last moved at `move_time`."""
        if not all(name in snapshot.setpoints and name in snapshot.inputs for name in self._config.knobs):
            return
        row = [self._get_position(name, snapshot) for name in self._config.knobs]
        if not self._positions:
            self._positions.append(_Position(-math.inf, row))
        elif row != self._positions[-1].row:
            self._positions.append(_Position(move_time if move_time > self._positions[-1].time else snapshot.time, row))
        for name in self._histories.keys() & snapshot.measured.keys():
            self._queue_reading(name, snapshot, unix_time)
        self._record_pending_readings(snapshot.time - PAIRING_DELAY_SECONDS)

    def _get_position(self, name: str, snapshot: MachineSnapshot) -> float:
        """Return the setpoint of the knob `name`, which has no noise or delay, unless its supply is ramping itself."""
        setpoint = snapshot.setpoints[name]
        readback = snapshot.inputs[name]
        if self._config.knobs[name].ramp == "agent":
            return setpoint
        has_arrived = self._config.inputs[name].is_close(readback, setpoint, snapshot.input_noise.get(name, 0.0))
        return setpoint if has_arrived else readback

    def _queue_reading(self, name: str, snapshot: MachineSnapshot, unix_time: float) -> None:
        measurement = snapshot.measured[name]
        position = self._positions[-1]
        window = self._config.learned_guards[name].window
        rest_seconds = max(self._config.safety.settle, MIN_REST_SECONDS) + window
        is_settled = measurement.is_settled and snapshot.time >= position.time + rest_seconds
        key = measurement.acquisition_time, measurement.value, is_settled, snapshot.time // REPEAT_PERIOD_SECONDS
        is_usable = is_settled or measurement.acquisition_time > -math.inf
        # Without a permit there may be no beam; but a violation may be what removed the permit.
        is_usable &= not snapshot.permit_fault or self._is_violation(name, measurement)
        if is_usable and key != self._last_reading_keys.get(name):
            self._last_reading_keys[name] = key
            acquisition_time = snapshot.time if is_settled else min(measurement.acquisition_time, snapshot.time)
            measurement = measurement._replace(
                noise=measurement.noise if window and is_settled else 0.0,  # successive moving averages are correlated
                acquisition_time=acquisition_time - (0.0 if is_settled else window / 2),
                is_settled=is_settled,
            )
            self._pending.append(_PendingReading(name, measurement, position, snapshot.time, unix_time))

    def _is_violation(self, name: str, measurement: Measurement) -> bool:
        return self._config.constraints[name].compute_violation(measurement.value) > 0

    def _record_pending_readings(self, max_receipt_time: float) -> None:
        while self._pending and self._pending[0].receipt_time <= max_receipt_time:
            name, measurement, receipt_position, _, unix_time = self._pending.popleft()
            is_violation = self._is_violation(name, measurement)
            pairing_time = measurement.acquisition_time + ARRIVAL_SKEW_SECONDS * is_violation
            position = next((position for position in reversed(self._positions) if position.time <= pairing_time), None)
            if position is None:
                continue
            is_settled = measurement.is_settled and position is receipt_position
            if is_settled:
                self._settled_row = position.row
            elif position.row == self._settled_row and is_violation:
                position = receipt_position  # `acquisition_time` is only a lower bound
            sample = GuardSample(unix_time, position.row, measurement.value, measurement.noise, is_settled=is_settled)
            self.has_new_samples |= self._histories[name].add_reading(sample)
