"""Record observations of the toy machine, and run the retraining commands on them."""

import numpy as np
import toy_machine
from typer.testing import CliRunner

from beamtwin import load_model
from beamtwin.cli.main import app
from beamtwin.config.load import load_config
from beamtwin.storage.model_store import ModelStore
from beamtwin.storage.observation_store import ObservationStore, StoredObservation, get_variable_definitions


class RetrainingHarness:
    """A toy config with a state directory. Calling it runs a command on that config and returns its standard output."""

    def __init__(self, directory, model, changes=()):
        self.directory = directory
        self.config_path = toy_machine.write_config(directory, model, changes)
        self.config = load_config(self.config_path)
        self.timestamp = 1.8e9
        self.config.state.mkdir(exist_ok=True)
        self.rng = np.random.default_rng(0)

    def sample_rows(self, region, count):
        """Return `count` uniform input rows in `region`, which is (lower bounds, upper bounds)."""
        return self.rng.uniform(*region, (count, 3))

    def record_observations(self, region, count, compute_spot, context=""):
        """Store `count` noisy observations of `compute_spot` in `region`."""
        observations = []
        for row in self.sample_rows(region, count):
            self.timestamp += 10
            values = dict(zip(self.config.inputs, row, strict=True))
            values["spot"] = compute_spot(*row) * self.rng.normal(1, 0.003)
            observations.append(
                StoredObservation(self.timestamp, context, get_variable_definitions(self.config), values)
            )
        ObservationStore(self.config.state).append_observations(*observations)

    def __call__(self, command, *arguments):
        argv = [command, str(self.config_path), *map(str, arguments)]
        if command == "retrain":
            argv += ["--recipe", "quick"]
        result = CliRunner().invoke(app, argv, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def load_stored_model(self, number):
        """Return the model `number` of the model store."""
        return load_model(ModelStore(self.config).get_directory(number))

    def compute_mean_error(self, model, region, compute_spot):
        """Return the mean absolute error of `model` against `compute_spot` in `region`."""
        rows = self.sample_rows(region, 300)
        return np.abs(model.predict_rows(rows)[0][:, 0] - compute_spot(*rows.T)).mean()
