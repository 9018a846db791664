"""Convert cells to integration steps: the fields at eight positions per cell, as polynomials in x and y."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.physics.jit import jit_inline, jit_kernel

from .cells import (
    FRINGE,
    MATCHER,
    REGULAR,
    TRANSITION,
    Cell,
    Cells,
    Ion,
    compute_speed,
    compute_third_harmonic_fraction,
)

STEPS_PER_CELL = 8
MAX_SLOWNESS_RATIO = 4.0  # an ion this many times slower than the synchronous one is lost, whatever the energy cut

# With R = x² + y², Q = x² - y², O = r⁴ cos 4θ and D = r⁶ cos 6θ, `potential` and the longitudinal `field` hold the
# coefficients of the terms below. Both are integrated over one step, and scaled to changes of γβx and of β².
TERM_COUNT = 9
ONE, R1, R2, R3, Q, QR, O, OR, D = range(TERM_COUNT)  # noqa: E741
STEP_DTYPE = np.dtype(
    [
        ("drift", np.float32),  # distance from the previous step, over γ
        ("delay", np.float32),  # that distance in wavelengths
        ("potential", np.float32, TERM_COUNT),
        ("field", np.float32, TERM_COUNT),
        ("tip_x", np.float32),  # the vanes' distances from the axis
        ("tip_y", np.float32),
        ("radius", np.float32),  # r0
        ("mesh_radius", np.float32),  # r0, limited where the vanes flare so that the mesh stays fine
        ("min_slowness", np.float32),  # bounds on 1/β, from the energy cut
        ("max_slowness", np.float32),
        ("flutter", np.float32),  # relative amplitude of an ion's micromotion at the RF frequency
        ("cell_length", np.float32),
        ("period", np.float32),  # βλ
        ("gamma", np.float32),
    ]
)

type FieldSteps = NDArray[np.void]
type FieldStep = Any  # one record


@jit_inline
def _add_axial_term(field_step: FieldStep, amplitude: float, k: float, z: float) -> None:
    """Add the term `amplitude` I0(kr) cos kz."""
    potential = amplitude * math.cos(k * z)
    field = amplitude * k * math.sin(k * z)
    series = 1.0
    for term in range(ONE, R3 + 1):
        field_step["potential"][term] += series * potential
        field_step["field"][term] += series * field
        series *= (k / (2 * term + 2)) ** 2


@jit_inline
def _add_tapered_quadrupole(field_step: FieldStep, strength: float, k: float, z: float) -> float:
    """Set Crandall's quadrupole term `strength` sin³ kz of a matcher or fringe. Return sin³ kz."""
    sin = math.sin(k * z)
    cos = math.cos(k * z)
    field_step["potential"][Q] = strength * sin**3
    field_step["potential"][QR] = -strength * k * k * (6 * sin * cos * cos - 3 * sin**3) / 12
    field_step["field"][Q] = -strength * 3 * k * sin * sin * cos
    return sin**3


@jit_inline
def _add_regular_terms(field_step: FieldStep, previous: Cell, cell: Cell, fraction: float, sign: float) -> None:
    """Interpolate the coefficients linearly. As in PARMTEQM, their derivatives add no field."""

    def interpolate(first: float, last: float) -> float:
        return first + (last - first) * fraction

    k = math.pi / cell["length"]
    cos = math.cos(math.pi * fraction)
    _add_axial_term(field_step, sign * interpolate(previous["a10"], cell["a10"]), k, fraction * cell["length"])
    octupole = sign * interpolate(previous["octupole"], cell["octupole"])
    for term, series in ((O, 1.0), (OR, k * k / 20)):
        field_step["potential"][term] = series * octupole * cos
        field_step["field"][term] = series * octupole * k * math.sin(math.pi * fraction)
    field_step["potential"][Q] = interpolate(previous["quadrupole"], cell["quadrupole"])
    field_step["potential"][D] = interpolate(previous["dodecapole"], cell["dodecapole"])
    _set_vane_tips(
        field_step,
        interpolate(previous["aperture"], cell["aperture"]),
        interpolate(previous["modulation"], cell["modulation"]),
        sign * cos,
    )


@jit_inline
def _add_transition_terms(field_step: FieldStep, previous: Cell, cell: Cell, fraction: float, sign: float) -> None:
    k = math.pi / 2 / cell["length"]
    third_harmonic = compute_third_harmonic_fraction(cell["length"], cell["radius"])
    _add_axial_term(field_step, sign * previous["a10"] * (1 - third_harmonic), k, fraction * cell["length"])
    _add_axial_term(field_step, sign * previous["a10"] * third_harmonic, 3 * k, fraction * cell["length"])
    _set_vane_tips(
        field_step, previous["aperture"], previous["modulation"], sign * math.cos(math.pi / 2 * fraction) ** 2
    )


