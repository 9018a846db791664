"""Writing of displays to a directory that may also contain the user's files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from beamtwin.config.errors import BeamtwinError
from beamtwin.osutil.atomic_write import write_directory

from .displays import DISPLAY_TITLES


def write_displays(directory: Path, displays: Mapping[str, str]) -> None:
    """Write `displays` (XML by file name) to `directory`. Only unmodified generated files are replaced or removed."""
    existing_names = [name for name in DISPLAY_TITLES if os.path.lexists(directory / name)]
    generated_names = [name for name in existing_names if _is_unmodified(directory / name)]
    if conflicts := [name for name in existing_names if name in displays and name not in generated_names]:
        raise BeamtwinError(
            f"{directory}: would overwrite {', '.join(conflicts)}, which this command did not write or someone has "
            "edited; rename it, or choose another --out"
        )
    directory.mkdir(parents=True, exist_ok=True)
    write_directory(directory, {name: (_format_header(name, xml) + xml).encode() for name, xml in displays.items()})
    for name in set(generated_names) - set(displays):
        (directory / name).unlink()


def _format_header(name: str, xml: str) -> str:
    digest = hashlib.sha256((name + xml).encode()).hexdigest()
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        f"<!-- From beamtwin display, which replaces this file unless it is edited. {digest} -->\n"
    )


def _is_unmodified(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    xml = text.split("\n", 2)[-1]
    return text == _format_header(path.name, xml) + xml
