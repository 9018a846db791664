"""Run a program in its own process group, and terminate the group when the program exits or the parent disconnects.

Unlike a thread in the child, this stops any program, even a hung one, with its descendants. It is a script with few
imports, for a fast start: process_supervisor.py SOCKET_DESCRIPTOR DIRECTORY PROGRAM [ARGUMENT ...]
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

GRACE_PERIOD_SECONDS = 2.0  # from SIGTERM to SIGKILL, so that mpirun can terminate its ranks
EXIT_CANNOT_START = 127  # the shell's convention
EXIT_SIGNAL_BASE = 128  # plus the signal number, as in a shell


def wait_for_disconnection(descriptor: int, timeout_ms: int | None = None) -> bool:
    """Return whether the peer of the socket `descriptor` disconnects within `timeout_ms`. Consumes no data."""
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    return bool(poller.poll(timeout_ms))


def _terminate_group(group_id: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group_id, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_PERIOD_SECONDS
        while time.monotonic() < deadline:
            os.killpg(group_id, 0)  # raises once the group is empty
            time.sleep(0.005)
        os.killpg(group_id, signal.SIGKILL)


def main(descriptor: int, directory: str, command: list[str]) -> int:
    """Run `command` and return its exit status. If the socket `descriptor` disconnects, also remove `directory`."""
    try:
        program = subprocess.Popen(command, process_group=0, close_fds=False)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return EXIT_CANNOT_START
    is_finished = threading.Event()

    def wait_and_notify(wait: Callable[[], object]) -> None:
        wait()
        is_finished.set()

    for wait in (program.wait, lambda: wait_for_disconnection(descriptor)):
        threading.Thread(target=wait_and_notify, args=[wait], daemon=True).start()
    is_finished.wait()
    _terminate_group(program.pid)
    if wait_for_disconnection(descriptor, timeout_ms=0):
        shutil.rmtree(directory, ignore_errors=True)
        return EXIT_SIGNAL_BASE + signal.SIGTERM
    status = program.wait()
    return status if status >= 0 else EXIT_SIGNAL_BASE - status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
