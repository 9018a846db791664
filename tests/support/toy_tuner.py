"""Run the agent's calibration and optimization on the toy machine, with a miscalibrated supply."""

import math

import numpy as np
import toy_machine

from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.calibration.fit import fit_calibration
from beamtwin.calibration.observation_classifier import Observation, ObservationClassifier
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.optimization.problem import OptimizationProblem


class ToyTuner:
    """A synchronous observe, fit and search loop. `gain` is that of supply `b`; `noise` is relative rms."""

    def __init__(self, model, config=None, gain=1.0, noise=0.01, seed=0):
        self.config = config or toy_machine.create_config()
        self.model = model
        self.gain = gain
        self.noise = noise
        self.predictor = Predictor(self.config, model)
        self.rng = np.random.default_rng(seed)
        self.classifier = ObservationClassifier(self.config, model.manifest)
        self.calibration = None
        self.time = 0.0

    def compute_true_spot(self, a, b):
        """Return the noise-free spot size at the setpoints `a` and `b`."""
        return toy_machine.compute_spot(a, self.gain * b)

    def observe(self, a, b, spot=None, halo=math.nan):
        """Add an observation at `a` and `b`, and refit if due. `spot` defaults to a noisy reading of the true value."""
        self.time += 1
        spot = self.compute_true_spot(a, b) * self.rng.normal(1, self.noise) if spot is None else spot
        row = [a, b, 10.0]
        values = [spot, halo][: len(self.model.manifest.outputs)]
        standard_errors = [value * self.noise * math.sqrt(self.rng.chisquare(9) / 9) for value in values]
        if self.classifier.add_observation(
            Observation(self.time, row, values, standard_errors=standard_errors, setpoints=[a, b]),
            self.predictor.predict_observation(row)[0],
        ):
            self.calibration = fit_calibration(self.config, self.model, self.classifier.points, self.calibration)
        self.predictor.set_calibration(self.calibration, self.classifier)

    def observe_random_points(self, point_count):
        """Observe at `point_count` uniformly sampled settings."""
        for a, b in self.rng.uniform([-0.9, 1], [0.9, 9], (point_count, 2)).tolist():
            self.observe(a, b)

    def predict_spot(self, a, b):
        """Return the spot's PRED, SIGMA and RAW values at `a` and `b`."""
        means, _ = self.predictor.predict_map_estimate([a, b, 10.0])
        return means[0], *(values[0] for values in self.predictor.predict_details())

    def search_options(self, a, b, step_scale=1.0):
        """Return the options for one move from `a` and `b`, of at most `step_scale` times each knob's `max_step`."""
        bounds = {
            "a": (max(a - 0.5 * step_scale, -0.9), min(a + 0.5 * step_scale, 0.9)),
            "b": (max(b - 2 * step_scale, 0), min(b + 2 * step_scale, 9)),
        }
        problem = self.predictor.complete_problem(OptimizationProblem({"a": a, "b": b, "source": 10.0}, bounds))
        return optimize_settings(self.config, self.model, problem)

    def tune(self, a, b, max_move_count, step_scale=1.0):
        """Apply the first option up to `max_move_count` times. Return the final (a, b) and the applied options."""
        applied_options = []
        self.observe(a, b)
        while len(applied_options) < max_move_count and (options := self.search_options(a, b, step_scale)):
            applied_options.append(options[0])
            a = options[0].settings["a"]
            b = options[0].settings["b"]
            self.observe(a, b)
        return (a, b), applied_options
