"""The `demo` command."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from beamtwin.cli.arguments import ErrorsOption


def run_demo(
    config: Annotated[str, typer.Argument(metavar="[CONFIG]", help="A machine that has a tracker.")] = "rfq",
    errors: ErrorsOption = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="The console's port; 0 selects a free one.")
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open the console, if this is a terminal on a desktop.")] = True,
) -> None:
    """Run a detuned virtual machine, the agent and the console, on 127.0.0.1 only."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    from beamtwin.agent.startup import make_model_free_config, require_input_sources
    from beamtwin.storage.model_directory import check_model

    require_input_sources(machine_config)
    if machine_config.has_model:
        check_model(machine_config)
    else:
        make_model_free_config(machine_config)

    from beamtwin.ioc.common import run_until_signal

    from .services import serve_demo

    has_desktop = sys.stdout.isatty() and bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
    with tempfile.TemporaryDirectory(prefix="beamtwin-demo-") as state_directory:
        run_until_signal(serve_demo(machine_config, Path(state_directory), errors, port, browser and has_desktop))
