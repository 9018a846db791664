"""The agent's observation, calibration and proposal code, on a simulated clock and without sockets."""

import asyncio
import selectors
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
from machine_family import READING_RATE_HZ

from beamtwin.agent.control import requests
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.control.proposal.drafting import draft_improvement
from beamtwin.agent.observation import calibrator
from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.agent.prediction.service import PredictionService
from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.agent.pv.transport import Reading
from beamtwin.calibration.fit import fit_calibration
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.surrogate.configured_model import load_configured_model

START_UNIX_TIME = 1.8e9


class SimulatedClock(selectors.SelectSelector):
    """A selector that advances `seconds` in place of blocking."""

    seconds = 0.0

    def select(self, timeout=None):
        """Advance the clock by `timeout` seconds, and report no I/O events."""
        self.seconds += timeout
        return []

    def monotonic(self):
        """Return the simulated seconds since the start."""
        return self.seconds

    def time(self):
        """Return the simulated Unix time."""
        return START_UNIX_TIME + self.seconds


class SimulatedAgent:
    """An agent that monitors a synthetic machine. Fits and searches take no simulated time."""

    def __init__(self, machine, config, loop, clock):
        self.machine = machine
        self.config = config
        self.model = load_configured_model(config)
        self.predictor = Predictor(config, self.model)
        self.persistent_state = PersistentState()
        self.compute_supply_outputs = np.copy  # maps setpoints to the values that the supplies deliver
        self.readback_offsets = 0.0
        self.search_seconds = []
        self.fit_seconds = []
        self.publisher = SimpleNamespace(values={})
        self.publisher.publish = lambda values, *_: self.publisher.values.update(values)
        self._loop = loop
        self._clock = clock
        self._rng = np.random.default_rng(list(machine.name.encode()))
        self._machine_state = MachineState(config, clock)
        self._live = SimpleNamespace(row=None, faults={}, has_usable_inputs=False)
        self.calibrator = calibrator.Calibrator(
            config,
            self._machine_state,
            self._live,
            PredictionService(self.predictor),
            self,
            self.publisher,
            Mock(),
            Mock(),
        )
        self.calibrator.update_context([])
        self.write_setpoints(machine.start)
        coroutines = (self._scan_records(), self.calibrator.run_observation_loop(), self.calibrator.run_fit_loop())
        self.tasks = [loop.create_task(coroutine) for coroutine in coroutines]

    def write_setpoints(self, settings):
        """Move the machine to `settings` [knobs] without a ramp."""
        self.settings = settings
        self._supply_outputs = self.compute_supply_outputs(settings)
        self._outputs = self.machine.compute_outputs(self._supply_outputs)
        self._post_readings("SP", self.machine.knobs, settings)

    def wait(self, seconds):
        """Run the agent for `seconds` of simulated time, and re-raise any exception of its tasks."""
        self._loop.run_until_complete(asyncio.sleep(seconds))
        for task in self.tasks:
            if task.done():
                task.result()

    def propose(self):
        """Return the proposal draft that a put to PROPOSE produces. Raise an error if the command is refused."""
        steps = draft_improvement(self.config, self.persistent_state)
        response = None
        while True:
            try:
                request = steps.send(response)
            except StopIteration as stop:
                return stop.value
            response = self._execute_request(request)

    def apply_option(self, option):
        """Write the settings of `option`, and wait for the settling time, as a ramp does."""
        pairs = zip(self.machine.knobs, self.settings, strict=True)
        self.write_setpoints(np.array([option.settings.get(name, value) for name, value in pairs]))
        self.wait(self.config.safety.settle)

    def wait_for_observation(self):
        """Return what the agent measured at the current settings, by output."""
        while (calibration_state := self.calibrator.get_state()).is_pending:
            self.wait(1 / READING_RATE_HZ)
        return calibration_state.observed_outputs

    async def refit_calibration(self, job):
        """Fit the calibration for `job` in this process, in place of the worker, and record the CPU time."""
        start_time = time.process_time()
        calibration = fit_calibration(self.config, self.model, job.points, job.previous)
        self.fit_seconds.append(time.process_time() - start_time)
        return calibration

    def _execute_request(self, request):
        match request:
            case requests.ReadRequest():
                snapshot = self._machine_state.take_snapshot({})
                return replace(snapshot, time=self._clock.seconds, calibration=self.calibrator.get_state())
            case requests.SleepRequest(seconds):
                return self.wait(seconds)
            case requests.PredictRequest(inputs):
                return self.predictor.predict_posterior(inputs)
            case requests.SearchRequest(problem):
                start_time = time.process_time()
                options = optimize_settings(self.config, self.model, self.predictor.complete_problem(problem))
                self.search_seconds.append(time.process_time() - start_time)
                return options
        raise TypeError(f"a draft made an unexpected request: {request!r}")

    async def _scan_records(self):
        machine = self.machine
        while True:
            readbacks = machine.sample_readbacks(self._supply_outputs, self._rng) + self.readback_offsets
            self._live.row = readbacks.tolist()
            self._live.has_usable_inputs = True
            self._post_readings("RB", machine.knobs, readbacks)
            self._machine_state.signals.evaluate_signals()
            self._post_readings("READ", machine.outputs, machine.sample_readings(self._outputs, self._rng))
            await asyncio.sleep(1 / READING_RATE_HZ)

    def _post_readings(self, suffix, names, values):
        timestamp = int(self._clock.time() * 1e9)
        pairs = zip(names, values.tolist(), strict=True)
        readings = {f"{name}:{suffix}": Reading(value, timestamp) for name, value in pairs}
        for pv, reading in readings.items():
            self._machine_state.update_reading(pv, reading)
        self.calibrator.handle_pv_changes(list(readings))


@contextmanager
def start_agent(machine, config):
    """Yield a `SimulatedAgent` whose state is in a temporary directory."""
    clock = SimulatedClock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = clock.monotonic
    with tempfile.TemporaryDirectory() as directory, closing(loop), patch.object(calibrator, "time", clock):
        agent = SimulatedAgent(machine, config.model_copy(update={"state": Path(directory)}), loop, clock)
        try:
            yield agent
        finally:
            for task in agent.tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(agent.tasks))
            agent.calibrator.close()
