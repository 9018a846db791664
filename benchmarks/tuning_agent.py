"""Drive the agent's control logic, calibration and optimisation on the machines of tuning.py, without sockets."""

import math
import time

import numpy as np
from tuning_machines import CACHE_DIRECTORY, load_benchmark_config

from beamtwin import load_model
from beamtwin.agent.control.commands import CommandRefusedError
from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.agent.control.proposal.drafting import draft_improvement
from beamtwin.agent.control.requests import SearchRequest
from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.agent.snapshot import CalibrationState, MachineSnapshot
from beamtwin.agent.startup import make_model_free_config
from beamtwin.calibration.fit import fit_calibration
from beamtwin.calibration.observation_classifier import Observation, ObservationClassifier
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.physics.tracker import load_tracker, track
from beamtwin.surrogate.model import Model
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.fitting.train import train_model

CLUSTER_COUNT = 6
CLUSTER_WIDTH = 0.08  # rms, as a fraction of each range


class OfflineTuner:
    """The agent's observe and propose steps, without I/O. `cpu_seconds` accumulates their cost."""

    def __init__(self, config, model=None):
        self.config = config if model else make_model_free_config(config)
        self.model = model or Model.create_placeholder(self.config)
        self.predictor = Predictor(self.config, self.model)
        self.calibration = None
        self.cpu_seconds = 0.0
        self.classifier = ObservationClassifier(self.config, self.model.manifest)

    def build_row(self, inputs):
        """Return the mapping `inputs` as a list in the predictor's order."""
        return [float(inputs[name]) for name in self.predictor.input_names]

    def observe(self, inputs, reading, timestamp):
        """Add the observation `reading` at `inputs` and `timestamp`, and update the calibration."""
        start_time = time.process_time()
        row = self.build_row(inputs)
        values = [reading.get(name, math.nan) for name in self.model.manifest.outputs]
        observation = Observation(timestamp, row, values, setpoints=[inputs[name] for name in self.config.knobs])
        if self.classifier.add_observation(observation, self.predictor.predict_observation(row)[0]):
            self.calibration = fit_calibration(self.config, self.model, self.classifier.points, self.calibration)
        self.predictor.set_calibration(self.calibration, self.classifier)
        self.cpu_seconds += time.process_time() - start_time

    def propose(self, inputs):
        """Return the option that PROPOSE gives at `inputs`, or None for NO_GAIN.

        Raise `CommandRefusedError` if there is no beam.
        """
        start_time = time.process_time()
        inputs = {name: float(value) for name, value in inputs.items()}
        calibration_state = CalibrationState(
            self.predictor.get_caution_reason(self.build_row(inputs)),
            no_beam_reason=None if self.classifier.collapsed_index is None else "no beam",
        )
        setpoints = {name: inputs[name] for name in self.config.knobs}
        snapshot = MachineSnapshot(0, inputs, setpoints, calibration=calibration_state)
        steps = draft_improvement(self.config, PersistentState())
        response = None
        try:
            while True:
                request = steps.send(response)
                response = snapshot
                if isinstance(request, SearchRequest):
                    problem = self.predictor.complete_problem(request.problem)
                    response = optimize_settings(self.config, self.model, problem)
        except StopIteration as stop:
            return next(iter(stop.value.options), None)
        finally:
            self.cpu_seconds += time.process_time() - start_time


class SimulatedOperator:
    """Accepts every proposal, and undoes one that loses the beam. Waiting after NO_GAIN counts as a move."""

    def __init__(self, machine, model):
        self.machine = machine
        self.tuner = OfflineTuner(machine.config, model)
        self._previous_point = machine.point
        self.is_no_gain = False
        self.cpu_seconds = 0.0  # Up to the last proposal, so that a step is one observation and one proposal.
        self._add_observation(machine.read_outputs())

    def run_step(self):
        """Request a proposal, move to it and observe."""
        machine = self.machine
        inputs = machine.get_inputs(machine.point)
        try:
            option = self.tuner.propose(inputs)
            self.is_no_gain = option is None
            self._previous_point = machine.point
            settings = inputs | dict(option.settings if option else {})
            point = ([settings[name] for name in machine.config.knobs] - machine.low) / (machine.high - machine.low)
        except CommandRefusedError:
            point = self._previous_point
        self.cpu_seconds = self.tuner.cpu_seconds
        self._add_observation(machine.move_toward(point))

    def tune(self):
        """Run steps until the machine is finished. Return its score, with the mean CPU seconds of a step."""
        while not self.machine.is_finished:
            self.run_step()
        return self.machine.compute_score() | {"seconds": [self.cpu_seconds / len(self.machine.values)]}

    def _add_observation(self, reading):
        self.tuner.observe(self.machine.get_inputs(self.machine.point), reading, self.machine.seconds)


def _load_or_train_model(name, kind, points, distort=lambda points: points):
    """Return a cached model trained on the ideal tracker's outputs at `distort(points)`, in the unit cube."""
    if not (directory := CACHE_DIRECTORY / f"{kind}-{name}").exists():
        config = load_benchmark_config(kind)
        low, high = np.transpose([spec.range for spec in config.inputs.values()])
        effective_inputs = dict(zip(config.inputs, (low + distort(points) * (high - low)).T, strict=True))
        results = track(load_tracker(kind), effective_inputs, seed=1)
        outputs = np.column_stack([results[name] for name in config.predicted_outputs])
        train_model(config, Dataset(low + points * (high - low), outputs, ()), "quick").save(directory)
    return load_model(directory)


def load_sparse_model(kind):
    """Return a model trained on 300 rows in six clusters about settings with beam, like the logs of a few shifts."""
    config = load_benchmark_config(kind)
    rng = np.random.default_rng(300)
    low, high = np.transpose([spec.range for spec in config.inputs.values()])
    candidates = rng.random((400, len(low)))
    transmissions = load_model(kind).predict_rows(low + candidates * (high - low))[0][:, 0]
    centers = candidates[transmissions > 40][:CLUSTER_COUNT].repeat(300 // CLUSTER_COUNT, axis=0)
    return _load_or_train_model("sparse", kind, (centers + rng.normal(0, CLUSTER_WIDTH, centers.shape)).clip(0, 1))


def load_wrong_model(kind):
    """Return the model of a different lattice, whose knobs are permuted and in part reversed."""
    config = load_benchmark_config(kind)
    order, reversed_knobs = {"lebt": ([4, 5, 0, 1, 2, 3], [2, 3]), "rfq": ([1, 0, 5, 4, 3, 2, 6], [0, 2, 5])}[kind]

    def distort_points(points):
        points = points[:, [*order, *range(len(order), len(config.inputs))]]
        points[:, reversed_knobs] = 1 - points[:, reversed_knobs]
        points[:, : len(order)] = 0.15 + points[:, : len(order)]
        return points

    return _load_or_train_model(
        "wrong", kind, np.random.default_rng(301).random((8000, len(config.inputs))), distort_points
    )
