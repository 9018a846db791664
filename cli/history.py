"""The `history` command."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ConfigArgument, StateOption


class HistoryFormat(StrEnum):
    """The choices of `--format`."""

    lines = "lines"
    csv = "csv"
    json = "json"


class SnapshotTime(StrEnum):
    """The choices of `--snapshot`: the knob values before or after a proposal."""

    before = "before"
    after = "after"


def print_history(
    config: ConfigArgument,
    state: StateOption = None,
    proposal: Annotated[
        int | None, typer.Option(metavar="ID", help="Only this proposal, with each of its writes.")
    ] = None,
    output_format: Annotated[
        HistoryFormat, typer.Option("--format", help="csv and json include every write and detail.")
    ] = HistoryFormat.lines,
    snapshot: Annotated[
        SnapshotTime | None, typer.Option(help="Print the proposal's knobs as a Phoebus snapshot.")
    ] = None,
) -> None:
    """List or export the journal."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config, state)

    from beamtwin.storage import journal_export as export
    from beamtwin.storage.journal import read_journal
    from beamtwin.storage.journal_upgrade import label_unverified_starts

    include_writes = output_format != HistoryFormat.lines or proposal is not None
    entries = list(label_unverified_starts(read_journal(machine_config.state, proposal, include_writes)))
    if proposal is not None and not entries:
        raise BeamtwinError(f"the journal has no proposal {proposal}")
    if snapshot is None:
        writers = {
            HistoryFormat.lines: export.write_lines,
            HistoryFormat.csv: export.write_csv,
            HistoryFormat.json: export.write_json,
        }
        writers[output_format](entries, sys.stdout)
    elif proposal is None:
        raise BeamtwinError("--snapshot needs --proposal ID")
    else:
        print("\n".join(export.format_snapshot(machine_config, entries, proposal, snapshot.value)))
