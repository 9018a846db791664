"""Multi-move runs, operator adjustments of the search, and automatic proposals in the I/O-free control core."""

import random

import pytest
import toy_machine
from fake_executor import NON_OPERATOR, FakeExecutor
from toy_machine import START_SETTINGS

from beamtwin.agent.errors import ModelError
from beamtwin.agent.snapshot import CalibrationState, Measurement
from beamtwin.config.errors import BeamtwinError
from beamtwin.optimization.problem import Improvement, MoveOption

RUN_CHANGES = {"safety.runs": {"max_moves": 20, "reach": 2.5}}


class RunExecutor(FakeExecutor):
    """A `FakeExecutor` that allows runs, observes the true spot, and searches at random."""

    def __init__(self, changes=(), seed=0):
        self.rng = random.Random(seed)
        self.visited = []
        super().__init__(toy_machine.create_config({**RUN_CHANGES, **dict(changes)}), START_SETTINGS)
        self.get_calibration_state = lambda: CalibrationState(
            observed_outputs={"spot": toy_machine.compute_spot(**self.setpoints)}
        )
        self.search = self.search_randomly

    def search_randomly(self, problem):
        """Return the best of the candidates if `problem` lists any, or else random settings that ignore its bounds."""
        if problem.candidates:
            return min(problem.candidates, key=lambda settings: toy_machine.compute_spot(**self.setpoints | settings))
        self.visited.append(dict(self.setpoints))
        return {name: self.rng.uniform(-20, 20) for name in problem.bounds}

    def propose_run(self, move_count):
        """Run PROPOSE:RUN with `move_count`, and return the proposal."""
        assert self.run_command("PROPOSE:RUN", move_count) is None
        return self.status_updates[-1].proposal

    def get_result_entries(self):
        """Return the journal entries of kind "result"."""
        return [entry for entry in self.journal if entry.kind == "result"]


CONFIG_VARIANTS = [
    {},
    {"inputs.a.tune.approach": "below", "inputs.b.tune.window": 3},
    {"inputs.b.tune.ramp": "device", "inputs.b.tune.timeout": 30},
]


@pytest.mark.parametrize("changes", CONFIG_VARIANTS)
@pytest.mark.parametrize("seed", range(8))
def test_run_respects_bounds_and_move_count_ends_at_best_point_and_undoes_fully(changes, seed):
    executor = RunExecutor(changes, seed)
    proposal = executor.propose_run(move_count := executor.rng.randint(2, 12))
    assert not executor.writes
    executor.run_command("ACCEPT", proposal.id)
    assert executor.core.state == "APPLIED", executor.message
    assert executor.setpoints == pytest.approx(
        min(executor.visited, key=lambda settings: toy_machine.compute_spot(**settings))
    )
    assert len(executor.get_result_entries()) <= int(executor.message.split("after ")[1].split()[0]) <= move_count
    executor.restart()
    assert executor.run_command("UNDO", proposal.id) is None
    assert executor.setpoints == START_SETTINGS
    previous_values = dict(START_SETTINGS)
    for name, value in (pair for values in executor.writes for pair in values.items()):
        tune = executor.config.knobs[name]
        assert proposal.run.swept_bounds[name][0] - 1e-9 <= value <= proposal.run.swept_bounds[name][1] + 1e-9
        assert abs(value - START_SETTINGS[name]) <= (tune.window or 99) + 1e-9
        assert (
            abs(value - previous_values[name])
            <= (tune.max_step if tune.ramp == "device" else tune.ramp_rate / 20) + 1e-9
        )
        previous_values[name] = value


def write_externally(executor):
    """Move knob `a` as another client would, and deliver the monitor update."""
    executor.setpoints["a"] = 0.123
    executor.core.handle_setpoint_update("a", 0.123)


