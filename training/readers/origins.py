"""The origin of each table row: its timestamp, run, context and source file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beamtwin.config.columns import TableColumns, VariableLike
from beamtwin.config.context_names import migrate_context_name
from beamtwin.config.errors import BeamtwinError

from .timestamps import combine_dates_and_times, parse_unix_times

TIME_HEADERS = ("timestamp", "datetime", "time", "date")  # the first that holds timestamps is used

ORIGIN_DTYPE = np.dtype([("time", np.float64), ("run", object), ("context", object), ("file", np.int32)])
"""Unix time in seconds or NaN, two labels that may be empty, and an index into `Dataset.files`."""


def read_origins(table: TableColumns, variables: Mapping[str, VariableLike], file_index: int = 0) -> NDArray[np.void]:
    """Return the origins [rows] of `table`. Columns that belong to `variables` are ignored, whatever their name."""
    variable_headers = [match[0] for name, spec in variables.items() if (match := table.find_column(name, spec))]
    origins = np.full(table.row_count, np.array((np.nan, "", "", file_index), ORIGIN_DTYPE))
    columns = {
        name: table.read_cells(header) if table.read_cells else pa.array(table.read_numbers(header), from_pandas=True)
        for name in (*TIME_HEADERS, "run", "context")
        if (header := table.find_header(name)) is not None and header not in variable_headers
    }
    if {"date", "time"} <= columns.keys():
        columns["time"] = combine_dates_and_times(columns["time"], columns["date"])
    for name, cells in columns.items():
        location = f"{table.source}: column '{table.find_header(name)}'"
        if name not in TIME_HEADERS:
            origins[name] = _decode_labels(cells, location, migrate_context_name if name == "context" else str)
        elif not np.isfinite(origins["time"]).any():
            origins["time"] = parse_unix_times(cells, location, allow_excel_dates=name.startswith("date"))
    return origins


def _decode_labels(cells: pa.Array | pa.ChunkedArray, location: str, convert: Callable[[str], str]) -> NDArray[Any]:
    """Return `convert` of each of `cells`, as an object array in which equal labels share one string object."""
    try:
        text = cells.cast(pa.large_string()).fill_null("")
    except pa.ArrowException as error:
        raise BeamtwinError(f"{location}: expected text or numbers ({error})") from error
    encoded = pa.chunked_array([text]).combine_chunks().dictionary_encode()
    labels: NDArray[Any] = np.array(list(map(convert, encoded.dictionary.to_pylist())), object)
    return labels[np.asarray(encoded.indices)]
