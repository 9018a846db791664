"""Read the PVs whose monitors are silent: a record posts no update for an equal value or one within its deadband."""

from __future__ import annotations

import asyncio
import math

from .client import PVClient
from .machine_state import MachineState
from .monitors import MonitorDispatcher
from .transport import DISCONNECTED

POLL_PERIOD_SECONDS = 1.0
FAST_POLL_PERIOD_SECONDS = 0.1  # for a PV with a deadband, and for every PV directly after a move
FAST_POLL_DURATION_SECONDS = 0.5
MAX_POLL_RATE_HZ = 50.0  # over all PVs at rest, and again over those with a deadband; the periods lengthen to fit
POLLS_PER_MAX_AGE = 3


class SignalPoller:
    """Confirms each silent PV's value and timestamp, and dispatches a value that its monitor did not post."""

    def __init__(self, client: PVClient, machine: MachineState, dispatcher: MonitorDispatcher) -> None:
        self._client = client
        self._machine = machine
        self._dispatcher = dispatcher
        self._scale = max(len(machine.latest_readings) / (MAX_POLL_RATE_HZ * POLL_PERIOD_SECONDS), 1.0)
        self._deadband_period = FAST_POLL_PERIOD_SECONDS
        self._poll_times = dict.fromkeys(machine.latest_readings, -math.inf)  # infinite while a read is in progress

    async def run(self) -> None:
        """Poll until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(FAST_POLL_PERIOD_SECONDS)
                signals = self._machine.signals
                now = signals.clock.monotonic()
                deadband_count = sum(history.has_deadband for history in signals.histories.values())
                self._deadband_period = max(deadband_count / MAX_POLL_RATE_HZ, FAST_POLL_PERIOD_SECONDS)
                for pv in self._poll_times:
                    if self._is_due(pv, now):
                        self._poll_times[pv] = math.inf
                        group.create_task(self._poll_pv(pv, now))
                        await asyncio.sleep(0)  # let a pending prediction run

    def _is_due(self, pv: str, now: float) -> bool:
        machine = self._machine
        signals = machine.signals
        history = signals.histories[pv]
        # Half a tick of slack keeps the polls of a constant PV regular.
        silence = now - max(history.check_time, self._poll_times[pv]) + FAST_POLL_PERIOD_SECONDS / 2
        if machine.latest_readings[pv] is DISCONNECTED:
            return False
        if silence >= machine.max_ages.get(pv, math.inf) / POLLS_PER_MAX_AGE:
            return True
        if signals.is_waveform(pv):
            return pv in machine.max_ages and silence >= POLL_PERIOD_SECONDS
        if silence >= (self._deadband_period if history.has_deadband else POLL_PERIOD_SECONDS * self._scale):
            return True
        is_after_move = 0 < now - signals.move_time < FAST_POLL_DURATION_SECONDS
        return is_after_move and silence >= 2 * FAST_POLL_PERIOD_SECONDS * self._scale and not history.is_noisy

    async def _poll_pv(self, pv: str, start_time: float) -> None:
        latest_reading = self._machine.latest_readings[pv]
        reading = (await self._client.read_pvs([pv]))[pv]
        self._poll_times[pv] = start_time
        if reading is DISCONNECTED:  # the monitor reports it
            return
        self._machine.signals.add_reading(pv, reading, is_polled=True)
        is_hidden = isinstance(reading.value, float) and not reading.fault and reading.value != latest_reading.value
        if is_hidden and self._machine.latest_readings[pv] is latest_reading:
            self._dispatcher.dispatch_polled_reading(pv, reading)