STOP_EVENTS = {
    "ABORT": lambda executor: executor.start_command("ABORT", client=NON_OPERATOR),
    "ENABLE": lambda executor: executor.start_command("ENABLE", 0),
    "a lock": lambda executor: executor.start_command("LOCK", 1, knob="a"),
    "a bound": lambda executor: executor.start_command("MAX", 8, knob="b"),
    "a context": lambda executor: executor.core.invalidate_proposal("the context has changed", should_stop=True),
    "a permit": lambda executor: setattr(executor, "has_permit", False),
    "a guard": lambda executor: setattr(executor, "read_loss", lambda: Measurement(5.0)),
    "an external write": write_externally,
    "a crash": lambda executor: executor.restart(),
}


@pytest.mark.parametrize("event", STOP_EVENTS)
def test_run_stops_at_any_step_on_each_stop_event(event):
    for step_count in range(20, 260, 13):
        executor = RunExecutor(seed=step_count)
        executor.start_command("ACCEPT", proposal_id := executor.propose_run(20).id)
        for _ in range(step_count):
            executor.step_task(executor.tasks[0])
        STOP_EVENTS[event](executor)
        write_count = len(executor.writes)
        executor.run_tasks()
        # A change between a step's read and its put is detected one step later.
        assert len(executor.writes) <= write_count + (event in ("a permit", "a guard"))
        assert executor.core.state in ("ABORTED", "FAILED")
        if event in ("ABORT", "a crash") and executor.setpoints != START_SETTINGS:
            assert executor.run_command("UNDO", proposal_id) is None
            assert executor.setpoints == START_SETTINGS


@pytest.mark.parametrize(
    "calibration_state", [CalibrationState(), CalibrationState(no_beam_reason="the beam seems to be off")]
)
def test_run_returns_to_start_without_observation(calibration_state):
    executor = RunExecutor()
    proposal_id = executor.propose_run(10).id
    executor.get_calibration_state = lambda: calibration_state
    executor.run_command("ACCEPT", proposal_id)
    assert executor.writes
    assert executor.setpoints == START_SETTINGS
    assert (calibration_state.no_beam_reason or "no new reading of spot") in executor.message


def test_guard_violation_between_moves_reverts_one_move():
    executor = RunExecutor({"safety.on_violation": "back", "safety.runs": True})
    executor.start_command("ACCEPT", proposal_id := executor.propose_run(10).id)
    executor.run_tasks(until=lambda: len(executor.get_result_entries()) == 2)
    executor.read_loss = lambda: Measurement(5.0)
    executor.run_tasks()
    assert (executor.core.state, executor.setpoints) == ("ABORTED", executor.visited[1])
    assert executor.core.persistent_state.undoable_move.proposal_id == proposal_id


def test_run_fails_and_remains_undoable_when_search_fails():
    executor = RunExecutor()
    proposal_id = executor.propose_run(10).id
    executor.search = lambda problem: ModelError("crashed")
    executor.run_command("ACCEPT", proposal_id)
    assert (executor.core.state, executor.core.persistent_state.undoable_move.proposal_id) == ("FAILED", proposal_id)


def test_run_requires_config_permission():
    assert "allows no runs" in FakeExecutor(toy_machine.create_config(), START_SETTINGS).run_command("PROPOSE:RUN", 5)


@pytest.mark.parametrize("move_count", [1, 21, -3])
def test_run_refuses_move_count_out_of_range(move_count):
    assert "from 2 to 20" in RunExecutor().run_command("PROPOSE:RUN", move_count)


def test_run_requires_operator():
    assert "not an operator" in RunExecutor().run_command("PROPOSE:RUN", 5, client=NON_OPERATOR)


def test_run_requires_measured_objective():
    with pytest.raises(BeamtwinError, match="give every objective `measured`"):
        toy_machine.create_config({**RUN_CHANGES, "objectives": {"halo": "minimize"}})


def test_calibration_warning_halves_step_and_appears_in_message():
    executor = FakeExecutor(toy_machine.create_config(), START_SETTINGS)
    executor.get_calibration_state = lambda: CalibrationState(caution_reason="spot persistently disagrees")
    executor.propose()
    assert executor.status_updates[-1].proposal.settings == {
        "a": START_SETTINGS["a"] + 0.25,
        "b": START_SETTINGS["b"] + 1,
    }
    assert "spot persistently disagrees" in executor.message


