"""Soak-test the agent with a suspended client, many clients, and a large config. The clients are camonitors.

python benchmarks/soak.py [--minutes 20]
"""

import asyncio
import re
import signal
import subprocess
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import aioca
import follower
import numpy as np
from common import create_parser, list_agent_pids, open_harness, report_targets
from processes import read_cpu_seconds, read_resident_mb

# isort: split
from epics_harness import find_epics_tool, wait_until

# Keeps every 101st update and each PV's last one, because complete logs would take gigabytes.
DECIMATE_AWK_SCRIPT = (
    'NR % 101 == 0 {print} {last[$1] = $0} END {for (pv in last) print "last", last[pv]; print "count", NR}'
)
TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d+"


class MonitorClient:
    """A camonitor process on `pvs`, whose decimated output is written to `log_path`."""

    def __init__(self, pvs, log_path):
        self.log_path = log_path
        self.monitor = subprocess.Popen(
            [find_epics_tool("camonitor"), "-t", "sc", "-g", "17", *pvs], stdout=subprocess.PIPE
        )
        with log_path.open("w") as output, self.monitor.stdout:
            self.decimator = subprocess.Popen(["awk", DECIMATE_AWK_SCRIPT], stdin=self.monitor.stdout, stdout=output)

    def close(self):
        """Stop the processes."""
        self.monitor.kill()
        self.monitor.wait()
        self.decimator.wait()

    def read_results(self, start_time):
        """Return the ages in ms of the logged updates after `start_time`, each PV's last value and the update count."""
        lines = self.log_path.read_text().splitlines()
        timestamps = [
            [datetime.fromisoformat(text).timestamp() for text in re.findall(TIMESTAMP_PATTERN, line)]
            for line in lines
            if line.startswith("TWIN")
        ]
        last_values = {line.split()[1]: float(line.split()[-1]) for line in lines if line.startswith("last")}
        return (
            [1e3 * (arrival_time - input_time) for input_time, arrival_time in timestamps if input_time > start_time],
            last_values,
            int(lines[-1].split()[1]),
        )


async def drive_input(rate, seconds):
    """Write a sine wave to input 0 at `rate` Hz for `seconds`."""
    start = time.monotonic()
    for index in range(round(rate * seconds)):
        await asyncio.sleep(start + index / rate - time.monotonic())
        await aioca.caput("IN:0", 0.5 + 0.4 * np.sin(index / 100 + 1), timeout=None)


def run_load_test(harness, name, pvs, client_count, rate, seconds, suspend=False):
    """Yield the targets for `client_count` clients of `pvs` at `rate` Hz. `suspend` stops the first with SIGSTOP."""
    agent_pid = harness.processes["agent"].pid
    with ExitStack() as stack:
        clients = [MonitorClient(pvs, harness.directory / f"client-{index}.log") for index in range(client_count)]
        for client in clients:
            stack.callback(client.close)
        wait_until(lambda: len(list(Path(f"/proc/{agent_pid}/fd").iterdir())) > client_count, 60)
        time.sleep(3)
        if suspend:
            clients[0].monitor.send_signal(signal.SIGSTOP)
        start_time = time.time()
        initial_cpu_seconds = read_cpu_seconds(agent_pid)
        memory = []
        drive_future = asyncio.run_coroutine_threadsafe(drive_input(rate, seconds), harness.network.loop)
        while not drive_future.done():
            memory.append(read_resident_mb(list_agent_pids(harness)))
            time.sleep(1)
        drive_future.result()
        cpu_fraction = (read_cpu_seconds(agent_pid) - initial_cpu_seconds) / (time.time() - start_time)
        clients[0].monitor.send_signal(signal.SIGCONT)
        final_values = {pv: float(harness.get(pv)) for pv in pvs}
        time.sleep(10 if suspend else 1)
    ages, last_values, counts = zip(*(client.read_results(start_time) for client in clients), strict=True)
    first_active = 1 if suspend else 0
    p50, p99 = np.percentile(np.concatenate(ages[first_active:]), [50, 99])
    delivered = min(counts[first_active:]) / len(pvs) / (round(rate * seconds) + 1)
    print(
        f"{name}: the agent used {cpu_fraction:.0%} of a core; the slowest client got {delivered:.2%} of the updates",
        flush=True,
    )
    yield f"{name}: data under 10 ms old at p50", f"{p50:.2f} ms (p99 {p99:.2f})", p50 < 10
    complete_count = sum(last == final_values for last in last_values)
    yield (
        f"{name}: clients with the last value of every PV",
        f"{complete_count} of {client_count}",
        complete_count == client_count,
    )
    growth = max(memory) / memory[0] - 1
    yield f"{name}: memory flat within 5 %", f"{memory[0]:.0f} MB, {growth:+.2%} at most", growth <= 0.05


def start_machine(harness, size):
    """Restart the IOC and the agent with `size` inputs and outputs, and return the prediction PVs."""
    directory = harness.directory / str(size)
    directory.mkdir()
    config = follower.write_machine(directory, input_count=size, output_count=size)
    harness.purge_channels()
    for name in list(harness.processes):
        harness.stop_process(name)
    harness.start_soft_ioc(follower.build_database(size))
    harness.start_agent(config)
    harness.propose()
    return follower.list_prediction_pvs(size)


def measure_wide_move(harness):
    """Apply one proposal, and yield the targets for its outcome and for the heartbeat interval."""
    start_time = time.monotonic()
    proposal_id = harness.propose()
    search_seconds = time.monotonic() - start_time
    heartbeats = harness.monitor("TWIN:HEARTBEAT")
    harness.put("TWIN:ACCEPT", proposal_id)
    state = harness.wait_for_outcome()
    time.sleep(2)
    max_interval = np.diff([heartbeat.timestamp for heartbeat in heartbeats]).max()
    yield "200 x 200: a proposal is applied", f"{state}; ready in {search_seconds:.2f} s", state == "APPLIED"
    yield "200 x 200: the heartbeat keeps time meanwhile", f"{max_interval:.3f} s at most", max_interval < 1.1


def main():
    """Run the benchmark and print its results."""
    parser = create_parser(__doc__)
    parser.add_argument(
        "--minutes", type=float, default=20, help="duration of the long run; the others take a twentieth of it"
    )
    seconds = 60 * parser.parse_args().minutes
    with open_harness() as harness:
        pvs = start_machine(harness, 6)
        targets = [*run_load_test(harness, "20 clients at 120 Hz, one suspended", pvs, 20, 120, seconds, suspend=True)]
        targets += run_load_test(harness, "200 clients at 10 Hz", pvs, 200, 10, seconds / 20)
        targets += run_load_test(harness, "200 x 200 at 120 Hz", start_machine(harness, 200), 1, 120, seconds / 20)
        targets += measure_wide_move(harness)
    report_targets(targets)


if __name__ == "__main__":
    main()
