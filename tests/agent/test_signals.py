"""The signal monitor's verdicts, on a simulated clock."""

import asyncio
import math
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import toy_machine
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_agent import SimulatedClock

from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.monitors import MonitorDispatcher
from beamtwin.agent.pv.poller import MAX_POLL_RATE_HZ, SignalPoller
from beamtwin.agent.pv.transport import DISCONNECTED, UNRESPONSIVE, Reading
from beamtwin.config.measurements import UnusableValueError

START_UNIX_TIME = 1.8e9
YEAR_SECONDS = 365 * 86400
TICK_SECONDS = 0.1
START_VALUES = {"TOY:A:SP": 0, "TOY:A:RB": 0, "TOY:B:SP": 5, "TOY:B:RB": 5, "TOY:SOURCE": 10}
START_VALUES |= {"TOY:SPOT": 2, "TOY:LOSS": 0.3, "TOY:PERMIT": 1}


class SignalDriver:
    """Records that post a monitor update only on a change of value, and are read once a second."""

    def __init__(self, changes=(), seed=0):
        self.now = 100.0
        self.rng = np.random.default_rng(seed)
        self.clock_offsets = {}  # by PV; None for a record without timestamps
        clock = SimpleNamespace(monotonic=lambda: self.now, time=lambda: START_UNIX_TIME + self.now)
        self.machine = MachineState(toy_machine.create_config({"safety.settle": 0.5, **dict(changes)}), clock)
        self.records = {}
        self.warnings = set()
        self._tick_count = 0
        self.process_records(START_VALUES)

    def process_records(self, values):
        """Give each record in `values` its value and a new timestamp."""
        for pv, value in values.items():
            previous = self.records.get(pv)
            offset = self.clock_offsets.get(pv, 0)
            timestamp = 0 if offset is None else int((START_UNIX_TIME + self.now + offset) * 1e9)
            self.records[pv] = Reading(float(value), timestamp)
            if previous is None or previous.value != value:
                self.machine.update_reading(pv, self.records[pv])

    def advance_time(self, seconds, get_values=dict, period=TICK_SECONDS):
        """Process the records in `get_values()` every `period` for `seconds`. Return the last signal warning."""
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self._tick_count += 1
            if self._tick_count % round(period / TICK_SECONDS) == 0:
                self.process_records(get_values())
            if self._tick_count % 10 == 0:
                for pv, reading in self.records.items():
                    self.machine.signals.add_reading(pv, reading, is_polled=True)
            self.machine.signals.evaluate_signals()
            self.warnings |= {self.machine.get_signal_warning()} - {None}
        return self.machine.get_signal_warning()

    def sample_noisy(self, pv, sigma):
        """Return a function that gives `pv` its start value with noise `sigma`."""
        return lambda: {pv: START_VALUES[pv] + self.rng.normal(0, sigma)}


@pytest.mark.parametrize("pv", ["TOY:SPOT", "TOY:LOSS", "TOY:B:RB", "TOY:SOURCE"])
@pytest.mark.parametrize("is_processing", [False, True], ids=["stopped", "frozen"])
@pytest.mark.parametrize("period", [0.1, 2])
def test_noisy_signal_that_stops_or_freezes_is_reported_until_it_recovers(pv, is_processing, period):
    driver = SignalDriver()
    sample = driver.sample_noisy(pv, 0.005)
    assert driver.advance_time(40 * period, sample, period) is None
    last_values = {pv: driver.records[pv].value} if is_processing else {}
    warning = driver.advance_time(4 * period + 4.1, lambda: last_values, period)
    assert f"{pv} {'is stuck or saturated' if is_processing else 'has stopped updating'}" in warning
    assert driver.advance_time(period, sample, period) is None


def test_stopped_guard_and_permit_block_writes():
    driver = SignalDriver()
    driver.advance_time(10, lambda: {"TOY:PERMIT": 1, "TOY:LOSS": 0.3})
    assert driver.machine.take_snapshot({}).faults == {}
    driver.advance_time(6)
    snapshot = driver.machine.take_snapshot({})
    assert "TOY:PERMIT has stopped updating" in snapshot.permit_fault
    assert "TOY:LOSS has stopped updating" in snapshot.faults["loss"]


