"""Tests of the contract of `track` for any tracker."""

import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from beamtwin.config.errors import BeamtwinError
from beamtwin.physics.tracker import Tracker, load_tracker, track


@pytest.fixture(scope="module")
def lebt_tracker():
    """Return the `lebt` tracker."""
    return load_tracker("lebt")


def create_echo_tracker(run):
    """Return a tracker whose outputs are named as its inputs and errors, and whose batch function is `run`."""
    return Tracker({"a": 2.0, "b": 3.0}, {"flaw": 0.1}, ("a", "b", "flaw"), run, batch_size=4)


def test_load_tracker_suggests_name_for_typo():
    with pytest.raises(BeamtwinError, match=r"no tracker 'lbet'.*lebt"):
        load_tracker("lbet")


def test_tracker_module_does_not_import_numba():
    script = "import sys, beamtwin.physics.tracker; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_missing_columns_take_reference_values():
    result = track(create_echo_tracker(lambda table, *_: table), {"b": np.arange(10.0)}, 0)
    assert {name: list(values) for name, values in result.items()} == {
        "a": [2] * 10,
        "b": list(range(10)),
        "flaw": [0] * 10,
    }


@pytest.mark.parametrize(("rows", "count"), [({}, 1), ({"q1": np.empty(0)}, 0)])
def test_track_gives_one_row_for_no_columns_and_none_for_empty_columns(lebt_tracker, rows, count):
    assert {name: len(values) for name, values in track(lebt_tracker, rows, 0).items()} == dict.fromkeys(
        lebt_tracker.outputs, count
    )


@pytest.mark.parametrize("workers", [2, 3, 200, None])
def test_results_do_not_depend_on_workers(lebt_tracker, workers):
    rows = {"q1": np.random.default_rng(0).uniform(0, 8, 131)}
    np.testing.assert_equal(track(lebt_tracker, rows, 5, workers=workers), track(lebt_tracker, rows, 5, workers=1))


def test_each_seed_and_row_has_distinct_particles(lebt_tracker):
    sizes = [track(lebt_tracker, {"q1": np.full(4, 6.0)}, seed)["size_x"] for seed in (0, 1, 2, -1, 2**70 + 3)]
    assert len(np.unique(sizes)) == 20


@pytest.mark.parametrize("workers", [1, 3])
def test_progress_reports_every_row_in_calling_thread(workers):
    calls = []
    track(
        create_echo_tracker(lambda table, *_: table),
        {"a": np.zeros(23)},
        0,
        workers=workers,
        progress=lambda count: calls.append((count, threading.current_thread())),
    )
    counts, threads = zip(*calls, strict=True)
    assert (sum(counts), max(counts), set(threads)) == (23, 4, {threading.current_thread()})


def test_single_row_runs_in_calling_thread():
    threads = []

    def record_thread(table, *_):
        threads.append(threading.current_thread())
        return table

    track(create_echo_tracker(record_thread), {}, 0, workers=8)
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize("workers", [1, 2])
def test_keyboard_interrupt_cancels_remaining_rows(workers):
    started_rows = []

    def run_batch(table, seed, first_row, particles):
        started_rows.append(first_row)
        if first_row == 40:
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.005)  # simulated work, which releases the GIL
        return table

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore the signal
    try:
        with pytest.raises(KeyboardInterrupt):
            track(create_echo_tracker(run_batch), {"a": np.zeros(4000)}, 0, workers=workers)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(started_rows) < 500
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tracker")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"q3": [1, np.nan]}, "'q3' is nan in row 2; it must be a finite number"),
        ({"centroid_x": [-np.inf]}, "'centroid_x' is -inf in row 1; it must be a finite number"),
        ({"beta_y": [1, 1, 0]}, "'beta_y' is 0 in row 3; it must be above zero"),
        ({"emit_x": [-0.1, 0.2]}, "'emit_x' is -0.1 in row 1; it must be zero or more"),
        ({"bunchr": [1]}, "no input 'bunchr'; did you mean 'buncher'"),
        ({"q1": [1, 2], "q2": [1]}, "'q2' must hold one value for each of 2 rows"),
        ({"q1": ["high"]}, "'q1' must hold numbers"),
    ],
)
def test_track_rejects_invalid_rows_with_column_name(lebt_tracker, rows, message):
    with pytest.raises(BeamtwinError, match=message):
        track(lebt_tracker, rows, 0)


def test_workers_must_be_positive(lebt_tracker):
    with pytest.raises(BeamtwinError, match="workers must be 1 or more"):
        track(lebt_tracker, {}, 0, workers=0)
