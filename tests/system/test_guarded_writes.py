"""The write path against C IOCs. One agent serves the whole file."""

import signal
import sqlite3
from contextlib import closing
from itertools import pairwise

import pytest
import toy_machine
from epics_harness import wait_until
from toy_machine import START_SETTINGS, start_ramp

from beamtwin.agent.control.move.segment import STEP_PERIOD_SECONDS
from beamtwin.config.measurements import INVALID_SEVERITY
from beamtwin.storage.journal import read_journal

SETPOINT_PVS = {"a": "TOY:A:SP", "b": "TOY:B:SP"}
INITIAL_VALUES = {
    "TOY:A:STUCK": 0,
    "TOY:B:STUCK": 0,
    "TOY:A:SP.DISP": 0,
    "TOY:A:SP.DRVH": 1,
    "TOY:PERMIT": 1,
    "TOY:LOSS:BASE": 0,
    "TOY:LOSS:SLOPE": 0,
    "TOY:SOURCE": 10,
    "TWIN:ENABLE": 1,
    "TWIN:LOCK:A": 0,
    "TOY:A:SP": START_SETTINGS["a"],
    "TOY:B:SP": START_SETTINGS["b"],
}
RAMP_CHECK_SECONDS = 3 * STEP_PERIOD_SECONDS  # a running ramp writes within this time


@pytest.fixture
def harness(module_harness):
    """Return the shared harness, after stopping any ramp and restoring `INITIAL_VALUES`."""
    module_harness.put("TWIN:ABORT", 1)
    module_harness.wait_for_outcome()
    for pv, value in INITIAL_VALUES.items():
        assert module_harness.put(pv, value)
    module_harness.wait_for_value("TWIN:TRUST", "OK")
    return module_harness


def read_setpoints(harness):
    """Return the machine's setpoints by knob."""
    return {knob: float(harness.get(pv)) for knob, pv in SETPOINT_PVS.items()}


def assert_ramp_stops(harness, expected_state, expected_text):
    """Assert that the ramp ends before its target, in `expected_state` with `expected_text`, and does not resume."""
    assert harness.wait_for_outcome() == expected_state, harness.message
    assert expected_text in harness.message
    final_setpoints = read_setpoints(harness)
    assert final_setpoints["b"] < harness.get("TWIN:PROPOSAL:SET:B") - 0.05
    harness.wait_for_heartbeat(RAMP_CHECK_SECONDS)
    assert read_setpoints(harness) == final_setpoints


def assert_refused(harness, pv, value, expected_text):
    """Assert that putting `value` to `pv` fails with `expected_text` in MESSAGE, and changes no setpoint."""
    initial_setpoints = read_setpoints(harness)
    assert not harness.put(pv, value)
    assert expected_text in harness.message
    harness.wait_for_heartbeat(RAMP_CHECK_SECONDS)
    assert read_setpoints(harness) == initial_setpoints


def test_accept_ramps_knobs_together_within_rates_and_journals_before_writing(harness):
    proposal_id = harness.propose()
    initial_spot = harness.get("TOY:SPOT")
    assert read_setpoints(harness) == START_SETTINGS
    updates_by_knob = {knob: harness.monitor(pv) for knob, pv in SETPOINT_PVS.items()}
    assert harness.put("TWIN:ACCEPT", proposal_id)
    assert harness.wait_for_outcome() == "APPLIED"

    assert read_setpoints(harness) == {"a": pytest.approx(-0.1), "b": pytest.approx(4.0)}
    assert harness.get("TOY:SPOT") == pytest.approx(harness.get("TWIN:PROPOSAL:PRED:SPOT"), rel=0.02)
    assert harness.get("TOY:SPOT") < initial_spot
    assert harness.get("TWIN:PROPOSAL:RESULT:A") == "REACHED"
    assert len(updates_by_knob["a"]) == len(updates_by_knob["b"]) > 10
    for knob, rate in (("a", 0.5), ("b", 4)):
        assert all(0 < (b - a) / (b.timestamp - a.timestamp) <= rate for a, b in pairwise(updates_by_knob[knob]))
    entries = list(read_journal(harness.directory / "state", proposal_id))
    writes = [entry for entry in entries if entry.kind == "write"]
    assert [entry.kind for entry in entries if entry.kind != "write"] == ["proposal", "command", "intent", "outcome"]
    assert [entry.details["values"]["a"] for entry in writes] == updates_by_knob["a"][1:]
    assert all(entry.time < update.timestamp for entry, update in zip(writes, updates_by_knob["a"][1:], strict=True))
    assert entries[1].client.address == "127.0.0.1"
    assert_refused(harness, "TWIN:ACCEPT", proposal_id, "accepted already")


