"""The interface between a job and the local or Dask pool that runs its tasks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol

POLL_PERIOD_SECONDS = 1.0  # between checks of a pool's capacity

ProgressCallback = Callable[[float], None]


class ParallelJob[Task, Result](Protocol):
    """A self-contained job. It is pickled for workers that share no file system with the client."""

    def open_runner(
        self, thread_count: int | None
    ) -> AbstractContextManager[Callable[[Task, ProgressCallback], Result]]:
        """Yield a function that runs one task with `thread_count` threads, or with all cores if that is None.

        The result must depend only on the task. Exiting the context releases all resources.
        """


class TaskPool(NamedTuple):
    """A `concurrent.futures.Executor` that is bound to one job."""

    submit_task: Callable[[Any], Future[Any]]
    get_capacity: Callable[[], int]  # the current limit on submitted, unfinished tasks


class JobRunner:
    """An opened job on the host that runs its tasks."""

    def __init__(self, job: ParallelJob[Any, Any], thread_count: int | None, progress: ProgressCallback) -> None:
        self._progress = progress
        self._is_closed = False
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._task_function = self._exit_stack.enter_context(job.open_runner(thread_count))

    def run_task(self, task: Any) -> Any:
        """Run `task` and return its result."""
        return self._task_function(task, self._report_progress)

    def close(self) -> None:
        """Release the job's resources. Running tasks are cancelled at their next progress report."""
        self._is_closed = True
        self._exit_stack.close()

    def _report_progress(self, amount: float) -> None:
        if self._is_closed:
            raise CancelledError
        with self._lock:
            self._progress(amount)
