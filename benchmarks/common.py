"""Shared benchmark utilities. Importing this module puts the test support modules on `sys.path`."""

import argparse
import logging
import os
import platform
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from epics_harness import EpicsHarness, LoopbackNetwork, find_epics_tool


def create_parser(docstring):
    """Return an argument parser whose help shows the script's `docstring` unwrapped."""
    return argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawTextHelpFormatter)


def get_reference_directory(contents):
    """Return the directory that BEAMTWIN_REFERENCE_DATA names. If it is unset, exit and name its `contents`."""
    if "BEAMTWIN_REFERENCE_DATA" not in os.environ:
        sys.exit(f"set BEAMTWIN_REFERENCE_DATA to the directory that contains {contents}")
    return Path(os.environ["BEAMTWIN_REFERENCE_DATA"])


@contextmanager
def open_harness():
    """Yield a loopback EPICS harness in a temporary directory. Exit if EPICS base is not installed."""
    if not find_epics_tool("softIoc"):
        sys.exit("this benchmark needs EPICS base: set EPICS_BASE, or put softIoc on the PATH")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n", flush=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(LoopbackNetwork()) as network,
        EpicsHarness(network, directory) as harness,
    ):
        yield harness


def list_agent_pids(harness):
    """Return the process IDs of the agent of `harness` and its children."""
    return [harness.processes["agent"].pid, *harness.get_child_pids("agent")]


def time_call(function, *arguments, **options):
    """Call `function` and return its wall time in seconds."""
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def report_targets(targets):
    """Print the (description, measured, is_met) rows of `targets`, and exit non-zero if any target is missed."""
    print("\n| Target | Measured | Met |\n| --- | --- | --- |")
    for description, measured, is_met in targets:
        print(f"| {description} | {measured} | {'yes' if is_met else 'NO'} |")
    sys.exit(not all(is_met for *_, is_met in targets))


def run_seeded_parts(docstring, parts):
    """Run the `parts` that the command line selects, and report their targets. Each part maps a seed to its targets."""
    parser = create_parser(docstring)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("parts", nargs="*", choices=parts, metavar="PART", help=", ".join(parts))
    options = parser.parse_args()
    logging.getLogger("beamtwin").setLevel(logging.ERROR)
    report_targets([target for name in options.parts or parts for target in parts[name](options.seed)])