def test_journal_records_measured_and_predicted_improvement():
    executor = RunExecutor()
    executor.search = lambda problem: [MoveOption({"a": -0.2}, {"spot": Improvement(0.5, 0.3, 0.7)}, {"a": 1.0})]
    proposal_id = executor.propose()
    assert "(gain 0.5, from 0.3 to 0.7). The improvement comes from a 100%" in executor.message
    executor.run_command("ACCEPT", proposal_id)
    executor.start_task(executor.core.handle_observation(executor.get_calibration_state()))
    executor.run_tasks()
    (result,) = executor.get_result_entries()
    assert (result.proposal, result.details["promised"]) == (proposal_id, {"spot": [0.5, 0.3, 0.7]})
    assert result.details["gains"]["spot"] == pytest.approx(0.81 - 0.25)
    assert executor.core.handle_observation(executor.get_calibration_state()) is None


def test_choose_assigns_new_proposal_id():
    executor = RunExecutor()
    executor.search = lambda problem: [MoveOption({"a": -0.2}), MoveOption({"b": 3.0})]
    first_id = executor.propose()
    assert "from 1 to 2" in executor.run_command("CHOOSE", 3)
    assert executor.run_command("CHOOSE", 2) is None
    assert "not the ID" in executor.run_command("ACCEPT", first_id)
    executor.run_command("ACCEPT", first_id + 1)
    assert executor.setpoints == START_SETTINGS | {"b": 3.0}


def test_bounds_and_weights_reach_search_and_survive_restart_but_not_config_edit():
    executor = FakeExecutor(toy_machine.create_config({"objectives.halo": {"target": 1}}), START_SETTINGS)
    problems = []
    executor.propose()
    for verb, name, value in (
        ("MAX", "b", 2.5),
        ("MAX", "loss", 0.5),
        ("WEIGHT", "spot", 0),
        ("TARGET", "halo", 2),
    ):
        assert executor.run_command(verb, value, knob=name) is None
    assert executor.core.state == "EXPIRED"
    assert "the config limits b to [0, 9]" in executor.run_command("MAX", 9.5, knob="b")
    assert "the config limits loss to" in executor.run_command("MAX", 2, knob="loss")
    assert "must stay below" in executor.run_command("MIN", 3, knob="b")
    assert "must have a non-zero weight" in executor.run_command("WEIGHT", 0, knob="halo")
    assert "finite" in executor.run_command("TARGET", float("nan"), knob="halo")
    executor.search = problems.append
    for config in (executor.config, toy_machine.create_config({"inputs.b.tune.limits": [0, 3.5]})):
        executor.config = config
        executor.restart()
        executor.run_command("PROPOSE")
    problems = [problem for problem in problems if problem.explores]  # the others only diagnose NO_GAIN
    assert [problem.bounds["b"] for problem in problems] == [(0, 2.5), (0, 3.5)]
    assert (problems[0].objectives["halo"].target, problems[0].constraints["loss"].max) == (2, 0.5)


def test_auto_propose_never_replaces_valid_proposal_and_never_writes():
    executor = FakeExecutor(toy_machine.create_config({"auto_propose": True}), START_SETTINGS)
    revisions = iter(range(10**6))

    def advance_time(seconds):
        for _ in range(seconds):
            executor.advance_time(1)
            for steps in (
                executor.core.check_expiry(executor.now),
                executor.core.poll_auto_propose(executor.take_snapshot(), next(revisions)),
            ):
                if steps:
                    executor.start_task(steps)
            executor.run_tasks()
        return executor.core.state, executor.core.persistent_state.last_proposal_id

    assert advance_time(100) == ("READY", 1)
    assert advance_time(30) == ("READY", 2)
    executor.readbacks["source"] = 12
    assert advance_time(3) == ("READY", 3)
    executor.run_command("REJECT")
    assert advance_time(100) == ("REJECTED", 3)
    assert advance_time(30) == ("READY", 4)
    assert not executor.writes
    executor.run_command("ACCEPT", 4)
    executor.search = lambda problem: None
    assert advance_time(2) == ("APPLIED", 4)
    assert advance_time(20) == ("NO_GAIN", 4)
    assert sum(status.state == "NO_GAIN" for status in executor.status_updates) == 1
