"""A Channel Access circuit for short-lived channels. Unlike libca, it creates a channel without a broadcast search."""

from __future__ import annotations

import asyncio
import getpass
import logging
import secrets
import socket
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import caproto as ca
from caproto._commands import read_from_bytestream

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 1.0
SEARCH_TIMEOUT_SECONDS = 0.5  # a gateway sends no negative reply
KEEPALIVE_SECONDS = 5
MAX_UNACKNOWLEDGED_MILLISECONDS = 10_000
DYNAMIC_ARRAY_VERSION = 13  # from this protocol version, a count of 0 requests the current length


class Circuit:
    """One TCP connection to `server` ("host:port"). A failed request returns None; the caller sets any timeout."""

    def __init__(self, server: str) -> None:
        self.server = server
        # Makes names private to this connection. It exceeds any array's length, and fits an int32.
        self.token = 2**30 + secrets.randbelow(2**30 - 1)
        self.is_closed = False
        self._version = 0
        self._request_ids = count(1)
        self._responses: dict[int, asyncio.Future[Any]] = {}
        self._name_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._writer: asyncio.StreamWriter | None = None
        self._connect_finished = asyncio.Event()
        self._task = asyncio.create_task(self._run_connection())

    async def _run_connection(self) -> None:
        try:
            await self._receive_responses(await self._connect_socket())
        except (OSError, EOFError) as error:
            log.debug("The circuit to %s ended: %r", self.server, error)
        except Exception as error:
            log.warning("The Channel Access circuit to %s failed: %r", self.server, error)
        finally:
            self.close()

    async def _connect_socket(self) -> asyncio.StreamReader:
        host, _, port = self.server.rpartition(":")
        async with asyncio.timeout(CONNECT_TIMEOUT_SECONDS):
            reader, self._writer = await asyncio.open_connection(host, int(port), family=socket.AF_INET)
        connection = self._writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, MAX_UNACKNOWLEDGED_MILLISECONDS)
        self._send_command(ca.VersionRequest(0, ca.DEFAULT_PROTOCOL_VERSION))
        self._send_command(ca.HostNameRequest(socket.gethostname()))
        with suppress(OSError, KeyError):  # a container's user may have no name
            self._send_command(ca.ClientNameRequest(getpass.getuser()))
        self._connect_finished.set()
        return reader

    async def _receive_responses(self, reader: asyncio.StreamReader) -> None:
        data = bytearray()
        while True:
            data, command, missing_byte_count = read_from_bytestream(data, ca.SERVER)
            match command:
                case _ if command is ca.NEED_DATA:
                    data = data + await reader.readexactly(missing_byte_count)
                case ca.VersionResponse():
                    self._version = command.version
                case ca.CreateChanResponse() | ca.SearchResponse():
                    self._resolve_request(command.cid, command)
                case ca.CreateChFailResponse() | ca.NotFoundResponse():
                    self._resolve_request(command.cid, None)
                case ca.ReadNotifyResponse():
                    self._resolve_request(command.ioid, command if command.status.success else None)
                case ca.ErrorResponse():
                    request = command.original_request
                    if request.command == ca.ReadNotifyRequest.ID:
                        self._resolve_request(request.parameter2, None)
                    elif request.command in (ca.CreateChanRequest.ID, ca.SearchRequest.ID):
                        self._resolve_request(request.parameter1, None)

    def _send_command(self, command: Any) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(bytes(command))

    def _send_request(self, request_id: int, command: Any) -> asyncio.Future[Any]:
        """Send `command`, and return the future response with `request_id`."""
        response = self._responses[request_id] = asyncio.get_running_loop().create_future()
        response.add_done_callback(lambda _: self._responses.pop(request_id))
        if self.is_closed:
            response.set_result(None)
        self._send_command(command)
        return response

    def _resolve_request(self, request_id: int, command: Any) -> None:
        if (response := self._responses.get(request_id)) and not response.done():
            response.set_result(command)

    async def search_name(self, name: str) -> None:
        """Ask the server for `name`. A gateway creates channels only for names that it has been asked for."""
        request_id = self._get_request_id()
        with suppress(TimeoutError, ca.CaprotoValueError):  # caproto rejects record names over 59 characters
            request = ca.SearchRequest(name, request_id, ca.DEFAULT_PROTOCOL_VERSION, ca.DO_REPLY)
            await asyncio.wait_for(self._send_request(request_id, request), SEARCH_TIMEOUT_SECONDS)

    def _get_request_id(self) -> int:
        return next(self._request_ids) % 2**32

    @asynccontextmanager
    async def open_channel(self, name: str) -> AsyncIterator[Any]:
        """Yield the `CreateChanResponse` of a new channel, or None. No two channels of one `name` overlap in time."""
        await self._connect_finished.wait()
        await self._name_locks[name].acquire()
        request_id = self._get_request_id()
        creation = self._send_request(request_id, ca.CreateChanRequest(name, request_id, ca.DEFAULT_PROTOCOL_VERSION))
        try:
            yield await asyncio.shield(creation)
        finally:
            creation.add_done_callback(partial(self._clear_channel, name))  # also if it is created after a timeout

    def _clear_channel(self, name: str, creation: asyncio.Future[Any]) -> None:
        if channel := creation.result():
            self._send_command(ca.ClearChannelRequest(channel.sid, channel.cid))
        self._name_locks[name].release()

    def read_channel(self, channel: Any, with_limits: bool = False) -> asyncio.Future[Any]:
        """Return the future `ReadNotifyResponse` of `channel`, as a DBR_CTRL type if `with_limits`, else DBR_TIME."""
        request_id = self._get_request_id()
        data_type = ca.field_types["control" if with_limits else "time"][channel.data_type]
        element_count = 0 if self._version >= DYNAMIC_ARRAY_VERSION else channel.data_count
        return self._send_request(request_id, ca.ReadNotifyRequest(data_type, element_count, channel.sid, request_id))

    def close(self) -> None:
        """Close the connection, and fail all pending requests."""
        self.is_closed = True
        self._connect_finished.set()
        self._task.cancel()
        if self._writer:
            self._writer.transport.abort()
        for request_id in self._responses:
            self._resolve_request(request_id, None)
