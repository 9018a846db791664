"""Read CSV with any common separator, decimal commas, titles, comments and blank rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import MISSING_VALUE_TOKENS, TableColumns
from beamtwin.config.errors import BeamtwinError

SEPARATORS = ("\t", ";", ",", "|")
MAX_COLUMNS = 20_000
HEADER_SEARCH_LINES = 100
MINUS_SIGN = "\N{MINUS SIGN}"
NUMBER_PATTERN = rf"[-+{MINUS_SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
DECIMAL_COMMA_PATTERN = rf"^[-+{MINUS_SIGN}]?\d*,\d+([eE][-+]?\d+)?$"
THOUSANDS_PATTERN = rf"^[-+{MINUS_SIGN}]?[1-9]\d{{0,2}},\d{{3}}$"


@dataclass(frozen=True)
class CsvLayout:
    """The separator and the header of a CSV table."""

    separator: str
    headers: list[str]
    header_line_count: int  # up to and including the header
    numeric_cell_count: int = 0  # in the first data row


class NoTableError(BeamtwinError):
    """The text has no header row followed by numeric rows."""

    def __init__(self, source: str) -> None:
        super().__init__(f"{source}: expected a row of column names with rows of numbers below it")


def decode_utf8(source: str, content: bytes) -> str:
    """Decode `content` as UTF-8 with an optional BOM. An error names `source` and the line."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BeamtwinError(f"{source}:{line}: not UTF-8 text; save it as CSV in UTF-8") from error


def read_csv_text(source: str, text: str, separators: tuple[str, ...] = SEPARATORS) -> TableColumns:
    """Parse `text` as a table, with whichever of `separators` gives the most columns, or else with whitespace."""
    lines = _read_first_lines(text)
    layouts = [layout for separator in separators if (layout := _detect_layout(lines, separator))]
    may_use_whitespace = separators == SEPARATORS and all(layout.numeric_cell_count <= 1 for layout in layouts)
    tabbed_lines = _read_first_lines(_convert_whitespace_to_tabs("".join(lines))) if may_use_whitespace else []
    whitespace_layout = _detect_layout(tabbed_lines, "\t")
    if whitespace_layout and (
        not layouts or (whitespace_layout.numeric_cell_count > 1 and {layout.separator for layout in layouts} == {"|"})
    ):
        text = _convert_whitespace_to_tabs(text)
        lines = _read_first_lines(text)
        layouts = [whitespace_layout]
    if not layouts:
        raise NoTableError(source)
    layout = max(layouts, key=lambda layout: (len(layout.headers), layout.numeric_cell_count, layout.separator == ","))
    if len(layout.headers) > MAX_COLUMNS:
        raise BeamtwinError(f"{source}: exceeds the limit of {MAX_COLUMNS:,} columns")
    table = CsvBody(source, text[sum(map(len, lines[: layout.header_line_count])) :], layout)
    return TableColumns(
        source, filter(None, layout.headers), table.row_count, table.read_numbers, read_cells=table.get_text
    )


def _convert_whitespace_to_tabs(text: str) -> str:
    """Replace each run of whitespace within a line by a tab. Vertical bars only group columns, and are removed."""

    def convert_line(line: str) -> str:
        cells = line.replace('"|"', " ").replace("|", " ").split()
        if cells[:1] == ["#"]:  # a comment, or possibly the header if it has no number
            cells = ["#"] if any(map(_is_number, cells)) else ["#" + "\t".join(cells[1:])]
        return "\t".join(cells) + "\n"

    return "".join(map(convert_line, io.StringIO(text, newline="")))


def _read_first_lines(text: str) -> list[str]:
    return list(islice(io.StringIO(text[: 1 << 22], newline=""), HEADER_SEARCH_LINES))


def split_rows(lines: Iterator[str] | list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (last line number, stripped cells) for each row of `lines`, stopping at the first syntax error."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, [cell.strip() for cell in row]
    except csv.Error:
        return


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER_PATTERN, cell))


