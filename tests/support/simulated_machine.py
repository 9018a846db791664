"""Any configured machine as simulated records, for a `SimulatedTwin`."""

from functools import lru_cache, partial

import numpy as np
from simulated_twin import SimulatedRecords

from beamtwin.config.ranges import compute_initial_values


class SimulatedMachine:
    """The truth behind the PVs of `config`. `compute_outputs(inputs)` maps inputs to true outputs, both by name.

    Assign to `distortions[name]` a function from a healthy reading to the faulty one. `noise` is relative to each
    reading, and `readback_noise` to each input's tolerance.
    """

    def __init__(self, config, compute_outputs, start=(), noise=0.005, readback_noise=0.05, seed=0):
        self.config = config
        self.noise = noise
        self.readback_noise = readback_noise
        self.distortions = {}
        self.rng = np.random.default_rng(seed)
        self.initial_inputs = compute_initial_values(config.inputs) | dict(start)
        self.set_response(compute_outputs)
        values = dict.fromkeys(config.safety.permits, 1.0)
        sources = {}
        for name, spec in config.inputs.items():
            if spec.setpoint:
                values[spec.setpoint] = float(self.initial_inputs[name])
            if spec.readback:
                sources[spec.readback] = partial(self._sample_readback, name)
        for name, spec in config.outputs.items():
            if spec.measured:
                sources[spec.measured.pv] = partial(self._sample_reading, name)
        self.records = SimulatedRecords(values, sources)

    def set_response(self, compute_outputs):
        """Make `compute_outputs` the truth."""
        self._compute_outputs = lru_cache(1)(lambda items: compute_outputs(dict(items)))

    def get_input(self, name):
        """Return the true value of the input `name`."""
        return self.records.values.get(self.config.inputs[name].setpoint, self.initial_inputs[name])

    @property
    def true_outputs(self):
        return self._compute_outputs(tuple((name, self.get_input(name)) for name in self.config.inputs))

    def write_setpoints(self, **settings):
        """Put `settings`, by knob, as another client would."""
        for name, value in settings.items():
            self.records.process_record(self.config.inputs[name].setpoint, float(value))

    def _sample_readback(self, name):
        value = self.get_input(name)
        return float(self.rng.normal(value, self.readback_noise * self.config.inputs[name].get_tolerance(value)))

    def _sample_reading(self, name):
        reading = self.true_outputs[name] * self.rng.normal(1, self.noise)
        return float(self.distortions.get(name, float)(reading))
