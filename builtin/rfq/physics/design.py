"""Generate an RFQ's cells from modulation and phase profiles, and those profiles from the 14 design variables."""

import math

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_inline, jit_kernel

from .cells import (
    ATOMIC_MASS_UNIT,
    CELL_DTYPE,
    FRINGE,
    MATCHER,
    REGULAR,
    SPEED_OF_LIGHT,
    TRANSITION,
    Cell,
    Cells,
    Ion,
    compute_speed,
    compute_third_harmonic_fraction,
)
from .vanes import iterate_two_term_potential, set_multipoles

# The constants and the reference design (Table 6) of Villarreal et al., arXiv:2210.11451.
H2_PLUS = Ion(mass=2 * ATOMIC_MASS_UNIT, charge=1.0, wavelength=SPEED_OF_LIGHT / 32.8e6)
ENTRANCE_ENERGY = 0.015
VANE_VOLTAGE = 0.022  # MV
MATCHER_CELL_COUNT = 4
FRINGE_LENGTH = 1.4
PROFILE_END = 180.0
PROFILE_POINT_COUNT = 100
MAX_MODULATION = 2.0
MAX_PHASE_DEGREES = -20.0
REFERENCE_DESIGN = {
    "Bmax": 9.1289,
    "mX1": 46.1325,
    "mX2": 92.649,
    "mY1": 1.043,
    "mY2": 1.4656,
    "mtau1": 425.9281,
    "mtau2": 160.8364,
    "PhiY1": -82.9247,
    "PhiY2": -68.7336,
    "Phitau1": 199.8206,
    "Phitau2": 176.4324,
    "mY3ref": 1.6405,
    "PhiY3ref": -56.4804,
    "Eref": 0.0723,
}

MAX_CELLS = 1000
_SLICE_COUNT = 8  # integration steps per cell for the synchronous particle
_LENGTH_ITERATIONS = 3  # a cell's length and its energy gain depend on each other
_SLICE_SINES = np.sin(np.pi * (np.arange(_SLICE_COUNT) + 0.5) / _SLICE_COUNT)


@jit_inline
def _interpolate_profiles(profiles: FloatArray, z: float, index: int) -> tuple[float, float]:
    """Return (modulation, phase in rad) at `z`. Beyond `profiles`, extrapolate linearly up to the design bounds."""
    positions = profiles[0]
    modulations = profiles[1]
    phases = profiles[2]
    fraction = (z - positions[index]) / (positions[index + 1] - positions[index])
    modulation = modulations[index] + fraction * (modulations[index + 1] - modulations[index])
    phase = phases[index] + fraction * (phases[index + 1] - phases[index])
    if fraction > 1:
        modulation = max(1.0, min(modulation, max(MAX_MODULATION, modulations[-1])))
        phase = min(phase, max(MAX_PHASE_DEGREES, phases[-1]))
    return modulation, math.radians(phase)


@jit_inline
def _find_interval(positions: FloatArray, z: float, index: int) -> int:
    while index < len(positions) - 2 and positions[index + 1] < z:
        index += 1
    return index


@jit_inline
def _track_synchronous_particle(
    previous: Cell, first_a10: float, last_a10: float, length: float
) -> tuple[float, float]:
    """Return the synchronous particle's energy and RF phase after a cell along which A10 changes linearly."""
    energy = previous["energy"]
    phase = previous["phase"]
    phase_scale = math.pi * length / (_SLICE_COUNT * H2_PLUS.wavelength)
    half_step_phase = phase_scale / compute_speed(H2_PLUS, energy)
    for index in range(_SLICE_COUNT):
        a10 = first_a10 + (last_a10 - first_a10) * (index + 0.5) / _SLICE_COUNT
        phase += half_step_phase
        energy += math.pi / _SLICE_COUNT * VANE_VOLTAGE / 2 * a10 * _SLICE_SINES[index] * math.sin(phase)
        half_step_phase = phase_scale / compute_speed(H2_PLUS, energy)
        phase += half_step_phase
    return energy, phase


@jit_inline
def _initialize_cell(cell: Cell, kind: int, length: float, radius: float, energy: float, phase: float) -> None:
    cell["kind"] = kind
    cell["length"] = length
    cell["energy"] = energy
    cell["phase"] = phase
    cell["voltage"] = VANE_VOLTAGE
    cell["radius"] = radius
    cell["aperture"] = radius
    cell["modulation"] = 1.0


@jit_inline
def _add_exit_cells(cells: Cells, count: int, exit_phase: float, multipoles: FloatArray) -> None:
    """Append a transition cell that ends at the RF phase `exit_phase` (rad), and the fringe cell."""
    last = cells[count - 1]
    phase_advance = max(exit_phase - last["phase"], math.pi / 4)
    length = compute_speed(H2_PLUS, last["energy"]) * H2_PLUS.wavelength * phase_advance / (2 * math.pi)
    third_harmonic = compute_third_harmonic_fraction(length, last["radius"])
    energy = last["energy"]
    for index in range(_SLICE_COUNT):
        fraction = (index + 0.5) / _SLICE_COUNT
        field = (1 - third_harmonic) * math.sin(math.pi / 2 * fraction) + 3 * third_harmonic * math.sin(
            3 * math.pi / 2 * fraction
        )
        drive = VANE_VOLTAGE / 2 * last["a10"] * math.sin(last["phase"] + phase_advance * fraction)
        energy += math.pi / 2 / _SLICE_COUNT * field * drive
    for index, kind, cell_length in ((count, TRANSITION, length), (count + 1, FRINGE, FRINGE_LENGTH)):
        _initialize_cell(
            cells[index], kind, cell_length, last["radius"], energy, last["phase"] + phase_advance - math.pi
        )
        set_multipoles(cells[index], 0.0, 1 / last["radius"], multipoles)


