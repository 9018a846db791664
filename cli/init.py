"""The `init` command."""

import csv
from pathlib import Path
from typing import Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import DataOption


def init_config(
    data: DataOption,
    out: Annotated[Path, typer.Option(metavar="CONFIG", help="The YAML file to write.")],
    inputs: Annotated[
        str | None, typer.Option(metavar="A,B", help="The input columns. Optional for Xopt or Badger files.")
    ] = None,
    outputs: Annotated[str | None, typer.Option(metavar="C,D", help="The output columns, likewise.")] = None,
) -> None:
    """Write a commented starter config from a data file."""
    from beamtwin.config.load import parse_config
    from beamtwin.training.data.config_template import render_config_template
    from beamtwin.training.importing.file_source import read_files

    if out.exists():
        raise BeamtwinError(f"{out}: already exists; remove it, or choose another name")
    columns = _parse_column_list(inputs, "--inputs"), _parse_column_list(outputs, "--outputs")
    tables = [table for _, table in read_files(data, [*columns[0], *columns[1]])]
    text = render_config_template(out.stem, tables, *columns).encode()
    parse_config(text, out)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(text)
    data_options = " ".join(f"--data {file}" for file in data)
    print(f"Wrote {out}. Next: beamtwin train {out} {data_options} --out {out.parent / 'model'}")


def _parse_column_list(text: str | None, option: str) -> list[str]:
    """Split the comma-separated `text` of `option` into names. A name that contains a comma must be double-quoted."""
    if text is None:
        return []
    names = [name.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for name in row]
    if not any(names):
        raise BeamtwinError(f"{option}: name at least one column")
    return list(filter(None, names))
