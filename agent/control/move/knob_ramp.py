"""Track one knob's writes during a move, and check its readings against them. No I/O."""

from __future__ import annotations

import math
from dataclasses import replace

from beamtwin.agent.control.knob_bounds import (
    UNBOUNDED,
    Interval,
    KnobState,
    clip_to_interval,
    get_readback_timeout,
    intersect_intervals,
    is_same_setpoint,
)
from beamtwin.agent.snapshot import MachineSnapshot

from .guards import ORDERING_SECONDS
from .rounding import RoundingModel

MAX_READBACK_LAG_SECONDS = 1.0  # the ramp waits for a readback that lags by more
MAX_RINGING_FRACTION = 0.1  # allowed overshoot at either end, relative to the move
MAX_ROUNDING_DELAY_SECONDS = 0.25  # after a put completes; a later change is another client's put


class KnobRamp:
    """The state of one knob during a move."""

    def __init__(self, name: str, knob: KnobState) -> None:
        self.name = name
        self.knob = knob
        self._spec = knob.spec
        self.position = knob.setpoint  # the position of the last successful put
        self.stored_position = knob.setpoint  # `position`, as the record rounded it
        self.unconfirmed_position: float | None = None  # of a put that is pending or failed, and may take effect
        self.arrival_deadline = math.inf  # for a self-ramping supply
        self.lag = 0.0  # the distance by which the supply is known to trail `stored_position`
        self.rounding = RoundingModel(knob.setpoint, knob.tune.max_resolution)
        self._commanded_range = knob.setpoint, knob.setpoint
        self._direction = 0.0  # of the last put
        self._expected_echoes = [knob.setpoint]  # the setpoint monitor's last value, then the puts not yet echoed
        self._deferred_echoes: list[float] = []  # received during a put, before its stored value was known
        self._was_read_unrounded = False  # while the put was pending
        self._pending_roundings: list[float] = []  # the position that was read then, if rounding explains it
        self._unexplained_position: float | None = None  # read directly after the last put, and not its rounding
        self._rounding_deadline = -math.inf  # until which the record may still round the last put
        self._is_provisional = False  # that deadline has not passed
        self._readback = knob.readback
        self._readback_time = -math.inf  # of its last change
        self._lag_time = -math.inf  # of its last change that left it behind the setpoint

    @property
    def current_knob(self) -> KnobState:
        return replace(self.knob, setpoint=self.stored_position)

    @property
    def observed_position(self) -> float:
        """`stored_position`, unless the record discarded or altered the last put."""
        return self.stored_position if self._unexplained_position is None else self._unexplained_position

    @property
    def possible_setpoints(self) -> list[float]:
        positions = [self.observed_position]
        if self.unconfirmed_position is not None:
            positions += [self.unconfirmed_position, *self._pending_roundings]
        return [self.knob.wrap_position(position) for position in positions]

    @property
    def is_self_ramping(self) -> bool:
        """Whether the supply may still be ramping by itself."""
        return self.arrival_deadline < math.inf

    def limit_position(self, position: float, *intervals: Interval) -> float:
        """Return the position nearest to `position` that the record stores within `intervals` and the knob's limits."""
        bounds = intersect_intervals(self.stored_position, self.knob.hard_bounds, *intervals)
        return self.rounding.limit_put(position, bounds)

    def begin_put(self, position: float, snapshot: MachineSnapshot) -> None:
        """Record that `position` is about to be written, just after `snapshot`."""
        self.unconfirmed_position = position
        self._direction = math.copysign(1, position - self.position)
        self._was_read_unrounded = False
        self._pending_roundings = []
        self._expect_position(position)
        if self.knob.tune.ramp == "device":
            self.arrival_deadline = snapshot.time + self.get_readback_timeout(snapshot)

    def complete_put(self, setpoint: float | None, now: float) -> list[float]:
        """Record that the put completed at about `now`, and that the record then held `setpoint`, if it was read.

        Return the values that another client has put in the meantime.
        """
        assert self.unconfirmed_position is not None
        previous_position = self.stored_position
        self.position = self.stored_position = self.unconfirmed_position
        self.unconfirmed_position = None
        self.rounding.add_sample(self.position, 0.0)
        self._unexplained_position = None
        if setpoint is not None and not self._adopt_setpoint(setpoint, is_delayed=self._was_read_unrounded):
            # The ramp stops at its next read. An undo must remain possible if the record discarded or altered the put.
            position = self._unwrap_value(setpoint)
            is_altered = not self._was_read_unrounded and abs(position - self.position) <= self.rounding.max_error
            if is_altered or is_same_setpoint(self._spec, setpoint, previous_position):
                self._unexplained_position = position
        self._is_provisional = self.stored_position in (self.position, previous_position)
        self._rounding_deadline = now + MAX_ROUNDING_DELAY_SECONDS
        deferred_echoes = self._deferred_echoes
        self._deferred_echoes = []
        return [echo for echo in deferred_echoes if not self.consume_echo(echo)]

    def consume_echo(self, setpoint: float) -> bool:
        """Return whether the monitored `setpoint` may echo one of this ramp's puts, and drop the older puts."""
        for index, position in enumerate(self._expected_echoes):
            if is_same_setpoint(self._spec, setpoint, position):
                del self._expected_echoes[:index]
                return True
        if self._is_near_unconfirmed_position(setpoint):
            self._deferred_echoes.append(setpoint)
            return True
        return self._is_provisional and self._adopt_setpoint(setpoint, is_delayed=True)

    def check_setpoint(self, snapshot: MachineSnapshot) -> bool:
        """Return whether this ramp's puts explain the setpoint in `snapshot`, and record any rounding."""
        setpoint = snapshot.setpoints.get(self.name, math.nan)
        is_expected = is_same_setpoint(self._spec, setpoint, self.stored_position)
        if self.unconfirmed_position is not None:
            position = self._unwrap_value(setpoint)
            if is_same_setpoint(self._spec, setpoint, self.unconfirmed_position):
                self._was_read_unrounded = True
            elif self.rounding.is_rounding(self.unconfirmed_position, position, self._was_read_unrounded):
                self._pending_roundings = [position]
            return is_expected or self._is_near_unconfirmed_position(setpoint)
        is_expected = is_expected or (self._is_provisional and self._adopt_setpoint(setpoint, is_delayed=True))
        if is_expected:
            self._unexplained_position = None
        self._is_provisional &= snapshot.time < self._rounding_deadline
        return is_expected

    def track_readback(self, snapshot: MachineSnapshot) -> None:
        """Update `lag` and `arrival_deadline` from the readback in `snapshot`."""
        readback = snapshot.inputs[self.name]
        lag = max(self._direction * self._spec.compute_difference(self.stored_position, readback), 0.0)
        if self.has_arrived(snapshot):
            self.arrival_deadline = math.inf
            lag = 0.0
        if readback != self._readback:
            self._readback = readback
            self._readback_time = snapshot.time
            self._lag_time = snapshot.time if lag else self._lag_time
        elif not self.is_self_ramping:  # a readback that is slow or coarse says nothing about later puts
            lag = min(lag, self.lag) if snapshot.time < self._readback_time + MAX_READBACK_LAG_SECONDS else 0.0
        self.lag = lag

    def get_motion_time(self, put_time: float, snapshot: MachineSnapshot) -> float:
        """Return the last time after which the supply has moved, given the `put_time` of its setpoint's last change."""
        if self._readback_time <= put_time and self.has_arrived(snapshot):  # that change was below its resolution
            return self._readback_time - ORDERING_SECONDS
        return max(put_time, self._lag_time - ORDERING_SECONDS)

    def get_readback_timeout(self, snapshot: MachineSnapshot) -> float:
        """Return the seconds to wait for the readback, given its update interval in `snapshot`."""
        return get_readback_timeout(self.name, self.knob.tune, snapshot)

    def get_occupied_interval(self, snapshot: MachineSnapshot) -> Interval:
        """Return the interval between the setpoint and, unless it has arrived, the readback in `snapshot`."""
        readback = self.stored_position if self.has_arrived(snapshot) else snapshot.inputs[self.name]
        return min(readback, self.stored_position), max(readback, self.stored_position)

    def has_arrived(self, snapshot: MachineSnapshot) -> bool:
        """Return whether the readback in `snapshot` matches the last successful put."""
        difference = self._spec.compute_difference(snapshot.inputs.get(self.name, math.nan), self.stored_position)
        return abs(difference) <= self._get_tolerance(snapshot)

    def is_lagging(self, snapshot: MachineSnapshot, speed: float) -> bool:
        """Return whether the readback lags by more than `speed` (knob units per second) explains.

        A readback that leads does not count, so that an undo can return to a stuck readback.
        """
        difference = self._spec.compute_difference(self.stored_position, snapshot.inputs[self.name])
        lag = difference * math.copysign(1, speed) if speed else abs(difference)
        return lag > self._get_tolerance(snapshot) + abs(speed) * MAX_READBACK_LAG_SECONDS

    def is_readback_out_of_range(self, snapshot: MachineSnapshot) -> bool:
        """Return whether the readback is outside the range that this move's puts explain, as after a supply trip."""
        low, high = self._commanded_range
        start_readback = self._unwrap_value(self.knob.readback)
        margin = 2 * self._get_tolerance(snapshot) + MAX_RINGING_FRACTION * (high - low)
        if self.unconfirmed_position is not None:  # its stored value is not known yet
            margin += self.rounding.max_error
        return (
            not min(low, start_readback) - margin
            <= self._unwrap_value(snapshot.inputs[self.name])
            <= max(high, start_readback) + margin
        )

    def is_within_drive_limits(self, snapshot: MachineSnapshot, position: float) -> bool:
        """Return whether `position` is within the drive limits in `snapshot`."""
        value = self.knob.wrap_position(position)
        return clip_to_interval(value, snapshot.drive_limits.get(self.name, UNBOUNDED)) == value

    def get_halt_position(self, snapshot: MachineSnapshot) -> float | None:
        """Return the readback position, at which a put halts the supply; None if that is unnecessary or not allowed."""
        if self.name in snapshot.faults or not self.check_setpoint(snapshot) or self.has_arrived(snapshot):
            return None
        position = clip_to_interval(self._unwrap_value(snapshot.inputs[self.name]), self._commanded_range)
        return position if self.is_within_drive_limits(snapshot, position) else None

    def _adopt_setpoint(self, setpoint: float, is_delayed: bool) -> bool:
        """Take `setpoint` as the stored value of the last put, if that is plausible. Return whether it is."""
        is_exact = is_same_setpoint(self._spec, setpoint, self.position)
        position = self._unwrap_value(setpoint)
        if not is_exact and not self.rounding.is_rounding(self.position, position, is_delayed):
            return False
        self.stored_position = self.position if is_exact else position
        self.rounding.replace_sample(position, self.stored_position - self.position)
        if not is_exact:
            self._is_provisional = False
            self._expect_position(position)
        return True

    def _expect_position(self, position: float) -> None:
        self._commanded_range = min(self._commanded_range[0], position), max(self._commanded_range[1], position)
        self._expected_echoes.append(position)

    def _is_near_unconfirmed_position(self, setpoint: float) -> bool:
        return (
            self.unconfirmed_position is not None
            and abs(self._spec.compute_difference(setpoint, self.unconfirmed_position)) <= self.rounding.max_error
        )

    def _get_tolerance(self, snapshot: MachineSnapshot) -> float:
        return self._spec.get_tolerance(self.stored_position, snapshot.input_noise.get(self.name, 0.0))

    def _unwrap_value(self, value: float) -> float:
        return self.position + self._spec.compute_difference(value, self.position) if self._spec.period else value
