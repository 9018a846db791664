"""Detect a cache between the agent and an IOC, and read past it.

By default a CA gateway answers every read from a monitor that it holds while any client has a channel of that exact
name. It asks the IOC only when the first such channel is created. A read therefore reaches the IOC if it uses a new
channel, under an alias that no other client uses: `PV.[0:N]`, an array filter that selects every element.

Whether a path caches is measured once per connection, with the `ts` filter, which makes the IOC stamp each reply with
its current time. Equal timestamps reveal a cache.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import caproto as ca
import numpy as np

from .ca_circuit import Circuit
from .transport import DISCONNECTED, EPICS_EPOCH_SECONDS, UNRESPONSIVE, Reading, make_reading

PROBE_TIMEOUT_SECONDS = 5.0
PROBE_RETRY_SECONDS = 2.0
CLOCK_TICK_SECONDS = 0.05  # longer than the resolution of an IOC's clock
PIPELINED_READ_COUNT = 3
MAX_TIMESTAMP_ATTEMPTS = 3


class ReadPath(NamedTuple):
    """How a PV is read: on `circuit` past a cache, not at all because of `fault`, or else by an ordinary read."""

    circuit: Circuit | None = None
    fault: Reading | None = None
    expiry_time: float = math.inf  # monotonic


def build_alias(pv: str, token: int) -> str:
    """Return another name for the whole value of `pv`, which is unique to `token`."""
    record, _, field = pv.partition(".")
    field, brace, filters = field.partition("{")
    if "[" not in field:
        return f"{record}.{field}[0:{token}]{brace}{filters}"
    return f'{pv}{{"arr":{{"e":{token}}}}}'


async def read_uncached(circuit: Circuit, pv: str, with_limits: bool) -> Reading:
    """Read `pv` on a new channel of `circuit`, with drive limits instead of a timestamp if `with_limits`."""
    # A gateway loses the timestamp if the IOC's first property event arrives before the read.
    for _ in range(MAX_TIMESTAMP_ATTEMPTS):
        responses = await _read_new_channel(circuit, build_alias(pv, circuit.token), with_limits)
        if not responses:
            return DISCONNECTED
        reading = _convert_to_reading(responses[0], is_long_string=pv.endswith("$"))
        if with_limits or reading.timestamp:
            break
    return reading


async def _read_new_channel(circuit: Circuit, name: str, with_limits: bool = False, read_count: int = 1) -> list[Any]:
    """Return the responses to `read_count` pipelined reads on a new channel `name`; empty if any step fails."""
    name = name.encode().decode("latin-1")  # caproto sends Latin-1, and libca UTF-8
    for is_retry in (False, True):
        if is_retry:
            await circuit.search_name(name)
        async with circuit.open_channel(name) as channel:
            if channel:
                reads = [circuit.read_channel(channel, with_limits) for _ in range(read_count)]
                responses = await asyncio.gather(*reads)
                return responses if all(responses) else []
    return []


def _get_timestamp(response: Any) -> int:
    stamp = getattr(response.metadata, "stamp", None)
    if stamp is None or not stamp.secondsSinceEpoch:  # a DBR_CTRL type, or a record that has never processed
        return 0
    return int((stamp.secondsSinceEpoch + EPICS_EPOCH_SECONDS) * 10**9 + stamp.nanoSeconds)


def _decode_string(data: Any) -> str:
    return bytes(data).partition(b"\0")[0].decode(errors="replace")


def _convert_to_reading(response: Any, is_long_string: bool) -> Reading:
    """Return the reading that aioca would make of `response`."""
    metadata = response.metadata
    value = response.data
    match ca.native_type(response.data_type):
        case ca.ChannelType.STRING:
            value = _decode_string(value[0]) if len(value) == 1 else np.array(list(map(_decode_string, value)))
        case ca.ChannelType.CHAR:
            value = _decode_string(value) if is_long_string else np.frombuffer(value, np.uint8)
        case _:
            value = np.asarray(value)
    limits = getattr(metadata, "lower_ctrl_limit", 0), getattr(metadata, "upper_ctrl_limit", 0)
    return make_reading(value, _get_timestamp(response), metadata.severity, limits)


class ReadPathFinder:
    """Finds and remembers each PV's `ReadPath`. `is_gateway(pv)` asks whether its server declares itself a gateway."""

    def __init__(self, is_gateway: Callable[[str], Awaitable[bool]]) -> None:
        self._is_gateway = is_gateway
        self._probes: dict[str, tuple[str, asyncio.Task[ReadPath]]] = {}  # PV -> (server, probe)
        self._running_probes: set[asyncio.Task[ReadPath]] = set()  # including discarded ones
        self._circuits: dict[str, Circuit] = {}
        self._probe_counts: Counter[str] = Counter()  # running probes per server
        self._caching_servers: set[str] = set()  # their circuits stay open, so that their aliases stay the same

    def find_path(self, pv: str, server: str) -> asyncio.Task[ReadPath]:
        """Return the probe of `pv` on `server` ("host:port"). Start one unless a running or valid one exists."""
        probed_server, probe = self._probes.get(pv, (None, None))
        if probe is None or probed_server != server or (probe.done() and _is_outdated(probe.result())):
            probe = asyncio.create_task(self._run_probe(pv, server))
            self._probes[pv] = server, probe
            self._running_probes.add(probe)
            probe.add_done_callback(self._running_probes.discard)
        return probe

    def discard_path(self, pv: str) -> None:
        """Forget the path of `pv`, which has disconnected and may return from another kind of server."""
        self._probes.pop(pv, None)

    async def _run_probe(self, pv: str, server: str) -> ReadPath:
        if server not in self._circuits or self._circuits[server].is_closed:
            self._circuits[server] = Circuit(server)
        circuit = self._circuits[server]
        self._probe_counts[server] += 1
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                path = await self._probe_path(pv, circuit)
            if path != ReadPath():
                self._caching_servers.add(server)
            return path
        except (TimeoutError, ConnectionError):
            return ReadPath(fault=UNRESPONSIVE, expiry_time=-math.inf)
        finally:
            self._probe_counts[server] -= 1
            if not self._probe_counts[server] and server not in self._caching_servers:
                self._circuits[server].close()

    async def _probe_path(self, pv: str, circuit: Circuit) -> ReadPath:
        name_field = f"{pv.partition('.')[0]}.NAME"  # it posts no updates, which would refresh a cache
        clock_name = f'{name_field}{{"ts":{{}},"arr":{{"e":{circuit.token}}}}}'
        timestamps = await _read_timestamps(circuit, clock_name, PIPELINED_READ_COUNT)
        if len(timestamps) == PIPELINED_READ_COUNT:
            return ReadPath()
        if timestamps:
            # An IOC older than EPICS 3.15 ignores filters, and returns the record's timestamp.
            is_filtered = timestamps != await _read_timestamps(circuit, build_alias(name_field, circuit.token))
            await asyncio.sleep(CLOCK_TICK_SECONDS)
            if is_filtered and timestamps == await _read_timestamps(circuit, clock_name):
                return _refuse_path(circuit, "a new channel does not reach the IOC, as with two gateways in series")
        alias = build_alias(pv, circuit.token)
        if await _read_new_channel(circuit, alias):
            return ReadPath(circuit)
        if await self._is_gateway(pv):
            return _refuse_path(circuit, f"it does not serve {alias}")
        return ReadPath()  # a server without filters, such as pcaspy

    def close(self) -> None:
        """Cancel all probes, and close all circuits."""
        for probe in self._running_probes:
            probe.cancel()
        self._probes.clear()
        for circuit in self._circuits.values():
            circuit.close()


async def _read_timestamps(circuit: Circuit, name: str, read_count: int = 1) -> set[int]:
    return set(map(_get_timestamp, await _read_new_channel(circuit, name, read_count=read_count)))


def _refuse_path(circuit: Circuit, reason: str) -> ReadPath:
    fault = f"cannot be read past the cache of the gateway {circuit.server} ({reason})"
    return ReadPath(fault=Reading(math.nan, fault=fault), expiry_time=time.monotonic() + PROBE_RETRY_SECONDS)


def _is_outdated(path: ReadPath) -> bool:
    return time.monotonic() > path.expiry_time or (path.circuit is not None and path.circuit.is_closed)
