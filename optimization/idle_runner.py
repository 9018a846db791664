"""Run a task at idle scheduling priority, falling back to normal priority if it is starved of CPU time."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

MAX_WAIT_SECONDS = 0.08
LOAD_SAMPLE_COUNT = 3
LOAD_SAMPLE_PERIOD_SECONDS = 0.001


class _StarvedError(Exception):
    pass


def _set_idle_priority() -> None:
    """Use SCHED_IDLE, which any thread preempts at once. A thread with a high nice value runs on for milliseconds."""
    with suppress(AttributeError, OSError):  # Linux only, and some sandboxes refuse
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _count_runnable_threads() -> int:
    """Return the number of other threads on this host that are running or waiting for a CPU, or 0 if it is unknown."""
    try:
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
    except OSError:
        return 0


def _has_spare_cpu() -> bool:
    """Return whether a CPU that this process may use is free. The load average alone lags by up to a minute."""
    cpu_count = len(os.sched_getaffinity(0))
    if os.getloadavg()[0] >= cpu_count:
        return False
    for _ in range(LOAD_SAMPLE_COUNT):
        if _count_runnable_threads() < cpu_count:
            return True
        time.sleep(LOAD_SAMPLE_PERIOD_SECONDS)
    return False


class IdleRunner:
    """Runs tasks in an idle-priority thread. It cannot regain priority, so a starved task restarts in the caller."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, initializer=_set_idle_priority)

    def run[Result](self, task: Callable[[Callable[[], None]], Result]) -> Result:
        """Return the result of `task`, which must often call the checkpoint function that it is passed."""
        if not _has_spare_cpu():  # a starved thread takes a second to reach a checkpoint
            return task(lambda: None)
        start_time = time.monotonic()

        def run_in_idle_thread() -> Result:
            start_cpu_time = time.thread_time()

            def check_starvation() -> None:
                if time.monotonic() - start_time - (time.thread_time() - start_cpu_time) > MAX_WAIT_SECONDS:
                    raise _StarvedError

            return task(check_starvation)

        try:
            return self._executor.submit(run_in_idle_thread).result()
        except _StarvedError:
            return task(lambda: None)
