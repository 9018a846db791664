"""Moves and undos on slow guards, rounding records, slow puts and lagging supplies, in the I/O-free control core."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import toy_machine
from fake_executor import FakeExecutor
from toy_machine import START_SETTINGS

from beamtwin.agent.control import requests
from beamtwin.agent.errors import ModelError
from beamtwin.agent.pv.quantization import QuantizationDetector
from beamtwin.agent.snapshot import Measurement, Prediction
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.grid import round_to_float32

DEVICE_RAMP = {"inputs.b.tune.ramp": "device", "inputs.b.tune.timeout": 30}
FIFTH_OF_B = 0.4 + 1e-6


class EquipmentExecutor(FakeExecutor):
    """The toy machine with imperfect equipment. The default search moves `a` by 0.5 and `b` by 2.

    The guard processes every `scan_period` seconds, or else whenever the readback of one of `triggers` changes.
    """

    def __init__(self, changes=(), start=START_SETTINGS, scan_period=None, triggers=("a", "b")):
        self.scan_period = scan_period
        self.triggers = triggers
        self.is_interval_known = True
        self.compute_loss = lambda b: 0.0
        self.compute_halo = lambda inputs: 0.0
        self.round_setpoint = lambda name, value: value
        self.put_seconds = 0.0
        self.context = "H+"
        self.snapshot_changes = {}
        self.readback_noise = 0.0
        self.rng = random.Random(0)
        self.pending_puts = {}
        self.completion_time = self.move_time = -math.inf
        self.scans = [(-1.0, start["b"])]  # (time, true value of b)
        self.path = []  # every (setpoints, readbacks) that the machine passed through
        super().__init__(toy_machine.create_config(changes), start)

    def advance_time(self, seconds):
        """Advance the clock and the supplies, and process the guard if it is due."""
        previous_readbacks = dict(self.readbacks)
        start_time = self.now
        super().advance_time(seconds)
        self.path.append((dict(self.setpoints), dict(self.readbacks)))
        changed_knobs = {name for name in self.setpoints if self.readbacks[name] != previous_readbacks[name]}
        if changed_knobs:
            self.move_time = start_time
        if self.scan_period and self.now >= self.scans[-1][0] + self.scan_period:
            self.scans.append((self.now, self.readbacks["b"]))
        elif not self.scan_period and changed_knobs.intersection(self.triggers):
            self.scans.append((start_time, self.readbacks["b"]))

    def take_snapshot(self):
        """Return the machine state, with the guard's last reading."""
        snapshot = super().take_snapshot()
        scan_time, b = self.scans[-1]
        interval = (self.scan_period or 0.0) * self.is_interval_known
        reading = Measurement(self.compute_loss(b), 0.0, scan_time, interval, scan_time >= self.move_time)
        inputs = snapshot.inputs | {"b": snapshot.inputs["b"] + self.rng.gauss(0, self.readback_noise)}
        return replace(
            snapshot,
            inputs=inputs,
            input_noise={"b": self.readback_noise},
            measured={"loss": reading},
            context=self.context,
            **self.snapshot_changes,
        )

    def execute_request(self, request, task):
        """Round and delay puts, and predict the halo."""
        match request:
            case requests.WriteRequest(values):
                assert not self.pending_puts
                rounded = {name: self.round_setpoint(name, value) for name, value in values.items()}
                status = super().execute_request(requests.WriteRequest(rounded), task)
                if not self.put_seconds:
                    return status
                self.pending_puts = rounded
                self.completion_time = self.now + self.put_seconds
                return requests.PutStatus({}, {}, frozenset(values))
            case requests.PutStatusRequest() if self.now < self.completion_time:
                return requests.PutStatus({}, {}, frozenset(self.pending_puts))
            case requests.PutStatusRequest():
                status = requests.PutStatus({name: self.setpoints[name] for name in self.pending_puts}, {})
                self.pending_puts = {}
                return status
            case requests.PredictRequest(inputs):
                halo = self.compute_halo(inputs)
                return halo if isinstance(halo, ModelError) else Prediction(*[{"spot": 1.0, "halo": halo}] * 2)
        return super().execute_request(request, task)

    def accept_move(self, **targets):
        """Propose and accept a move, to `targets` if any are given, and return its ID."""
        if targets:
            self.search = lambda problem: targets
        proposal_id = self.propose()
        assert self.run_command("ACCEPT", proposal_id) is None
        return proposal_id

    def move_externally(self, knob, value):
        """Set `knob` to `value` as another client would, and deliver the monitor update."""
        self.setpoints[knob] = value
        self.advance_time(0.01)
        if steps := self.core.handle_setpoint_update(knob, value):
            self.start_task(steps)

    def list_values(self, knob):
        """Return each setpoint that `knob` has had."""
        return [setpoints[knob] for setpoints, _ in self.path]


