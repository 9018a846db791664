"""Read Parquet files one column at a time."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError
from beamtwin.storage.format_versions import NewerFormatError, check_format_version

PARQUET_MAGIC = b"PAR1"
# Metadata key and entry. pandas preserves this key when it reads and rewrites a table.
PV_UNITS_MARKER = b"PANDAS_ATTRS", b'"beamtwin": "in PV units"'
IMPORT_FORMAT_KEY = b"beamtwin.import"


def check_import_format(source: object, metadata: Mapping[bytes, bytes]) -> None:
    """Raise if the Parquet `metadata` of `source` declares a newer import format than is supported."""
    version = metadata.get(IMPORT_FORMAT_KEY, b"")
    try:
        check_format_version("imported table", int(version) if version.isdigit() else None)
    except NewerFormatError as error:
        raise BeamtwinError(f"{source}: {error}") from error


def read_parquet(source: str, content: bytes) -> TableColumns:
    """Return the top-level columns of the Parquet `content` as a lazily decoded table."""
    try:
        parquet_file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        names = parquet_file.schema_arrow.names
        metadata = parquet_file.schema_arrow.metadata or {}
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BeamtwinError(f"{source}: damaged Parquet file ({error})") from error
    check_import_format(source, metadata)

    def read_cells(header: str) -> pa.ChunkedArray:
        try:
            column = parquet_file.read([header])[header]
            column.validate(full=True)
        except (pa.ArrowException, OSError, KeyError) as error:
            raise BeamtwinError(f"{source}: damaged Parquet file ({error})") from error
        if len(column) != parquet_file.metadata.num_rows:
            raise BeamtwinError(f"{source}: damaged Parquet file (column '{header}' is truncated)")
        return column

    def read_numbers(header: str) -> FloatArray:
        try:
            return np.asarray(read_cells(header).cast(pa.float64(), safe=False))
        except pa.ArrowException as error:
            raise BeamtwinError(f"{source}: column '{header}' does not hold numbers ({error})") from error

    table = TableColumns(source, names, max(parquet_file.metadata.num_rows, 0), read_numbers, read_cells=read_cells)
    table.in_pv_units = PV_UNITS_MARKER[1] in metadata.get(PV_UNITS_MARKER[0], b"")
    return table
