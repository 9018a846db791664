"""Generate PV traffic while models are promoted. Shared with the benchmarks."""

import asyncio
import time
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import aioca
import numpy as np
from epics_harness import wait_until

from beamtwin.config.measurements import INVALID_SEVERITY
from beamtwin.storage.model_directory import read_manifest
from beamtwin.storage.model_store import ModelStore


def _is_valid(update):
    return update.ok and update.severity < INVALID_SEVERITY


class TrafficLog(NamedTuple):
    """The monitor updates of one input and one prediction."""

    input_updates: list
    predictions: list
    latencies: list  # seconds from an input's timestamp to the client's receipt of its first prediction

    @property
    def dropped_updates(self):
        """The input updates whose timestamp is on no valid prediction."""
        predicted_timestamps = {update.raw_stamp for update in self.predictions if _is_valid(update)}
        return [update for update in self.input_updates if update.raw_stamp not in predicted_timestamps]

    @property
    def interruptions(self):
        """The prediction updates that are disconnections or INVALID."""
        return [update for update in self.predictions if not _is_valid(update)]


@contextmanager
def generate_traffic(harness, setpoint_pv, input_pv, prediction_pv, center, rate_hz=120):
    """Put a sine wave of ±10 % about `center` to `setpoint_pv` at `rate_hz`, and yield a `TrafficLog`.

    `input_pv` is the PV that the agent monitors for that input. On exit, wait for the last input's prediction.
    """
    log = TrafficLog(harness.monitor(input_pv), [], [])
    received_timestamps = set()
    stop_event = asyncio.Event()

    def record_prediction(update):
        log.predictions.append(update)
        if update.ok and update.raw_stamp not in received_timestamps:
            received_timestamps.add(update.raw_stamp)
            log.latencies.append(time.time() - update.timestamp)

    async def monitor_predictions():
        options = {"format": aioca.FORMAT_TIME, "all_updates": True, "notify_disconnect": True}
        aioca.camonitor(prediction_pv, record_prediction, **options)

    async def drive_setpoint():
        start_time = time.monotonic()
        for index in count():
            await asyncio.sleep(start_time + index / rate_hz - time.monotonic())
            if stop_event.is_set():
                return
            await aioca.caput(setpoint_pv, center * (1 + 0.1 * np.sin(index / 10 + 1)), wait=True)

    harness.network.run_coroutine(monitor_predictions())
    wait_until(lambda: log.predictions)
    future = asyncio.run_coroutine_threadsafe(drive_setpoint(), harness.network.loop)
    try:
        wait_until(lambda: len(log.input_updates) > 10)
        yield log
    finally:
        stop_event.set()
        future.result(20)
    final_timestamp = harness.get(input_pv).raw_stamp
    wait_until(lambda: log.input_updates[-1].raw_stamp >= final_timestamp)
    wait_until(lambda: log.input_updates[-1].raw_stamp in received_timestamps)


def force_promote(config, model_number):
    """Promote `model_number` without validation, which is left to the agent. Return the model's version."""
    store = ModelStore(config)
    promoted_numbers = store.list_promoted()
    store.set_promoted(promoted_numbers, [*promoted_numbers, model_number], f"Promoted model {model_number}.")
    return read_manifest(store.get_directory(model_number)).version
