"""The `Reading` type and the interface that each EPICS protocol implements."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from beamtwin.config.measurements import INVALID_SEVERITY

EPICS_EPOCH_SECONDS = 631_152_000  # Unix time; the timestamp of a record that has never processed
READ_TIMEOUT_SECONDS = 1.0
WRITE_TIMEOUT_SECONDS = 2.0
# Idle time before a connection is probed. Channel Access waits 5 s more before it declares an IOC unresponsive.
CONNECTION_TIMEOUT_SECONDS = 2.0


class Reading(NamedTuple):
    """A PV's value and timestamp, or the fault that makes it unusable."""

    value: Any  # a float or an array; a string has `fault` set, since only a context PV may hold one
    timestamp: int = 0  # the IOC's Unix time in ns; 0 if unknown
    fault: str | None = None  # a predicate that follows the PV's name, such as "is disconnected"
    drive_limits: tuple[float, float] | None = None


DISCONNECTED = Reading(math.nan, fault="is disconnected")
NON_FLOAT_FAULT = "is not floating-point, which a ramp requires of a setpoint"
UNRESPONSIVE = Reading(math.nan, fault="does not answer")


def make_reading(value: Any, timestamp: int, severity: int, limits: tuple[float, float] = (0, 0)) -> Reading:
    """Return a validated reading from a raw `value`, `timestamp` (Unix ns), alarm `severity` and drive `limits`."""
    if severity >= INVALID_SEVERITY:
        return Reading(math.nan, timestamp, "is INVALID")
    try:
        if isinstance(value, np.ndarray) and value.size != 1:
            value = np.asarray(value, dtype=np.float64)
            is_finite = bool(np.isfinite(value).any())  # a shot without beam is NaN
        else:
            value = float(value.item() if isinstance(value, np.ndarray) else value)
            is_finite = math.isfinite(value)
    except (TypeError, ValueError):
        return Reading(str(value) if isinstance(value, str) else math.nan, timestamp, "is not a number")
    if not is_finite:
        return Reading(math.nan, timestamp, "is empty or not finite")
    return Reading(value, timestamp, None, limits if limits[0] < limits[1] else None)


class Transport(Protocol):
    """The client of one EPICS protocol. Machine faults are returned, never raised."""

    def monitor_pv(self, pv: str, callback: Callable[[Reading], None]) -> None:
        """Call `callback` with every update and disconnection of `pv`."""

    async def read_pv(self, pv: str, with_limits: bool, timeout: float) -> Reading:
        """Read `pv` from its IOC, never a cache, within `timeout` seconds, with drive limits if `with_limits`."""

    async def write_pv(self, pv: str, value: float, wait: bool, timeout: float) -> str | None:
        """Put `value` to `pv`, awaiting completion for `timeout` seconds if `wait`. Return the error or None.

        A put is never queued for a later reconnection.
        """

    def get_write_fault(self, pv: str) -> str | None:
        """Return the reason that the connected `pv` cannot be ramped, or None."""

    def close(self) -> None:
        """Close all connections and subscriptions."""
