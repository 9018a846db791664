"""Code shared by the Channel Access and PV Access servers."""

from __future__ import annotations

import asyncio
import math
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import numpy as np

from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.config.pvs import Alarm, PVSpec, PVValue
from beamtwin.storage.journal_entry import ClientIdentity

PutHandler = Callable[[str, float, ClientIdentity], Awaitable[None]]
"""Called with (PV name without the prefix, value, client). Raises to refuse; a put alone changes no PV."""


def get_initial_value(pv: PVSpec) -> tuple[PVValue, Alarm]:
    """Return the value and alarm of `pv` before its first update. Floats, arrays and tables start undefined."""
    if pv.constant:
        return pv.constant, Alarm.NONE
    if pv.kind == "array":
        return np.full(pv.shape, math.nan), Alarm.UNDEFINED
    undefined_values: dict[str, PVValue] = {"float": math.nan, "waveform": [math.nan], "table": {}}
    if pv.kind in undefined_values:
        return undefined_values[pv.kind], Alarm.UNDEFINED
    return 0 if pv.kind == "integer" else next(iter(pv.states), ""), Alarm.NONE


def require_writable(pv: PVSpec) -> None:
    """Raise `CommandRefusedError` if `pv` is read-only."""
    if pv.writers == "nobody":
        raise CommandRefusedError("this PV is read-only")


def truncate_utf8(text: str, max_bytes: int) -> bytes:
    """Encode `text` as at most `max_bytes` of UTF-8, truncated at a character boundary."""
    return text.encode(errors="replace")[:max_bytes].decode(errors="ignore").encode()


def run_until_signal(main: Coroutine[Any, Any, None]) -> None:
    """Run `main`. SIGINT, SIGTERM or SIGHUP cancels it once, and its cleanup runs to completion."""

    async def run_with_signal_handlers() -> None:
        task = asyncio.create_task(main)

        def cancel_once() -> None:
            if not task.cancelling():
                task.cancel()

        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP
            signal_numbers.append(signal.SIGHUP)
        for signal_number in signal_numbers:
            asyncio.get_running_loop().add_signal_handler(signal_number, cancel_once)
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(run_with_signal_handlers())
