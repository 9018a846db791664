"""An independent solver for the electrostatic field of modulated RFQ vanes, as a reference for the tracker.

It uses the charge simulation method: point charges inside one vane, with their mirror images, are fitted to give its
surface a potential of 1. Lengths are in r0. Run this file to print the tracker's multipole polynomials.
"""

from itertools import product

import numpy as np
from scipy.optimize import brentq
from scipy.special import i0, iv

PROBE_RADIUS = 0.45


def solve_two_term(m, k):
    """Return (minimum aperture, A10) of the two-term potential, for modulation `m` and wavenumber `k`."""

    def compute_a10(a):
        return (m * m - 1) / (m * m * i0(k * a) + i0(m * k * a))

    aperture = brentq(lambda a: a * a - 1 + compute_a10(a) * i0(k * a), 0.1, 1.1)
    return aperture, compute_a10(aperture)


def _sample_surface(m, k, tip_radius, axial_count, azimuthal_count, depth):
    """Return points [axial_count * azimuthal_count, 3] at `depth` below the surface of one cell of the x vane."""
    aperture, a10 = solve_two_term(m, k)

    def solve_tip_offsets(positions):
        def compute_potential_error(x, z):
            return x * x + a10 * i0(k * x) * np.cos(k * z) - 1

        return np.array([[brentq(compute_potential_error, 0.05, m * aperture + 1e-6, args=z)] for z in positions])

    z = (np.arange(axial_count) + 0.5) / axial_count * np.pi / k
    angle = (np.arange(azimuthal_count) + 0.5) / azimuthal_count * np.pi
    slope = (solve_tip_offsets(z + 1e-4) - solve_tip_offsets(z - 1e-4)) / 2e-4 * np.cos(angle)
    radial_depth = depth / np.hypot(1, slope)
    x = solve_tip_offsets(z) + tip_radius - (tip_radius - radial_depth) * np.cos(angle)
    return np.stack([x, (tip_radius - radial_depth) * np.sin(angle), z[:, None] - radial_depth * slope], -1).reshape(
        -1, 3
    )


def _compute_potential_matrix(points, charges, cell_length):
    """Return the potential [points, charges] at `points` of a unit charge, with its images, at each of `charges`."""
    total = 0
    for flip_x, flip_y, is_y_vane in product((1, -1), (1, -1), (False, True)):
        x, y, z = charges.T * [[flip_x], [flip_y], [1]]
        x, y, z, sign = (y, x, cell_length - z, -1) if is_y_vane else (x, y, z, 1)
        transverse_squared = (points[:, :1] - x) ** 2 + (points[:, 1:2] - y) ** 2
        for flip_z, period in product((1, -1), range(-5, 6)):
            total = total + sign / np.sqrt(
                transverse_squared + (points[:, 2:] - flip_z * z - 2 * cell_length * period) ** 2
            )
    return total


def solve_multipoles(m, k, tip_radius):
    """Return A10 over its two-term value, the r⁴ cos 4θ coefficient over A10, A01 and A03."""
    cell_length = np.pi / k
    r = PROBE_RADIUS
    charges = _sample_surface(m, k, tip_radius, 9, 12, 0.3)
    surface = _sample_surface(m, k, tip_radius, 16, 20, 0)
    magnitudes = np.linalg.lstsq(_compute_potential_matrix(surface, charges, cell_length), np.ones(len(surface)))[0]
    angle, z = (np.mgrid[0.5:8, 0.5:8] / 8 * np.reshape([np.pi / 2, cell_length], (2, 1, 1))).reshape(2, -1)
    probes = np.column_stack([r * np.cos(angle), r * np.sin(angle), z])
    potential = _compute_potential_matrix(probes, charges, cell_length) @ magnitudes
    a10 = 2 * np.mean(potential * np.cos(k * z)) / i0(k * r)
    a12 = 4 * np.mean(potential * np.cos(4 * angle) * np.cos(k * z)) / iv(4, k * r)
    a01, a03 = (2 * np.mean(potential * np.cos(order * angle)) / r**order for order in (2, 6))
    return a10 / solve_two_term(m, k)[1], a12 * (k / 2) ** 4 / 24 / a10, a01, a03


if __name__ == "__main__":
    m, k = (axis.ravel() for axis in np.meshgrid(np.linspace(1.02, 2, 8), np.linspace(0.6, 1.85, 8)))
    terms = np.column_stack([k**0, k, k * k, (m - 1) ** 2, k * (m - 1) ** 2, (m - 1) ** 3])
    for tip_radius in (0.75, 1.0):
        solved = np.array([solve_multipoles(*cell, tip_radius) for cell in zip(m, k, strict=True)])
        polynomials = np.linalg.lstsq(terms, solved)[0]
        print(tip_radius, polynomials.T.round(4).tolist(), abs(terms @ polynomials - solved).max(axis=0))
