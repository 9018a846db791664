"""A synthetic machine with array variables: a laser spot image and a lens determine a beam profile and its width."""

import numpy as np
from array_faults import add_noise

from beamtwin.config.load import load_config
from beamtwin.training.data.dataset import load_training_data
from beamtwin.training.fitting.train import train_model

CONFIG = """
inputs:
  lens: {range: [0, 1], default: 0.5}
  laser: {shape: [12, 20], column: Camera, readback: "pva://CAM:IMAGE"}
outputs:
  width: {}
  profile: {shape: 40}
"""


def generate_table(row_count, seed):
    """Return `row_count` random rows by column name, with images [rows, 12, 20] and profiles [rows, 40]."""
    rng = np.random.default_rng(seed)
    lens, size, center, gain = rng.uniform([0, 2, 8, 1], [1, 4, 11, 100], (row_count, 4)).T
    y, x = np.indices((12, 20))
    laser = np.exp(-((y - 6) ** 2 + (x - center[:, None, None]) ** 2) / (2 * size[:, None, None] ** 2))
    width = size * (1 + lens)
    profile = np.exp(-(((np.arange(40) - 2 * center[:, None]) / width[:, None]) ** 2) / 2)
    return {"lens": lens, "Camera": gain[:, None, None] * laser, "width": width, "profile": profile}


def train_spot_model(directory, row_count, noise_level):
    """Train and save the model of `directory`/own.yaml, on frames with noise of `noise_level` times their peak."""
    (directory / "own.yaml").write_text(f"{CONFIG}metrics: {{port: 0}}\n")
    config = load_config(directory / "own.yaml")
    table = generate_table(row_count, 0)
    table["Camera"] = add_noise(table["Camera"], noise_level, np.random.default_rng(0))
    np.savez(directory / "rows.npz", **table)
    model = train_model(config, load_training_data([directory / "rows.npz"], config), "quick")
    model.save(config.model)
    return model
