"""Load one machine's measurements from data files and the observation store."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import Manifest
from beamtwin.training.data.dataset import Dataset, load_training_data
from beamtwin.training.data.observations import load_observations

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MeasurementSelection:
    """The data files, context and start time to use, and whether to include the observation store."""

    files: Sequence[Path] = ()
    include_recorded: bool = True
    context: str | None = None
    since: float | None = None  # Unix s


def match_config_to_model(manifest: Manifest, config: Config) -> Config:
    """Return `config` with its inputs in the order of `manifest`, and no array outputs, which are not retrained."""
    inputs = {name: config.inputs[name] for name in manifest.inputs}
    return config.model_copy(update={"inputs": inputs, "array_outputs": {}, "focus": {}})


def get_origins(data: Dataset) -> NDArray[np.void]:
    """Return the time, run, context and file of each row of `data`, which must have been loaded with them."""
    assert data.origins is not None
    return data.origins


def load_measurements(config: Config, selection: MeasurementSelection) -> Dataset:
    """Return the measurements in `selection`, oldest first, or none. Rows without a time come first, in input order."""
    data = _load_recent(config, selection)
    if not config.array_inputs:  # otherwise a file and its import would put the same rows in training and holdout
        keys = np.column_stack([get_origins(data)["time"].round(3), data.inputs, data.outputs])
        data = data[~pd.DataFrame(keys).duplicated().to_numpy()]
    for spec, column in zip(config.inputs.values(), data.inputs.T, strict=True):
        if spec.period:
            column[:] = list(map(spec.wrap_phase, column))
    contexts = get_origins(data)["context"]
    context = _match_context(config, contexts, selection.context) or ""
    is_used = (contexts == "") | (contexts == context)
    if not is_used.all():
        log.info("Only the measurements for %s are used.", context)
    data = data[is_used]
    return data[np.argsort(np.nan_to_num(get_origins(data)["time"], nan=-np.inf), kind="stable")]


def find_context(config: Config, selection: MeasurementSelection) -> str | None:
    """Return the full name of the context of the measurements in `selection`; None if they or `config` have none."""
    if not config.context:
        return None
    data = _load_recent(config.model_copy(update={"array_outputs": {}, "focus": {}}), selection)
    return _match_context(config, get_origins(data)["context"], selection.context)


def _load_recent(config: Config, selection: MeasurementSelection) -> Dataset:
    data = _load_sources(config, selection)
    if selection.since is None:
        return data
    if (is_older := get_origins(data)["time"] < selection.since).any() and is_older.all():
        raise BeamtwinError("--since: every measurement is older than this time")
    return data[~is_older]


def _load_sources(config: Config, selection: MeasurementSelection) -> Dataset:
    if config.array_inputs and not selection.files:
        raise BeamtwinError("the model has array inputs, which the observation store lacks; pass --data FILE.h5")
    if not selection.files:
        recorded = load_observations(config)
        return recorded if selection.include_recorded else recorded[:0]
    file_data = load_training_data(selection.files, config, with_origins=True)
    if config.array_inputs or not selection.include_recorded or not len(recorded := load_observations(config)):
        return file_data
    get_origins(recorded)["file"] = len(file_data.files)
    return Dataset(
        np.vstack([file_data.inputs, recorded.inputs]),
        np.vstack([file_data.outputs, recorded.outputs]),
        file_data.files + recorded.files,
        origins=np.concatenate([get_origins(file_data), get_origins(recorded)]),
    )


def _match_context(config: Config, contexts: NDArray[np.object_], requested: str | None) -> str | None:
    """Return the one of `contexts` that matches `requested`, in full or as a substring; None if there are none.

    For rows without any context, `requested` may be a full name.
    """
    available = sorted(set(contexts) - {""})
    if not available and requested and config.context and all(f"{pv} = " in requested for pv in config.context):
        return requested
    matches = [name for name in available if name == requested]
    if not matches:
        matches = [name for name in available if (requested or "") in name]
    if len(matches) > 1 or (requested and not matches):
        available_text = "; ".join(available) or "none"
        raise BeamtwinError(
            f"--context: must match exactly one context, in full or in part. Available: {available_text}"
        )
    return next(iter(matches), None)