def test_accept_requires_id_of_ready_proposal(harness):
    previous_id = harness.propose()
    proposal_id = harness.propose()
    for invalid_id in (previous_id, proposal_id + 1, 0, -1):
        assert_refused(harness, "TWIN:ACCEPT", invalid_id, "not the ID")
    harness.run_tool("caput", "-c", "TWIN:ACCEPT", proposal_id + 0.5)
    assert "put a proposal's ID" in harness.message
    assert harness.put("TWIN:REJECT", 1)
    assert harness.wait_for_outcome() == "REJECTED"
    assert_refused(harness, "TWIN:ACCEPT", proposal_id, "rejected")


@pytest.mark.parametrize(
    ("pv", "value", "expected_text"),
    [
        ("TWIN:ENABLE", 0, "ENABLE is 0"),
        ("TOY:PERMIT", 0, "TOY:PERMIT is 0, not 1"),
        ("TOY:SOURCE", float("nan"), "TOY:SOURCE is"),
        ("TOY:LOSS:BASE", float("nan"), "TOY:LOSS is"),
        ("TOY:SOURCE", 11.5, "source went from 10 to 11.5"),
        ("TOY:B:SP", 2.5, "b went from 2 to 2.5"),
        ("TOY:A:SP.DRVH", -0.4, "limits of a"),
        ("TWIN:LOCK:A", 1, "locks have changed"),
    ],
)
def test_accept_is_refused_with_reason(harness, pv, value, expected_text):
    proposal_id = harness.propose()
    harness.put(pv, value)
    assert_refused(harness, "TWIN:ACCEPT", proposal_id, expected_text)


def test_accept_tolerates_input_jitter(harness):
    harness.put("TOY:SOURCE", 9.8)
    proposal_id = harness.propose()
    harness.put("TOY:SOURCE", 10.2)
    assert harness.put("TWIN:ACCEPT", proposal_id)


def test_proposal_respects_drive_limits_and_locks(harness):
    harness.put("TOY:A:SP.DRVH", -0.4)
    harness.propose()
    assert harness.get("TWIN:PROPOSAL:SET:A") == -0.4
    harness.put("TWIN:LOCK:A", 1)
    harness.propose()
    assert harness.get("TWIN:PROPOSAL:SET:A") == START_SETTINGS["a"]
    assert harness.get("TWIN:PROPOSAL:SET:B") == pytest.approx(4)


def test_propose_returns_no_gain_at_optimum(harness):
    for knob, value in toy_machine.OPTIMAL_SETTINGS.items():
        harness.put(SETPOINT_PVS[knob], value)
    for _ in range(8):  # probes are needed to confirm the optimum
        harness.put("TWIN:PROPOSE", 1)
        if harness.wait_for_outcome() == "NO_GAIN":
            break
        assert harness.put("TWIN:ACCEPT", int(harness.get("TWIN:PROPOSAL:ID"))), harness.message
        assert harness.wait_for_outcome() == "APPLIED", harness.message
        assert harness.get("TOY:SPOT") < 1.1
    assert harness.wait_for_outcome() == "NO_GAIN"
    assert harness.get("TOY:SPOT") < 1.03
    assert harness.get("TWIN:PROPOSAL:SET:A").severity == INVALID_SEVERITY


