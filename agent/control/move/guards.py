"""Judge a guard's readings during a move: its limit, its freshness, and how far the ramp may go on them. No I/O.

Travel is the path length of a move, in multiples of `max_step` of the knob that moves furthest in each step.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from beamtwin.agent.snapshot import Measurement
from beamtwin.config import signal_rules
from beamtwin.config.schema import Config

MAX_TRAVEL_PER_READING = 0.2
MIN_TRAVEL_PER_READING = 0.02  # near a limit
LOOKAHEAD_FRACTION = 0.75  # of the travel at which the trend reaches the limit
TREND_SIGMAS = 4.0  # a smaller change between two readings is noise
# A violated guard may worsen by the smaller of this many noise sigmas and this fraction of its reading.
GUARD_MARGIN_SIGMAS = 5.0
MAX_GUARD_MARGIN_FRACTION = 0.25
SIGNIFICANCE_SIGMAS = 2.0
EXTRA_READING_COUNT = 3  # before a move ends within `SIGNIFICANCE_SIGMAS` of a limit
TIMEOUT_INTERVALS = 3.0
MAX_INTERVAL_SECONDS = 60.0  # a longer one is a pause, not a scan period
MIN_TIMEOUT_SECONDS = 12.0  # the slowest standard scan period is 10 s
SLOW_INTERVAL_SECONDS = 0.25  # a guard that updates less often is not credited with the step in progress
ORDERING_SECONDS = 0.03  # the uncertainty of an acquisition time relative to a snapshot
MAX_RESPONSE_SECONDS = 0.3  # from a put to a reading that it triggers
MIN_RESPONSE_COUNT = 3
MIN_RESPONSE_FRACTION = 0.75
MAX_SILENCE_SECONDS = 11.0  # after which no scanning record is still due
FAULT_DELAY_SECONDS = 1.0  # for the signal monitor to report a record that has exceeded its timeout


class KnobChange(NamedTuple):
    """The monotonic times between which a put changed a setpoint."""

    put_time: float
    completion_time: float  # a lower bound; equal to `put_time` unless the put was slow


class StaleReading(NamedTuple):
    """A guard's last reading in a move, and the travel since it."""

    acquisition_time: float
    travel: float
    has_timed_out: bool


class TravelLog:
    """The travel of one move over time."""

    def __init__(self) -> None:
        self.commanded = 0.0  # by the completed puts
        self.changes: dict[str, KnobChange] = {}  # the last of each knob
        self.change_counts: Counter[str] = Counter()
        self.motion_time = -math.inf  # the supplies are known to have moved after it
        self._times = [-math.inf]
        self._travels = [0.0]

    @property
    def actual(self) -> float:
        """The travel that the supplies had covered at the last sample."""
        return self._travels[-1]

    @property
    def last_change(self) -> KnobChange:
        return max(self.changes.values(), default=KnobChange(-math.inf, -math.inf))

    def add_travel(self, travel: float) -> None:
        """Record a step of `travel`."""
        self.commanded += travel

    def add_changes(self, names: Iterable[str], change: KnobChange) -> None:
        """Record that the last step made `change` to the knobs `names`."""
        for name in names:
            self.changes[name] = change
            self.change_counts[name] += 1

    def add_sample(self, time: float, lag: float) -> None:
        """Record that the supplies trail their setpoints by the travel `lag` at `time`."""
        if self.commanded - lag > self.actual:
            self._times.append(time)
            self._travels.append(self.commanded - lag)

    def get_travel(self, time: float) -> float:
        """Return the travel that the supplies had covered at `time`."""
        return self._travels[bisect_right(self._times, time) - 1]


