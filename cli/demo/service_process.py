"""Supervised child processes for the demo's agent and console, which restart if they are killed.

A child receives its service's name, then (config, port). It sends one message once it is serving.
"""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import sys
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any, Literal

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.osutil.async_child_process import AsyncChildProcess
from beamtwin.osutil.child_process import Channel

RESTART_DELAY_SECONDS = 3.0  # long enough for the user to see the outage

ServiceName = Literal["agent", "console"]
ServeFunction = Callable[[Config, int, Callable[[], None]], Coroutine[Any, Any, None]]


async def supervise_service(
    name: ServiceName, config: Config, port: int, start_event: asyncio.Event, ready_event: asyncio.Event
) -> None:
    """Run the service `name` on `port` in a child process until cancelled, and restart it if it is killed.

    The child imports its libraries immediately and serves after `start_event`. `ready_event` is set once it serves.
    """
    target = _run_agent if name == "agent" else _run_console  # its name identifies the process in `ps`
    while True:
        async with aclosing(AsyncChildProcess(target)) as child:
            await start_event.wait()
            child.send((config, port))
            with suppress(EOFError):
                await child.receive_async()
                ready_event.set()
            if await child.wait_async() > 0:
                raise BeamtwinError(f"the demo's {name} has failed")
        print(f"The {name} was stopped. It starts again in {RESTART_DELAY_SECONDS:g} s.", flush=True)
        await asyncio.sleep(RESTART_DELAY_SECONDS)


def _run_agent(channel: Channel) -> None:
    parent_pid = os.getppid()
    from beamtwin.agent.model_reloader import load_initial_model
    from beamtwin.ioc.agent_ioc import serve_agent
    from beamtwin.ioc.ca_addresses import parse_server_addresses

    def serve(config: Config, port: int, on_started: Callable[[], None]) -> Coroutine[Any, Any, None]:
        addresses = parse_server_addresses({**os.environ, "EPICS_CAS_SERVER_PORT": str(port)})
        return serve_agent(load_initial_model(config), addresses, on_started)

    config = _run_service(channel, serve)
    if os.getppid() != parent_pid:  # a killed parent cannot remove its temporary directory
        shutil.rmtree(config.state, ignore_errors=True)


def _run_console(channel: Channel) -> None:
    from beamtwin.agent.pv.ca_transport import install_libca_exception_handler
    from beamtwin.screens.console.access import AccessPolicy, ConsoleMode
    from beamtwin.screens.console.server import serve_console

    async def serve(config: Config, port: int, on_started: Callable[[], None]) -> None:
        install_libca_exception_handler()
        await serve_console(config, AccessPolicy(config, ConsoleMode.DEMO), port, lambda address: on_started())

    _run_service(channel, serve)


def _run_service(channel: Channel, serve: ServeFunction) -> Config:
    """Run `serve` until a signal arrives, with the config and port from `channel`. Return that config."""
    from beamtwin.ioc.common import run_until_signal

    logging.basicConfig(format="%(message)s")
    message: tuple[Config, int] = channel.receive()
    config, port = message
    try:
        run_until_signal(serve(config, port, lambda: channel.send("ready")))
    except BeamtwinError as error:
        sys.exit(f"beamtwin: {error}")
    return config
