"""The Channel Access server. Each update is written to the clients' sockets before `publish` returns."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from beamtwin.config.pvs import Alarm, PVSpec, PVValue

from .ca_addresses import ServerAddresses
from .ca_beacons import send_beacons
from .ca_encoding import encode_time_fields
from .ca_records import Record, Subscriber, post_update
from .caproto_server import serve_records
from .common import PutHandler

log = logging.getLogger(__name__)


class ChannelAccessServer:
    """A `Publisher` that serves `pvs`, except tables, under `prefix` over Channel Access."""

    def __init__(self, prefix: str, pvs: Iterable[PVSpec]) -> None:
        self._records = {pv.name: Record(pv, prefix + pv.name) for pv in pvs if pv.kind != "table"}

    def publish(
        self, values: Iterable[tuple[str, PVValue]], alarm: Alarm = Alarm.NONE, timestamp: int | None = None
    ) -> None:
        """Send the (name, value) pairs `values` to their monitors. `timestamp` is Unix time in ns, or None for now."""
        timestamp = timestamp or time.time_ns()
        time_fields = encode_time_fields(alarm, timestamp)
        outgoing: dict[Subscriber, list[bytes]] = {}
        for name, value in values:
            if record := self._records.get(name):
                post_update(record, value, alarm, timestamp, time_fields, outgoing)
        for subscriber, updates in outgoing.items():
            subscriber.send_updates(updates)

    @asynccontextmanager
    async def open_server(self, addresses: ServerAddresses, put_handler: PutHandler) -> AsyncIterator[None]:
        """Listen on `addresses` for the duration of the context, and pass each put to `put_handler`."""
        records = {record.full_name: record for record in self._records.values()}
        async with serve_records(records, addresses, put_handler) as tcp_port:
            log.info("Serving %d PVs over Channel Access on %s.", len(records), addresses)
            if tcp_port != addresses.port:
                log.warning(
                    "Another server has port %d too, so a unicast search reaches only one of them, and this one has "
                    "TCP port %d. Give each its own EPICS_CAS_SERVER_PORT.",
                    addresses.port,
                    tcp_port,
                )
            beacon_task = asyncio.create_task(send_beacons(addresses, tcp_port))
            try:
                yield
            finally:
                beacon_task.cancel()
                await asyncio.gather(beacon_task, return_exceptions=True)
