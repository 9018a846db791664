"""Construction of a `Model` and its manifest from a fitted network."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import Array
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input
from beamtwin.storage.manifest import SAMPLE_ROW_COUNT, Manifest, ModelArray, ModelInput, ModelOutput, TrainingRecord
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.base import Network
from beamtwin.surrogate.networks.stored_names import translate_architecture
from beamtwin.training.data.dataset import Dataset

log = logging.getLogger(__name__)


def build_model(
    config: Config,
    network: Network,
    architecture: Mapping[str, Any],
    data: Dataset,
    shuffled_rows: NDArray[np.int64],
    training_info: TrainingRecord,
) -> Model:
    """Return a model of `network`, with a manifest that describes `data` and `training_info`.

    `shuffled_rows` indexes the training rows of `data`. The model stores the first `SAMPLE_ROW_COUNT` of them as its
    sample, and the array inputs of the first one.
    """
    manifest = Manifest(
        name=config.name,
        created=datetime.now(UTC).replace(microsecond=0),
        kind=network.kind,
        architecture=translate_architecture(type(network), architecture),
        inputs={
            name: _describe_input(name, spec, column)
            for (name, spec), column in zip(config.inputs.items(), data.inputs.T, strict=True)
        },
        outputs={
            name: ModelOutput.from_spec(spec, column[np.isfinite(column)])
            for (name, spec), column in zip(config.predicted_outputs.items(), data.outputs.T, strict=True)
        },
        array_inputs={name: _describe_array(spec, spec.normalized) for name, spec in config.array_inputs.items()},
        array_outputs={name: _describe_array(spec, False) for name, spec in config.array_outputs.items()},
        training=training_info,
    )
    sample_rows = data[shuffled_rows[:SAMPLE_ROW_COUNT]]
    sample = zip(
        [*config.inputs, *config.predicted_outputs], np.hstack([sample_rows.inputs, sample_rows.outputs]).T, strict=True
    )
    return Model(manifest, network, dict(sample) | sample_rows[:1].read_arrays(config.array_inputs))


def _describe_array(spec: Array, normalized: bool) -> ModelArray:
    return ModelArray(
        units=spec.units,
        column=spec.column,
        pvs=spec.pvs,
        shape=spec.shape,
        axes=spec.axes,
        normalized=normalized,
    )


def _describe_input(name: str, spec: Input, values: FloatArray) -> ModelInput:
    # Random samples miss the bounds of a range by a few times their mean spacing.
    margin = np.ptp(values) * min(max(0.02, 8 / len(values)), 0.25)
    low, high = np.clip([values.min() - margin, values.max() + margin], *spec.range)
    # An input with `at_least` or `at_most` is always sampled sparsely near its bounds.
    if (low, high) != spec.range and not (spec.at_least or spec.at_most):
        log.warning(
            "%s: the data covers only [%g, %g] of its range; only measured moves will leave that interval",
            name,
            low,
            high,
        )
    return ModelInput.from_spec(spec, (low, high))
