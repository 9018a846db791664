"""Training data for a patch: current measurements, pseudo-labels from a calibration, and replayed predictions."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from beamtwin.calibration.calibrated_model import CalibratedModel
from beamtwin.calibration.correction import Correction
from beamtwin.calibration.fit import fit_calibration
from beamtwin.calibration.operating_points import OperatingPoint
from beamtwin.config.array_types import FloatArray, IndexArray
from beamtwin.config.schema import Config
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.support_region import SupportRegion

from .input_errors import InputErrors
from .linear_baseline import compute_linear_residuals, find_last_change_point
from .region import build_region, compute_membership, sample_region
from .steady_state_segments import MIN_TRAINING_ROWS

log = logging.getLogger(__name__)

MAX_CALIBRATION_ROWS = 600  # the fit time is cubic in this
PSEUDO_LABEL_ROWS = 1900
REPLAY_ROWS = 1000
DISAGREEMENT_RATIO = 4.0  # of a residual to the median residual of the later rows


@dataclass(frozen=True)
class ResidualDataset:
    """Input rows with their targets and the base network's predictions. Outputs are in the model's order."""

    rows: FloatArray
    targets: FloatArray  # NaN for a missing value
    base_predictions: FloatArray

    def __getitem__(self, rows: IndexArray) -> ResidualDataset:
        return ResidualDataset(self.rows[rows], self.targets[rows], self.base_predictions[rows])

    def concatenate(self, other: ResidualDataset) -> ResidualDataset:
        """Return these rows followed by those of `other`."""
        return ResidualDataset(*map(np.vstack, zip(vars(self).values(), vars(other).values(), strict=True)))

    def drop_unusable_rows(self) -> ResidualDataset:
        """Return the rows that have at least one target and finite base predictions."""
        is_usable = np.isfinite(self.targets).any(axis=1) & np.isfinite(self.base_predictions).all(axis=1)
        return self[np.flatnonzero(is_usable)]

    def compute_residuals(self, asinh_scales: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the base predictions and the residuals [rows, outputs], both in asinh(value / `asinh_scales`)."""
        transformed = np.arcsinh(self.base_predictions / asinh_scales)
        return transformed, np.arcsinh(self.targets / asinh_scales) - transformed

    def build_region(self, config: Config) -> SupportRegion:
        """Return the region of input space in which each output has targets."""
        return build_region(config, self.rows, np.isfinite(self.targets))


def drop_outdated_measurements(
    config: Config, names: Sequence[str], measured: ResidualDataset, asinh_scales: FloatArray
) -> ResidualDataset:
    """Remove targets of `measured` that precede a change of the machine and disagree with later ones nearby."""
    targets = measured.targets.copy()
    transformed, residuals = measured.compute_residuals(asinh_scales)
    for output, name in enumerate(names):
        indices = np.flatnonzero(np.isfinite(residuals[:, output]))
        features = np.column_stack([measured.rows, transformed[:, output]])[indices]
        if not (start := find_last_change_point(features, residuals[indices, output])):
            continue
        recent_region = measured[indices[start:]].build_region(config)
        is_near = compute_membership(recent_region, measured.rows[indices])[:, output] > 0
        deviations = compute_linear_residuals(features, residuals[indices, output], slice(start, None))
        votes = np.cumsum(np.where(deviations > DISAGREEMENT_RATIO * np.median(deviations[start:]), 1, -1)[is_near])
        if votes.max() >= MIN_TRAINING_ROWS:
            outdated = indices[is_near][: votes.argmax() + 1]
            log.info("%s: dropped %d measurements that disagree with later ones.", name, len(outdated))
            targets[outdated, output] = np.nan
    return replace(measured, targets=targets).drop_unusable_rows()


class PseudoLabeler:
    """Labels synthetic rows with the agent's calibration, which on few rows has half the error of a network."""

    def __init__(self, config: Config, base: Model, input_errors: InputErrors, measured: ResidualDataset) -> None:
        self._config = config
        self._base = base
        self._input_errors = input_errors
        indices = np.unique(np.linspace(0, len(measured.rows) - 1, MAX_CALIBRATION_ROWS).astype(int))
        self._fitted_data = measured[indices]
        self.unused_indices = np.delete(np.arange(len(measured.rows)), indices)
        rows = input_errors.apply_gain_and_offset(self._fitted_data.rows).tolist()
        readings = self._fitted_data.targets.tolist()
        points = [OperatingPoint(0, row, [reading]) for row, reading in zip(rows, readings, strict=True)]
        self.correction: Correction = fit_calibration(config, base, points).correction

    def generate_labels(self, rng: np.random.Generator) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return rows sampled near the measurements, their labels, and each output's uncertainty in asinh space."""
        region = self._fitted_data.build_region(self._config)
        rows = sample_region(region, PSEUDO_LABEL_ROWS, rng)
        effective_rows = torch.as_tensor(self._input_errors.apply_gain_and_offset(rows), device=self._base.device)
        with torch.no_grad():
            calibrated = CalibratedModel(self._base, self.correction, effective_rows[0])
            batches = [torch.stack(calibrated(batch)[:2]) for batch in torch.split(effective_rows, 100)]
        mean, sigma = torch.cat(batches, dim=1).cpu().numpy()
        is_near = compute_membership(region, rows) > 0
        uncertainty = np.ma.array(sigma / np.hypot(mean, self.correction.output_scale), mask=~is_near).mean(0).filled(0)
        return rows, np.where(is_near, mean, np.nan), np.hypot(uncertainty, self.correction.noise)


def sample_replay_rows(
    incumbent: Model,
    previous_region: SupportRegion,
    current_region: SupportRegion,
    identity_errors: InputErrors,
    rng: np.random.Generator,
) -> tuple[FloatArray, FloatArray]:
    """Return rows sampled in `previous_region`, and the predictions of `incumbent` outside `current_region`.

    The rows start with the region's centers. All other predictions are NaN.
    """
    rows = sample_region(previous_region, REPLAY_ROWS, rng)
    is_replayed = (compute_membership(previous_region, rows) > 0.9) & (compute_membership(current_region, rows) < 0.5)
    bound_model = incumbent.bind_arrays(incumbent.sample_arrays)
    return rows, np.where(is_replayed, bound_model.predict_rows(identity_errors.apply_gain_and_offset(rows))[0], np.nan)