def round_b(rounding=round, quantum=0.2):
    """Return a `round_setpoint` that rounds knob `b` to multiples of `quantum` with the function `rounding`."""
    return lambda name, value: rounding(value / quantum + 1e-9) * quantum if name == "b" else value


@pytest.mark.parametrize(("scan_period", "is_interval_known"), [(0.5, True), (5, True), (10, False)])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        DEVICE_RAMP,
        {"inputs.b.tune.approach": "above"},
        {"inputs.a.tune.ramp_rate": 99, "inputs.b.tune.ramp_rate": 99},
    ],
    ids=["agent", "device", "overshoot", "instant"],
)
def test_ramp_travels_a_fifth_of_max_step_per_guard_reading(scan_period, is_interval_known, changes):
    executor = EquipmentExecutor(changes, scan_period=scan_period)
    executor.is_interval_known = is_interval_known
    executor.accept_move(a=-0.3, b=3.5)
    assert executor.core.state == "APPLIED", executor.message
    assert executor.scans[-1][1] == pytest.approx(3.5, abs=0.05)  # its tolerance
    assert max(abs(end - start) for (_, start), (_, end) in pairwise(executor.scans)) <= FIFTH_OF_B


class LatePassiveGuardExecutor(EquipmentExecutor):
    """A passive guard whose readings never count as settled, and whose timestamps are `clock_lag` seconds old."""

    clock_lag = 0.0

    def take_snapshot(self):
        """Return the machine state, with the guard's reading as it appears behind a slow readback."""
        snapshot = super().take_snapshot()
        reading = snapshot.measured["loss"]
        acquisition_time = reading.acquisition_time - self.clock_lag
        is_settled = len(self.scans) == 1
        return replace(
            snapshot, measured={"loss": reading._replace(acquisition_time=acquisition_time, is_settled=is_settled)}
        )


@pytest.mark.parametrize("clock_lag", [0, 0.5, 4])
@pytest.mark.parametrize("changes", [{}, DEVICE_RAMP, {"inputs.b.tune.ramp_rate": 99}], ids=str)
@pytest.mark.parametrize("target", [2.1, 4.0])
def test_passive_guard_confirms_move_despite_clock_lag_and_slow_readback(clock_lag, changes, target):
    executor = LatePassiveGuardExecutor(changes)
    executor.clock_lag = clock_lag
    executor.accept_move(b=target)
    assert (executor.core.state, executor.setpoints["b"]) == ("APPLIED", target), executor.message


@pytest.mark.parametrize("changes", [{}, DEVICE_RAMP], ids=str)
@pytest.mark.parametrize("stop_position", [2.5, 3.3])
def test_passive_guard_that_stops_during_move_fails_it(changes, stop_position):
    executor = LatePassiveGuardExecutor(changes)
    executor.start_command("ACCEPT", executor.propose())
    executor.run_tasks(until=lambda: executor.readbacks["b"] > stop_position)
    executor.triggers = ()
    executor.run_tasks()
    assert executor.core.state == "FAILED", executor.message


def test_last_put_that_rounds_to_the_previous_setpoint_needs_no_new_reading():
    executor = EquipmentExecutor({"inputs.b.tune.ramp_rate": 2})
    executor.round_setpoint = round_b()
    executor.readback_noise = 0.001
    executor.accept_move(b=3.4)  # the record stores 17 * 0.2, which differs in the last bit
    assert executor.core.state == "APPLIED", executor.message


def test_discarded_puts_block_neither_the_next_move_nor_the_previous_undo():
    executor = LatePassiveGuardExecutor({"inputs.b.tune.ramp_rate": 99})
    first_id = executor.accept_move(b=2.4)
    executor.unresponsive.add("b")
    executor.accept_move(b=4.4)
    assert "`max_step` must be at least four times the resolution" in executor.message
    assert executor.core.persistent_state.undoable_move.proposal_id == first_id
    executor.accept_move(a=-0.55)
    assert executor.core.state == "APPLIED", executor.message


