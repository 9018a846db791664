"""Removal of out-of-range rows and failure sentinels from training data."""

from __future__ import annotations

import logging

import numpy as np

from beamtwin.config.array_types import BoolArray, FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.surrogate.networks.features import FeatureSet

from .dataset import Dataset

log = logging.getLogger(__name__)

MIN_ROWS = 10
FAILURE_SENTINELS = (999, 9999, 99999, 999999)  # of either sign; any magnitude from 1e30 up also counts
MIN_SENTINEL_DISTANCE = 10  # from the median, in units of the other values' range


def find_failure_sentinels(values: FloatArray) -> BoolArray:
    """Return a mask of the `values` that are outlying sentinels, such as -9999, written for failed runs."""
    is_suspect = np.isin(np.abs(values), FAILURE_SENTINELS) | (np.abs(values) >= 1e30)
    regular_values = values[~is_suspect & np.isfinite(values)]
    if len(regular_values) <= is_suspect.sum():
        return np.zeros(len(values), bool)
    is_outlier: BoolArray = np.abs(values - np.median(regular_values)) > MIN_SENTINEL_DISTANCE * np.ptp(regular_values)
    return is_suspect & is_outlier


def clean_dataset(config: Config, data: Dataset) -> Dataset:
    """Return `data` without the rows far outside the input ranges, and with failure sentinels set to NaN."""
    is_valid = np.ones(len(data.inputs), bool)
    for (name, spec), column in zip(config.inputs.items(), data.inputs.T, strict=True):
        low, high = spec.range
        range_text = f"`range` [{low:g}, {high:g}]"
        is_outlier = (column < low - spec.span) | (column > high + spec.span)
        if column.max() < low or column.min() > high or is_outlier.mean() > 0.5:
            raise BeamtwinError(
                f"{config.file}: inputs.{name}: the data ranges from {column.min():g} to {column.max():g}, "
                f"mostly outside {range_text}; correct the range, or convert with `column: {{name, scale}}`"
            )
        if is_outlier.any():
            log.warning("%s: dropped %d rows far outside its %s", name, is_outlier.sum(), range_text)
        is_valid &= ~is_outlier
    data = data[is_valid]
    for name, column in zip(config.predicted_outputs, data.outputs.T, strict=True):
        if (is_sentinel := find_failure_sentinels(column)).any():
            log.warning(
                "%s: treating %d values such as %g as failed runs", name, is_sentinel.sum(), column[is_sentinel][0]
            )
            column[is_sentinel] = np.nan
        if (count := np.isfinite(column).sum()) < MIN_ROWS:
            raise BeamtwinError(
                f"{config.file}: outputs.{name}: the data has {count} finite values, "
                f"and training needs {MIN_ROWS}; check its `column`, or add rows"
            )
    return data


def append_features(data: Dataset, features: FeatureSet | None) -> tuple[Dataset, FloatArray]:
    """Return the rows of `data` whose `features` are finite, and their network inputs [rows, inputs + features]."""
    if features is None:
        return data, data.inputs
    rows = np.hstack([data.inputs, features(data.inputs)])
    is_valid = np.isfinite(rows).all(axis=1)
    invalid_count = (~is_valid).sum()
    if is_valid.sum() < MIN_ROWS:
        raise BeamtwinError(
            f"features: only {is_valid.sum()} rows are usable, and {invalid_count} {features.failure_reason}; "
            "check the inputs' units"
        )
    if invalid_count:
        log.warning("features: dropped %d rows that %s", invalid_count, features.failure_reason)
    return data[is_valid], rows[is_valid]
