"""Tests of a user's function or command as the tracker."""

import json
import signal
import subprocess
import sys
import tempfile

import external_simulator
import numpy as np
import pytest
from epics_harness import BEAMTWIN_COMMAND, wait_until
from external_simulator import COMMAND_TRACKER, FUNCTION_TRACKER, create_config, is_running, read_hung_pids
from hypothesis import given
from hypothesis import strategies as st

from beamtwin.config.errors import BeamtwinError
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.physics.external.simulator import parse_outputs
from beamtwin.physics.failure_log import ABORT_ROW_COUNT
from beamtwin.physics.tracker import FailedRunError, track
from beamtwin.physics.virtual_machine import MachineImperfections, VirtualMachine
from beamtwin.training.data.table_writer import write_table
from beamtwin.training.generation.generator import generate_table, simulate_rows
from beamtwin.training.readers.table_reader import read_table

parametrize_tracker = pytest.mark.parametrize(
    "tracker", [FUNCTION_TRACKER, COMMAND_TRACKER], ids=["function", "command"]
)


@pytest.fixture(autouse=True)
def call_log(tmp_path, monkeypatch):
    """Install the toy simulator with a private temporary directory, and return the path of its call log."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    return external_simulator.install_simulator(tmp_path, monkeypatch)


def run_generation(machine_config, row_count, should_interrupt=False):
    """Return `row_count` generated rows, or raise KeyboardInterrupt after generating them if `should_interrupt`."""
    with generate_table(
        machine_config, row_count, 0, None, machine_config.file.parent / "shards", lambda rows: None
    ) as table:
        if should_interrupt:
            raise KeyboardInterrupt
        return table


def test_function_and_command_give_same_table_at_any_concurrency(tmp_path):
    function_table = run_generation(create_config(tmp_path, FUNCTION_TRACKER | {"at_once": 1}), 4)
    np.testing.assert_equal(
        run_generation(create_config(tmp_path, COMMAND_TRACKER | {"at_once": 3}), 4), function_table
    )
    np.testing.assert_array_equal(function_table["y"], 2 * function_table["x"])
    assert len(set(function_table["noise"])) == 4
    assert not list((tmp_path / "scratch").iterdir())


@parametrize_tracker
def test_failed_run_affects_only_its_row(tmp_path, tracker):
    causes = {}
    rows = {"x": np.array([1, 101, 102, 103, 104, 105, 2.0])}
    results = track(
        load_configured_tracker(create_config(tmp_path, tracker)), rows, 0, workers=1, failed=causes.__setitem__
    )
    np.testing.assert_array_equal(results["y"], [2, *[np.nan] * 5, 4])
    exit_message = "SystemExit: 3" if tracker == FUNCTION_TRACKER else "exit status 3"
    expected = [
        "ValueError: the beam is lost",
        "killed by SIGSEGV",
        exit_message,
        "'y' is '********'",
        "output 'y' is missing",
    ]
    assert list(causes) == [1, 2, 3, 4, 5]
    assert all(fragment in cause for fragment, cause in zip(expected, causes.values(), strict=True)), causes


def test_function_error_of_own_class_is_reported_without_importing_its_module(tmp_path):
    (tmp_path / "toy_linac.py").write_text(
        "class BeamLoss(Exception): pass\ndef simulate(inputs): raise BeamLoss('at the\\nslit')"
    )
    with pytest.raises(BeamtwinError, match=r"Row 1: BeamLoss: at the slit \(toy_linac.py, line 2\)"):
        run_generation(create_config(tmp_path, FUNCTION_TRACKER), 1)
    assert "toy_linac" not in sys.modules


def test_longest_allowed_timeout_is_usable(tmp_path):
    table = run_generation(create_config(tmp_path, FUNCTION_TRACKER | {"timeout": 10**7}), 1)
    np.testing.assert_array_equal(table["y"], 2 * table["x"])


@parametrize_tracker
def test_timeout_kills_process_group(tmp_path, tracker):
    timeout = 0.3
    while not read_hung_pids(tmp_path):  # Under load, the run may time out before it hangs.
        with pytest.raises(BeamtwinError, match=r"every row. Row 1: still running after the `timeout`"):
            simulate_rows(create_config(tmp_path, tracker | {"timeout": timeout}), {"x": np.array([106.0])}, 0)
        timeout *= 3
    wait_until(lambda: not any(map(is_running, read_hung_pids(tmp_path))), 30)
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(
    ("tracker", "signal_number"), [(COMMAND_TRACKER, signal.SIGINT), (FUNCTION_TRACKER, signal.SIGKILL)]
)
def test_simulators_exit_with_parent_command(tmp_path, monkeypatch, tracker, signal_number):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    machine_config = create_config(tmp_path, tracker | {"at_once": 2}, (106, 107))
    command = [*BEAMTWIN_COMMAND, "generate", machine_config.file, "--samples", "9", "--out", tmp_path / "rows.csv"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(read_hung_pids(tmp_path)) == 4, 120)
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    wait_until(
        lambda: not any(map(is_running, read_hung_pids(tmp_path))) and not any((tmp_path / "scratch").iterdir()), 30
    )


def test_resume_reruns_only_failed_rows_until_simulator_changes(tmp_path, call_log, monkeypatch, caplog):
    def count_runs(tracker):
        call_log.write_text("")
        with pytest.raises(KeyboardInterrupt):
            run_generation(create_config(tmp_path, tracker), 2, should_interrupt=True)
        return len(call_log.read_text().split())

    monkeypatch.setenv("SIMULATOR_FAILS_BELOW", "0.5")
    assert count_runs(COMMAND_TRACKER) == 2
    assert "1 of 2 rows failed, and have no outputs. Row 1: exit status 1" in caplog.text
    monkeypatch.delenv("SIMULATOR_FAILS_BELOW")
    assert count_runs(COMMAND_TRACKER) == 1
    assert count_runs(COMMAND_TRACKER | {"timeout": 100, "at_once": 1}) == 0
    assert count_runs(COMMAND_TRACKER | {"command": [*COMMAND_TRACKER["command"], "--fine"]}) == 2
    (tmp_path / "deck.txt").write_text("3")
    assert count_runs(COMMAND_TRACKER) == 2
    assert (count_runs(FUNCTION_TRACKER), count_runs(FUNCTION_TRACKER)) == (2, 0)
    (tmp_path / "toy_linac.py").write_text(external_simulator.MODULE_SOURCE + "# edited\n")
    assert (count_runs(COMMAND_TRACKER), count_runs(FUNCTION_TRACKER)) == (2, 2)


def test_generation_stops_early_when_all_rows_fail(tmp_path, call_log):
    (tmp_path / "deck.txt").write_text("two")
    with pytest.raises(BeamtwinError, match=rf"first {ABORT_ROW_COUNT} rows. Row 1: ValueError.*linac.py, line 5"):
        run_generation(create_config(tmp_path, FUNCTION_TRACKER | {"at_once": 1}), 100_000)
    assert not (tmp_path / "shards").exists()


@pytest.mark.parametrize(
    ("tracker", "message"),
    [
        ("toy-linca", "no tracker 'toy-linca'.*did you mean 'toy-linac'"),
        ("toy_linac:simulate", "no tracker 'toy_linac:simulate'"),
        ("broken", "failed to load.*no_such_library"),
        (["no-such-program"], "no program 'no-such-program'"),
        (["./toy_linac.py"], "not executable"),
        (["true"], "wrote no outputs.json"),
        ({"command": "python run.py"}, "write a list"),
        ({"command": ["true"], "files": ["../deck.txt"]}, "inside the config's directory"),
        ({"command": ["true"], "name": "lebt"}, "either `name` or `command`"),
        ({"name": "lebt", "timeout": 5}, "`timeout` applies only to an external simulator"),
    ],
)
def test_invalid_simulator_config_is_rejected(tmp_path, tracker, message):
    with pytest.raises(BeamtwinError, match=message):
        run_generation(create_config(tmp_path, tracker), 1)


def test_command_arguments_are_literal_and_stale_outputs_are_ignored(tmp_path):
    (tmp_path / "outputs.json").write_text('{"y": 1, "noise": 1}')
    (script := tmp_path / "run.sh").write_text('#!/bin/sh\necho "$1" >&2\n')
    script.chmod(0o755)
    tracker = {"command": ["run.sh", "$HOME; *", "outputs.json"], "files": ["outputs.json"]}
    with pytest.raises(BeamtwinError, match=r"wrote no outputs.json.*last output line: \$HOME; \*"):
        run_generation(create_config(tmp_path, tracker), 1)


def test_array_outputs_are_stored_and_nan_in_failed_row(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATOR_FAILS_BELOW", "0.5")
    machine_config = create_config(tmp_path, COMMAND_TRACKER, profile={"shape": 3})
    with generate_table(machine_config, 2, 0, None, tmp_path / "shards", print) as table:
        write_table(table, tmp_path / "rows.npz")
    assert read_table(tmp_path / "rows.npz").row_count == 2
    with np.load(tmp_path / "rows.npz") as rows:
        np.testing.assert_array_equal(rows["profile"], [[np.nan] * 3, rows["x"][1] * np.arange(1, 4)])


def test_virtual_machine_survives_simulator_failure(tmp_path):
    virtual_machine = VirtualMachine(create_config(tmp_path, FUNCTION_TRACKER), MachineImperfections())
    for x, y in (101, np.nan), (0.25, 0.5):
        virtual_machine.supplies["x"].jump_to(x)
        np.testing.assert_equal(virtual_machine.compute_true_outputs()["y"], y)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-(10**400), 10**400) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=1), inner, max_size=1),
    max_leaves=3,
)


@given(st.binary() | st.fixed_dictionaries({"a": JSON_VALUES, "b": JSON_VALUES}).map(lambda d: json.dumps(d).encode()))
def test_parse_outputs_returns_numbers_or_raises_printable_error(content):
    try:
        outputs = parse_outputs(content, {"a": (), "b": (2,)}, set())
    except FailedRunError as error:
        assert str(error).isprintable()  # noqa: PT017
    else:
        assert [values.shape for values in outputs.values()] == [(), (2,)]
        assert not any(np.isinf(values).any() for values in outputs.values())
