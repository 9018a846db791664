"""Compare the entrance images with one another: each coordinate's profile is the same in all that show it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_kernel

from .background import compute_pixel_moments, remove_background
from .screens import Screens

# Tolerances of a centroid and of a size, as fractions of the rms size.
CENTROID_TOLERANCE = 0.1
SIZE_TOLERANCE = 0.08
EDGE_FACTOR = 3.0  # times the fraction of an image in its outermost pixels, since the edges truncate the beam
NOISE_FACTOR = 2.0  # times the pixel noise over the peak, since the threshold removes the tails
MAX_BIAS = 0.3


class ImageMoments(NamedTuple):
    """The moments of the entrance images, in m and rad."""

    centroids: FloatArray  # [images, 2]
    sizes: FloatArray  # [images, 2]
    correlations: FloatArray  # [images]
    biases: FloatArray  # [images]: the allowance for truncation and noise, as a fraction of a size


@jit_kernel
def _measure_image(image: FloatArray) -> FloatArray:
    """Return the pixel moments of `image` without its background, then its bias. They are NaN without a beam."""
    noise = remove_background(image)
    total = image.sum()
    if not total > 0:
        return np.full(6, np.nan)
    u, v, uu, vv, uv = compute_pixel_moments(image)
    edge_fraction = 1 - image[1:-1, 1:-1].sum() / total
    return np.array([u, v, uu, vv, uv, EDGE_FACTOR * edge_fraction + NOISE_FACTOR * noise / image.max()])


def measure_images(screens: Screens, images: Sequence[NDArray[Any]]) -> ImageMoments:
    """Return the moments of `images`, which are recorded on `screens`."""
    moments = np.array([_measure_image(np.array(image, np.float64, order="C")) for image in images])
    sizes = np.sqrt(moments[:, 2:4].clip(min=1 / 12))
    centroids = screens["edge"] + (moments[:, :2] + 0.5) * screens["pitch"]
    unbinned_sizes = np.sqrt((moments[:, 2:4] - 1 / 12).clip(min=1 / 12))  # Sheppard's correction
    biases = moments[:, 5].clip(max=MAX_BIAS)
    return ImageMoments(centroids, unbinned_sizes * screens["pitch"], moments[:, 4] / sizes.prod(1), biases)


def compute_inconsistency(screens: Screens, moments: ImageMoments) -> float:
    """Return the largest disagreement of two images about a centroid or a size. Above 1 exceeds the tolerance."""
    coordinates = screens["coordinate"].ravel()
    centroids = moments.centroids.ravel()
    sizes = moments.sizes.ravel()
    biases = moments.biases.repeat(2)
    bias = np.maximum.outer(biases, biases)
    size = np.maximum.outer(sizes, sizes)
    centroid_scores = np.abs(np.subtract.outer(centroids, centroids)) / size / (CENTROID_TOLERANCE + bias)
    size_scores = np.abs(np.subtract.outer(sizes, sizes)) / size / (SIZE_TOLERANCE + bias)
    return float(np.maximum(centroid_scores, size_scores)[np.equal.outer(coordinates, coordinates)].max())
