"""The observer's selection of the readings that form an observation."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import toy_machine

from beamtwin.agent.observation.observer import Observer
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.transport import Reading

INPUT_PVS = ("TOY:A:RB", "TOY:B:RB", "TOY:SOURCE")
START_UNIX_TIME = 1.8e9


class ObserverDriver:
    """Feed readings to an `Observer` of the toy machine, on a simulated clock."""

    def __init__(self, changes=()):
        config = toy_machine.create_config({"safety.settle": 0.5, **dict(changes)})
        self.now = 0.0
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: START_UNIX_TIME + self.now)
        self.machine_state = MachineState(config, clock)
        self.observations = []
        self.observer = Observer(config, self.machine_state, list(config.inputs))
        self.post_readings(dict(zip(INPUT_PVS, (0.0, 5.0, 10.0), strict=True)) | {"TOY:A:SP": 0.0, "TOY:B:SP": 5.0})

    @property
    def row(self):
        return [self.machine_state.latest_readings[pv].value for pv in INPUT_PVS]

    def post_readings(self, values, delay=0.0):
        """Deliver `values`, by PV name, with timestamps `delay` seconds in the past."""
        for pv, value in values.items():
            self.machine_state.update_reading(
                pv, Reading(float(value), int((START_UNIX_TIME + self.now - delay) * 1e9))
            )
        self.observer.handle_pv_changes(list(values), self.row, self.now)

    def advance_time(self, seconds, get_readings=lambda now: {}, delay=0.0):
        """Deliver `get_readings(now)` at 10 Hz for `seconds`, and return the spot of each new observation."""
        initial_count = len(self.observations)
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            self.post_readings(get_readings(self.now), delay)
            self.observations += filter(None, [self.observer.poll_observation(self.row, self.now)])
        return [observation.values["spot"] for observation in self.observations[initial_count:]]

    def move_knob(self, a):
        """Set the setpoint and readback of knob `a`."""
        self.now += 0.001
        self.post_readings({"TOY:A:SP": a, "TOY:A:RB": a})


def test_observer_uses_only_readings_taken_after_knob_settles():
    driver = ObserverDriver()
    assert driver.advance_time(5, lambda now: {"TOY:A:RB": now / 10, "TOY:SPOT": 9}) == []
    assert driver.observer.is_pending(driver.now)
    assert driver.advance_time(0.4, lambda now: {"TOY:SPOT": 9}) == []
    assert driver.advance_time(1.3, lambda now: {"TOY:SPOT": 2}) == [2]
    assert driver.observations[0].row == pytest.approx([0.5, 5, 10])
    assert not driver.observer.is_pending(driver.now)


def test_observer_filters_delayed_readings_by_timestamp():
    driver = ObserverDriver()
    driver.advance_time(10)
    driver.move_knob(0.5)
    assert set(driver.advance_time(6, lambda now: {"TOY:SPOT": 9 if now - 3 < 10.45 else 2}, delay=3)) == {2}


def test_stale_diagnostic_gives_no_observation_after_move():
    driver = ObserverDriver()
    assert driver.advance_time(2, lambda now: {"TOY:SPOT": 9}) == [9]
    driver.move_knob(0.5)
    assert driver.advance_time(30) == []
    assert not driver.observer.is_pending(driver.now)


def test_observer_marks_reuse_of_on_change_reading_as_repeated():
    driver = ObserverDriver()
    driver.advance_time(2)
    driver.move_knob(0.5)
    driver.post_readings({"TOY:SPOT": 2})
    assert set(driver.advance_time(5)) == {2}
    assert [observation.is_repeated for observation in driver.observations[:3]] == [False, True, True]


def test_passive_diagnostic_is_observed_beside_a_slow_readback():
    driver = ObserverDriver()
    driver.post_readings({"TOY:SPOT": 9})
    driver.advance_time(0.5)
    driver.post_readings({"TOY:A:SP": 0.5, "TOY:SPOT": 2})
    assert driver.advance_time(4) == []
    driver.post_readings({"TOY:A:RB": 0.5})
    assert set(driver.advance_time(3)) == {2}
    assert driver.observations[0].row == pytest.approx([0.5, 5, 10])


def test_observer_discards_readings_from_previous_context():
    driver = ObserverDriver()
    driver.post_readings({"TOY:SPOT": 2})
    assert set(driver.advance_time(3)) == {2}
    driver.machine_state.signals.record_move()
    driver.observer.restart_segment(driver.row, driver.now)
    assert driver.advance_time(10) == []


def test_observer_waits_for_slow_diagnostic():
    driver = ObserverDriver()
    driver.advance_time(25.9, lambda now: {} if round(now * 10) % 80 != 20 else {"TOY:SPOT": 9})
    driver.move_knob(0.5)
    assert driver.advance_time(6, lambda now: {"TOY:SPOT": 9} if round(now * 10) == 260 else {}) == []
    assert driver.advance_time(4, lambda now: {"TOY:SPOT": 2} if round(now * 10) == 340 else {}) == [2]


def test_observer_waits_for_drifting_readings_to_settle():
    driver = ObserverDriver()
    rng = np.random.default_rng(0)
    spots = driver.advance_time(10, lambda now: {"TOY:SPOT": 2 + 3 * math.exp(-now) + rng.normal(0, 0.002)})
    assert spots[0] == pytest.approx(2, abs=0.03)


def test_observed_ratio_divides_averages_and_requires_valid_when():
    measured = {"pv": "OUT", "divide_by": "IN", "window": 2}
    driver = ObserverDriver({"outputs.spot": {"measured": measured, "valid_when": {"BEAM": 1}}})

    def get_readings(now):
        return {"IN": 1 + 2 * (parity := round(now * 10) % 2), "OUT": 1 + 4 * parity}

    driver.post_readings({"BEAM": 0})
    assert driver.advance_time(5, get_readings) == []
    driver.post_readings({"BEAM": 1})
    assert driver.advance_time(5, get_readings)[-1] == pytest.approx(1.5, abs=0.03)
