"""Every override of caproto's server internals. They are why caproto is pinned.

caproto handles sockets, searches and the protocol's state. This module handles channels, reads, monitors and puts,
because caproto batches monitor updates for 10 ms or more, lets one stalled client block them all, and differs from
EPICS base in several data types. Updates for a stalled client are coalesced to the newest value.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import caproto as ca
from caproto._utils import parse_channel_filter
from caproto.asyncio import server
from caproto.asyncio.utils import _create_bound_tcp_socket
from caproto.server.common import DisconnectedCircuit

from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.pvs import PVSpec
from beamtwin.storage.journal_entry import ClientIdentity

from .ca_addresses import ServerAddresses
from .ca_records import Channel, Monitor, Record
from .common import PutHandler, require_writable, truncate_utf8

SCREEN_DELAY_SECONDS = 0.028  # falls between two pulses, at 60 Hz and at 120 Hz
HIGH_WATER_MARK_BYTES = 1 << 16  # unsent to one client; asyncio's default
SOCKET_BUFFER_BYTES = 1 << 17  # by default the kernel would buffer megabytes of stale updates
MAX_PENDING_PUT_COUNT = 8  # per client
PUT_WAIT_TIMEOUT_SECONDS = 0.05  # for a read that follows the same client's put


class _Circuit(server.VirtualCircuit):  # type: ignore[misc]
    """One client's connection."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transport: asyncio.WriteTransport = self.client.writer.transport
        connection = self._transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        self.write_event = _PutBarrier()
        self._put_semaphore = asyncio.Semaphore(MAX_PENDING_PUT_COUNT)
        self._channels: dict[int, Channel] = {}  # by server ID
        self._monitors: dict[int, Monitor] = {}
        self._is_events_off = self._is_stalled = False
        self.is_paused = False  # events are off, or the client is stalled
        self.pending_updates: dict[Monitor, None] = {}  # ordered by latest update

    async def run(self) -> None:
        self.tasks.create(self.command_queue_loop())

    def send_updates(self, updates: list[bytes]) -> None:
        if self._transport.is_closing():
            return
        self._transport.write(b"".join(updates))
        if self._transport.get_write_buffer_size() > HIGH_WATER_MARK_BYTES and not self._is_stalled:
            self._is_stalled = self.is_paused = True
            self.tasks.create(self._wait_for_drain())

    async def _wait_for_drain(self) -> None:
        with suppress(OSError):
            await self.client.writer.drain()
        self._is_stalled = False
        self._flush_updates()

    def queue_update(self, monitor: Monitor) -> None:
        if not (self.pending_updates or self.is_paused):
            asyncio.get_running_loop().call_later(SCREEN_DELAY_SECONDS, self._flush_updates)
        self.pending_updates.pop(monitor, None)
        self.pending_updates[monitor] = None

    def _flush_updates(self) -> None:
        self.is_paused = self._is_events_off or self._is_stalled
        if not self.is_paused:
            pending = self.pending_updates
            self.pending_updates = {}
            self.send_updates([monitor.encode_update() for monitor in pending])

    def _remove_monitors(self, subscription_ids: Iterable[int]) -> None:
        for subscription_id in list(subscription_ids):
            if monitor := self._monitors.pop(subscription_id, None):
                monitor.record.monitors.remove(monitor)
                self.pending_updates.pop(monitor, None)

    async def _on_disconnect(self) -> None:
        self._remove_monitors(self._monitors)
        await super()._on_disconnect()

    async def _command_queue_iteration(self, command: Any) -> Any:
        # libca starts each search of a name server with a version header, which caproto takes for a change of priority.
        if isinstance(command, ca.VersionRequest) and self.circuit.priority is not None:
            return None
        return await super()._command_queue_iteration(command)

    async def _process_command(self, command: Any) -> Any:
        if isinstance(command, ca.EventsOffRequest | ca.EventsOnRequest):
            self._is_events_off = isinstance(command, ca.EventsOffRequest)
            self._flush_updates()
            return []
        if isinstance(command, ca.EventCancelRequest):
            self._remove_monitors([command.subscriptionid])
            return [ca.EventCancelResponse(command.data_type, command.sid, command.subscriptionid, 0)]
        if isinstance(command, ca.ClearChannelRequest):
            self._remove_monitors(key for key, monitor in self._monitors.items() if monitor.request.sid == command.sid)
            self._channels.pop(command.sid, None)
        elif isinstance(command, ca.CreateChanRequest):
            return self._create_channel(command)
        elif isinstance(command, ca.WriteRequest | ca.WriteNotifyRequest):
            await self._put_semaphore.acquire()  # backpressure: further commands stay in the client's socket
            pv = self._channels[command.sid].record.pv
            put_task = self.tasks.create(self._handle_put(command, self.circuit.channels_sid[command.sid], pv))
            put_task.add_done_callback(lambda _: self._put_semaphore.release())
            self.write_event.track_put(put_task)
            return []
        elif isinstance(command, ca.ReadRequest | ca.ReadNotifyRequest | ca.EventAddRequest):
            return await self._read_or_subscribe(command)
        return await super()._process_command(command)

    def _create_channel(self, command: Any) -> list[Any]:
        try:
            channel = self.context[command.name]
        except KeyError:
            return [ca.CreateChFailResponse(command.cid)]
        sid = self.circuit.new_channel_id()
        self._channels[sid] = channel
        # Every client may write to a writable PV, so that a refusal can be explained and journaled.
        rights = ca.AccessRights.READ | (ca.AccessRights.WRITE if channel.record.pv.writers != "nobody" else 0)
        return [
            ca.AccessRightsResponse(command.cid, rights),
            ca.CreateChanResponse(channel.native_type, channel.max_length, command.cid, sid),
        ]

    async def _read_or_subscribe(self, command: Any) -> list[Any]:
        channel = self._channels[command.sid]
        protocol_channel = self.circuit.channels_sid[command.sid]
        await self.write_event.wait()
        try:
            if not isinstance(command, ca.EventAddRequest):
                payload, count = channel.encode_value(command.data_type, command.data_count)
                is_notify = isinstance(command, ca.ReadNotifyRequest)
                return [protocol_channel.read(payload, command.ioid, command.data_type, count, notify=is_notify)]
            monitor = Monitor(self, channel, command)
            initial_update = monitor.encode_update()
        except (ca.CaprotoError, ValueError):
            status = ca.CAStatus.ECA_NOCONVERT
            return [ca.ErrorResponse(command, protocol_channel.cid, status, "unsupported data type or count")]
        if self.connected:
            self._remove_monitors([command.subscriptionid])
            self._monitors[command.subscriptionid] = monitor
            channel.record.monitors.append(monitor)
            self.send_updates([initial_update])
        return []

    async def _handle_put(self, command: Any, protocol_channel: Any, pv: PVSpec) -> None:
        client = ClientIdentity(self.client_username or "", self.client_hostname or "", self.circuit.address[0])
        refusal = None
        try:
            require_writable(pv)
            await self.context.put_handler(pv.name, _parse_put_value(command), client)
        except CommandRefusedError as error:
            refusal = truncate_utf8(str(error), 200).decode("ascii", errors="ignore")
        status = ca.CAStatus.ECA_PUTFAIL if refusal else ca.CAStatus.ECA_NORMAL
        with suppress(DisconnectedCircuit, ca.CaprotoError):  # the client disconnected or closed the channel
            # Phoebus would wait indefinitely for its callback after an ErrorResponse.
            if isinstance(command, ca.WriteNotifyRequest):
                await self.send(protocol_channel.write(ioid=command.ioid, status=status, data_count=1))
            elif refusal:
                await self.send(ca.ErrorResponse(command, protocol_channel.cid, status, refusal))


