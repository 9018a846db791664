"""A Channel Access proxy that caches as the CA gateway (epics-extensions/ca-gateway) does by default.

- A search for a new name connects to it upstream, and that connection is kept. There is no negative reply.
- A channel can be created only for a name that is connected upstream.
- The first channel of a name starts a DBR_CTRL read and then a monitor, and the last one stops the monitor.
- Reads wait for the monitor's first update, and are then answered from the latest update.
- Puts are forwarded. DBR_CLASS_NAME is answered with a fixed string.

Unlike the gateway, it serves only a PV's native, DBR_TIME and DBR_CTRL types, and has one upstream server.
"""

import asyncio
import re
from collections import Counter
from contextlib import suppress
from itertools import count

import caproto as ca
from caproto._commands import read_from_bytestream

VERSION = ca.DEFAULT_PROTOCOL_VERSION
EVENT_MASK = ca.SubscriptionType.DBE_VALUE | ca.SubscriptionType.DBE_ALARM


async def iter_commands(reader, sender_role):
    """Yield the commands that a peer with `sender_role` sends to `reader`, until it disconnects."""
    data = bytearray()
    with suppress(EOFError, OSError):
        while True:
            data, command, missing_byte_count = read_from_bytestream(data, sender_role)
            if command is ca.NEED_DATA:
                data = data + await reader.readexactly(missing_byte_count)
            else:
                yield command


class _CachedPV:
    """The upstream channel of one name, and its cache."""

    def __init__(self):
        self.upstream = None  # the CreateChanResponse
        self.channel_count = 0
        self.subscription_id = None
        self.properties = None
        self.update = None
        self.pending_replies = []  # functions to call at the next connection or update
        self.subscribers = {}

    def flush_replies(self):
        replies, self.pending_replies = self.pending_replies, []
        for send_reply in replies:
            send_reply()

    def encode_value(self, response_class, request, request_id):
        """Return the cached value as a `response_class` message of the type that `request` asks for."""
        metadata = None
        if request.data_type in ca.time_types:
            metadata = self.update.metadata
        elif request.data_type in ca.control_types:
            metadata = self.properties.metadata
            metadata.severity = self.update.metadata.severity
        data = self.update.data
        return bytes(response_class(data, request.data_type, len(data), 1, request_id, metadata=metadata))


