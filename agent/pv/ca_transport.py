"""The Channel Access transport, built on aioca."""

from __future__ import annotations

import asyncio
import ctypes
import logging
import os
from collections.abc import Callable
from typing import Any

import aioca
from aioca._catools import get_channel
from epicscorelibs.ca import cadef

from .ca_cache_bypass import ReadPathFinder, read_uncached
from .transport import (
    CONNECTION_TIMEOUT_SECONDS,
    DISCONNECTED,
    EPICS_EPOCH_SECONDS,
    NON_FLOAT_FAULT,
    UNRESPONSIVE,
    Reading,
    make_reading,
)

log = logging.getLogger(__name__)

GATEWAY_CLASS_NAME = "Not Supported by Gateway"  # the CA gateway's reply to DBR_CLASS_NAME
ECA_UNRESPTMO = 480  # libca's "virtual circuit unresponsive"


def _log_libca_exception(event: Any) -> None:
    """Log a libca exception `event`, except for disconnections, which the agent reports itself."""
    if event.stat not in (cadef.ECA_DISCONN, ECA_UNRESPTMO):
        log.warning(
            "Channel Access: %s (%s)",
            cadef.ca_message(event.stat),
            (event.ctx or b"").decode(errors="replace"),
        )


_EXCEPTION_HANDLER = cadef.exception_handler(_log_libca_exception)


def _convert_to_reading(value: Any) -> Reading:
    if not value.ok:
        fault_readings = {cadef.ECA_DISCONN: DISCONNECTED, cadef.ECA_TIMEOUT: UNRESPONSIVE}
        return fault_readings.get(value.errorcode) or UNRESPONSIVE._replace(
            fault=f"cannot be read ({cadef.ca_message(value.errorcode)})"
        )
    if not hasattr(value, "raw_stamp"):  # a DBR_CTRL read carries no timestamp
        limits = getattr(value, "lower_ctrl_limit", 0), getattr(value, "upper_ctrl_limit", 0)
        return make_reading(value, 0, value.severity, limits)
    seconds, nanoseconds = value.raw_stamp
    return make_reading(value, seconds * 10**9 + nanoseconds if seconds > EPICS_EPOCH_SECONDS else 0, value.severity)


def install_libca_exception_handler() -> None:
    """Send libca's exceptions to the log instead of stderr. Call inside a running event loop."""
    aioca.get_channel_infos()  # creates the CA context
    cadef.ca_add_exception_event(_EXCEPTION_HANDLER, ctypes.c_void_p())


async def _is_gateway(pv: str) -> bool:
    """Return whether a CA gateway serves `pv`. Raise `ConnectionError` if the server disconnects."""
    class_name = asyncio.create_task(aioca.caget(pv, datatype=aioca.DBR_CLASS_NAME, timeout=None, throw=False))
    try:
        # A server answers in order, so this read bounds the wait for one that ignores DBR_CLASS_NAME.
        await asyncio.sleep(0)
        value = await aioca.caget(pv, count=1, timeout=None, throw=False)
        if not value.ok and value.errorcode == cadef.ECA_DISCONN:
            raise ConnectionError(pv)
        return class_name.done() and str(class_name.result()) == GATEWAY_CLASS_NAME
    finally:
        class_name.cancel()


def _get_server(pv: str) -> str:
    """Return the "host:port" to which `pv` is connected."""
    return str(cadef.ca_host_name(get_channel(pv)))


class CATransport:
    """The `Transport` for Channel Access."""

    def __init__(self) -> None:
        # With the default of 30 s, predictions from a frozen IOC would appear valid for 35 s.
        os.environ["EPICS_CA_CONN_TMO"] = str(CONNECTION_TIMEOUT_SECONDS)
        install_libca_exception_handler()
        self._path_finder = ReadPathFinder(_is_gateway)
        self._unconfirmed_puts: set[str] = set()  # PVs whose last put may not have reached the server

    def monitor_pv(self, pv: str, callback: Callable[[Reading], None]) -> None:
        """Call `callback` with every update and disconnection of `pv`."""
        is_connected = False

        def on_update(value: Any) -> None:
            nonlocal is_connected
            if not value.ok:
                self._path_finder.discard_path(pv)
            elif not is_connected:
                self._path_finder.find_path(pv, _get_server(pv))  # so that the first read need not wait for the probe
            is_connected = value.ok
            callback(_convert_to_reading(value))

        aioca.camonitor(pv, on_update, format=aioca.FORMAT_TIME, all_updates=True, notify_disconnect=True)

    async def read_pv(self, pv: str, with_limits: bool, timeout: float) -> Reading:
        """Read `pv` from its IOC within `timeout` seconds, with drive limits and no timestamp if `with_limits`."""
        try:
            async with asyncio.timeout(timeout):
                return await self._read_from_ioc(pv, with_limits)
        except TimeoutError:
            return UNRESPONSIVE if get_channel(pv).connected() else DISCONNECTED

    async def _read_from_ioc(self, pv: str, with_limits: bool) -> Reading:
        await get_channel(pv).wait()
        path = await asyncio.shield(self._path_finder.find_path(pv, _get_server(pv)))
        if path.fault:
            return path.fault
        if not path.circuit:
            data_format = aioca.FORMAT_CTRL if with_limits else aioca.FORMAT_TIME
            return _convert_to_reading(await aioca.caget(pv, format=data_format, timeout=None, throw=False))
        if pv in self._unconfirmed_puts:  # a read on another circuit could overtake the put
            await aioca.caget(pv, timeout=None, throw=False)
            self._unconfirmed_puts.discard(pv)
        return await read_uncached(path.circuit, pv, with_limits)

    async def write_pv(self, pv: str, value: float, wait: bool, timeout: float) -> str | None:
        """Put `value` to `pv`, awaiting completion for `timeout` seconds if `wait`. Return the error or None."""
        if not get_channel(pv).connected():
            return f"{pv} {DISCONNECTED.fault}"
        try:
            async with asyncio.timeout(timeout):
                result = await aioca.caput(pv, float(value), wait=wait, timeout=None, throw=False)
        except TimeoutError:
            return f"{pv} did not complete the put in {timeout:g} s"
        if not wait:
            self._unconfirmed_puts.add(pv)
        return None if result.ok else str(result)

    def get_write_fault(self, pv: str) -> str | None:
        """Return the fault if `pv` is connected but lacks a floating-point type or write access, else None."""
        channel = get_channel(pv)
        if cadef.ca_state(channel) != cadef.cs_conn:
            return None
        if cadef.ca_field_type(channel) not in (aioca.DBR_DOUBLE, aioca.DBR_FLOAT):
            return NON_FLOAT_FAULT
        return None if cadef.ca_write_access(channel) else "gives this user and host no write access"

    def close(self) -> None:
        """Close all channels and subscriptions."""
        self._path_finder.close()
        aioca.purge_channel_caches()
