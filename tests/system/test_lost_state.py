"""A full disk, a crash and an emptied journal, against C IOCs."""

import resource
import signal

import pytest
import toy_machine
from epics_harness import wait_until
from read_only_user import open_read_only_copy

from beamtwin.storage.journal import JOURNAL_FILENAME, read_journal
from beamtwin.storage.journal_checkpoint import ALLOCATION_BYTES


def test_switches_and_ids_survive_full_disk_crash_and_emptied_journal(start_toy_agent):
    changes = {"inputs.a.tune.ramp_rate": 10, "inputs.b.tune.ramp_rate": 40}
    harness = start_toy_agent(changes)
    state_directory = harness.directory / "state"
    proposal_id = harness.propose()
    assert harness.put("TWIN:ACCEPT", proposal_id), harness.message
    (result,) = wait_until(lambda: [entry for entry in read_journal(state_directory) if entry.kind == "result"], 60)
    assert result.details["start"]["spot"] == pytest.approx(toy_machine.compute_spot(**toy_machine.START_SETTINGS))

    agent_pid = harness.processes["agent"].pid
    limits = resource.prlimit(agent_pid, resource.RLIMIT_FSIZE)
    full_disk_limits = (ALLOCATION_BYTES, limits[1])  # the write-ahead log is already longer
    resource.prlimit(agent_pid, resource.RLIMIT_FSIZE, full_disk_limits)
    assert harness.put("TWIN:LOCK:A", 1)
    harness.wait_for_message("the journal cannot be written")
    resource.prlimit(agent_pid, resource.RLIMIT_FSIZE, limits)
    wait_until(lambda: any(entry.details.get("locks") == ["a"] for entry in read_journal(state_directory)))

    resource.prlimit(agent_pid, resource.RLIMIT_FSIZE, full_disk_limits)
    assert harness.put("TWIN:MAX:B", 8)
    harness.stop_process("agent", signal.SIGKILL)
    with open_read_only_copy(harness.directory) as directory:
        assert [entry.text for entry in read_journal(directory / "state")].count(result.text) == 1

    (state_directory / JOURNAL_FILENAME).write_bytes(b"")
    start_toy_agent(changes)
    assert "State was lost" in harness.message
    assert [harness.get(f"TWIN:{name}", datatype=float) for name in ("ENABLE", "LOCK:A", "MAX:B")] == [0, 1, 8]
    assert harness.propose() == proposal_id + 1
    assert not harness.put("TWIN:ACCEPT", proposal_id + 1)
    assert "ENABLE is 0" in harness.message
