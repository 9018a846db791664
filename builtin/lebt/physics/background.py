"""Remove a detector's pedestal, noise and hot pixels from a beam image."""

import math

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.jit import jit_inline, jit_kernel

Image = FloatArray

CORE_THRESHOLD = HOT_PIXEL_THRESHOLD = 0.2  # fractions of the peak
BACKGROUND_RADIUS = 3.9  # in rms radii of the core; 3.5 sigmas of a Gaussian beam
MIN_BACKGROUND_PIXELS = 24
MIN_BEAM_PIXELS = 9
MAX_RANDOM_TIES = 4
MIN_AUTOCORRELATION = 0.3  # pure noise gives about 1 / sqrt(pixel count)
MIN_SIGNAL_SIGMAS = 3.0  # in sigmas of the noise after the 3 x 3 box filter


@jit_inline
def _apply_box_filter(image: Image) -> Image:
    """Return the mean of each pixel's 3 x 3 neighbourhood."""
    rows, columns = image.shape
    means = np.empty_like(image)
    for i in range(rows):
        for j in range(columns):
            total = 0.0
            count = 0
            for k in range(max(i - 1, 0), min(i + 2, rows)):
                for m in range(max(j - 1, 0), min(j + 2, columns)):
                    total = total + image[k, m]
                    count = count + 1
            means[i, j] = total / count
    return means


@jit_inline
def _replace_hot_pixels(image: Image) -> None:
    """Replace each pixel that exceeds twice its brightest neighbour, plus a margin, with that neighbour's value."""
    rows, columns = image.shape
    black_level = peak = image.min()
    neighbor_max = np.full_like(image, black_level)
    for i in range(rows):
        for j in range(columns):
            for k in range(max(i - 1, 0), min(i + 2, rows)):
                for m in range(max(j - 1, 0), min(j + 2, columns)):
                    if k != i or m != j:
                        neighbor_max[i, j] = max(neighbor_max[i, j], image[k, m])
            peak = max(peak, min(image[i, j], neighbor_max[i, j]))
    for i in range(rows):
        for j in range(columns):
            if image[i, j] - black_level > 2 * (neighbor_max[i, j] - black_level) + HOT_PIXEL_THRESHOLD * (
                peak - black_level
            ):
                image[i, j] = neighbor_max[i, j]


@jit_inline
def compute_pixel_moments(image: Image) -> tuple[float, float, float, float, float]:
    """Return the means, the variances and the covariance of the row and column indices, weighted by `image`."""
    total = u = v = uu = vv = uv = 0.0
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            weight = image[i, j]
            total = total + weight
            u = u + weight * i
            v = v + weight * j
            uu = uu + weight * i * i
            vv = vv + weight * j * j
            uv = uv + weight * i * j
    u = u / total
    v = v / total
    return u, v, uu / total - u * u, vv / total - v * v, uv / total - u * v


@jit_inline
def _select_background_pixels(image: Image, smoothed: Image) -> FloatArray:
    threshold = smoothed.min() + CORE_THRESHOLD * (smoothed.max() - smoothed.min())
    core = np.empty_like(image)
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            core[i, j] = smoothed[i, j] >= threshold
    u, v, uu, vv, uv = compute_pixel_moments(core)
    # Add the variance of a uniform distribution over one pixel.
    uu = uu + 1 / 12
    vv = vv + 1 / 12
    background = np.empty(image.size)
    count = 0
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            if vv * (i - u) ** 2 - 2 * uv * (i - u) * (j - v) + uu * (j - v) ** 2 > BACKGROUND_RADIUS**2 * (
                uu * vv - uv * uv
            ):
                background[count] = image[i, j]
                count = count + 1
    return background[:count]


@jit_inline
def _compute_autocorrelation(image: Image) -> float:
    """Return the lag-1 autocorrelation of `image`, maximised over four directions."""
    rows, columns = image.shape
    centered = image - image.mean()
    max_total = 0.0
    for row_lag, column_lag in ((0, 1), (1, -1), (1, 0), (1, 1)):
        total = 0.0
        for i in range(rows - row_lag):
            for j in range(max(-column_lag, 0), columns - max(column_lag, 0)):
                total += centered[i, j] * centered[i + row_lag, j + column_lag]
        max_total = max(max_total, total)
    return float(max_total / (centered * centered).sum())


@jit_kernel
def remove_background(image: Image) -> float:
    """Subtract the background from `image` in place, and return the rms pixel noise (0 for a zero background).

    An image without a beam is set to zero.
    """
    raw = image.copy()
    _replace_hot_pixels(image)
    if image.max() == image.min() or _compute_autocorrelation(np.minimum(raw, image.max())) < MIN_AUTOCORRELATION:
        image[:] = 0.0
        return 0.0
    smoothed = _apply_box_filter(image)
    background = np.sort(_select_background_pixels(image, smoothed))
    pedestal = noise = 0.0
    if len(background) >= MIN_BACKGROUND_PIXELS:
        # Use the median and the 84th percentile, since many cameras clip the lower half of the noise at zero.
        pedestal = background[len(background) // 2]
        noise = background[math.floor(0.84 * len(background))] - pedestal
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            in_beam = smoothed[i, j] - pedestal > MIN_SIGNAL_SIGMAS * noise / 3
            image[i, j] = max(image[i, j] - pedestal, 0.0) if in_beam else 0.0
    if np.sign(image).sum() < MIN_BEAM_PIXELS:
        image[:] = 0.0
    return noise


def estimate_saturation(image: Image) -> float:
    """Return the fraction of the non-zero pixels of `image` that equal its maximum, less `MAX_RANDOM_TIES`."""
    tie_count = int(np.count_nonzero(image == image.max()))
    return max(tie_count - MAX_RANDOM_TIES, 0) / int(np.count_nonzero(image))