def test_static_guard_is_always_fresh():
    driver = SignalDriver({"outputs.loss.measured": {"pv": "TOY:LOSS", "static": True}})
    driver.process_records({"TOY:B:SP": 6, "TOY:B:RB": 6})
    driver.advance_time(1)
    measurement = driver.machine.get_measurement("loss")
    assert measurement.is_settled
    assert measurement.acquisition_time == driver.now


@settings(max_examples=25)
@given(st.integers(0, 999), st.sampled_from([0.1, 0.5, 1, 5]), st.sampled_from([0, 0.002, 0.02, 0.2]))
def test_healthy_machine_raises_no_warning(seed, period, quantum):
    """The supplies lag, post only changes, and are moved at random or regular times; the permit is toggled."""
    driver = SignalDriver(seed=seed)
    rng = driver.rng
    state = {"setpoint": 5.0, "current": 5.0}
    noise = rng.choice([0, 0.01])

    def get_values():
        state["current"] += np.clip(state["setpoint"] - state["current"], -period, period)
        spot = 2 + (state["current"] - 6) ** 2 + rng.normal(0, noise)
        loss = max(state["current"] - 6 + rng.normal(0, noise), 0)
        spot, loss = np.round(np.array([spot, loss]) / quantum) * quantum if quantum else (spot, loss)
        return {"TOY:SPOT": spot, "TOY:LOSS": loss, "TOY:B:RB": state["current"]}

    is_regular = rng.random() < 0.5
    for index in range(12):
        state["setpoint"] = float(np.clip(state["setpoint"] + rng.uniform(-2, 2), 0, 10))
        driver.process_records({"TOY:B:SP": state["setpoint"], "TOY:PERMIT": index % 2})
        driver.advance_time(5 if is_regular else rng.uniform(3, 15), get_values, period)
    driver.advance_time(40, get_values, period)
    # A readback with a period over 3 s is wrong for long enough to deserve its warning.
    assert {warning for warning in driver.warnings if period < 3 or "follow" not in warning} == set()
    assert driver.machine.get_input_noise("b") == 0


def test_passive_diagnostic_is_not_taken_for_stopped_after_slow_ramp():
    driver = SignalDriver()
    driver.process_records({"TOY:B:SP": 5.04})
    readbacks = iter(np.linspace(5, 5.04, 61)[1:])
    driver.advance_time(6, lambda: {"TOY:B:RB": next(readbacks), "TOY:SPOT": driver.rng.normal(2, 0.01)})
    driver.advance_time(20)
    assert driver.warnings == set()
    assert driver.machine.get_measurement("spot").is_settled


@pytest.mark.parametrize(("name", "pv", "sigma"), [("b", "TOY:B:RB", 0.1), ("source", "TOY:SOURCE", 1.0)])
def test_readback_noise_of_twice_the_tolerance_is_estimated_and_is_no_move(name, pv, sigma):
    driver = SignalDriver()
    driver.advance_time(6, driver.sample_noisy(pv, sigma))
    move_count = driver.machine.signals.move_count
    driver.advance_time(120, driver.sample_noisy(pv, sigma))
    assert driver.machine.take_snapshot({}).input_noise[name] == pytest.approx(sigma, rel=0.35)
    assert driver.machine.signals.move_count <= move_count + 2
    assert driver.warnings == set()


@pytest.mark.parametrize("readback", [5.0, 5.5], ids=["stuck", "saturated"])
def test_readback_that_does_not_follow_blocks_observations_at_once_and_warns_later(readback):
    driver = SignalDriver()
    driver.advance_time(1)
    driver.process_records({"TOY:B:SP": 7, "TOY:B:RB": readback})
    assert driver.advance_time(1) is None
    assert driver.machine.signals.get_input_fault()
    assert f"it reads {readback:g}, not 7" in driver.advance_time(3)
    assert driver.advance_time(0.1, lambda: {"TOY:B:RB": 7}) is None


def test_readback_with_constant_offset_and_gain_error_follows():
    driver = SignalDriver()
    for setpoint in (5, 9, 1):
        driver.process_records({"TOY:B:SP": setpoint, "TOY:B:RB": 5 + 1.05 * (setpoint - 5)})
        driver.advance_time(5)
    assert driver.warnings == set()


