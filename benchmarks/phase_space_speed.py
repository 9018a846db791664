"""Measure the latency of `lebt-phase-space`: in Python on one core, and from a put on a C IOC to a client.

python benchmarks/phase_space_speed.py [--paper MODEL]
"""

import asyncio
import os
import time
from collections import defaultdict

import aioca
import numpy as np
import phase_space_sets as sets
import torch
from common import create_parser, open_harness, time_call
from phase_space_ioc import CONFIG, build_database, put_beam_images, write_config
from speed_table import compare_with_limit, report_rows

from beamtwin import load_model
from beamtwin.surrogate.inference.session import InferenceSession

SAMPLE_COUNT = 1000
PUT_COUNT = 600
SLOW_PUT_COUNT = 60
IMAGE_PVS = [f"TWIN:PRED:{name.upper()}" for name in CONFIG.array_outputs]


def measure_python_latencies(model, table):
    """Return each operation's p50 and p99 in ms near the reference settings, where low loss makes it slowest."""
    session = InferenceSession(model)
    times = defaultdict(list)
    defaults = [spec.default for spec in CONFIG.inputs.values()]
    rows = defaults + np.random.default_rng(0).normal(0, 0.3, (SAMPLE_COUNT, 6))
    for index, row in enumerate(rows):
        images = {name: table[name][[index]] for name in CONFIG.array_inputs}
        start_time = time.perf_counter()
        conditioned = model.bind_arrays(images)
        times["new images"].append(time.perf_counter() - start_time)
        session.inputs[:] = row
        times["first transmissions for new images"].append(time_call(session, conditioned.encoded))
        session.inputs[index % 6] += 0.1
        times["transmissions"].append(time_call(session, conditioned.encoded))
        times["all images"].append(time_call(conditioned.predict_arrays, session.inputs[None]))
    return {name: 1e3 * np.percentile(values[5:], [50, 99]) for name, values in times.items()}


async def measure_put_latencies(put, pvs, count, period, background_pvs=None):
    """Return the p50 and p99 in ms from each of `count` calls of `put(index)` until all of `pvs` have changed."""
    pending = set()
    done = asyncio.Event()
    latest = {}
    times = []

    def handle_update(value, index):
        total = float(np.sum(value))
        if latest.setdefault(index, total) != total:
            latest[index] = total
            pending.discard(index)
            if not pending:
                done.set()

    subscriptions = aioca.camonitor(pvs, handle_update, all_updates=True)
    subscriptions += aioca.camonitor(background_pvs or [], lambda *_: None, all_updates=True)
    await asyncio.sleep(1)
    for index, jitter in enumerate(np.random.default_rng(0).uniform(0.8, 1.2, count)):
        pending.update(range(len(pvs)))
        done.clear()
        start = time.perf_counter()
        await put(index)
        await asyncio.wait_for(done.wait(), 5)
        times.append(1e3 * (time.perf_counter() - start))
        await asyncio.sleep(period * jitter)
    for subscription in subscriptions:
        subscription.close()
    return np.percentile(times, [50, 99])


def measure_ca_latencies(harness, table):
    """Return each operation's p50 and p99 in ms through Channel Access."""

    async def put_setpoint(index):
        await aioca.caput("LEBT:Q1:SP", 6.5 + 0.3 * (index % 2) + index / 1e4)

    async def put_images(index):
        specs = CONFIG.array_inputs
        await aioca.caput([spec.readback for spec in specs.values()], [table[name][index].ravel() for name in specs])

    transmission_pvs = ["TWIN:PRED:TRANSMISSION"]
    times = {}
    harness.start_soft_ioc(build_database())
    for rate in (0.001, 5):
        put_beam_images(harness)
        harness.start_agent(write_config(harness.directory, f"array_rate: {rate}"))
        harness.wait_for_value("TWIN:TRUST", "OK")
        harness.propose()  # Wait until the worker process has started.
        label = "transmission, with images at 5 Hz" if rate == 5 else "transmission, with no images"
        times[label] = harness.network.run_coroutine(
            measure_put_latencies(put_setpoint, transmission_pvs, PUT_COUNT, 1 / 60, IMAGE_PVS)
        )
        if rate != 5:
            harness.purge_channels("TWIN:")
            harness.stop_process("agent")
    times["all images"] = harness.network.run_coroutine(
        measure_put_latencies(put_setpoint, IMAGE_PVS, SLOW_PUT_COUNT, 0.3)
    )
    times["new images"] = harness.network.run_coroutine(
        measure_put_latencies(put_images, transmission_pvs, SLOW_PUT_COUNT, 0.3)
    )
    assert harness.put("LEBT:Q1:SP", 5.0)
    times["a proposal"] = 1e3 * np.percentile([time_call(harness.propose) for _ in range(10)], [50, 99])
    return times


def main():
    """Run the benchmark and print its results."""
    parser = create_parser(__doc__)
    parser.add_argument("--paper", help="a model trained with the recipe `paper`, for comparison")
    options = parser.parse_args()
    table = sets.simulate_rows(SAMPLE_COUNT, 4242)
    cores = os.sched_getaffinity(0)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(cores)})
    models = {"default": "lebt-phase-space"} | ({"paper": options.paper} if options.paper else {})
    times = {name: measure_python_latencies(load_model(model, "cpu"), table) for name, model in models.items()}
    os.sched_setaffinity(0, cores)
    with open_harness() as harness:
        times["put to client"] = measure_ca_latencies(harness, table)
    for source, rows in times.items():
        for name, (p50, p99) in rows.items():
            print(f"{source}: {name}: {p50:.2f} / {p99:.2f} ms (p50 / p99)")
    limits = {"transmissions": 2, "all images": 20, "new images": 100}
    default_times = times["default"]
    report_rows(
        compare_with_limit(f"`lebt-phase-space`, {name}, p99", default_times[name][1], "ms", limit_ms)
        for name, limit_ms in limits.items()
    )


if __name__ == "__main__":
    main()
