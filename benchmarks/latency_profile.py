"""Profile the stages of one live prediction: python benchmarks/latency_profile.py

The agent is instrumented to timestamp each stage. Linux's monotonic clock is common to all processes.
"""

import json
import sys
import time
from pathlib import Path

import aioca
import follower
import numpy as np
from common import open_harness
from latency import RATES_HZ, time_puts

from beamtwin.agent.pv.monitors import MonitorDispatcher
from beamtwin.cli.main import app
from beamtwin.ioc.channel_access import ChannelAccessServer
from beamtwin.surrogate.inference.session import InferenceSession

RUN_SECONDS = 10
CASES = [(protocol, rate) for protocol in ("ca", "pva") for rate in RATES_HZ]
# Stage name: (class, method name, whether the stage ends at the start or the end of that call).
STAGES = {
    "The put, the C IOC and libca": (aioca.Subscription, "_Subscription__queue_value", "start"),
    "From libca's thread to the event loop": (MonitorDispatcher, "_queue_update", "start"),
    "Checking the input": (InferenceSession, "replay", "start"),
    "The network": (InferenceSession, "replay", "end"),
    "Novelty, trust and limits": (ChannelAccessServer, "publish", "start"),
}
LAST_STAGE = "Sending, and the client's six callbacks"


def run_instrumented_agent(config, output_path):
    """Run the agent, and write the timestamps of each stage to `output_path` as JSON when it exits."""
    timestamps = {stage: [] for stage in STAGES}

    def instrument_method(method, edge, times):
        def call_method(*arguments, **options):
            start_time = time.perf_counter()
            result = method(*arguments, **options)
            times.append(start_time if edge == "start" else time.perf_counter())
            return result

        return call_method

    for stage, (owner, name, edge) in STAGES.items():
        setattr(owner, name, instrument_method(getattr(owner, name), edge, timestamps[stage]))
    app(["run", config], standalone_mode=False)
    Path(output_path).write_text(json.dumps(timestamps))


def main():
    """Run the benchmark and print its results."""
    with open_harness() as harness:
        config = follower.write_machine(harness.directory, input_count=6, output_count=6)
        timestamps_path = harness.directory / "timestamps.json"
        harness.start_soft_ioc(follower.build_database(6))
        harness.start_process("agent", [sys.executable, __file__, config, timestamps_path], "agent")
        harness.get("TWIN:HEARTBEAT", timeout=60)
        harness.propose()  # Wait until the worker process has started.
        pvs = follower.list_prediction_pvs(6)
        runs = [
            harness.network.run_coroutine(
                time_puts(pvs, protocol, np.linspace(0.05, 0.95, RUN_SECONDS * rate), rate, False)
            )
            for protocol, rate in CASES
        ]
        harness.purge_channels()
        harness.stop_process("agent")
        timestamps = json.loads(timestamps_path.read_text())
    columns = []
    for put_times, arrivals in runs:
        stage_times = [put_times]
        for times in [*timestamps.values(), [arrival_time for arrival_time, _ in arrivals[-1]]]:
            stage_times.append(np.take(times, np.searchsorted(times, stage_times[-1]), mode="clip"))
        columns.append(1e6 * np.median([*np.diff(stage_times, axis=0), stage_times[-1] - put_times], axis=1))
    titles = (f"{protocol.upper()}, {rate} Hz" for protocol, rate in CASES)
    print(f"| Stage, p50 in µs | {' | '.join(titles)} |\n" + "| --- " * (1 + len(CASES)) + "|")
    for stage, *durations in zip([*STAGES, LAST_STAGE, "In all"], *columns, strict=True):
        print(f"| {stage} | {' | '.join(f'{duration:.0f}' for duration in durations)} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        run_instrumented_agent(*sys.argv[1:])
    else:
        main()
