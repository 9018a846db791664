"""A seeded family of miscalibrated machines that share no code with the built-in trackers.

Settings are in the knobs' own units. Coordinates are settings scaled so that each range is [-1, 1].
A score is the true objective as a percentage of its optimum.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import yaml
from scipy.optimize import brentq
from scipy.stats import ortho_group

from beamtwin.config.load import load_config
from beamtwin.training.data.dataset import Dataset

SHAPES = ("peak", "ridge", "plateau", "linear")
OBJECTIVE = "objective"
READING_RATE_HZ = 10
GAIN_ERROR = 0.05  # rms, of a supply
DIAGNOSTIC_GAIN_ERROR = 0.01  # rms
READBACK_NOISE = 5e-5  # rms, as a fraction of the range
TRAINING_ROW_COUNT = 6000
MAX_TRAINED_KNOB_COUNT = 5
LINEAR_TARGET = 1.0


class ResponseModel(torch.nn.Module):
    """Map settings [rows, knobs] to outputs [rows, 1 + monitors]. The objective is column 0.

    `mixing` [modes, knobs] maps the coordinates' distance from `optimum` to normalised modes.
    `monitors` [monitors, modes] maps the modes to beam positions (even rows) and sizes (odd rows).
    """

    def __init__(self, shape, goal, ranges, optimum, mixing, monitors):
        super().__init__()
        self.shape = shape
        self.goal = goal
        self.register_buffer("center", torch.tensor(ranges.mean(1)))
        self.register_buffer("half_span", torch.tensor(np.ptp(ranges, axis=1) / 2))
        self.register_buffer("optimum", torch.tensor(optimum))
        self.register_buffer("mixing", torch.tensor(mixing))
        self.register_buffer("monitors", torch.tensor(monitors))

    def forward(self, settings):
        """Return the outputs [rows, 1 + monitors] at `settings` [rows, knobs]."""
        modes = ((settings - self.center) / self.half_span - self.optimum) @ self.mixing.T
        positions = modes @ self.monitors.T
        is_size = torch.arange(len(self.monitors)) % 2 == 1
        monitored = torch.where(is_size, (1 + (positions + 0.7) ** 2).sqrt(), positions)
        return torch.cat([self._compute_objective(modes)[:, None], monitored], 1)

    def _compute_objective(self, modes):
        if self.shape == "linear":
            return LINEAR_TARGET + modes.sum(1) / math.sqrt(modes.shape[1])
        if self.shape == "plateau":  # one soft aperture for each mode
            edges = torch.sigmoid(6 * (1.3 - modes)) * torch.sigmoid(6 * (1.3 + modes))
            return 100 * (edges / torch.sigmoid(torch.tensor(6 * 1.3)) ** 2).prod(1)
        if self.shape == "ridge":  # the crest bends along the last and weakest mode
            modes = torch.cat([modes[:, :1] + 1.5 * modes[:, -1:] ** 2, modes[:, 1:]], 1)
        squared_radius = modes.square().sum(1)
        if self.goal == "minimize":
            return (1 + squared_radius).sqrt()
        return 100 * torch.exp(-squared_radius / 2)


@dataclass
class SyntheticMachine:
    """The ground truth of one machine. Arrays are indexed by knob, or by output for the diagnostics."""

    name: str
    response: ResponseModel
    ranges: np.ndarray
    max_steps: np.ndarray
    gains: np.ndarray
    offsets: np.ndarray
    diagnostic_gains: np.ndarray
    relative_noise: float  # rms of one reading, as a fraction of its value
    absolute_noise: np.ndarray  # rms of one reading
    rest_seconds: float  # before each proposal
    is_trained: bool  # whether the model is a trained network, rather than `response` itself
    start: np.ndarray = None

    @property
    def knobs(self):
        return [f"k{index}" for index in range(len(self.ranges))]

    @property
    def outputs(self):
        return [OBJECTIVE, *(f"monitor{index}" for index in range(len(self.response.monitors)))]

    @property
    def spans(self):
        return np.ptp(self.ranges, axis=1)

    @property
    def true_optimum(self):
        nominal = (self.response.center + self.response.half_span * self.response.optimum).numpy()
        return (nominal - self.offsets) / self.gains

    @property
    def idle_knobs(self):
        """The knobs that have no effect on any output."""
        return [
            name for name, has_effect in zip(self.knobs, self.response.mixing.any(0), strict=True) if not has_effect
        ]

    def compute_outputs(self, settings):
        """Return the true outputs [outputs] at `settings` [knobs], including the supplies' gains and offsets."""
        return self.response(torch.tensor(self.gains * settings + self.offsets)[None])[0].numpy()

    def compute_score(self, settings):
        """Return the score at `settings` [knobs]."""
        return self.convert_to_score(self.compute_outputs(settings)[0])

    def convert_to_score(self, objective):
        """Return the value `objective` as a percentage of its optimum."""
        if self.response.goal == "target":
            return 100 - 100 * abs(objective - LINEAR_TARGET)
        return 100 / objective if self.response.goal == "minimize" else objective

    def compute_noise(self, outputs):
        """Return the rms noise of one reading of each output."""
        return np.hypot(self.relative_noise * outputs, self.absolute_noise)

    def compute_score_noise(self, settings):
        """Return the rms noise of one reading of the objective, in points of the score."""
        outputs = self.compute_outputs(settings)
        noisy_objective = outputs[0] + self.compute_noise(outputs)[0]
        if self.response.goal == "target":
            return 100 * (noisy_objective - outputs[0])
        return abs(self.convert_to_score(noisy_objective) - self.convert_to_score(outputs[0]))

    def sample_readings(self, outputs, rng):
        """Return one reading of the true `outputs` [outputs], with the diagnostics' gains and noise."""
        noise = self.compute_noise(outputs) * rng.standard_normal(len(outputs))
        return self.diagnostic_gains * outputs + noise

    def sample_readbacks(self, settings, rng):
        """Return one noisy readback [knobs] of `settings` [knobs]."""
        return settings + READBACK_NOISE * self.spans * rng.standard_normal(len(settings))


