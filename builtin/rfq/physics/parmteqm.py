"""Parse an RFQ and its entrance beam from a PARMTEQM output file."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from beamtwin.config.errors import BeamtwinError

from .beam import BeamParameters
from .cells import (
    ATOMIC_MASS_UNIT,
    CELL_DTYPE,
    CELL_KIND_LETTERS,
    FRINGE,
    MATCHER,
    REGULAR,
    SPEED_OF_LIGHT,
    Cells,
    Ion,
    compute_gamma_beta,
)

MAX_FILE_BYTES = 50_000_000
COLUMN_HEADERS = (
    "Cell",
    "V",
    "Wsyn",
    "Sig0T",
    "Sig0L",
    "A10",
    "Phi",
    "a",
    "m",
    "B",
    "L",
    "Z",
    "A0",
    "RFdef",
    "Oct",
    "A1",
)
WATERBAG_TYPE = 6  # PARMTEQM's code for a 4D waterbag with uniform phase and energy distributions


@dataclass(frozen=True)
class ParmteqmRun:
    """The RFQ, entrance beam and tracking settings of one PARMTEQM run."""

    ion: Ion
    cells: Cells
    beam: BeamParameters
    amplitude: float  # factor on the vane voltage
    energy_cut: float


class _OutputParser:
    """The tokenised lines of an output file, with errors that give the path and line number."""

    def __init__(self, file: Path) -> None:
        self.file = file
        if not file.is_file():
            raise BeamtwinError(f"{file}: no such file")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise BeamtwinError(f"{file}: larger than the limit of {MAX_FILE_BYTES:,} bytes for a PARMTEQM file")
        # Only paths and titles can contain non-ASCII characters, and they are not parsed.
        self.lines = [line.split() for line in file.read_text("utf-8-sig", "replace").splitlines()]

    def create_error(self, message: str, index: int | None = None) -> BeamtwinError:
        """Return an error with `message` for the zero-based line `index`, or for the whole file."""
        location = "" if index is None else f":{index + 1}"
        return BeamtwinError(f"{self.file}{location}: {message}")

    def parse_numbers(self, tokens: list[str], index: int) -> list[float]:
        try:
            values = [float(token) for token in tokens]
        except ValueError as error:
            raise self.create_error(f"{error}; restore the file as PARMTEQM wrote it", index) from None
        if not all(map(math.isfinite, values)):
            raise self.create_error("a number is not finite; restore the file as PARMTEQM wrote it", index)
        return values

    def parse_command(self, name: str, count: int, default: list[float] | None = None) -> list[float]:
        """Return the first `count` arguments of the input command `name`, which the file echoes after "IN4:"."""
        return self.parse_arguments(name, count, default)[:count]

    def parse_arguments(self, name: str, min_count: int, default: list[float] | None = None) -> list[float]:
        """Return all arguments (at least `min_count`) of the command `name`, or `default` if the command is absent."""
        line_indices = [
            index for index, tokens in enumerate(self.lines) if " ".join(tokens[:2]).lower() == f"in4: {name}"
        ]
        if len(line_indices) > 1:
            raise self.create_error(f"a second `{name}` line; give a file with one run of one beam", line_indices[1])
        if not line_indices:
            if default is None:
                raise self.create_error(f"no line starts with `IN4: {name}`; give PARMTEQM's whole output file")
            return default
        tokens = re.split("[;!]", " ".join(self.lines[line_indices[0]][2:]))[0].split()
        if len(tokens) < min_count:
            raise self.create_error(f"`{name}` needs {min_count} numbers", line_indices[0])
        return self.parse_numbers(tokens, line_indices[0])


def read_run(file: Path) -> ParmteqmRun:
    """Parse the PARMTEQM output `file`. Raise `BeamtwinError` if it is incomplete or uses an unsupported feature."""
    parser = _OutputParser(file)
    table = _parse_cell_table(parser)
    parser.parse_command("begin", 0)  # the last input command, so the input is complete
    last_cell = len(table) - 1
    if (
        parser.parse_command("start", 1, [1.0]) not in ([0], [1])
        or 0 <= parser.parse_command("stop", 1, [-1.0])[0] < last_cell
    ):
        raise parser.create_error("`start` or `stop` lies inside the RFQ; only a whole RFQ can be tracked")
    for index, tokens in enumerate(parser.lines):
        if tokens[:4] == ["Number", "of", "cells", "="] and tokens[4:] != [str(last_cell)]:
            raise parser.create_error(
                f"the table has {last_cell} cells, but this line gives another count; restore it", index
            )
    _, energy, megahertz, mass, charge = parser.parse_command("linac", 5)
    if min(energy, megahertz, mass, abs(charge)) <= 0:
        raise parser.create_error("the `linac` line needs an energy, a frequency, a mass and a charge")
    ion = Ion(mass * ATOMIC_MASS_UNIT, abs(charge), SPEED_OF_LIGHT / (1e6 * megahertz))
    if parser.parse_command("tilt", 1, [0.0]) != [0.0]:
        raise parser.create_error("a voltage `tilt` is not modelled; run PARMTEQM without one")
    (amplitude,) = parser.parse_command("vfac", 1, [1.0])
    (energy_cut,) = parser.parse_command("elimit", 1, [math.inf])
    if min(amplitude, energy_cut) <= 0:
        raise parser.create_error("`vfac` and `elimit` must be above zero")
    beam = _parse_beam(parser, ion, energy)._replace(phase=table[0][2]["Phi"])
    return ParmteqmRun(ion, _build_cells(parser, table, ion), beam, amplitude, energy_cut)


def _parse_beam(parser: _OutputParser, ion: Ion, energy: float) -> BeamParameters:
    kind, _, alpha, beta, total_emittance, *y_parameters, phase_spread, energy_spread = parser.parse_command(
        "input", 10
    )
    if abs(kind) != WATERBAG_TYPE or y_parameters != [alpha, beta, total_emittance] or min(beta, total_emittance) <= 0:
        raise parser.create_error(f"the `input` line must give a round beam of type {WATERBAG_TYPE}, a 4D waterbag")
    emittance = (
        1e3 * compute_gamma_beta(ion, energy) * total_emittance / 6
    )  # a waterbag's total emittance is six times the rms
    if any(parser.parse_arguments("input", 10)[10:]):
        raise parser.create_error(
            "the `input` line displaces the beam; remove the displacement, and use the tracker's offsets"
        )
    if not (0 <= phase_spread <= 180 and 0 <= energy_spread < energy):
        raise parser.create_error("the `input` line's spreads must be 0 to 180 degrees, and 0 to below the beam energy")
    current = parser.parse_command("scheff", 1, [0.0])[0]
    return BeamParameters(energy, current, emittance, alpha, beta, phase_spread, energy_spread)


TableRow = tuple[int, int, dict[str, float]]  # line index, cell kind, and values by column header


def _parse_cell_table(parser: _OutputParser) -> list[TableRow]:
    """Return the table's rows, starting with cell 0, which holds the initial values."""
    header_indices = [index for index, tokens in enumerate(parser.lines) if tuple(tokens) == COLUMN_HEADERS]
    if len(header_indices) < 2:
        raise parser.create_error(
            f"no whole cell table between two lines `{' '.join(COLUMN_HEADERS[:4])} …`; give PARMTEQM's output file"
        )
    rows: list[TableRow] = []
    for index in range(header_indices[0] + 1, header_indices[-1]):
        if not (tokens := parser.lines[index]) or index in header_indices:
            continue
        label = re.fullmatch(rf"{len(rows)}([{''.join(CELL_KIND_LETTERS)}]?)", tokens[0])
        if not label:
            valid_letters = ", ".join(filter(None, CELL_KIND_LETTERS))
            raise parser.create_error(
                f"expected cell {len(rows)}, alone or with {valid_letters}, not {tokens[0][:20]!r}", index
            )
        kind = CELL_KIND_LETTERS.index(label[1])
        values = parser.parse_numbers(tokens[1:], index)
        # A fringe cell leaves most columns blank. Other cells may omit their last columns.
        names = ("V", "Sig0L", "A10", "m", "L", "Z") if kind == FRINGE else COLUMN_HEADERS[1:]
        if not rows:
            min_count = COLUMN_HEADERS.index("B")
        elif kind in (REGULAR, FRINGE):
            min_count = len(names)
        else:
            min_count = COLUMN_HEADERS.index("Z")
        if not min_count <= len(values) <= len(names):
            raise parser.create_error(f"cell {len(rows)} has {len(values)} numbers; restore the table", index)
        rows.append((index, kind, dict(zip(names, values, strict=False))))
    if not any(kind == REGULAR for _, kind, _ in rows[1:]):
        raise parser.create_error("the cell table has no accelerating cell")
    return rows


