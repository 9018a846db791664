"""Fitting and sigma calibration of a residual ensemble on scalar data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.config.array_types import BoolArray, FloatArray, IndexArray
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import Score
from beamtwin.surrogate.inference.device import select_device
from beamtwin.surrogate.networks.base import Layer
from beamtwin.surrogate.networks.ensemble import ResidualEnsemble
from beamtwin.surrogate.networks.features import FeatureSet
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.metrics import compute_conformal_factor, compute_held_out_score

from .folds import Fold, make_folds
from .network_io import predict_in_batches, set_buffers
from .recipes import MIN_HOLDOUT_SETTINGS, choose_recipe
from .torch_settings import override_torch_settings
from .training_loop import LossCurve, StandardizedData, train_members
from .transforms import SinhTransform, choose_input_transform, choose_output_transform


@dataclass(frozen=True)
class TrainingJob:
    """The parameters of one training run. `progress` receives each increment of the completed fraction."""

    config: Config
    recipe: str
    seed: int
    progress: Callable[[float], None]
    loss_curves: list[LossCurve] = field(default_factory=list)  # each ensemble fit appends one
    test_split: bool = False  # score on a 20 % test split
    epochs: int | None = None  # None for the recipe's default

    def scale_progress(self, fraction: float) -> TrainingJob:
        """Return a copy for a stage that makes up `fraction` of the total work."""
        return replace(self, progress=lambda increment: self.progress(fraction * increment))


class TargetColumn(NamedTuple):
    """One regression target: its `values` [rows], units and loss weight."""

    values: FloatArray  # NaN where missing
    units: str
    importance: float


class EnsembleFitResult(NamedTuple):
    """A fitted ensemble, with its constructor arguments, best step and held-out scores."""

    network: ResidualEnsemble
    architecture: dict[str, Any]
    steps: int
    held_out_count: int
    scores: list[Score]
    training_rows: NDArray[np.int64]  # shuffled


def build_targets(config: Config, data: Dataset) -> list[TargetColumn]:
    """Return a target column of `data` for each predicted scalar output of `config`."""
    pairs = zip(data.outputs.T, config.predicted_outputs.values(), strict=True)
    return [TargetColumn(values, spec.units, spec.importance) for values, spec in pairs]


def fit_ensemble(
    job: TrainingJob,
    data: Dataset,
    rows: FloatArray,
    setting_ids: IndexArray,
    targets: Sequence[TargetColumn],
    features: FeatureSet | None = None,
    *,
    single_holdout: bool = False,
) -> EnsembleFitResult:
    """Fit an ensemble from `rows` [rows, inputs + features], one per row of `data`, to `targets`.

    Rows with equal `setting_ids` are held out together. `single_holdout` uses one held-out fold instead of
    cross-validation, however few rows there are.
    """
    setting_count = int(setting_ids.max()) + 1
    if job.config.array_inputs:  # array inputs may differ between the rows of one setting
        setting_count = max(setting_count, min(len(rows), MIN_HOLDOUT_SETTINGS - 1))
    device = select_device(job.config.device)
    recipe = choose_recipe(job.recipe, setting_count)
    outputs = np.column_stack([target.values for target in targets])
    rng = np.random.default_rng(job.seed)
    folds = make_folds(setting_ids, outputs, rng)
    folds = folds[:1] if single_holdout else folds
    transforms = [choose_output_transform(values[np.isfinite(values)], units) for values, units, _ in targets]
    architecture: dict[str, Any] = {"inputs": rows.shape[1] - (features.count if features else 0)}
    architecture |= {"outputs": len(targets), "members": recipe.members, "width": recipe.width}
    architecture |= {"blocks": recipe.blocks, **(features.architecture if features else {})}
    network = ResidualEnsemble(**architecture)
    _set_scaling_buffers(network, rows, transforms)
    network.to(device).requires_grad_(False)

    standardized = np.column_stack(
        [transform.standardize(column) for transform, column in zip(transforms, outputs.T, strict=True)]
    )
    importance = np.array([target.importance for target in targets])
    scaled = StandardizedData(
        network.scale_inputs(torch.as_tensor(rows, device=device)),
        torch.as_tensor(standardized, dtype=torch.float32, device=device),
        network.min_z,
        network.max_z,
        network.min_z.new_tensor(importance / importance.mean()),
        torch.as_tensor(_compute_focus_mask(job.config, data)),
    )
    with override_torch_settings(recipe.precision, recipe.threaded):
        fold_layers, loss_curve = train_members(scaled, folds, recipe, job.seed, job.progress)
    job.loss_curves.append(loss_curve)
    held_out_scores = _calibrate_sigma(network, fold_layers, folds, rows, outputs, transforms)
    held_out_count = sum(len(fold.held_out) for fold in folds)
    training_rows = rng.permutation(folds[-1].training.numpy())
    return EnsembleFitResult(
        network, architecture, loss_curve.best_step, held_out_count, held_out_scores, training_rows
    )


def _compute_focus_mask(config: Config, data: Dataset) -> BoolArray:
    """Return a mask of the rows within the config's `focus`. A missing output does not exclude a row."""
    in_focus = np.ones(len(data), bool)
    for name, column in zip(config.predicted_outputs, data.outputs.T, strict=True):
        if bounds := config.focus.get(name):
            in_focus &= np.isnan(column) | (column.clip(bounds.min, bounds.max) == column)
    return in_focus