def _count_text_cells(cells: list[str]) -> int:
    return sum(cell.lower() not in MISSING_VALUE_TOKENS and not _is_number(cell) for cell in cells)


def _is_comment(cells: list[str], width: int) -> bool:
    """Return whether `cells` is a comment. A full row of numbers is data, even if it starts with #1 or #DIV/0!."""
    is_data = len(cells) == width and (any(map(_is_number, cells[1:])) or not _count_text_cells(cells))
    return cells[0].startswith("#") and not is_data


def _detect_layout(lines: list[str], separator: str) -> CsvLayout | None:
    """Find the header: the row with the most text cells that precedes the numeric rows and has their width."""
    rows = [(line, cells) for line, cells in split_rows(lines, separator) if any(cells)]
    numeric_counts = [0 if _is_comment(cells, len(cells)) else sum(map(_is_number, cells)) for _, cells in rows]
    if not any(numeric_counts):
        return None
    start = next(index for index, count in enumerate(numeric_counts) if count >= min(max(numeric_counts), 2))
    first_data_row = rows[start][1]
    width = len(first_data_row)
    candidates = [
        (line, cells)
        for line, cells in rows[:start]
        if _count_text_cells(cells) and _has_same_width(cells, first_data_row)
    ]
    if not candidates:
        return None
    if width == 1:
        candidates.reverse()  # on a tie, prefer the row nearest to the data
    header = max(candidates, key=lambda row: (_count_text_cells(row[1]), row[1][0][:1] != "#"))
    line, cells = header
    next_line, next_cells = rows[rows.index(header) + 1]
    if (
        _count_text_cells(next_cells)
        and not any(map(_is_number, next_cells))
        and _has_same_width(next_cells, first_data_row)
    ):
        line = next_line  # skip a row of units
    return CsvLayout(
        separator, [cells[0].removeprefix("#").strip(), *cells[1:], ""][:width], line, numeric_counts[start]
    )


def _has_same_width(header: list[str], row: list[str]) -> bool:
    """Return whether `header` and `row` have the same cell count, ignoring a trailing separator."""
    shorter, longer = sorted((header, row), key=len)
    return longer[len(shorter) :] in ([], [""])