def test_undo_is_not_stopped_by_moving_average_that_still_rises():
    executor = EquipmentExecutor({"outputs.loss.measured": {"pv": "TOY:LOSS", "window": 4}}, scan_period=0.1)
    proposal_id = executor.accept_move(b=2.4)
    start_time = executor.now
    executor.compute_loss = lambda b: 5 + min(executor.now - start_time, 3.5)
    executor.run_command("UNDO", proposal_id)
    assert executor.message.startswith(f"Proposal {proposal_id} undone")
    assert "WARNING: loss is 8.5, outside its constraint" in executor.message


def test_slow_guard_that_breaks_at_the_last_step_prevents_applied():
    executor = EquipmentExecutor(scan_period=5)
    executor.compute_loss = lambda b: 60.0 * (b > 3.95)
    executor.accept_move()
    assert (executor.core.state, executor.setpoints["b"]) == ("ABORTED", 4)


def test_trend_of_guard_shortens_travel_before_limit():
    executor = EquipmentExecutor(scan_period=5)
    executor.compute_loss = lambda b: (b - 2) / 0.85
    executor.accept_move()
    assert executor.core.state == "ABORTED"
    assert 1 < executor.compute_loss(executor.setpoints["b"]) < 1.05  # it would be 1.41 after three fifths


def test_move_that_ends_just_inside_limit_is_applied():
    executor = EquipmentExecutor(scan_period=1)
    executor.compute_loss = lambda b: (b - 2) / 2.02
    executor.accept_move()
    assert executor.core.state == "APPLIED"


@pytest.mark.parametrize("options", [{"scan_period": 0.1}, {"triggers": "b"}], ids=["fast", "passive"])
@pytest.mark.parametrize("changes", [{}, {"inputs.a.tune.approach": "above"}], ids=["straight", "overshoot"])
def test_fast_or_passive_guard_does_not_slow_ramp(options, changes):
    guarded = EquipmentExecutor(changes, **options)
    unguarded = EquipmentExecutor({**changes, "constraints": None})
    for executor in (guarded, unguarded):
        executor.accept_move()
        assert executor.core.state == "APPLIED", executor.message
    assert guarded.writes == unguarded.writes
    assert guarded.now <= unguarded.now + 0.2


def test_guard_with_window_counts_travel_from_middle_of_window():
    executor = EquipmentExecutor({"outputs.loss.measured": {"pv": "TOY:LOSS", "window": 4}}, scan_period=0.1)
    executor.start_ramp()
    executor.run_tasks(until=lambda: executor.now > 1.9)
    assert executor.setpoints["b"] <= 2 + FIFTH_OF_B
    executor.run_tasks(until=lambda: executor.setpoints["b"] == 4)
    arrival_time = executor.now
    executor.run_tasks()
    assert executor.core.state == "APPLIED"
    assert executor.now >= arrival_time + 4


def test_stopped_guard_fails_every_move_within_one_fifth_but_allows_undo():
    executor = EquipmentExecutor(triggers=())
    proposal_id = executor.accept_move()
    assert executor.core.state == "FAILED"
    assert "TOY:LOSS" in executor.message
    assert "`static: true`" in executor.message
    executor.accept_move()
    assert executor.core.state == "FAILED"
    assert executor.setpoints["b"] <= 2 + FIFTH_OF_B
    failure_time = executor.now
    assert executor.run_command("UNDO", proposal_id) is None
    assert executor.setpoints == START_SETTINGS
    assert executor.now < failure_time + 1


def test_undo_continues_when_guard_stops():
    executor = EquipmentExecutor()
    proposal_id = executor.accept_move()
    executor.triggers = ()
    executor.run_command("UNDO", proposal_id)
    assert (executor.core.state, executor.setpoints) == ("IDLE", START_SETTINGS)
    assert "no new readings of loss" in executor.message


def test_passive_guard_that_stops_in_last_steps_prevents_applied():
    executor = EquipmentExecutor()
    executor.start_ramp(write_count=18)  # of 20
    executor.triggers = ()
    executor.run_tasks()
    assert (executor.core.state, executor.setpoints["b"]) == ("FAILED", 4)