@jit_inline
def build_cells(
    focusing: float, profiles: FloatArray, final_energy: float, exit_phase: float, multipoles: FloatArray
) -> Cells:
    """Return the cells up to where the synchronous particle reaches `final_energy`, or no cells if it never does.

    `profiles` [3, points] holds z, the modulation and the phase in degrees. As in PARMTEQM's input, lengths follow from
    the two-term potential. The fields are then those of the real vanes.
    """
    cells = np.empty(MAX_CELLS, CELL_DTYPE)
    radius = H2_PLUS.wavelength * np.sqrt(H2_PLUS.charge * VANE_VOLTAGE / (H2_PLUS.mass * focusing))
    length = compute_speed(H2_PLUS, ENTRANCE_ENERGY) * H2_PLUS.wavelength / 2
    for count in range(MATCHER_CELL_COUNT):
        _initialize_cell(cells[count], MATCHER, length, radius, ENTRANCE_ENERGY, -math.pi / 2)
        set_multipoles(cells[count], 0.0, math.pi / length, multipoles)
    z = 0.0
    interval = 0
    a10 = 0.0
    aperture = radius
    energy_gain = 0.0
    length_ratio = 1.0
    for count in range(MATCHER_CELL_COUNT, MAX_CELLS - 2):
        previous = cells[count - 1]
        first_a10 = a10
        last_length = length
        energy = previous["energy"] + energy_gain
        length = length * length_ratio
        for _ in range(_LENGTH_ITERATIONS):
            modulation, phase = _interpolate_profiles(
                profiles, z + length, _find_interval(profiles[0], z + length, interval)
            )
            k = 2 * math.pi / (compute_speed(H2_PLUS, energy) * H2_PLUS.wavelength)
            a10, aperture = iterate_two_term_potential(
                modulation, k, radius, iterate_two_term_potential(modulation, k, radius, aperture)[1]
            )
            energy, final_phase = _track_synchronous_particle(previous, first_a10, a10, length)
            length *= (math.pi + phase - previous["phase"]) / (final_phase - previous["phase"])
        if not (length > 0 and energy > 0):
            break
        _initialize_cell(cells[count], REGULAR, length, radius, energy, phase)
        cells[count]["aperture"] = aperture
        cells[count]["modulation"] = modulation
        set_multipoles(cells[count], a10, k, multipoles)
        if energy >= final_energy:
            _add_exit_cells(cells, count + 1, exit_phase, multipoles)
            return cells[: count + 3].copy()
        z = z + length
        energy_gain = energy - previous["energy"]
        length_ratio = min(length / last_length, 1.1)
        interval = _find_interval(profiles[0], z, interval)
    return cells[:0].copy()


@jit_inline
def _interpolate_exponential(z: float, start: float, end: float, tau: float) -> float:
    """Return c1 + c2 exp(`z` / `tau`), which is 0 at `start` and 1 at `end`, in a form that cannot overflow."""
    return math.exp((z - end) / tau) * math.expm1((start - z) / tau) / math.expm1((start - end) / tau)


@jit_inline
def _build_profiles(design: FloatArray) -> FloatArray:
    """Return the profiles of a linear shaper, an exponential shaper and an exponential buncher."""
    _, x1, x2, m1, m2, m_tau1, m_tau2, phi1, phi2, phi_tau1, phi_tau2, m3, phi3, _ = design
    profiles = np.empty((3, PROFILE_POINT_COUNT))
    for point in range(PROFILE_POINT_COUNT):
        z = PROFILE_END * point / (PROFILE_POINT_COUNT - 1)
        if z <= x1:
            modulation = 1 + (m1 - 1) * z / x1
            phase = -90 + (phi1 + 90) * z / x1
        elif z <= x2:
            modulation = m1 + (m2 - m1) * _interpolate_exponential(z, x1, x2, m_tau1)
            phase = phi1 + (phi2 - phi1) * _interpolate_exponential(z, x1, x2, phi_tau1)
        else:
            modulation = m2 + (m3 - m2) * _interpolate_exponential(z, x2, PROFILE_END, m_tau2)
            phase = phi2 + (phi3 - phi2) * _interpolate_exponential(z, x2, PROFILE_END, phi_tau2)
        profiles[0, point] = z
        profiles[1, point] = modulation
        profiles[2, point] = phase
    return profiles


@jit_inline
def build_design_cells_inline(design: FloatArray, exit_phase: float, multipoles: FloatArray) -> Cells:
    """Return the cells of `design` [14], which is ordered as `REFERENCE_DESIGN`. For calls from other kernels."""
    return build_cells(design[0], _build_profiles(design), design[-1], exit_phase, multipoles)


@jit_kernel
def build_design_cells(design: FloatArray, exit_phase: float, multipoles: FloatArray) -> Cells:
    """Return the cells of `design` [14], with the transition cell ending at the RF phase `exit_phase` (rad)."""
    return build_design_cells_inline(design, exit_phase, multipoles)
