"""The ion species and the elements of the line, from TRACK's input files for ATLAS."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .kernels import BUNCHER, DRIFT, ELEMENT_DTYPE, QUADRUPOLE, Lattice

# U-238 34+ at 30.5 keV/u. At 0.8 % of the speed of light, non-relativistic mechanics suffice.
ENERGY_KEV_PER_U = 30.5
BEAM_VOLTAGE_KV = ENERGY_KEV_PER_U * 238 / 34  # kinetic energy over charge
BETA_GAMMA = math.sqrt(2 * ENERGY_KEV_PER_U / 931_494.1)

PIPE_APERTURE_M = 0.03
BUNCHER_APERTURE_M = 0.01
BUNCHER_WAVELENGTH_M = 299_792_458 / 12.125e6
BUNCHER_HARMONICS_KV = (5.27467, -1.51054, 0.91754, -0.63022)
BUNCHER_ENERGY_SPREAD = 0.016  # relative rms, at those amplitudes
TRIPLET = ((10.012, 0.17145), (-10.33, 0.27305), (7.774, 0.17145))  # kV, m

# The fraction of the buncher's voltage that an ion gains, derived from the resulting energy spread.
TRANSIT_TIME_FACTOR = BUNCHER_ENERGY_SPREAD * BEAM_VOLTAGE_KV * math.sqrt(2) / math.hypot(*BUNCHER_HARMONICS_KV)


class QuadrupoleFit(NamedTuple):
    """Quadrupole field constants that are fitted to TRACK's runs and replace its field maps."""

    shortening_m: float
    """The element's length minus the effective length of its field."""
    doublet_shift_m: float
    """The offset of each field in a doublet from its element's centre, towards the other quadrupole."""
    dodecapole: float
    """The ratio of the dodecapole field to the quadrupole field at the aperture radius."""


DEFAULT_FIT = QuadrupoleFit(shortening_m=0.0282, doublet_shift_m=0.0080, dodecapole=0.085)
"""The fit to all four runs, as printed by benchmarks/tracker_accuracy.py."""


def _create_element(kind: int, length_m: float, aperture_m: float, **fields: float | Sequence[float]) -> Lattice:
    element = np.zeros(1, ELEMENT_DTYPE)
    for name, value in {"kind": kind, "length": length_m, "aperture": aperture_m, **fields}.items():
        element[name] = value
    return element


def create_drift(length_m: float) -> Lattice:
    """Return a one-element lattice with a drift of `length_m`."""
    return _create_element(DRIFT, length_m, PIPE_APERTURE_M)


def create_buncher(voltage_kv: float, length_m: float) -> Lattice:
    """Return a buncher whose first harmonic has the amplitude `voltage_kv`. The other harmonics scale with it."""
    return _create_element(
        BUNCHER,
        length_m,
        BUNCHER_APERTURE_M,
        strength=TRANSIT_TIME_FACTOR * voltage_kv / BEAM_VOLTAGE_KV,
        wave_number=2 * math.pi / (BETA_GAMMA * BUNCHER_WAVELENGTH_M),
        harmonics=[amplitude / BUNCHER_HARMONICS_KV[0] for amplitude in BUNCHER_HARMONICS_KV],
    )


def create_quadrupole(
    voltage_kv: float, length_m: float, fit: QuadrupoleFit = DEFAULT_FIT, shift_m: float = 0.0
) -> Lattice:
    """Return a quadrupole with `voltage_kv` between adjacent electrodes, which are tangent to the aperture.

    A positive voltage focuses x. `shift_m` offsets the field downstream from the element's centre.
    """
    return _create_element(
        QUADRUPOLE,
        length_m,
        PIPE_APERTURE_M,
        strength=voltage_kv / (2 * BEAM_VOLTAGE_KV * PIPE_APERTURE_M**2),
        field_start=fit.shortening_m / 2 + shift_m,
        field_length=length_m - fit.shortening_m,
        dodecapole=fit.dodecapole,
    )


def build_lattice(quadrupoles_kv: Sequence[float], buncher_kv: float, fit: QuadrupoleFit = DEFAULT_FIT) -> Lattice:
    """Return the lattice of the whole line, where `quadrupoles_kv` are the voltages of Q1 to Q6."""
    q1, q2, q3, q4, q5, q6 = (
        create_quadrupole(voltage, 0.175, fit, direction * fit.doublet_shift_m)
        for voltage, direction in zip(quadrupoles_kv, (1, -1) * 3, strict=True)
    )
    q7, q8, q9 = (create_quadrupole(voltage, length, fit) for voltage, length in TRIPLET)
    sections = [
        [create_drift(0.4642), create_buncher(buncher_kv, 0.24)],
        [create_drift(0.427), q1, q2],
        [create_drift(0.891), q3, q4],
        [create_drift(1.169), q5, q6],
        [create_drift(1.324), q7, q8, q9],
        [create_drift(0.003175)],
    ]
    return np.concatenate([element for section in sections for element in section])