@pytest.mark.parametrize("trim", [1e-3, 1e-9])
def test_any_trim_expires_proposal_stops_ramp_and_blocks_undo(trim):
    executor = EquipmentExecutor()
    executor.propose()
    executor.move_externally("b", 2 + trim)
    assert executor.core.state == "EXPIRED"
    for write_count in (1, 2, 9):
        executor.start_ramp(write_count)
        executor.move_externally("b", value := executor.setpoints["b"] + trim)
        executor.run_tasks()
        assert (executor.core.state, executor.setpoints["b"]) == ("ABORTED", value)
    proposal_id = executor.accept_move()
    executor.move_externally("a", executor.setpoints["a"] + trim)
    assert "a has moved since" in executor.run_command("UNDO", proposal_id)


def test_undo_requires_context_of_move_after_restart():
    executor = EquipmentExecutor({"context": "TOY:SPECIES"})
    proposal_id = executor.accept_move()
    executor.restart()
    for executor.context, expected_text in ((None, "context is unknown"), ("D+", "H+, but the context is now D+")):
        assert expected_text in executor.run_command("UNDO", proposal_id)
    executor.run_command("RESTORE", proposal_id)
    assert "for the context H+, not D+" in executor.message
    executor.context = "H+"
    assert executor.run_command("UNDO", proposal_id) is None


def test_undo_accepts_journal_without_context_and_resolutions():
    executor = EquipmentExecutor({"context": "TOY:SPECIES"})
    proposal_id = executor.accept_move()
    for entry in executor.journal:
        entry.details.pop("context", None)
        entry.details.pop("resolutions", None)
    executor.restart()
    assert (executor.run_command("UNDO", proposal_id), executor.setpoints) == (None, START_SETTINGS)


@pytest.mark.parametrize(
    ("compute_halo", "expected_text"),
    [
        (lambda inputs: 43 - 8 * inputs["b"], "halo is predicted to go from 11 to 27, above its max of 10"),
        (lambda inputs: 15 - 10 * abs(inputs["b"] - 3), "from 5 to 15 on the way, above its max of 10"),
    ],
)
def test_undo_into_predicted_violation_is_refused_and_restore_shows_it(compute_halo, expected_text):
    executor = EquipmentExecutor({"constraints.halo": {"max": 10}})
    proposal_id = executor.accept_move()
    executor.compute_halo = compute_halo
    refusal = executor.run_command("UNDO", proposal_id)
    assert expected_text in refusal
    assert f"RESTORE {proposal_id}" in refusal
    executor.run_command("RESTORE", proposal_id)
    assert executor.message.startswith("WARNING")
    assert expected_text in executor.message
    executor.run_command("ACCEPT", proposal_id + 1)
    assert executor.setpoints == pytest.approx(START_SETTINGS)


@pytest.mark.parametrize("compute_halo", [lambda inputs: 9 + inputs["b"], lambda inputs: ModelError("no model")])
def test_undo_is_allowed_if_violation_lessens_or_prediction_fails(compute_halo):
    executor = EquipmentExecutor({"constraints.halo": {"max": 10}})
    proposal_id = executor.accept_move()
    executor.compute_halo = compute_halo
    assert (executor.run_command("UNDO", proposal_id), executor.setpoints) == (None, START_SETTINGS)


@pytest.mark.parametrize("guard_changes", [{}, {"constraints": None}], ids=["guarded", "unguarded"])
@pytest.mark.parametrize(
    ("changes", "round_setpoint"),
    [
        ({"inputs.b.tune.approach": "above"}, None),
        ({"inputs.a.tune.approach": "below"}, None),
        (DEVICE_RAMP, None),
        ({"inputs.a.tune.ramp": "device", "inputs.a.tune.timeout": 30}, None),
        ({}, round_b()),
    ],
    ids=["overshoot", "undershoot", "device", "lagging reference", "rounding"],
)
def test_dependent_range_holds_at_every_step(guard_changes, changes, round_setpoint):
    executor = EquipmentExecutor({"inputs.b.at_most": "a + 2.6", **guard_changes, **changes})
    executor.round_setpoint = round_setpoint or executor.round_setpoint
    proposal_id = executor.accept_move(a=-0.2, b=2.4)
    assert executor.core.state == "APPLIED", executor.message
    assert executor.setpoints == pytest.approx({"a": -0.2, "b": 2.4})
    executor.run_command("UNDO", proposal_id)
    assert executor.setpoints == pytest.approx(START_SETTINGS)
    assert max(setpoints["b"] - setpoints["a"] for setpoints, _ in executor.path) <= 2.6 + 1e-6
    assert max(readbacks["b"] - readbacks["a"] for _, readbacks in executor.path) <= 2.6 + 0.05  # b's tolerance


