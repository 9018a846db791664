"""A C IOC database and a config for `lebt-phase-space`. Tests and benchmarks put the entrance images."""

import numpy as np

from beamtwin.config.builtin import MACHINES_DIRECTORY
from beamtwin.config.load import load_config
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.physics.tracker import track

CONFIG = load_config("lebt-phase-space")
DETUNED_SETTINGS = {"q1": 6.0, "q2": -6.0, "q3": 5.0, "q4": -6.5, "q5": 5.0, "q6": -5.5}


def write_config(directory, extra_yaml=""):
    """Write the built-in config, with faster ramps and `extra_yaml`, into `directory`, and return its path."""
    text = (MACHINES_DIRECTORY / "lebt-phase-space.yaml").read_text().replace("ramp_rate: 1}", "ramp_rate: 4}")
    (directory / "own.yaml").write_text(f"{text}\nmetrics: {{port: 0}}\n{extra_yaml}\n")
    return directory / "own.yaml"


def build_database():
    """Return the IOC's records: a permit, the knobs at `DETUNED_SETTINGS`, and a waveform for each input image."""
    records = ['record(bo, "LEBT:PERMIT") { field(VAL, 1) field(PINI, YES) }']
    for name, value in DETUNED_SETTINGS.items():
        setpoint = CONFIG.inputs[name].setpoint
        readback = CONFIG.inputs[name].readback
        records.append(f'record(ao, "{setpoint}") {{ field(VAL, {value}) field(PINI, YES) field(FLNK, "{readback}") }}')
        records.append(f'record(ai, "{readback}") {{ field(INP, "{setpoint}") }}')
    for spec in CONFIG.array_inputs.values():
        records.append(f'record(waveform, "{spec.readback}") {{ field(FTVL, FLOAT) field(NELM, 2000) }}')
    return "\n".join(records)


def put_beam_images(harness, **inputs):
    """Track the beam that `inputs` describe, put its entrance images to the IOC, and return them by name."""
    rows = {name: np.array([value]) for name, value in inputs.items()}
    tracked = track(load_configured_tracker(CONFIG), rows, 0, arrays=CONFIG.array_inputs)
    for name, spec in CONFIG.array_inputs.items():
        assert harness.put(spec.readback, tracked[name].ravel().astype(float))
    return {name: tracked[name][0] for name in CONFIG.array_inputs}
