"""The recording and storage of guards with `model: false`."""

import math
from types import SimpleNamespace

import pytest
import toy_machine

from beamtwin.agent.observation.guard_learner import GuardLearner
from beamtwin.agent.observation.guard_recorder import GuardRecorder
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.transport import Reading
from beamtwin.agent.snapshot import MachineSnapshot, Measurement
from beamtwin.calibration.operating_points import MAX_POINT_COUNT
from beamtwin.storage.observation_store import GUARDS_FILENAME


def make_snapshot(time, b, loss, acquisition_time=math.inf, is_settled=False, permit_fault=None):
    """Return a snapshot of the toy machine with the knob `b` and the guard reading `loss`."""
    settings = {"a": 0.0, "b": b}
    measured = {"loss": Measurement(loss, acquisition_time=acquisition_time, is_settled=is_settled)}
    return MachineSnapshot(time, settings, settings, measured=measured, permit_fault=permit_fault)


def record_snapshots(snapshots):
    """Return (b, loss) for each sample that a recorder keeps of `snapshots`."""
    recorder = GuardRecorder(toy_machine.create_config(), {})
    for snapshot in snapshots:
        recorder.add_snapshot(snapshot, snapshot.time, snapshot.time)
    return list_points(recorder)


def list_points(source):
    """Return (b, loss) for each sample of the recorder or learner `source`."""
    return [(sample.row[1], sample.value) for sample in source.get_samples()["loss"]]


def test_late_reading_is_paired_with_position_at_its_acquisition():
    snapshots = [make_snapshot(0, 2.0, 0.0, 0, is_settled=True)]
    snapshots += [make_snapshot(time, b, 0.0, 0) for time, b in ((1, 3.0), (2, 4.0))]
    snapshots.append(make_snapshot(3, 2.0, 9.0, acquisition_time=1.5))
    assert record_snapshots(snapshots) == [(2, 0), (3, 9)]


def test_reading_that_overtakes_its_setpoint_is_not_a_background_change():
    snapshots = [make_snapshot(0, 2.0, 0.0, is_settled=True), make_snapshot(5, 2.0, 9.0, is_settled=True)]
    snapshots.append(make_snapshot(5.01, 6.0, 9.0, 5))
    assert set(record_snapshots(snapshots)) == {(2, 0), (6, 9)}


def test_violation_that_ends_just_before_a_move_is_a_background_change():
    readings = ((0, 2.0, 0.0), (1, 3.0, 9.0), (2, 3.0, 9.0), (3, 3.0, 0.0), (3.01, 2.0, 0.0))
    points = record_snapshots(make_snapshot(*reading, is_settled=True) for reading in readings)
    assert {loss for _, loss in points} == {0}


def test_only_violations_are_recorded_without_permit():
    snapshots = [make_snapshot(time, b, loss, permit_fault="off") for time, b, loss in ((0, 2.0, 0.0), (1, 3.0, 9.0))]
    assert record_snapshots(snapshots) == [(3, 9)]


def test_history_is_bounded_and_keeps_a_violation():
    snapshots = [
        make_snapshot(time, 0.4 * (time % 20), 9.0 * (time == 10), time) for time in range(3 * MAX_POINT_COUNT)
    ]
    points = record_snapshots(snapshots)
    assert len(points) == MAX_POINT_COUNT
    assert (4, 9) in points


@pytest.fixture
def start_learner(tmp_path):
    """Return a function that creates a learner on `tmp_path`, and a function that selects its context."""

    def start(changes=()):
        config = toy_machine.create_config({"state": str(tmp_path), "context": ["SPECIES"], **dict(changes)})
        machine = MachineState(config, SimpleNamespace(monotonic=lambda: 0.0, time=lambda: 0.0))

        def select_context(value):
            machine.update_reading("SPECIES", Reading(float(value), 0))

        select_context(1)
        return GuardLearner(config, machine), select_context

    return start


def test_samples_are_kept_by_context_across_restarts_until_reset(start_learner):
    learner, select_context = start_learner()
    learner.add_snapshot(make_snapshot(1, 3.0, 9.0))
    assert list_points(learner) == [(3, 9)]
    select_context(2)
    assert list_points(learner) == []
    learner.close()

    learner, _ = start_learner()
    assert list_points(learner) == [(3, 9)]
    learner.reset_context()
    learner.close()
    assert list_points(start_learner()[0]) == []


@pytest.mark.parametrize("changes", [{"outputs.loss.measured": "OTHER:LOSS"}, {"inputs.b.setpoint": "OTHER:SP"}])
def test_samples_are_discarded_if_a_pv_changes(start_learner, changes):
    learner, _ = start_learner()
    learner.add_snapshot(make_snapshot(1, 3.0, 9.0))
    learner.close()
    assert list_points(start_learner(changes)[0]) == []


def test_damaged_store_is_reported_and_not_overwritten(start_learner, tmp_path):
    (tmp_path / GUARDS_FILENAME).write_text("damaged " * 100)
    learner, _ = start_learner()
    learner.add_snapshot(make_snapshot(1, 3.0, 9.0))
    learner.close()
    assert GUARDS_FILENAME in learner.error_message
    assert list_points(learner) == [(3, 9)]
    assert (tmp_path / GUARDS_FILENAME).read_text() == "damaged " * 100
