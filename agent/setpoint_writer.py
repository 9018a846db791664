"""Put setpoints without blocking on a slow completion. This is the only code that writes to the machine."""

from __future__ import annotations

import asyncio

from beamtwin.agent.snapshot import Settings
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.schema import Config

from .control.requests import PutStatus
from .pv.client import PVClient
from .pv.machine_state import MachineState
from .pv.transport import WRITE_TIMEOUT_SECONDS

MAX_BLOCKING_SECONDS = 0.25  # a put that takes longer is reported as pending, so that the ramp can check its guards


class SetpointWriter:
    """The owner of the puts in progress, of which each knob has at most one."""

    def __init__(self, config: Config, client: PVClient, machine: MachineState) -> None:
        self._config = config
        self._client = client
        self._machine = machine
        self._puts: dict[str, asyncio.Task[tuple[str | None, float | None]]] = {}

    async def write_setpoints(self, values: Settings) -> PutStatus:
        """Put `values`, wait for at most `MAX_BLOCKING_SECONDS`, and return the status of all puts."""
        if not self._config.safety.operators:
            raise PermissionError("a write was requested although the config lists no operators")
        puts = {name: asyncio.create_task(self._put_setpoint(name, value)) for name, value in values.items()}
        self._puts |= puts
        await asyncio.wait(puts.values(), timeout=MAX_BLOCKING_SECONDS)
        return self.collect_status()

    def collect_status(self) -> PutStatus:
        """Return the puts that are pending, and the results of those that have ended since the last call."""
        results = {name: put.result() for name, put in self._puts.items() if put.done()}
        self._puts = {name: put for name, put in self._puts.items() if name not in results}
        return PutStatus(
            {name: setpoint for name, (error_message, setpoint) in results.items() if not error_message},
            {name: error_message for name, (error_message, _) in results.items() if error_message},
            frozenset(self._puts),
        )

    async def _put_setpoint(self, name: str, value: float) -> tuple[str | None, float | None]:
        """Put `value` to the knob `name`. Return any error message, and the value that the record then holds."""
        pv = self._machine.setpoint_pvs[name]
        tune = self._config.knobs[name]
        wait = tune.ramp == "agent"  # the put to a self-ramping supply may complete only on arrival
        timeout = max(tune.readback_timeout, WRITE_TIMEOUT_SECONDS)
        if error_message := await self._client.write_pv(pv, value, wait, timeout):
            return error_message, None
        try:  # read at once, so that the record's rounding is not confused with another client's put
            return None, self._machine.get_setpoint(name, await self._client.read_pvs([pv]))
        except UnusableValueError:
            return None, None
