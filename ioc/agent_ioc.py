"""Run the agent with its Channel Access and PV Access servers."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack, closing
from importlib.util import find_spec

from beamtwin.agent.agent import Agent
from beamtwin.agent.journal_writer import JournalWriter
from beamtwin.agent.model_reloader import ServedModel
from beamtwin.agent.startup import resolve_operators
from beamtwin.config.pvs import Alarm, Publisher, PVValue, iter_agent_pvs

from .ca_addresses import ServerAddresses
from .channel_access import ChannelAccessServer

SHUTDOWN_DELAY_SECONDS = 0.05  # for the last updates to reach the clients


class _CompositePublisher:
    def __init__(self, servers: Sequence[Publisher]) -> None:
        self._servers = servers

    def publish(
        self, values: Iterable[tuple[str, PVValue]], alarm: Alarm = Alarm.NONE, timestamp: int | None = None
    ) -> None:
        values = list(values)
        for server in self._servers:
            server.publish(values, alarm, timestamp)


async def serve_agent(
    served_model: ServedModel, addresses: ServerAddresses, on_started: Callable[[], None] = lambda: None
) -> None:
    """Run the agent until cancelled. The servers stop after it, so that clients receive a ramp's final state."""
    config = served_model.config
    outputs = served_model.service.predictor.manifest.outputs
    pvs = list(iter_agent_pvs(config, {name: output.range for name, output in outputs.items()}))
    channel_access = ChannelAccessServer(config.prefix, pvs)
    pv_access = None
    if config.pva and find_spec("p4p"):
        from .pv_access import PVAccessServer

        pv_access = PVAccessServer(config.prefix, pvs)
    async with AsyncExitStack() as stack:
        journal_writer = stack.enter_context(closing(JournalWriter(config.state)))
        publisher = _CompositePublisher([channel_access, pv_access]) if pv_access else channel_access
        agent = Agent(served_model, resolve_operators(config), journal_writer, publisher)

        async def start_servers() -> None:
            await stack.enter_async_context(channel_access.open_server(addresses, agent.handle_put))
            if pv_access:
                await stack.enter_async_context(pv_access.open_server(agent.handle_put))
            gc.freeze()  # a full collection of torch's objects would block the event loop for 50 ms
            on_started()

        try:
            await agent.run(start_servers)
        finally:
            await asyncio.sleep(SHUTDOWN_DELAY_SECONDS)
