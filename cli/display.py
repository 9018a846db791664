"""The `display` command."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ConfigArgument, StateOption


def export_displays(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the .bob files.")],
    state: StateOption = None,
) -> None:
    """Write Phoebus displays for the agent's PVs."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config, state)

    from beamtwin.agent.startup import make_model_free_config
    from beamtwin.screens.phoebus.displays import MAIN_FILE_NAME, build_displays
    from beamtwin.screens.phoebus.writer import write_displays
    from beamtwin.storage.model_directory import read_manifest
    from beamtwin.storage.model_resolution import resolve_current_model

    machine_config = resolve_current_model(machine_config, required=False)
    ranges = {}
    served_config = machine_config
    if not machine_config.has_model:
        with suppress(BeamtwinError):  # the agent cannot start with this config until it has a model
            served_config = make_model_free_config(machine_config)
    elif not machine_config.untrained_source_key:
        ranges = {name: output.range for name, output in read_manifest(machine_config.model).outputs.items()}
    write_displays(out, documents := build_displays(served_config, ranges))
    print(f"Wrote {len(documents)} displays. Open {out / MAIN_FILE_NAME} in Phoebus.")
    if (served_config.outputs, served_config.array_outputs) != (machine_config.outputs, machine_config.array_outputs):
        print("With no model, only measured outputs are served and shown. Run this again once there is one.")
