"""A synthetic machine for latency measurements. Every output increases with input 0, so a value identifies its put."""

from pathlib import Path

import numpy as np
import yaml

from beamtwin.config.load import load_config
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.fitting.train import train_model


def build_database(input_count):
    """Return an EPICS database of `input_count` setpoint records."""
    return "".join(f'record(ao, "IN:{index}") {{ field(VAL, 0.5) field(PINI, YES) }}\n' for index in range(input_count))


def list_prediction_pvs(output_count):
    """Return the agent's prediction PVs for a machine with `output_count` outputs."""
    return [f"TWIN:PRED:Y{index}" for index in range(output_count)]


def write_machine(directory, input_count, output_count, row_count=10_000):
    """Write a config and a model trained on `row_count` rows to `directory`, and return the config's path."""
    tune = {"tune": {"limits": [0, 1], "max_step": 0.2, "ramp_rate": 1}}
    raw_config = {
        "inputs": {
            f"x{index}": {"range": [0, 1], "setpoint": f"IN:{index}", **(tune if index else {})}
            for index in range(input_count)
        },
        "outputs": {f"y{index}": None for index in range(output_count)},
        "objectives": {"y0": "minimize"},
        "safety": {"operators": [{"host": "127.0.0.1"}]},
        "metrics": {"port": 0},
    }
    config_path = Path(directory, "follower.yaml")
    config_path.write_text(yaml.safe_dump(raw_config, sort_keys=False))
    train_follower_model(config_path, row_count)
    return config_path


def train_follower_model(config_path, row_count):
    """Train and save the model of the config at `config_path`, on `row_count` synthetic rows."""
    config = load_config(config_path)
    rng = np.random.default_rng(0)
    input_count = len(config.inputs)
    output_count = len(config.outputs)
    settings = rng.uniform(0, 1, (row_count, input_count))
    outputs = settings[:, :1] * np.arange(1, output_count + 1) + np.sin(3 * settings[:, 1:6]).sum(1, keepdims=True)
    train_model(config, Dataset(settings, outputs, ()), "quick").save(config.model)
