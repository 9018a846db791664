"""Send Channel Access beacons, which announce a server to its clients."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from itertools import count

import caproto as ca

from .ca_addresses import ServerAddresses


async def send_beacons(addresses: ServerAddresses, port: int) -> None:
    """Send beacons for the TCP `port` to `addresses.beacons`, with exponential backoff, until cancelled.

    The socket is unconnected, so it receives no ICMP error from a host without a repeater.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.setblocking(False)
        source_address = addresses.interfaces[0] if len(addresses.interfaces) == 1 else "0.0.0.0"
        sender.bind((source_address, 0))
        period = 0.02
        for beacon_id in count():
            for address in addresses.beacons:
                with suppress(OSError):
                    sender.sendto(
                        bytes(ca.Beacon(ca.DEFAULT_PROTOCOL_VERSION, port, beacon_id, source_address)), address
                    )
            period = min(2 * period, addresses.beacon_period)
            await asyncio.sleep(period)
