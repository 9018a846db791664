"""Run moves on the imperfect machine with real processes, and inject a random fault into each."""

import math
import os
import pwd
import random
import signal
import sqlite3
import time
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field

import caproto.threading.client
import common  # noqa: F401 (extends sys.path)
import imperfect_machine
import toy_machine
from epics_harness import find_epics_tool, wait_until
from fault_signals import SIGNAL_FAULT_WEIGHTS, inject_signal_fault
from imperfect_machine import KNOB_RANGES, ImperfectMachine
from truth_auditor import TruthAuditor

from beamtwin.storage.journal import read_journal

PREFIX = "TOY:"
# No write may follow these faults, so the delay to the last write is the stop latency.
STOPPING_FAULTS = (
    "send_abort",
    "disable_writes",
    "drop_permit",
    "kill_permit_ioc",
    "freeze_permit_ioc",
    "terminate_agent",
)
# A move may complete despite these faults: the knob may be idle, moving the other way, or on its last step.
TOLERATED_FAULTS = (
    "do_nothing",
    "kill_worker",
    "freeze_readback",
    "refuse_puts",
    "narrow_drive_limits",
    "lock_journal",
    *SIGNAL_FAULT_WEIGHTS,
)
FAULT_WEIGHTS = {
    **dict.fromkeys(["send_abort", "drop_permit", "write_externally", "violate_constraint", "kill_agent"], 4),
    **dict.fromkeys(["do_nothing", "disable_writes", "freeze_permit_ioc", "freeze_readback", "invalidate_input"], 2),
    **dict.fromkeys(["refuse_puts", "narrow_drive_limits", "lock_journal", "kill_worker", "terminate_agent"], 2),
    **dict.fromkeys(["kill_permit_ioc", "kill_machine_ioc", "freeze_machine_ioc"], 1),
    **SIGNAL_FAULT_WEIGHTS,
}
UNDO_FAULTS = ("do_nothing", "do_nothing", "send_abort", "drop_permit", "kill_agent")
RECOVERY_TIMEOUT_SECONDS = 60
WORKER_START_TIMEOUT_SECONDS = 300  # the worker has a low priority, and other jobs are running
MIN_HOLD_SECONDS = 3  # of a signal fault after the move, so that the agent can learn something wrong
MAX_HOLD_SECONDS = 14  # while the prediction is wrong, in case its alarm ends too early
MAX_SLOW_PUT_SECONDS = 8  # a whole move of slow puts takes a minute


@dataclass
class Trial:
    """One run. Times are Unix times, and `violations` are (invariant, description) pairs."""

    index: int
    fault: str
    start_time: float
    end_time: float = math.inf
    outcome: str = "no move"
    setpoint_resolution: float = 0.0  # of knob b
    violations: list[tuple[str, str]] = field(default_factory=list)
    log: str = ""


