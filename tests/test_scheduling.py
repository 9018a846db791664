"""The assignment of test files to xdist workers, simulated with fake workers."""

from types import SimpleNamespace

import pytest
from scheduling import RealTimeScheduling, get_rank

REAL_TIME_FILES = [f"tests/system/test_{index}.py" for index in range(9)]
CPU_BOUND_FILES = [f"tests/training/test_{index}.py" for index in range(9)]


class FakeWorker:
    """A worker that records the indices of the tests assigned to it."""

    def __init__(self, worker_id):
        self.gateway = SimpleNamespace(id=worker_id)
        self.shutting_down = False
        self.assigned_indices = []

    def send_runtest_some(self, indices):
        assert not self.shutting_down
        self.assigned_indices += indices

    def shutdown(self):
        self.shutting_down = True


def simulate_run(worker_ids, paths):
    """Run four tests of each file in `paths`, and return the files that each of `worker_ids` ran, in order."""
    options = {"tx": [f"{len(worker_ids)}*popen"]}
    config = SimpleNamespace(
        getvalue=options.get, getoption=options.get, option=SimpleNamespace(loadscopereorder=False)
    )
    scheduler = RealTimeScheduling(config, SimpleNamespace(loadscopesched=print, loadfilesched=print))
    node_ids = sorted((f"{path}::test_{index}" for path in paths for index in range(4)), key=get_rank)
    workers = list(map(FakeWorker, worker_ids))
    for worker in workers:
        scheduler.add_node(worker)
        scheduler.add_node_collection(worker, node_ids)
    scheduler.schedule()
    for step in range(len(node_ids)):
        for worker in workers:
            if step < len(worker.assigned_indices):
                scheduler.mark_test_complete(worker, worker.assigned_indices[step])
    assert sorted(index for worker in workers for index in worker.assigned_indices) == list(range(len(node_ids)))
    return {
        worker.gateway.id: [node_ids[index].partition("::")[0] for index in worker.assigned_indices[::4]]
        for worker in workers
    }


@pytest.mark.parametrize("cpu_bound_count", [0, 1, 9])
def test_background_workers_run_no_real_time_file(cpu_bound_count):
    paths = simulate_run(["gw3", "gw0", "gw1", "gw4", "gw2"], CPU_BOUND_FILES[:cpu_bound_count] + REAL_TIME_FILES)
    assert set(paths["gw3"] + paths["gw4"]) <= set(CPU_BOUND_FILES)
    assert bool(paths["gw3"]) == bool(cpu_bound_count)
    assert all(paths[worker_id][0] in REAL_TIME_FILES for worker_id in ("gw0", "gw1", "gw2"))


def test_background_worker_runs_real_time_file_if_no_other_worker_remains():
    assert simulate_run(["gw3", "gw0"], REAL_TIME_FILES[:1]) == {"gw3": REAL_TIME_FILES[:1], "gw0": []}
