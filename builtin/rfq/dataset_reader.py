"""Read the JSON data set of the RFQ paper (arXiv:2210.11451), under the column names of both its formats."""

from __future__ import annotations

from typing import Any

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError
from beamtwin.training.readers.cell_conversion import parse_numbers, sort_row_keys

from . import SAMPLES_LAYOUT

# The JSON format numbers its columns as in the paper's Table 1. These are their names in the other format.
COLUMN_NAMES = {
    "DVAR": "Bmax mX1 mX2 mY1 mY2 mtau1 mtau2 PhiY1 PhiY2 Phitau1 Phitau2 mY3ref PhiY3ref Eref",
    "OBJ": "Transmission Energy Length E_Long E_X E_Y",
}
COLUMN_ALIASES = {"numcells": "#Cells"} | {
    f"{stem}{number}": name for stem, names in COLUMN_NAMES.items() for number, name in enumerate(names.split(), 1)
}


def read_rfq_samples(source: str, document: Any) -> TableColumns:
    """Read `document`: {"samples": {KEY: {"dvar": {…}, "obj": {…}, "numcells": N}}}. Numbers may be strings."""
    try:
        samples = document["samples"]
        rows = {}
        for key in sort_row_keys(samples.keys()):
            sample = samples[key]
            rows[key] = {**sample["dvar"], **sample.get("obj", {}), "numcells": sample.get("numcells")}
    except (KeyError, TypeError, AttributeError) as error:
        raise BeamtwinError(f"{source}: expected a JSON table of the form {SAMPLES_LAYOUT} ({error!r})") from error
    fields = {field: field for row in rows.values() for field in row}
    input_fields = {field for field in COLUMN_ALIASES if "OBJ" not in field}
    if set(fields) in (set(COLUMN_ALIASES), input_fields):
        fields |= {COLUMN_ALIASES[field]: field for field in fields}

    def read_column(header: str) -> FloatArray:
        field = fields[header]
        cells = [row.get(field) for row in rows.values()]
        if bool in set(map(type, cells)):  # reject booleans, which only an optimizer log may use for 1 and 0
            cells = [f"the boolean {cell}" if isinstance(cell, bool) else cell for cell in cells]
        return parse_numbers(cells, lambda index: f"{source}: sample {list(rows)[index][:20]}: {field}")

    return TableColumns(source, fields, len(rows), read_column)
