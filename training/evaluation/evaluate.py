"""Evaluation of a model on data files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.storage.manifest import DataFile, Manifest, Score
from beamtwin.surrogate.inference.batches import iterate_bound_chunks
from beamtwin.surrogate.model import Model
from beamtwin.training.data.dataset import Dataset, load_dataset

from .metrics import ArrayScoreAccumulator, compute_score

log = logging.getLogger(__name__)

MAX_PREDICTION_MAGNITUDE = 1e100  # leaves a margin before squared errors overflow


class Evaluation(NamedTuple):
    """A model's scores on a dataset, with the actual and predicted values."""

    scores: dict[str, Score]  # for each output present in the data
    actual: dict[str, FloatArray]  # [valid rows] for each scalar output
    predicted: dict[str, FloatArray]
    sigma: dict[str, FloatArray]  # NaN if the model has none
    row_count: int
    data: Dataset  # the valid rows


def evaluate_files(model: Model, files: Sequence[Path]) -> Evaluation:
    """Evaluate `model` on `files`, and warn about files used in training and about extrapolation."""
    manifest = model.manifest
    data = load_dataset(files, manifest.inputs, manifest.outputs, manifest.array_inputs, manifest.array_outputs)
    for file in find_training_files(manifest, data):
        log.warning("%s: the model was trained on this file, so the scores are optimistic", file.name)
    model.warn_of_extrapolation(data.inputs)
    return evaluate_dataset(model, data)


def find_training_files(manifest: Manifest, data: Dataset) -> list[DataFile]:
    """Return the files of `data` whose SHA-256 matches a training file in `manifest`."""
    training_hashes = {file.sha256 for file in manifest.training.data}
    return [file for file in data.files if file.sha256 in training_hashes]


def evaluate_dataset(model: Model, data: Dataset) -> Evaluation:
    """Evaluate `model` on the rows of `data` whose array inputs are valid."""
    manifest = model.manifest
    is_valid = np.ones(len(data), bool)
    accumulators = {name: ArrayScoreAccumulator() for name in manifest.array_outputs if name in data.arrays}
    mean, sigma = np.empty((2, *data.outputs.shape))
    batch_models = iterate_bound_chunks(model, len(data), lambda batch: data[batch].read_arrays(manifest.array_inputs))
    for batch, batch_model in batch_models if data.arrays else [(slice(0, len(data)), model)]:
        mean[batch], sigma[batch] = batch_model.predict_reported_rows(data.inputs[batch])
        is_valid[batch][list(batch_model.array_errors)] = False
        if accumulators:
            predicted = batch_model.predict_arrays(data.inputs[batch])
            for name, actual in data[batch].read_arrays(accumulators).items():
                accumulators[name].add_batch(actual, predicted[name])
    if count := (~(np.abs(mean) + np.nan_to_num(sigma) < MAX_PREDICTION_MAGNITUDE).all(axis=1) & is_valid).sum():
        raise BeamtwinError(f"the prediction is not finite or overflows in {count} rows; check the inputs' units")
    actual_columns, means, sigmas = (columns[is_valid].T for columns in (data.outputs, mean, sigma))
    scores = dict(zip(manifest.outputs, map(compute_score, actual_columns, means, sigmas), strict=True))
    scores |= {name: accumulator.compute_score() for name, accumulator in accumulators.items()}
    return Evaluation(
        {name: result for name, result in scores.items() if result.abs95 is not None},
        dict(zip(manifest.outputs, actual_columns, strict=True)),
        dict(zip(manifest.outputs, means, strict=True)),
        dict(zip(manifest.outputs, sigmas, strict=True)),
        int(is_valid.sum()),
        data if is_valid.all() else data[is_valid],
    )
