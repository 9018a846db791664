"""The worker process, which runs the agent's optimizations and calibration fits.

The first message is the config, the device and whether jobs may run at idle priority. Each later one is a
`WorkerRequest`. Optimizations and fits run in separate threads, so an optimization never waits for a fit.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from beamtwin.osutil.child_process import Channel, RemoteError

from .idle_runner import IdleRunner
from .problem import OptimizationProblem

if TYPE_CHECKING:
    from beamtwin.calibration.correction import Calibration
    from beamtwin.calibration.operating_points import OperatingPoint
    from beamtwin.storage.manifest import Manifest


class CalibrationJob(NamedTuple):
    """A request to fit a calibration to `points`, warm-started from `previous`."""

    points: Sequence[OperatingPoint]
    previous: Calibration | None
    arrays: Mapping[str, Any]  # one row of each array input


WorkerJob = OptimizationProblem | CalibrationJob | None  # None warms up the model


class WorkerRequest(NamedTuple):
    """One message to the worker process."""

    request_id: int
    job: WorkerJob
    versions: Sequence[str]  # of the models to cache; the job uses the first
    model: tuple[Manifest, Mapping[str, Any]] | None  # with its tensors; None if it is already cached


def serve_requests(channel: Channel) -> None:
    """Answer each request on `channel` with (request_id, result), where the result of a failure is a `RemoteError`."""
    import torch

    from beamtwin.surrogate.model import Model

    from .optimize import optimize_settings

    torch.set_num_threads(1)
    gc.freeze()  # otherwise a full collection would traverse torch's objects during an optimization
    config, device, use_idle_priority = channel.receive()
    executors = {is_fit: (ThreadPoolExecutor(1), IdleRunner()) for is_fit in (True, False)}

    def prepare_task(job: WorkerJob, model: Model) -> Callable[[Callable[[], None]], object]:
        if isinstance(job, CalibrationJob):
            from beamtwin.calibration.fit import fit_calibration

            return partial(fit_calibration, config, model.bind_arrays(job.arrays), job.points, job.previous)
        if job is None:  # a warm-up optimization triggers torch's lazy initialization before the first request
            if not (config.objectives and config.knobs):
                return lambda _: []
            midpoints = {name: sum(spec.range) / 2 for name, spec in config.inputs.items()}
            limits = {name: tune.limits for name, tune in config.knobs.items()}
            job = OptimizationProblem(midpoints, limits, model.sample_arrays)
        return partial(optimize_settings, config, model, job)

    def handle_request(request: WorkerRequest, load_model: Callable[[], Model], idle_runner: IdleRunner) -> None:
        try:
            task = prepare_task(request.job, load_model())
            # Loading and warming up import and compile for seconds with no checkpoint, so they keep normal priority.
            result = idle_runner.run(task) if use_idle_priority and request.job is not None else task(lambda: None)
            channel.send((request.request_id, result))
        except Exception as error:
            channel.send((request.request_id, RemoteError.from_exception(error)))

    model_loaders: dict[str, Callable[[], Model]] = {}
    while True:
        request: WorkerRequest = channel.receive()
        if request.model:
            model_loaders[request.versions[0]] = cache(partial(Model.from_tensors, *request.model, device))
        model_loaders = {version: model_loaders[version] for version in request.versions}
        executor, idle_runner = executors[isinstance(request.job, CalibrationJob)]
        executor.submit(handle_request, request, model_loaders[request.versions[0]], idle_runner)
