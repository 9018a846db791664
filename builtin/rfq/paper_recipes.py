"""The preprocessing and the two training recipes of the RFQ paper (arXiv:2210.11451)."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import TrainingRecord
from beamtwin.surrogate.inference.device import select_device
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.features import FeatureSet
from beamtwin.training.data.cleaning import MIN_ROWS, append_features, clean_dataset
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.metrics import compute_conformal_factor, compute_held_out_score
from beamtwin.training.fitting.ensemble_fit import TrainingJob
from beamtwin.training.fitting.folds import split_train_test
from beamtwin.training.fitting.model_builder import build_model
from beamtwin.training.fitting.network_io import predict_in_batches

from . import RFQ_PARITY
from .sigmoid_fit import BATCH_SIZE, fit_sigmoid_networks
from .sigmoid_network import SigmoidNetwork

log = logging.getLogger(__name__)

DEFAULT_EPOCHS = 2500
CUT_OUTPUT = "transmission"


@dataclass(frozen=True)
class PaperRecipe:
    """The architecture and preprocessing options of one of the paper's networks."""

    name: str
    depth: int  # hidden layers
    width: int
    min_transmission: float | None = None  # %
    epochs: int = DEFAULT_EPOCHS
    use_parity: bool = True
    use_decorrelation: bool = True


PAPER_RECIPES = {
    "rfqnet1": PaperRecipe("rfqnet1", depth=5, width=100),
    "rfqnet2": PaperRecipe("rfqnet2", depth=6, width=100, min_transmission=60),
}


class PreprocessedData:
    """Data that is filtered, split 80/20, decorrelated and scaled. `network` has the scalings, but is untrained."""

    def __init__(self, config: Config, data: Dataset, recipe: PaperRecipe, seed: int) -> None:
        parity = FeatureSet(RFQ_PARITY, list(config.inputs)) if config.features and recipe.use_parity else None
        keys = {"range", "at_least", "at_most"} if recipe.use_decorrelation else {"range"}
        self.architecture: dict[str, Any] = {
            "ranges": {name: spec.model_dump(mode="json", include=keys) for name, spec in config.inputs.items()},
            "outputs": len(config.predicted_outputs),
            "depth": recipe.depth,
            "width": recipe.width,
            **(parity.architecture if parity else {}),
        }
        self.network = SigmoidNetwork(**self.architecture).to(select_device(config.device))
        splits = split_train_test(config, clean_dataset(config, data), seed)
        self.training, self.test = (_filter_rows(config, split, recipe) for split in splits)
        self.training, training_rows = _append_parity(self.training, parity)
        self.test, self.test_rows = _append_parity(self.test, parity)
        rows, actual = map(self.network.sigma.new_tensor, (training_rows, self.training.outputs))
        center, half_width = _compute_center_and_half_width(self.network.decorrelate_inputs(rows))
        self.network.input_slope.copy_((1 / half_width).nan_to_num(posinf=0))
        self.network.input_offset.copy_(-center * self.network.input_slope)
        center, half_width = _compute_center_and_half_width(actual)
        self.network.output_offset.copy_(center)
        self.network.output_slope.copy_(half_width)
        self.network.sigma.copy_(half_width.clamp(min=1e-30))
        self.inputs = self.network.scale_inputs(rows)
        self.targets = ((actual - center) / half_width).nan_to_num().float()


def _append_parity(data: Dataset, parity: FeatureSet | None) -> tuple[Dataset, FloatArray]:
    data, rows = append_features(data, parity)
    if parity:  # the paper trains on the simulated cell count, and computes the parity only for prediction
        rows[:, -1] = get_cell_parity(data, rows[:, -1])
    return data, rows


def get_cell_parity(data: Dataset, computed_parity: FloatArray) -> FloatArray:
    """Return 1 for an even cell count in `data` and -1 for an odd one, or `computed_parity` where it has no count."""
    if data.auxiliary is None:
        return computed_parity
    (cell_counts,) = data.auxiliary.T
    return np.where(np.isfinite(cell_counts), 1 - 2 * (cell_counts % 2), computed_parity)


def _compute_center_and_half_width(columns: Tensor) -> tuple[Tensor, Tensor]:
    minimum, maximum = columns.aminmax(dim=0)
    return (maximum + minimum) / 2, (maximum - minimum) / 2


def _filter_rows(config: Config, data: Dataset, recipe: PaperRecipe) -> Dataset:
    is_valid = np.asarray(np.isfinite(data.outputs).all(axis=1))
    if not is_valid.all():
        log.warning("%s: dropped %d rows that lack an output", recipe.name, (~is_valid).sum())
    if recipe.min_transmission is not None:
        if CUT_OUTPUT not in config.predicted_outputs:
            raise BeamtwinError(f"{config.file}: outputs: {recipe.name} filters on `{CUT_OUTPUT}`, which is missing")
        is_valid &= data.outputs[:, list(config.predicted_outputs).index(CUT_OUTPUT)] >= recipe.min_transmission
    if is_valid.sum() < MIN_ROWS:
        raise BeamtwinError(
            f"{recipe.name}: one side of the 80/20 split has only {is_valid.sum()} valid rows; add rows"
        )
    return data[is_valid]


def train_paper_model(job: TrainingJob, data: Dataset) -> Model:
    """Train the recipe of `job` on 80 % of `data`, then score it and calibrate its sigma on the other 20 %."""
    config = job.config
    recipe = PAPER_RECIPES[job.recipe]
    epochs = job.epochs or recipe.epochs
    preprocessed = PreprocessedData(config, data, recipe, job.seed)
    network = preprocessed.network.requires_grad_(False)
    row_count = len(preprocessed.inputs)
    rows = torch.arange(row_count)[None]
    size = (recipe.depth, recipe.width)
    layers, _ = fit_sigmoid_networks(
        preprocessed.inputs, preprocessed.targets, rows, size, epochs, job.seed, job.progress
    )
    network.set_layers(layers)
    actual = preprocessed.test.outputs.T
    means, sigmas = predict_in_batches(network, preprocessed.test_rows)
    training_info = TrainingRecord(
        recipe=recipe.name,
        seed=job.seed,
        data=data.files,
        rows=row_count + len(preprocessed.test),
        held_out_rows=len(preprocessed.test),
        steps=epochs * math.ceil(row_count / BATCH_SIZE),
        scores=dict(zip(config.predicted_outputs, map(compute_held_out_score, actual, means, sigmas), strict=True)),
    )
    network.sigma.mul_(network.sigma.new_tensor(list(map(compute_conformal_factor, actual, means, sigmas))))
    shuffled_rows = np.random.default_rng(job.seed).permutation(row_count)
    return build_model(config, network, preprocessed.architecture, preprocessed.training, shuffled_rows, training_info)
