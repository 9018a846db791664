"""The interfaces, port and beacon addresses of a Channel Access server, by the rules of EPICS base.

caproto ignores EPICS_CAS_SERVER_PORT, and broadcasts whenever an address list is empty, even if that is disabled.
"""

from __future__ import annotations

import math
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Interface

from beamtwin.config.errors import BeamtwinError

from .ca_interfaces import (
    IFF_BROADCAST,
    IFF_LOOPBACK,
    IFF_POINTOPOINT,
    IFF_UP,
    NetworkInterface,
    list_network_interfaces,
)

DEFAULT_SERVER_PORT = 5064
DEFAULT_REPEATER_PORT = 5065
DEFAULT_BEACON_PERIOD_SECONDS = 15.0
ANY_ADDRESS = "0.0.0.0"


@dataclass(frozen=True)
class ServerAddresses:
    """The `interfaces` and `port` that a server listens on, and the (host, port) destinations of its `beacons`."""

    interfaces: tuple[str, ...]
    port: int
    beacons: tuple[tuple[str, int], ...]
    beacon_period: float = DEFAULT_BEACON_PERIOD_SECONDS
    ignored_hosts: frozenset[str] = frozenset()  # whose UDP searches get no reply

    def __str__(self) -> str:
        return f"{' '.join(self.interfaces)} port {self.port}"


def parse_server_addresses(environment: Mapping[str, str]) -> ServerAddresses:
    """Return the addresses that the EPICS_CAS_* and EPICS_CA_* variables in `environment` specify."""

    def get_first_variable(*names: str) -> tuple[str, str]:
        return next(((name, value) for name in names if (value := environment.get(name, "").strip())), ("", ""))

    def get_port(default: int, *names: str) -> int:
        name, text = get_first_variable(*names)
        return _parse_port(name, text) if text else default

    def get_addresses(default_port: int, *names: str) -> list[tuple[str, int]]:
        name, text = get_first_variable(*names)
        return [_resolve_address(name, entry, default_port) for entry in text.split()]

    server_port = get_port(DEFAULT_SERVER_PORT, "EPICS_CAS_SERVER_PORT", "EPICS_CA_SERVER_PORT")
    beacon_port = get_port(DEFAULT_REPEATER_PORT, "EPICS_CAS_BEACON_PORT", "EPICS_CA_REPEATER_PORT")
    interfaces = tuple(dict.fromkeys(host for host, _ in get_addresses(server_port, "EPICS_CAS_INTF_ADDR_LIST"))) or (
        ANY_ADDRESS,
    )
    # The ports in EPICS_CA_ADDR_LIST are server ports; beacons go to the repeater port of each host.
    beacons = get_addresses(beacon_port, "EPICS_CAS_BEACON_ADDR_LIST") or [
        (host, beacon_port) for host, _ in get_addresses(beacon_port, "EPICS_CA_ADDR_LIST")
    ]
    is_automatic = get_first_variable("EPICS_CAS_AUTO_BEACON_ADDR_LIST", "EPICS_CA_AUTO_ADDR_LIST")[1].upper() != "NO"
    if all(host.startswith("127.") for host in interfaces):
        beacons = [(interfaces[0], beacon_port)]
    elif is_automatic:
        beacons += [(host, beacon_port) for host in _iter_broadcast_addresses(interfaces, list_network_interfaces())]
    beacon_period = _parse_period(*get_first_variable("EPICS_CAS_BEACON_PERIOD", "EPICS_CA_BEACON_PERIOD"))
    ignored_hosts = frozenset(host for host, _ in get_addresses(0, "EPICS_CAS_IGNORE_ADDR_LIST"))
    return ServerAddresses(interfaces, server_port, tuple(dict.fromkeys(beacons)), beacon_period, ignored_hosts)


def _iter_broadcast_addresses(hosts: tuple[str, ...], interfaces: Iterable[NetworkInterface]) -> Iterator[str]:
    """Yield the broadcast or peer address of each of `interfaces` on which a server bound to `hosts` listens."""
    for address, netmask, flags, destination in interfaces:
        if not flags & IFF_UP or flags & IFF_LOOPBACK or not (ANY_ADDRESS in hosts or address in hosts):
            continue
        if flags & (IFF_BROADCAST | IFF_POINTOPOINT) and destination and destination not in (ANY_ADDRESS, address):
            yield destination
        elif flags & IFF_BROADCAST:  # none is configured, as is usual in a container
            yield str(IPv4Interface(f"{address}/{netmask}").network.broadcast_address)


def _parse_period(variable: str, text: str) -> float:
    with suppress(ValueError):
        if 0 < (period := float(text or DEFAULT_BEACON_PERIOD_SECONDS)) < math.inf:
            return period
    raise BeamtwinError(f"{variable}: '{text}' is not a period; give a positive number of seconds")


def _parse_port(variable: str, text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise BeamtwinError(f"{variable}: '{text}' is not a port; give a number from 1 to 65535")
    return int(text)


def _resolve_address(variable: str, entry: str, default_port: int) -> tuple[str, int]:
    host, _, port = entry.partition(":")
    try:
        return socket.gethostbyname(host), _parse_port(variable, port) if port else default_port
    except (OSError, UnicodeError) as error:
        raise BeamtwinError(f"{variable}: cannot resolve the host '{host}' ({error})") from error
