"""Time and memory of other processes. Imports stay light, because a child inherits its parent's peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BEAMTWIN_ARGUMENTS = ("-P", "-m", "beamtwin")


class ResourceUsage(NamedTuple):
    """The wall time, CPU time and peak resident memory of a process."""

    seconds: float
    cpu_seconds: float
    peak_mb: float


def measure_process(*arguments, directory=None, should_fail=False):
    """Run Python with `arguments` in `directory` and return its resource usage. Exit on an unexpected status."""
    with tempfile.TemporaryFile() as stderr_file:
        start_time = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=stderr_file) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if bool(status) != should_fail:
            stderr_file.seek(0)
            sys.exit(f"{' '.join(command)}\n{stderr_file.read().decode()}")
    return ResourceUsage(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def read_resident_mb(process_ids):
    """Return the total resident memory of `process_ids` in MB."""
    page_count = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in process_ids)
    return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6


def read_cpu_seconds(pid):
    """Return the user and system CPU seconds of process `pid`."""
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")
