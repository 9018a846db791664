"""Failures of a real worker process, as the agent's client reports them."""

import asyncio
import os
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import pytest
import toy_machine

from beamtwin.agent import worker_client
from beamtwin.agent.errors import ModelError
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.osutil.process_activity import read_process_activity
from beamtwin.storage.model_directory import read_manifest, read_tensors

VALID_PROBLEM = OptimizationProblem({"a": 0.5, "b": 5.0, "source": 10.0}, {"a": (-1.0, 1.0)})


@asynccontextmanager
async def run_client(model_directory):
    """Yield a running `WorkerClient` for the toy model in `model_directory`."""
    manifest = read_manifest(model_directory)
    backend = SimpleNamespace(manifest=manifest, tensors=read_tensors(model_directory, manifest), device="cpu")
    service = SimpleNamespace(predictor=SimpleNamespace(backend=backend))
    client = worker_client.WorkerClient(toy_machine.create_config(), service)
    async with asyncio.TaskGroup() as tasks:
        supervisor_task = tasks.create_task(client.run())
        yield client
        supervisor_task.cancel()


def test_job_error_is_one_line_and_its_traceback_is_logged(toy_model, caplog):
    async def search_after_error():
        async with run_client(toy_model) as client:
            with pytest.raises(ModelError, match=r"\Athe search failed \(KeyError: .*\); try again\Z"):
                await client.search_options(OptimizationProblem({}, VALID_PROBLEM.bounds))
            return await client.search_options(VALID_PROBLEM)

    assert asyncio.run(search_after_error())
    assert "in optimize_settings" in caplog.text
    assert "starting another process" not in caplog.text


def test_hung_worker_is_killed_after_timeout(toy_model, monkeypatch):
    async def search_in_stopped_process():
        async with run_client(toy_model) as client:
            await client.ready.wait()
            process = client._child.process
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(ModelError, match=r"the search failed \(the worker process exited or hung\)"):
                await client.search_options(VALID_PROBLEM)
        return process.wait()

    monkeypatch.setattr(worker_client, "SEARCH_TIMEOUT_SECONDS", 0.1)
    assert asyncio.run(search_in_stopped_process()) == -signal.SIGKILL


@contextmanager
def starve_process(process_id):
    """Give every thread of `process_id` idle priority, on one CPU that a busy loop occupies."""
    cpus = {min(os.sched_getaffinity(0))}
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as busy_process:
        try:
            os.sched_setaffinity(busy_process.pid, cpus)
            for thread_id in read_process_activity(process_id).threads:
                os.sched_setaffinity(thread_id, cpus)
                os.sched_setscheduler(thread_id, os.SCHED_IDLE, os.sched_param(0))
            yield
        finally:
            busy_process.kill()


def test_starved_search_is_answered_at_normal_priority(toy_model, monkeypatch, caplog):
    async def search_in_starved_process():
        async with run_client(toy_model) as client:
            await client.ready.wait()
            with starve_process(client._child.process.pid):
                search_task = asyncio.create_task(client.search_options(VALID_PROBLEM))
                while client.ready.is_set() and not search_task.done():  # noqa: ASYNC110 (no event to await)
                    await asyncio.sleep(0.01)
            options = await search_task
            return options, read_process_activity(client._child.process.pid), client.is_failing

    monkeypatch.setattr(worker_client, "WATCHDOG_PERIOD_SECONDS", 0.1)
    options, activity, is_failing = asyncio.run(search_in_starved_process())
    assert options
    assert not is_failing
    assert "starved of CPU time" in caplog.text
    assert not any(thread.has_idle_priority for thread in activity.threads.values())
