"""Republish the machine's inputs and permit status, so that a display needs no other IOC."""

from __future__ import annotations

import asyncio
import math

from beamtwin.config import pvs
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.pvs import Alarm, Publisher
from beamtwin.config.schema import Config

from .machine_state import MachineState

PUBLISH_PERIOD_SECONDS = 0.2  # sufficient for displays, and adds little prediction latency
INPUTS_PER_BATCH = 10  # a pending prediction runs between two batches


async def mirror_inputs(config: Config, machine: MachineState, publisher: Publisher) -> None:
    """Publish changes of the inputs and permit status of `machine` periodically, until cancelled."""
    published_values: dict[str, float | None] = {}

    def publish_if_changed(pv: str, value: float | None) -> None:
        if pv not in published_values or published_values[pv] != value:
            published_values[pv] = value
            publisher.publish(
                [(pv, math.nan if value is None else value)], Alarm.NO_INPUT if value is None else Alarm.NONE
            )

    publisher.publish([(pvs.CONFIG, pvs.compute_config_digest(config))])
    while True:
        publish_if_changed(pvs.PERMITTED, int(not machine.get_permit_fault(machine.latest_readings)))
        for input_count, name in enumerate(config.inputs, 1):
            try:
                publish_if_changed(pvs.get_input_pv(name), machine.get_input(name, machine.latest_readings))
            except UnusableValueError:
                publish_if_changed(pvs.get_input_pv(name), None)
            if input_count % INPUTS_PER_BATCH == 0:
                await asyncio.sleep(0)
        await asyncio.sleep(PUBLISH_PERIOD_SECONDS)
