"""Fit a 4D distribution with ellipsoidal symmetry to a set of phase-space images.

The distribution is a sum of thin shells. Each projects to a uniformly filled ellipse on every screen, so the images
determine each shell's fraction of the beam. This distinguishes a hollow beam from a peaked one, even beyond the
screens' edges.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_inline, jit_kernel

from .background import compute_pixel_moments
from .screens import Screen, Screens

SHELL_COUNT = 48
SHELL_WIDTH = 0.1  # in rms radii
_FIT_ITERATIONS = 6
_PROFILE_ITERATIONS = 40
_SUBSAMPLES = 3  # per pixel, along each axis
_MIN_RING_FRACTION = 1e-9  # prevents division by zero for a count beyond the last shell


class EllipsoidFit(NamedTuple):
    """The moments and radial profile of a fitted beam."""

    center: FloatArray  # x, x', y, y' in m and rad
    covariance: FloatArray
    profile: FloatArray  # each shell's fraction of the beam
    misfit: float  # mean total variation distance between the rendered and the observed images


@jit_inline
def _compute_shell_indices(screen: Screen, center: FloatArray, covariance: FloatArray) -> NDArray[np.int32]:
    """Return the innermost shell that covers each subpixel of `screen`, or `SHELL_COUNT` if none does."""
    a = screen.coordinate[0]
    b = screen.coordinate[1]
    scale = 1 / (SHELL_WIDTH**2 * (covariance[a, a] * covariance[b, b] - covariance[a, b] ** 2))
    aa = scale * covariance[b, b]
    ab = -2 * scale * covariance[a, b]
    bb = scale * covariance[a, a]
    shells = np.empty((screen.pixels[0] * _SUBSAMPLES, screen.pixels[1] * _SUBSAMPLES), np.int32)
    origin = screen.edge[1] - center[b]
    pitch = screen.pitch[1] / _SUBSAMPLES
    for i in range(shells.shape[0]):
        u = screen.edge[0] + screen.pitch[0] * (i + 0.5) / _SUBSAMPLES - center[a]
        for j in range(shells.shape[1]):
            v = origin + pitch * (j + 0.5)
            radius = math.sqrt(abs(aa * u * u + ab * u * v + bb * v * v)) + 0.5
            shells[i, j] = np.int32(radius if radius < SHELL_COUNT else SHELL_COUNT)
    return shells


@jit_inline
def _get_image(screen: Screen, pixels: FloatArray) -> FloatArray:
    rows = screen.pixels[0]
    columns = screen.pixels[1]
    return pixels[screen.start : screen.start + rows * columns].reshape(rows, columns)


@jit_inline
def _accumulate_rings(shells: NDArray[np.int32], image: FloatArray, observed: FloatArray, response: FloatArray) -> None:
    """Bin `image` into the rings `observed`, and set `response` [rings, shells] to each shell's contribution."""
    counts = np.zeros((SHELL_COUNT + 1, SHELL_COUNT + 1), np.int32)
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            ring = shells[i * _SUBSAMPLES + _SUBSAMPLES // 2, j * _SUBSAMPLES + _SUBSAMPLES // 2]
            observed[ring] += image[i, j]
            if ring < SHELL_COUNT:
                for k in range(_SUBSAMPLES):
                    for m in range(_SUBSAMPLES):
                        counts[ring, shells[i * _SUBSAMPLES + k, j * _SUBSAMPLES + m]] += 1
    for ring in range(SHELL_COUNT):
        covered = 0
        for shell in range(SHELL_COUNT):
            covered += counts[ring, shell]
            response[ring, shell] = covered / (shell + 0.5) ** 2


@jit_inline
def _deconvolve_profile(profile: FloatArray, observed: FloatArray, response: FloatArray) -> None:
    """Update `profile` by Richardson-Lucy iterations with a doubled step. Each screen is normalised separately."""
    acceptance = response.sum(axis=1)
    numerator = np.empty(SHELL_COUNT)
    denominator = np.empty(SHELL_COUNT)
    for iteration in range(_PROFILE_ITERATIONS):
        numerator[:] = 0.0
        denominator[:] = 1e-30
        for screen in range(len(observed)):
            total = 0.0
            for shell in range(SHELL_COUNT):
                total += acceptance[screen, shell] * profile[shell]
            for shell in range(SHELL_COUNT):
                denominator[shell] += acceptance[screen, shell] / total
            for ring in range(SHELL_COUNT):
                if observed[screen, ring] > 0:
                    expected = _MIN_RING_FRACTION * total
                    for shell in range(SHELL_COUNT):
                        expected += response[screen, ring, shell] * profile[shell]
                    for shell in range(SHELL_COUNT):
                        numerator[shell] += response[screen, ring, shell] * (observed[screen, ring] / expected)
        for shell in range(SHELL_COUNT):
            ratio = numerator[shell] / denominator[shell]
            acceleration = min(ratio, 2.0) if iteration % 4 < 3 else 1.0
            profile[shell] = max(profile[shell] * ratio * acceleration, 1e-12)
        profile /= profile.sum()


@jit_inline
def _render_image(shells: NDArray[np.int32], profile: FloatArray, image: FloatArray) -> None:
    density = np.zeros(SHELL_COUNT + 1)
    for shell in range(SHELL_COUNT - 1, -1, -1):
        density[shell] = density[shell + 1] + profile[shell] / (shell + 0.5) ** 2
    image[:] = 1e-300
    for i in range(shells.shape[0]):
        for j in range(image.shape[1]):
            for m in range(_SUBSAMPLES):
                image[i // _SUBSAMPLES, j] += density[shells[i, j * _SUBSAMPLES + m]]
    image /= image.sum()


@jit_kernel
def _refit_and_render(
    screens: Screens, pixels: FloatArray, center: FloatArray, covariance: FloatArray, profile: FloatArray
) -> FloatArray:
    """Update `profile` in place, and return the pixels of the beam that it then describes."""
    observed = np.zeros((len(screens), SHELL_COUNT + 1))
    response = np.zeros((len(screens), SHELL_COUNT, SHELL_COUNT))
    shells = [_compute_shell_indices(screen, center, covariance) for screen in screens]
    for index in range(len(screens)):
        _accumulate_rings(shells[index], _get_image(screens[index], pixels), observed[index], response[index])
    _deconvolve_profile(profile, observed, response)
    rendered = np.empty_like(pixels)
    for index in range(len(screens)):
        _render_image(shells[index], profile, _get_image(screens[index], rendered))
    return rendered


@jit_kernel
def _compute_moments(screens: Screens, pixels: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the centre [4] and covariance [4, 4] of the images. A pair that no screen shows is uncorrelated."""
    center = np.zeros(4)
    covariance = np.zeros((4, 4))
    counts = np.zeros((4, 4))
    for screen in screens:
        u, v, uu, vv, uv = compute_pixel_moments(_get_image(screen, pixels))
        a = screen.coordinate[0]
        b = screen.coordinate[1]
        center[a] += screen.edge[0] + screen.pitch[0] * (u + 0.5)
        center[b] += screen.edge[1] + screen.pitch[1] * (v + 0.5)
        covariance[a, a] += (uu + 1 / 12) * screen.pitch[0] ** 2
        covariance[b, b] += (vv + 1 / 12) * screen.pitch[1] ** 2
        covariance[a, b] += uv * screen.pitch[0] * screen.pitch[1]
        covariance[b, a] += uv * screen.pitch[0] * screen.pitch[1]
        for row in (a, b):
            counts[row, a] += 1
            counts[row, b] += 1
    for row in range(4):
        center[row] /= counts[row, row]
        for column in range(4):
            covariance[row, column] /= max(counts[row, column], 1)
    return center, covariance


def fit_ellipsoid(screens: Screens, pixels: FloatArray) -> EllipsoidFit:
    """Fit an ellipsoidal beam to `pixels`, the concatenated images of `screens`, each of which sums to 1.

    Fixed-point iteration matches the moments of the rendered images to the observed ones, which corrects for both the
    pixel width and the truncation at the screens' edges.
    """
    observed_center, observed_covariance = _compute_moments(screens, pixels)
    scales = np.sqrt(np.outer(observed_covariance.diagonal(), observed_covariance.diagonal()))
    center = observed_center
    covariance = _make_positive_definite(observed_covariance, scales)
    profile = np.full(SHELL_COUNT, 1 / SHELL_COUNT)
    for _ in range(_FIT_ITERATIONS):
        rendered = _refit_and_render(screens, pixels, center, covariance, profile)
        rendered_center, rendered_covariance = _compute_moments(screens, rendered)
        center = center + observed_center - rendered_center
        covariance = _make_positive_definite(covariance + observed_covariance - rendered_covariance, scales)
    return EllipsoidFit(center, covariance, profile, float(np.abs(rendered - pixels).sum()) / (2 * len(screens)))


def _make_positive_definite(covariance: FloatArray, scales: FloatArray) -> FloatArray:
    """Clip the eigenvalues of `covariance / scales`. Moments from different shots need not be consistent."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / scales)
    return np.asarray((eigenvectors * eigenvalues.clip(0.002, 10)) @ eigenvectors.T * scales)
