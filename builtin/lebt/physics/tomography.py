"""Maximum-entropy tomography: reconstruct weighted particles from images of the entrance beam."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_kernel
from beamtwin.physics.particles import Particles

from .background import estimate_saturation, remove_background
from .distributions import generate_halton_points, sample_unit_hypersphere
from .ellipsoid import SHELL_COUNT, SHELL_WIDTH, EllipsoidFit, fit_ellipsoid
from .kernels import FOCUS, PHASE
from .screens import Screens, compute_pixel_indices, split_pixels

SWEEP_COUNT = 4
# A fraction of the beam per pixel. Pixel values below this, or below the noise, barely change the ellipsoidal prior.
REGULARIZATION = 2e-5
# Fractions of the particles and of the weight that are spread over all shells, so that reweighting can form a halo.
HALO_PARTICLE_FRACTION = 0.08
HALO_WEIGHT_FRACTION = 0.004


class NoBeamError(Exception):
    """The image at `image_index` has no beam above its noise."""

    def __init__(self, image_index: int) -> None:
        self.image_index = image_index


class ReconstructedBeam(NamedTuple):
    """Weighted particles, any prefix of which is a coarser sample of the same distribution."""

    particles: Particles
    weights: Particles  # they sum to 1
    ellipsoid: EllipsoidFit
    noise: float  # rms pixel noise over the image's peak, averaged over the images
    saturation: float  # maximum over the images


def reconstruct_beam(
    screens: Screens, images: Sequence[NDArray[np.floating]], particle_count: int
) -> ReconstructedBeam:
    """Return the beam of `particle_count` particles that reproduces `images` and is closest to an ellipsoidal prior."""
    pixels = np.concatenate([image.ravel() for image in images], dtype=np.float64)
    noises = []
    noise_over_peak = 0.0
    for index, image in enumerate(split_pixels(screens, pixels)):
        noise = remove_background(image)
        if not (total := image.sum()) > 0:
            raise NoBeamError(index)
        noises.append(noise / total)
        noise_over_peak += noise / image.max() / len(screens)
        image /= total
    max_saturation = max(map(estimate_saturation, split_pixels(screens, pixels)))
    try:
        ellipsoid = fit_ellipsoid(screens, pixels)
    except np.linalg.LinAlgError as error:  # the images are mutually inconsistent
        raise NoBeamError(0) from error
    shell_fractions: FloatArray = (
        1 - HALO_PARTICLE_FRACTION
    ) * ellipsoid.profile + HALO_PARTICLE_FRACTION / SHELL_COUNT
    prior = (
        ((1 - HALO_WEIGHT_FRACTION) * ellipsoid.profile + HALO_WEIGHT_FRACTION / SHELL_COUNT)
        / shell_fractions
        / particle_count
    )
    cholesky_factor = np.asarray(np.linalg.cholesky(ellipsoid.covariance), np.float64)
    particles, weights = _populate_shells(
        *_create_unit_shell(particle_count), shell_fractions, prior, cholesky_factor, ellipsoid.center
    )
    _reweight_particles(particles, weights, screens, pixels, REGULARIZATION + np.array(noises))
    return ReconstructedBeam(particles, weights, ellipsoid, noise_over_peak, max_saturation)


@cache
def _create_unit_shell(particle_count: int) -> tuple[Particles, FloatArray]:
    """Return particles on the unit hypersphere, and a radial quantile for each."""
    quantiles, *uniforms = generate_halton_points(particle_count, (7, 2, 3, 5, 11, 13))
    return sample_unit_hypersphere(np.ones(particle_count), np.array(uniforms)), quantiles


@jit_kernel
def _populate_shells(
    unit_beam: Particles,
    quantiles: FloatArray,
    shell_fractions: FloatArray,
    shell_weights: FloatArray,
    cholesky_factor: FloatArray,
    center: FloatArray,
) -> tuple[Particles, Particles]:
    """Distribute the particles over the shells by `shell_fractions`, then apply `cholesky_factor` and `center`."""
    particles = np.empty_like(unit_beam)
    weights = np.empty(len(quantiles), np.float32)
    radii = np.empty_like(weights)
    cumulative = np.cumsum(shell_fractions)
    lookup_table = np.searchsorted(cumulative, np.arange(1024) / 1024)
    for i in range(len(quantiles)):
        shell = lookup_table[int(quantiles[i] * 1024)]
        while shell < SHELL_COUNT - 1 and cumulative[shell] < quantiles[i]:
            shell += 1
        radii[i] = SHELL_WIDTH * (shell + 1 - (cumulative[shell] - quantiles[i]) / shell_fractions[shell])
        weights[i] = shell_weights[shell]
    for row in range(4):
        a = f32(cholesky_factor[row, 0])
        b = f32(cholesky_factor[row, 1])
        c = f32(cholesky_factor[row, 2])
        d = f32(cholesky_factor[row, 3])
        offset = f32(center[row])
        for i in range(len(quantiles)):
            particles[row, i] = offset + radii[i] * (
                a * unit_beam[0, i] + b * unit_beam[1, i] + c * unit_beam[2, i] + d * unit_beam[3, i]
            )
    for row in (FOCUS, PHASE):
        for i in range(len(quantiles)):
            particles[row, i] = unit_beam[row, i]
    return particles, weights


@jit_kernel
def _reweight_particles(
    particles: Particles, weights: Particles, screens: Screens, pixels: FloatArray, regularization: FloatArray
) -> None:
    """Apply maximum-entropy tomography (MENT, Minerbo 1979): each pixel scales the weights of its particles."""
    pixel_indices = np.empty((len(screens), len(weights)), np.int32)
    for index, screen in enumerate(screens):
        compute_pixel_indices(
            particles[screen.coordinate[0]], particles[screen.coordinate[1]], screen, pixel_indices[index]
        )
    factors = np.ones(len(pixels))
    for _ in range(SWEEP_COUNT):
        for index, screen in enumerate(screens):
            size = screen.pixels[0] * screen.pixels[1]
            indices = pixel_indices[index]
            histogram = np.zeros(size + 1, np.float32)  # bin 0 collects the particles outside the screen
            for i in range(len(weights)):
                histogram[np.uint32(indices[i] + 1)] += weights[i]
            on_screen = histogram[1:].sum()
            ratios = np.ones(size + 1, np.float32)
            for pixel in range(size):
                flat_index = screen.start + pixel
                factor = (pixels[flat_index] + regularization[index]) / (
                    histogram[pixel + 1] / on_screen / factors[flat_index] + regularization[index]
                )
                ratios[pixel + 1] = factor / factors[flat_index]
                factors[flat_index] = factor
            for i in range(len(weights)):
                weights[i] *= ratios[np.uint32(indices[i] + 1)]
    weights /= weights.sum()
