"""Predict each next reading of measured LCLS tuning runs, with a model trained on the previous runs.

The runs are Badger archives from SLAC-ML/agentic-runs (BSD-3-Clause).
"""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from common import get_reference_directory
from tuning_agent import OfflineTuner

from beamtwin.config.load import parse_config
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.fitting.train import train_model
from beamtwin.training.readers.table_reader import read_table
from beamtwin.training.readers.vocs import Vocs

QUADS = [f"QUAD:LTUH:{number}:BCTRL" for number in (620, 640, 660, 680)]
INTENSITY = "pulse_intensity_p80"  # mJ
REFIT_INTERVAL = 5  # readings between fits of the plain Gaussian process's hyperparameters


def read_runs():
    """Return the runs that moved the four matching quadrupoles, oldest first, and their widest limits [4, 2]."""
    runs = []
    domains = []
    for path in sorted(get_reference_directory("Badger's archives in runs/badger/").glob("runs/badger/*.yaml")):
        archive = read_table(path)
        vocs = Vocs()
        archive.merge_vocs_into(vocs)
        if list(vocs.ranges) == QUADS:
            run = pd.DataFrame({name: archive.read_numbers(name) for name in (*QUADS, INTENSITY, "timestamp")})
            runs.append(run.sort_values("timestamp"))
            domains.append(list(vocs.ranges.values()))
    return runs, np.column_stack([np.min(domains, axis=(0, 2)), np.max(domains, axis=(0, 2))])


def build_config(limits):
    """Return a config whose quadrupoles have `limits` [4, 2]."""
    inputs = {
        quad: {"range": bounds, "setpoint": quad, "tune": {"limits": bounds, "max_step": 1, "ramp_rate": 1}}
        for quad, bounds in zip(QUADS, limits.tolist(), strict=True)
    }
    text = yaml.safe_dump({"inputs": inputs, "outputs": {INTENSITY: {"measured": "GDET"}}})
    return parse_config(text.encode(), Path("lcls.yaml"))


def predict_with_beamtwin(config, model, run):
    """Return the mean and sigma of each reading of `run` after the first, predicted from the previous readings."""
    tuner = OfflineTuner(config, model)
    predictions = []
    for index, (_, row) in enumerate(run.iterrows()):
        if index:
            predictions.append(np.ravel(tuner.predictor.predict_observation(tuner.build_row(row))[0]))
        tuner.observe(row, {INTENSITY: row[INTENSITY]}, row["timestamp"])
    return np.transpose(predictions)


def predict_with_gaussian_process(previous_runs, run, limits):
    """Return each reading of `run` after the first, predicted from `previous_runs` and the previous readings."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    table = pd.concat([*previous_runs, run])
    predictions = []
    points = (table[QUADS].to_numpy() - limits[:, 0]) / np.ptp(limits)
    signal_kernel = kernels.ConstantKernel() * kernels.RBF([0.2] * 4, (0.02, 10))
    initial_kernel = signal_kernel + kernels.WhiteKernel(0.1, (1e-3, 10))
    kernel = initial_kernel
    for index, training_count in enumerate(range(len(table) - len(run) + 1, len(table))):
        should_refit = index % REFIT_INTERVAL == 0
        regressor = GaussianProcessRegressor(
            initial_kernel if should_refit else kernel,
            normalize_y=True,
            optimizer="fmin_l_bfgs_b" if should_refit else None,
        )
        with warnings.catch_warnings(action="ignore"):
            kernel = regressor.fit(points[:training_count], table[INTENSITY].iloc[:training_count]).kernel_
        predictions.append(regressor.predict(points[training_count : training_count + 1])[0])
    return np.array(predictions)


def replay_runs():
    """Return each method's rms and median error in mJ, the coverage of the 95 % interval, and the reading count."""
    runs, limits = read_runs()
    config = build_config(limits)
    errors = {}
    is_covered = []
    for index, run in enumerate(runs[1:], 1):
        previous = pd.concat(runs[:index])
        readings = run[INTENSITY].to_numpy()
        model = train_model(
            config, Dataset(previous[QUADS].to_numpy(), previous[[INTENSITY]].to_numpy(), ()), "default"
        )
        mean, sigma = predict_with_beamtwin(config, model, run)
        is_covered += list(np.abs(mean - readings[1:]) < 1.96 * sigma)
        for method, predicted in {
            "beamtwin": mean,
            "beamtwin with no model": predict_with_beamtwin(config, None, run)[0],
            "the bare model": model.predict_rows(run[QUADS].to_numpy(copy=True))[0][1:, 0],
            "a Gaussian process on all runs so far": predict_with_gaussian_process(runs[:index], run, limits),
            "a Gaussian process on this run": predict_with_gaussian_process([], run, limits),
            "repeating the last reading": readings[:-1],
        }.items():
            errors.setdefault(method, []).extend(predicted - readings[1:])
    statistics = {
        method: (np.sqrt(np.mean(np.square(residuals))), np.median(np.abs(residuals)))
        for method, residuals in errors.items()
    }
    return statistics, np.mean(is_covered), len(is_covered)