@pytest.mark.parametrize(
    "alias",
    ["TOY:A:SP.VAL", "ca://TOY:A:SP.", "pva://TOY:A:SP", 'TOY:A:SP.{"dbnd":{"abs":0.5}}', "pva://TOY:PERMIT.VAL"],
)
def test_config_rejects_alias_of_another_setpoint_or_permit(alias):
    with pytest.raises(BeamtwinError, match="also belongs to a"):
        toy_machine.create_config({"inputs.b.setpoint": alias})


def test_config_accepts_other_field_of_same_record():
    assert toy_machine.create_config({"inputs.b.setpoint": "TOY:A:SP.B"}).inputs["b"].setpoint == "TOY:A:SP.B"


@pytest.mark.parametrize(("external_value", "is_reported"), [(2.0, True), (3.95, False), (4.5, False)])
def test_proposal_reports_client_that_keeps_reversing_moves(external_value, is_reported):
    executor = EquipmentExecutor()
    for _ in range(2):
        executor.accept_move(b=4.0)
        executor.move_externally("b", external_value)
        assert not any("another client" in status.message for status in executor.status_updates)
        executor.restart()
    executor.propose()
    assert ("another client keeps moving b back" in executor.message) == is_reported


def test_slow_put_keeps_step_size_and_abort_does_not_wait_for_it():
    fast_executor = EquipmentExecutor()
    fast_executor.accept_move()
    executor = EquipmentExecutor()
    executor.put_seconds = 2.5
    executor.accept_move()
    assert (executor.core.state, len(executor.writes)) == ("APPLIED", len(fast_executor.writes))
    start_setpoints = dict(executor.setpoints)
    proposal_id = executor.start_ramp(write_count=2)
    abort_time = executor.now
    executor.run_command("ABORT")
    assert (executor.core.state, executor.now) == ("ABORTED", pytest.approx(abort_time, abs=0.1))
    assert (executor.run_command("UNDO", proposal_id), executor.setpoints) == (None, start_setpoints)


@pytest.mark.parametrize(
    "changes", [{}, DEVICE_RAMP, {"inputs.b.tune.ramp_rate": 0.3}], ids=["agent", "device", "slow"]
)
@pytest.mark.parametrize(
    ("rounding", "limits", "target"),
    [
        (round, [0, 9], 3.73),
        (round, [0, 2.95], 2.95),
        (round, [0, 2.35], 2.35),
        (round, [1.05, 9], 1.05),
        (math.floor, [0, 9], 3.73),
        (math.floor, [0, 2.95], 2.95),
    ],
)
def test_rounding_record_moves_and_undoes_within_limits(rounding, changes, limits, target):
    executor = EquipmentExecutor({**changes, "inputs.b.tune.limits": limits}, scan_period=0.1)
    executor.round_setpoint = round_b(rounding)
    proposal_id = executor.accept_move(b=target)
    assert executor.core.state == "APPLIED", executor.message
    assert executor.setpoints["b"] == pytest.approx(target, abs=0.2)
    executor.restart()
    assert executor.run_command("UNDO", proposal_id) is None
    assert executor.setpoints == pytest.approx(START_SETTINGS)
    assert all(limits[0] <= value <= limits[1] for value in executor.list_values("b"))


@pytest.mark.parametrize("change", [-0.2, 0.2])
@pytest.mark.parametrize("write_count", range(1, 8))
def test_external_put_of_one_quantum_stops_ramp_on_rounding_record(write_count, change):
    executor = EquipmentExecutor()
    executor.round_setpoint = round_b()
    executor.search = lambda problem: {"a": -0.1, "b": 3.73}
    executor.start_ramp(write_count)
    executor.move_externally("b", value := executor.setpoints["b"] + change)
    executor.run_tasks()
    assert (executor.core.state, executor.setpoints["b"]) == ("ABORTED", value)


