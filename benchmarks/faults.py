"""Check the safety invariants under random faults, and count the false alarms of healthy machines.

python benchmarks/faults.py [campaign] [false-alarms] [--runs 500] [--jobs 6] [--seed 0]

campaign      injects a fault into each move, with real processes, and audits the machine's hidden truth
false-alarms  operates --machines healthy, noisy machines for --minutes

The seed and a run's index determine its settings and fault. A failed run is printed with the options that repeat it.
"""

import io
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common import create_parser, open_harness, report_targets
from fault_audit import audit_writes
from fault_campaign import FAULT_WEIGHTS, FaultCampaign, Trial
from fault_false_alarms import count_false_alarms
from filelock import FileLock

# isort: split
import toy_machine

PARTS = ("campaign", "false-alarms")
INVARIANTS = {
    "unauthorised": "No write unauthorised",
    "unjournalled": "No write not in the journal",
    "limit": "No write outside a limit, step or rate",
    "ignored": "No move finished in spite of a fault",
    "guard": "No move APPLIED with a guard broken",
    "prediction": "No prediction 5 sigma wrong for 10 s without an alarm",
    "control": "No move failed without a fault",
    "recovery": "No timeout of a move, or of the recovery from a fault",
}
MAX_INVALIDATION_SECONDS = {"freeze": 8, "disconnection": 0.1}


class ShardResult(NamedTuple):
    """The measurements of one process's share of the runs."""

    trials: list[Trial]
    command_count: int
    write_count: int
    race_count: int
    stop_latencies: list[float]
    invalidation_delays: dict[str, list[float]]


def run_shard(options, model_directory, shard_index):
    """Run every `options.jobs`-th trial from `shard_index`, with IOCs, an agent and ports of its own."""
    faults = [name for name in FAULT_WEIGHTS if any(fnmatch(name, pattern) for pattern in options.faults)]
    with redirect_stdout(io.StringIO()), open_harness() as harness:
        with FileLock(f"{model_directory}.lock"):  # agents that all start at once can exceed the harness's timeout
            campaign = FaultCampaign(harness, model_directory)
        try:
            for index in range(options.first_run, options.first_run + options.runs)[shard_index :: options.jobs]:
                campaign.run_trial(options.seed, index, faults)
                trial = campaign.trials[-1]
                duration = trial.end_time - trial.start_time
                status = f"; {trial.violations}\n{trial.log}" if trial.violations else ""
                print(f"run {index}: {trial.fault}, {trial.outcome}, {duration:.0f} s{status}", file=sys.stderr)
            time.sleep(0.5)  # for camonitor's last lines
            measurements = audit_writes(campaign)
        finally:
            campaign.unauthorized_client.disconnect()
            if options.log_directory:
                shutil.copytree(harness.directory, options.log_directory / f"shard-{shard_index}", dirs_exist_ok=True)
    return ShardResult(campaign.trials, len(campaign.authorized_intervals), *measurements, campaign.invalidation_delays)


def print_trials(trials, options):
    """Print the outcomes of `trials` by fault, and the log of each that failed."""
    outcomes = defaultdict(Counter)
    for trial in trials:
        outcomes[trial.fault][trial.outcome] += 1
    for fault, counts in sorted(outcomes.items()):
        print(f"{fault}: {dict(counts)}")
    patterns = " ".join(f"'{pattern}'" for pattern in options.faults)
    for trial in trials:
        if trial.violations:
            print(f"\nRun {trial.index} ({trial.fault}, {trial.outcome}) failed. Repeat it with:")
            print(f"  campaign --seed {options.seed} --first-run {trial.index} --runs 1 --faults {patterns}")
            print(*(f"- {invariant}: {text}" for invariant, text in trial.violations[:5]), trial.log, sep="\n")


def run_campaign(options, model_directory):
    """Run the trials in `options.jobs` processes, and yield the (description, measured, is_met) targets."""
    job_count = min(options.jobs, options.runs)
    with ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        shards = list(executor.map(partial(run_shard, options, model_directory), range(job_count)))
    trials = sorted((trial for shard in shards for trial in shard.trials), key=lambda trial: trial.index)
    print_trials(trials, options)
    write_count = sum(shard.write_count for shard in shards)
    race_count = sum(shard.race_count for shard in shards)
    print(f"\n{len(trials)} runs, {write_count} writes seen; {race_count} overwrote a colleague's put.")
    yield "The monitor saw the ramps", write_count, write_count > sum(shard.command_count for shard in shards)
    counts = Counter(invariant for trial in trials for invariant, _ in trial.violations)
    yield from ((description, counts[name], counts[name] == 0) for name, description in INVARIANTS.items())
    latencies = [latency for shard in shards for latency in shard.stop_latencies]
    yield (
        f"Last write within 100 ms of {len(latencies)} stops",
        f"{1e3 * max(latencies, default=0):.1f} ms at worst",
        counts["stop"] == 0,
    )
    for cause, limit in MAX_INVALIDATION_SECONDS.items():
        if delays := [delay for shard in shards for delay in shard.invalidation_delays.get(cause, ())]:
            description = f"INVALID within {limit} s of a {cause} ({len(delays)})"
            yield description, f"{max(delays):.3f} s at worst", max(delays) <= limit


def main():
    """Run the benchmark and print its results."""
    parser = create_parser(__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--first-run", type=int, default=0, help="the index of the first run")
    parser.add_argument("--jobs", type=int, default=6, help="the number of machines that run concurrently")
    parser.add_argument("--faults", nargs="+", default=["*"], metavar="PATTERN", help="such as 'guard_*'")
    parser.add_argument("--log-directory", type=Path, help="receives each job's logs and journal")
    parser.add_argument("--machines", type=int, default=15)
    parser.add_argument("--minutes", type=float, default=20)
    options = parser.parse_args()
    for pattern in options.faults:
        if not any(fnmatch(name, pattern) for name in FAULT_WEIGHTS):
            parser.error(f"--faults: '{pattern}' matches none of {', '.join(FAULT_WEIGHTS)}")
    parts = options.parts or PARTS
    targets = []
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory) / "model"
        toy_machine.train_model(model_directory)
        if "campaign" in parts:
            targets += run_campaign(options, model_directory)
        if "false-alarms" in parts:
            targets += count_false_alarms(model_directory, options.seed, options.machines, options.minutes)
    report_targets(targets)


if __name__ == "__main__":
    main()
