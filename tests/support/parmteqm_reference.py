"""PARMTEQM reference results, and the errors of the `rfq-design` tracker relative to them."""

import numpy as np
import pandas as pd

from beamtwin.builtin.rfq.physics.design import REFERENCE_DESIGN
from beamtwin.builtin.rfq.physics.design_tracker import create_design_tracker
from beamtwin.physics.tracker import track

OUTPUTS = ["transmission", "energy", "length", "emit_long", "emit_x", "emit_y"]

# The final values in parmteqm_run.txt, from DanielWinklehner/py_rfq_helper.
RUN_2017 = {
    "transmission": 97.27,
    "energy": 0.075034,
    "length": 132.313,
    "emit_long": 0.04256,
    "emit_x": 0.03342,
    "emit_y": 0.03771,
    "cells": 58,
}


def read_predicted_designs(reference_directory, subset, is_long=False):
    """Return the RFQNet authors' predictions with a transmission of at least 60 %. `subset` is "fit" or "test".

    The designs are shorter than 180 cm, or with `is_long` at least that long.
    """
    table = pd.read_csv(reference_directory / "rfq/rfqnet_predictions.csv")[{"fit": 0, "test": 1}[subset] :: 2]
    transmits = table.transmission_even + table.transmission_odd >= 2 * 60
    return table[transmits & ((table.length_even + table.length_odd >= 2 * 180) == is_long)]


def track_designs(conditions, designs, particle_count, seed=0):
    """Return a data frame of the tracker's outputs for each row of `designs`."""
    rows = {name: designs[name].to_numpy() for name in REFERENCE_DESIGN}
    return pd.DataFrame(track(create_design_tracker(conditions), rows, seed, particles=particle_count), designs.index)


def compute_errors_percent(conditions, designs, particle_count):
    """Return the tracker's errors in %, relative to the prediction for the parity of the tracker's cell count."""
    tracker_outputs = track_designs(conditions, designs, particle_count)
    even, odd = (designs[[f"{name}_{parity}" for name in OUTPUTS]].to_numpy() for parity in ("even", "odd"))
    return 100 * (tracker_outputs[OUTPUTS] / np.where(tracker_outputs[["cells"]] % 2, odd, even) - 1)
