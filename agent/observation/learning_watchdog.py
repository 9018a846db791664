"""Detect a calibration that cannot learn, and name the cause. No I/O."""

from __future__ import annotations

import math

from beamtwin.agent.snapshot import Measurement

from .diagnostic import Diagnostic

OBSERVATION_TIMEOUT_SECONDS = 15.0  # in addition to `MAX_MISSED_OBSERVATIONS`
MAX_MISSED_OBSERVATIONS = 3
CONNECTION_TIMEOUT_SECONDS = 600.0  # from the start, for a diagnostic whose IOC starts after the agent
MIN_STEADY_SECONDS = 3.0  # after a diagnostic's response time; a shorter segment may have no observation
FAILURE_TIMEOUT_SECONDS = 7.0  # allows for one retry of a fit, or one restart of the worker
FIT_TIMEOUT_SECONDS = 60.0  # allows for the worker's start on a busy host


class ObservationWatchdog:
    """The timer of the observations of one `diagnostic`. Times are monotonic seconds."""

    def __init__(self, diagnostic: Diagnostic, now: float) -> None:
        self._diagnostic = diagnostic
        self._start_time = now  # since when an observation has been due
        self._value = math.nan
        self._change_time = now
        self._update_interval = 0.0

    def restart_timer(self, now: float) -> None:
        """Record that no observation is due at `now`, as without a permit or during a ramp."""
        self._start_time = now

    def check_observations(
        self, now: float, measurement: Measurement | str, observation_time: float, segment_seconds: float
    ) -> str | None:
        """Return the reason that an observation is overdue, or None.

        `measurement` is the present one, or the reason that it is unusable. `observation_time` is that of the last
        observation, and `segment_seconds` is how long the inputs have been at rest.
        """
        is_steady = segment_seconds > self._diagnostic.response_seconds + self._update_interval + MIN_STEADY_SECONDS
        self._start_time = max(self._start_time, observation_time)
        if isinstance(measurement, str):
            cause = measurement
        else:
            self._update_interval = measurement.update_interval
            if measurement.value != self._value:
                self._value = measurement.value
                self._change_time = now
            if is_steady and observation_time >= self._change_time - self._diagnostic.response_seconds - 1:
                self.restart_timer(now)  # a constant reading is observed only once
            cause = "its readings never count as settled" if is_steady else "the inputs do not come to rest"
        period = self._diagnostic.response_seconds + self._update_interval
        if now - self._start_time < OBSERVATION_TIMEOUT_SECONDS + MAX_MISSED_OBSERVATIONS * period:
            return None
        return f"the calibration has no new observation of {self._diagnostic.name}, because {cause}"


class FitWatchdog:
    """The timers of the calibration's fits. Times are monotonic seconds."""

    def __init__(self, now: float) -> None:
        self._healthy_time = now
        self._progress_time = now
        self._update_count = 0

    def check_fits(self, now: float, error_message: str | None, is_pending: bool, update_count: int) -> str | None:
        """Return the reason that observations are not being fitted, or None.

        `error_message` is set while fits fail. `update_count` increases with each installed calibration.
        """
        if not error_message:
            self._healthy_time = now
        if not is_pending or update_count != self._update_count:
            self._progress_time = now
        self._update_count = update_count
        if now - self._healthy_time > FAILURE_TIMEOUT_SECONDS:
            return f"the calibration cannot be fitted: {error_message}"
        if now - self._progress_time > FIT_TIMEOUT_SECONDS:
            return f"the worker process has finished no calibration fit in {FIT_TIMEOUT_SECONDS:g} s"
        return None
