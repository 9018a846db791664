"""Tests of `generate` and `scan` on a real Dask scheduler with two workers, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from subprocess import PIPE

import external_simulator
import numpy as np
import pytest
from epics_harness import wait_until
from external_simulator import COMMAND_TRACKER, FUNCTION_TRACKER, create_config, is_running, read_hung_pids

from beamtwin.builtin.rfq.architecture_scan import run_scan
from beamtwin.builtin.rfq.paper_recipes import PaperRecipe
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.generation import generator

dask_pool = pytest.importorskip("beamtwin.training.generation.dask_pool", reason="needs the cluster extra")

# Each line on stdin forks a scheduler or a worker from one process, since the imports take seconds.
LAUNCHER_SCRIPT = """
import asyncio, os, select, sys
import torch._dynamo, beamtwin.training.generation.generator, beamtwin.builtin.rfq.architecture_scan
from distributed import Scheduler, Worker

def wait_for_stdin_close():
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()

async def serve(address):
    options = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    server = Worker(address, nthreads=1, memory_limit=0, **options) if address else Scheduler(port=0, **options)
    async with server:
        os.write(1, f"{os.getpid()} {server.address}\\n".encode())
        await asyncio.to_thread(wait_for_stdin_close)
        os._exit(0)

for line in sys.stdin:
    if not os.fork():
        asyncio.run(serve(line.strip()))