class CachingGateway(asyncio.DatagramProtocol):
    """Serves on `port` the PVs of the server on `upstream_port` whose names match `name_pattern`."""

    def __init__(self, port, upstream_port, name_pattern=".*"):
        self.port = port
        self.pvs = {}
        self.search_counts = Counter()  # by "udp" and "tcp"
        self._upstream_port = upstream_port
        self._name_pattern = re.compile(name_pattern)
        self._request_ids = count(1)
        self._callbacks = {}
        self.client_writers = []

    async def start(self):
        """Connect upstream, and listen on 127.0.0.1."""
        reader, self._upstream_writer = await asyncio.open_connection("127.0.0.1", self._upstream_port)
        for command in (ca.VersionRequest(0, VERSION), ca.HostNameRequest("gateway"), ca.ClientNameRequest("gateway")):
            self._upstream_writer.write(bytes(command))
        self._receive_task = asyncio.create_task(self._receive_upstream(reader))
        self._server = await asyncio.start_server(self._serve_client, "127.0.0.1", self.port)
        loop = asyncio.get_running_loop()
        self._udp_transport, _ = await loop.create_datagram_endpoint(lambda: self, ("127.0.0.1", self.port))

    async def stop(self):
        """Close every socket."""
        for resource in (self._udp_transport, self._server, self._upstream_writer, *self.client_writers):
            resource.close()
        await self._receive_task
        await self._server.wait_closed()

    def _send_upstream(self, build_request, callback):
        request_id = next(self._request_ids)
        self._callbacks[request_id] = callback
        self._upstream_writer.write(bytes(build_request(request_id)))
        return request_id

    async def _receive_upstream(self, reader):
        async for command in iter_commands(reader, ca.SERVER):
            match command:
                case ca.CreateChanResponse():
                    self._callbacks.pop(command.cid)(command)
                case ca.SearchResponse():  # from an upstream gateway
                    self._callbacks.pop(command.cid)(command)
                case ca.ReadNotifyResponse() | ca.WriteNotifyResponse():
                    self._callbacks.pop(command.ioid)(command)
                case ca.EventAddResponse() if command.subscriptionid in self._callbacks:
                    self._callbacks[command.subscriptionid](command)

    def datagram_received(self, data, address):
        for command in ca.Broadcaster(ca.SERVER).recv(data, address):
            if isinstance(command, ca.SearchRequest):
                self.search_counts["udp"] += 1
                self._answer_search(command, lambda reply: self._udp_transport.sendto(reply, address))

    def _answer_search(self, request, send):
        name = request.name
        if not self._name_pattern.fullmatch(name):
            return
        if name not in self.pvs:
            self.pvs[name] = _CachedPV()
            self._send_upstream(lambda cid: ca.SearchRequest(name, cid, VERSION), lambda _: self._connect_pv(name))
        pv = self.pvs[name]
        reply = bytes(ca.SearchResponse(self.port, None, request.cid, VERSION))
        if pv.upstream:
            send(reply)
        else:
            pv.pending_replies.append(lambda: send(reply))

    def _connect_pv(self, name):
        def on_connection(response):
            self.pvs[name].upstream = response
            self.pvs[name].flush_replies()

        self._send_upstream(lambda cid: ca.CreateChanRequest(name, cid, VERSION), on_connection)

    def _activate_pv(self, pv):
        channel = pv.upstream

        def on_update(update):
            pv.update = update
            pv.flush_replies()
            for send_update in pv.subscribers.values():
                send_update()

        def on_properties(response):
            pv.properties = response
            if pv.channel_count and not pv.subscription_id:
                time_type = ca.field_types["time"][channel.data_type]
                pv.subscription_id = self._send_upstream(
                    lambda request_id: ca.EventAddRequest(time_type, 0, channel.sid, request_id, 0, 0, 0, EVENT_MASK),
                    on_update,
                )

        control_type = ca.field_types["control"][channel.data_type]
        self._send_upstream(lambda ioid: ca.ReadNotifyRequest(control_type, 1, channel.sid, ioid), on_properties)

    def _release_channel(self, pv, sid):
        pv.subscribers = {key: send_update for key, send_update in pv.subscribers.items() if key[0] != sid}
        pv.channel_count -= 1
        if not pv.channel_count:
            if pv.subscription_id:
                del self._callbacks[pv.subscription_id]
                time_type = ca.field_types["time"][pv.upstream.data_type]
                self._upstream_writer.write(
                    bytes(ca.EventCancelRequest(time_type, pv.upstream.sid, pv.subscription_id))
                )
            pv.subscription_id = pv.update = None
            pv.pending_replies.clear()

    async def _serve_client(self, reader, writer):
        self.client_writers.append(writer)
        channels = {}

        def send(message):
            if not writer.is_closing():
                writer.write(bytes(message))

        send(ca.VersionResponse(VERSION))
        async for command in iter_commands(reader, ca.CLIENT):
            self._process_command(command, channels, send)
        for sid, pv in channels.items():
            self._release_channel(pv, sid)
        writer.close()

    def _process_command(self, command, channels, send):
        match command:
            case ca.EchoRequest():
                send(ca.EchoResponse())
            case ca.SearchRequest():
                self.search_counts["tcp"] += 1
                self._answer_search(command, send)
            case ca.CreateChanRequest():
                self._create_channel(command, channels, send)
            case ca.ClearChannelRequest():
                self._release_channel(channels.pop(command.sid), command.sid)
                send(ca.ClearChannelResponse(command.sid, command.cid))
            case ca.ReadNotifyRequest(data_type=ca.ChannelType.CLASS_NAME):
                class_name = ca.DBR_TYPES[command.data_type](b"Not Supported by Gateway")
                send(ca.ReadNotifyResponse(b"", command.data_type, 1, 1, command.ioid, metadata=class_name))
            case ca.ReadNotifyRequest():
                pv = channels[command.sid]
                pv.pending_replies.append(lambda: send(pv.encode_value(ca.ReadNotifyResponse, command, command.ioid)))
                if pv.update:
                    pv.flush_replies()
            case ca.EventAddRequest():
                pv = channels[command.sid]
                send_update = pv.subscribers[command.sid, command.subscriptionid] = lambda: send(
                    pv.encode_value(ca.EventAddResponse, command, command.subscriptionid)
                )
                if pv.update:
                    send_update()
            case ca.EventCancelRequest():
                del channels[command.sid].subscribers[command.sid, command.subscriptionid]
            case ca.WriteRequest() | ca.WriteNotifyRequest():
                self._forward_put(command, channels[command.sid], send)

    def _create_channel(self, request, channels, send):
        pv = self.pvs.get(request.name)
        if not (pv and pv.upstream):
            send(ca.CreateChFailResponse(request.cid))
            return
        sid = next(self._request_ids)
        channels[sid] = pv
        pv.channel_count += 1
        if pv.channel_count == 1:
            self._activate_pv(pv)
        send(ca.AccessRightsResponse(request.cid, ca.AccessRights.READ | ca.AccessRights.WRITE))
        send(ca.CreateChanResponse(pv.upstream.data_type, pv.upstream.data_count, request.cid, sid))

    def _forward_put(self, request, pv, send):
        data_type = request.data_type
        self._send_upstream(
            lambda ioid: type(request)(request.data, data_type, request.data_count, pv.upstream.sid, ioid),
            lambda response: send(ca.WriteNotifyResponse(data_type, request.data_count, response.status, request.ioid)),
        )
