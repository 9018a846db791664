"""A Channel Access server whose PVs carry the timestamps of wrong clocks. C records copy them through TSEL.

Run as a script, with the port as its argument. No put can set a C record's timestamp, so it comes from a link.
"""

import asyncio
import os
import sys
import time

from caproto import ChannelInteger
from caproto.asyncio.server import run

CLOCK_OFFSETS = {"behind": -40.0, "ahead": 365 * 86400.0}  # in seconds
TICK_PERIOD_SECONDS = 0.04  # shorter than a ramp's step, so that each put has its own timestamp
READY_TEXT = "The clocks are running"


def main():
    """Serve CLOCK:SOURCE:<name> for each of `CLOCK_OFFSETS`, until killed."""
    os.environ["EPICS_CA_SERVER_PORT"] = sys.argv[1]
    channels = {name: ChannelInteger(value=0) for name in CLOCK_OFFSETS}

    async def update_timestamps(_):
        print(READY_TEXT, flush=True)
        while True:
            for name, channel in channels.items():
                await channel.write(0, timestamp=time.time() + CLOCK_OFFSETS[name])
            await asyncio.sleep(TICK_PERIOD_SECONDS)

    run({f"CLOCK:SOURCE:{name}": channel for name, channel in channels.items()}, startup_hook=update_timestamps)


if __name__ == "__main__":
    main()
