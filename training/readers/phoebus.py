"""Read Phoebus Data Browser exports, which have one table for all PVs or one block per PV."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamtwin.config.columns import MISSING_VALUE_TOKENS
from beamtwin.config.errors import BeamtwinError

from .csv_text import CsvBody, CsvLayout, split_rows
from .series import DISCONNECTED, SampleSeries, Seconds, TimeSeriesTable, build_series
from .timestamps import parse_unix_times

log = logging.getLogger(__name__)

HEADER_PATTERN = re.compile(
    r'^[ "]*# *Time[ "]*([\t;,])(?:[^\t;,\n]* )?[ "]*Value[ "]*(?:\1.*)?(?:\n|\Z)',
    re.MULTILINE | re.IGNORECASE,
)
CHANNEL_PATTERN = re.compile(r'^[ "]*# *Channel *: *([^\s;,"]+)', re.MULTILINE | re.IGNORECASE)
VALUE_HEADER_PATTERN = re.compile(r"(?:(.*\S)\s+)?value", re.IGNORECASE)
# Also matches malformed numbers. Only an array has a space after a comma.
NUMERIC_PATTERN = r"^[-+\x{2212}]?((\p{Nd}\p{Zs}?|[.,'\x{ff0e}])+([eE][-+]?[0-9]+)?|(?i:inf(inity)?))$"
DISCONNECTED_LABELS = ("disconnected", "archive_off", "archive_disabled")  # written instead of a value
ENUM_PATTERN = r"^.* \(([0-9]+)\)$"  # the label, then the index that the agent reads
INVALID_SEVERITIES = ("INVALID", "UNDEFINED")
HEADER_SEARCH_CHARACTERS = 1 << 20


def is_phoebus_export(text: str) -> bool:
    """Return whether `text` has the header of a Data Browser export near its start."""
    return bool(HEADER_PATTERN.search(_normalize_newlines(text[:HEADER_SEARCH_CHARACTERS])))


def read_phoebus_export(source: str, text: str) -> TimeSeriesTable:
    """Parse the Data Browser export `text` into a time series per PV. `source` names it in messages."""
    blocks = list(_parse_blocks(source, _normalize_newlines(text)))
    return TimeSeriesTable(source, [(pv, series) for pv, series, _ in blocks], [times for *_, times in blocks])


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_blocks(source: str, text: str) -> Iterator[tuple[str, SampleSeries, Seconds]]:
    """Yield each PV, its samples, and the times of all rows of its table."""
    headers = list(HEADER_PATTERN.finditer(text))
    ends = [header.start() for header in headers[1:]] + [len(text)]
    start = 0
    line_count = 0
    for header, end in zip(headers, ends, strict=True):
        channels = CHANNEL_PATTERN.findall(text, start, header.start())
        line_count += text.count("\n", start, header.end())
        start = header.end()
        names = next(split_rows([header[0]], header[1]), (0, ["Time"]))[1]
        body = CsvBody(source, text[start:end] + "\n", CsvLayout(header[1], names, line_count))
        times = parse_unix_times(
            body.columns[0], f"{source}: column 'Time' below line {line_count}", allow_excel_dates=True
        )
        if np.isnan(times).any():
            raise BeamtwinError(f"{source}: a row below line {line_count} has no date or Unix time")
        value_columns = {
            column_index: match[1]
            for column_index, name in enumerate(names)
            if (match := VALUE_HEADER_PATTERN.fullmatch(name))
        }
        if len(value_columns) > 1:
            log.info("%s: %d rows; a cell equal to the one above is not counted as a new sample", source, len(times))
        for (column_index, pv), next_index in zip(value_columns.items(), [*value_columns, len(names)][1:], strict=True):
            if not (pv or channels):
                raise BeamtwinError(
                    f"{source}:{line_count}: expected a preceding `# Channel: NAME` line that names the PV"
                )
            extra_columns = {
                names[extra_index].lower(): body.columns[extra_index]
                for extra_index in range(column_index + 1, next_index)
            }
            series = _parse_column(times, body, column_index, extra_columns.get("severity"))
            if len(value_columns) > 1:  # each row repeats the last value of the other PVs
                series = series[_find_changes(body.columns[column_index]) | (np.diff(series.kinds, prepend=-1) != 0)]
            yield (pv or channels[-1]).removeprefix("ca://"), series, times


def _parse_column(times: Seconds, body: CsvBody, column_index: int, severities: pa.ChunkedArray | None) -> SampleSeries:
    raw_cells = body.columns[column_index].combine_chunks()
    is_non_numeric = pc.invert(pc.match_substring_regex(raw_cells, NUMERIC_PATTERN))
    non_numeric = pc.replace_substring_regex(raw_cells.filter(is_non_numeric), ENUM_PATTERN, r"\1")
    is_scalar = pc.or_(
        pc.match_substring_regex(non_numeric, NUMERIC_PATTERN),
        pc.is_in(pc.utf8_lower(non_numeric), pa.array(MISSING_VALUE_TOKENS)),
    )
    object_rows = np.flatnonzero(is_non_numeric)[~np.array(is_scalar, bool)].tolist()
    object_cells = non_numeric.filter(pc.invert(is_scalar)).to_pylist()
    objects = dict(zip(object_rows, map(_parse_text_or_array, object_cells), strict=True))
    scalar_cells = pc.replace_with_mask(raw_cells, is_non_numeric, pc.if_else(is_scalar, non_numeric, ""))
    values = body.parse_numbers(column_index, scalar_cells)
    is_invalid = np.zeros(len(times), bool)
    if severities is not None:
        is_invalid = np.array(pc.is_in(pc.utf8_upper(severities), pa.array(INVALID_SEVERITIES)), bool)
    series = build_series(times, values, is_invalid, objects)
    disconnected_rows = [
        row for row, cell in objects.items() if isinstance(cell, str) and cell.lower() in DISCONNECTED_LABELS
    ]
    series.kinds[disconnected_rows] = DISCONNECTED
    return series


def _parse_text_or_array(cell: str) -> Any:
    try:
        return np.array(cell.strip("[]").split(", "), float) if ", " in cell else cell
    except ValueError:
        return cell


def _find_changes(cells: pa.ChunkedArray) -> Any:
    return np.r_[True, np.array(pc.not_equal(cells[1:], cells[:-1]), bool)][: len(cells)]
