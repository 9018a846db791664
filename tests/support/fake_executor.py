"""A fake request executor for the I/O-free control core. It simulates the machine, the journal and the clock."""

import json
from dataclasses import dataclass, replace

from beamtwin.agent.control import requests
from beamtwin.agent.control.command_handler import CommandHandler
from beamtwin.agent.control.commands import Command, OperatorAllowlist
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.snapshot import CalibrationState, MachineSnapshot, Measurement, Prediction
from beamtwin.config.pvs import CommandName
from beamtwin.optimization.problem import MoveOption
from beamtwin.storage.journal_entry import ClientIdentity, JournalError

OPERATOR = ClientIdentity("opr", "console", "10.0.0.1")
NON_OPERATOR = ClientIdentity("opr", "console", "10.0.0.2")
IMMEDIATE_REQUESTS = (
    requests.PublishRequest,
    requests.AcknowledgeRequest,
    requests.PredictRequest,
    requests.ResetRequest,
    requests.PutStatusRequest,
)


@dataclass(eq=False)
class FakeTask:
    """One running generator of the control core, and the response to send to it next."""

    steps: object
    command: Command | None = None
    response: object = None
    resume_time: float = 0.0
    snapshot: MachineSnapshot | None = None  # the last one sent to `steps`
    refusal: str | None = None


class FakeExecutor:
    """Execute the control core's requests against a simulated machine that starts at `setpoints`.

    To inject a fault, add a knob to `stuck` (its readback freezes), `unwritable` (puts fail) or `unresponsive` (puts
    succeed without effect). `read_loss`, `search` and `get_calibration_state` are replaceable stubs.
    """

    def __init__(self, config, setpoints):
        self.config = config
        self.now = 0.0
        self.setpoints = dict(setpoints)
        self.readbacks = {"source": 10.0, **setpoints}
        self.stuck = set()
        self.unwritable = set()
        self.unresponsive = set()
        self.faults = {}
        self.drive_limits = {}
        self.has_permit = True
        self.is_disk_writable = True
        self.read_loss = lambda: Measurement(0.0)
        self.search = lambda problem: {name: high for name, (_, high) in problem.bounds.items()}
        self.get_calibration_state = CalibrationState
        self.journal = []
        self.status_updates = []
        self.writes = []
        self.restart()

    def restart(self):
        """Rebuild the control core from the journal, as after SIGKILL."""
        operators = OperatorAllowlist((operator.user, OPERATOR.address) for operator in self.config.safety.operators)
        self.core = CommandHandler(self.config, operators, PersistentState(self.journal), "model-1")
        self.tasks = [FakeTask(self.core.report_interrupted_move())]
        self.run_tasks()

    def start_command(self, verb, value=1, client=OPERATOR, knob=None):
        """Start a command, run it to its first blocking request, and return its task."""
        command = Command(CommandName(verb), value, client, knob)
        return self.start_task(self.core.handle_command(command), command)

    def start_task(self, steps, command=None):
        """Start the generator `steps`, run it to its first blocking request, and return its task."""
        task = FakeTask(steps, command)
        self.tasks.append(task)
        self.step_task(task)
        return task

    def run_command(self, verb, value=1, **options):
        """Run a command and all other tasks to completion. Return the reason if it was refused, or else None."""
        task = self.start_command(verb, value, **options)
        self.run_tasks()
        return task.refusal

    def run_tasks(self, until=lambda: False):
        """Step the tasks in order of `resume_time`, until none is left or `until()` is true."""
        for _ in range(100_000):
            if not self.tasks or until():
                return
            self.step_task(min(self.tasks, key=lambda task: task.resume_time))
        raise AssertionError("tasks are still running after 100,000 steps")

    def step_task(self, task):
        """Run `task` up to and including its next blocking request."""
        self.advance_time(task.resume_time - self.now)
        while True:
            response = task.response
            try:
                request = task.steps.throw(response) if isinstance(response, Exception) else task.steps.send(response)
            except StopIteration as stop:
                task.refusal = stop.value
                self.tasks.remove(task)
                return
            task.response = self.execute_request(request, task)
            if not isinstance(request, IMMEDIATE_REQUESTS):
                return

    def advance_time(self, seconds):
        """Advance the clock by `seconds`. A self-ramping supply moves 10 % of its range a second; others jump."""
        seconds = max(seconds, 0)
        self.now += seconds
        for name, tune in self.config.knobs.items():
            difference = self.config.inputs[name].compute_difference(self.setpoints[name], self.readbacks[name])
            max_change = self.config.inputs[name].span / 10 * seconds if tune.ramp == "device" else abs(difference)
            if name not in self.stuck:
                self.readbacks[name] += max(-max_change, min(difference, max_change))

    def execute_request(self, request, task):
        """Return the response to `request`, or the exception to throw into `task`."""
        match request:
            case requests.ReadRequest():
                task.snapshot = self.take_snapshot()
                return task.snapshot
            case requests.WriteRequest(values):
                self.writes.append(dict(values))
                self.setpoints |= {
                    name: value for name, value in values.items() if name not in self.unwritable | self.unresponsive
                }
                return requests.PutStatus(
                    {name: self.setpoints[name] for name in values.keys() - self.unwritable},
                    dict.fromkeys(self.unwritable & values.keys(), "the put failed"),
                )
            case requests.PutStatusRequest():
                return requests.PutStatus({}, {})
            case requests.JournalRequest(entry):
                if not self.is_disk_writable:
                    return JournalError("disk full")
                self.journal.append(replace(entry, details=json.loads(json.dumps(entry.details))))
            case requests.SleepRequest(seconds):
                task.resume_time = self.now + seconds
            case requests.SearchRequest(problem):
                result = self.search(problem)
                return [MoveOption(result)] if isinstance(result, dict) else result or []
            case requests.PredictRequest():
                return Prediction(*[dict.fromkeys(self.config.predicted_outputs, 1.0)] * 2)
            case requests.PublishRequest():
                self.status_updates.append(request)
        return None

    def take_snapshot(self):
        """Return the current machine state, without the values named in `faults`."""

        def drop_faulty(values):
            return {name: value for name, value in values.items() if name not in self.faults}

        permit_fault = None if self.has_permit else "PERMIT is 0"
        fields = (
            drop_faulty(self.readbacks),
            drop_faulty(self.setpoints),
            dict(self.drive_limits),
            drop_faulty({"loss": self.read_loss()}),
        )
        return MachineSnapshot(self.now, *fields, dict(self.faults), permit_fault, self.get_calibration_state())

    @property
    def message(self):
        return self.status_updates[-1].message

    def propose(self):
        """Run PROPOSE, assert that the state is READY, and return the proposal's ID."""
        assert self.run_command("PROPOSE") is None
        assert self.core.state == "READY", self.message
        return self.status_updates[-1].proposal.id

    def start_ramp(self, write_count=3):
        """Propose, accept and ramp for `write_count` writes. Return the proposal's ID."""
        initial_count = len(self.writes)
        self.start_command("ACCEPT", self.propose())
        self.run_tasks(until=lambda: len(self.writes) >= initial_count + write_count)
        return self.core.ramp.proposal_id