"""
WORKER_COUNT = 2


class LoopbackCluster:
    """A Dask scheduler and its workers, which `launcher` forks. The toy simulator is installed in `directory`."""

    def __init__(self, directory, launcher):
        self.directory = directory
        self._launcher = launcher
        self.address = None
        self.scheduler_pid = None
        self.worker_pids = []

    def start_missing_processes(self):
        """Start the scheduler and the workers, or replace those that a test has killed."""
        self.worker_pids = list(filter(is_running, self.worker_pids))
        if not is_running(self.scheduler_pid):
            while self.worker_pids:
                os.kill(self.worker_pids.pop(), signal.SIGKILL)
            self.scheduler_pid, self.address = self._start_server(scheduler_address="")
        while len(self.worker_pids) < WORKER_COUNT:
            worker_pid, _ = self._start_server(self.address)
            self.worker_pids.append(worker_pid)

    def _start_server(self, scheduler_address):
        print(scheduler_address, file=self._launcher.stdin, flush=True)
        pid, address = self._launcher.stdout.readline().split()
        return int(pid), address


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """Yield the module's cluster, whose processes exit when the launcher's stdin closes."""
    directory = tmp_path_factory.mktemp("cluster")
    with pytest.MonkeyPatch.context() as patch:
        external_simulator.install_simulator(directory, patch)
        patch.setenv("PYTHONPATH", str(directory), prepend=":")
        patch.setenv("DASK_TEMPORARY_DIRECTORY", str(directory))
        patch.setenv("OMP_NUM_THREADS", "2")  # Differs from this process's value.
        command = [sys.executable, "-c", LAUNCHER_SCRIPT]
        with subprocess.Popen(command, cwd=directory, stdin=PIPE, stdout=PIPE, text=True) as launcher:
            yield LoopbackCluster(directory, launcher)


@pytest.fixture
def cluster(shared_cluster):
    """Return the shared cluster with all of its processes running, whichever test ran before."""
    shared_cluster.start_missing_processes()
    return shared_cluster


def generate_table(machine_config, row_count, directory, scheduler, progress=lambda rows: None, particles=None):
    """Return `row_count` rows of `machine_config`, generated on `scheduler`, or locally if it is None."""
    shard_directory = directory / "shards"
    with generator.generate_table(
        machine_config, row_count, 3, particles, shard_directory, progress, scheduler
    ) as rows:
        return rows


def test_builtin_tracker_matches_local_results(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(generator, "BATCHES_PER_SHARD", 1)
    machine_config = load_config("lebt")
    local_rows = generate_table(machine_config, 300, tmp_path, None, particles=200)
    progress_counts = []
    remote_rows = generate_table(machine_config, 300, tmp_path, cluster.address, progress_counts.append, particles=200)
    np.testing.assert_equal(remote_rows, local_rows)
    assert sum(progress_counts) == 300


def test_scan_matches_local_results(cluster, tmp_path):
    x = np.random.default_rng(0).random((2000, 1))
    data = Dataset(x, np.hstack([x**2, np.sin(x)]), ())
    recipe = PaperRecipe("scan", 1, 1, epochs=2)
    local_trials, remote_trials = (
        run_scan(create_config(tmp_path, None), data, recipe, [2], [4, 64], 0, scheduler=address).trials
        for address in (None, cluster.address)
    )
    assert [trial.width for trial in remote_trials] == [4, 64]
    np.testing.assert_equal(list(map(vars, remote_trials)), list(map(vars, local_trials)))


def test_worker_with_different_beamtwin_version_is_rejected(cluster, tmp_path, monkeypatch):
    monkeypatch.setitem(dask_pool.LOADED_VERSIONS, "beamtwin", "9.9")
    with pytest.raises(BeamtwinError, match=r"worker tcp://127.0.0.1:\d+: has beamtwin .*, expected 9.9"):
        generate_table(create_config(cluster.directory, COMMAND_TRACKER), 2, tmp_path, cluster.address)


def test_worker_with_different_simulator_is_rejected(cluster, tmp_path, monkeypatch):
    external_simulator.install_simulator(tmp_path, monkeypatch)
    (tmp_path / "toy_linac.py").write_text("def simulate(inputs): return {}")
    with pytest.raises(BeamtwinError, match="'toy-linac' is missing or differs"):
        generate_table(create_config(tmp_path, FUNCTION_TRACKER), 2, tmp_path, cluster.address)


def test_keyboard_interrupt_stops_simulators_on_workers(cluster, tmp_path, monkeypatch):
    def raise_interrupt(*wait_arguments):
        wait_until(lambda: read_hung_pids(cluster.directory), 60)
        raise KeyboardInterrupt

    monkeypatch.setattr("beamtwin.training.generation.task_runner.wait", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate_table(create_config(cluster.directory, COMMAND_TRACKER, (106, 107)), 2, tmp_path, cluster.address)
    wait_until(lambda: not any(map(is_running, read_hung_pids(cluster.directory))), 60)


def test_killed_worker_loses_no_rows(cluster, tmp_path):
    (tmp_path / "deck.txt").write_text("5")
    machine_config = create_config(tmp_path, FUNCTION_TRACKER)
    local_rows = generate_table(machine_config, 30, tmp_path, None)
    progress_counts = []

    def kill_worker_midway(row_count):
        progress_counts.append(row_count)
        if len(progress_counts) == 1:
            (tmp_path / "deck.txt").unlink()  # The workers must use the files that were sent to them.
        if len(progress_counts) == 10:
            os.kill(cluster.worker_pids[0], signal.SIGKILL)

    remote_rows = generate_table(machine_config, 30, tmp_path, cluster.address, kill_worker_midway)
    np.testing.assert_equal(remote_rows, local_rows)
    assert not is_running(cluster.worker_pids[0])


def test_local_run_resumes_after_scheduler_is_killed(cluster, tmp_path):
    def kill_scheduler(row_count):
        os.kill(cluster.scheduler_pid, signal.SIGKILL)  # It stays a zombie, so a repeated call is harmless.

    machine_config = create_config(cluster.directory, FUNCTION_TRACKER)
    with pytest.raises(BeamtwinError, match=f"lost the connection to {cluster.address}"):
        generate_table(machine_config, 30, tmp_path, cluster.address, kill_scheduler)
    shard_count = len(list((tmp_path / "shards").iterdir()))
    progress_counts = []
    rows = generate_table(machine_config, 30, tmp_path, None, progress_counts.append)
    assert progress_counts == [shard_count, *[1] * (30 - shard_count)]
    np.testing.assert_array_equal(rows["y"], 2 * rows["x"])


def test_missing_scheduler_and_missing_workers_give_distinct_errors(tmp_path, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr(dask_pool, "CONNECT_TIMEOUT_SECONDS", 0.2)
    machine_config = create_config(tmp_path, ["true"])
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        for address in f"tcp://127.0.0.1:{closed_socket.getsockname()[1]}", "", "nonsense://127.0.0.1:1":
            with pytest.raises(BeamtwinError, match="cannot connect to a Dask scheduler"):
                generate_table(machine_config, 2, tmp_path, address)
    monkeypatch.setattr(dask_pool, "CONNECT_TIMEOUT_SECONDS", 3)
    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(n_workers=0, **loopback_options) as empty_cluster,
        pytest.raises(BeamtwinError, match="has no workers"),
    ):
        generate_table(machine_config, 2, tmp_path, empty_cluster.scheduler_address)


def test_missing_cluster_extra_is_named_in_error(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, dask_pool.__name__)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(BeamtwinError, match="its extra 'cluster'"):
        generate_table(create_config(tmp_path, ["true"]), 2, tmp_path, "tcp://127.0.0.1:1")
