"""The freshness, update interval, noise, clock offset and deadband of one PV, learnt from its readings. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable

from beamtwin.config import signal_rules
from beamtwin.config.steady_state import is_after_move, is_constant, is_settled
from beamtwin.config.variables import TOLERANCE_SIGMAS

from .rest_samples import RestSamples

MAX_REORDERING_SECONDS = 1.0  # a monitor update may arrive after the reply to a later read
SCHEDULE_SPREAD = 0.1  # fraction of the update interval within which an update is on schedule


def is_outdated(timestamp: int, recorded_timestamp: int) -> bool:
    """Return whether a reading with `timestamp` was overtaken by one with `recorded_timestamp`, both in ns."""
    return 0 < recorded_timestamp - timestamp < MAX_REORDERING_SECONDS * 1e9


class SignalHistory:
    """The history of one PV since it connected. Times are monotonic seconds. `period` is that of a phase.

    An update is a new timestamp or value. Once a signal is known to be noisy, only a new value counts, so that a record
    that keeps processing a frozen or saturated value has stopped like one that no longer processes.
    """

    def __init__(self, period: float | None = None) -> None:
        self._period = period
        self.value = math.nan
        self.timestamp = 0  # the IOC's Unix time in ns
        self.connection_time = -math.inf  # of the first reading
        self.check_time = -math.inf  # when the IOC last confirmed `value`
        self.arrival_time = -math.inf  # of the last update; -inf until the PV is seen to update
        self.earliest_arrival_time = -math.inf  # earlier than `arrival_time` if only a read revealed the update
        self.acquisition_time = -math.inf  # when the last update was measured
        self.change_time = -math.inf  # as `acquisition_time`, for the last new value
        self.age_origin = -math.inf  # as `earliest_arrival_time`, but the first reading's timestamp is believed
        self.clock_offset: float | None = None  # timestamp - arrival time of the last update
        self.has_wrong_clock = False
        self.has_deadband = False  # a read has revealed a value that the monitor did not post
        self.is_frozen = False  # the record has processed since the last update, but with an unchanged value
        self.is_repeated = False  # the last update had the value of the one before
        self.updates = RestSamples(period)
        self.changes = RestSamples(period)
        self.update_count = 0
        self.rest_update_count = 0
        self._is_last_update_at_rest = False
        self._last_update_time = -math.inf  # on the IOC's clock, where it has one
        self._last_interval = math.inf
        self._last_freeze = (math.nan, 0)  # (value, `changes.sample_count`) when a freeze last outlasted `timeout`
        self._is_noisy: bool | None = None  # cached until the next update, as is `_timeout`
        self._timeout: float | None = None

    def add_reading(
        self, value: float, timestamp: int, now: float, lags: Iterable[float], is_polled: bool, segment_id: float | None
    ) -> bool:
        """Record a reading with `value` and `timestamp` that arrived at `now`, and return whether it is an update.

        `lags` are the ages of `timestamp` in s, by the local clock and then by any other that may be correct.
        `is_polled` marks the reply to a read, which does not show when the record processed. `segment_id` identifies
        the steady-state segment, and is None during a move.
        """
        previous_check_time = self.check_time
        is_changed = value != self.value and not (math.isnan(value) and math.isnan(self.value))
        # An IOC's clock may also step back, so an older reading is ignored only briefly.
        if is_outdated(timestamp, self.timestamp) and now < self.check_time + MAX_REORDERING_SECONDS:
            return False
        self.check_time = now
        if timestamp == self.timestamp and not is_changed:
            self.has_deadband &= is_polled  # the read had only overtaken the monitor
            return False
        is_new_timestamp = bool(timestamp) and timestamp != self.timestamp
        self.timestamp = timestamp
        self.value = value
        if previous_check_time == -math.inf:
            self.connection_time = now
            self.age_origin = now - max(next(iter(lags)), 0.0)
            return False
        if not is_changed and self._is_change_expected:
            if not self._has_become_noise_free(now):
                self.is_frozen = True
                return False
            self.changes = RestSamples(self._period)
        self.has_deadband |= is_polled and is_changed
        self._locate_update(previous_check_time if is_polled else now, now, lags if is_new_timestamp else ())
        update_time = timestamp / 1e9 if is_new_timestamp else now
        self._last_interval = update_time - self._last_update_time
        self._last_update_time = update_time
        self._is_last_update_at_rest = segment_id is not None
        self.update_count += 1
        self.rest_update_count += self._is_last_update_at_rest
        self.updates.add_event(update_time, value, segment_id)
        if is_changed:
            self.change_time = self.acquisition_time
            self.changes.add_event(update_time, value, segment_id)
        self.is_frozen = False
        self.is_repeated = not is_changed
        self._clear_statistics()
        return True

    @property
    def _is_change_expected(self) -> bool:
        return abs(self.value) > 0 and self.is_noisy  # many diagnostics are clipped at 0, or INVALID without beam

    def _has_become_noise_free(self, now: float) -> bool:
        """Record a freeze at `now`. Return whether the last one was at another value, with no noise in between."""
        if now <= self.arrival_time + self.timeout:
            return False
        value, sample_count = self._last_freeze
        self._last_freeze = self.value, self.changes.sample_count
        return value != self.value and sample_count == self.changes.sample_count

    def _locate_update(self, earliest: float, now: float, lags: Iterable[float]) -> None:
        """Set the times of an update that happened between `earliest` and `now`, and whose timestamp has `lags`."""
        self.earliest_arrival_time = self.acquisition_time = earliest
        self.arrival_time = now
        self.has_wrong_clock = False
        for index, lag in enumerate(lags):
            min_lag = min(lag, max(lag - (now - earliest), 0.0))
            is_plausible = signal_rules.is_plausible_lag(min_lag, self.update_interval)
            if index == 0:
                self.clock_offset = -min_lag
                self.has_wrong_clock = not is_plausible
                if earliest <= now - lag <= now:
                    self.earliest_arrival_time = self.arrival_time = self.acquisition_time = now - lag
            if is_plausible:
                self.acquisition_time = min(self.acquisition_time, now - lag)
                break
        self.age_origin = self.earliest_arrival_time

    def retract_update(self) -> None:
        """Reclassify the last update as caused by a move."""
        self.rest_update_count -= self._is_last_update_at_rest
        self._is_last_update_at_rest = False
        self.updates.retract_event()
        self.changes.retract_event()
        self._clear_statistics()

    def _clear_statistics(self) -> None:
        self._is_noisy = self._timeout = None

    @property
    def is_noisy(self) -> bool:
        if self._is_noisy is None:
            self._is_noisy = signal_rules.is_noisy(self.changes.intervals, self.changes.values)
        return self._is_noisy

    @property
    def noise(self) -> float:
        """The standard deviation at constant settings; 0 if unknown."""
        return signal_rules.estimate_noise(self.changes.values)

    @property
    def update_interval(self) -> float:
        """The recent time between updates at constant settings, in s; 0 if unknown."""
        return self.updates.last_interval

    @property
    def timeout(self) -> float:
        """The time in s without an update after which the signal has stopped; infinite if it may be silent."""
        if self._timeout is None:
            self._timeout = math.inf
            if self._is_change_expected:
                self._timeout = signal_rules.compute_timeout(self.changes.intervals)
            elif self.timestamp and signal_rules.is_periodic(intervals := self.updates.intervals, self.updates.values):
                self._timeout = signal_rules.compute_timeout(intervals)
        return self._timeout

    def is_near(self, value: float, is_exact: bool) -> bool:
        """Return whether the latest value equals `value` or, unless `is_exact`, is within its noise of it."""
        return self.value == value or (not is_exact and abs(self.value - value) <= TOLERANCE_SIGMAS * self.noise)

    def coincides_with(self, time: float) -> bool:
        """Return whether the last update arrived together with an event at `time`."""
        return bool(is_after_move(self.arrival_time, time) and is_after_move(time, self.earliest_arrival_time))

    def is_triggered_by(self, other: SignalHistory) -> bool:
        """Return whether the last update accompanied the last update or the last new value of `other`."""
        return any(
            time > -math.inf and is_after_move(self.arrival_time, time) and is_after_move(time, self.acquisition_time)
            for time in (other.acquisition_time, other.change_time)
        )

    @property
    def _is_on_schedule(self) -> bool:
        return abs(self._last_interval - self.update_interval) < SCHEDULE_SPREAD * self.update_interval

    def is_constant(self, now: float) -> bool:
        """Return whether the last reading is still current at `now`, because no further one is due."""
        due_interval = self.update_interval if self._is_on_schedule or self._is_last_update_at_rest else 0.0
        return not self.is_frozen and bool(is_constant(self.arrival_time, now, due_interval))

    def is_settled(
        self, move_time: float, cause_time: float, change_time: float, settle_seconds: float, now: float
    ) -> bool:
        """Return whether the last reading shows the beam at least `settle_seconds` after the move at `move_time`.

        `cause_time` is earlier than `move_time` if that move is only a readback's late report of a setpoint's change.
        `change_time` is when an input last changed at all, even within its tolerance.
        """
        held_seconds = self.check_time - self.arrival_time  # a record may scan faster than its device samples
        if self.is_frozen and held_seconds > (1 - SCHEDULE_SPREAD) * self.changes.last_interval:
            return False
        if is_settled(self.acquisition_time, move_time, settle_seconds):
            return True
        if self._is_on_schedule and self.arrival_time < move_time:
            return False
        # An earlier reading is valid only from a record that processes when its inputs change, and only once any later
        # reading would have arrived. A PV that has never updated at rest is assumed to be such a record.
        is_triggered = not self.rest_update_count or self.coincides_with(move_time) or self.coincides_with(change_time)
        latency = self.earliest_arrival_time - self.acquisition_time
        return bool(
            (self.coincides_with(cause_time) or (is_triggered and is_after_move(self.arrival_time, move_time)))
            and is_settled(now - latency, move_time, settle_seconds)
            and self.is_constant(now)
        )
