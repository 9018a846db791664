"""The `import` command."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ConfigArgument, StateOption
from .progress import show_progress

log = logging.getLogger(__name__)


def import_data(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(metavar="FILE.parquet", help="The table to write.")],
    files: Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="The same as --data.")] = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A Phoebus export, archiver reply, Xopt or Badger file, or table."),
    ] = None,
    archiver: Annotated[str | None, typer.Option(metavar="URL", help="An EPICS Archiver Appliance.")] = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="Such as 2026-01-05T08:00; local, unless it has a zone."),
    ] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="By default, now.")] = None,
    timeout: Annotated[
        float,
        typer.Option(min=0.01, max=3600, metavar="S", help="Idle timeout in seconds before a request is retried."),
    ] = 60,
    recorded: Annotated[bool, typer.Option("--recorded", help="Include the agent's observations.")] = False,
    state: StateOption = None,
) -> None:
    """Import archiver data, files or the agent's observations into one table, and report dropped rows."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config, state)

    from beamtwin.training.archiver.client import FetchLimits
    from beamtwin.training.archiver.source import ArchiverSource, parse_time_range
    from beamtwin.training.data.observations import load_observation_chunk
    from beamtwin.training.importing.file_source import read_file_batches
    from beamtwin.training.importing.output_table import RowBatch, check_output_path, write_import_table
    from beamtwin.training.importing.plan import build_plan_from_config

    paths = [*(files or ()), *(data or ())]
    if not (paths or archiver or recorded):
        raise BeamtwinError("specify files to import, --recorded, or --archiver URL --from TIME --to TIME")
    if bool(archiver) != bool(start) or (end and not archiver):
        raise BeamtwinError("--archiver requires --from; --from and --to apply only to --archiver")
    if machine_config.array_inputs:
        raise BeamtwinError(
            f"{machine_config.file}: the table supports only scalars, but an input is an array; use HDF5"
        )
    check_output_path(out, paths)
    plan = build_plan_from_config(machine_config)
    sources: list[Iterable[RowBatch]] = [read_file_batches(paths, plan)]
    if recorded:
        sources.append([load_observation_chunk(machine_config)])
    with ExitStack() as exit_stack:
        if archiver and start:
            span = parse_time_range(start, end)
            if not plan.condition_pvs:
                log.warning(
                    "%s: has no `permits` or `valid_when` to indicate when the beam was off", machine_config.file
                )
            sources.append(
                ArchiverSource(
                    archiver, plan, span, FetchLimits(timeout), exit_stack.enter_context(show_progress("Fetching", 1))
                )
            )
        summary = write_import_table(sources, plan.variables, out)
    print(f"Wrote {out}. {summary}")