def create_machine(seed, index):
    """Return machine `index` of the family `seed`."""
    rng = np.random.default_rng([seed, index])
    shape = SHAPES[index % len(SHAPES)]
    knob_count = round(_sample_log_uniform(rng, 1.5, 30.5))
    idle_count = knob_count // 3 if rng.random() < 0.25 else 0
    mode_count = knob_count - idle_count
    offset_error = rng.uniform(0.02, 0.06)  # rms, as a fraction of the range

    # The mode strengths are scaled so that the offsets alone lower log(objective) by about `nominal_loss`.
    nominal_loss = _sample_log_uniform(rng, 0.05, 0.5)
    strengths = np.sort(_sample_log_uniform(rng, 0.5, 1, mode_count))[::-1]
    if shape == "ridge":
        strengths[(mode_count + 2) // 3 :] *= 0.2
    strengths = strengths * math.sqrt(2 * nominal_loss / np.sum(strengths**2)) / (2 * offset_error)
    if shape == "plateau":
        strengths *= 1.2 * mode_count**0.35
    mixing = np.zeros((mode_count, knob_count))
    rotation = ortho_group.rvs(mode_count, random_state=rng)
    mixing[:, rng.permutation(knob_count)[:mode_count]] = strengths[:, None] * rotation

    goal = "target" if shape == "linear" else "maximize"
    if shape in ("peak", "ridge") and rng.random() < 0.3:
        goal = "minimize"
    monitor_count = 0 if rng.random() < 0.5 else int(rng.integers(1, 7))
    monitors = rng.standard_normal((monitor_count, mode_count))
    spans = _sample_log_uniform(rng, 0.2, 200, knob_count)
    lows = np.where(rng.random(knob_count) < 0.7, -spans / 2, 0.0)
    ranges = np.column_stack([lows, lows + spans])
    optimum = rng.uniform(-0.4, 0.4, knob_count)

    noise = _sample_log_uniform(rng, 0.002, 0.02)
    is_relative = goal != "target" and rng.random() < 0.5
    absolute_noise = np.full(1 + monitor_count, noise)
    absolute_noise[0] *= 0 if is_relative else 100 if goal == "maximize" else 1
    diagnostic_gains = rng.normal(1, DIAGNOSTIC_GAIN_ERROR, 1 + monitor_count)
    if goal == "target":  # with a gain error, no method could locate the target
        diagnostic_gains[0] = 1
    machine = SyntheticMachine(
        name=f"family_{seed}_{index}",
        response=ResponseModel(shape, goal, ranges, optimum, mixing, monitors),
        ranges=ranges,
        max_steps=spans * rng.choice([0.125, 0.25]),
        gains=rng.normal(1, GAIN_ERROR, knob_count),
        offsets=spans * rng.normal(0, offset_error, knob_count),
        diagnostic_gains=diagnostic_gains,
        relative_noise=noise if is_relative else 0.0,
        absolute_noise=absolute_noise,
        rest_seconds=float(_sample_log_uniform(rng, 1, 60)),
        is_trained=knob_count <= MAX_TRAINED_KNOB_COUNT and rng.random() < 0.5,
    )
    machine.start = _sample_start(machine, rng.uniform(40, 85), rng)
    return machine


def create_narrow_peak(seed, index):
    """Return a machine of four knobs in ±5 whose transmission is near 0 in most of that box."""
    rng = np.random.default_rng([seed, index, 1])
    ranges = np.tile([-5.0, 5.0], (4, 1))
    mixing = 5 / rng.uniform(1.5, 3, (4, 1)) * ortho_group.rvs(4, random_state=rng)
    optimum = rng.uniform(-0.3, 0.3, 4)
    machine = SyntheticMachine(
        name=f"narrow_peak_{seed}_{index}",
        response=ResponseModel("peak", "maximize", ranges, optimum, mixing, np.zeros((0, 4))),
        ranges=ranges,
        max_steps=np.full(4, 2.5),
        gains=rng.normal(1, GAIN_ERROR, 4),
        offsets=rng.normal(0, 0.6, 4),
        diagnostic_gains=np.ones(1),
        relative_noise=0.0,
        absolute_noise=np.full(1, 0.5),
        rest_seconds=15.0,
        is_trained=True,
    )
    machine.start = _sample_start(machine, 79, rng)
    return machine


def create_sharp_peak(seed, index):
    """Return a peak so sharp, and with so little noise, that moves below the default tolerance matter."""
    machine = create_narrow_peak(seed, index)
    machine.name = f"sharp_peak_{seed}_{index}"
    machine.response.mixing *= 5
    machine.gains = 1 + (machine.gains - 1) / 10
    machine.offsets /= 10
    machine.absolute_noise /= 25
    machine.start = machine.true_optimum + 0.1
    return machine


def recreate_machine(name):
    """Return the machine whose `name` is "<kind>_<seed>_<index>"."""
    kind, seed, index = name.rsplit("_", 2)
    factories = {"family": create_machine, "narrow_peak": create_narrow_peak, "sharp_peak": create_sharp_peak}
    return factories[kind](int(seed), int(index))


def _sample_log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(math.log(low), math.log(high), size))


