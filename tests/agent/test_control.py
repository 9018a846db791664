"""Scenarios for the I/O-free control core that would be slow or hard to time with a real IOC."""

from itertools import pairwise

import pytest
import toy_machine
from fake_executor import NON_OPERATOR, FakeExecutor
from toy_machine import START_SETTINGS

from beamtwin.agent.control.commands import OperatorAllowlist
from beamtwin.agent.snapshot import Measurement
from beamtwin.storage.journal_entry import ClientIdentity

SELF_RAMPING_CHANGES = {"inputs.b.tune.ramp": "device", "inputs.b.tune.timeout": 30, "constraints": None}  # one put


def create_executor(changes=(), start=START_SETTINGS):
    """Return a `FakeExecutor` for the toy machine, with `changes` to its config, at the setpoints `start`."""
    return FakeExecutor(toy_machine.create_config(changes), start)


def get_writes(executor, knob):
    """Return the values written to `knob`, in order."""
    return [values[knob] for values in executor.writes if knob in values]


def test_proposal_expires_with_or_without_a_tick():
    executor = create_executor()
    proposal_id = executor.propose()
    executor.advance_time(121)
    assert "expired" in executor.run_command("ACCEPT", proposal_id)
    executor.propose()
    assert executor.core.check_expiry(executor.now + 119) is None
    executor.start_task(executor.core.check_expiry(executor.now + 121))
    assert executor.core.state == "EXPIRED"
    assert not executor.writes


def test_undo_survives_expiry_and_restart_but_proposal_does_not():
    executor = create_executor()
    executor.run_command("ACCEPT", first_id := executor.propose())
    second_id = executor.propose()
    executor.advance_time(1e7)
    executor.restart()
    assert "no proposal is ready" in executor.run_command("ACCEPT", second_id)
    assert executor.run_command("UNDO", first_id) is None
    assert executor.setpoints == START_SETTINGS


def test_abort_immediately_after_accept_prevents_all_writes():
    executor = create_executor()
    accept_task = executor.start_command("ACCEPT", executor.propose())
    executor.run_command("ABORT", client=NON_OPERATOR)
    assert "stopped before it began" in accept_task.refusal
    assert not executor.writes


def test_button_commands_ignore_value_zero():
    executor = create_executor()
    executor.start_ramp()
    assert [executor.run_command(verb, 0) for verb in ("ABORT", "PROPOSE", "REJECT")] == [None] * 3
    assert executor.core.state == "APPLIED"


@pytest.mark.parametrize("target", [0.0, -0.35])
def test_ramp_reaches_zero_and_negative_targets_exactly(target):
    executor = create_executor({"inputs.a.tolerance": "1%"}, {"a": 0.1, "b": 2})
    executor.search = lambda problem: {"a": target}
    executor.run_command("ACCEPT", executor.propose())
    assert (executor.core.state, executor.setpoints, get_writes(executor, "b")) == (
        "APPLIED",
        {"a": target, "b": 2},
        [],
    )


def test_knob_outside_limits_moves_only_toward_them_and_undo_stops_at_limit():
    executor = create_executor(start={"a": 0.99, "b": 2})
    executor.search = lambda problem: {"a": 1.0}
    executor.run_command("PROPOSE")
    assert executor.core.state == "NO_GAIN"
    executor.search = lambda problem: {"a": 0.6}
    executor.run_command("ACCEPT", proposal_id := executor.propose())
    assert all(current < previous for previous, current in pairwise([0.99, *get_writes(executor, "a")]))
    executor.run_command("UNDO", proposal_id)
    assert executor.setpoints["a"] == 0.9
    assert "limits keep a short" in executor.message


@pytest.mark.parametrize("fault", ["unwritable", "unresponsive"])
def test_ramp_is_not_applied_when_put_fails_or_is_ignored(fault):
    executor = create_executor()
    executor.start_ramp(write_count=19)  # of 20
    getattr(executor, fault).add("a")
    executor.run_tasks()
    assert executor.core.state in ("FAILED", "ABORTED")
    assert executor.status_updates[-1].knob_results["a"] == "FAILED"


def test_ramp_waits_for_slow_readback_and_fails_on_stuck_readback():
    executor = create_executor({"inputs.a.tune.ramp_rate": 0.1, "inputs.a.tune.timeout": 5})
    executor.stuck.add("a")
    executor.start_ramp()
    executor.run_tasks(until=lambda: executor.now > 4)
    assert executor.setpoints["a"] < START_SETTINGS["a"] + 0.13
    executor.stuck.clear()
    executor.run_tasks(until=lambda: executor.now > 5)
    executor.stuck.add("a")
    executor.run_tasks()
    assert (executor.core.state, executor.status_updates[-1].knob_results) == (
        "FAILED",
        {"a": "FAILED", "b": "STOPPED"},
    )
    assert START_SETTINGS["a"] + 0.2 < executor.setpoints["a"] < START_SETTINGS["a"] + 0.4


