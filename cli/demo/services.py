"""Startup and ordered shutdown of the demo's services."""

from __future__ import annotations

import asyncio
import os
import socket
import threading
import webbrowser
from pathlib import Path

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config, Metrics, Operator
from beamtwin.ioc.ca_addresses import parse_server_addresses
from beamtwin.ioc.loopback import LOOPBACK, build_loopback_environment, find_free_port, start_stub_repeater

from .machine_ioc import DemoMachineIOC
from .service_process import supervise_service
from .status_printer import StatusPrinter


async def serve_demo(
    config: Config, state_directory: Path, error_seed: int | None, port: int, open_browser: bool
) -> None:
    """Run the virtual machine, the agent and the console until cancelled. A `port` of 0 selects a free one."""
    machine_port = find_free_port()
    agent_port = find_free_port()
    port = _require_free_port(port) if port else find_free_port()
    os.environ.update(build_loopback_environment(agent_port, machine_port))
    repeater = await start_stub_repeater()
    os.environ.update(EPICS_CA_REPEATER_PORT=str(repeater.get_extra_info("sockname")[1]))
    safety = config.safety.model_copy(update={"operators": (Operator(host=LOOPBACK),)})
    overrides = {
        "safety": safety,
        "state": state_directory,
        "pva": False,  # a PV Access server would listen for searches on every interface
        "auto_propose": True,
        "metrics": Metrics(host=LOOPBACK, port=0),
    }
    config = config.model_copy(update=overrides)
    machine_ready = asyncio.Event()
    agent_ready = asyncio.Event()
    console_ready = asyncio.Event()
    console_url = f"http://{LOOPBACK}:{port}/"

    async def serve_machine() -> None:
        server = await asyncio.to_thread(DemoMachineIOC, config, error_seed)
        addresses = parse_server_addresses({**os.environ, "EPICS_CAS_SERVER_PORT": str(machine_port)})
        await server.serve(addresses, machine_ready.set)

    async def print_status() -> None:
        await agent_ready.wait()
        await console_ready.wait()
        if open_browser:
            threading.Thread(target=webbrowser.open, args=[console_url], daemon=True).start()
        await StatusPrinter(config, console_url).run()

    services = (
        print_status(),
        supervise_service("console", config, port, machine_ready, console_ready),
        supervise_service("agent", config, agent_port, machine_ready, agent_ready),
        serve_machine(),
    )
    tasks = list(map(asyncio.create_task, services))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:  # sequentially, so the machine is still up while the agent stops a ramp
            task.cancel()
            await asyncio.wait([task])
        repeater.close()


def _require_free_port(port: int) -> int:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise BeamtwinError(f"--port: {port} cannot be used ({os.strerror(error.errno or 0)})") from error
    return port
