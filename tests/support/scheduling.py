"""The order and xdist scheduling of the test files, which overlaps the real-time tests with the CPU-bound ones.

Real-time tests mostly sleep, but fail if their processes are starved. The background workers therefore run only the
other tests, at a lower priority. Every other worker runs the real-time tests first.
"""

from xdist.scheduler import LoadFileScheduling

BACKGROUND_WORKER_IDS = ("gw3", "gw4")
BACKGROUND_NICE_INCREMENT = 4  # 40 % of the normal scheduling weight; much less would make long tests time out
# Path prefixes in running order: the longest test first, and the tests that use a tracker after it has been compiled.
REAL_TIME_PREFIXES = (
    "tests/system/test_custom_machine.py",
    "tests/system/test_signal",
    "tests/system/test_fault_tolerance.py",
    "tests/system/test_guarded_writes.py",
    "tests/system/",
    "tests/screens/",
    "tests/agent/test_event_loop.py",
    "tests/training/test_own_simulator.py",
    "tests/training/test_cluster.py",
    "tests/formats/",
    "tests/surrogate/test_users_module.py",
    "tests/test_fork_server.py",
    "tests/osutil/",
)
# The first two files compile the trackers. The slow directories follow, so that none runs alone at the end.
CPU_BOUND_PREFIXES = (
    "tests/physics/test_lebt_images.py",
    "tests/physics/test_rfq_rows.py",
    "tests/training/",
    "tests/agent/",
    "tests/calibration/",
    "tests/optimization/",
)


def get_rank(node_id):
    """Return the sort key of the test `node_id`, which is the index of its first matching prefix."""
    prefixes = (*REAL_TIME_PREFIXES, *CPU_BOUND_PREFIXES, "")
    return next(index for index, prefix in enumerate(prefixes) if node_id.startswith(prefix))


def is_background_worker(node):
    """Return whether the xdist worker `node` runs at a lower priority."""
    return node.gateway.id in BACKGROUND_WORKER_IDS


class RealTimeScheduling(LoadFileScheduling):
    """Assign whole files in collection order, and no real-time file to a background worker while another can run it."""

    def _assign_work_unit(self, node):
        has_foreground_worker = any(not (is_background_worker(other) or other.shutting_down) for other in self.nodes)
        if is_background_worker(node) and has_foreground_worker:
            path = next((path for path in self.workqueue if not path.startswith(REAL_TIME_PREFIXES)), None)
            if path is None:
                node.shutdown()
                return
            self.workqueue.move_to_end(path, last=False)
        super()._assign_work_unit(node)
