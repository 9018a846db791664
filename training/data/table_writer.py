"""Output of tables to stdout or files, with checks against overwriting unrelated files."""

from __future__ import annotations

import csv
import io
import logging
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from beamtwin.config.errors import BeamtwinError
from beamtwin.osutil.atomic_write import ensure_writable_directory, stage_output
from beamtwin.storage.journal_export import escape_formula
from beamtwin.training.readers.array_files import write_hdf5, write_npz
from beamtwin.training.readers.array_stack import CompressedColumn
from beamtwin.training.readers.table_reader import read_table

log = logging.getLogger(__name__)

CSV_BATCH_ROWS = 16_384
WRITABLE_SUFFIXES = (".parquet", ".csv", ".h5", ".npz")
ARRAY_SUFFIXES = (".h5", ".npz")

Table = Mapping[str, NDArray[Any] | CompressedColumn]


def _convert_to_arrow(table: Table) -> pa.Table:
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in table.items()})


def _write_csv(table: Table, stream: BinaryIO) -> None:
    header = io.StringIO()
    csv.writer(header).writerow(map(escape_formula, table))
    stream.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
    columns = {
        name: np.array([escape_formula(str(cell)) for cell in cells]) if cells.dtype.kind in "OU" else cells
        for name, cells in table.items()
        if not isinstance(cells, CompressedColumn)
    }
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        for lines in executor.map(_encode_csv_batch, _convert_to_arrow(columns).to_batches(CSV_BATCH_ROWS)):
            stream.write(lines)


def _encode_csv_batch(rows: pa.RecordBatch) -> pa.Buffer:
    lines = pa.BufferOutputStream()
    pyarrow.csv.write_csv(rows, lines, pyarrow.csv.WriteOptions(include_header=False))
    return lines.getvalue()


def print_csv(table: Table) -> None:
    """Write `table` to stdout as CSV, with an empty cell for NaN."""
    _write_csv(table, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def write_or_print_table(table: Table, file: Path | None) -> None:
    """Write `table` to `file`, or print it as CSV if `file` is None."""
    if file:
        write_table(table, file)
    else:
        print_csv(table)


def check_output_target(file: Path | None, headers: list[str], arrays: Collection[str]) -> bool:
    """Check, before any long computation, that a table with `headers` and `arrays` can be written to `file`.

    Return whether the arrays will be written, which requires a `file`.
    """
    if file:
        check_replaceable(file, lambda existing: existing == [*headers, *arrays], with_arrays=bool(arrays))
    elif arrays:
        log.info("CSV cannot hold arrays such as %s; to write them, add --out FILE.h5", next(iter(arrays)))
    return bool(file and arrays)


def check_table_path(file: Path, with_arrays: bool = False) -> None:
    """Raise unless `file` has a supported suffix and a writable parent directory, which is created if needed."""
    suffixes = ARRAY_SUFFIXES if with_arrays else WRITABLE_SUFFIXES
    if file.suffix not in suffixes or file.is_dir():
        reason = ", because the table contains arrays" if with_arrays else ""
        raise BeamtwinError(f"{file}: expected a file name that ends in {', '.join(suffixes)}{reason}")
    ensure_writable_directory(file.parent)


def check_replaceable(
    file: Path,
    is_previous_output: Callable[[list[Any]], bool],
    sidecar_files: Iterable[Path] = (),
    with_arrays: bool = False,
) -> None:
    """Raise if writing `file` and its `sidecar_files` would overwrite anything but the command's previous output.

    `is_previous_output` decides that from the headers of the existing table.
    """
    check_table_path(file, with_arrays)
    if not (file.exists() and file.stat().st_size):
        for sidecar in filter(Path.exists, sidecar_files):
            raise BeamtwinError(f"{sidecar}: would be overwritten; move it, or choose another name")
    elif not is_previous_output(read_table(file).headers):
        raise BeamtwinError(f"{file}: contains a table with different columns; choose another name")


def write_table(table: Table, file: Path) -> None:
    """Write `table` to `file` atomically, in the format given by its suffix."""
    check_table_path(file)
    with stage_output(file) as staged_path:
        if file.suffix == ".parquet":
            pyarrow.parquet.write_table(_convert_to_arrow(table), staged_path, use_dictionary=False)
        elif file.suffix == ".h5":
            write_hdf5(table, staged_path)
        elif file.suffix == ".npz":
            write_npz(table, staged_path)
        else:
            with staged_path.open("wb") as stream:
                _write_csv(table, stream)
