"""An asynchronous task with rate limiting and request coalescing."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress


class ThrottledTask:
    """Runs `callback` `delay` seconds after a request, at up to `max_rate` Hz. Pending requests are coalesced."""

    def __init__(self, callback: Callable[[], Awaitable[None]], max_rate: float = math.inf, delay: float = 0.0) -> None:
        self._period = 1 / max_rate
        self._callback = callback
        self._delay = delay
        self._requested = asyncio.Event()
        self._waiters: list[asyncio.Future[None]] = []
        self._is_busy = False

    def request_run(self) -> None:
        """Schedule one run of the callback."""
        self._requested.set()

    async def wait_until_done(self) -> None:
        """Wait until all requests made before this call have been served."""
        if self._requested.is_set() or self._is_busy:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            self.request_run()
            await waiter

    async def run(self) -> None:
        """Serve requests until cancelled."""
        while True:
            await self._requested.wait()
            await asyncio.sleep(self._delay)
            self._requested.clear()
            start_time = time.monotonic()
            waiters = self._waiters
            self._waiters = []
            self._is_busy = True
            await self._callback()
            self._is_busy = False
            for waiter in waiters:
                with suppress(asyncio.InvalidStateError):  # the waiter was cancelled
                    waiter.set_result(None)
            await asyncio.sleep(start_time + self._period - time.monotonic())
