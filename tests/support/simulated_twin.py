"""The whole agent on a simulated clock, with simulated records in place of sockets and no worker process."""

import asyncio
import math
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from simulated_agent import SimulatedClock

from beamtwin.agent import agent as agent_module
from beamtwin.agent.errors import ModelError
from beamtwin.agent.journal_writer import JournalWriter
from beamtwin.agent.model_reloader import ServedModel
from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.agent.prediction.service import PredictionService
from beamtwin.agent.pv import client
from beamtwin.agent.pv.transport import make_reading
from beamtwin.agent.startup import resolve_operators
from beamtwin.calibration.fit import fit_calibration
from beamtwin.config.pvs import Alarm
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.storage.journal_entry import ClientIdentity

TICK_SECONDS = 0.1
FIT_SECONDS = 0.3
OPERATOR = ClientIdentity(address="127.0.0.1")


class SimulatedRecords:
    """A transport whose records post a monitor update when their value changes, as those of an IOC do.

    `sources` maps each PV that scans to a function of no arguments. `periods` holds the scan periods that differ from
    `TICK_SECONDS`.
    """

    def __init__(self, values, sources):
        self.values = dict(values)
        self.sources = sources
        self.periods = {}
        self._readings = {}
        self._callbacks = {}
        self._scan_times = {}

    def process_record(self, pv, value):
        """Give `pv` the `value` and a new timestamp."""
        is_changed = pv not in self._readings or value != self.values[pv]
        self.values[pv] = value
        self._readings[pv] = make_reading(value, time.time_ns(), 0)
        if is_changed and pv in self._callbacks:
            self._callbacks[pv](self._readings[pv])

    async def scan_records(self):
        """Process each record once, and then those in `sources` periodically, until cancelled."""
        for pv, value in list(self.values.items()):
            self.process_record(pv, value)
        while True:
            now = time.monotonic()
            for pv, get_value in self.sources.items():
                period = self.periods.get(pv, TICK_SECONDS)
                if now >= self._scan_times.get(pv, -math.inf) + period - TICK_SECONDS / 2:
                    self._scan_times[pv] = now
                    self.process_record(pv, get_value())
            await asyncio.sleep(TICK_SECONDS)

    def monitor_pv(self, pv, callback):
        self._callbacks[pv] = callback
        if pv in self._readings:
            callback(self._readings[pv])

    async def read_pv(self, pv, *_, **__):
        return self._readings[pv]

    async def write_pv(self, pv, value, *_, **__):
        self.process_record(pv, value)

    def get_write_fault(self, pv):
        return None

    def close(self):
        self._callbacks.clear()


class InlineWorker:
    """The worker's jobs, in this process. Fits raise `ModelError(fit_error)` if that is set."""

    def __init__(self, config, service):
        self._config = config
        self._service = service
        self.is_failing = False
        self.fit_error = None
        self.fit_seconds = FIT_SECONDS

    async def run(self):
        await asyncio.Event().wait()

    async def refit_calibration(self, job):
        await asyncio.sleep(self.fit_seconds)
        if self.fit_error:
            raise ModelError(self.fit_error)
        return fit_calibration(self._config, self._service.predictor.backend.model, job.points, job.previous)

    async def search_options(self, problem):
        return optimize_settings(self._config, self._service.predictor.backend.model, problem)


class SimulatedTwin:
    """A running agent. `values` and `alarms` hold what it has published, and `trust_changes` each (time, state)."""

    def __init__(self, config, loop, records, worker):
        self.config = config
        self.records = records
        self.worker = worker
        self.values = {}
        self.alarms = {}
        self.trust_changes = []
        self.agent = None
        self.tasks = []
        self._loop = loop

    def publish(self, values, alarm=Alarm.NONE, timestamp=None):
        for pv, value in values:
            self.values[pv] = value
            self.alarms[pv] = alarm
            if pv == "TRUST":
                self.trust_changes.append((self._loop.time(), value))

    def wait(self, seconds):
        """Run for `seconds` of simulated time, and re-raise any exception of the agent."""
        self._loop.run_until_complete(asyncio.sleep(seconds))
        for task in self.tasks:
            if task.done():
                task.result()

    def wait_until(self, condition, timeout):
        """Run until `condition()` is true, and fail after `timeout` simulated seconds."""
        deadline = self._loop.time() + timeout
        while not condition():
            assert self._loop.time() < deadline, f"TRUST is {self.values['TRUST']}: {self.values['MESSAGE']}"
            self.wait(TICK_SECONDS)

    def wait_for_trust(self, state, timeout=10.0):
        """Run until TRUST is `state`, and fail after `timeout` simulated seconds."""
        self.wait_until(lambda: self.values["TRUST"] == state, timeout)

    def put(self, pv, value):
        """Put `value` to the agent's `pv` as an operator, and return the proposal's state once it is final."""
        self._loop.run_until_complete(self.agent.handle_put(pv, value, OPERATOR))
        self.wait(TICK_SECONDS)
        self.wait_until(lambda: self.values["PROPOSAL:STATE"] not in ("SEARCHING", "APPLYING"), 600)
        return self.values["PROPOSAL:STATE"]


def _submit_inline(_, function, /, *args, **kwargs):
    """Run a thread's job at once, since simulated time would pass while a real thread works."""
    future = Future()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


@contextmanager
def start_twin(config, model, records):
    """Yield a `SimulatedTwin` of `model` that monitors `records`. Its state is in a temporary directory."""
    clock = SimulatedClock()
    loop = asyncio.SelectorEventLoop(clock)
    with ExitStack() as stack:
        stack.enter_context(closing(loop))
        config = config.model_copy(update={"state": Path(stack.enter_context(tempfile.TemporaryDirectory()))})
        service = PredictionService(Predictor(config, model))
        twin = SimulatedTwin(config, loop, records, InlineWorker(config, service))
        for target, name, replacement in (
            (time, "monotonic", clock.monotonic),
            (time, "time", clock.time),
            (time, "time_ns", lambda: int(clock.time() * 1e9)),
            (ThreadPoolExecutor, "submit", _submit_inline),
            (client, "_create_ca_transport", lambda *_: records),
            (agent_module, "WorkerClient", lambda *_: twin.worker),
            (agent_module.AgentMetrics, "serve_http", lambda *_: nullcontext()),
            (agent_module.ModelReloader, "run", InlineWorker.run),
        ):
            stack.enter_context(patch.object(target, name, replacement))
        journal_writer = stack.enter_context(closing(JournalWriter(config.state)))

        async def run_agent():
            served_model = ServedModel(config, service, [])
            twin.agent = agent_module.Agent(served_model, resolve_operators(config), journal_writer, twin)
            await twin.agent.run(lambda: asyncio.sleep(0))

        twin.tasks = [loop.create_task(records.scan_records()), loop.create_task(run_agent())]
        try:
            twin.wait(TICK_SECONDS / 2)
            yield twin
        finally:
            for task in twin.tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(twin.tasks))