@pytest.mark.parametrize(
    ("setpoints", "is_reversed"),
    [([4], False), ([6], True), ([6.4, 6], False), ([6.01, 6], True), ([6, 4], False), ([9, 8.95], False)],
)
def test_knob_set_against_its_approach_is_reversed(setpoints, is_reversed):
    driver = SignalDriver({"inputs.b.tune.approach": "above"})
    for setpoint in setpoints:
        driver.advance_time(0.1, lambda setpoint=setpoint: {"TOY:B:SP": setpoint, "TOY:B:RB": setpoint})
    assert ("wrong hysteresis branch" in (driver.advance_time(4) or "")) == is_reversed
    assert bool(driver.machine.take_snapshot({}).reversed_knobs) == is_reversed


@pytest.mark.parametrize("offset", [-YEAR_SECONDS, -40, -3, 0, 0.5, 40, YEAR_SECONDS])
@pytest.mark.parametrize("is_passive", [False, True], ids=["periodic", "passive"])
def test_reading_settles_whatever_the_clock_offset(offset, is_passive):
    driver = SignalDriver({"outputs.spot.valid_when": {"max_age": 20}})
    driver.clock_offsets = {"TOY:SPOT": offset}
    get_values = dict if is_passive else driver.sample_noisy("TOY:SPOT", 0.01)
    driver.advance_time(2, get_values)
    driver.process_records({"TOY:B:SP": 6, "TOY:B:RB": 6, "TOY:SPOT": 1})
    driver.advance_time(0.3, get_values)
    assert not driver.machine.get_measurement("spot").is_settled
    driver.advance_time(3.4 if offset == -3 else 0.4, get_values)
    assert driver.machine.get_measurement("spot").is_settled
    published_time = driver.machine.latest_readings["TOY:SPOT"].timestamp / 1e9
    assert published_time == pytest.approx(START_UNIX_TIME + driver.now, abs=7)


def test_first_reading_that_predates_the_setpoints_is_not_settled():
    driver = SignalDriver()
    assert driver.machine.get_measurement("spot").is_settled
    driver.machine.update_reading("TOY:SPOT", DISCONNECTED)
    driver.machine.update_reading("TOY:SPOT", Reading(2.0, int((START_UNIX_TIME - 3600) * 1e9)))
    measurement = driver.machine.get_measurement("spot")
    assert not measurement.is_settled
    assert measurement.acquisition_time == -math.inf


def test_unresponsive_diagnostic_is_unusable_until_it_leaves_its_noise():
    driver = SignalDriver()
    driver.advance_time(5, driver.sample_noisy("TOY:SPOT", 0.01))
    driver.machine.mark_unresponsive("spot", "ignores the knobs")
    driver.advance_time(5, driver.sample_noisy("TOY:SPOT", 0.01))
    with pytest.raises(UnusableValueError, match="TOY:SPOT ignores the knobs"):
        driver.machine.get_measurement("spot")
    assert driver.advance_time(0.1, lambda: {"TOY:SPOT": 3}) is None


def test_diagnostic_marked_for_an_identical_reading_recovers_at_any_other():
    driver = SignalDriver()
    driver.advance_time(5, lambda: {"TOY:SPOT": driver.rng.choice([2.0, 2.1])})
    driver.process_records({"TOY:SPOT": 2.0})
    driver.machine.mark_unresponsive("spot", "ignores the knobs", is_exact=True)
    assert driver.advance_time(2, lambda: {"TOY:SPOT": 2.0}) == "TOY:SPOT ignores the knobs"
    assert driver.advance_time(0.1, lambda: {"TOY:SPOT": 2.1}) is None


def test_repeatedly_unanswered_reads_raise_warning():
    driver = SignalDriver()
    for _ in range(3):
        assert driver.machine.get_signal_warning() is None
        driver.machine.signals.add_reading("TOY:SOURCE", UNRESPONSIVE, is_polled=True)
    assert driver.machine.get_signal_warning() == "TOY:SOURCE does not answer"
    assert driver.advance_time(1) is None


def ramp_knob(driver, get_triggered_values):
    """Ramp knob `b` for 8 s. Its readback processes the records in `get_triggered_values()`."""
    for setpoint in np.linspace(5, 7, 81)[1:]:
        values = {"TOY:B:SP": setpoint, "TOY:B:RB": setpoint} | get_triggered_values()
        driver.advance_time(TICK_SECONDS, values.copy)


def test_passive_permit_that_a_ramp_processes_is_not_taken_for_stopped():
    driver = SignalDriver()
    ramp_knob(driver, lambda: {"TOY:PERMIT": 1})
    driver.advance_time(20, driver.sample_noisy("TOY:SOURCE", 0.01))
    assert driver.warnings == set()


