"""Conversion of the agent's observation store to a dataset."""

from __future__ import annotations

import hashlib
import logging
import math
from collections import Counter

import numpy as np

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import DataFile
from beamtwin.storage.observation_store import (
    ObservationStore,
    ObservationStoreError,
    VariableDefinitions,
    get_variable_definitions,
)
from beamtwin.training.importing.output_table import RowBatch

from .dataset import ORIGIN_DTYPE, Dataset

log = logging.getLogger(__name__)


def load_observations(config: Config) -> Dataset:
    """Return the stored observations of `config` as a dataset, which may be empty.

    A value is dropped if the PV, unit or scale of its variable has changed since it was recorded.
    """
    store = ObservationStore(config.state)
    current_definitions = get_variable_definitions(config)
    names = [*config.inputs, *config.predicted_outputs]
    rows = []
    origins = []
    outdated_counts = Counter[str]()
    previous_definitions: VariableDefinitions | None = None
    try:
        for timestamp, context, definitions, values in store.read_observations():
            if definitions is not previous_definitions:
                previous_definitions = definitions
                changed = {name for name in current_definitions if definitions.get(name) != current_definitions[name]}
                valid_names = [name if name in current_definitions and name not in changed else "" for name in names]
            if changed:
                outdated_counts.update(changed & {*values, *config.inputs})
            rows.append([values.get(name, math.nan) for name in valid_names])
            origins.append((timestamp, "", context, 0))
        table = np.array(rows, np.float64).reshape(len(rows), len(names))
    except ObservationStoreError as error:
        raise BeamtwinError(str(error)) from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BeamtwinError(f"{store.path}: corrupt ({error!r}); restore or remove it") from error
    for name, count in outdated_counts.items():
        log.warning("%s: dropped from %d observations recorded with another PV, unit or scale", name, count)
    inputs, outputs = np.split(table, [len(config.inputs)], axis=1)
    source = DataFile(name=store.path.name, sha256=hashlib.sha256(table.tobytes()).hexdigest(), rows=len(rows))
    data = Dataset(inputs, outputs, (source,), origins=np.array(origins, ORIGIN_DTYPE))
    return data[np.flatnonzero(np.isfinite(inputs).all(axis=1) & np.isfinite(outputs).any(axis=1))]


def load_observation_chunk(config: Config) -> RowBatch:
    """Return the stored observations of `config` as an import chunk, or raise if there are none."""
    data = load_observations(config)
    if data.origins is None or not len(data):
        raise BeamtwinError(f"{config.state}: no observations are recorded; run the agent, or pass its --state")
    columns = zip([*config.inputs, *config.predicted_outputs], np.hstack([data.inputs, data.outputs]).T, strict=True)
    dropped_count = data.files[0].rows - len(data)
    dropped = {"recorded under another config": dropped_count} if dropped_count else {}
    return RowBatch(data.origins["time"], "", data.origins["context"], dict(columns), dropped)
