"""Run Xopt's generators on the machines of tuning.py. Requires `make install-peers`."""

import time
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
import torch
from tuning_machines import MAX_STEP_FRACTION, OBJECTIVE

# Selected on seed 0. `probe_count` is the number of random probes before the first model fit.
PEER_SETTINGS = {
    "ucb": {"beta": 2.0, "probe_count": 5},
    "ei": {"probe_count": 2},
    "turbo": {"beta": 4.0, "probe_count": 5},
    "nelder-mead": {"simplex_size": 0.25},
    "ucb with a fixed prior": {"beta": 2.0, "is_trainable": False},
    "ucb with a fitted prior": {"beta": 0.5, "is_trainable": True},
}
PEERS_WITH_PRIOR = [peer for peer, settings in PEER_SETTINGS.items() if "is_trainable" in settings]
PEERS_WITHOUT_PRIOR = [peer for peer in PEER_SETTINGS if peer not in PEERS_WITH_PRIOR]


class PriorMean(torch.nn.Module):
    """A prior mean with a scale and an offset. `predict` maps points [rows, knobs] of the unit cube to [rows]."""

    def __init__(self, predict):
        super().__init__()
        self._predict = predict
        self.scale = torch.nn.Parameter(torch.tensor(1.0).double())
        self.offset = torch.nn.Parameter(torch.tensor(0.0).double())

    def forward(self, points):
        mean = self._predict(points.reshape(-1, points.shape[-1]))
        return (self.scale * mean + 10 * self.offset).reshape(points.shape[:-1])


def create_gp_constructor(objective, predict, is_trainable):
    """Return an Xopt model constructor with `predict` as the prior mean of `objective`.

    If `is_trainable`, the scale and offset of the prior mean are fitted with the Gaussian process.
    """
    from xopt.generators.bayesian.models.standard import StandardModelConstructor

    return StandardModelConstructor(
        mean_modules={objective: PriorMean(predict)}, trainable_mean_keys=[objective] if is_trainable else []
    )


def _predict_objective(machine, model, points):
    settings = torch.tensor(machine.low) + points * torch.tensor(machine.high - machine.low)
    current_inputs = machine.get_inputs(machine.point)
    columns = {name: torch.full((len(points),), float(value)).double() for name, value in current_inputs.items()}
    columns |= dict(zip(machine.config.knobs, settings.T, strict=True))
    mean, _ = model.forward(torch.stack([columns[name] for name in model.manifest.inputs], 1))
    return mean[:, list(model.manifest.outputs).index(OBJECTIVE)]


def _create_generator(peer, settings, machine, model, names):
    from xopt import VOCS
    from xopt.generators.bayesian import ExpectedImprovementGenerator, UpperConfidenceBoundGenerator
    from xopt.generators.sequential import NelderMeadGenerator

    vocs = VOCS(variables={name: [0.0, 1.0] for name in names}, objectives={OBJECTIVE: "MAXIMIZE"})
    if peer == "nelder-mead":
        inward_steps = np.where(machine.point < 0.5, settings["simplex_size"], -settings["simplex_size"])
        simplex = np.vstack([machine.point, machine.point + np.diag(inward_steps)])
        return NelderMeadGenerator(
            vocs=vocs,
            initial_point=dict(zip(names, machine.point, strict=True)),
            initial_simplex=dict(zip(names, simplex.T.tolist(), strict=True)),
        )
    options = {"vocs": vocs, "max_travel_distances": [MAX_STEP_FRACTION] * len(names)}
    if peer == "ei":
        return ExpectedImprovementGenerator(**options)
    if peer == "turbo":
        options["turbo_controller"] = "optimize"
    if "is_trainable" in settings:
        predict = partial(_predict_objective, machine, model)
        options["gp_constructor"] = create_gp_constructor(OBJECTIVE, predict, settings["is_trainable"])
    return UpperConfidenceBoundGenerator(beta=settings["beta"], **options)


def _generate_suggestion(generator):
    try:
        return generator.generate(1)[0]
    except ValueError:  # TuRBO's trust region is more than one step away, so move toward it.
        return generator.turbo_controller.center_x


@contextmanager
def use_xopt_defaults():
    """Make float64 torch's default dtype, as importing Xopt does, and restore float32 afterwards."""
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@use_xopt_defaults()
def run_peer(peer, machine, model, max_move_count=np.inf):
    """Tune `machine` with `peer`. Return the machine's score, with the CPU seconds of each step."""
    settings = PEER_SETTINGS[peer]
    names = [f"x{index:02}" for index in range(len(machine.point))]
    generator = _create_generator(peer, settings, machine, model, names)
    seconds = []
    rng = np.random.default_rng(0)
    start = machine.point
    reading = machine.read_outputs()
    torch.manual_seed(0)

    def add_observation(point):
        generator.add_data(pd.DataFrame([{**dict(zip(names, point, strict=True)), OBJECTIVE: reading[OBJECTIVE]}]))

    if peer != "nelder-mead":  # Its simplex already contains the start point.
        add_observation(start)
    while not machine.is_finished and len(machine.values) < max_move_count:
        if len(machine.values) < settings.get("probe_count", 0):
            requested = start + rng.uniform(-MAX_STEP_FRACTION / 2, MAX_STEP_FRACTION / 2, len(start))
        else:
            start_time = time.process_time()
            suggestion = _generate_suggestion(generator)
            seconds.append(time.process_time() - start_time)
            requested = np.array([suggestion[name] for name in names])
        if peer == "nelder-mead":  # It needs the requested point, however many moves away.
            while np.abs(requested - machine.point).max() > 1e-9 and not machine.is_finished:
                reading = machine.move_toward(requested)
            add_observation(requested)
        else:
            reading = machine.move_toward(requested)
            add_observation(machine.point)
    return machine.compute_score() | {"seconds": seconds}
