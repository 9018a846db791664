"""A task pool that runs on a Dask cluster."""

from __future__ import annotations

import asyncio
import ctypes
import hashlib
import logging
import math
import os
import pickle
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, Reschedule, SchedulerPlugin, WorkerPlugin, get_worker

from beamtwin.config.errors import BeamtwinError

from .parallel_job import POLL_PERIOD_SECONDS, JobRunner, ParallelJob, TaskPool

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 10.0  # for the scheduler, then again for the first worker
NO_WORKER_TIMEOUT_SECONDS = 3600.0  # once all workers have left, e.g. between two batch jobs
RETRY_HINT = "then run the same command again"
# mallopt's parameters, from malloc.h
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def _read_versions() -> dict[str, str]:
    """Return the versions of the code that determines a job's numerical results, by package name."""
    root = Path(str(resources.files("beamtwin")))
    directories = (root / name for name in ("builtin", "config", "physics", "surrogate", "training"))
    files = sorted(file for directory in directories for file in directory.rglob("*.py"))
    source_hash = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
    libraries = ("numpy", "numba", "scipy", "torch")
    return {"beamtwin": f"{version('beamtwin')} (source {source_hash})"} | {name: version(name) for name in libraries}


LOADED_VERSIONS = _read_versions()  # read at import time, because a worker can outlive an upgrade


def _raise_malloc_thresholds() -> None:
    """Undo Dask's setting that makes glibc release freed memory immediately, which halves training speed."""
    if os.environ.pop("MALLOC_TRIM_THRESHOLD_", None) and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the maximum of glibc's dynamic threshold
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)


class _JobPlugin(WorkerPlugin):
    """A plugin that installs a job on every worker, including workers that join later."""

    def __init__(self, job: ParallelJob[Any, Any]) -> None:
        self._client_versions = LOADED_VERSIONS
        self._pickled_job = pickle.dumps(job)

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()
        self._address = worker.address
        self._runner: JobRunner | None = None
        self._is_closed = False
        _raise_malloc_thresholds()

    async def teardown(self, worker: Any) -> None:
        await asyncio.to_thread(self._close_job)

    def run_task(self, task: bytes) -> Any:
        try:
            return self._open_runner().run_task(pickle.loads(task))
        except (BeamtwinError, OSError, CancelledError) as error:
            if self._is_closed:  # this worker is shutting down, so another must run the task
                raise Reschedule from None
            raise BeamtwinError(f"worker {self._address}: {error}") from None

    def _open_runner(self) -> JobRunner:
        for name, expected in self._client_versions.items():
            if (actual := LOADED_VERSIONS.get(name)) != expected:
                raise BeamtwinError(f"has {name} {actual}, expected {expected}; install that version and restart it")
        with self._lock:
            if self._is_closed:
                raise CancelledError
            self._runner = self._runner or JobRunner(pickle.loads(self._pickled_job), 1, lambda amount: None)
            return self._runner

    def _close_job(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._runner:
                self._runner.close()


def _run_on_worker(plugin_name: str, task: bytes) -> Any:
    plugin = get_worker().plugins[plugin_name]
    assert isinstance(plugin, _JobPlugin)
    return plugin.run_task(task)


class _CleanupPlugin(SchedulerPlugin):
    """A plugin that removes a job from the workers, stopping its simulators, when its client exits or is killed."""

    def __init__(self, name: str, client_id: str) -> None:
        self.name = name
        self._client_id = client_id

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client_id:
            scheduler.remove_plugin(self.name)
            if self.name in scheduler.worker_plugins:
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self.name)


class _WorkerMonitor:
    """Polls the cluster's thread count, which changes as workers join and leave."""

    def __init__(self, client: Any, max_pending: int | None) -> None:
        self._client = client
        self._max_pending = max_pending
        self._thread_count = 1
        self._last_poll_time = -math.inf
        self._last_worker_time = time.monotonic()

    def get_capacity(self) -> int:
        """Return the limit on unfinished tasks. Raise after `NO_WORKER_TIMEOUT_SECONDS` without a worker."""
        if (now := time.monotonic()) > self._last_poll_time + POLL_PERIOD_SECONDS:
            previous_count = self._thread_count
            self._thread_count = sum(self._client.nthreads().values())
            self._last_poll_time = now
            if self._thread_count:
                self._last_worker_time = now
            elif previous_count:
                log.warning(
                    "All workers have disconnected; waiting up to %g minutes for another.",
                    NO_WORKER_TIMEOUT_SECONDS / 60,
                )
            elif now > self._last_worker_time + NO_WORKER_TIMEOUT_SECONDS:
                raise BeamtwinError(f"--scheduler: timed out waiting for a worker; start one, {RETRY_HINT}")
        capacity = 2 * self._thread_count + 1
        return min(capacity, self._max_pending or capacity)


@contextmanager
def open_dask_pool(job: ParallelJob[Any, Any], address: str, max_pending: int | None) -> Iterator[TaskPool]:
    """Yield a pool that runs `job` on the scheduler at `address`, with at most `max_pending` unfinished tasks."""
    # Dask logs tracebacks for errors that are reported below as BeamtwinError.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    client = _connect_client(address)
    plugin_name = f"beamtwin-{uuid.uuid4().hex}"
    try:
        _register_plugins(client, address, plugin_name, job)
        executor = client.get_executor(pure=False)
        yield TaskPool(
            lambda task: executor.submit(_run_on_worker, plugin_name, pickle.dumps(task)),
            _WorkerMonitor(client, max_pending).get_capacity,
        )
    except KilledWorker as error:
        raise BeamtwinError(
            f"--scheduler: several workers died on the same task; give them more memory or time, {RETRY_HINT}"
        ) from error
    except (Exception, asyncio.CancelledError) as error:
        if isinstance(error, CancelledError) or not _is_responsive(client):
            raise BeamtwinError(f"--scheduler: lost the connection to {address}; restart it, {RETRY_HINT}") from error
        raise
    finally:
        with suppress(OSError):
            client.close(timeout=CONNECT_TIMEOUT_SECONDS)


def _is_responsive(client: Any) -> bool:
    with suppress(Exception):
        return client.status == "running" and client.nthreads() is not None
    return False


def _connect_client(address: str) -> Any:
    try:
        if not address.strip():  # Dask would fall back to the address in its own configuration
            raise ValueError("the address is empty")
        return Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise BeamtwinError(
            f"--scheduler: cannot connect to a Dask scheduler at '{address}' ({error}); "
            "give the address that `dask scheduler` prints, as tcp://HOST:PORT"
        ) from error


def _register_plugins(client: Any, address: str, plugin_name: str, job: ParallelJob[Any, Any]) -> None:
    try:
        client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
    except TimeoutError:
        raise BeamtwinError(
            f"--scheduler: {address} has no workers; start some with `dask worker {address}`, "
            "or wait until their batch jobs run"
        ) from None
    for target, plugin in (("the scheduler", _CleanupPlugin(plugin_name, client.id)), ("a worker", _JobPlugin(job))):
        try:
            client.register_plugin(plugin, name=plugin_name)
        except Exception as error:  # Dask re-raises a worker's error as a plain Exception
            raise BeamtwinError(
                f"--scheduler: {target} rejected the job ({error}); it needs the same beamtwin version"
            ) from error