def _sample_start(machine, score, rng):
    """Return settings that give `score`, in a random direction from the true optimum."""
    low, high = machine.ranges.T
    for _ in range(1000):
        direction = rng.standard_normal(len(low)) * machine.spans

        def compute_settings(distance, direction=direction):
            return np.clip(machine.true_optimum + distance * direction, low, high)

        if machine.compute_score(compute_settings(0.5)) < score < machine.compute_score(compute_settings(0)):
            distance = brentq(lambda distance: machine.compute_score(compute_settings(distance)) - score, 0, 0.5)
            return compute_settings(distance)
    raise ValueError(f"{machine.name}: no settings give a score of {score:g}")


def write_config(machine, directory, is_objective_only=False, is_trained=None):
    """Write the machine's config and its model into `directory`, and return the config's path.

    Every key that has a default keeps it. With `is_objective_only` the monitors are not measured.
    """
    directory = Path(directory) / machine.name
    directory.mkdir(parents=True, exist_ok=True)
    is_trained = machine.is_trained if is_trained is None else is_trained
    goal = machine.response.goal
    limits_and_steps = zip(machine.knobs, machine.ranges.tolist(), machine.max_steps.tolist(), strict=True)
    content = {
        "model" if is_trained else "module": "model" if is_trained else machine.name,
        "inputs": {
            name: {
                "range": limits,
                "setpoint": f"{name}:SP",
                "readback": f"{name}:RB",
                "tune": {"limits": list(limits), "max_step": max_step, "ramp_rate": max_step},
            }
            for name, limits, max_step in limits_and_steps
        },
        "outputs": {
            name: {} if is_objective_only and name != OBJECTIVE else {"measured": f"{name}:READ"}
            for name in machine.outputs
        },
        "objectives": {OBJECTIVE: {"target": LINEAR_TARGET} if goal == "target" else goal},
        "safety": {"operators": [{"host": "127.0.0.1"}]},
        "metrics": {"port": 0},
    }
    path = directory / ("objective_only.yaml" if is_objective_only else "machine.yaml")
    path.write_text(yaml.safe_dump(content, sort_keys=False))
    if not is_trained:
        _install_module(machine, directory)
    elif not (directory / "model").exists():
        _train_model(machine, load_config(str(path)))
    return path


def _install_module(machine, directory):
    """Make `directory` a distribution whose entry point is the machine's nominal response."""
    source = f"import machine_family\n\nresponse = machine_family.recreate_machine({machine.name!r}).response\n"
    (directory / f"{machine.name}.py").write_text(source)
    metadata = directory / f"{machine.name}-1.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: {machine.name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[beamtwin.models]\n{machine.name} = {machine.name}:response\n")
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def _train_model(machine, config):
    """Train on the nominal response: 3/4 of the rows fill the ranges, 1/4 surround the design point."""
    from beamtwin.training.fitting.train import train_model

    rng = np.random.default_rng(0)
    shape = (TRAINING_ROW_COUNT // 2, len(machine.ranges))
    near_design = rng.normal(machine.response.optimum.numpy(), 0.3, shape).clip(-1, 1)
    coordinates = np.vstack([rng.uniform(-1, 1, (3 * shape[0] // 2, shape[1])), near_design[::2]])
    settings = machine.ranges.mean(1) + coordinates * machine.spans / 2
    outputs = machine.response(torch.tensor(settings)).numpy()
    train_model(config, Dataset(settings, outputs, ()), "quick").save(config.model)
