"""Check that each command's time and memory grow at most linearly, from a typical input size to ten times that.

python benchmarks/growth.py [COMMAND ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from processes import BEAMTWIN_ARGUMENTS, measure_process
from speed_table import ResultRow, report_rows

from beamtwin.storage.journal import Journal
from beamtwin.storage.journal_entry import EntryKind, JournalEntry

# (command, unit of size, typical size). Input files whose names end in a size are created on demand.
COMMANDS = (
    ("generate lebt --samples {n} --seed 9 --out output.parquet", "`lebt` rows", 20_000),
    ("generate rfq --samples {n} --seed 9 --out output.parquet", "`rfq` rows", 500),
    ("generate lebt-phase-space --samples {n} --seed 9 --out output.h5", "rows of images", 500),
    ("simulate lebt --input ../lebt-{n}.csv", "rows of CSV", 10_000),
    ("init --data ../lebt-{n}.csv --inputs q1,q2,q3 --outputs size_x --out new.yaml", "rows of CSV", 50_000),
    ("train lebt --data ../lebt-{n}.parquet --recipe quick --out model", "rows, `quick`", 10_000),
    ("predict lebt --input ../lebt-{n}.csv", "rows of CSV", 50_000),
    ("predict lebt-phase-space --input ../lebt-phase-space-{n}.h5 --out output.h5", "rows of images", 30),
    ("evaluate lebt --data ../lebt-{n}.parquet --report page.html", "rows, with a report", 50_000),
    ("scan lebt --data ../lebt-{n}.parquet --epochs 5 --out scan", "rows, 5 epochs", 2000),
    ("design rfq-design --calls {n} --refine 0 --out front.csv", "calls", 12_000),
    ("retrain lebt --data ../lebt-{n}.csv --state state", "measurements", 300),
    ("export ../wide-{n} --out model.onnx", "inputs and outputs", 20),
    ("display ../wide-{n}.yaml --out displays", "inputs and outputs", 20),
    ("history lebt --state ../journal-{n} --format csv", "entries", 5000),
)


def write_journal(state_directory, count):
    """Create a journal of `count` write entries in `state_directory`."""
    state_directory.mkdir()
    journal = Journal(state_directory)
    for index in range(count):
        journal.append(JournalEntry(EntryKind.WRITE, "", index // 50, {"values": {"q1": index / 7, "q2": -index / 9}}))
    journal.close()


def write_wide_config(config_path, count):
    """Write a config with `count` inputs and `count` outputs, and train its model in a subprocess."""
    tune = {"limits": [0, 1], "max_step": 0.2, "ramp_rate": 1}
    inputs = {f"x{index}": {"range": [0, 1], "setpoint": f"IN:{index}", "tune": tune} for index in range(count)}
    outputs = {f"y{index}": None for index in range(count)}
    config_path.write_text(json.dumps({"inputs": inputs, "outputs": outputs, "model": config_path.stem}))
    script = f"import follower; follower.train_follower_model({str(config_path)!r}, 2000)"
    measure_process("-c", script, directory=Path(__file__).parent)


def create_input(path):
    """Create the input at `path`, whose stem is NAME-SIZE."""
    name, size = path.stem.rsplit("-", 1)
    if name == "journal":
        write_journal(path, int(size))
    elif name == "wide":
        write_wide_config(path.with_suffix(".yaml"), int(size))
    else:
        measure_process(*BEAMTWIN_ARGUMENTS, "generate", name, "--samples", size, "--seed", 2027, "--out", path)


def measure_command(root, command):
    """Create the missing inputs of `command` under `root`, run it, and return its resource usage."""
    for argument in command.split():
        if argument.startswith("../") and not (path := root / argument[3:]).exists():
            create_input(path)
    with tempfile.TemporaryDirectory(dir=root) as directory:
        return measure_process(*BEAMTWIN_ARGUMENTS, *command.split(), directory=directory)


def measure_scaling(root, requested_commands):
    """Yield a result row for each of `requested_commands`, or for every command if it is empty."""
    for command, size_unit, size in COMMANDS:
        if (name := command.split()[0]) in requested_commands or not requested_commands:
            typical, large = (measure_command(root, command.format(n=count)) for count in (size, 10 * size))
            ratios = large.seconds / typical.seconds, large.peak_mb / typical.peak_mb
            yield ResultRow(
                f"`{name}`, {10 * size:,} {size_unit}",
                f"{large.seconds:.1f} s, {large.peak_mb:.0f} MB",
                f"a tenth: {typical.seconds:.1f} s, {typical.peak_mb:.0f} MB",
                "{:.1f}, {:.1f}".format(*ratios),
                "≤ 10",
                max(ratios) <= 10,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        report_rows(measure_scaling(Path(temporary_directory), sys.argv[1:]))