@jit_inline
def _set_vane_tips(field_step: FieldStep, aperture: float, modulation: float, excursion: float) -> None:
    """Set the tip distances. The x vanes are closest to the axis at an `excursion` of 1, and the y vanes at -1."""
    mean_radius = aperture * (modulation + 1) / 2
    depth = aperture * (modulation - 1) / 2
    field_step["tip_x"] = mean_radius - excursion * depth
    field_step["tip_y"] = mean_radius + excursion * depth


@jit_inline
def _scale_coefficients(field_step: FieldStep, ion: Ion, cell: Cell, voltage: float) -> None:
    """Convert the coefficients from fractions of half the vane `voltage` to changes of the ion's motion."""
    gamma = 1 + cell["energy"] / ion.mass
    drive = ion.charge * voltage / 2 / ion.mass
    field_step["flutter"] = 2 * drive * field_step["potential"][Q] * (ion.wavelength / (2 * math.pi)) ** 2 / gamma
    for term in range(TERM_COUNT):
        field_step["potential"][term] *= drive * cell["length"] / STEPS_PER_CELL
        field_step["field"][term] *= 2 * drive * cell["length"] / STEPS_PER_CELL / gamma**3
    field_step["gamma"] = gamma
    field_step["period"] = compute_speed(ion, cell["energy"]) * ion.wavelength
    field_step["cell_length"] = cell["length"]


@jit_inline
def _set_energy_cut(field_step: FieldStep, ion: Ion, energy: float, cut: float) -> None:
    field_step["min_slowness"] = 1 / compute_speed(ion, energy + min(cut, ion.mass))
    field_step["max_slowness"] = 1 / compute_speed(ion, max(energy - cut, energy / MAX_SLOWNESS_RATIO**2))


@jit_kernel
def compute_field_steps(cells: Cells, ion: Ion, amplitude: float, energy_cut: float) -> FieldSteps:
    """Return the steps of `cells`. `amplitude` scales the vane voltage; `energy_cut` (MeV) applies at cell ends."""
    steps = np.zeros(len(cells) * STEPS_PER_CELL, STEP_DTYPE)
    matcher_length = 0.0
    z = 0.0
    sign = 1.0
    last_step_length = 0.0
    for cell in cells:
        matcher_length += cell["length"] * (cell["kind"] == MATCHER)
    for cell_index, cell in enumerate(cells):
        previous = cells[max(cell_index - 1, 0)]
        kind = cell["kind"]
        length = cell["length"]
        for index in range(STEPS_PER_CELL):
            field_step = steps[cell_index * STEPS_PER_CELL + index]
            fraction = (index + 0.5) / STEPS_PER_CELL
            field_step["radius"] = field_step["tip_x"] = field_step["tip_y"] = cell["radius"]
            if kind in (MATCHER, FRINGE):
                span, position = (
                    (length, (1 + fraction) * length) if kind == FRINGE else (matcher_length, z + fraction * length)
                )
                taper = _add_tapered_quadrupole(field_step, cell["quadrupole"], math.pi / 2 / span, position)
                field_step["radius"] = field_step["tip_x"] = field_step["tip_y"] = cell["radius"] / math.sqrt(taper)
            elif kind == REGULAR:
                _add_regular_terms(field_step, previous, cell, fraction, sign)
            else:
                field_step["potential"][Q] = cell["quadrupole"]
                field_step["potential"][D] = cell["dodecapole"]
                if kind == TRANSITION:
                    _add_transition_terms(field_step, previous, cell, fraction, sign)
            field_step["mesh_radius"] = min(field_step["radius"], 1.5 * cell["radius"])
            _scale_coefficients(
                field_step,
                ion,
                cell,
                amplitude * (previous["voltage"] + (cell["voltage"] - previous["voltage"]) * fraction),
            )
            _set_energy_cut(field_step, ion, cell["energy"], energy_cut if index == STEPS_PER_CELL - 1 else math.inf)
            drift = (last_step_length + length / STEPS_PER_CELL) / 2
            last_step_length = length / STEPS_PER_CELL
            field_step["drift"] = drift / field_step["gamma"]
            field_step["delay"] = drift / ion.wavelength
        z = z + length
        sign = -sign if kind == REGULAR else sign
    return steps
