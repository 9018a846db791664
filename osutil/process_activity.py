"""Distinguish a process that waits for CPU time from one that hangs, by its threads' states in /proc."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

STARVED_CPU_FRACTION = 0.2  # a runnable thread that gets less of a CPU is starved
_CLOCK_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Indices into a stat file's fields after the command name; see proc_pid_stat(5).
_STATE_INDEX = 0
_CPU_TIME_INDICES = (11, 12)  # user and system
_POLICY_INDEX = 38


class ThreadActivity(NamedTuple):
    """A thread's scheduling state."""

    state: str  # R: running or waiting for a CPU; S: sleeping; D: waiting for I/O; T: stopped
    cpu_seconds: float
    has_idle_priority: bool


class ProcessActivity(NamedTuple):
    """The threads of a process by ID, at the monotonic `time`."""

    time: float
    threads: dict[int, ThreadActivity]

    def compute_active_seconds(self, previous: ProcessActivity) -> float:
        """Return the time since `previous` that counts toward a timeout: all except the time spent waiting for a CPU.

        A busy loop therefore counts by its CPU time, and a deadlocked or stopped process by the elapsed time.
        """
        elapsed_seconds = self.time - previous.time
        cpu_seconds = sum(self._get_cpu_seconds_since(previous, thread_id) for thread_id in self.threads)
        states = {thread.state for thread in self.threads.values()}
        is_progressing = "R" in states or (cpu_seconds > 0 and states != {"S"})  # also if swapping or throttled
        return min(cpu_seconds, elapsed_seconds) if is_progressing else elapsed_seconds

    def has_starved_idle_thread(self, previous: ProcessActivity) -> bool:
        """Return whether an idle-priority thread is runnable now and at `previous`, yet got little CPU time."""
        min_cpu_seconds = STARVED_CPU_FRACTION * (self.time - previous.time)
        return any(
            thread.has_idle_priority
            and thread_id in previous.threads
            and thread.state == previous.threads[thread_id].state == "R"
            and self._get_cpu_seconds_since(previous, thread_id) < min_cpu_seconds
            for thread_id, thread in self.threads.items()
        )

    def _get_cpu_seconds_since(self, previous: ProcessActivity, thread_id: int) -> float:
        previous_thread = previous.threads.get(thread_id)
        return self.threads[thread_id].cpu_seconds - (previous_thread.cpu_seconds if previous_thread else 0.0)


def read_process_activity(process_id: int) -> ProcessActivity:
    """Return the present activity of `process_id`. A process that has exited has no threads."""
    threads = {}
    with suppress(OSError):
        for directory in Path(f"/proc/{process_id}/task").iterdir():
            with suppress(OSError):  # the thread has exited
                fields = (directory / "stat").read_text(errors="replace").rpartition(")")[2].split()
                threads[int(directory.name)] = ThreadActivity(
                    fields[_STATE_INDEX],
                    sum(int(fields[index]) for index in _CPU_TIME_INDICES) / _CLOCK_TICKS_PER_SECOND,
                    int(fields[_POLICY_INDEX]) == os.SCHED_IDLE,
                )
    return ProcessActivity(time.monotonic(), threads)
