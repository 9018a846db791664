"""Hot-swap the served model 100 times while an input changes at 120 Hz.

python benchmarks/swaps.py [SWAPS]
"""

import sys
import time

import numpy as np
from common import list_agent_pids, open_harness, report_targets
from follower import build_database, write_machine
from processes import read_resident_mb

# isort: split
import reload_traffic

from beamtwin import load_model
from beamtwin.config.load import load_config
from beamtwin.storage.model_store import ModelStore

INPUT_COUNT = 14
OUTPUT_COUNT = 6
MODEL_COUNT = 5


def format_latencies(traffic):
    """Return the p50, p99 and maximum latency of `traffic` as text."""
    p50, p99, maximum = 1e3 * np.percentile(traffic.latencies[1:], [50, 99, 100])
    return f"p50 {p50:.2f}, p99 {p99:.1f}, at most {maximum:.0f} ms"


def main(swap_count=100):
    """Run the benchmark and print its results."""
    with open_harness() as harness:
        config = load_config(write_machine(harness.directory, INPUT_COUNT, OUTPUT_COUNT))
        for index in range(MODEL_COUNT):
            model = load_model(config.model)
            model.network.offset.add_(index + 1)
            ModelStore(config).add_model(model.save, None)
        harness.start_soft_ioc(build_database(INPUT_COUNT))
        harness.start_agent(config.file)
        harness.propose()
        pids = list_agent_pids(harness)
        swap_delays = []
        memory = []
        with reload_traffic.generate_traffic(harness, "IN:0", "IN:0", "TWIN:PRED:Y0", 0.5) as baseline_traffic:
            time.sleep(10)
        with reload_traffic.generate_traffic(harness, "IN:0", "IN:0", "TWIN:PRED:Y1", 0.5) as traffic:
            for swap_index in range(swap_count):
                start_time = time.perf_counter()
                harness.wait_for_value("TWIN:MODEL", reload_traffic.force_promote(config, 1 + swap_index % MODEL_COUNT))
                swap_delays.append(time.perf_counter() - start_time)
                memory.append(read_resident_mb(pids))
    print(
        f"From an input to its prediction: {format_latencies(baseline_traffic)} with no swaps; "
        f"{format_latencies(traffic)} with them."
    )
    print(f"From a promotion to the swap: {np.median(swap_delays):.2f} s, and at most {max(swap_delays):.2f} s.")
    print(f"Memory: {memory[swap_count // 10]:.0f} MB after a tenth of the swaps, and {memory[-1]:.0f} MB after all.")
    report_targets(
        [
            (
                f"No update lost in {swap_count} swaps",
                f"{len(traffic.dropped_updates)} of {len(traffic.input_updates)}",
                not traffic.dropped_updates,
            ),
            ("No disconnection or INVALID value", len(traffic.interruptions), not traffic.interruptions),
        ]
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