def test_rounding_is_estimated_for_search_and_for_undo_after_crash():
    executor = EquipmentExecutor()
    executor.round_setpoint = round_b()
    executor.search = lambda problem: {"a": -0.1, "b": 3.73}
    proposal_id = executor.start_ramp(write_count=9)
    executor.restart()
    assert executor.run_command("UNDO", proposal_id) is None
    problems = []
    executor.search = problems.append
    executor.run_command("PROPOSE")
    assert problems[0].resolutions == {"b": pytest.approx(0.2)}


def test_move_that_record_rounds_off_is_not_applied():
    executor = EquipmentExecutor(scan_period=0.1)
    executor.round_setpoint = round_b()
    executor.accept_move(b=2.07)
    assert executor.core.state == "FAILED"
    assert "a put had no effect" in executor.message


@pytest.mark.parametrize("write_count", [0, 5])
def test_undo_is_possible_after_record_discards_puts(write_count):
    executor = EquipmentExecutor()
    proposal_id = executor.start_ramp(write_count)
    executor.unresponsive.add("b")
    executor.run_tasks()
    assert executor.core.state == "ABORTED"
    executor.unresponsive.clear()
    assert (executor.run_command("UNDO", proposal_id), executor.setpoints) == (None, START_SETTINGS)


def test_single_precision_record_reaches_limit_and_undoes():
    start = {name: round_to_float32(value) for name, value in START_SETTINGS.items()}
    executor = EquipmentExecutor({"inputs.b.tune.limits": [0, 3.3]}, start)
    executor.round_setpoint = lambda name, value: round_to_float32(value)
    proposal_id = executor.accept_move()
    assert (executor.core.state, executor.setpoints["b"]) == ("APPLIED", round_to_float32(3.3))
    assert (executor.run_command("UNDO", proposal_id), executor.setpoints) == (None, start)


def test_readback_noise_of_twice_the_tolerance_blocks_nothing():
    executor = EquipmentExecutor()
    executor.readback_noise = 0.1
    for _ in range(10):
        proposal_id = executor.accept_move()
        assert executor.core.state == "APPLIED", executor.message
        executor.run_command("UNDO", proposal_id)
        assert executor.setpoints == START_SETTINGS


def test_readback_timeout_includes_its_update_interval():
    executor = EquipmentExecutor(scan_period=0.1)
    executor.snapshot_changes = {"input_intervals": {"b": 10}}
    executor.stuck.add("b")
    executor.start_ramp()
    executor.run_tasks(until=lambda: executor.now > 10)
    executor.stuck.clear()
    executor.run_tasks()
    assert executor.core.state == "APPLIED"


@pytest.mark.parametrize(
    ("pairs", "expected_error"),
    [
        ([(2.13, 2.2)], 0.07),
        ([(2.0, 2.0), (2.13, 2.2), (2.33, 2.4), (2.53, 2.6)], 0.2),
        ([(2.0, 2.0), (2.2, 2.2), (2.4, 2.4), (2.6, 2.4)], 0),
        ([(2.0, 2.0), (2.13, 2.0)], 0),
        ([(2.0, 2.0731), (2.2, 2.2731), (2.4, 2.4731)], 0),
    ],
    ids=["startup", "ramp", "stuck in ramp", "stuck", "offset"],
)
def test_readback_quantization_needs_evidence(pairs, expected_error):
    detector = QuantizationDetector(max_quantum=1.0)
    for index, (setpoint, readback) in enumerate(pairs):
        detector.add_setpoint(setpoint)
        if index == 0 or readback != pairs[index - 1][1]:
            detector.add_readback(readback)
    assert detector.max_error == pytest.approx(expected_error, abs=1e-3)


@pytest.mark.parametrize("targets", [{"a": -0.3}, {"b": 2.1}])
def test_reversed_knob_returns_to_its_branch_in_next_move(targets):
    executor = EquipmentExecutor({"inputs.b.tune.approach": "below"})
    executor.snapshot_changes = {"reversed_knobs": frozenset("b")}
    executor.accept_move(**targets)
    assert executor.core.state == "APPLIED"
    assert executor.setpoints == START_SETTINGS | targets
    assert min(executor.list_values("b")) == pytest.approx(executor.setpoints["b"] - 0.4)
