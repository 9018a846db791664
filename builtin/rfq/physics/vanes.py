"""Multipole coefficients of vanes whose tips follow the two-term potential with a constant transverse radius."""

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_inline

from .cells import Cell, approximate_bessel_i0

# Polynomial fits to solutions of Laplace's equation (tests/support/vane_field.py), keyed by the tip radius over r0.
# The terms are 1, κ, κ², μ², κμ² and μ³, where κ = k r0 and μ = m - 1. The rows are A10 over its two-term value, the
# octupole over A10, A01 and A03. They are accurate to 0.005 for κ from 0.6 to 1.85 and m up to 2.
MULTIPOLE_FITS = {
    0.75: np.array(
        [
            [0.9961, -0.0858, -0.019, 0.0502, -0.0186, -0.012],
            [0.158, -0.119, 0.1981, -0.0387, 0.0382, -0.0106],
            [0.9566, 0.017, -0.0063, 0.0665, 0.0292, -0.05],
            [0.0318, 0.0037, -0.0015, -0.0146, 0.0183, -0.0086],
        ]
    ),
    1.0: np.array(
        [
            [1.0516, -0.0787, -0.0222, 0.0369, -0.016, -0.0075],
            [0.052, -0.1111, 0.1585, -0.0912, 0.0463, 0.0086],
            [0.9843, 0.0127, -0.0045, 0.0167, 0.0388, -0.0327],
            [0.0093, 0.0017, -0.0007, -0.0363, 0.0179, 0.0021],
        ]
    ),
}


@jit_inline
def iterate_two_term_potential(modulation: float, k: float, radius: float, aperture: float) -> tuple[float, float]:
    """Return (A10, aperture) of ideal vanes. Each call reduces the error of the estimate `aperture` about tenfold."""
    m2 = modulation * modulation
    i0_min = approximate_bessel_i0(k * aperture)
    i0_max = approximate_bessel_i0(modulation * k * aperture)
    new_aperture = radius * np.sqrt((i0_min + i0_max) / (m2 * i0_min + i0_max))
    return (m2 - 1) / (m2 * i0_min + i0_max), new_aperture


@jit_inline
def _evaluate_polynomial(coefficients: FloatArray, kappa: float, mu: float) -> float:
    kappa_terms = coefficients[0] + kappa * (coefficients[1] + kappa * coefficients[2])
    return float(kappa_terms + mu * mu * (coefficients[3] + kappa * coefficients[4] + mu * coefficients[5]))


@jit_inline
def set_multipoles(cell: Cell, ideal_a10: float, k: float, polynomials: FloatArray) -> None:
    """Set the multipoles of `cell` from its radius and modulation, the wave number `k` and `polynomials`."""
    radius = cell["radius"]
    kappa = k * radius
    mu = cell["modulation"] - 1
    cell["a10"] = ideal_a10 * _evaluate_polynomial(polynomials[0], kappa, mu)
    cell["octupole"] = cell["a10"] * _evaluate_polynomial(polynomials[1], kappa, mu) / radius**4
    cell["quadrupole"] = _evaluate_polynomial(polynomials[2], kappa, mu) / radius**2
    cell["dodecapole"] = _evaluate_polynomial(polynomials[3], kappa, mu) / radius**6
