"""A user's simulator, installed as an entry point and as a command. Inputs `x` above 100 select failure modes."""

import json
import sys
from pathlib import Path

from beamtwin.config.load import parse_config

MODULE_SOURCE = """
import ctypes, json, os, random, subprocess, sys

def simulate(inputs, seed):
    x, scale = inputs["x"], float(open("deck.txt").read())
    with open(os.environ["SIMULATOR_CALLS"], "a") as calls:
        print(x, file=calls)
    assert not os.path.exists("marker"), "the scratch directory was not emptied"
    open("marker", "w").close()
    print("a log line on standard output")
    if x == 101 or 0.2 < x < float(os.environ.get("SIMULATOR_FAILS_BELOW", 0)):
        raise ValueError("the beam is lost")
    if x == 102:
        ctypes.string_at(0)
    if x == 103:
        sys.exit(3)
    if x == 104:
        return {"y": "********", "noise": 0}
    if x == 105:
        return {"Y": 1.0}
    if x >= 106:
        child = subprocess.Popen(["sleep", "600"])
        with open(os.environ["SIMULATOR_CALLS"] + ".hung", "a") as hung:
            print(os.getpid(), child.pid, file=hung)
        child.wait()
    return {"y": scale * x, "noise": random.random(), "profile": [x, 2 * x, 3 * x], "extra": "text"}

if __name__ == "__main__":
    random.seed(seed := int(os.environ["BEAMTWIN_SEED"]))
    json.dump(simulate(json.load(open("inputs.json")), seed), open("outputs.json", "w"))
"""
FUNCTION_TRACKER = {"name": "toy-linac", "files": ["deck.txt"]}
COMMAND_TRACKER = {"command": [sys.executable, "-S", "toy_linac.py"], "files": "deck.txt"}


def install_simulator(directory, monkeypatch):
    """Install the simulator in `directory`, and return the path of the file that logs `x` for each call."""
    (directory / "toy_linac.py").write_text(MODULE_SOURCE)
    (directory / "deck.txt").write_text("2")
    (directory / "broken_linac.py").write_text("import no_such_library")
    (dist_info := directory / "toy_linac-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-linac\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(
        "[beamtwin.trackers]\ntoy-linac = toy_linac:simulate\nbroken = broken_linac:simulate\n"
    )
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("SIMULATOR_CALLS", str(directory / "calls"))
    (directory / "calls").touch()
    return directory / "calls"


def create_config(directory, tracker, input_range=(0, 1), **extra_outputs):
    """Write a config that uses `tracker` into `directory`, and return it parsed."""
    content = {
        "tracker": tracker,
        "inputs": {"x": {"range": input_range}},
        "outputs": {"y": {}, "noise": {}} | extra_outputs,
    }
    (path := directory / "linac.yaml").write_text(json.dumps(content))
    return parse_config(path.read_bytes(), path)


def read_hung_pids(directory):
    """Return the PIDs of the hung simulator calls and of their children."""
    path = directory / "calls.hung"
    return path.read_text().split() if path.exists() else []


def is_running(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