@pytest.mark.parametrize(
    ("pv", "value", "expected_state", "expected_text"),
    [
        ("TWIN:ABORT", 1, "ABORTED", "ABORT 1 by"),
        ("TWIN:ENABLE", 0, "ABORTED", "ENABLE 0 by"),
        ("TOY:PERMIT", 0, "ABORTED", "lost a permit"),
        ("TOY:A:SP", -0.85, "ABORTED", "another client moved a"),
        ("TOY:LOSS:BASE", 2, "ABORTED", "loss went from 0 to 2"),
        ("TOY:SOURCE", float("nan"), "FAILED", "TOY:SOURCE is"),
        ("TOY:A:SP.DISP", 1, "FAILED", "could not write a"),
        ("TOY:A:SP.DRVH", -0.3, "FAILED", "drive limits of a"),
    ],
)
def test_ramp_stops_in_place_on_command_or_fault(harness, pv, value, expected_state, expected_text):
    start_ramp(harness)
    harness.put(pv, value)
    assert_ramp_stops(harness, expected_state, expected_text)


def test_ramp_aborts_when_permit_drops_briefly(harness):
    start_ramp(harness)
    harness.put("TOY:PERMIT", 0)
    harness.put("TOY:PERMIT", 1)
    assert_ramp_stops(harness, "ABORTED", "lost a permit")


def test_ramp_aborts_when_permit_ioc_freezes(harness):
    start_ramp(harness)
    updates = harness.monitor("TOY:A:SP")
    harness.send_signal("permits", signal.SIGSTOP)
    count_at_freeze = len(updates)
    try:
        assert_ramp_stops(harness, "ABORTED", "TOY:PERMIT does not answer")
    finally:
        harness.send_signal("permits", signal.SIGCONT)
    assert len(updates) <= count_at_freeze + 1


def test_ramp_fails_on_stuck_readback_and_undo_restores_start(harness):
    harness.put("TOY:A:STUCK", 1)
    proposal_id = start_ramp(harness)
    assert harness.wait_for_outcome() == "FAILED"
    assert "readback does not follow" in harness.message
    assert harness.get("TWIN:PROPOSAL:RESULT:A") == "FAILED"
    assert harness.put("TWIN:UNDO", proposal_id)
    assert harness.wait_for_outcome() == "IDLE"
    assert read_setpoints(harness) == START_SETTINGS


def test_commands_are_refused_during_ramp(harness):
    proposal_id = start_ramp(harness)
    for verb, value in (("PROPOSE", 1), ("ACCEPT", proposal_id), ("UNDO", proposal_id), ("RESTORE", proposal_id)):
        assert not harness.put(f"TWIN:{verb}", value)
    assert harness.wait_for_outcome() == "APPLIED"


def test_undo_succeeds_once_after_abort(harness):
    proposal_id = start_ramp(harness)
    harness.put("TWIN:ABORT", 1)
    harness.wait_for_outcome()
    assert harness.get("TWIN:UNDO:ID") == proposal_id
    assert_refused(harness, "TWIN:UNDO", proposal_id - 1, "only the last move")
    assert harness.put("TWIN:UNDO", proposal_id)
    assert harness.wait_for_outcome() == "IDLE"
    assert read_setpoints(harness) == START_SETTINGS
    assert_refused(harness, "TWIN:UNDO", proposal_id, "no move to undo")


def test_undo_is_refused_after_external_write_but_restore_succeeds(harness):
    proposal_id = start_ramp(harness)
    harness.put("TWIN:ABORT", 1)
    harness.wait_for_outcome()
    harness.put("TOY:B:SP", 3.5)
    assert_refused(harness, "TWIN:UNDO", proposal_id, "b has moved since")
    assert harness.put("TWIN:RESTORE", proposal_id)
    assert harness.wait_for_outcome() == "READY"
    assert harness.get("TOY:B:SP") == 3.5
    assert harness.put("TWIN:ACCEPT", proposal_id + 1)
    assert harness.wait_for_outcome() == "APPLIED"
    assert read_setpoints(harness) == START_SETTINGS


def test_locked_journal_blocks_accept_but_not_predictions(harness):
    proposal_id = harness.propose()
    with closing(sqlite3.connect(harness.directory / "state" / "journal.sqlite", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert_refused(harness, "TWIN:ACCEPT", proposal_id, "journal cannot be written")
        harness.put("TOY:SOURCE", 10.1)
        wait_until(lambda: harness.get("TWIN:PRED:SPOT").raw_stamp == harness.get("TOY:SOURCE").raw_stamp)
    assert harness.put("TWIN:ACCEPT", proposal_id)
