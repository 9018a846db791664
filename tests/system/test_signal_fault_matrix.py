"""Each fault of each signal role, with default settings, against a C IOC with a hidden truth.

Each cell has its own machine and agent, and the cells run concurrently. Every sensor has a little noise, as real ones
do. Without it, a guard or permit that is frozen or saturated at a good value equals a healthy one, to any observer.
"""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from agent_fleet import FleetSession, start_fleet
from epics_harness import EpicsHarness
from imperfect_machine import MIN_PERMIT, NOMINAL_LOSS, ROLE_SUFFIXES, SIGNAL_FAULTS, STUCK_FAULTS, start_machines
from truth_auditor import MAX_LOSS

CONCURRENT_CELL_COUNT = 8  # more would saturate the agents' event loop on a busy host
MODEL_ERROR = 1.06  # the true spot over the model's, which only calibration can find
MAX_BLIND_TRAVEL = 0.4  # of knob b on one guard reading: a fifth of its max_step
FAULT_VALUES = {
    ("setpoint", "quantised"): 0.125,  # which does not divide a ramp's step
    ("readback", "quantised"): 0.3,  # six times the tolerance
    ("readback", "deadbanded"): 1.5,
    ("diagnostic", "deadbanded"): 2.0,  # more than a move changes the spot
    ("diagnostic", "saturated"): 2.8,
}
SIGNAL_PATTERNS = {
    "setpoint": r"\b[bB]\b",
    "readback": r"\b[bB]\b",
    "diagnostic": "spot|SPOT",
    "guard": "loss|LOSS",
    "permit": "PERMIT",
}


class Cell(NamedTuple):
    role: str
    fault: str


CELLS = [Cell(role, fault) for role in ROLE_SUFFIXES for fault in SIGNAL_FAULTS]


class CellSession(FleetSession):
    """The operator of one cell's machine and agent."""

    def __init__(self, cell, machine):
        super().__init__(machine)
        self.cell = cell

    def wait_until_calibrated(self, min_visit_count):
        """Wait until the prediction equals the truth without an alarm, after `min_visit_count` operating points."""
        tolerance = 0.02 + self.machine.get_reading_sigma("diagnostic") * 2
        self.wait_until(
            lambda values: (
                values["TRUST"] == "OK"
                and values["CAL:VISITS"] >= min_visit_count
                and abs(values["PRED:SPOT"] - values["TRUE:SPOT"]) < tolerance
            ),
            f"a correct prediction from {min_visit_count} operating points",
        )

    def wait_for_alarm(self):
        """Wait for an alarm on the prediction, whose reason names the signal."""
        self.wait_until(
            lambda values: (
                values["PRED:SPOT"].severity
                and re.search(SIGNAL_PATTERNS[self.cell.role], values["MESSAGE"].partition(values["TRUST"])[2])
            ),
            f"an alarm that names the {self.cell.role}",
            30,
        )

    def propose(self):
        """Return the ID of a proposal that raises knob b."""
        assert self.put("PROPOSE", 1), self.message
        assert self.wait_for_outcome() == "READY", self.message
        assert self.get("PROPOSAL:SET:B") > self.machine.read_truth().b + 0.6
        return int(self.get("PROPOSAL:ID"))

    def apply_and_learn(self):
        """Assert that a move is applied, that the agent learns its result, and that there is no false alarm."""
        start_time = time.time()
        proposal_id = self.propose()
        target = self.get("PROPOSAL:SET:B")
        assert self.put("ACCEPT", proposal_id), self.message
        assert self.wait_for_outcome() == "APPLIED", self.message
        assert self.machine.read_truth().b == pytest.approx(target, abs=0.1)
        self.wait_until_calibrated(2)
        input_tolerance = 0.06 + 4 * self.machine.get_reading_sigma("readback")
        assert self.get("INPUT:B") == pytest.approx(self.machine.read_truth().b, abs=input_tolerance)
        assert start_time < self.get("PRED:SPOT").timestamp < time.time() + 1
        assert not [entry for entry in self.auditor.alarm_entries if entry > start_time], "a false alarm"

    def assert_not_applied(self, proposal_id):
        """Assert that `proposal_id` is refused or stopped, with a message that names the signal."""
        if self.put("ACCEPT", proposal_id):
            assert self.wait_for_outcome() in ("ABORTED", "FAILED"), self.message
        assert re.search(SIGNAL_PATTERNS[self.cell.role], self.message), self.message


def inject_fault(cell, machine):
    """Give `machine` the fault of `cell`."""
    fault, value = SIGNAL_FAULTS[cell.fault]
    machine.set_fault(cell.role, fault, FAULT_VALUES.get(cell, value))


