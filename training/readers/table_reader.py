"""The entry point for reading table files, which detects the format and dispatches to its reader."""

from __future__ import annotations

import io
import os
from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO

from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.registry import JSON_READERS

from .archiver_replies import parse_reply
from .array_files import read_hdf5, read_npz
from .csv_text import decode_utf8, read_csv_text
from .excel import is_workbook, read_workbook
from .json_loader import JSON_START_PATTERN, load_json
from .optimizer_logs import DUMP_KEY_PATTERN, read_optimizer_log
from .parquet import PARQUET_MAGIC, read_parquet
from .phoebus import is_phoebus_export, read_phoebus_export
from .series import TimeSeriesTable
from .yaml_loader import load_untyped_yaml

MAX_BYTES = 4 * 2**30
MAX_TEXT_BYTES = 2**30
MAX_ROWS = 200_000_000
HDF5_MAGIC = b"\x89HDF"
ZIP_MAGIC = b"PK\x03\x04"


def read_table(file: Path, requested: Collection[str] = (), label: str | None = None) -> TableColumns:
    """Read `file` in any supported format. Only the columns that are accessed must be numeric.

    Of several sheets or steps, those with a `requested` column are read. `label` names the runs.
    """
    table = _read_by_format(file, requested, label or file.name)
    if not table.row_count and not isinstance(table, TimeSeriesTable):  # other files may add samples to a series
        raise BeamtwinError(f"{file}: the table has no rows")
    if table.row_count > MAX_ROWS:
        raise BeamtwinError(f"{file}: exceeds the limit of {MAX_ROWS:,} rows")
    return table


def _read_by_format(file: Path, requested: Collection[str], label: str) -> TableColumns:
    if not file.exists():
        raise BeamtwinError(f"{file}: no such file")
    source = str(file)
    suffix = file.suffix.lower()
    with file.open("rb") as stream:
        content = stream.peek()[: len(HDF5_MAGIC)]
        if content == HDF5_MAGIC and file.is_file():  # read lazily: it may be larger than memory
            return read_hdf5(file, file)
        limit = MAX_BYTES if content in (PARQUET_MAGIC, ZIP_MAGIC, HDF5_MAGIC) else MAX_TEXT_BYTES
        content = _read_with_limit(source, stream, limit)
    if is_workbook(content):
        return read_workbook(source, label, content, requested)
    if content.startswith(ZIP_MAGIC):
        return read_npz(file, content)
    if content.startswith(HDF5_MAGIC):
        return read_hdf5(file, io.BytesIO(content))
    if content.startswith(PARQUET_MAGIC) and (content.endswith(PARQUET_MAGIC) or suffix == ".parquet"):
        return read_parquet(source, content)
    if suffix in (".yaml", ".yml") or DUMP_KEY_PATTERN.search(content, 0, 1 << 20):
        return read_optimizer_log(source, label, load_untyped_yaml(source, content), requested)
    if JSON_START_PATTERN.match(content) or suffix == ".json":
        return _read_json_table(source, label, load_json(source, content), requested)
    text = decode_utf8(source, content)
    return read_phoebus_export(source, text) if is_phoebus_export(text) else read_csv_text(source, text)


def _read_json_table(source: str, label: str, document: object, requested: Collection[str]) -> TableColumns:
    if isinstance(document, list):
        return TimeSeriesTable(source, parse_reply(source, document))
    if isinstance(document, dict):
        if document.keys() & {"data", "task_handlers"}:
            return read_optimizer_log(source, label, document, requested)
        for key, reader in JSON_READERS.items():
            if key in document:
                table: TableColumns = resolve_name(reader.target)(source, document)
                return table
    layouts = " or ".join(reader.layout for reader in JSON_READERS.values())
    raise BeamtwinError(f"{source}: expected a JSON table of the form {layouts}")


def _read_with_limit(source: str, stream: BinaryIO, max_bytes: int) -> bytes:
    """Read all of `stream`, or raise beyond `max_bytes`. The size of a pipe is known only as it is read."""
    blocks = list[bytes]()
    size = 0
    reported_size = os.fstat(stream.fileno()).st_size
    while max(size, reported_size) <= max_bytes:
        if not (block := stream.read(max(reported_size, 1 << 26))):
            return b"".join(blocks)
        blocks.append(block)
        size += len(block)
    raise BeamtwinError(f"{source}: exceeds the limit of {max_bytes // 2**30} GiB for this format; split it")