class CsvBody:
    """The rows below the header, stored as text and converted to numbers one column at a time."""

    def __init__(self, source: str, body: str, layout: CsvLayout) -> None:
        self._source = source
        self._body = body
        self._layout = layout
        ragged_rows: list[pyarrow.csv.InvalidRow] = []

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.replace(layout.separator, "").strip() or row.text.lstrip().startswith("#"):
                return "skip"
            ragged_rows.append(row)
            return "error"

        names = [str(index) for index in range(len(layout.headers))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(body.encode()),
                pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 24, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.separator, newlines_in_values=True, invalid_row_handler=handle_invalid_row
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            raise BeamtwinError(self._format_ragged_row_error() if ragged_rows else f"{source}: {error}") from error
        columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
        if '"' in body and any(_has_unclosed_quote(column, layout) for column in columns):
            raise BeamtwinError(f"{source}: a quoted cell spans whole rows; close or remove the unmatched quote")
        is_filled = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        if len(columns) == 1:  # pandas writes a missing value as "", and the parser has skipped blank lines
            is_filled = pc.or_(is_filled, pc.equal(table.columns[0], ""))
        is_data = np.array(is_filled, dtype=bool)
        for row in np.flatnonzero(np.array(pc.starts_with(columns[0], "#"), dtype=bool)):
            is_data[row] = not _is_comment([column[row].as_py() for column in columns], len(columns))
        self.columns = columns if is_data.all() else [column.filter(is_data) for column in columns]
        self.row_count = len(self.columns[0])
        may_have_commas = '"' in body if layout.separator == "," else "," in body
        self._has_decimal_comma = may_have_commas and any(map(self._detect_decimal_comma, self.columns))

    def _detect_decimal_comma(self, cells: pa.ChunkedArray) -> bool:
        """Return whether `cells` use a decimal comma. 1,234 counts only with semicolons, which imply that locale."""
        matches = pc.match_substring_regex(cells, DECIMAL_COMMA_PATTERN)
        if self._layout.separator != ";":
            matches = pc.and_not(matches, pc.match_substring_regex(cells, THOUSANDS_PATTERN))
        return bool(pc.any(matches).as_py())

    def get_text(self, header: str) -> pa.ChunkedArray:
        """Return the unparsed cells under `header`."""
        return self.columns[self._layout.headers.index(header)]

    def read_numbers(self, header: str) -> FloatArray:
        """Return the numbers under `header`, with NaN for missing values."""
        index = self._layout.headers.index(header)
        return self.parse_numbers(index, self.columns[index])

    def parse_numbers(self, index: int, raw_cells: pa.ChunkedArray) -> FloatArray:
        """Parse `raw_cells` of column `index`, with NaN for missing values. Raise at the first invalid cell."""
        if not self._has_decimal_comma:
            try:
                return np.asarray(raw_cells.cast(pa.float64()))
            except pa.ArrowInvalid:
                pass  # missing values or text; the slow path below distinguishes them
        cells = pc.utf8_lower(pc.utf8_trim(raw_cells, '"'))
        is_missing = pc.is_in(cells, pa.array(MISSING_VALUE_TOKENS))
        other_mark = "." if self._has_decimal_comma else ","
        is_valid = pc.match_substring_regex(cells, rf"^({NUMBER_PATTERN}|[-+]?inf(inity)?)$")
        is_valid = pc.or_(is_missing, pc.and_not(is_valid, pc.match_substring(cells, other_mark)))
        if (row := pc.index(is_valid, False).as_py()) >= 0:
            raise BeamtwinError(self._format_cell_error(index, raw_cells[row].as_py()))
        cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), MINUS_SIGN, "-")
        return np.asarray(pc.if_else(is_missing, "nan", pc.utf8_ltrim(cells, "+")).cast(pa.float64()))

    def _iter_numbered_rows(self) -> Iterator[tuple[int, list[str]]]:
        for line, cells in split_rows(io.StringIO(self._body, newline=""), self._layout.separator):
            if any(cells) and not _is_comment(cells, len(self._layout.headers)):
                yield self._layout.header_line_count + line, cells

    def _format_ragged_row_error(self) -> str:
        width = len(self._layout.headers)
        for line, cells in self._iter_numbered_rows():
            if len(cells) != width:
                return f"{self._source}:{line}: expected {width} cells, got {len(cells)}"
        return f"{self._source}: a row does not have {width} cells; check its quotes and separators"

    def _format_cell_error(self, index: int, cell: str) -> str:
        line = next(
            (f":{line}" for line, cells in self._iter_numbered_rows() if cells[index : index + 1] == [cell]), ""
        )
        error_message = "is not a number; correct it, or leave the cell empty"
        if re.fullmatch(r"[-+]?[\d.,]*\d[\d.,]*", cell):
            mark = "comma" if self._has_decimal_comma else "point"
            error_message = f"is ambiguous; write every number with a decimal {mark} and no thousands separator"
        return f"{self._source}{line}: column '{self._layout.headers[index]}': {cell[:40]!r} {error_message}"


def _has_unclosed_quote(cells: pa.ChunkedArray, layout: CsvLayout) -> bool:
    """Return whether one of `cells` contains an extra line of the table's width and a number between separators."""
    separator = rf"\x{ord(layout.separator):02x}"
    full_row_pattern = rf"[\r\n]([^\r\n{separator}]*{separator}){{{min(len(layout.headers) - 1, 50)}}}"
    number_pattern = rf"[\r\n{separator}] *{NUMBER_PATTERN} *([\r\n{separator}]|$)"
    has_full_row = pc.match_substring_regex(cells, full_row_pattern)
    return bool(pc.any(pc.and_(has_full_row, pc.match_substring_regex(cells, number_pattern))).as_py())