def _build_cells(parser: _OutputParser, table: list[TableRow], ion: Ion) -> Cells:
    cells = np.zeros(len(table) - 1, CELL_DTYPE)
    row = table[0][2]
    for cell, (index, kind, values) in zip(cells, table[1:], strict=True):
        row = row | {"Oct": 0.0} | values  # a blank column keeps the previous cell's value
        if min(row[name] for name in ("V", "Wsyn", "a", "m", "B", "L")) <= 0 or row.get("A0", 1) <= 0:
            raise parser.create_error("V, Wsyn, a, m, B, L and A0 must be above zero", index)
        voltage = 1e-3 * row["V"]
        quadrupole = row["B"] * ion.mass / (ion.charge * voltage * ion.wavelength**2)
        radius = math.sqrt(row.get("A0", 1.0) / quadrupole)
        k = math.pi / row["L"]
        cell["kind"] = kind
        cell["length"] = row["L"]
        cell["voltage"] = voltage
        cell["energy"] = row["Wsyn"]
        cell["phase"] = math.radians(row["Phi"])
        cell["aperture"] = row["a"]
        cell["modulation"] = row["m"]
        cell["radius"] = radius
        cell["a10"] = row["A10"]
        cell["quadrupole"] = quadrupole
        # Oct is the ratio of the radial octupole field to the quadrupole field at r0.
        cell["octupole"] = row["Oct"] * 2 * quadrupole / (radius**2 * (4 + 0.3 * (k * radius) ** 2))
        cell["dodecapole"] = row.get("A1", 0.0) / radius**6
    matcher_indices = np.flatnonzero(cells["kind"] == MATCHER)
    if len(matcher_indices):  # a matcher is specified by its exit values
        for name in ("quadrupole", "radius"):
            cells[name][matcher_indices] = cells[name][matcher_indices[-1]]
    return cells
