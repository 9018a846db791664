"""A simulated machine with a quadratic objective and a guard with `model: false`, tuned by the agent's search."""

from pathlib import Path

import numpy as np
import torch
import yaml

from beamtwin.calibration.guard_history import GuardHistory, GuardSample, KnobMetric
from beamtwin.config.load import parse_config
from beamtwin.optimization.optimize import optimize_settings
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.storage.manifest import ModelOutput
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.base import Network

MAX_STEP = 0.5
MAX_LOSS = 1.0
RAMP_STEP = 0.025
SETTLED_READING_COUNT = 15


class QuadraticNetwork(Network):
    """The exact model of the cost: the weighted squared distance from `optimum`."""

    def __init__(self, optimum, weights):
        super().__init__()
        self.optimum = torch.nn.Parameter(torch.tensor(optimum))
        self.weights = torch.nn.Parameter(torch.tensor(weights))

    def forward(self, rows):
        mean = ((rows - self.optimum).square() @ self.weights)[:, None]
        return mean, torch.full_like(mean, 1e-4)


class GuardedMachine:
    """Knobs in [-1, 1] that start at -0.6. `compute_loss(settings)` is the guard's truth, and `noise` its sigma."""

    def __init__(self, compute_loss, knob_count=2, noise=0.0, rolls_back=False, seed=0):
        self.compute_loss = compute_loss
        self.noise = noise
        self.rolls_back = rolls_back
        self.rng = np.random.default_rng(seed)
        self.optimum = self.rng.uniform(0.4, 0.8, knob_count)
        self.weights = self.rng.uniform(0.5, 1.5, knob_count) / knob_count
        self.settings = np.full(knob_count, -0.6)
        self.names = [f"k{index}" for index in range(knob_count)]
        tune = {"limits": [-1, 1], "max_step": MAX_STEP, "ramp_rate": 1}
        content = {
            "name": "guarded",
            "inputs": {name: {"range": [-1, 1], "setpoint": f"{name}:SP", "tune": tune} for name in self.names},
            "outputs": {"cost": {}, "loss": {"measured": "LOSS", "model": False}},
            "objectives": {"cost": "minimize"},
            "constraints": {"loss": {"max": MAX_LOSS}},
        }
        self.config = parse_config(yaml.safe_dump(content).encode(), Path("guarded.yaml"))
        manifest = Model.create_placeholder(self.config).manifest
        manifest = manifest.model_copy(update={"outputs": {"cost": ModelOutput(range=(0, 4), spread=0.6)}})
        rows = self.rng.uniform(-1, 1, (200, knob_count))
        sample = dict(zip(self.names, rows.T, strict=True)) | {"cost": self.compute_cost(rows)}
        self.model = Model(manifest, QuadraticNetwork(self.optimum, self.weights), sample)
        self.history = GuardHistory(KnobMetric.from_config(self.config))
        self.time = 0.0
        self.trip_count = 0
        self.observe()

    def compute_cost(self, settings):
        """Return the true objective at `settings` [..., knobs]."""
        return (settings - self.optimum) ** 2 @ self.weights

    def read_loss(self, is_settled):
        """Record and return one reading at the current settings."""
        self.time += 0.1
        value = float(self.compute_loss(self.settings) + self.noise * self.rng.normal())
        self.history.add_reading(GuardSample(self.time, self.settings.tolist(), value, is_settled=is_settled))
        return value

    def observe(self):
        """Record readings at constant settings."""
        for _ in range(SETTLED_READING_COUNT):
            self.read_loss(is_settled=True)

    def propose(self, locked_names=(), **options):
        """Return the best option for one move, or None. `options` are fields of the problem."""
        current = dict(zip(self.names, self.settings.tolist(), strict=True))
        bounds = {
            name: (max(value - MAX_STEP, -1), min(value + MAX_STEP, 1))
            for name, value in current.items()
            if name not in locked_names
        }
        options = {"guard_samples": {"loss": self.history.get_samples()}} | options
        results = optimize_settings(self.config, self.model, OptimizationProblem(current, bounds, **options))
        return results[0] if results else None

    def accept(self, option):
        """Ramp to the settings of `option`, stopping as the agent does if the guard is violated or worsens."""
        start = self.settings
        end = np.array([option.settings.get(name, value) for name, value in zip(self.names, start, strict=True)])
        baseline = self.compute_loss(start)
        limit = MAX_LOSS if baseline <= MAX_LOSS else baseline + 5 * self.noise
        path = np.linspace(start, end, int(np.abs(end - start).max() / RAMP_STEP) + 2)
        for index, settings in enumerate(path[1:], 1):
            self.settings = settings
            if self.read_loss(is_settled=False) > limit:
                self.trip_count += 1
                for earlier_settings in path[index - 1 :: -1] if self.rolls_back else ():
                    self.settings = earlier_settings
                    self.read_loss(is_settled=False)
                break
        self.observe()

    def tune(self, max_move_count):
        """Accept every proposal, up to `max_move_count`. Return the accepted options."""
        options = []
        while len(options) < max_move_count and (option := self.propose()):
            options.append(option)
            self.accept(option)
        return options
