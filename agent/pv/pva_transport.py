"""The PV Access transport, built on p4p."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from p4p.client.asyncio import Context, Disconnected, RemoteError

from .transport import (
    CONNECTION_TIMEOUT_SECONDS,
    DISCONNECTED,
    NON_FLOAT_FAULT,
    UNRESPONSIVE,
    Reading,
    make_reading,
)


def _convert_to_reading(update: Any) -> Reading:
    if isinstance(update, Disconnected):
        return DISCONNECTED
    if isinstance(update, Exception):
        return UNRESPONSIVE._replace(fault=f"cannot be read ({update})")
    value = update.get("value.index", update.get("value"))
    sizes = [dimension["size"] for dimension in update.get("dimension") or ()]  # NTNDArray: fastest-varying axis first
    if sizes and np.size(value) == math.prod(sizes):
        value = np.reshape(value, sizes[::-1])
    timestamp = update.get("timeStamp.secondsPastEpoch", 0) * 10**9 + update.get("timeStamp.nanoseconds", 0)
    limits = update.get("control.limitLow", 0), update.get("control.limitHigh", 0)
    return make_reading(value, timestamp, update.get("alarm.severity", 0), limits)


class PVATransport:
    """The `Transport` for PV Access."""

    def __init__(self) -> None:
        self._context = Context(
            "pva", conf={"EPICS_PVA_CONN_TMO": str(2 * CONNECTION_TIMEOUT_SECONDS)}, useenv=True, nt=False
        )
        self._monitors: list[Any] = []
        self._connected: dict[str, bool] = {}
        self._non_float_pvs: set[str] = set()

    def monitor_pv(self, pv: str, callback: Callable[[Reading], None]) -> None:
        """Call `callback` with every update and disconnection of `pv`."""

        async def on_update(update: Any) -> None:
            self._connected[pv] = not isinstance(update, Exception)
            callback(_convert_to_reading(update))

        self._monitors.append(self._context.monitor(pv, on_update, "record[queueSize=16]", notify_disconnect=True))

    async def read_pv(self, pv: str, with_limits: bool, timeout: float) -> Reading:
        """Read `pv` within `timeout` seconds. The drive limits are included regardless of `with_limits`."""
        try:
            async with asyncio.timeout(timeout):
                update = await self._context.get(pv)
        except TimeoutError:
            return UNRESPONSIVE if self._connected.get(pv) else DISCONNECTED
        except (Disconnected, RemoteError) as error:
            return _convert_to_reading(error)
        if isinstance(update.get("value"), float):
            self._non_float_pvs.discard(pv)
        else:
            self._non_float_pvs.add(pv)
        return _convert_to_reading(update)

    async def write_pv(self, pv: str, value: float, wait: bool, timeout: float) -> str | None:
        """Put `value` to `pv`, awaiting completion for `timeout` seconds if `wait`. Return the error or None."""
        if not self._connected.get(pv):
            return f"{pv} {DISCONNECTED.fault}"
        try:
            async with asyncio.timeout(timeout):
                await self._context.put(pv, value, wait=wait, get=False)
        except TimeoutError:
            return f"{pv} did not complete the put in {timeout:g} s"
        except (Disconnected, RemoteError, TypeError, ValueError) as error:
            return f"{pv}: {str(error) or type(error).__name__}"
        return None

    def get_write_fault(self, pv: str) -> str | None:
        """Return the fault if `pv` is not floating-point. PVA hides access rights, so a denied put stops the ramp."""
        return NON_FLOAT_FAULT if pv in self._non_float_pvs else None

    def close(self) -> None:
        """Close all subscriptions and the context."""
        for monitor in self._monitors:
            monitor.close()
        self._context.close()
