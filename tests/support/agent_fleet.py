"""Many agents in one process, which share one Channel Access server and one worker process.

Each agent has its own config, state directory and PV client. Sharing saves two imports of torch per agent.
"""

import asyncio
import gc
import logging
import os
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import aioca
import toy_machine
from imperfect_machine import DEFAULT_TIMING, SMALL_NOISE
from truth_auditor import TruthAuditor

AGENT_PREFIX = "TWIN:"  # follows the machine's prefix
RUNNING_PV = "RUNNING"  # put 1 to start an agent, and 0 to stop it


def start_fleet(harness, model_directory, machines):
    """Start the process "agent", which can run one agent for each of `machines`."""
    config_paths = []
    for machine in machines:
        directory = harness.directory / machine.prefix.strip(":")
        directory.mkdir()
        changes = machine.config_changes | {"prefix": machine.prefix + AGENT_PREFIX} | DEFAULT_TIMING
        config_paths.append(toy_machine.write_config(directory, model_directory, changes))
    harness.start_process("agent", [sys.executable, __file__, *config_paths], "agent", "Serving")


class FleetSession:
    """An operator's client of the agent of `machine`, with a `TruthAuditor`. The agent runs until `close`."""

    def __init__(self, machine):
        self.machine = machine
        self.harness = machine.harness
        self.prefix = machine.prefix + AGENT_PREFIX
        assert self.put(RUNNING_PV, 1)
        self.auditor = TruthAuditor(machine, self.prefix)
        self.wait_until = self.auditor.wait_until

    def close(self):
        """Stop the agent, and the machine's sensors, whose monitors would go on using the CPU."""
        self.put(RUNNING_PV, 0)
        for role in SMALL_NOISE:
            self.machine.set_fault(role, "stopped")
        self.machine.set_fault("readback", "stopped", knob="a")
        self.machine.set_fields({"TRUE:B.SCAN": "Passive"})
        self.harness.purge_channels(self.machine.prefix)

    def get(self, suffix, **options):
        """Return the value of the agent's PV `suffix`."""
        return self.harness.get(self.prefix + suffix, **options)

    def put(self, suffix, value):
        """Put `value` to the agent's PV `suffix`, and return whether it was accepted."""
        return self.harness.put(self.prefix + suffix, value)

    @property
    def message(self):
        return str(self.get("MESSAGE", datatype=aioca.DBR_CHAR_STR))

    def wait_for_outcome(self):
        """Wait for the end of the search or move, and return the proposal's state."""
        start_time = self.get("PROPOSAL:STATE").timestamp
        self.wait_until(
            lambda values: (
                values["PROPOSAL:STATE"] not in ("SEARCHING", "APPLYING")
                and values["PROPOSAL:STATE"].timestamp >= start_time
            ),
            "an outcome",
            120,
        )
        return self.get("PROPOSAL:STATE")

    def wait_for_seconds(self, seconds):
        """Wait until the agent has run for another `seconds`."""
        end_time = time.time() + seconds
        self.wait_until(lambda values: values["HEARTBEAT"].timestamp > end_time, "a heartbeat")


class _PrefixedPublisher:
    def __init__(self, server, prefix):
        self._server = server
        self._prefix = prefix

    def publish(self, values, *arguments, **options):
        self._server.publish([(self._prefix + name, value) for name, value in values], *arguments, **options)


async def serve_fleet(config_paths):
    """Serve one agent for each of `config_paths`, until cancelled. The configs may differ only in their PVs."""
    from beamtwin.agent.agent import Agent
    from beamtwin.agent.journal_writer import JournalWriter
    from beamtwin.agent.model_reloader import load_initial_model
    from beamtwin.agent.startup import resolve_operators
    from beamtwin.agent.worker_client import WorkerClient
    from beamtwin.config.load import load_config
    from beamtwin.config.pvs import PVSpec, iter_agent_pvs
    from beamtwin.ioc.ca_addresses import parse_server_addresses
    from beamtwin.ioc.channel_access import ChannelAccessServer

    models = {model.config.prefix: model for model in map(load_initial_model, map(load_config, config_paths))}
    first_model = next(iter(models.values()))
    ranges = {name: output.range for name, output in first_model.service.predictor.manifest.outputs.items()}
    pvs = [*iter_agent_pvs(first_model.config, ranges), PVSpec(RUNNING_PV, "integer", "Runs the agent", "anyone")]
    server = ChannelAccessServer("", [replace(pv, name=prefix + pv.name) for prefix in models for pv in pvs])
    worker = WorkerClient(first_model.config, first_model.service)
    agents = {}
    agent_tasks = {}

    async def run_agent(prefix, started):
        model = models[prefix]
        with closing(JournalWriter(model.config.state)) as journal_writer:
            publisher = _PrefixedPublisher(server, prefix)
            agents[prefix] = Agent(model, resolve_operators(model.config), journal_writer, publisher)
            await agents[prefix].run(started.wait)

    async def handle_put(pv, value, client):
        machine_prefix, _, name = pv.partition(AGENT_PREFIX)
        prefix = machine_prefix + AGENT_PREFIX
        if name != RUNNING_PV:
            await agents[prefix].handle_put(name, value, client)
        elif value:
            started = asyncio.Barrier(2)
            agent_tasks[prefix] = tasks.create_task(run_agent(prefix, started))
            await started.wait()
        else:
            agent_tasks[prefix].cancel()

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(worker.run())
        await worker.ready.wait()
        gc.freeze()
        with (
            patch("beamtwin.agent.agent.WorkerClient", return_value=worker),
            patch.object(worker, "run", asyncio.Event().wait),  # it is running already
            patch("aioca.purge_channel_caches"),  # an agent that stops would close the others' channels
        ):
            async with server.open_server(parse_server_addresses(os.environ), handle_put):
                await asyncio.Future()


if __name__ == "__main__":
    from beamtwin.ioc.common import run_until_signal

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("beamtwin").setLevel(logging.INFO)
    run_until_signal(serve_fleet(list(map(Path, sys.argv[1:]))))
