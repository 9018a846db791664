"""Measure the agent's idle CPU use, startup time and what-if latency, at a typical PV count and ten times that."""

import asyncio
import time
from contextlib import ExitStack

import aioca
import follower
import numpy as np
from common import list_agent_pids, open_harness, time_call
from p4p.client.asyncio import Context
from processes import read_cpu_seconds, read_resident_mb
from speed_table import compare_with_baseline, compare_with_limit, report_rows

# isort: split
from epics_harness import BEAMTWIN_COMMAND

from beamtwin.config.load import load_config

IDLE_SECONDS = 20
PUT_COUNT = 200
TYPICAL_VARIABLE_COUNT = 20


def measure_cpu_percent(harness, name):
    """Return the CPU use of the idle agent and its worker process on the machine `name`, in % of one core."""
    harness.start_agent(name, "--state", f"state-{name}")
    harness.wait_for_value("TWIN:TRUST", "OK")
    time.sleep(8)  # Wait until the worker process has started.
    initial_cpu_seconds = sum(map(read_cpu_seconds, list_agent_pids(harness)))
    time.sleep(IDLE_SECONDS)
    cpu_percent = 100 * (sum(map(read_cpu_seconds, list_agent_pids(harness))) - initial_cpu_seconds) / IDLE_SECONDS
    assert harness.get("TWIN:TRUST") != "NO_DATA"
    harness.purge_channels()
    harness.stop_process("agent")
    harness.stop_process("machine")
    return cpu_percent


def measure_idle_load(harness, name):
    """Yield the idle CPU use against a C IOC with constant values, and a virtual machine with noisy readbacks."""
    config = load_config(name)
    harness.start_machine(name)
    pvs = {pv for spec in config.inputs.values() for pv in spec.pvs} | {pv for pv, _ in config.conditions}
    pvs |= {pv for spec in config.observed_outputs.values() for pv in (spec.pv, spec.divide_by) if pv}
    records = [f'record(ao, "{pv}") {{ field(VAL, {float(harness.get(pv))}) field(PINI, YES) }}' for pv in pvs]
    jittering_percent = measure_cpu_percent(harness, name)
    harness.start_soft_ioc("\n".join(records))
    yield compare_with_limit(f"The agent on `{name}`, idle", measure_cpu_percent(harness, name), "% of a core", 2)
    yield compare_with_limit("… while every readback jitters at 20 Hz", jittering_percent, "% of a core", 2)


async def measure_whatif_latency(protocol, output_count):
    """Return the median latency in ms from a what-if put over `protocol` to the update of the last output."""
    arrived = asyncio.Event()
    times = []
    output_pv = f"TWIN:WHATIF:PRED:Y{output_count - 1}"

    async def handle_update(_):
        arrived.set()

    with ExitStack() as stack:
        context = stack.enter_context(Context("pva")) if protocol == "PVA" else None
        put, monitor = (context.put, context.monitor) if context else (aioca.caput, aioca.camonitor)
        stack.callback(monitor(output_pv, handle_update).close)
        await asyncio.wait_for(arrived.wait(), 30)
        for value in np.linspace(0.1, 0.9, PUT_COUNT).tolist():
            await asyncio.sleep(0.02)
            arrived.clear()
            start_time = time.perf_counter()
            await put("TWIN:WHATIF:X0", value)
            await asyncio.wait_for(arrived.wait(), 5)
            times.append(1e3 * (time.perf_counter() - start_time))
    return np.median(times)


def measure_agent(harness, count):
    """Return measurements by (description, unit) for a machine with `count` inputs and `count` outputs."""
    directory = harness.directory / str(count)
    directory.mkdir()
    config = follower.write_machine(directory, count, count, 2000)
    measurements = {}
    harness.start_soft_ioc(follower.build_database(count))
    start_time = time.perf_counter()
    harness.start_process("check", [*BEAMTWIN_COMMAND, "check", config])
    assert harness.processes["check"].wait(60) == 0, harness.read_log("check")
    measurements["`check`", "s"] = time.perf_counter() - start_time
    start_time = time.perf_counter()
    harness.stop_process("check")
    harness.start_agent(config)
    harness.wait_for_value("TWIN:TRUST", "OK", "EXTRAPOLATING")
    measurements["`run`, to its first prediction", "s"] = time.perf_counter() - start_time
    harness.propose()
    measurements["A proposal", "s"] = time_call(harness.propose)
    for protocol in ("CA", "PVA"):
        measurements[f"A what-if over {protocol}", "ms"] = harness.network.run_coroutine(
            measure_whatif_latency(protocol, count)
        )
    measurements["The agent's memory", "MB"] = read_resident_mb(list_agent_pids(harness))
    harness.purge_channels()
    harness.stop_process("agent")
    harness.stop_process("machine")
    return measurements


def main():
    """Run the benchmark and print its results."""
    large_count = 10 * TYPICAL_VARIABLE_COUNT
    with open_harness() as harness:
        rows = list(measure_idle_load(harness, "rfq"))
        typical = measure_agent(harness, TYPICAL_VARIABLE_COUNT)
        large = measure_agent(harness, large_count)
    for (description, unit), value in large.items():
        label = f"{description}, {large_count} inputs and outputs"
        rows.append(compare_with_baseline(label, value, unit, "a tenth", typical[description, unit], 10))
    report_rows(rows)


if __name__ == "__main__":
    main()