def _calibrate_sigma(
    network: ResidualEnsemble,
    fold_layers: list[list[Layer]],
    folds: list[Fold],
    inputs: FloatArray,
    outputs: FloatArray,
    transforms: list[SinhTransform],
) -> list[Score]:
    """Set the floor and scale of sigma from the held-out rows, and return their scores.

    `network` is left with the layers of the last fold.
    """

    def predict_held_out() -> FloatArray:
        """Return the out-of-fold means and sigmas [2, outputs, rows]."""
        predictions = []
        for layers, fold in zip(fold_layers, folds, strict=True):
            network.set_layers(layers)
            predictions.append(predict_in_batches(network, inputs[fold.held_out.numpy()]))
        return np.concatenate(predictions, axis=2)

    actual = outputs[torch.cat([fold.held_out for fold in folds]).numpy()].T
    means = predict_held_out()[0]
    residuals = [
        transform.standardize(mean) - transform.standardize(values)
        for transform, mean, values in zip(transforms, means, actual, strict=True)
    ]
    network.variance_floor.copy_(torch.as_tensor(np.square(residuals)).nanmedian(dim=1).values.nan_to_num())
    means, sigmas = predict_held_out()
    network.sigma_gain *= network.sigma_gain.new_tensor(list(map(compute_conformal_factor, actual, means, sigmas)))
    return list(map(compute_held_out_score, actual, means, sigmas))


def _set_scaling_buffers(network: ResidualEnsemble, inputs: FloatArray, transforms: Sequence[SinhTransform]) -> None:
    input_transforms = [choose_input_transform(column) for column in inputs.T]
    # An input that is constant in the data gets slope 0, so the network ignores it.
    slopes = [
        1 / input_transform.scale if np.ptp(column) > 0 else 0.0
        for column, input_transform in zip(inputs.T, input_transforms, strict=True)
    ]
    buffers: dict[str, list[Any]] = {
        "input_slope": slopes,
        "input_offset": [
            -input_transform.offset * slope for input_transform, slope in zip(input_transforms, slopes, strict=True)
        ],
        "input_gain": [1 / input_transform.gain for input_transform in input_transforms],
        "input_shift": [-input_transform.shift / input_transform.gain for input_transform in input_transforms],
        "min_z": [transform.standardize(transform.lower_bound) for transform in transforms],
        "max_z": [transform.standardize(transform.upper_bound) for transform in transforms],
        "sigma_gain": [transform.scale * transform.gain for transform in transforms],
        **{key: [getattr(transform, key) for transform in transforms] for key in vars(transforms[0])},
    }
    set_buffers(network, buffers)