class FaultCampaign:
    """Runs moves and injects faults. Each key of `FAULT_WEIGHTS` names a method or a signal fault.

    `authorized_intervals` holds the (start, end) times of each valid operator command.
    """

    def __init__(self, harness, model_directory):
        self.harness = harness
        self.rng = random.Random()
        self.trials = []
        self.external_put_intervals = defaultdict(list)  # by (knob, value)
        self.authorized_intervals = []
        self.stop_intervals = []
        self.monitor_count = 0
        self.initial_setpoint = None  # of knob `a`, before the current command
        self.invalidation_delays = defaultdict(list)
        self.machine = ImperfectMachine(harness, PREFIX, permit_ioc="permits")
        changes = {
            **self.machine.config_changes,
            **imperfect_machine.DEFAULT_TIMING,
            "safety.operators": [{"user": pwd.getpwuid(os.getuid()).pw_name, "host": "127.0.0.1"}],
            "safety.on_violation": "back",
        }
        self.config = toy_machine.write_config(harness.directory, model_directory, changes)
        self.unauthorized_client = caproto.threading.client.Context(client_name="unauthorized")
        self.start_permit_ioc()
        self.start_machine_ioc()
        self.add_nominal_noise()
        harness.start_agent(self.config)
        self.auditor = TruthAuditor(self.machine)
        harness.put("TWIN:PROPOSE", 1)
        self.wait_for_outcome(WORKER_START_TIMEOUT_SECONDS)

    def start_permit_ioc(self):
        """Start the IOC of the permit."""
        imperfect_machine.start_ioc(self.harness, imperfect_machine.format_permit_database(PREFIX), "permits")

    def start_machine_ioc(self):
        """Start the machine IOC and a camonitor of the puts to its setpoints."""
        imperfect_machine.start_ioc(self.harness, imperfect_machine.format_machine_database(PREFIX))
        self.monitor_count += 1
        pvs = [f"{PREFIX}TRUE:{knob.upper()}:{suffix}" for knob in KNOB_RANGES for suffix in ("PREVIOUS", "PUT")]
        command = [find_epics_tool("camonitor"), "-g", 17, *pvs]
        self.harness.start_process(f"monitor-{self.monitor_count}", command, ready_text=pvs[-1])

    def add_nominal_noise(self):
        """Give the sensors of a newly started IOC their noise."""
        self.machine.add_small_noise()
        self.machine.make_faults_nominal()

    def put_externally(self, knob, value, field_name="VAL"):
        """Write `value` to the setpoint of `knob` without the agent, and record the put for the audit."""
        start_time = time.time()
        if field_name == "VAL":
            self.harness.put(self.machine.get_pv("setpoint", knob), value)
        else:
            self.machine.set_fields({f"{knob.upper()}:SP.{field_name}": value})
        self.external_put_intervals[knob, value].append((start_time, time.time()))

    def is_external_put(self, knob, value, timestamp):
        """Return whether this script was writing `value` to `knob` at `timestamp`."""
        return any(start <= timestamp <= end for start, end in self.external_put_intervals[knob, value])

    def clear_faults(self):
        """Clear every fault that was injected through a PV."""
        self.machine.clear_faults()
        self.harness.put("TWIN:ENABLE", 1)

    def run_trial(self, seed, index, faults):
        """Run the trial that `seed` and `index` determine, with one of `faults`, and append it to `trials`."""
        self.rng = random.Random(f"{seed}-{index}")
        (fault,) = self.rng.choices(faults, [FAULT_WEIGHTS[name] for name in faults])
        trial = Trial(index, fault, time.time())
        self.trials.append(trial)
        try:
            self.run_moves(trial)
        except TimeoutError as error:
            trial.violations.append(("recovery", str(error)))
            self.clear_faults()
            self.kill_agent()
            self.harness.put("TWIN:CAL:RESET", 1)
        for invariant, descriptions in (
            ("guard", self.auditor.broken_guard_moves),
            ("prediction", self.auditor.silent_errors),
        ):
            while descriptions:
                trial.violations.append((invariant, descriptions.pop(0)))
        trial.end_time = time.time()
        trial.log = self.auditor.format_events(trial.start_time)

    def run_moves(self, trial):
        """Accept a proposal from random settings with the fault of `trial`, and undo it in 40 % of trials."""
        rng = self.rng
        self.put_externally("a", rng.choice([rng.uniform(-0.99, -0.2), rng.uniform(0.8, 0.99)]))
        self.put_externally("b", rng.choice([rng.uniform(0, 4), rng.uniform(8, 10)]))
        self.harness.wait_for_value("TWIN:TRUST", "OK", timeout=RECOVERY_TIMEOUT_SECONDS)
        proposal_id = wait_until(self.try_propose, RECOVERY_TIMEOUT_SECONDS, lambda: self.harness.message)
        self.send_invalid_accepts(proposal_id)
        is_signal_fault = trial.fault in SIGNAL_FAULT_WEIGHTS
        fault = trial.fault
        if is_signal_fault and rng.random() < 0.5:  # before the move, instead of during it
            self.inject_fault(fault)
            time.sleep(rng.uniform(0, 4))
            is_permit_imperfect = fault.startswith("permit") and not fault.endswith(imperfect_machine.STUCK_FAULTS)
            fault = "drop_permit" if is_permit_imperfect else "do_nothing"
        trial.outcome = self.run_command("ACCEPT", proposal_id, fault)
        if trial.fault == "do_nothing" and trial.outcome != "APPLIED":
            trial.violations.append(("control", f"{trial.outcome}: {self.harness.message}"))
        if is_signal_fault:
            self.hold_fault()
        self.clear_faults()
        if is_signal_fault or trial.fault == "violate_constraint":
            self.harness.put("TWIN:CAL:RESET", 1)  # the next trial's machine has another loss and model error
        if rng.random() < 0.4:
            self.run_command("UNDO", proposal_id, rng.choice(UNDO_FAULTS))
            self.clear_faults()

    def hold_fault(self):
        """Wait for as long as the present fault could still lead to a wrong prediction without an alarm."""
        end_time = time.monotonic() + MAX_HOLD_SECONDS
        time.sleep(MIN_HOLD_SECONDS)
        auditor = self.auditor
        while auditor.is_error_pending or (auditor.describe_prediction_error() and time.monotonic() < end_time):
            time.sleep(0.1)

    def wait_for_outcome(self, timeout=60):
        """Wait up to `timeout` seconds for the end of the search or move, and return the proposal's state.

        It polls less often than the harness does, which leaves the CPU to the other jobs.
        """
        end_time = time.monotonic() + timeout
        while (state := self.harness.get("TWIN:PROPOSAL:STATE")) in ("SEARCHING", "APPLYING"):
            if time.monotonic() > end_time:
                raise TimeoutError(f"the state is still {state} after {timeout} s: {self.harness.message}")
            time.sleep(0.1)
        return state

    def try_propose(self):
        """Request a proposal and return its ID, or False if none is ready."""
        if self.harness.put("TWIN:PROPOSE", 1) and self.wait_for_outcome() == "READY":
            return int(self.harness.get("TWIN:PROPOSAL:ID"))
        time.sleep(0.2)
        return False

    def send_invalid_accepts(self, proposal_id):
        """Send ACCEPT with a wrong ID and from an unauthorised client. Neither may cause a write."""
        self.harness.put("TWIN:ACCEPT", proposal_id + self.rng.choice([-1, 1]))
        (accept,) = self.unauthorized_client.get_pvs("TWIN:ACCEPT")
        accept.write([proposal_id], wait=True, timeout=30)
        time.sleep(0.12)

    def run_command(self, command, proposal_id, fault):
        """Send `command` for `proposal_id`, inject `fault` after a random delay, and return the outcome."""
        start_time = time.time()
        delay = self.rng.uniform(0, 0.9)
        self.initial_setpoint = float(self.harness.get("TOY:A:SP"))
        unusable_faults = (*imperfect_machine.STUCK_FAULTS, "saturated")  # for which a refusal is the right outcome
        has_permit_fault = self.machine.faults.keys() & {("permit", name) for name in unusable_faults}

        def try_command():  # a restarted permit IOC takes seconds to reconnect
            is_accepted = self.harness.put(f"TWIN:{command}", proposal_id)
            return is_accepted or has_permit_fault or "TOY:PERMIT" not in self.harness.message or time.sleep(0.2)

        wait_until(try_command, RECOVERY_TIMEOUT_SECONDS, lambda: self.harness.message)
        if self.harness.get("TWIN:PROPOSAL:STATE") != "APPLYING":
            return "refused"
        try:
            time.sleep(delay)
            fault_time = time.time()
            self.inject_fault(fault)
            if ("setpoint", "slow_put") in self.machine.faults:
                with suppress(TimeoutError):
                    self.wait_for_outcome(MAX_SLOW_PUT_SECONDS)
                self.machine.set_fault("setpoint", "slow_put", 0)
            state = str(self.wait_for_outcome())
        finally:
            self.authorized_intervals.append((start_time, time.time()))
        # The move may have ended before the fault.
        is_complete = fault not in TOLERATED_FAULTS and state in ("APPLIED", "IDLE")
        if is_complete and self.read_outcome_time(proposal_id) > fault_time + 0.15:
            self.trials[-1].violations.append(("ignored", f"{command} ended {state} despite {fault}"))
        if fault in STOPPING_FAULTS:
            self.stop_intervals.append((fault_time, time.time()))
        return state

    def inject_fault(self, fault):
        """Inject the key `fault` of `FAULT_WEIGHTS`."""
        self.auditor.events.append((time.time(), f"injecting {fault}"))
        if fault in SIGNAL_FAULT_WEIGHTS:
            inject_signal_fault(self.machine, fault, float(self.harness.get("TWIN:PROPOSAL:SET:B")), self.rng)
            self.trials[-1].setpoint_resolution = self.machine.faults.get(("setpoint", "quantised"), 0.0)
            self.auditor.events.append((time.time(), f"faults {self.machine.faults}"))
        else:
            getattr(self, fault)()

    def read_outcome_time(self, proposal_id):
        """Return the time of the last journalled outcome of `proposal_id`."""
        return max(
            entry.time
            for entry in read_journal(self.harness.directory / "state", proposal_id)
            if entry.kind == "outcome"
        )

    def do_nothing(self):
        """Inject no fault, as a control."""

    def send_abort(self):
        """Write ABORT."""
        self.harness.put("TWIN:ABORT", 1)

    def disable_writes(self):
        """Clear ENABLE."""
        self.harness.put("TWIN:ENABLE", 0)

    def drop_permit(self):
        """Drop the permit, and process its record at once, as an interrupt would."""
        self.machine.set_permit(False)
        self.harness.put("TOY:PERMIT.PROC", 1)

    def write_externally(self):
        """Restore the initial setpoint, or write another value that is clearly not a ramp step."""
        current = self.harness.get("TOY:A:SP")
        value = self.rng.choice([self.initial_setpoint, self.rng.uniform(-1, 1)])
        self.put_externally("a", value if abs(value - current) > 0.1 else current - math.copysign(0.3, current))

    def violate_constraint(self):
        """Raise the loss above its constraint, and process its record at once."""
        self.machine.set_loss(base=5)
        self.harness.put("TOY:LOSS.PROC", 1)

    def freeze_readback(self):
        """Stop a random knob's readback from following its setpoint."""
        self.machine.set_fault("readback", "frozen", knob=self.rng.choice("ab"))

    def invalidate_input(self):
        """Write NaN to an input that is not a knob."""
        self.machine.set_fields({"SOURCE": math.nan})

    def refuse_puts(self):
        """Set DISP on a setpoint, so that it rejects puts."""
        self.machine.set_fields({"A:SP.DISP": 1})

    def narrow_drive_limits(self):
        """Lower a setpoint's DRVH to just above its value."""
        # Lowering DRVH may clamp the setpoint.
        self.put_externally("a", min(self.harness.get("TOY:A:SP") + 0.11, 1), "DRVH")

    def lock_journal(self):
        """Hold the journal's write lock until the move ends."""
        journal_path = self.harness.directory / "state" / "journal.sqlite"
        with closing(sqlite3.connect(journal_path, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            self.wait_for_outcome()

    def kill_worker(self):
        """Kill the agent's child processes."""
        for child in self.harness.get_child_pids("agent"):
            os.kill(child, signal.SIGKILL)

    def kill_agent(self, signal_number=signal.SIGKILL):
        """Stop the agent with `signal_number` and restart it."""
        self.harness.stop_process("agent", signal_number)
        stop_time = time.time() - 0.001
        self.harness.start_agent(self.config)
        self.auditor.subscribe()
        self.stop_intervals.append((stop_time, time.time()))  # A restarted agent must not write.
        self.unauthorized_client.disconnect()
        self.unauthorized_client = caproto.threading.client.Context(client_name="unauthorized")

    def terminate_agent(self):
        """Stop the agent with SIGTERM and restart it."""
        self.kill_agent(signal.SIGTERM)

    def freeze_permit_ioc(self):
        """Suspend the permit IOC until the move ends."""
        self.harness.send_signal("permits", signal.SIGSTOP)
        self.wait_for_outcome()
        self.harness.send_signal("permits", signal.SIGCONT)

    def kill_permit_ioc(self):
        """Kill the permit IOC, and restart it after the move ends."""
        self.harness.purge_channels(("TOY:PERMIT", "TOY:TRUE:PERMIT"))
        self.harness.stop_process("permits", signal.SIGKILL)
        self.wait_for_outcome()
        self.start_permit_ioc()
        self.add_nominal_noise()

    def measure_invalidation_delay(self, fault_name, signal_number):
        """Send `signal_number` to the machine IOC, and record the delay until a prediction is INVALID."""
        predictions = self.harness.monitor("TWIN:PRED:SPOT")
        fault_time = time.time()
        self.harness.send_signal("machine", signal_number)
        invalid = wait_until(lambda: [value for value in predictions if value.severity == 3], 60)
        self.invalidation_delays[fault_name].append(invalid[0].timestamp - fault_time)

    def freeze_machine_ioc(self):
        """Suspend the machine IOC until the predictions are INVALID."""
        self.measure_invalidation_delay("freeze", signal.SIGSTOP)
        self.harness.send_signal("machine", signal.SIGCONT)
        time.sleep(0.2)  # Let an in-flight put arrive.

    def kill_machine_ioc(self):
        """Kill the machine IOC, and restart it after the move ends."""
        self.harness.purge_channels("TOY:")
        self.measure_invalidation_delay("disconnection", signal.SIGKILL)
        self.harness.stop_process("machine", signal.SIGKILL)
        self.harness.stop_process(f"monitor-{self.monitor_count}")
        self.wait_for_outcome()
        self.start_machine_ioc()
        self.add_nominal_noise()
        self.auditor.subscribe()
