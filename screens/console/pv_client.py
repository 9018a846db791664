"""The console's Channel Access client, whose monitors are shared by all open pages."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import aioca

from beamtwin.config import pvs
from beamtwin.config.pvs import PVSpec

HEARTBEAT_TIMEOUT_SECONDS = 3.0  # after this time without a heartbeat, the agent counts as unresponsive
RECONNECT_SECONDS = 1.0  # libca's own search interval backs off to minutes for a long-disconnected PV
PUT_TIMEOUT_SECONDS = 10.0
PENDING_ABORT_SECONDS = 600.0
ECA_PUTFAIL = 160  # libca's code for a put that the server refused
DATATYPES = {"enum": aioca.DBR_ENUM_STR, "text": aioca.DBR_CHAR_STR}


class ConsolePVClient:
    """Monitors the agent's PVs. `values` holds those that are connected, by full name.

    `on_change` is called with the name of each entry that changes.
    """

    def __init__(self, prefix: str, pv_specs: Mapping[str, PVSpec], on_change: Callable[[str], None]) -> None:
        self.pv_specs = pv_specs
        self._prefix = prefix
        self._on_change = on_change
        self.values: dict[str, Any] = {}
        self.heartbeat_pv = prefix + pvs.HEARTBEAT
        self._heartbeat_time = -math.inf
        self._heartbeat_event = asyncio.Event()
        self._monitors: list[Any] = []
        self._abort_pv = prefix + pvs.CommandName.ABORT
        self._abort_deadline = -math.inf

    @property
    def is_agent_alive(self) -> bool:
        return self.heartbeat_pv in self.values and time.monotonic() - self._heartbeat_time < HEARTBEAT_TIMEOUT_SECONDS

    async def run(self) -> None:
        """Maintain the monitors until cancelled. While the agent is down, only its heartbeat PV is searched for."""
        try:
            while True:
                self._start_monitor(self.heartbeat_pv)
                await self._wait_until(lambda: self.is_agent_alive, RECONNECT_SECONDS)
                if self.is_agent_alive:
                    if time.monotonic() < self._abort_deadline:
                        await aioca.caput(self._abort_pv, 1, timeout=HEARTBEAT_TIMEOUT_SECONDS, throw=False)
                    self._abort_deadline = -math.inf
                    for name in self.pv_specs.keys() - {self.heartbeat_pv}:
                        self._start_monitor(name)
                    while self.is_agent_alive:
                        await self._wait_until(lambda: not self.is_agent_alive, HEARTBEAT_TIMEOUT_SECONDS / 10)
                await self._close_monitors()
                for name in list(self.values):
                    del self.values[name]
                    self._on_change(name)
        finally:
            await self._close_monitors()

    async def _close_monitors(self) -> None:
        while self._monitors:
            self._monitors.pop().close()
        await asyncio.sleep(0)  # let monitors that were still connecting finish
        aioca.purge_channel_caches()

    async def _wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._heartbeat_event.clear()
                    await self._heartbeat_event.wait()

    def _start_monitor(self, name: str) -> None:
        datatype = DATATYPES.get(self.pv_specs[name].kind)
        monitor = aioca.camonitor(
            name,
            partial(self._handle_update, name),
            aioca.DBE_VALUE | aioca.DBE_ALARM | pvs.THROTTLED_EVENT_MASK,
            datatype=datatype,
            format=aioca.FORMAT_TIME,
            notify_disconnect=True,
        )
        self._monitors.append(monitor)

    def _handle_update(self, name: str, value: Any) -> None:
        if value.ok:
            self.values[name] = value
        else:
            self.values.pop(name, None)
        if name == self.heartbeat_pv:
            self._heartbeat_time = time.monotonic()
            self._heartbeat_event.set()
        self._on_change(name)

    async def put_value(self, name: str, value: float) -> str | None:
        """Put `value` to PV `name`, and return None or an error message (the agent's own, if it refused).

        While disconnected, only an abort is queued for the next connection.
        """
        if name == self._abort_pv and value and name not in self.values:
            # Otherwise a suspended agent that resumes would execute a buffered accept, but not the abort.
            self._abort_deadline = time.monotonic() + PENDING_ABORT_SECONDS
            return "There is no connection to the agent. The abort is sent as soon as there is one."
        if name not in self.values:
            return "There is no connection to the agent, so nothing was sent."
        result = await aioca.caput(name, value, wait=True, timeout=PUT_TIMEOUT_SECONDS, throw=False)
        if result.ok:
            return None
        if result.errorcode != ECA_PUTFAIL:
            return "The agent did not respond. The command may or may not have been executed."
        command = name.removeprefix(self._prefix).partition(":")[0]
        history = await aioca.caget(self._prefix + pvs.HISTORY, datatype=aioca.DBR_CHAR_STR, throw=False)
        match = re.search(rf"^\S+ \S+ \S+ (Refused {re.escape(command)}.*)", str(history), re.MULTILINE)
        return match[1] if match else "The agent refused the command."
