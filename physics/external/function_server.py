"""The subprocess that calls a user's function once per row, so that a crash or hang loses only that row.

The first request is the entry point's name, and each later one is (seed, output names). A response is None or a
error message. Responses are plain data, because the parent must not import a user's modules.
"""

import inspect
import json
import os
import random
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from beamtwin.config.entry_points import load_entry_point
from beamtwin.config.errors import BeamtwinError
from beamtwin.osutil.child_process import Channel

ENTRY_POINT_GROUP = "beamtwin.trackers"
INPUTS_FILE = "inputs.json"
OUTPUTS_FILE = "outputs.json"


def serve_requests(channel: Channel) -> None:
    """Load the entry point that the first request on `channel` names, and call it for each later request."""
    directory = Path.cwd()
    name = channel.receive()
    try:
        function = load_entry_point(ENTRY_POINT_GROUP, name)
        if not callable(function):
            raise BeamtwinError(f"the entry point '{name}' is a {type(function).__name__}, not a function")
    except BeamtwinError as error:
        channel.send(str(error))
        return
    error_message = None
    while True:
        sys.stdout.flush()  # the parent reads the log after a response
        channel.send(error_message)
        seed, output_names = channel.receive()
        error_message = _call_function(function, directory, seed, output_names)


def _call_function(
    function: Callable[..., Any], directory: Path, seed: int, output_names: Collection[str]
) -> str | None:
    """Run `function` on the inputs file in `directory` and write the outputs file. Return an error message or None."""
    os.chdir(directory)  # the directory is recreated for each row
    random.seed(seed)
    import numpy as np

    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    try:
        options = {"seed": seed} if "seed" in inspect.signature(function).parameters else {}
    except ValueError:  # a compiled function may have no signature
        options = {}
    try:
        result = function(json.loads((directory / INPUTS_FILE).read_bytes()), **options)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = "" if frame.filename == __file__ else f" ({Path(frame.filename).name}, line {frame.lineno})"
        return f"{type(error).__name__}: {error}{location}"
    if not hasattr(result, "items"):
        return f"the function returned a {type(result).__name__}, not a mapping of outputs"
    outputs = {str(name): value if name in output_names else None for name, value in result.items()}
    (directory / OUTPUTS_FILE).write_text(json.dumps(outputs, default=_to_json_value))
    return None


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