@pytest.mark.parametrize("value", [0.8, START_SETTINGS["a"]])
def test_ramp_aborts_on_external_write_that_was_overwritten(value):
    executor = create_executor()
    executor.start_ramp()
    executor.core.handle_setpoint_update("a", executor.setpoints["a"])
    assert executor.core.ramp.stop is None
    executor.core.handle_setpoint_update("a", value)
    executor.run_tasks()
    assert (len(executor.writes), executor.core.state) == (3, "ABORTED")


@pytest.mark.parametrize(
    ("slope", "noise", "state", "is_at_target", "expected_text"),
    [
        (-1, 0, "APPLIED", True, "loss went from 8 to 6, and is still outside"),
        (0.1, 0.1, "ABORTED", True, "no nearer to its constraint"),
        (1, 0.1, "ABORTED", False, "further outside"),
        (5, 99, "ABORTED", False, "further outside"),
    ],
)
def test_violated_guard_stops_ramp_only_if_it_worsens(slope, noise, state, is_at_target, expected_text):
    executor = create_executor()
    executor.read_loss = lambda: Measurement(10 + slope * executor.readbacks["b"], noise)
    executor.run_command("ACCEPT", executor.propose())
    assert (executor.core.state, executor.setpoints["b"] == 4) == (state, is_at_target)
    assert expected_text in executor.message


@pytest.mark.parametrize("cancel", [None, "abort", "permit"])
def test_ramp_returns_to_start_on_violation_unless_canceled(cancel):
    executor = create_executor({"safety.on_violation": "back"})
    proposal_id = executor.start_ramp(write_count=10)
    executor.read_loss = lambda: Measurement(5.0)
    executor.run_tasks(until=lambda: len(executor.writes) == 12)
    executor.has_permit = cancel != "permit"
    executor.run_command("ABORT", int(cancel == "abort"))
    assert executor.core.state == "ABORTED"
    assert (executor.setpoints == START_SETTINGS, len(executor.writes) == 12) == (not cancel, bool(cancel))
    executor.has_permit = True
    assert (executor.run_command("UNDO", proposal_id) is None) == bool(cancel)


def test_undo_returns_to_start_that_violates_constraint():
    executor = create_executor()
    executor.read_loss = lambda: Measurement(7 - 1.7 * executor.readbacks["b"])
    executor.run_command("ACCEPT", proposal_id := executor.propose())
    executor.run_command("UNDO", proposal_id)
    assert executor.setpoints == START_SETTINGS


@pytest.mark.parametrize(("verb", "value", "is_halted"), [("ABORT", 1, True), ("ENABLE", 0, False)])
def test_self_ramping_supply_is_halted_by_abort_but_not_by_disable(verb, value, is_halted):
    executor = create_executor(SELF_RAMPING_CHANGES)
    executor.start_ramp(write_count=10)
    executor.run_command(verb, value)
    assert get_writes(executor, "b") == ([4, pytest.approx(2.5, abs=0.06)] if is_halted else [4])
    assert executor.status_updates[-1].knob_results["b"] == ("STOPPED" if is_halted else "RUNNING_ON")


@pytest.mark.parametrize("targets", [{"a": -0.1, "b": 6.0}, {"a": -0.1}])
def test_ramp_fails_when_moving_or_stationary_supply_trips(targets):
    executor = create_executor(start={"a": -0.6, "b": 8.0})
    executor.search = lambda problem: targets
    executor.start_ramp()
    executor.stuck.add("b")
    executor.readbacks["b"] = 0.0
    executor.run_tasks()
    assert (len(executor.writes), executor.core.state, executor.status_updates[-1].knob_results["b"]) == (
        3,
        "FAILED",
        "FAILED",
    )


def test_ramp_fails_when_self_ramping_supply_times_out():
    executor = create_executor(SELF_RAMPING_CHANGES | {"inputs.b.tune.timeout": 0.5, "inputs.a.tune.ramp_rate": 0.02})
    executor.stuck.add("b")
    executor.run_command("ACCEPT", executor.propose())
    assert (executor.core.state, executor.setpoints["b"]) == ("FAILED", START_SETTINGS["b"])
    assert executor.setpoints["a"] < START_SETTINGS["a"] + 0.02


