"""Client and supervisor of the worker process, which runs searches and calibration fits."""

from __future__ import annotations

import asyncio
import logging
from itertools import count
from typing import Any

from beamtwin.agent.errors import ModelError
from beamtwin.calibration.correction import Calibration
from beamtwin.config.schema import Config
from beamtwin.optimization.problem import MoveOption, OptimizationProblem
from beamtwin.optimization.worker import CalibrationJob, WorkerJob, WorkerRequest, serve_requests
from beamtwin.osutil.async_child_process import AsyncChildProcess
from beamtwin.osutil.child_process import RemoteError
from beamtwin.osutil.process_activity import read_process_activity

from .prediction.backend import InferenceBackend
from .prediction.service import PredictionService

log = logging.getLogger(__name__)

# The timeouts exclude the time for which the process waits for a CPU.
START_TIMEOUT_SECONDS = 120.0
SEARCH_TIMEOUT_SECONDS = 30.0
FIT_TIMEOUT_SECONDS = 120.0
WATCHDOG_PERIOD_SECONDS = 1.0
MAX_STARVED_PERIODS = 3  # consecutive, before the process is replaced by one with normal priority
RESTART_DELAYS_SECONDS = (0.0, 1.0, 5.0, 30.0)  # indexed by the count of consecutive crashes
MAX_CACHED_MODELS = 2
SINGLE_THREAD_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # leaves the other cores to predictions


class _PriorityChangeError(Exception):
    """The process was replaced by one with normal priority, to which the job must be sent again."""