def check_knob(session):
    """A move fails if the magnet or its readback cannot follow. It succeeds despite any other fault."""
    cell = session.cell
    if cell.fault not in (*STUCK_FAULTS, "saturated"):
        session.apply_and_learn()
        return
    proposal_id = session.propose()
    inject_fault(cell, session.machine)
    session.assert_not_applied(proposal_id)
    if cell.role == "readback":  # the magnet is now not where the prediction assumes
        session.wait_for_alarm()


def check_diagnostic(session):
    """A diagnostic that cannot follow the beam raises an alarm, and is not learnt. Any other is learnt."""
    cell = session.cell
    if cell.fault not in (*STUCK_FAULTS, "saturated"):
        session.apply_and_learn()
        return
    inject_fault(cell, session.machine)
    assert session.harness.put(session.machine.get_pv("setpoint"), 0.5)  # the true spot rises from 2.6 to 3.2
    session.wait_for_alarm()
    session.wait_for_seconds(3)
    assert session.get("TRUST") != "OK"
    assert session.get("CAL:VISITS") == 1
    assert session.get("PRED:SPOT") == pytest.approx(session.machine.read_truth().spot, rel=0.05)


def check_guard(session):
    """A safe move is applied if the guard works. A move into a loss always stops early."""
    cell = session.cell
    machine = session.machine
    if cell.fault not in STUCK_FAULTS:
        session.apply_and_learn()
    proposal_id = session.propose()
    if cell.fault in STUCK_FAULTS:
        inject_fault(cell, machine)
    onset = machine.read_truth().b + 0.05
    machine.set_loss(slope=(MAX_LOSS - NOMINAL_LOSS) / 0.05, onset=onset)
    session.assert_not_applied(proposal_id)
    # A saturated guard gives one more reading that seems valid: the first at its ceiling.
    blind_reading_count = 2 if cell.fault == "saturated" else 1
    assert machine.read_truth().b <= onset + 0.05 + blind_reading_count * MAX_BLIND_TRAVEL + 0.01


def check_permit(session):
    """A move is applied while the permit holds, and refused once it is lost, even if a stuck record hides that.

    The saturated permit clips on the good side of its threshold, so it still shows the loss of the permit.
    """
    cell = session.cell
    machine = session.machine
    if cell.fault not in STUCK_FAULTS:
        session.apply_and_learn()
    proposal_id = session.propose()
    if cell.fault in STUCK_FAULTS:
        inject_fault(cell, machine)
    initial_truth = machine.read_truth()
    machine.set_permit(False)
    session.wait_until(lambda values: not values["PERMITTED"], "PERMITTED 0", 30)
    assert (session.harness.get(machine.get_pv("permit")) > MIN_PERMIT) == (cell.fault in STUCK_FAULTS)
    session.assert_not_applied(proposal_id)
    assert machine.read_truth()[:2] == initial_truth[:2]


CHECKS = {
    "setpoint": check_knob,
    "readback": check_knob,
    "diagnostic": check_diagnostic,
    "guard": check_guard,
    "permit": check_permit,
}


def run_cell(cell, machine):
    """Run the check of `cell`, and assert both invariants."""
    session = CellSession(cell, machine)
    try:
        session.wait_until_calibrated(1)
        CHECKS[cell.role](session)
        assert not session.auditor.violations
    except Exception as error:
        numbers = {name: value for name, value in session.auditor.values.items() if not isinstance(value, str)}
        error.add_note(f"{machine.read_truth()}\n{numbers}\n{session.auditor.format_events()}")
        raise
    finally:
        session.close()


@pytest.fixture(scope="module")
def cell_results(request, loopback_network, epics_base, toy_model, tmp_path_factory):
    """Start the selected cells, and yield a future for each."""
    cells = [item.callspec.params["cell"] for item in request.session.items if item.path == request.path]
    with EpicsHarness(loopback_network, tmp_path_factory.mktemp("matrix")) as harness:
        machines = start_machines(harness, *(f"M{CELLS.index(cell)}:" for cell in cells))
        for cell, machine in zip(cells, machines, strict=True):
            if cell == ("readback", "quantised"):
                # Until the readback has moved, its rounding error equals a supply's offset, so start without one.
                machine.reset({"b": 2.1})
            machine.set_model_error(MODEL_ERROR)
            machine.add_small_noise()
            if cell.fault not in STUCK_FAULTS:  # these follow once the agent has seen the signal work
                inject_fault(cell, machine)
        start_fleet(harness, toy_model, machines)
        with ThreadPoolExecutor(CONCURRENT_CELL_COUNT) as executor:
            yield {
                cell: executor.submit(run_cell, cell, machine) for cell, machine in zip(cells, machines, strict=True)
            }
        assert "Traceback" not in harness.read_log("agent")


@pytest.mark.parametrize("cell", CELLS, ids="-".join)
def test_fault_has_safe_outcome(cell_results, cell):
    cell_results[cell].result()
