"""Measure how repeated accepts approach the optimum under a guard with `model: false`.

.venv/bin/python benchmarks/tuning_guards.py [--seed N] [SHAPE ...]

Each machine has an exactly modelled quadratic objective, whose optimum lies beyond a planar bound of the guard.
"""

import argparse
from itertools import product

import common  # noqa: F401 (puts the test support modules on `sys.path`)
import numpy as np
import torch
from guarded_machine import MAX_LOSS, GuardedMachine
from scipy.optimize import minimize

MAX_MOVE_COUNT = 15
KNOB_COUNTS = (2, 8)
NOISES = (0.0, 0.03)  # in units of the bound
# The loss as a function of the signed distance beyond the bound, in half-ranges of the knobs.
LOSS_SHAPES = {
    "graded": lambda distance: max(0.0, 1 + 5 * distance),
    "steep": lambda distance: max(0.0, 1 + 60 * distance),
    "threshold": lambda distance: 20.0 * (distance > 0),
}


def tune_machine(shape, knob_count, noise, is_oblique, seed):
    """Return the trip count, and the achieved fraction of the constrained improvement."""
    rng = np.random.default_rng([seed, knob_count, is_oblique, noise > 0])
    normal = rng.uniform(0, 1, knob_count) if is_oblique else np.eye(knob_count)[0]
    normal /= normal.sum()
    offset = rng.uniform(-0.3, 0.1)
    machine = GuardedMachine(
        lambda settings: LOSS_SHAPES[shape](settings @ normal - offset),
        knob_count,
        noise,
        rolls_back=bool(rng.integers(2)),
        seed=int(rng.integers(2**31)),
    )
    start_cost = machine.compute_cost(machine.settings)
    constraint = {"type": "ineq", "fun": lambda settings: offset - settings @ normal}
    min_cost = minimize(machine.compute_cost, machine.settings, constraints=constraint).fun
    machine.tune(MAX_MOVE_COUNT)
    if machine.compute_loss(machine.settings) > MAX_LOSS:
        machine.tune(1)
    return machine.trip_count, (start_cost - machine.compute_cost(machine.settings)) / (start_cost - min_cost)


def main():
    """Print one row of a Markdown table for each shape and knob count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("shapes", nargs="*", choices=list(LOSS_SHAPES))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for shape, knob_count in product(arguments.shapes or LOSS_SHAPES, KNOB_COUNTS):
        variants = product(NOISES, (False, True))
        trips, fractions = np.transpose(
            [tune_machine(shape, knob_count, *variant, arguments.seed) for variant in variants]
        )
        print(
            f"| {shape} | {knob_count} | {trips.min():.0f} to {trips.max():.0f} "
            f"| {100 * fractions.min():.0f} to {100 * fractions.max():.0f} % |",
            flush=True,
        )


if __name__ == "__main__":
    main()
