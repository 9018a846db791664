"""Restrict EPICS, which broadcasts by default, to 127.0.0.1."""

from __future__ import annotations

import asyncio
import os
import socket
from contextlib import suppress
from itertools import count, islice
from typing import Any

import caproto

LOOPBACK = "127.0.0.1"
BEACON_COMMAND = caproto.Beacon.ID.to_bytes(2)
# Below Linux's ephemeral range, where a client could take a port before its server starts. For the same reason, each
# process starts at a different index.
_PORTS = range(10_000, 32_000)
_port_indices = count(os.getpid() * 20)


def find_free_port() -> int:
    """Return a loopback port that is free for both TCP and UDP, and different on each call."""
    for index in islice(_port_indices, len(_PORTS)):
        port = _PORTS[index % len(_PORTS)]
        with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp, suppress(OSError):
            tcp.bind((LOOPBACK, port))
            udp.bind((LOOPBACK, port))
            return port
    raise OSError(f"no port is free on {LOOPBACK}")


def build_loopback_environment(*search_ports: int) -> dict[str, str]:
    """Return EPICS variables that restrict clients and servers to 127.0.0.1. CA clients search `search_ports`."""
    variables = {"EPICS_CA_ADDR_LIST": " ".join(f"{LOOPBACK}:{port}" for port in search_ports) or LOOPBACK}
    variables |= {"EPICS_CA_NAME_SERVERS": "", "EPICS_PVA_NAME_SERVERS": "", "EPICS_PVA_ADDR_LIST": LOOPBACK}
    for protocol in ("CA", "PVA"):
        variables[f"EPICS_{protocol}_AUTO_ADDR_LIST"] = "NO"
        variables[f"EPICS_{protocol}S_AUTO_BEACON_ADDR_LIST"] = "NO"
        variables[f"EPICS_{protocol}S_INTF_ADDR_LIST"] = LOOPBACK
        variables[f"EPICS_{protocol}S_BEACON_ADDR_LIST"] = LOOPBACK
    return variables


class _StubRepeater(asyncio.DatagramProtocol):
    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def datagram_received(self, data: bytes, address: tuple[str, int]) -> None:
        if not data.startswith(BEACON_COMMAND):  # any other datagram is a client's registration
            self._transport.sendto(bytes(caproto.RepeaterConfirmResponse(LOOPBACK)), address)


async def start_stub_repeater() -> asyncio.DatagramTransport:
    """Bind a loopback port for EPICS_CA_REPEATER_PORT. Otherwise libca spawns a daemon on every interface."""
    transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(_StubRepeater, (LOOPBACK, 0))
    return transport
