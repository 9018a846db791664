"""List the host's IPv4 interfaces, for automatic beacons."""

from __future__ import annotations

import ctypes
import socket
from collections.abc import Iterator
from typing import NamedTuple

IFF_UP = 0x1
IFF_BROADCAST = 0x2
IFF_LOOPBACK = 0x8
IFF_POINTOPOINT = 0x10


class NetworkInterface(NamedTuple):
    """An interface's `address` and `netmask`, its IFF_* `flags`, and its broadcast or peer address, if it has one."""

    address: str
    netmask: str
    flags: int
    destination: str | None


class _SocketAddress(ctypes.Structure):
    """Linux's struct sockaddr_in."""

    _fields_ = (("family", ctypes.c_ushort), ("port", ctypes.c_ushort), ("address", ctypes.c_ubyte * 4))


class _InterfaceAddress(ctypes.Structure):
    """Linux's struct ifaddrs."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.POINTER(_SocketAddress)),
        ("netmask", ctypes.POINTER(_SocketAddress)),
        ("destination", ctypes.POINTER(_SocketAddress)),
    )


def list_network_interfaces() -> list[NetworkInterface]:
    """Return one entry for each IPv4 address of the host; none if the system does not reveal them."""
    libc = ctypes.CDLL(None)
    head = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(head)):
        return []
    try:
        return list(_iter_interfaces(head.value))
    finally:
        libc.freeifaddrs(head)


def _iter_interfaces(pointer: int | None) -> Iterator[NetworkInterface]:
    while pointer:
        entry = _InterfaceAddress.from_address(pointer)
        if entry.address and entry.netmask and entry.address.contents.family == socket.AF_INET:
            address, netmask = (_format_address(field.contents) for field in (entry.address, entry.netmask))
            destination = _format_address(entry.destination.contents) if entry.destination else None
            yield NetworkInterface(address, netmask, entry.flags, destination)
        pointer = entry.next


def _format_address(socket_address: _SocketAddress) -> str:
    return socket.inet_ntoa(bytes(socket_address.address))
