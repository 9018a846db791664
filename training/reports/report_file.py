"""Validate a report's path, and write the report atomically."""

from __future__ import annotations

from pathlib import Path

from beamtwin.config.errors import BeamtwinError
from beamtwin.osutil.atomic_write import ensure_writable_directory, write_file

REPORT_FILE_NAME = "report.html"  # in the directory of a scan or a stored model
REPORT_PREAMBLE = b'<!doctype html>\n<html lang="en" data-beamtwin-report>\n'


def check_report_path(path: Path) -> None:
    """Raise if `path` is not writable or holds anything but a report. Call this before any long computation."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise BeamtwinError(f"{path}: expected a report file name that ends in .html")
    try:
        if path.exists() and not _is_replaceable(path):
            raise BeamtwinError(f"{path}: exists and is not a report; move it, or use --report FILE")
        ensure_writable_directory(path.parent)
    except OSError as error:
        raise BeamtwinError(f"{path}: cannot be written ({error.strerror}); choose another path") from error


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(REPORT_PREAMBLE)) in (REPORT_PREAMBLE, b"")


def save_html(html: str, path: Path) -> None:
    """Write the report preamble and `html` to `path` atomically."""
    check_report_path(path)  # the path may have changed since the first check
    write_file(path, REPORT_PREAMBLE + html.encode(errors="replace"))  # file names in `html` may be invalid Unicode
