"""Particle coordinates, the quasi-random entrance beam and the statistics of the exit beam."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray
from scipy.stats import qmc

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_inline, jit_kernel
from beamtwin.physics.particles import MIN_SURVIVORS, Particles, Real, evaluate_sine_series

from .cells import Ion, compute_speed

# Row indices of a particle array. PX and PY are γβx and γβy; TURNS is the RF phase on arrival, in turns; SLOWNESS is
# 1/βz. A lost ion has a slowness of 0, which stops it without a branch.
X, PX, Y, PY, TURNS, SLOWNESS = range(6)
COORDINATE_COUNT = 6


class BeamParameters(NamedTuple):
    """A round 4D waterbag. With the default spreads it is unbunched and monoenergetic."""

    energy: float
    current: float  # mA
    emittance: float  # normalised rms, cm*mrad
    alpha: float
    beta: float  # cm/rad
    phase_spread: float = 180.0  # half-width, in degrees
    energy_spread: float = 0.0  # half-width
    phase: float = -90.0  # of the centre, in degrees


@jit_inline
def approximate_sine(turns: Real) -> Real:
    """Return sin(2π `turns`) to 4e-6."""
    folded = turns - np.floor(turns + f32(0.5))
    folded = max(min(folded, f32(0.5) - folded), f32(-0.5) - folded)
    return evaluate_sine_series(folded * f32(2 * math.pi))


@lru_cache(maxsize=4)
def _generate_sobol_points(count: int) -> NDArray[np.uint32]:
    points = qmc.Sobol(COORDINATE_COUNT, rng=0).random_base2(math.ceil(math.log2(count)))[:count]
    return np.ascontiguousarray(points.T * 2**32, np.uint32)


def sample_waterbag(beam: BeamParameters, ion: Ion, particle_count: int, seed: int, row: int) -> Particles:
    """Return `particle_count` particles of `beam`, from Sobol points with a digital shift per `seed` and `row`."""
    xor_masks = np.random.SeedSequence([seed, row]).generate_state(COORDINATE_COUNT).astype(np.uint32)
    return _map_to_waterbag(_generate_sobol_points(particle_count), xor_masks, beam, ion)


def displace_beam(particles: Particles, momentum: float, x: float, y: float, angle_x: float, angle_y: float) -> None:
    """Offset `particles` in place by `x` and `y` (mm) and by `angle_x` and `angle_y` (mrad). `momentum` is γβ."""
    for row, offset in (
        (X, x / 10),
        (Y, y / 10),
        (PX, 1e-3 * angle_x * momentum),
        (PY, 1e-3 * angle_y * momentum),
    ):
        particles[row] += offset


@jit_kernel
def _map_to_waterbag(
    points: NDArray[np.uint32], xor_masks: NDArray[np.uint32], beam: BeamParameters, ion: Ion
) -> Particles:
    particles = np.empty(points.shape, np.float32)
    for row in range(COORDINATE_COUNT):
        for i in range(points.shape[1]):
            particles[row, i] = f32(points[row, i] ^ xor_masks[row]) * f32(2.0**-32)
    momentum = compute_speed(ion, beam.energy) * (1 + beam.energy / ion.mass)
    emittance = 1e-3 * beam.emittance / momentum
    size = math.sqrt(emittance * beam.beta)
    momentum_spread = momentum * math.sqrt(emittance / beam.beta)
    for i in range(points.shape[1]):
        phase, radius, x_fraction, angle_x, angle_y, energy = particles[:, i]
        action = 6 * math.sqrt(radius)  # a 4D ball's volume grows as r⁴
        for position, slope, fraction, angle in ((X, PX, x_fraction, angle_x), (Y, PY, f32(1) - x_fraction, angle_y)):
            amplitude = math.sqrt(action * fraction)
            u = amplitude * approximate_sine(angle + f32(0.25))
            v = amplitude * approximate_sine(angle)
            particles[position, i] = size * u
            particles[slope, i] = momentum_spread * (v - beam.alpha * u)
        particles[TURNS, i] = (beam.phase + beam.phase_spread * (2 * phase - 1)) / 360
        particles[SLOWNESS, i] = 1 / compute_speed(ion, beam.energy + beam.energy_spread * (2 * energy - 1))
    return particles


@jit_inline
def _compute_emittance(a: FloatArray, b: FloatArray) -> float:
    mean_a = a.mean()
    mean_b = b.mean()
    aa = 0.0
    ab = 0.0
    bb = 0.0
    for i in range(len(a)):
        da = a[i] - mean_a
        db = b[i] - mean_b
        aa = aa + da * da
        ab = ab + da * db
        bb = bb + db * db
    return math.sqrt(max(aa * bb - ab * ab, 0.0)) / len(a)


@jit_kernel
def compute_beam_statistics(survivors: Particles, ion: Ion) -> tuple[float, float, float, float]:
    """Return the mean energy and the rms emittances: longitudinal (MeV*deg), and normalised x and y (cm*mrad)."""
    count = survivors.shape[1]
    if count < MIN_SURVIVORS:
        return math.nan, math.nan, math.nan, math.nan
    sin = cos = 0.0
    for turns in survivors[TURNS]:
        sin = sin + approximate_sine(turns)
        cos = cos + approximate_sine(turns + f32(0.25))
    mean_phase = math.atan2(sin, cos) / (2 * math.pi)
    columns = np.empty((COORDINATE_COUNT, count))
    for i in range(count):
        for row in range(COORDINATE_COUNT):
            columns[row, i] = survivors[row, i]
        phase_offset = columns[TURNS, i] - mean_phase
        slowness = columns[SLOWNESS, i]
        columns[TURNS, i] = 360 * (phase_offset - np.floor(phase_offset + 0.5))
        columns[SLOWNESS, i] = ion.mass * (slowness / math.sqrt(slowness * slowness - 1) - 1)
    phases = columns[TURNS]
    energies = columns[SLOWNESS]
    transverse = 1e3 * _compute_emittance(columns[X], columns[PX]), 1e3 * _compute_emittance(columns[Y], columns[PY])
    return energies.mean(), _compute_emittance(phases, energies), transverse[0], transverse[1]
