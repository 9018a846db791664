"""Read, monitor and write the machine's PVs over Channel Access or PV Access."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable

from beamtwin.config.errors import BeamtwinError

from .transport import DISCONNECTED, READ_TIMEOUT_SECONDS, WRITE_TIMEOUT_SECONDS, Reading, Transport

PVA_SCHEME = "pva://"


class PVClient:
    """A client that routes each PV to its protocol's transport. Construct and use inside one running event loop."""

    def __init__(self) -> None:
        self._transports: dict[bool, Transport] = {}
        self._ever_connected: set[str] = set()
        self._disconnected: set[str] = set()  # PVs that were connected and are now known to be disconnected

    def _resolve_transport(self, pv: str) -> tuple[Transport, str]:
        is_pva = pv.startswith(PVA_SCHEME)
        if is_pva not in self._transports:
            self._transports[is_pva] = _create_pva_transport(pv) if is_pva else _create_ca_transport()
        return self._transports[is_pva], pv.removeprefix(PVA_SCHEME)

    def monitor_pv(self, pv: str, callback: Callable[[Reading], None]) -> None:
        """Call `callback` with every update and disconnection of `pv`."""
        transport, name = self._resolve_transport(pv)

        def on_update(reading: Reading) -> None:
            if reading is DISCONNECTED:
                if pv in self._ever_connected:
                    self._disconnected.add(pv)
            else:
                self._ever_connected.add(pv)
                self._disconnected.discard(pv)
            callback(reading)

        transport.monitor_pv(name, on_update)

    async def read_pvs(
        self, pvs: Iterable[str], with_limits: Iterable[str] = (), timeout: float = READ_TIMEOUT_SECONDS
    ) -> dict[str, Reading]:
        """Read `pvs` from their IOCs within `timeout` seconds, with drive limits for those in `with_limits`.

        Monitors and a gateway's cache are bypassed, because they hide a frozen IOC and changes within a deadband. A PV
        whose IOC cannot be shown to have answered has a fault.
        """
        limit_pvs = set(with_limits)
        routes = {pv: self._resolve_transport(pv) for pv in pvs}
        read_tasks = {}
        async with asyncio.TaskGroup() as group:
            for pv, (transport, name) in routes.items():
                if pv in self._disconnected:
                    continue
                read_tasks[pv] = group.create_task(transport.read_pv(name, pv in limit_pvs, timeout))
                await asyncio.sleep(0)  # let a pending prediction run between two requests
        return {pv: read_tasks[pv].result() if pv in read_tasks else DISCONNECTED for pv in routes}

    async def write_pv(self, pv: str, value: float, wait: bool, timeout: float = WRITE_TIMEOUT_SECONDS) -> str | None:
        """Put `value` to `pv`, awaiting completion for `timeout` seconds if `wait`. Return the error or None."""
        transport, name = self._resolve_transport(pv)
        return await transport.write_pv(name, value, wait, timeout)

    def get_write_fault(self, pv: str) -> str | None:
        """Return the reason that the connected `pv` cannot be ramped, or None."""
        transport, name = self._resolve_transport(pv)
        return transport.get_write_fault(name)

    def close(self) -> None:
        """Close all transports."""
        for transport in self._transports.values():
            transport.close()


def _create_ca_transport() -> Transport:
    from .ca_transport import CATransport

    return CATransport()


def _create_pva_transport(pv: str) -> Transport:
    try:
        from .pva_transport import PVATransport
    except ModuleNotFoundError as error:
        raise BeamtwinError(f"{pv} needs PV Access ({error}); install beamtwin with its `pva` extra") from error
    return PVATransport()
