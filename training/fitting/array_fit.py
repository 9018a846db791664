"""Shared helpers for fitting networks that have array inputs or outputs."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray, IndexArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.surrogate.inference.array_inputs import encode_array_inputs
from beamtwin.surrogate.inference.batches import split_into_chunks
from beamtwin.surrogate.networks.array_network import ArrayNetwork
from beamtwin.surrogate.networks.base import EMPTY_ENCODING
from beamtwin.training.data.cleaning import MIN_ROWS
from beamtwin.training.data.dataset import Dataset

from .ensemble_fit import TrainingJob
from .folds import assign_setting_ids

log = logging.getLogger(__name__)

MAX_GROUP_ROWS = 32

Arrays = dict[str, NDArray[Any]]


def assign_array_setting_ids(config: Config, data: Dataset) -> IndexArray:
    """Return the setting ID [rows] of each row of `data`.

    If the scalar inputs barely vary, adjacent rows share an ID, because they may be shots of the same beam.
    """
    if config.array_inputs and len(np.unique(data.inputs, axis=0)) < 2 * MIN_ROWS:
        return np.arange(len(data)) // min(max(len(data) // (2 * MIN_ROWS), 1), MAX_GROUP_ROWS)
    return assign_setting_ids(config.inputs.values(), data.inputs)


def append_array_features(
    job: TrainingJob, network: ArrayNetwork, data: Dataset, augment: Callable[[Arrays], Arrays] = dict
) -> tuple[Dataset, FloatArray]:
    """Return the rows of `data` with valid array inputs, and their network inputs [rows, inputs + features].

    `augment` transforms each batch of arrays before it is encoded. The range of the codes is stored in `network`.
    """
    specs = job.config.array_inputs
    rows = np.empty((len(data), data.inputs.shape[1] + network.feature_count))
    first_error = ""
    for batch in split_into_chunks(len(data), specs):
        encoded = (
            encode_array_inputs(network, specs, augment(data[batch].read_arrays(specs))) if specs else EMPTY_ENCODING
        )
        rows[batch] = np.hstack([data.inputs[batch], network.compute_features(data.inputs[batch], encoded)])
        for index, reason in encoded.errors.values():
            first_error = first_error or f"{list(specs)[index]} {reason}"
        job.progress((batch.stop - batch.start) / len(data))
    is_valid = np.asarray(np.isfinite(rows).all(axis=1))
    if is_valid.sum() < MIN_ROWS:
        raise BeamtwinError(f"only {is_valid.sum()} rows have valid arrays; first error: {first_error}")
    if not is_valid.all():
        log.warning("dropped %d rows with invalid arrays; first error: %s", (~is_valid).sum(), first_error)
    network.set_code_range(rows[is_valid, rows.shape[1] - len(network.min_codes) :])
    return data[is_valid], rows[is_valid]
