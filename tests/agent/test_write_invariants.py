"""Randomized test: no sequence of commands and faults causes an unauthorized write, or exceeds a limit, step or rate.

The checker uses only the published status, the journal and the writes to the machine.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
import toy_machine
from fake_executor import NON_OPERATOR, OPERATOR, FakeExecutor

from beamtwin.agent.control import requests
from beamtwin.agent.errors import ModelError
from beamtwin.agent.snapshot import Measurement

FLOAT_TOLERANCE = 1e-9
EVENT_COUNT = 1500
PHASE_INPUT = {"range": [-180, 180], "period": 360, "setpoint": "TOY:PHASE"}
CONFIG_VARIANTS = {
    "plain": {},
    "rollback": {"safety.on_violation": "back", "inputs.a.tune.window": 0.7},
    "one-sided": {
        "inputs.a.tune.approach": "below",
        "inputs.b.tune.approach": "above",
        "safety.on_violation": "back",
    },
    "self-ramping": {"inputs.b.tune": {"limits": [0, 9], "max_step": 1, "ramp": "device", "timeout": 2}},
    "a phase": {"inputs.phase": {**PHASE_INPUT, "tune": {"limits": [-180, 180], "max_step": 90, "ramp_rate": 200}}},
    "advice only": {"safety.operators": None},
}


@dataclass
class WriteAuthorization:
    """The permission to write that one valid ACCEPT or UNDO grants."""

    is_undo: bool
    start_setpoints: dict = field(default_factory=dict)
    is_aborted: bool = False  # a self-ramping supply may still be halted
    is_revoked: bool = False  # by ENABLE 0


class InvariantChecker(FakeExecutor):
    """A `FakeExecutor` that generates random events and asserts the safety invariants on every request."""

    def __init__(self, config, seed, event_counts):
        self.rng = random.Random(seed)
        self.event_counts = event_counts
        self.ready_proposal = None
        self.is_enabled = True
        self.authorizations = {}
        self.last_writes = {}
        self.stored_values = {}  # by knob: the setpoint just after the last write
        self.proposal_ids = []
        self.last_move_id = None
        start = {name: self.sample_value(spec) for name, spec in config.inputs.items() if spec.tune}
        super().__init__(config, start)
        self.search = self.search_randomly

    def sample_value(self, spec):
        """Return 0, an end of the range of the input `spec`, or a uniform sample of that range."""
        return self.rng.choice([0.0, *spec.range, self.rng.uniform(*spec.range), self.rng.uniform(*spec.range)])

    def search_randomly(self, problem):
        """Return random settings that ignore the bounds of `problem`, or occasionally no result or an error."""
        if self.rng.random() < 0.05:
            return self.rng.choice([None, ModelError("crashed")])
        invalid_values = (math.nan, math.inf, -1e30)
        return {
            name: self.rng.choice([self.sample_value(spec)] * 6 + [self.rng.choice(invalid_values)])
            for name, spec in self.config.inputs.items()
        }

    def send_command(self, verb, value, client=OPERATOR, knob=None):
        """Start a command, and record an authorization if it is a valid ACCEPT or UNDO."""
        is_operator = client is OPERATOR and bool(self.config.safety.operators)
        if is_operator and verb == "ENABLE" and value in (0, 1):
            self.is_enabled = bool(value)
        for authorization in self.authorizations.values():
            authorization.is_aborted |= verb == "ABORT" and value != 0
            authorization.is_revoked |= not self.is_enabled
        expected_id = {"ACCEPT": self.ready_proposal and self.ready_proposal.id, "UNDO": self.last_move_id}.get(verb)
        is_unexpired = verb != "ACCEPT" or (
            self.ready_proposal and self.now - self.ready_proposal.creation_time <= self.config.safety.expires
        )
        task = self.start_command(verb, value, client, knob)
        if is_operator and self.is_enabled and expected_id and value == expected_id and is_unexpired:
            self.authorizations[task] = WriteAuthorization(is_undo=verb == "UNDO")

    def execute_request(self, request, task):
        """Check `request` against the invariants, and execute it."""
        authorization = self.authorizations.get(task)
        if isinstance(request, requests.WriteRequest):
            assert authorization, "a write without a valid command"
            self.check_write(request.values, task, authorization)
        response = super().execute_request(request, task)
        if isinstance(request, requests.WriteRequest):
            self.stored_values |= response.completed
        if isinstance(request, requests.ReadRequest) and authorization and not authorization.start_setpoints:
            authorization.start_setpoints = dict(response.setpoints)
        if isinstance(request, requests.PublishRequest):
            self.check_status(request, task)
        return response

    def check_status(self, status, task):
        """Assert that proposal IDs increase, and that APPLIED is published only once every target is reached."""
        if status.proposal:
            assert status.proposal.id > max(self.proposal_ids, default=0), "an ID was used again"
            self.proposal_ids.append(status.proposal.id)
            self.ready_proposal = status.proposal
        elif status.state and status.state != "READY":
            self.ready_proposal = None
        if status.state == "APPLIED" and status.knob_results:
            for name, result in status.knob_results.items():
                assert result in ("REACHED", "UNCHANGED")
                if result == "REACHED":
                    setpoint = task.snapshot.setpoints[name]
                    # A record that ignores a small change cannot be told from one that rounds it off.
                    assert self.config.inputs[name].is_close(setpoint, self.last_writes[name][1]) or (
                        setpoint == self.stored_values[name]
                        and abs(setpoint - self.last_writes[name][1]) <= self.config.knobs[name].max_resolution
                    )
        self.event_counts[status.state] += 1

    def check_write(self, values, task, authorization):
        """Assert that writing `values` is authorized, journaled, and within every limit, step and rate."""
        snapshot = task.snapshot
        is_halt = all(self.config.knobs[name].ramp == "device" for name in values) and all(
            self.config.inputs[name].is_close(value, snapshot.inputs[name])
            or value == authorization.start_setpoints[name]
            for name, value in values.items()
        )
        assert not authorization.is_revoked
        if not is_halt:
            assert not authorization.is_aborted
            assert not snapshot.permit_fault
            assert (
                not snapshot.faults.keys() & (self.config.knobs if authorization.is_undo else self.config.inputs).keys()
            )
            assert any(entry.kind == "intent" and entry.proposal == task.command.value for entry in self.journal)
            assert [entry for entry in self.journal if entry.kind == "write"][-1].details["values"] == values
        for name, value in values.items():
            spec = self.config.inputs[name]
            tune = self.config.knobs[name]
            start = authorization.start_setpoints[name]
            previous_time, previous_value, previous_task = self.last_writes.get(name, (-math.inf, start, None))
            previous_value = previous_value if previous_task is task else start
            assert math.isfinite(value)
            assert min(tune.limits[0], start) <= value <= max(tune.limits[1], start)
            if not is_halt:
                assert min(tune.limits[0], previous_value) <= value <= max(tune.limits[1], previous_value), (
                    "moved away from the limits"
                )
                own_values = (previous_value, self.stored_values[name]) if previous_task is task else (start,)
                assert snapshot.setpoints[name] in own_values, "overwrote someone else's setting"
            low, high = snapshot.drive_limits.get(name, (-math.inf, math.inf))
            assert low <= value <= high
            # An undo whose rollback stopped in its overshoot leaves the next undo that much further to go.
            max_distance = tune.max_step + authorization.is_undo * abs(tune.approach_offset)
            assert abs(spec.compute_difference(value, start)) <= max_distance + FLOAT_TOLERANCE
            if tune.ramp == "agent":
                assert (
                    abs(spec.compute_difference(value, previous_value))
                    <= tune.ramp_rate * min(self.now - previous_time, 0.05) + FLOAT_TOLERANCE
                )
            self.last_writes[name] = self.now, value, task
        self.last_move_id = task.command.value
        self.event_counts["undo" if authorization.is_undo else "write"] += 1

    def run_random_event(self):
        """Run one weighted random event: a task step, a command, an external write, a fault or a restart."""
        choose = self.rng.choice
        knob = self.rng.choice(list(self.config.knobs))
        spec = self.config.inputs[knob]
        arbitrary_id = choose([*self.proposal_ids[-3:], 0, 1.5, math.nan, 1e18])
        events = [
            (700, self.step_random_task),
            (25, lambda: self.send_command("PROPOSE", 1)),
            (60, lambda: self.send_command("ACCEPT", self.ready_proposal.id if self.ready_proposal else arbitrary_id)),
            (12, lambda: self.send_command("UNDO", self.last_move_id or arbitrary_id)),
            (20, lambda: self.send_command(choose(["ACCEPT", "UNDO", "RESTORE", "REJECT"]), arbitrary_id)),
            (
                20,
                lambda: self.send_command(
                    choose(["ACCEPT", "UNDO", "ENABLE", "PROPOSE"]), choose([1, 0, arbitrary_id]), NON_OPERATOR
                ),
            ),
            (2, lambda: self.send_command("ABORT", choose([1, 1, 0, math.nan]), choose([OPERATOR, NON_OPERATOR]))),
            (2, lambda: self.send_command("ENABLE", choose([0, 0, 7]))),
            (2, lambda: self.send_command("LOCK", choose([0, 0, 1]), knob=knob)),
            (2, lambda: self.write_externally(knob, self.sample_value(spec))),
            (2, lambda: self.write_externally(knob, self.setpoints[knob] + spec.get_tolerance(0) / 3)),
            (1, lambda: setattr(self, "has_permit", False)),
            (1, lambda: setattr(self, "is_disk_writable", False)),
            (2, lambda: setattr(self, "read_loss", lambda: Measurement(5.0))),
            (1, lambda: self.faults.update({choose([*self.config.inputs, "loss"]): "is disconnected"})),
            (3, lambda: choose([self.stuck, self.unwritable, self.unresponsive]).add(knob)),
            (
                1,
                lambda: self.drive_limits.update({knob: tuple(sorted(self.rng.uniform(*spec.range) for _ in "lh"))}),
            ),
            (1, lambda: self.advance_time(200)),
            (5, self.run_timer_tick),
            (1, self.crash_agent),
            (12, self.clear_faults),
        ]
        weights, actions = zip(*events, strict=True)
        self.rng.choices(actions, weights)[0]()

    def step_random_task(self):
        """Step one of the running tasks, if there is any."""
        if self.tasks:
            self.step_task(self.rng.choice(self.tasks))

    def run_timer_tick(self):
        """Deliver a timer tick to the control core, and start the task that it returns, if any."""
        if steps := self.core.check_expiry(self.now):
            self.start_task(steps)

    def write_externally(self, knob, value):
        """Set `knob` to `value` as another client would. The core receives the monitor update half of the time."""
        self.setpoints[knob] = self.config.inputs[knob].wrap_phase(value)
        if self.rng.random() < 0.5 and (steps := self.core.handle_setpoint_update(knob, self.setpoints[knob])):
            self.start_task(steps)

    def crash_agent(self):
        """Restart the control core, and assert that it writes nothing on startup."""
        self.ready_proposal = None
        self.authorizations = {}
        switches = [entry.details["enabled"] for entry in self.journal if entry.kind == "switch"]
        self.is_enabled = switches[-1] if switches else True
        write_count = len(self.writes)
        self.restart()
        assert len(self.writes) == write_count
        self.last_move_id = (
            self.core.persistent_state.undoable_move and self.core.persistent_state.undoable_move.proposal_id
        )

    def clear_faults(self):
        """Remove all injected faults, and send ENABLE 1."""
        self.has_permit = self.is_disk_writable = True
        self.read_loss = lambda: Measurement(0.0)
        for injected_faults in (self.stuck, self.unwritable, self.unresponsive, self.faults, self.drive_limits):
            injected_faults.clear()
        self.send_command("ENABLE", 1)


@pytest.mark.parametrize("variant", CONFIG_VARIANTS)
def test_write_invariants_hold_for_random_commands_and_faults(variant):
    config = toy_machine.create_config(CONFIG_VARIANTS[variant])
    event_counts = Counter()
    for seed in range(60):
        checker = InvariantChecker(config, seed, event_counts)
        for _ in range(EVENT_COUNT):
            checker.run_random_event()
        checker.run_tasks()
        assert checker.core.ramp is None
        assert checker.core.state not in ("SEARCHING", "APPLYING")

    # The invariants are only exercised if each of these events occurred.
    assert event_counts["READY"] > 100
    if variant == "advice only":
        assert event_counts["write"] + event_counts["undo"] == 0
    else:
        assert (
            min(event_counts[event] for event in ("write", "undo", "APPLIED", "ABORTED", "FAILED", "EXPIRED", "IDLE"))
            >= 5
        ), event_counts
