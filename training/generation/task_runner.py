"""Concurrent execution of a job's tasks, in local threads or on a Dask cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from typing import Any, NamedTuple

from beamtwin.config.errors import BeamtwinError

from .parallel_job import POLL_PERIOD_SECONDS, JobRunner, ParallelJob, ProgressCallback, TaskPool


class WorkerOptions(NamedTuple):
    """Where tasks run, and how many run concurrently."""

    scheduler: str | None  # a Dask address, or None to run locally
    local_count: int  # concurrent local tasks
    max_pending: int | None = None  # limit on unfinished cluster tasks


def run_tasks[Task, Result](
    job: ParallelJob[Task, Result],
    tasks: Iterable[tuple[Task, float]],
    on_result: Callable[[Task, Result], None],
    progress: ProgressCallback,
    workers: WorkerOptions,
) -> None:
    """Run `tasks`, given as (task, size in `progress` units), and pass each result to `on_result` on completion.

    Only a few tasks per worker are pending at a time, which bounds memory use.
    """
    with _open_pool(job, progress, workers) as pool:
        remaining = iter(tasks)
        pending: dict[Future[Result], tuple[Task, float]] = {}
        while True:
            for task, size in islice(remaining, max(0, pool.get_capacity() - len(pending))):
                pending[pool.submit_task(task)] = task, size
            if not pending:
                return
            finished = wait(pending, POLL_PERIOD_SECONDS, FIRST_COMPLETED).done
            # Successes come first, so that an error loses no result.
            for future in sorted(finished, key=lambda future: future.cancelled() or bool(future.exception())):
                task, size = pending.pop(future)
                result = future.result()
                if workers.scheduler is not None:  # a local task reports its own progress
                    progress(size)
                on_result(task, result)


def _open_pool(
    job: ParallelJob[Any, Any], progress: ProgressCallback, workers: WorkerOptions
) -> AbstractContextManager[TaskPool]:
    if workers.scheduler is None:
        return _open_thread_pool(job, progress, workers.local_count)
    try:
        from .dask_pool import open_dask_pool
    except ModuleNotFoundError as error:
        raise BeamtwinError(f"--scheduler needs Dask ({error}); install beamtwin with its extra 'cluster'") from error
    return open_dask_pool(job, workers.scheduler, workers.max_pending)


@contextmanager
def _open_thread_pool(job: ParallelJob[Any, Any], progress: ProgressCallback, thread_count: int) -> Iterator[TaskPool]:
    runner = JobRunner(job, None, progress)
    executor = ThreadPoolExecutor(thread_count, thread_name_prefix="task")
    try:
        yield TaskPool(lambda task: executor.submit(runner.run_task, task), lambda: 2 * thread_count)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        runner.close()
        executor.shutdown()
