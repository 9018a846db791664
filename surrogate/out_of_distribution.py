"""Detect out-of-distribution inputs by their Mahalanobis distance to the nearest training row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.storage.manifest import Manifest

MIN_RELATIVE_STD = 0.01  # as a fraction of the inputs' ranges; regularises the covariance in every direction
THRESHOLD_FACTOR = 1.5  # times the 99th percentile of the nearest-neighbour distances between training rows
MIN_THRESHOLD = 0.5  # in standard deviations of the data
SIGMA_INFLATION = 0.5  # robust standard deviations of an output, added to its sigma in quadrature far from the data


@dataclass(frozen=True)
class OutOfDistributionDetector:
    """Distances are whitened by the training covariance, so that a row that breaks a correlation is distant.

    The fields and the arguments are all numpy arrays or all torch tensors, and `xp` is the corresponding module.
    """

    center: Any  # [inputs]
    whitening: Any  # [inputs, inputs], scaled so that the threshold distance is 1
    sample: Any  # [inputs, rows], whitened, times -2
    squared_norms: Any  # [rows]
    robust_stds: Any  # [outputs]

    @classmethod
    def from_sample(cls, manifest: Manifest, sample: Mapping[str, NDArray[Any]]) -> OutOfDistributionDetector:
        """Fit the detector to the training rows in `sample`. Without any, every distance is 0."""
        robust_stds = np.array([output.spread for output in manifest.outputs.values()])
        input_count = len(manifest.inputs)
        if not input_count or not sample:
            return cls(np.zeros(input_count), np.zeros((input_count, 1)), np.zeros((1, 1)), np.zeros(1), robust_stds)
        rows = np.column_stack([sample[name] for name in manifest.inputs]).astype(np.float64)
        spans = np.array([spec.range[1] - spec.range[0] for spec in manifest.inputs.values()])
        centered = (rows - rows.mean(0)) / spans
        variances, axes = np.linalg.eigh(centered.T @ centered / len(rows))
        whitening = axes / np.sqrt(variances + MIN_RELATIVE_STD**2)
        whitened = torch.from_numpy(centered @ whitening)
        neighbor_distances = torch.cdist(whitened, whitened).fill_diagonal_(torch.inf).amin(1).numpy()
        whitening /= max(THRESHOLD_FACTOR * np.quantile(neighbor_distances, 0.99, method="lower"), MIN_THRESHOLD)
        points = centered @ whitening
        return cls(rows.mean(0), whitening / spans[:, None], -2 * points.T, (points**2).sum(1), robust_stds)

    def compute_squared_distance(self, xp: Any, rows: Any) -> Any:
        """Return the squared distance of `rows` to their nearest training rows. Above 1 is out of distribution."""
        points = (rows - self.center) @ self.whitening
        return xp.amin(points @ self.sample + self.squared_norms, -1) + (points * points).sum(-1)

    def inflate_sigma(self, xp: Any, sigma: Any, squared_distance: Any) -> Any:
        """Inflate `sigma` where `squared_distance` exceeds 1, since a network's own sigma is unreliable there."""
        extra_sigma = SIGMA_INFLATION * (1 - 1 / squared_distance.clip(min=1))[..., None] * self.robust_stds
        return xp.sqrt(sigma * sigma + extra_sigma * extra_sigma)
