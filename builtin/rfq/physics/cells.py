"""The cell table of an RFQ, and the kinematics of its ion."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from beamtwin.physics.jit import jit_inline

SPEED_OF_LIGHT = 2.99792458e10  # cm/s
ATOMIC_MASS_UNIT = 931.494  # MeV

# Cell kinds (radial matcher, modulated, transition, unmodulated, exit fringe), and PARMTEQM's letters for them.
MATCHER, REGULAR, TRANSITION, UNMODULATED, FRINGE = range(5)
CELL_KIND_LETTERS = ("R", "", "T", "M", "F")

# Every value except the length applies at the cell's exit. The potential is V/2 sin(RF phase) times
#   quadrupole r² cos 2θ + dodecapole r⁶ cos 6θ + (a10 I0(kr) + octupole r⁴ (1 + k²r²/20) cos 4θ) cos kz.
CELL_DTYPE = np.dtype(
    [
        ("kind", np.int64),
        ("length", np.float64),
        ("voltage", np.float64),  # MV, between vanes
        ("energy", np.float64),  # of the synchronous particle
        ("phase", np.float64),  # synchronous, in rad
        ("radius", np.float64),  # r0, the distance of the four vanes from the axis at quadrupole symmetry
        ("aperture", np.float64),  # minimum distance of the vanes from the axis
        ("modulation", np.float64),  # maximum distance over minimum distance
        ("a10", np.float64),
        ("quadrupole", np.float64),
        ("octupole", np.float64),
        ("dodecapole", np.float64),
    ]
)

type Cells = NDArray[np.void]
type Cell = Any  # one record


class Ion(NamedTuple):
    """The ion species and RF wavelength of an RFQ."""

    mass: float  # MeV
    charge: float  # elementary charges
    wavelength: float  # of the RF


@jit_inline
def compute_speed(ion: Ion, energy: float) -> float:
    """Return β = v/c of `ion` at the kinetic `energy` (MeV)."""
    return math.sqrt(energy * (energy + 2 * ion.mass)) / (energy + ion.mass)


def compute_gamma_beta(ion: Ion, energy: float) -> float:
    """Return γβ of `ion` at the kinetic `energy` (MeV)."""
    return math.sqrt(energy * (energy + 2 * ion.mass)) / ion.mass


@jit_inline
def approximate_bessel_i0(x: float) -> float:
    """Return the modified Bessel function I0(`x`), accurate to 1e-6 up to x = 4."""
    q = x * x / 4
    tail = 1 / 14400 + q * (1 / 518400 + q * (1 / 25401600 + q * (1 / 1625702400)))
    return 1 + q * (1 + q * (1 / 4 + q * (1 / 36 + q * (1 / 576 + q * tail))))


@jit_inline
def compute_third_harmonic_fraction(length: float, radius: float) -> float:
    """Return the third harmonic's fraction of a transition cell's potential, which gives the vanes zero exit slope."""
    k = math.pi / 2 / length
    first = approximate_bessel_i0(k * radius)
    third = 3 * approximate_bessel_i0(3 * k * radius)
    return first / (first + third)
