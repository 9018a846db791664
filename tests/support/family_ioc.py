"""A Channel Access IOC for one machine of the family: python family_ioc.py MACHINE_NAME"""

import asyncio
import os
import sys

import numpy as np
from caproto import ChannelDouble
from caproto.asyncio.server import start_server
from machine_family import READING_RATE_HZ, recreate_machine


async def serve_machine(machine):
    """Serve a setpoint and a readback for each knob, and a reading of each output."""
    setpoints = [ChannelDouble(value=value) for value in machine.start.tolist()]
    readbacks = [ChannelDouble(value=value) for value in machine.start.tolist()]
    readings = [ChannelDouble(value=value) for value in machine.compute_outputs(machine.start).tolist()]
    database = {}
    for suffix, names, channels in (
        ("SP", machine.knobs, setpoints),
        ("RB", machine.knobs, readbacks),
        ("READ", machine.outputs, readings),
    ):
        database |= {f"{name}:{suffix}": channel for name, channel in zip(names, channels, strict=True)}

    async def scan_records(_):
        print("Serving", flush=True)
        rng = np.random.default_rng(0)
        while True:
            settings = np.array([channel.value for channel in setpoints])
            values = machine.sample_readbacks(settings, rng).tolist()
            values += machine.sample_readings(machine.compute_outputs(settings), rng).tolist()
            for channel, value in zip([*readbacks, *readings], values, strict=True):
                await channel.write(value)
            await asyncio.sleep(1 / READING_RATE_HZ)

    await start_server(database, interfaces=["127.0.0.1"], startup_hook=scan_records)


if __name__ == "__main__":
    os.environ["EPICS_CA_SERVER_PORT"] = os.environ["EPICS_CAS_SERVER_PORT"]  # caproto reads only the first
    asyncio.run(serve_machine(recreate_machine(sys.argv[1])))
