"""Holdout training: fit a network of any kind to a training split, and score it on the remaining rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import TrainingRecord
from beamtwin.surrogate.inference.array_inputs import prepare_array
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.base import Network
from beamtwin.training.data.cleaning import MIN_ROWS, clean_dataset
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.evaluate import evaluate_dataset

from .array_fit import assign_array_setting_ids
from .ensemble_fit import TrainingJob
from .folds import TEST_PERCENT, split_by_setting
from .model_builder import build_model

DEFAULT_TEST_PERCENT = 10
MAX_TEST_ROWS = 3000
FIT_PROGRESS_FRACTION = 0.97


class FitResult(NamedTuple):
    """A fitted network, with its constructor arguments, training rows and optimizer step count."""

    network: Network
    architecture: dict[str, Any]
    training_data: Dataset
    steps: int


def train_with_holdout(job: TrainingJob, data: Dataset, fit: Callable[[TrainingJob, Dataset], FitResult]) -> Model:
    """Clean `data`, call `fit` on its training split, and return the model with its scores on the held-out rows.

    These are 20 % of the settings if `job.test_split`, and otherwise at most 10 %.
    """
    config = job.config
    data = clean_dataset(config, data)
    for name in config.array_outputs:
        if name not in data.arrays:
            raise BeamtwinError(f"{config.file}: outputs.{name}: required in every data file; check its `column`")
    if len(data) < 2 * MIN_ROWS:
        raise BeamtwinError(f"the data has {len(data)} rows, and training with a test split needs {2 * MIN_ROWS}")
    percent = TEST_PERCENT if job.test_split else min(DEFAULT_TEST_PERCENT, 100 * MAX_TEST_ROWS / len(data))
    training, test = split_by_setting(data, assign_array_setting_ids(config, data), percent, job.seed)
    network, architecture, training, steps = fit(job.scale_progress(FIT_PROGRESS_FRACTION), training)
    record = TrainingRecord(
        recipe=job.recipe,
        seed=job.seed,
        data=data.files,
        rows=len(training) + len(test),
        held_out_rows=len(test),
        steps=steps,
        scores={},
    )
    shuffled_rows = np.random.default_rng(job.seed).permutation(len(training))
    # The model stores the first row's arrays as its warm-up input, so they must be valid.
    while not _has_valid_arrays(config, training[shuffled_rows[:1]]):
        shuffled_rows = shuffled_rows[1:]
    model = build_model(config, network, architecture, training, shuffled_rows, record)
    record = record.model_copy(update={"scores": evaluate_dataset(model, test).scores})
    model.manifest = model.manifest.model_copy(update={"training": record})
    job.progress(1 - FIT_PROGRESS_FRACTION)
    return model


def _has_valid_arrays(config: Config, data: Dataset) -> bool:
    return not any(
        prepare_array(config.array_inputs[name], rows)[1]
        for name, rows in data.read_arrays(config.array_inputs).items()
    )
