"""Xopt baseline for the machine family, with beamtwin's model of each machine as the prior mean."""

import time
from functools import partial

import numpy as np
import pandas as pd
import torch
from machine_family import LINEAR_TARGET, READING_RATE_HZ
from tuning_peers import create_gp_constructor, use_xopt_defaults
from tuning_session import GOAL_SCORE

CONFIGURATIONS = {
    "ucb-2-fixed": {"beta": 2.0, "is_trainable": False},
    "ucb-0.1-fixed": {"beta": 0.1, "is_trainable": False},
    "ucb-0.1-fitted": {"beta": 0.1, "is_trainable": True},
    "ucb-0.5-fixed": {"beta": 0.5, "is_trainable": False},
    "ucb-0.5-fitted": {"beta": 0.5, "is_trainable": True},
    "ei-fixed": {"is_trainable": False},
}
BEST_CONFIGURATION = "ucb-0.1-fixed"  # Selected on the first 24 machines of seed 0.


def convert_to_merit(machine, objective):
    """Return what Xopt maximises, on a scale of about 100."""
    if machine.response.goal == "target":
        return -100 * abs(objective - LINEAR_TARGET)
    return -100 * objective if machine.response.goal == "minimize" else objective


def predict_merit(machine, model, points):
    """Return the merit [rows] that `model` predicts at `points` [rows, knobs] of the unit cube."""
    settings = torch.tensor(machine.ranges[:, 0]) + points * torch.tensor(machine.spans)
    return convert_to_merit(machine, model.forward(settings)[0][:, 0])


def create_generator(machine, model, names, configuration):
    """Return the Xopt generator that `configuration` describes, over the variables `names`."""
    from xopt import VOCS
    from xopt.generators.bayesian import ExpectedImprovementGenerator, UpperConfidenceBoundGenerator

    predict = partial(predict_merit, machine, model)
    options = {
        "vocs": VOCS(variables={name: [0.0, 1.0] for name in names}, objectives={"merit": "MAXIMIZE"}),
        "max_travel_distances": (machine.max_steps / machine.spans).tolist(),
        "gp_constructor": create_gp_constructor("merit", predict, configuration["is_trainable"]),
    }
    if "beta" in configuration:
        return UpperConfidenceBoundGenerator(beta=configuration["beta"], **options)
    return ExpectedImprovementGenerator(**options)


@use_xopt_defaults()
def run_xopt(machine, model, configuration, max_move_count):
    """Return the score after each move until the goal, and the CPU seconds of each step.

    Xopt gets the mean of all the objective's readings during each rest.
    """
    names = [f"x{index:02}" for index in range(len(machine.start))]
    generator = create_generator(machine, model, names, CONFIGURATIONS[configuration])
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    low = machine.ranges[:, 0]
    settings = machine.start
    scores = []
    step_seconds = []
    while len(scores) < max_move_count and max(scores, default=0) < GOAL_SCORE:
        outputs = machine.compute_outputs(settings)
        reading_count = round(machine.rest_seconds * READING_RATE_HZ)
        objective = np.mean([machine.sample_readings(outputs, rng)[0] for _ in range(reading_count)])
        row = dict(zip(names, (settings - low) / machine.spans, strict=True))
        generator.add_data(pd.DataFrame([row | {"merit": convert_to_merit(machine, objective)}]))
        start_time = time.process_time()
        suggestion = generator.generate(1)[0]
        step_seconds.append(time.process_time() - start_time)
        settings = low + np.array([suggestion[name] for name in names]) * machine.spans
        scores.append(float(machine.compute_score(settings)))
    return {"scores": scores, "step_seconds": step_seconds}
