"""Compare the RFQ tracker with PARMTEQM. With --fit, also refit the four unknown conditions of the paper's runs.

BEAMTWIN_REFERENCE_DATA names the directory of the reference data.
"""

import sys

import numpy as np
import pandas as pd
from common import get_reference_directory
from parmteqm_reference import OUTPUTS, RUN_2017, compute_errors_percent, read_predicted_designs, track_designs
from scipy.optimize import least_squares

from beamtwin.builtin.rfq.physics.design_tracker import SimulationConditions
from beamtwin.builtin.rfq.physics.parmteqm_tracker import create_tracker
from beamtwin.physics.tracker import track

NETWORK_ERRORS_PERCENT = np.array([1.5, 1.8, 1.3, 6.9, 4.8, 4.8])  # Of the authors' predictions.
REFERENCE_DIRECTORY = get_reference_directory("PARMTEQM's results in rfq/")


def fit_conditions(tip_radius):
    """Fit the four unknown conditions to the authors' predictions by robust least squares, at a fixed `tip_radius`."""
    designs = read_predicted_designs(REFERENCE_DIRECTORY, "fit")
    initial_values = np.array([8.0, 0.018, 0.011, 75.0])

    def compute_residuals(scales):
        errors = compute_errors_percent(SimulationConditions(*(scales * initial_values), tip_radius), designs, 2048)
        return (errors / NETWORK_ERRORS_PERCENT).fillna(0).to_numpy().ravel()

    solution = least_squares(compute_residuals, np.ones(4), diff_step=0.04, loss="soft_l1", xtol=2e-3, max_nfev=8)
    return SimulationConditions(*(solution.x * initial_values).tolist(), tip_radius)


def print_errors(conditions):
    """Print the tracker's mean errors under `conditions` on the held-out designs."""
    print(f"\n{conditions}\nMean error in % against the authors' predictions, on the half that was not fitted")
    for label, is_long in (("under 180 cm", False), ("longer", True)):
        errors = compute_errors_percent(conditions, read_predicted_designs(REFERENCE_DIRECTORY, "test", is_long), 8192)
        print(f"  {label}, {len(errors)} designs:", errors.abs().mean().round(2).to_dict())


def main():
    """Run the benchmark and print its results."""
    pd.set_option("display.width", 160, "display.precision", 5, "display.max_columns", 20)
    tracked_outputs = track(create_tracker(REFERENCE_DIRECTORY / "rfq/parmteqm_run.txt"), {}, 0, particles=40_000)
    print(pd.DataFrame({"PARMTEQM, 2017": RUN_2017, "ours": {name: tracked_outputs[name][0] for name in RUN_2017}}).T)
    rows = pd.read_csv(REFERENCE_DIRECTORY / "rfq/parmteqm_rows.csv")
    tables = {"PARMTEQM": rows, "ours": track_designs(SimulationConditions(), rows, 40_000)}
    print(pd.concat(tables)[[*OUTPUTS, "cells"]].swaplevel().sort_index())
    print_errors(SimulationConditions())
    if "--fit" in sys.argv:
        for tip_radius in (0.75, 1.0):
            print_errors(fit_conditions(tip_radius))


if __name__ == "__main__":
    main()
