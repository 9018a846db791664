"""Time the trackers on one and two cores, and one RFQ, for which the paper's PARMTEQM takes 30 s."""

import numpy as np
from common import time_call
from speed_table import compare_with_baseline, compare_with_limit, report_rows

from beamtwin.config.load import load_config
from beamtwin.physics.tracker import load_tracker, track
from beamtwin.training.generation.generator import sample_inputs

ROUND_COUNT = 7


def time_tracker(name, rows, **options):
    """Return the seconds that the tracker `name` takes for `rows`."""
    return time_call(track, load_tracker(name), rows, 0, **options)


def measure_two_core_speedup(name, count):
    """Return the result row for `count` rows of the tracker `name` on two cores against one."""
    rows = sample_inputs(load_config(name), count, 2027)
    rounds = [[time_tracker(name, rows, workers=workers) for workers in (1, 2)] for _ in range(1 + ROUND_COUNT)]
    one_core_seconds, two_core_seconds = np.median(rounds[1:], axis=0)  # The first round may compile.
    return compare_with_baseline(
        f"Tracking {count:,} rows of `{name}` on two cores",
        two_core_seconds,
        "s",
        "one core",
        one_core_seconds,
        1 / 1.8,
    )


def measure_single_rfq(particles, design_count=200):
    """Return the result row for the slowest of `design_count` RFQ designs, each tracked alone."""
    rows = sample_inputs(load_config("rfq-design"), design_count, 2027)
    single_rows = ({key: column[[row]] for key, column in rows.items()} for row in range(design_count))
    times = [1e3 * time_tracker("rfq-design", row, particles=particles) for row in single_rows]
    print(f"{particles} particles: {np.mean(times):.1f} ms on average")
    return compare_with_limit(
        f"One RFQ, {particles:,} particles, the slowest of {design_count} designs", max(times), "ms", 100
    )


if __name__ == "__main__":
    report_rows(
        [
            measure_two_core_speedup("lebt", 10_000),
            measure_two_core_speedup("rfq-design", 400),
            measure_single_rfq(40_000),
        ]
    )