class _PutBarrier:
    """Replaces caproto's `write_event`, which reads wait on, so that a read after a put sees its effect."""

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._deadline = 0.0

    def track_put(self, task: asyncio.Task[None]) -> None:
        self._task = task
        self._deadline = time.monotonic() + PUT_WAIT_TIMEOUT_SECONDS

    async def wait(self, **_: float) -> None:
        if self._task and not self._task.done() and (remaining := self._deadline - time.monotonic()) > 0:
            await asyncio.wait([self._task], timeout=remaining)

    def set(self) -> None:
        return


def _parse_put_value(request: Any) -> float:
    try:
        if request.data_type > ca.ChannelType.CTRL_DOUBLE:
            raise ValueError
        (value,) = request.data
        return float(value.split(b"\0")[0] if isinstance(value, bytes) else value)
    except (ValueError, TypeError) as error:
        raise CommandRefusedError("the value must be a single number") from error


class _Context(server.Context):  # type: ignore[misc]
    CircuitClass = _Circuit

    def __init__(self, records: Mapping[str, Record], addresses: ServerAddresses, put_handler: PutHandler) -> None:
        super().__init__(records, addresses.interfaces)
        self.ca_server_port = addresses.port
        self.put_handler = put_handler
        self._ignored_hosts = addresses.ignored_hosts

    def __getitem__(self, name: str) -> Channel:
        try:
            modifiers = ca.parse_record_field(name).modifiers
            filters = parse_channel_filter(modifiers.filter_ if modifiers else None)
        except Exception as error:  # a malformed filter can raise almost any type
            raise KeyError(name) from error
        return Channel(name, self.pvdb, filters)

    async def _broadcaster_queue_iteration(self, address: tuple[str, int], commands: Any) -> None:
        if address[0] not in self._ignored_hosts:
            await super()._broadcaster_queue_iteration(address, commands)

    async def circuit_disconnected(self, circuit: _Circuit) -> None:
        await super().circuit_disconnected(circuit)
        for task in circuit.tasks.tasks:  # caproto does not cancel them after a malformed message
            asyncio.get_running_loop().call_later(1, task.cancel)


@asynccontextmanager
async def serve_records(
    records: Mapping[str, Record], addresses: ServerAddresses, put_handler: PutHandler
) -> AsyncIterator[int]:
    """Serve `records`, keyed by full name, on `addresses` for the duration of the context. Yield the bound TCP port."""
    context = _Context(records, addresses, put_handler)
    try:
        context.port, context.tcp_sockets = await context._bind_tcp_sockets_with_consistent_port_number(
            _create_bound_tcp_socket
        )
        for interface, listener in context.tcp_sockets.items():
            await context.server_accept_loop(listener)
            await context._create_broadcaster_transport(interface)
    except (OSError, ca.CaprotoError) as error:
        raise BeamtwinError(f"cannot serve Channel Access on {addresses}: {error.__cause__ or error}") from error
    tasks = [
        asyncio.create_task(loop) for loop in (context.broadcaster_receive_loop(), context.broadcaster_queue_loop())
    ]
    try:
        yield context.port
    finally:
        for circuit in list(context.circuits):
            tasks += circuit.tasks.tasks
            await circuit._on_disconnect()
        tasks += context.server_tasks.tasks
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for listener in context.tcp_sockets.values():
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        for transport in context.udp_socks.values():
            transport.close()