def test_passive_records_are_not_taken_for_stopped_after_a_script_rewrote_the_setpoint():
    driver = SignalDriver()
    driver.advance_time(10, lambda: {"TOY:B:SP": 5, "TOY:B:RB": 5, "TOY:LOSS": 0.3}, period=1)
    driver.advance_time(20)
    assert driver.warnings == set()


def test_passive_input_is_not_taken_for_stopped_after_a_script_stepped_it():
    driver = SignalDriver()
    sources = iter([9, 11] * 3)
    driver.advance_time(12, lambda: dict.fromkeys(["TOY:SOURCE", "TOY:SPOT"], next(sources)), period=2)
    driver.advance_time(30)
    assert driver.warnings == set()


def test_records_that_stop_together_with_a_readback_are_all_unusable():
    driver = SignalDriver()
    sample = driver.sample_noisy("TOY:B:RB", 0.005)
    driver.advance_time(10, lambda: sample() | {"TOY:PERMIT": 1, "TOY:LOSS": 0.3})
    driver.advance_time(6)
    assert driver.machine.signals.faults.keys() == {"TOY:B:RB", "TOY:PERMIT", "TOY:LOSS"}


@pytest.mark.parametrize(("readbacks", "is_settled"), [([7], True), ([6, 7], False)], ids=["scan", "ramp"])
def test_passive_reading_outlasts_a_late_readback_unless_the_supply_was_ramping(readbacks, is_settled):
    driver = SignalDriver()
    driver.advance_time(2)
    driver.process_records({"TOY:B:SP": 7, "TOY:SPOT": 1})
    for readback in readbacks:
        assert not driver.machine.get_measurement("spot").is_settled
        driver.advance_time(1)
        driver.process_records({"TOY:B:RB": readback})
    driver.advance_time(1)
    assert driver.machine.get_measurement("spot").is_settled == is_settled


@pytest.mark.parametrize(("pv", "offset"), [("TOY:B:SP", 3), ("TOY:PERMIT", -3)])
def test_clock_offset_of_seconds_does_not_exceed_max_age(pv, offset):
    driver = SignalDriver({"safety.permits": {"TOY:PERMIT": {"min": 1, "max_age": 2}}})
    driver.clock_offsets = {pv: offset}
    driver.process_records({"TOY:B:SP": 6, "TOY:B:RB": 6})
    sample = driver.sample_noisy("TOY:SPOT", 0.01)
    driver.advance_time(2, lambda: sample() | {"TOY:PERMIT": 1})
    assert driver.machine.take_snapshot({}).permit_fault is None
    assert driver.machine.get_measurement("spot").is_settled
    driver.advance_time(3.5)
    assert "more than 2 s old" in driver.machine.take_snapshot({}).permit_fault


@pytest.mark.parametrize(("last_value", "is_usable"), [(0.3, False), (0.0, True)], ids=["frozen", "clipped"])
def test_noisy_guard_without_timestamps_is_judged_by_its_values(last_value, is_usable):
    driver = SignalDriver()
    driver.clock_offsets = {"TOY:LOSS": None}
    driver.advance_time(5, driver.sample_noisy("TOY:LOSS", 0.01))
    driver.advance_time(6, lambda: {"TOY:LOSS": last_value})
    assert ("loss" not in driver.machine.take_snapshot({}).faults) == is_usable


def test_smoothed_guard_that_freezes_is_reported():
    for seed in range(30):
        driver = SignalDriver(seed=seed)
        values = iter(np.convolve(driver.rng.normal(0.3, 0.05, 200), np.full(20, 0.05), "valid"))
        driver.advance_time(8, lambda values=values: {"TOY:LOSS": next(values)})
        last_values = {"TOY:LOSS": driver.records["TOY:LOSS"].value}
        assert "TOY:LOSS is stuck" in str(driver.advance_time(5, last_values.copy)), seed


def test_noisy_guard_with_random_intervals_that_freezes_is_reported():
    for seed in range(5):
        driver = SignalDriver(seed=seed)
        sample = driver.sample_noisy("TOY:LOSS", 0.01)
        for interval in driver.rng.choice([0.1, 0.1, 0.4, 0.9], 80):
            driver.advance_time(interval)
            driver.process_records(sample())
        assert driver.warnings == set()
        last_values = {"TOY:LOSS": driver.records["TOY:LOSS"].value}
        assert "TOY:LOSS is stuck" in str(driver.advance_time(6, last_values.copy)), seed


