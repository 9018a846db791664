"""Concatenate the sheets of a workbook, or the steps of a workflow, into one table."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import TableColumns, normalize_header

from .timestamps import parse_unix_times

log = logging.getLogger(__name__)


def select_tables(source: str, tables: Mapping[str, TableColumns], requested_headers: Collection[str]) -> list[str]:
    """Return the labels of the `tables` that have any of `requested_headers`, or all labels if none has."""
    names = set(map(normalize_header, requested_headers))
    matching = [label for label, table in tables.items() if names & set(map(normalize_header, table.headers))]
    selected = matching or list(tables)
    if len(tables) > 1:
        selected_text = ", ".join(f"{label} ({tables[label].row_count} rows)" for label in selected)
        skipped_text = ", ".join(label for label in tables if label not in selected)
        suffix = f"; no requested column is in {skipped_text}" if skipped_text else ""
        log.info("%s: read %s%s", source, selected_text, suffix)
    return selected


class StackedTable(TableColumns):
    """Tables concatenated by row, each with its label as `run`. A column that one lacks has missing values there."""

    def __init__(self, source: str, tables: Mapping[str, TableColumns]) -> None:
        self._tables = tables
        headers: dict[str, list[str]] = {}
        for table in tables.values():
            for header in [header for header in table.headers if normalize_header(header) not in headers]:
                headers.setdefault(normalize_header(header), []).append(header)
        headers.setdefault("run", ["run"])
        row_count = sum(table.row_count for table in tables.values())
        names = (header for spellings in headers.values() for header in spellings)
        super().__init__(source, names, row_count, self._read_numbers, read_cells=self._read_cells)

    def _read_numbers(self, name: str) -> FloatArray:
        columns = []
        for table in self._tables.values():
            header = table.find_header(name)
            columns.append(table.read_numbers(header) if header else np.full(table.row_count, np.nan))
        return np.concatenate(columns)

    def _read_cells(self, name: str) -> pa.ChunkedArray:
        chunks = []
        for label, table in self._tables.items():
            if (header := table.find_header(name)) and table.read_cells:
                cells = table.read_cells(header)
            else:
                cells = pa.repeat(label if name == "run" else "", table.row_count)
            if normalize_header(name) in ("time", "timestamp"):  # each table may use a different time format
                times = parse_unix_times(cells, f"{table.source}: column '{name}'")
                cells = pa.array(times, from_pandas=True)
            chunks += pa.chunked_array([cells]).chunks
        return pa.chunked_array(chunks)
