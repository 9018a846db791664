"""The toy machine as simulated records, for a `SimulatedTwin`."""

import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import toy_machine
from simulated_twin import SimulatedRecords, start_twin

DEFAULT_CHANGES = {"safety.settle": None}


class SimulatedToy:
    """The toy machine's truth. Assign to its attributes to change the machine.

    `compute_spot(a, b)` is the true spot, and `read_spot(spot)` the diagnostic's noise-free reading of it. `spot_noise`
    is in mm, and `readback_noise` is a fraction of each knob's range. `correlation_seconds` applies to `spot_noise`.
    """

    def __init__(self, seed=0, **attributes):
        self.compute_spot = toy_machine.compute_spot
        self.read_spot = float
        self.spot_noise = 0.0
        self.readback_noise = 0.0
        self.correlation_seconds = 0.0
        vars(self).update(attributes)
        self._rng = np.random.default_rng(seed)
        self._noise_state = 0.0
        self._noise_time = 0.0
        values = {f"TOY:{knob.upper()}:SP": value for knob, value in toy_machine.START_SETTINGS.items()}
        sources = {
            "TOY:A:RB": partial(self._sample_readback, "A", 2.0),
            "TOY:B:RB": partial(self._sample_readback, "B", 10.0),
            "TOY:SPOT": self._sample_spot,
            "TOY:LOSS": lambda: 0.0,
        }
        self.records = SimulatedRecords(values | {"TOY:SOURCE": 10.0, "TOY:PERMIT": 1.0}, sources)

    @property
    def true_spot(self):
        return self.compute_spot(self.records.values["TOY:A:SP"], self.records.values["TOY:B:SP"])

    def write_setpoints(self, **settings):
        """Put `settings`, by knob, as another client would."""
        for knob, value in settings.items():
            self.records.process_record(f"TOY:{knob.upper()}:SP", float(value))

    def _sample_readback(self, knob, span):
        return self.records.values[f"TOY:{knob}:SP"] + self.readback_noise * span * self._rng.standard_normal()

    def _sample_spot(self):
        elapsed = time.monotonic() - self._noise_time
        self._noise_time += elapsed
        correlation = np.exp(-elapsed / self.correlation_seconds) if self.correlation_seconds else 0.0
        self._noise_state = correlation * self._noise_state + np.sqrt(1 - correlation**2) * self._rng.standard_normal()
        return float(self.read_spot(self.true_spot) + self.spot_noise * self._noise_state)


@contextmanager
def start_toy_twin(model, toy, changes=()):
    """Yield a `SimulatedTwin` of `model` on the machine `toy`, with `changes` to the toy machine's config."""
    with start_twin(toy_machine.create_config(DEFAULT_CHANGES | dict(changes)), model, toy.records) as twin:
        yield twin
