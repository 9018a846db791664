"""Measure the startup time of the command line. Each result is the median of interleaved runs."""

import sys
import time
from statistics import median

from common import open_harness
from processes import BEAMTWIN_ARGUMENTS, measure_process
from speed_table import compare_with_baseline, compare_with_limit, report_rows

from beamtwin.config.builtin import MACHINES_DIRECTORY

ROUND_COUNT = 7
IMPORT_TORCH = "import os, torch; os._exit(0)"  # Excludes interpreter shutdown.
MAX_OVERHEAD_SECONDS = 0.5  # Beyond the import of torch.


def measure_commands(directory):
    """Yield the result rows for `--help`, a config error and a one-row prediction, run in `directory`."""
    (directory / "bad.yaml").write_text((MACHINES_DIRECTORY / "rfq.yaml").read_text().replace("max_step", "max_stop"))
    (directory / "row.csv").write_text("q1,q2,q3,q4,q5,q6\n6.1,-5.2,4.3,-4.4,5.5,-6.6\n")
    runs = {
        "help": lambda: measure_process(*BEAMTWIN_ARGUMENTS, "--help"),
        "error": lambda: measure_process(*BEAMTWIN_ARGUMENTS, "run", "bad.yaml", directory=directory, should_fail=True),
        "predict": lambda: measure_process(
            *BEAMTWIN_ARGUMENTS, "predict", "lebt", "--input", "row.csv", directory=directory
        ),
        "torch": lambda: measure_process("-c", IMPORT_TORCH),
    }
    rounds = [{name: run().seconds for name, run in runs.items()} for _ in range(1 + ROUND_COUNT)][1:]
    seconds = {name: median(timings[name] for timings in rounds) for name in runs}
    yield compare_with_limit("`--help`", seconds["help"], "s", 0.3)
    yield compare_with_limit("A config error", seconds["error"], "s", 0.3)
    max_ratio = 1 + MAX_OVERHEAD_SECONDS / seconds["torch"]
    yield compare_with_baseline(
        "`predict`, one row", seconds["predict"], "s", "importing torch", seconds["torch"], max_ratio
    )


def time_demo(harness):
    """Return the seconds until `beamtwin demo` prints its first prediction, which it reads over Channel Access."""
    start_time = time.perf_counter()
    harness.start_process("demo", [sys.executable, *BEAMTWIN_ARGUMENTS, "demo"], ready_text="transmission predicted")
    seconds = time.perf_counter() - start_time
    harness.stop_process("demo")
    return seconds


def main():
    """Run the benchmark and print its results."""
    with open_harness() as harness:
        rows = list(measure_commands(harness.directory))
        demo_times = [time_demo(harness) for _ in range(4)][1:]  # The first run may compile.
    report_rows([*rows, compare_with_limit("`demo`, to its first prediction", median(demo_times), "s", 6)])


if __name__ == "__main__":
    main()
