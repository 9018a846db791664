"""The `rfq-design` tracker, whose inputs are the 14 design variables of Villarreal et al., arXiv:2210.11451."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.tracker import InputViolation, Tracker

from .beam import BeamParameters, sample_waterbag
from .cells import CELL_KIND_LETTERS, Cells
from .design import ENTRANCE_ENERGY, H2_PLUS, MAX_CELLS, PROFILE_END, REFERENCE_DESIGN, build_design_cells
from .transport import EMITTANCE_NAMES, simulate_rfq
from .vanes import MULTIPOLE_FITS

_OUTPUTS = ("transmission", "mean_energy", *EMITTANCE_NAMES, "energy", "length", "cells")


class SimulationConditions(NamedTuple):
    """Simulation settings that the paper does not state. benchmarks/rfq_accuracy.py fits all but `tip_radius`."""

    current: float = 7.58  # mA
    emittance: float = 0.01875  # normalised rms, cm*mrad
    energy_cut: float = 0.0113  # maximum deviation from the synchronous energy, MeV
    exit_phase: float = 86.2  # RF phase at the end of the transition cell, degrees
    tip_radius: float = 0.75  # relative to r0

    @property
    def beam(self) -> BeamParameters:
        return BeamParameters(ENTRANCE_ENERGY, self.current, self.emittance, alpha=2.1, beta=17.0)

    def build_cells(self, design: FloatArray) -> Cells:
        """Return the cell table of `design` [14]."""
        return build_design_cells(design, math.radians(self.exit_phase), MULTIPOLE_FITS[self.tip_radius])


def _run_batch(
    conditions: SimulationConditions, table: FloatArray, seed: int, first_row: int, particle_count: int
) -> FloatArray:
    results = []
    for row, design in enumerate(table, first_row):
        cells = conditions.build_cells(design)
        if not len(cells):
            results.append([math.nan] * len(_OUTPUTS))
            continue
        particles = sample_waterbag(conditions.beam, H2_PLUS, particle_count, seed, row)
        outputs = simulate_rfq(particles, cells, H2_PLUS, conditions.current, 1.0, conditions.energy_cut)
        # The paper reports the synchronous particle's energy, and a length that excludes the fringe cell.
        results.append([*outputs, cells["energy"][-1], cells["length"][:-1].sum(), len(cells)])
    return np.array(results)


def _find_violations(inputs: Mapping[str, FloatArray]) -> Iterator[InputViolation]:
    yield "Bmax", (inputs["Bmax"] < 4) | (inputs["Bmax"] > 17), "from 4 to 17"
    yield "mX2", (inputs["mX2"] <= inputs["mX1"]) | (inputs["mX2"] >= PROFILE_END), "between mX1 and 180 cm"
    for name in ("mY1", "mY2", "mY3ref"):
        yield name, (inputs[name] < 1) | (inputs[name] > 2.2), "from 1 to 2.2"
    for name in ("PhiY1", "PhiY2", "PhiY3ref"):
        yield name, (inputs[name] < -90) | (inputs[name] > 0), "from -90 to 0 degrees"
    yield (
        "Eref",
        (inputs["Eref"] <= ENTRANCE_ENERGY) | (inputs["Eref"] > 0.2),
        "above 0.015 and up to 0.2 MeV",
    )


def _build_cell_table(conditions: SimulationConditions, design: FloatArray) -> dict[str, NDArray[np.generic]]:
    """Return the cells of `design` as columns with PARMTEQM's names and units."""
    cells = conditions.build_cells(design)
    strength = H2_PLUS.charge * cells["voltage"] * H2_PLUS.wavelength**2 / H2_PLUS.mass
    return {
        "Cell": np.array([f"{number}{CELL_KIND_LETTERS[kind]}" for number, kind in enumerate(cells["kind"], 1)]),
        "V": 1e3 * cells["voltage"],
        "Wsyn": cells["energy"],
        "A10": cells["a10"],
        "Phi": np.degrees(cells["phase"]),
        "a": cells["aperture"],
        "m": cells["modulation"],
        "B": strength * cells["quadrupole"],
        "L": cells["length"],
        "Z": cells["length"].cumsum(),
        "r0": cells["radius"],
    }


def create_design_tracker(conditions: SimulationConditions) -> Tracker:
    """Return the `rfq-design` tracker for `conditions`."""
    return Tracker(
        inputs=REFERENCE_DESIGN,
        hidden_errors={},
        outputs=_OUTPUTS,
        run_batch=partial(_run_batch, conditions),
        particle_count=8192,
        precise_particle_count=40_000,
        positive_inputs=("mX1", "mtau1", "mtau2", "Phitau1", "Phitau2"),
        find_violations=_find_violations,
        failure_reason=f"the design does not reach Eref within {MAX_CELLS} cells",
        batch_size=4,
        extra_outputs=("cells",),
        build_layout=partial(_build_cell_table, conditions),
    )


TRACKER = create_design_tracker(SimulationConditions())
