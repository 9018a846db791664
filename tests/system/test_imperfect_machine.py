"""The faults of the imperfect machine are real, so that a test that injects one can fail."""

import statistics
import time

import pytest
from epics_harness import wait_until
from imperfect_machine import ROLE_SUFFIXES, start_machines
from skewed_clocks import CLOCK_OFFSETS
from toy_machine import compute_spot


def test_each_fault_changes_the_signal_and_clears(harness, epics_base):
    (machine,) = start_machines(harness, "TOY:")

    def wait_for_reading(pv, expected_value):
        wait_until(lambda: harness.get(pv) == pytest.approx(expected_value), message=lambda: str(harness.get(pv)))

    def wait_for_scans():
        for _ in range(2):
            stamp = harness.get("TOY:A:RB").raw_stamp
            wait_until(lambda stamp=stamp: harness.get("TOY:A:RB").raw_stamp != stamp)

    assert machine.read_truth() == pytest.approx((-0.6, 2, compute_spot(-0.6, 2), 0.2, 1))
    for role, fault, expected_setpoint, expected_magnet, expected_readback in [
        ("setpoint", "stopped", 3.07, 2, 2),
        ("setpoint", "frozen", 2, 2, 2),
        ("setpoint", "saturated", 3.07, 2.5, 2.5),
        ("setpoint", "quantised", 3, 3, 3),
        ("readback", "stopped", 3.07, 3.07, 2),
        ("readback", "frozen", 3.07, 3.07, 2),
        ("readback", "saturated", 3.07, 3.07, 2.5),
        ("readback", "quantised", 3.07, 3.07, 3),
        ("readback", "gain", 3.07, 3.07, 3.07 * 1.15),
        ("readback", "passive", 3.07, 3.07, 3.07),
    ]:
        machine.set_fault(role, fault)
        assert harness.put("TOY:B:SP", 3.07)
        wait_for_scans()
        actual = (harness.get("TOY:B:SP"), machine.read_truth().b, harness.get("TOY:B:RB"))
        assert actual == pytest.approx((expected_setpoint, expected_magnet, expected_readback)), (role, fault)
        machine.reset()
        wait_for_reading("TOY:B:RB", 2)

    for role in ROLE_SUFFIXES:
        pv = machine.get_pv(role)
        for clock, offset in [*CLOCK_OFFSETS.items(), (None, 0)]:
            if clock:
                machine.set_fault(role, "clock_skewed", clock)
            harness.put(f"{pv}.PROC", 1)
            assert harness.get(pv).timestamp - time.time() == pytest.approx(offset, abs=10), (role, clock)
            machine.clear_faults()

    machine.set_fault("setpoint", "slow_put", 0.3)
    start_time = time.monotonic()
    harness.put("TOY:B:SP", 3)
    assert time.monotonic() - start_time > 0.25
    assert machine.read_truth().b == 3
    machine.reset()

    magnet_values = harness.monitor("TOY:TRUE:B")
    machine.set_fault("setpoint", "slow")
    machine.set_fault("readback", "deadbanded")
    readbacks = harness.monitor("TOY:B:RB")
    harness.put("TOY:B:SP", 2.3)
    wait_for_reading("TOY:B:RB", 2.3)
    assert magnet_values == pytest.approx([2, 2.1, 2.2, 2.3])
    assert readbacks == [2]
    machine.reset()

    machine.set_fault("guard", "noisy")
    losses = harness.monitor("TOY:LOSS")
    wait_until(lambda: len(losses) > 10)
    assert 0.005 < statistics.stdev(losses) < 0.1
    machine.clear_faults()
    machine.set_loss(slope=2, onset=1)
    machine.set_permit(False)
    wait_for_reading("TOY:LOSS", 2.2)
    wait_for_reading("TOY:PERMIT", 0)
    machine.set_beam(False)
    wait_for_reading("TOY:SPOT", 0)