class WorkerClient:
    """The client of the worker process. It keeps the process warmed up, and restarts it after a crash or a hang."""

    def __init__(self, config: Config, service: PredictionService) -> None:
        self._config = config
        self._service = service
        self._device = service.predictor.backend.device
        self._request_ids = count(1)
        self._pending_responses: dict[int, asyncio.Future[Any]] = {}
        self._child: AsyncChildProcess | None = None
        self._cached_versions: list[str] = []  # the models loaded in the worker
        self._crash_count = 0
        self._use_idle_priority = True
        self.ready = asyncio.Event()

    @property
    def is_failing(self) -> bool:
        return self._crash_count > 0 and not self.ready.is_set()

    async def search_options(self, problem: OptimizationProblem) -> list[MoveOption]:
        """Return the options that the worker finds for `problem`, best first, or raise `ModelError`."""
        options: list[MoveOption] = await self._submit_job(problem, "the search", SEARCH_TIMEOUT_SECONDS)
        return options

    async def refit_calibration(self, job: CalibrationJob) -> Calibration:
        """Return the calibration that the worker fits for `job`, or raise `ModelError`."""
        calibration: Calibration = await self._submit_job(job, "the fit", FIT_TIMEOUT_SECONDS)
        return calibration

    async def warm_up_model(self, backend: InferenceBackend) -> None:
        """Warm up the model of `backend` in the worker, alongside the current one, or raise `ModelError`."""
        if self._child:
            await self._submit_job(None, "a trial search", START_TIMEOUT_SECONDS, backend)

    async def _submit_job(
        self, job: WorkerJob, job_description: str, timeout: float, backend: InferenceBackend | None = None
    ) -> Any:
        backend = backend or self._service.predictor.backend  # pins the job's model across a reload
        result = await self._send_and_wait(job, timeout, backend)
        if isinstance(result, _PriorityChangeError):
            result = await self._send_and_wait(job, timeout, backend)
        if isinstance(result, Exception):
            raise ModelError(f"{job_description} failed ({result}); try again") from result
        return result

    async def _send_and_wait(self, job: WorkerJob, timeout: float, backend: InferenceBackend) -> Any:
        """Return the worker's result for `job`, or the exception that describes its failure."""
        request_id = next(self._request_ids)
        response = self._pending_responses[request_id] = asyncio.get_running_loop().create_future()
        ready_task: asyncio.Future[Any] = asyncio.ensure_future(self.ready.wait())
        try:
            await asyncio.wait([response, ready_task], return_when=asyncio.FIRST_COMPLETED)
            if not response.done():
                assert self._child
                self._send_job(request_id, job, backend)
                await self._watch_process(self._child, response, timeout)
            return await response
        finally:
            ready_task.cancel()
            del self._pending_responses[request_id]

    async def _watch_process(self, child: AsyncChildProcess, response: asyncio.Future[Any], timeout: float) -> None:
        """Wait for `response`. Kill `child` if it hangs for `timeout` seconds, or starves at idle priority.

        `run` then resolves every pending request. An unprivileged thread cannot leave idle priority.
        """
        period = min(WATCHDOG_PERIOD_SECONDS, timeout)
        previous = None
        active_seconds = 0.0
        starved_count = 0
        while active_seconds < timeout and starved_count < MAX_STARVED_PERIODS:
            await asyncio.wait([response], timeout=period)
            if response.done():
                return
            activity = await asyncio.to_thread(read_process_activity, child.process.pid)
            if previous:
                active_seconds += activity.compute_active_seconds(previous)
                starved_count = starved_count + 1 if activity.has_starved_idle_thread(previous) else 0
            previous = activity
        if not response.done():
            if starved_count:
                self._use_idle_priority = False
            child.process.kill()
            child.disconnect()  # the socket would otherwise stay open until the process has exited

    async def run(self) -> None:
        """Start the worker process and restart it with backoff whenever it fails, until cancelled."""
        while True:
            child = self._child = AsyncChildProcess(serve_requests, SINGLE_THREAD_ENV)
            had_idle_priority = self._use_idle_priority
            try:
                await self._process_responses(child)
            except RemoteError as error:
                self._device = "cpu"  # CUDA errors are sticky, and GPU memory exhaustion persists
                self._fail_pending_requests(error)
            except EOFError:
                if self._use_idle_priority != had_idle_priority:
                    self._fail_pending_requests(_PriorityChangeError("starved of CPU time at idle priority"))
                    continue
                if not self.ready.is_set():  # the GPU's initialization may be the cause
                    self._device = "cpu"
                self._fail_pending_requests(ChildProcessError("the worker process exited or hung"))
            finally:
                self.ready.clear()
                child.process.kill()
                if self._use_idle_priority == had_idle_priority:
                    await child.aclose()
                else:  # a starved process needs CPU time even to exit
                    child.start_closing()
            await asyncio.sleep(RESTART_DELAYS_SECONDS[min(self._crash_count, len(RESTART_DELAYS_SECONDS) - 1)])
            self._crash_count += 1

    async def _process_responses(self, child: AsyncChildProcess) -> None:
        child.send((self._config, self._device, self._use_idle_priority))
        self._cached_versions = []
        self._send_job(0, None, self._service.predictor.backend)
        warm_up = asyncio.create_task(self._handle_next_response(child))
        try:
            await self._watch_process(child, warm_up, START_TIMEOUT_SECONDS)
            await warm_up
        finally:
            warm_up.cancel()
        self.ready.set()
        while True:
            await self._handle_next_response(child)
            self._crash_count = 0

    async def _handle_next_response(self, child: AsyncChildProcess) -> None:
        """Resolve the request that `child` answers next. An error on a GPU is raised, which restarts the process."""
        request_id, result = await child.receive_async()
        if isinstance(result, RemoteError):
            log.warning("A job failed in the worker process (%s).", result, exc_info=result)
            if self._device != "cpu":
                raise result
        self._resolve_request(request_id, result)

    def _fail_pending_requests(self, error: Exception) -> None:
        log.warning("The worker process failed (%s); starting another.", error)
        for request_id in self._pending_responses:
            self._resolve_request(request_id, error)

    def _resolve_request(self, request_id: int, result: object) -> None:
        if (response := self._pending_responses.get(request_id)) and not response.done():
            response.set_result(result)

    def _send_job(self, request_id: int, job: WorkerJob, backend: InferenceBackend) -> None:
        version = backend.manifest.version
        model_data = None if version in self._cached_versions else (backend.manifest, backend.tensors)
        other_versions = [other for other in self._cached_versions if other != version]
        self._cached_versions = [version, *other_versions][:MAX_CACHED_MODELS]
        assert self._child
        self._child.send(WorkerRequest(request_id, job, self._cached_versions, model_data))
