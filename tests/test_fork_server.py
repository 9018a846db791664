"""A forked command must be indistinguishable from one in a new interpreter, or the other tests prove nothing."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from epics_harness import BEAMTWIN_COMMAND


def is_forked(pid):
    """Return whether the process `pid` was forked from the server."""
    return b"fork_server.py" in Path(f"/proc/{pid}/cmdline").read_bytes()


@pytest.mark.parametrize("arguments", [["--help"], ["history", "absent.yaml"], ["history"], ["run", "absent.yaml"]])
def test_output_and_exit_code_match_new_interpreter(tmp_path, arguments):
    forked, fresh = (
        subprocess.run([*prefix, *BEAMTWIN_COMMAND, *arguments], cwd=tmp_path, capture_output=True, check=False)
        for prefix in ([], ["env"])
    )
    assert (forked.returncode, forked.stdout, forked.stderr) == (fresh.returncode, fresh.stdout, fresh.stderr)


def test_agent_and_its_worker_are_forked_children(start_toy_agent):
    harness = start_toy_agent()
    harness.propose()
    (worker_pid,) = harness.get_child_pids("agent")
    assert is_forked(harness.processes["agent"].pid)
    assert is_forked(worker_pid)
    assert os.getpgid(worker_pid) == worker_pid
    assert harness.stop_process("agent", signal.SIGKILL) == -signal.SIGKILL


@pytest.mark.parametrize(("environment", "expect_fork"), [({"OTHER": "7"}, True), ({"OMP_NUM_THREADS": "77"}, False)])
def test_startup_variable_requires_new_interpreter(harness, environment, expect_fork):
    command = [*BEAMTWIN_COMMAND, "console", "lebt", "--port", 0]
    process = harness.start_process("console", command, ready_text="The console", environment=environment)
    assert is_forked(process.pid) == expect_fork
