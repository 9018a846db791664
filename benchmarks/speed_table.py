"""Print the table of speed benchmarks: python benchmarks/speed_table.py [PART ...], which `make bench` runs.

Each part is a script in this directory, and runs in a separate process. Its details go to standard error.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

PARTS = (
    "starting",
    "predicting",
    "growth",
    "tracker",
    "tracker_scaling",
    "training",
    "importing",
    "latency",
    "calibrated_latency",
    "serving",
    "proposal",
    "phase_space_speed",
    "console",
)
PEERS_PYTHON = Path(__file__).parents[1] / ".venv-peers" / "bin" / "python"  # from `make install-peers`
PARTS_IMPORTING_PEERS = {"predicting", "tracker"}
ROWS_FILE_VARIABLE = "BEAMTWIN_BENCHMARK_ROWS"


class ResultRow(NamedTuple):
    """One formatted row of the table."""

    description: str
    measured: str
    baseline: str
    ratio: str  # Measured over baseline; lower is better.
    target: str
    is_met: bool


def _format_quantity(value, unit):
    return f"{value:,.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()


def compare_with_baseline(description, measured, unit, baseline_name, baseline, max_ratio):
    """Return a row whose target is that `measured` / `baseline` is at most `max_ratio`."""
    baseline_text = f"{baseline_name}: {_format_quantity(baseline, unit)}"
    ratio = measured / baseline
    return ResultRow(
        description,
        _format_quantity(measured, unit),
        baseline_text,
        f"{ratio:.3g}",
        f"≤ {max_ratio:.3g}",
        bool(ratio <= max_ratio),
    )


def compare_with_limit(description, measured, unit, limit):
    """Return a row whose target is that `measured` is at most `limit`."""
    ratio = f"{measured / limit:.3g}" if limit else ""
    return ResultRow(
        description,
        _format_quantity(measured, unit),
        "",
        ratio,
        f"≤ {_format_quantity(limit, unit)}",
        bool(measured <= limit),
    )


def report_rows(rows):
    """Print `rows` and exit non-zero if a target is missed. In a part's subprocess, write them for the parent."""
    rows = list(rows)
    if ROWS_FILE_VARIABLE in os.environ:
        Path(os.environ[ROWS_FILE_VARIABLE]).write_text(json.dumps(rows))
        return
    print("\n| What | Ours | Against | Ratio | Target | Met |\n" + "| --- " * 6 + "|")
    for *cells, is_met in rows:
        print(f"| {' | '.join(cells)} | {'yes' if is_met else '**no**'} |")
    sys.exit(not all(row.is_met for row in rows))


def run_part(part):
    """Run the script `part` in a subprocess and return its rows."""
    with tempfile.NamedTemporaryFile() as file:
        print(f"\n== {part}", file=sys.stderr, flush=True)
        script = Path(__file__).with_name(f"{part}.py")
        environment = {**os.environ, ROWS_FILE_VARIABLE: file.name}
        python = PEERS_PYTHON if part in PARTS_IMPORTING_PEERS else sys.executable
        if subprocess.run([python, script], env=environment, stdout=sys.stderr, check=False).returncode:
            return [ResultRow(f"{script.name} did not finish", "", "", "", "", False)]
        return [ResultRow(*row) for row in json.load(file)]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"unknown part {unknown.pop()}; the parts are {', '.join(PARTS)}")
    all_rows = [row for part in sys.argv[1:] or PARTS for row in run_part(part)]
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    report_rows(all_rows)
