"""The imperfect machines of tuning.py, and their ground truth."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import differential_evolution

from beamtwin.config.load import load_config
from beamtwin.physics.tracker import load_tracker, track
from beamtwin.physics.virtual_machine import MachineImperfections, VirtualMachine

CACHE_DIRECTORY = Path(__file__).parents[1] / "build" / "tuning"
OBJECTIVE = "transmission"
MAX_STEP_FRACTION = 0.25  # of the range between a knob's limits
MAX_MOVE_COUNT = 100
MOVE_SECONDS = 7.0  # a real run made 133 moves in 15 minutes
GAIN_ERROR = 0.05
START_FRACTION_RANGE = (0.3, 0.6)  # of the optimum


@dataclass(frozen=True)
class NoiseConditions:
    """The relative reading noise, drift and tuning goal of a machine."""

    name: str
    noise: float
    drift: float  # rms per hour, as a fraction of each knob's range
    goal: float  # fraction of the optimum


LOW_NOISE = NoiseConditions("low-noise", noise=0.01, drift=0.0, goal=0.98)
HIGH_NOISE = NoiseConditions("high-noise", noise=0.05, drift=0.1, goal=0.95)


def load_or_compute(name, compute):
    """Return the JSON cache entry `name`, and create it with `compute()` if it is missing."""
    path = CACHE_DIRECTORY / f"{name}.json"
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


@cache
def load_benchmark_config(kind):
    """Return the config of the built-in machine `kind`, with the step limit that is common to all methods."""
    config = load_config(kind)
    inputs = dict(config.inputs)
    for name, tune in config.knobs.items():
        limited_tune = tune.model_copy(update={"max_step": MAX_STEP_FRACTION * (tune.limits[1] - tune.limits[0])})
        inputs[name] = inputs[name].model_copy(update={"tune": limited_tune})
    return config.model_copy(update={"inputs": inputs})


class BenchmarkMachine:
    """An imperfect built-in machine, whose points lie in the unit cube of the knobs' limits.

    `values` holds the true objective after each move.
    """

    def __init__(self, kind, seed, index, conditions=LOW_NOISE):
        self.name = f"{kind}-{seed}-{index}"
        self.kind = kind
        self.conditions = conditions
        self.config = load_benchmark_config(kind)
        self._tracker = load_tracker(kind)
        self.low, self.high = np.transpose([tune.limits for tune in self.config.knobs.values()])
        self._seed = 1000 * seed + index
        imperfections = MachineImperfections(
            self._seed, conditions.noise, gain_error=GAIN_ERROR, drift=conditions.drift
        )
        self.virtual_machine = VirtualMachine(self.config, imperfections, self._seed)
        ground_truth = load_or_compute(f"{self.name}-ground-truth", self._compute_ground_truth)
        self.optimum = ground_truth["optimum"]
        self.point = np.array(ground_truth["start"])
        self.goal_value = conditions.goal * self.optimum
        self.min_move_count = 1 + sum(best < self.goal_value for best in ground_truth["reachable_optima"])
        self.values = []
        self.seconds = 0.0

    def get_inputs(self, points):
        """Return the PV value of every input at `points`."""
        settings = self.low + np.asarray(points) * (self.high - self.low)
        setpoints = {name: supply.setpoint for name, supply in self.virtual_machine.supplies.items()}
        return setpoints | dict(zip(self.config.knobs, settings.T, strict=True))

    def compute_true_outputs(self, points):
        """Return each output at `points`. All rows track the same particles, so that the optimum is deterministic."""
        supplies = self.virtual_machine.supplies
        results = []
        for point in np.atleast_2d(points):
            row = {
                name: supplies[name].gain * value + supplies[name].offset
                for name, value in self.get_inputs(point).items()
            }
            rows = {name: np.array([value]) for name, value in (row | self.virtual_machine.hidden_errors).items()}
            results.append(track(self._tracker, rows, self._seed))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def read_outputs(self):
        """Return one noisy reading of each measured output."""
        true_outputs = self.compute_true_outputs(self.point)
        measured = [name for name, spec in self.config.outputs.items() if spec.measured]
        return {name: self.virtual_machine.sample_readings(true_outputs[name][0])[0] for name in measured}

    def move_toward(self, point):
        """Move toward `point` within the step and knob limits, and return a reading."""
        self.point = np.clip(np.clip(point, self.point - MAX_STEP_FRACTION, self.point + MAX_STEP_FRACTION), 0, 1)
        self.virtual_machine.advance(MOVE_SECONDS)
        self.seconds += MOVE_SECONDS
        self.values.append(float(self.compute_true_outputs(self.point)[OBJECTIVE][0]))
        return self.read_outputs()

    @property
    def has_converged(self):
        return max(self.values, default=0) >= self.goal_value

    @property
    def is_finished(self):
        return self.has_converged or len(self.values) >= MAX_MOVE_COUNT

    def compute_score(self):
        """Return whether the goal was reached, the moves beyond the minimum, and the accumulated beam loss."""
        return {
            "has_converged": bool(self.has_converged),
            "moves": max(len(self.values) - self.min_move_count, 0) if self.has_converged else MAX_MOVE_COUNT,
            "loss": sum(100 - value for value in self.values),
        }

    def _maximize_objective(self, low, high, stop_value=np.inf):
        solution = differential_evolution(
            lambda point: -self.compute_true_outputs(point)[OBJECTIVE][0],
            np.transpose([np.clip(low, 0, 1), np.clip(high, 0, 1)]),
            popsize=5 if self.kind == "rfq" else 15,  # `lebt` is multimodal, and fast to track.
            maxiter=35 if self.kind == "rfq" else 60,
            tol=1e-4,
            polish=False,
            rng=self._seed,
            callback=lambda intermediate_result: -intermediate_result.fun >= stop_value,
        )
        return -solution.fun

    def _compute_ground_truth(self):
        """Return the optimum, a start point, and the best objective within each number of steps from it."""
        knob_count = len(self.low)
        rng = np.random.default_rng([self._seed, 1])
        optimum = self._maximize_objective(np.zeros(knob_count), np.ones(knob_count))
        start = rng.random(knob_count)
        min_fraction, max_fraction = START_FRACTION_RANGE
        while not min_fraction <= self.compute_true_outputs(start)[OBJECTIVE][0] / optimum <= max_fraction:
            start = rng.random(knob_count)
        reachable_optima = []
        goal_value = LOW_NOISE.goal * optimum
        while len(reachable_optima) < 1 / MAX_STEP_FRACTION and max(reachable_optima, default=0) < goal_value:
            radius = MAX_STEP_FRACTION * (len(reachable_optima) + 1)
            reachable_optima.append(self._maximize_objective(start - radius, start + radius, goal_value))
        return {
            "optimum": max(optimum, *reachable_optima),
            "start": start.tolist(),
            "reachable_optima": reachable_optima,
        }
