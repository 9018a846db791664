"""The distinction between a starved process and a hung one."""

import os
import subprocess

import pytest
from epics_harness import wait_until

from beamtwin.osutil.process_activity import ProcessActivity, ThreadActivity, read_process_activity


@pytest.mark.parametrize(
    ("state", "cpu_seconds", "expected_seconds", "is_starved"),
    [
        pytest.param("R", 0.1, 0.1, True, id="starved"),
        pytest.param("R", 10.0, 10.0, False, id="busy_loop"),
        pytest.param("S", 0.0, 10.0, False, id="deadlock"),
        pytest.param("S", 0.1, 10.0, False, id="polling_loop"),
        pytest.param("T", 0.0, 10.0, False, id="stopped"),
        pytest.param("D", 0.1, 0.1, False, id="swapping"),
    ],
)
def test_only_time_waiting_for_cpu_is_excluded(state, cpu_seconds, expected_seconds, is_starved):
    sleeping_thread = ThreadActivity("S", 5.0, False)
    previous = ProcessActivity(0.0, {1: sleeping_thread, 2: ThreadActivity(state, 1.0, True)})
    current = ProcessActivity(10.0, {1: sleeping_thread, 2: ThreadActivity(state, 1.0 + cpu_seconds, True)})
    assert current.compute_active_seconds(previous) == pytest.approx(expected_seconds)
    assert current.has_starved_idle_thread(previous) == is_starved


def test_activity_has_state_cpu_time_and_priority():
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as process:
        try:
            wait_until(lambda: read_process_activity(process.pid).threads[process.pid].cpu_seconds > 0)
            assert not read_process_activity(process.pid).threads[process.pid].has_idle_priority
            os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))
            thread = read_process_activity(process.pid).threads[process.pid]
            assert (thread.state, thread.has_idle_priority) == ("R", True)
        finally:
            process.kill()
    assert not read_process_activity(process.pid).threads
