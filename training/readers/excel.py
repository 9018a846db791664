"""Read Excel workbooks. Each sheet is converted to text, so that the CSV reader finds its header and values."""

from __future__ import annotations

import csv
import io
import logging
import re
import zipfile
import zlib
from collections.abc import Collection
from typing import Any

from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError

from .csv_text import NoTableError, read_csv_text
from .stacked_table import StackedTable, select_tables

log = logging.getLogger(__name__)

XLS_MAGIC = b"\xd0\xcf\x11\xe0"
MAX_UNCOMPRESSED_BYTES = 2**30
MAX_CELLS = 30_000_000  # from A1 to the last used row and column, all of which calamine allocates
FILLED_CELL_PATTERN = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br\s*=\s*["']([A-Za-z]+)(\d{1,12})["'][^<>]*(?<!/)>""")


def is_workbook(content: bytes) -> bool:
    """Return whether `content` is an .xls or .xlsx workbook."""
    return content.startswith(XLS_MAGIC) or (content.startswith(b"PK") and b"xl/workbook.xml" in content)


def read_workbook(source: str, run_prefix: str, content: bytes, requested_headers: Collection[str]) -> TableColumns:
    """Read the sheets of `content` that have any of `requested_headers`. Several become runs `run_prefix`/SHEET."""
    tables = {}
    skipped = []
    for sheet, text in _read_sheets(source, content).items():
        try:
            tables[sheet] = read_csv_text(f"{source}[{sheet}]", text, separators=("\t",))
        except NoTableError:
            if text.strip():
                skipped.append(sheet)
    if not tables:
        raise NoTableError(source)
    if skipped:
        log.info("%s: found no table in %s", source, ", ".join(skipped))
    selected = select_tables(source, tables, requested_headers)
    if len(selected) == 1:
        return tables[selected[0]]
    return StackedTable(source, {f"{run_prefix}/{sheet}": tables[sheet] for sheet in selected})


def _read_sheets(source: str, content: bytes) -> dict[str, str]:
    """Return the visible worksheets as tab-separated text, with the cached value of each formula."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        if not content.startswith(XLS_MAGIC):
            _check_size(source, zipfile.ZipFile(io.BytesIO(content)))
        with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
            return {
                sheet.name: _format_rows(
                    workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                        skip_empty_area=False, preserve_errors=True
                    )
                )
                for sheet in workbook.sheets_metadata
                if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            }
    except BaseException as error:
        read_errors = (CalamineError, zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError)
        if isinstance(error, read_errors) or type(error).__name__ == "PanicException":  # no module exports that class
            raise BeamtwinError(f"{source}: not readable as an Excel workbook ({error})") from error
        raise


def _check_size(source: str, archive: zipfile.ZipFile) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
        raise BeamtwinError(
            f"{source}: uncompressed size exceeds {MAX_UNCOMPRESSED_BYTES // 2**30} GiB; save it as CSV"
        )
    cell_count = 0
    shared_string_refs = 0
    max_string_bytes = 0
    for member in archive.infolist():
        xml = archive.read(member)
        row_count = 0
        columns = {b""}
        for cell in FILLED_CELL_PATTERN.finditer(xml):
            columns.add(cell[1])
            row_count = max(row_count, int(cell[2]))
        cell_count += row_count * max(map(_parse_column_number, columns))
        shared_string_refs += xml.count(b't="s"')
        if b"</si>" in xml:  # each cell that refers to a shared string gets a copy of it
            max_string_bytes = max(max_string_bytes, *map(len, xml.split(b"</si>")))
    if cell_count > MAX_CELLS or shared_string_refs * max_string_bytes > 4 * MAX_UNCOMPRESSED_BYTES:
        raise BeamtwinError(
            f"{source}: its sheets span over {MAX_CELLS:,} cells or 4 GiB of text; "
            "delete isolated cells far from the table, or save it as CSV"
        )


def _parse_column_number(letters: bytes) -> int:
    """Return the 1-based number of the column `letters`, such as 27 for AA. Nine letters already exceed any limit."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters[:9].upper())))


def _format_rows(rows: list[list[Any]]) -> str:
    """Format `rows` as one line each, so that line numbers in messages are the sheet's row numbers."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(
        [cell if type(cell) is float else _format_cell(cell) for cell in row] for row in rows
    )
    return text.getvalue()


def _format_cell(cell: Any) -> str:
    """Format `cell` as one line of text. An error cell, such as #DIV/0!, has its text in `value`."""
    return " ".join(str(int(cell) if isinstance(cell, bool) else getattr(cell, "value", cell)).split())
