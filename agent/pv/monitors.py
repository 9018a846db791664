"""Queue and dispatch PV monitor updates. Updates are dropped only when a queue overflows."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from .client import PVClient
from .machine_state import MachineState
from .signal_history import is_outdated
from .transport import Reading

MAX_QUEUE_LENGTH = 32  # updates per PV; on overflow the oldest are dropped


class MonitorDispatcher:
    """Applies one queued update per PV in each event loop iteration, then calls `on_change(pvs, arrival_time)`."""

    def __init__(self, client: PVClient, machine: MachineState, on_change: Callable[[list[str], float], None]) -> None:
        self._machine = machine
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._queues: dict[str, deque[Reading]] = {}
        self._arrival_time = 0.0
        self._polled_timestamps: dict[str, int] = {}  # of the latest readings that came from a read
        for pv in machine.latest_readings:
            client.monitor_pv(pv, partial(self._queue_update, pv))

    def dispatch_polled_reading(self, pv: str, reading: Reading) -> None:
        """Apply `reading` of `pv`, which its monitor did not post, unless an update is queued."""
        if pv not in self._queues:
            self._polled_timestamps[pv] = reading.timestamp
            self._machine.update_reading(pv, reading, is_polled=bool(reading.timestamp))
            self._on_change([pv], time.perf_counter())

    def _queue_update(self, pv: str, reading: Reading) -> None:
        if pv in self._polled_timestamps:
            if is_outdated(reading.timestamp, self._polled_timestamps[pv]):
                return
            del self._polled_timestamps[pv]
        if not self._queues:
            self._arrival_time = time.perf_counter()
            self._loop.call_soon(self._dispatch_updates)
        self._queues.setdefault(pv, deque(maxlen=MAX_QUEUE_LENGTH)).append(reading)

    def _dispatch_updates(self) -> None:
        changed_pvs = list(self._queues)
        for pv in changed_pvs:
            self._machine.update_reading(pv, self._queues[pv].popleft())
            if not self._queues[pv]:
                del self._queues[pv]
        if self._queues:
            self._loop.call_soon(self._dispatch_updates)
        self._on_change(changed_pvs, self._arrival_time)
