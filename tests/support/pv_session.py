"""Tune a synthetic machine through real PVs, accepting every proposal."""

import os
import sys
import time
from pathlib import Path

import numpy as np
from machine_family import OBJECTIVE, write_config
from tuning_session import describe_move

SUPPORT_DIRECTORY = Path(__file__).parent


def start_machine_and_agent(harness, machine, is_trained=None):
    """Start an IOC and an agent for `machine`, and wait for valid predictions."""
    config_path = write_config(machine, harness.directory, is_trained=is_trained)
    harness.start_process(
        "machine", [sys.executable, SUPPORT_DIRECTORY / "family_ioc.py", machine.name], "machine", "Serving"
    )
    search_path = os.pathsep.join(map(str, (config_path.parent, SUPPORT_DIRECTORY)))
    harness.start_agent(config_path, environment={"PYTHONPATH": search_path})
    harness.wait_for_value("TWIN:TRUST", "OK", "EXTRAPOLATING")


def run_pv_session(harness, machine, max_move_count, rest_seconds):
    """Wait `rest_seconds`, propose and accept until NO_GAIN or `max_move_count`. Return a record of each move."""

    def read_setpoints():
        return np.array([float(harness.get(f"{name}:SP")) for name in machine.knobs])

    moves = []
    while len(moves) < max_move_count:
        time.sleep(rest_seconds)  # simulates the operator's delay, which sets how many observations the agent has
        assert harness.put("TWIN:PROPOSE", 1), harness.message
        if (state := harness.wait_for_outcome()) == "NO_GAIN":
            break
        assert state == "READY", harness.message
        start = read_setpoints()
        improvement_pv = f"TWIN:PROPOSAL:GAIN:{OBJECTIVE.upper()}"
        improvement = [float(harness.get(improvement_pv + suffix)) for suffix in ("", ":LOW", ":HIGH")]
        assert harness.put("TWIN:ACCEPT", int(harness.get("TWIN:PROPOSAL:ID"))), harness.message
        assert harness.wait_for_outcome() == "APPLIED", harness.message
        moves.append(describe_move(machine, start, read_setpoints(), improvement))
    return moves