def test_unsettled_knob_blocks_search_until_reject_or_lock():
    executor = create_executor({"inputs.b.tune.timeout": 30})
    executor.stuck.add("b")
    executor.readbacks["b"] = 0.0
    executor.start_command("PROPOSE")
    executor.run_tasks(until=lambda: executor.now > 5)
    assert (executor.run_command("REJECT"), executor.core.state) == (None, "REJECTED")
    executor.run_command("LOCK", 1, knob="b")
    executor.run_command("ACCEPT", executor.propose())
    assert (executor.core.state, get_writes(executor, "b")) == ("APPLIED", [])


def test_undo_ignores_faults_of_signals_it_does_not_move():
    executor = create_executor()
    executor.run_command("ACCEPT", proposal_id := executor.propose())
    executor.faults = {"source": "is too old", "loss": "is disconnected"}
    assert (executor.run_command("UNDO", proposal_id), executor.setpoints) == (None, START_SETTINGS)


def test_restart_journals_current_setpoints_of_interrupted_ramp():
    executor = create_executor(SELF_RAMPING_CHANGES)
    executor.start_ramp(write_count=1)
    executor.restart()
    assert executor.journal[-1].details["left"] == {name: [value] for name, value in executor.setpoints.items()}


def test_window_persists_across_restarts_and_resets_on_external_write():
    executor = create_executor({"inputs.b.tune.window": 3})
    for expected in (4, 5, 5):
        executor.run_command("ACCEPT", executor.propose())
        assert executor.setpoints["b"] == expected
        executor.restart()
    executor.setpoints |= {"a": 0, "b": 6}
    executor.run_command("ACCEPT", executor.propose())
    assert executor.setpoints["b"] == 8


def test_one_sided_knob_overshoots_only_against_approach_direction():
    executor = create_executor({"inputs.b.tune.approach": "below", "inputs.b.tune.overshoot": 0.5})
    executor.run_command("ACCEPT", proposal_id := executor.propose())
    assert get_writes(executor, "b") == sorted(get_writes(executor, "b"))
    executor.run_command("UNDO", proposal_id)
    assert (min(get_writes(executor, "b")), executor.setpoints) == (1.5, START_SETTINGS)


def test_restore_moves_at_most_max_step_per_proposal():
    executor = create_executor()
    for _ in range(2):
        executor.run_command("ACCEPT", executor.propose())
    for expected_text in ("50% of the way", "returns to where"):
        executor.run_command("RESTORE", 1)
        assert expected_text in executor.message
        executor.run_command("ACCEPT", executor.status_updates[-1].proposal.id)
    assert executor.setpoints == pytest.approx(START_SETTINGS)
    assert "no proposal 99" in executor.run_command("RESTORE", 99)


def test_restore_reverts_move_smaller_than_tolerance():
    executor = create_executor()
    executor.search = lambda problem: {"b": START_SETTINGS["b"] + 0.01}
    executor.run_command("ACCEPT", executor.propose())
    assert executor.setpoints["b"] == START_SETTINGS["b"] + 0.01
    executor.run_command("RESTORE", 1)
    executor.run_command("ACCEPT", executor.status_updates[-1].proposal.id)
    assert executor.setpoints == pytest.approx(START_SETTINGS)


def test_restore_fails_outside_dependent_range():
    executor = create_executor({"inputs.b.at_most": "a + 3"})
    executor.core.persistent_state.proposal_starts[1] = {"a": -0.9, "b": 1.0}
    executor.run_command("RESTORE", 1)
    assert executor.core.state == "READY"
    executor.core.persistent_state.proposal_starts[1] = {"a": -0.6, "b": 3.0}
    executor.run_command("RESTORE", 1)
    assert executor.core.state == "FAILED"
    assert "b is 3, and must be at most a + 3 = 2.4" in executor.message


def test_ramp_fails_on_journal_error_and_undo_works_after_recovery():
    executor = create_executor()
    proposal_id = executor.start_ramp()
    executor.is_disk_writable = False
    executor.run_tasks()
    assert (len(executor.writes), executor.core.state) == (3, "FAILED")
    executor.is_disk_writable = True
    assert executor.run_command("UNDO", proposal_id) is None
    assert executor.setpoints == START_SETTINGS


def test_operators_are_matched_by_address_not_claimed_host():
    operators = OperatorAllowlist([("opr", "10.0.0.1"), (None, "127.0.0.1")])
    assert ClientIdentity("opr", "anything", "::ffff:10.0.0.1") in operators
    assert ClientIdentity("anyone", "", "127.0.0.1") in operators
    assert ClientIdentity("guest", "", "10.0.0.1") not in operators
    assert ClientIdentity("opr", "10.0.0.1", "10.0.0.2") not in operators
