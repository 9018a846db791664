"""The console's HTTP and WebSocket server."""

from __future__ import annotations

import asyncio
import logging
import math
import os
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.pvs import CONFIG, CommandName
from beamtwin.config.schema import Config

from .access import AccessPolicy, ConsoleMode
from .feed import ConsoleFeed
from .layout import ConsoleLayout

log = logging.getLogger(__name__)

STATIC_DIRECTORY = Path(__file__).parent / "page"
MAX_OPEN_PAGES = 200
MAX_REQUEST_BYTES = 4096
NICENESS = 5
STOP_COMMANDS = ((CommandName.ABORT, 1), (CommandName.ENABLE, 0))
RESPONSE_HEADERS = {
    # Plotly styles its plots inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class _ConsoleServer:
    def __init__(self, config: Config, access: AccessPolicy) -> None:
        self._access = access
        self._layout = ConsoleLayout(config, access.mode == ConsoleMode.DEMO)
        self.feed = ConsoleFeed(config.prefix, self._layout.pv_specs, self._layout.trend_pvs)
        self._prefix = config.prefix
        self._socket_count = 0
        self.app = web.Application(middlewares=[self._check_origin], client_max_size=MAX_REQUEST_BYTES)
        self.app.on_response_prepare.append(_add_headers)
        static_files = {f"/{path.name}": path for path in STATIC_DIRECTORY.iterdir()}
        static_files["/"] = STATIC_DIRECTORY / "index.html"
        static_files["/plotly.min.js"] = Path(str(files("plotly")), "package_data", "plotly.min.js")
        self.app.add_routes(web.get(route, _make_file_handler(path)) for route, path in static_files.items())
        self.app.router.add_get("/feed", self._handle_feed)
        self.app.router.add_get("/rights", self._handle_rights)
        self.app.router.add_post("/put", self._handle_put)

    @web.middleware
    async def _check_origin(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if reason := self._access.find_origin_error(request.headers.get("Host", ""), request.headers.get("Origin")):
            raise web.HTTPForbidden(text=reason)
        return await handler(request)

    async def _handle_rights(self, request: web.Request) -> web.Response:
        return web.json_response({"mode": self._access.mode, "operates": self._access.can_operate(_get_token(request))})

    async def _handle_feed(self, request: web.Request) -> web.WebSocketResponse:
        if self._socket_count >= MAX_OPEN_PAGES:
            raise web.HTTPServiceUnavailable(text=f"{MAX_OPEN_PAGES} pages are open already.")
        socket = web.WebSocketResponse(compress=False, max_msg_size=MAX_REQUEST_BYTES, heartbeat=30)
        await socket.prepare(request)

        async def send_messages() -> None:
            with self.feed.subscribe(self._layout.document) as queue, suppress(ConnectionError):
                while message := await queue.get():
                    await socket.send_str(message)
                await socket.close()

        send_task = asyncio.create_task(send_messages())
        self._socket_count += 1
        try:
            async for _ in socket:  # pages send no messages; reading detects the disconnect
                pass
        finally:
            self._socket_count -= 1
            send_task.cancel()
        return socket

    def _is_config_consistent(self) -> bool:
        """Return False if the agent has a different config, so that a proposal could move a knob that is not shown."""
        client = self.feed.client
        return not client.is_agent_alive or client.values.get(self._prefix + CONFIG) == self._layout.document["digest"]

    async def _handle_put(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
            pv = body["pv"]
            value = body["value"]
            if request.content_type != "application/json" or not isinstance(pv, str) or not math.isfinite(value):
                raise ValueError
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            raise web.HTTPBadRequest(text='Send JSON: {"pv": NAME, "value": NUMBER}.') from error
        access_error = self._access.find_put_error(pv, _get_token(request))
        if access_error or not self._layout.is_whatif(pv):
            suffix = f" {access_error}" if access_error else ""
            log.info("%s puts %.12g to %r.%s", request.remote, value, pv[:80], suffix)
        if access_error:
            raise web.HTTPForbidden(text=access_error)
        if not self._is_config_consistent() and (pv.removeprefix(self._prefix), value) not in STOP_COMMANDS:
            raise web.HTTPConflict(text="The agent's config differs from the console's; restart the console.")
        if put_error := await self.feed.client.put_value(pv, float(value)):
            raise web.HTTPConflict(text=put_error)
        return web.Response(status=204)


def _get_token(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _make_file_handler(path: Path) -> Handler:
    async def send_file(request: web.Request) -> web.StreamResponse:
        return web.FileResponse(path)

    return send_file


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(RESPONSE_HEADERS)


def _lower_priority() -> None:
    """Lower this process's scheduling priority, so that it does not preempt the agent or its clients on one host."""
    with suppress(AttributeError, OSError):  # Linux only, and some sandboxes refuse
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(NICENESS)


async def serve_console(config: Config, access: AccessPolicy, port: int, on_started: Callable[[str], None]) -> None:
    """Serve the console for `config` on `port` until cancelled. `on_started` is called with the page's URL."""
    _lower_priority()
    console = _ConsoleServer(config, access)
    runner = web.AppRunner(console.app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, access.host, port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise BeamtwinError(
                f"cannot listen on {access.host} port {port}: {cause}; see --host and --port"
            ) from error
        on_started(f"http://{access.url_host}:{runner.addresses[0][1]}/")
        await console.feed.run()
    finally:
        await runner.cleanup()
