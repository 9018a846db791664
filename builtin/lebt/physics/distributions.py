"""Normalised entrance distributions: unbunched, and isotropic in (x, x', y, y')."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.particles import Particles

from .kernels import COORDINATE_COUNT, FOCUS, PHASE, XP, YP, X, Y

ENERGY_SPREAD = 1e-3
"""The relative half-width of the source's uniform energy distribution."""

WATERBAG, GAUSSIAN, KV = DISTRIBUTIONS = range(3)
GAUSSIAN_CUTOFF_SIGMAS = 3.5
"""The 4D truncation radius in sigmas, chosen so that the widest beam fits the pipe."""


def sample_unit_hypersphere(radius_squared: NDArray[np.floating], uniforms: NDArray[np.floating]) -> Particles:
    """Return particles in uniformly distributed 4D directions, scaled to `radius_squared` [particles].

    `uniforms` [5, particles], in 0..1, determine the directions, RF phases and energies.
    """
    angle_x, angle_y, x_fraction, phase, energy = uniforms
    particles = np.empty((COORDINATE_COUNT, len(x_fraction)), np.float32)
    for position, slope, fraction, angle in (X, XP, x_fraction, angle_x), (Y, YP, 1 - x_fraction, angle_y):
        amplitude = np.sqrt(radius_squared * fraction)
        particles[position] = amplitude * np.cos(2 * np.pi * angle)
        particles[slope] = amplitude * np.sin(2 * np.pi * angle)
    particles[FOCUS] = 1 / (1 + ENERGY_SPREAD * (2 * energy - 1))
    particles[PHASE] = np.pi * (2 * phase - 1)
    return particles


def generate_halton_points(point_count: int, bases: tuple[int, ...]) -> FloatArray:
    """Return the Halton sequence [bases, point_count] from index 1. Any prefix of it has low discrepancy."""
    points = np.zeros((len(bases), point_count))
    for values, base in zip(points, bases, strict=True):
        quotient = np.arange(1, point_count + 1)
        weight = 1.0
        while quotient.any():
            weight /= base
            quotient, digit = np.divmod(quotient, base)
            values += weight * digit
    return points


def _compute_waterbag_radii_squared(quantiles: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.asarray(6 * np.sqrt(quantiles))  # a 4D ball's volume grows as r⁴


@cache
def create_unit_waterbag(particle_count: int) -> Particles:
    """Return read-only particles that fill a 4D ball uniformly, with an rms of 1 in x, x', y and y'.

    They are Hammersley points, which give less sampling noise than random points.
    """
    radii_squared = _compute_waterbag_radii_squared((np.arange(particle_count) + 0.5) / particle_count)
    particles = sample_unit_hypersphere(radii_squared, generate_halton_points(particle_count, (2, 3, 5, 7, 11)))
    particles.flags.writeable = False
    return particles


def sample_unit_beam(distribution: int, particle_count: int, rng: np.random.Generator) -> Particles:
    """Draw independent particles, as TRACK does, from `distribution` with an rms of 1."""
    uniforms = rng.random((6, particle_count), np.float32)
    radii_squared: NDArray[np.floating] = np.full(particle_count, 4, np.float32)  # a KV distribution is a shell
    if distribution == WATERBAG:
        radii_squared = _compute_waterbag_radii_squared(uniforms[0])
    elif distribution == GAUSSIAN:
        radii_squared = _sample_gaussian_radii_squared(particle_count, rng)
    return sample_unit_hypersphere(radii_squared, uniforms[1:])


def _sample_gaussian_radii_squared(particle_count: int, rng: np.random.Generator) -> NDArray[np.floating]:
    """Sample r²/2 as the sum of two exponential variates, truncate it, and rescale to an rms of 1."""
    cutoff = GAUSSIAN_CUTOFF_SIGMAS**2 / 2
    half_radii_squared = rng.standard_exponential((2, particle_count + particle_count // 16 + 64), np.float32).sum(0)
    accepted_fraction = 1 - math.exp(-cutoff) * (1 + cutoff)
    mean = (2 - math.exp(-cutoff) * (2 + 2 * cutoff + cutoff**2)) / accepted_fraction
    radii_squared: NDArray[np.floating] = half_radii_squared[half_radii_squared < cutoff][:particle_count] * (4 / mean)
    return radii_squared
