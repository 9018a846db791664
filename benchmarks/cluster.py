"""Measure the overhead of Dask: run each workload locally and through one worker per core.

python benchmarks/cluster.py
"""

import logging
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from distributed import LocalCluster

from beamtwin.builtin.rfq.architecture_scan import run_scan
from beamtwin.builtin.rfq.paper_recipes import PaperRecipe
from beamtwin.config.load import load_config, parse_config
from beamtwin.physics.tracker import count_usable_cores
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.generation.generator import generate_table

REPEAT_COUNT = 3
COMMAND_TRACKER_CONFIG = b"""
tracker: [sh, -c, 'echo {\\"y\\": $BEAMTWIN_SEED} > outputs.json']
inputs: {x: {range: [0, 1]}}
outputs: {y: }
"""


def run_generation(config, row_count, scheduler):
    """Return `row_count` simulated rows of `config`, computed on the Dask `scheduler`, or locally if it is None."""
    with (
        tempfile.TemporaryDirectory() as directory,
        generate_table(
            config, row_count, 0, None, Path(directory, "shards"), lambda row_count: None, scheduler
        ) as table,
    ):
        return table


def main():
    """Run the benchmark and print its results."""
    logging.getLogger("beamtwin").setLevel(logging.ERROR)
    lebt = load_config("lebt")
    command_config = parse_config(COMMAND_TRACKER_CONFIG, Path("command.yaml"))
    table = run_generation(lebt, 5000, None)
    inputs, outputs = (
        np.column_stack([table[name] for name in names]) for names in (lebt.inputs, lebt.predicted_outputs)
    )
    recipe = PaperRecipe("scan", 0, 0, epochs=40)

    def scan_architectures(scheduler):
        scan_result = run_scan(lebt, Dataset(inputs, outputs, ()), recipe, (4, 6), (50, 100), 0, scheduler=scheduler)
        return [vars(trial) for trial in scan_result.trials]

    workloads = {
        "`generate lebt`, 100,000 rows": partial(run_generation, lebt, 100_000),
        "A command that returns at once, 200 rows": partial(run_generation, command_config, 200),
        "`scan` of four sizes, 5,000 rows, 40 epochs": scan_architectures,
    }
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    print(f"{count_usable_cores()} cores, the best of {REPEAT_COUNT}\n\n| Work | Local | Dask |\n| --- | --- | --- |")
    with LocalCluster(n_workers=count_usable_cores(), threads_per_worker=1, **loopback_options) as cluster:
        for name, run_workload in workloads.items():
            seconds = {None: [], cluster.scheduler_address: []}
            results = []
            for scheduler in list(seconds) * REPEAT_COUNT:
                start = time.perf_counter()
                results.append(run_workload(scheduler))
                seconds[scheduler].append(time.perf_counter() - start)
                np.testing.assert_equal(results[-1], results[0])
            print(f"| {name} |", *(f"{min(times):.1f} s |" for times in seconds.values()), flush=True)


if __name__ == "__main__":
    main()
