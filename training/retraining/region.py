"""Build the region of input space that has measurements. Distances are in fractions of the input ranges."""

from __future__ import annotations

import numpy as np
import torch

from beamtwin.config.array_types import BoolArray, FloatArray, IndexArray
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input
from beamtwin.surrogate.networks.support_region import INFINITE_DISTANCE, SupportRegion
from beamtwin.training.fitting.network_io import set_buffers

MAX_CENTER_COUNT = 400
NEIGHBOR_RANK = 4  # a center's radius follows the distance to its k-th nearest neighbor
RADIUS_FACTOR = 1.3  # times that distance
MIN_RADIUS = 0.05
DISTANCE_CAP_QUANTILE = 0.8  # neighbor distances are capped at this quantile
OUTLIER_DISTANCE_RATIO = 2.5  # times the cap, beyond which a center is an outlier
MARGIN_FRACTION = 0.17  # of an input's measured width, by which the patch may extend past the measurements
SAMPLING_SIGMA = 0.55  # of synthetic rows, in radii
BATCH_ROWS = 4096


def build_region(config: Config, rows: FloatArray, is_measured: BoolArray) -> SupportRegion:
    """Return the region around `rows` [rows, inputs] for the outputs marked in `is_measured` [rows, outputs]."""
    specs = config.inputs.values()
    spans = np.array([spec.span for spec in specs], np.float64)
    period = np.array([spec.period or 0 for spec in specs], np.float64)
    rows = np.column_stack(list(map(_unwrap_phases, specs, rows.T)))
    midpoint = (rows.min(0) + rows.max(0)) / 2
    width = np.ptp(rows, axis=0)
    center_indices, nearest = _sample_farthest_points(rows / spans)
    measured_at_centers = np.zeros((len(center_indices), is_measured.shape[1]), bool)
    np.logical_or.at(measured_at_centers, nearest, is_measured)
    groups, output_groups = np.unique(measured_at_centers.T, axis=0, return_inverse=True)
    margin = np.maximum(MARGIN_FRACTION * width, MIN_RADIUS * spans)
    points = (rows[center_indices] - midpoint) / spans
    inverse_squared_radii = _compute_radii(points) ** -2
    buffers = {
        "centers": rows[center_indices],
        "box_center": midpoint,
        "period": period,
        "inverse_period": 1 / np.where(period, period, np.inf),
        "inverse_span": 1 / spans,
        "inverse_margin": 1 / margin,
        "half_width": width / 2 / margin,
        "inverse_radius_squared": inverse_squared_radii,
        "scaled_centers": -2 * points.T * inverse_squared_radii,
        "squared_norms": np.where(groups, np.square(points).sum(1) * inverse_squared_radii, INFINITE_DISTANCE),
        "group_membership": np.arange(len(groups))[:, None] == output_groups.ravel(),
    }
    region = SupportRegion(rows.shape[1], is_measured.shape[1], len(center_indices), len(groups))
    set_buffers(region, buffers)
    return region


def _unwrap_phases(spec: Input, values: FloatArray) -> FloatArray:
    """Map periodic `values` to the one period that starts after their widest gap."""
    if not spec.period:
        return values
    ordered = np.sort(values % spec.period)
    start = ordered[np.diff(ordered, prepend=ordered[-1] - spec.period).argmax()]
    return np.asarray(start + (values % spec.period - start) % spec.period)


def _compute_radii(points: FloatArray) -> FloatArray:
    tensor = torch.from_numpy(points)
    distances = torch.cdist(tensor, tensor).sort(1).values[:, min(NEIGHBOR_RANK, len(points) - 1)].numpy()
    distance_cap = np.quantile(distances, DISTANCE_CAP_QUANTILE)
    is_outlier = distances > OUTLIER_DISTANCE_RATIO * distance_cap
    return np.maximum(RADIUS_FACTOR * np.where(is_outlier, 0, np.minimum(distances, distance_cap)), MIN_RADIUS)


def compute_membership(region: SupportRegion, rows: FloatArray) -> FloatArray:
    """Return the membership [rows, outputs] of `rows` [rows, inputs] in `region`, from 0 to 1."""
    batches = torch.split(region.box_center.new_tensor(rows), BATCH_ROWS)
    return torch.cat([region.forward(batch) for batch in batches]).cpu().numpy()


def wrap_to_region(region: SupportRegion, rows: FloatArray) -> FloatArray:
    """Return `rows` with each periodic input wrapped around the midpoint of `region`, as the patch receives it."""
    return (region.box_center + region.center_rows(region.box_center.new_tensor(rows))).cpu().numpy()


def sample_region(region: SupportRegion, count: int, rng: np.random.Generator) -> FloatArray:
    """Return the centers of `region`, then normal samples around them up to `count` rows, mostly within its margin."""
    centers, inverse_squared_radii, inverse_spans, inverse_margins = (
        buffer.cpu().numpy()
        for buffer in (region.centers, region.inverse_radius_squared, region.inverse_span, region.inverse_margin)
    )
    center_indices = np.arange(max(count - len(centers), 0)) % len(centers)
    scales = np.minimum(
        (inverse_squared_radii[center_indices, None] * len(inverse_spans)) ** -0.5 / inverse_spans, 1 / inverse_margins
    )
    return np.vstack([centers, centers[center_indices] + SAMPLING_SIGMA * scales * rng.standard_normal(scales.shape)])


def _sample_farthest_points(points: FloatArray) -> tuple[list[int], IndexArray]:
    """Select centers from `points` by farthest point sampling. Return their indices and each point's nearest center."""
    center_indices: list[int] = []
    min_distances = np.full(len(points), np.inf)
    nearest = np.zeros(len(points), np.intp)
    while len(center_indices) < MAX_CENTER_COUNT and min_distances.max() > 0:
        squared_distances = np.square(points - points[min_distances.argmax()]).sum(1)
        nearest[squared_distances < min_distances] = len(center_indices)
        center_indices.append(int(min_distances.argmax()))
        min_distances = np.minimum(min_distances, squared_distances)
    return center_indices, nearest
