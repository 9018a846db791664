"""A small machine with a known optimum: its config, its training data, and the databases of two C IOCs."""

import copy
from pathlib import Path

import numpy as np
import yaml
from epics_harness import wait_until

from beamtwin.config.load import parse_config
from beamtwin.training.data.dataset import Dataset

START_SETTINGS = {"a": -0.6, "b": 2.0}
OPTIMAL_SETTINGS = {"a": 0.3, "b": 6.0}

CONFIG = {
    "name": "toy",
    "inputs": {
        "a": {
            "units": "A",
            "range": [-1, 1],
            "setpoint": "TOY:A:SP",
            "readback": "TOY:A:RB",
            "tune": {"limits": [-0.9, 0.9], "max_step": 0.5, "ramp_rate": 0.5, "timeout": 0.5},
        },
        "b": {
            "range": [0, 10],
            "setpoint": "TOY:B:SP",
            "readback": "TOY:B:RB",
            "tune": {"limits": [0, 9], "max_step": 2, "ramp_rate": 4, "timeout": 0.5},
        },
        "source": {"units": "mA", "range": [8, 12], "readback": "TOY:SOURCE"},
    },
    "outputs": {
        "spot": {"units": "mm", "measured": "TOY:SPOT"},
        "halo": {},
        "loss": {"measured": "TOY:LOSS", "model": False},
    },
    "objectives": {"spot": "minimize"},
    "constraints": {"loss": {"max": 1}},
    "safety": {"operators": [{"host": "127.0.0.1"}], "permits": {"TOY:PERMIT": 1}, "settle": 0.05},
    "metrics": {"port": 0},
}

# A readback follows its setpoint unless STUCK is 1. LOSS = LOSS:BASE + LOSS:SLOPE * b.
DATABASE = """
record(ai, "TOY:SOURCE") { field(VAL, 10) field(PINI, YES) }
record(calc, "TOY:SPOT") {
    field(INPA, "TOY:A:RB CP") field(INPB, "TOY:B:RB CP") field(INPC, "TOY:SOURCE CP")
    field(CALC, "(1+(A-0.3)**2+((B-6)/5)**2)*C/10")
}
record(ao, "TOY:LOSS:BASE") { field(PINI, YES) field(VAL, 0) field(FLNK, "TOY:LOSS") }
record(ao, "TOY:LOSS:SLOPE") { field(PINI, YES) field(VAL, 0) field(FLNK, "TOY:LOSS") }
record(calc, "TOY:LOSS") {
    field(INPA, "TOY:LOSS:BASE") field(INPB, "TOY:LOSS:SLOPE") field(INPC, "TOY:B:RB CP") field(CALC, "A+B*C")
    field(INPD, "TOY:A:RB CP")
}
""" + "".join(
    f"""
record(ao, "TOY:{knob}:SP") {{
    field(VAL, {start}) field(DRVL, {low}) field(DRVH, {high}) field(PINI, YES) field(FLNK, "TOY:{knob}:RB")
}}
record(bo, "TOY:{knob}:STUCK") {{ field(VAL, 0) field(PINI, YES) field(FLNK, "TOY:{knob}:RB") }}
record(calc, "TOY:{knob}:RB") {{
    field(INPA, "TOY:{knob}:SP") field(INPB, "TOY:{knob}:STUCK") field(CALC, "B?VAL:A")
}}
"""
    for knob, start, low, high in (("A", START_SETTINGS["a"], -1, 1), ("B", START_SETTINGS["b"], 0, 10))
)
PERMIT_DATABASE = 'record(bo, "TOY:PERMIT") { field(VAL, 1) field(PINI, YES) field(ZNAM, Off) field(ONAM, On) }'


def compute_spot(a, b, source=10.0):
    """Return the true spot size in mm."""
    return (1 + (a - 0.3) ** 2 + ((b - 6) / 5) ** 2) * source / 10


def generate_table(row_count, seed):
    """Return `row_count` uniformly sampled rows of inputs and true outputs, by column name."""
    a, b, source = np.random.default_rng(seed).uniform([-1, 0, 8], [1, 10, 12], (row_count, 3)).T
    return {"a": a, "b": b, "source": source, "spot": compute_spot(a, b, source), "halo": a + b / 10}


def format_config(changes=()):
    """Return the config as YAML. `changes` maps dotted keys to values, and a value of None removes the key."""
    content = copy.deepcopy(CONFIG)
    for key, value in dict(changes).items():
        *parents, leaf_key = key.split(".")
        section = content
        for parent in parents:
            section = section.setdefault(parent, {})
        if value is None:
            del section[leaf_key]
        else:
            section[leaf_key] = value
    return yaml.safe_dump(content, sort_keys=False)


def create_config(changes=()):
    """Return the parsed config, with `changes` as in `format_config`."""
    return parse_config(format_config(changes).encode(), Path("toy.yaml"))


def write_config(directory, model_directory, changes=()):
    """Write the config, with `model_directory` and `changes`, to toy.yaml in `directory`. Return its path."""
    path = directory / "toy.yaml"
    path.write_text(format_config({"model": str(model_directory), **dict(changes)}))
    return path


def train_model(output_directory):
    """Train the toy machine's model, and save it to `output_directory`."""
    from beamtwin.training.fitting.train import train_model

    columns = np.column_stack(list(generate_table(2500, seed=0).values()))
    train_model(create_config(), Dataset(columns[:, :3], columns[:, 3:], ()), "quick").save(output_directory)


def start_iocs(harness):
    """Start the C IOCs "machine" and "permits"."""
    harness.start_soft_ioc(DATABASE)
    harness.start_soft_ioc(PERMIT_DATABASE, "permits")


def start_agent(harness, model_directory, changes=()):
    """Start an agent with the config that `write_config` writes, and wait for valid predictions."""
    harness.start_agent(write_config(harness.directory, model_directory, changes))
    harness.wait_for_value("TWIN:TRUST", "OK", "EXTRAPOLATING")


def start_ramp(harness):
    """Propose and accept, wait until knob `a` has moved by 0.04, and return the proposal's ID."""
    proposal_id = harness.propose()
    assert harness.put("TWIN:ACCEPT", proposal_id), harness.message
    wait_until(lambda: harness.get("TOY:A:SP") > START_SETTINGS["a"] + 0.04)
    return proposal_id