class GuardMonitor:
    """The guard `name` during one move, which `log` describes. `baseline` is the worst reading that is tolerated."""

    def __init__(self, config: Config, name: str, baseline: Measurement, log: TravelLog, is_undo: bool) -> None:
        spec = config.outputs[name].measured
        assert spec
        self.name = name
        self._spec = spec
        self._bounds = config.constraints[name]
        self._settle_seconds = config.safety.settle
        self._baseline = baseline
        self._log = log
        self._is_undo = is_undo
        self._reading = baseline
        self._time = -math.inf  # of the last snapshot
        self._reading_time = -math.inf  # when a snapshot first held the last reading
        self._min_reading_gap = math.inf  # s, between two readings in this move; no scan period is longer
        self._has_new_reading = False
        self._was_scanning = False  # at the start of the move
        self._window_end_time = -math.inf  # until which a violated moving average includes earlier settings
        self._resume_time = -math.inf  # until which the first step waits for a reading of the start
        self._verified_travel = 0.0  # at the last reading that has entered the moving average
        self._pending_travels: deque[tuple[float, float]] = deque()  # (time at which it is verified, travel)
        self._trend: deque[tuple[float, float]] = deque(maxlen=2)  # (travel, value)
        self._slope = 0.0
        self._responses: dict[str, KnobChange] = {}  # each knob's last change that a reading followed promptly
        self._response_counts: Counter[str] = Counter()
        self._current_time = math.inf  # since which the readings have reflected the last put
        self.has_timed_out = False

    def start_move(self, reading: Measurement, now: float, previous: StaleReading | None) -> None:
        """Start at `reading` at the time `now`. If the `previous` move ended on the same one, its travel counts."""
        self._reading = reading
        self._time = self._reading_time = now
        self._was_scanning = now - reading.acquisition_time < _compute_stop_delay(reading)
        if self._bounds.compute_violation(reading.value):
            self._window_end_time = now + self._spec.window
        if not reading.is_settled:
            self._resume_time = now + min(1.2 * reading.update_interval, MIN_TIMEOUT_SECONDS)
            if previous and previous.acquisition_time == reading.acquisition_time:
                self.has_timed_out = previous.has_timed_out
                self._verified_travel = 0.0 if self._is_undo else -previous.travel
        self._trend.append((self._verified_travel, reading.value))

    @property
    def stale_reading(self) -> StaleReading:
        travel = 0.0 if self._is_undo else self._log.commanded - self._verified_travel
        return StaleReading(self._reading.acquisition_time, travel, self.has_timed_out)

    def add_reading(self, reading: Measurement, now: float) -> None:
        """Record the guard's `reading` in the snapshot at the time `now`."""
        log = self._log
        acquisition_time = min(reading.acquisition_time, now)
        is_new = reading.acquisition_time > self._reading.acquisition_time or acquisition_time == now
        is_recent = acquisition_time >= self._time - ORDERING_SECONDS
        if is_new:
            gap = acquisition_time - self._reading.acquisition_time
            self._min_reading_gap = min(self._min_reading_gap, gap if gap > 0 else math.inf)
        # The learnt interval may be unknown or outdated, so the time since the previous reading counts too.
        interval = acquisition_time - min(self._reading.acquisition_time, self._time)
        is_slow = max(reading.update_interval, interval) > SLOW_INTERVAL_SECONDS
        self._reading = reading
        self._time = now
        if is_new:
            self._has_new_reading = True
            self._reading_time = now
            self._resume_time = -math.inf
        self._count_responses(acquisition_time)
        if self._follows_last_put or self._is_quiescent or (is_new and is_recent and not is_slow):
            self._pending_travels.append((now + self._spec.window / 2, log.actual))
        elif is_new:
            self._pending_travels.append((now + self._spec.window / 2, log.get_travel(acquisition_time)))
        while self._pending_travels and self._pending_travels[0][0] <= now:
            self._verified_travel = max(self._verified_travel, self._pending_travels.popleft()[1])
        self._update_trend()
        # A late reading of the start is not the undo's effect.
        if self._is_undo and (not self._verified_travel or now < self._window_end_time):
            worst_value = max(self._baseline.value, reading.value, key=self._bounds.compute_violation)
            self._baseline = self._baseline._replace(value=worst_value)

    def find_violation(self) -> str | None:
        """Return the reason that the last reading must stop the ramp, or None."""
        if self._bounds.compute_violation(self._reading.value) <= self._max_violation:
            return None
        relation = "further outside" if self._max_violation else "outside"
        return (
            f"{self.name} went from {self._baseline.value:.4g} to {self._reading.value:.4g}, {relation} its constraint"
        )

    @property
    def max_travel(self) -> float:
        """The travel that one reading allows: less than usual if the trend would cross the limit within it."""
        if not self._slope:
            return MAX_TRAVEL_PER_READING
        travel_to_limit = self._get_margin(self._slope) / abs(self._slope)
        return min(max(LOOKAHEAD_FRACTION * travel_to_limit, MIN_TRAVEL_PER_READING), MAX_TRAVEL_PER_READING)

    @property
    def remaining_travel(self) -> float:
        """The travel that the ramp may add before the next reading."""
        if self._time < self._resume_time:
            return 0.0
        return self._verified_travel + self.max_travel - self._log.commanded

    def has_confirmed_move(self, arrival_time: float) -> bool:
        """Return whether the guard's value reflects only the settings that the supplies reached at `arrival_time`."""
        reading = self._reading
        settle_time = arrival_time + self._settle_seconds
        is_current = (reading.is_settled and self._follows_last_put) or self._is_quiescent
        if not is_current and self._time >= max(settle_time, self._reading_time + MAX_RESPONSE_SECONDS):
            is_current = bool(self._list_triggers())  # the last puts moved only knobs that do not process the record
        if is_current:
            self._current_time = min(self._current_time, self._time)
        is_marginal = min(self._get_margin(1), self._get_margin(-1)) < SIGNIFICANCE_SIGMAS * reading.noise
        extra_seconds = EXTRA_READING_COUNT * min(reading.update_interval, MIN_TIMEOUT_SECONDS) * is_marginal
        return self._time >= max(settle_time, self._current_time) + self._spec.window + extra_seconds

    def reset_confirmation(self) -> None:
        """Make `has_confirmed_move` wait for a new reading."""
        self._current_time = math.inf

    def check_timeout(self, wait_start_time: float, is_confirming: bool) -> str | None:
        """Return the reason to end a wait that began at `wait_start_time`, or None.

        The wait is for `has_confirmed_move` if `is_confirming`, and otherwise for `remaining_travel`.
        """
        if is_confirming and self._current_time < math.inf:
            return None
        timeout = max(TIMEOUT_INTERVALS * min(self._reading.update_interval, MAX_INTERVAL_SECONDS), MIN_TIMEOUT_SECONDS)
        timeout += self._settle_seconds + self._spec.window / 2
        pv_names = " or ".join(self._spec.sources)
        if self._time > max(wait_start_time, self._reading_time) + timeout:
            self.has_timed_out = True
            return (
                f"the guard {self.name} has had no new reading from {pv_names} for {timeout:.3g} s; check its record, "
                "or add `static: true` under `measured` if it never processes"
            )
        if is_confirming and self._time > wait_start_time + 2 * timeout:
            return f"the guard {self.name} has had no settled reading from {pv_names} for {2 * timeout:.3g} s"
        return None

    def _get_margin(self, direction: float) -> float:
        """Return the change of the value, in the sign of `direction`, that would stop the ramp."""
        bound = self._bounds.max if direction > 0 else self._bounds.min
        if bound is None:
            return math.inf
        return math.copysign(1, direction) * (bound - self._reading.value) + self._max_violation

    @property
    def _max_violation(self) -> float:
        value, noise, *_ = self._baseline
        violation = self._bounds.compute_violation(value)
        return violation and violation + min(GUARD_MARGIN_SIGMAS * noise, MAX_GUARD_MARGIN_FRACTION * abs(value))

    @property
    def _follows_last_put(self) -> bool:
        """Whether the last reading is newer than the last put, and stays valid while the supplies arrive."""
        reading = self._reading
        change = self._log.last_change
        # A passive record may process at the start of a slow put, and then not again.
        change_time = change.completion_time if reading.update_interval else change.put_time
        is_newer = self._reading_time > change.put_time and reading.acquisition_time >= change_time - ORDERING_SECONDS
        return (is_newer and reading.is_settled) or any(
            self._log.changes[name] == change for name in self._list_triggers()
        )

    @property
    def _is_quiescent(self) -> bool:
        """Whether the record processed until the supplies' last motion, and is silent for too long to be scanning.

        Such a record is passive, so its last reading is current, whatever its timestamp and the readbacks' delay.
        """
        reading = self._reading
        if self._was_scanning or not self._has_new_reading or self._reading_time <= self._log.motion_time:
            return False
        min_silence = _compute_stop_delay(reading) or min(
            TIMEOUT_INTERVALS * self._min_reading_gap + MAX_RESPONSE_SECONDS, MAX_SILENCE_SECONDS
        )
        latency = self._reading_time - reading.acquisition_time  # or else the IOC's clock is behind
        silence = self._time - max(self._reading_time, self._log.last_change.completion_time)
        return silence > max(min_silence, latency + MAX_RESPONSE_SECONDS)

    def _count_responses(self, acquisition_time: float) -> None:
        for name, change in self._log.changes.items():
            is_prompt = any(-ORDERING_SECONDS <= acquisition_time - time <= MAX_RESPONSE_SECONDS for time in change)
            if is_prompt and self._reading_time > change.put_time and self._responses.get(name) != change:
                self._responses[name] = change
                self._response_counts[name] += 1

    def _list_triggers(self) -> list[str]:
        """Return the knobs whose changes, including the last one, have processed the guard's passive record."""
        return [
            name
            for name, change in self._responses.items()
            if change == self._log.changes[name]
            and not self._reading.update_interval
            and self._response_counts[name]
            >= max(MIN_RESPONSE_COUNT, MIN_RESPONSE_FRACTION * self._log.change_counts[name])
        ]

    def _update_trend(self) -> None:
        """Update the slope of the value over the travel, between readings that are sufficiently far apart."""
        sample = self._verified_travel, self._reading.value
        if sample[0] - self._trend[-1][0] >= MIN_TRAVEL_PER_READING / 2:
            self._trend.append(sample)
        elif sample[0] == self._trend[-1][0]:
            self._trend[-1] = sample
        (first_travel, first_value), (last_travel, last_value) = self._trend[0], self._trend[-1]
        is_significant = abs(last_value - first_value) > TREND_SIGMAS * self._reading.noise
        self._slope = (last_value - first_value) / (last_travel - first_travel) if is_significant else 0.0


def _compute_stop_delay(reading: Measurement) -> float:
    """Return the silence in s after which a scanning record with `reading` is a fault; 0 if its interval is unknown."""
    return reading.update_interval and signal_rules.compute_timeout([reading.update_interval]) + FAULT_DELAY_SECONDS


def is_violation_reduced(config: Config, name: str, start: Measurement, end: Measurement) -> bool:
    """Return whether the guard `name` is nearer to its constraint at `end` than at `start`, by more than its noise."""
    compute_violation = config.constraints[name].compute_violation
    return compute_violation(start.value) - compute_violation(end.value) > SIGNIFICANCE_SIGMAS * start.noise