def test_held_sample_under_a_fast_scan_stays_settled_until_the_next_is_due():
    driver = SignalDriver()
    sample = driver.sample_noisy("TOY:LOSS", 0.01)
    for _ in range(20):
        driver.advance_time(2, sample().copy)
    assert driver.machine.take_snapshot({}).measured["loss"].update_interval == pytest.approx(2)
    values = sample()
    driver.advance_time(1.5, values.copy)
    assert driver.machine.get_measurement("loss").is_settled
    driver.advance_time(1.5, values.copy)
    assert not driver.machine.get_measurement("loss").is_settled


def test_diagnostic_that_has_lost_its_noise_recovers_once_it_follows_a_move():
    driver = SignalDriver()
    driver.advance_time(5, driver.sample_noisy("TOY:SPOT", 0.01))
    assert "TOY:SPOT is stuck" in driver.advance_time(5, lambda: {"TOY:SPOT": 2})
    driver.process_records({"TOY:B:SP": 6, "TOY:B:RB": 6})
    assert driver.advance_time(20, lambda: {"TOY:SPOT": 1.5}) is None
    assert driver.machine.get_measurement("spot").is_settled


def test_diagnostic_that_saturates_again_is_reported_again():
    driver = SignalDriver()
    for setpoint in (6, 7):
        driver.process_records({"TOY:B:SP": setpoint, "TOY:B:RB": setpoint})
        driver.advance_time(3, driver.sample_noisy("TOY:SPOT", 0.01))
        assert "TOY:SPOT is stuck" in driver.advance_time(15, lambda: {"TOY:SPOT": 3})


def test_invalid_diagnostic_is_not_reported_as_stuck():
    driver = SignalDriver()
    driver.advance_time(5, driver.sample_noisy("TOY:SPOT", 0.01))
    driver.process_records({"TOY:SPOT": math.nan})
    assert driver.advance_time(10, lambda: {"TOY:SPOT": math.nan}) is None


def test_waveform_is_not_taken_for_stopped_directly_after_an_event_loop_stall():
    driver = SignalDriver()
    del driver.records["TOY:SPOT"]
    for _ in range(20):
        timestamp = int((START_UNIX_TIME + driver.now) * 1e9)
        driver.machine.update_reading("TOY:SPOT", Reading(driver.rng.normal(2, 0.1, 5), timestamp))
        driver.advance_time(TICK_SECONDS)
    driver.now += 10
    assert driver.advance_time(TICK_SECONDS) is None
    assert "TOY:SPOT has stopped" in driver.advance_time(1)


def test_noise_of_a_phase_that_wraps_is_estimated():
    driver = SignalDriver({"inputs.source": {"range": [-180, 180], "period": 360, "readback": "TOY:SOURCE"}})
    driver.advance_time(8, lambda: {"TOY:SOURCE": math.remainder(driver.rng.normal(180, 0.01), 360)})
    assert driver.machine.signals.histories["TOY:SOURCE"].noise == pytest.approx(0.01, rel=0.35)
    assert "TOY:SOURCE is stuck" in driver.advance_time(5, lambda: {"TOY:SOURCE": 180})


def test_poll_rate_is_bounded_for_many_readbacks_with_a_deadband():
    clock = SimulatedClock()
    changes = {f"inputs.x{index}": {"range": [0, 10], "readback": f"X{index}"} for index in range(40)}
    machine = MachineState(toy_machine.create_config(changes), clock)
    read_pvs = []

    async def read_drifting_pvs(pvs):
        read_pvs.extend(pvs)
        return dict.fromkeys(pvs, Reading(5 + 1e-6 * clock.seconds, int(clock.time() * 1e9)))

    async def poll_readbacks():
        client = SimpleNamespace(read_pvs=read_drifting_pvs, monitor_pv=lambda *_: None)
        for pv, reading in (await read_drifting_pvs([f"X{index}" for index in range(40)])).items():
            machine.update_reading(pv, reading)
        poller = SignalPoller(client, machine, MonitorDispatcher(client, machine, lambda *_: None))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(poller.run(), 10)

    with closing(asyncio.SelectorEventLoop(clock)) as loop:
        loop.time = clock.monotonic
        loop.run_until_complete(poll_readbacks())
    assert machine.signals.histories["X0"].has_deadband
    assert len(read_pvs) / 10 == pytest.approx(MAX_POLL_RATE_HZ, rel=0.2)
