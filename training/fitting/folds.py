"""Train/test splits and cross-validation folds, grouped by machine setting."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from beamtwin.config.array_types import FloatArray, IndexArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input
from beamtwin.training.data.cleaning import MIN_ROWS
from beamtwin.training.data.dataset import Dataset

from .recipes import MIN_HOLDOUT_SETTINGS
from .transforms import is_log_distributed

FOLD_COUNT = 5
TEST_PERCENT = 20
MAX_HELD_OUT_SETTINGS = 5000
BINS_PER_INPUT = 200  # rows that share a bin in every input count as one setting
BIN_OFFSET = 0.382  # in bin widths; keeps round setpoints off the bin edges


@dataclass(frozen=True)
class Fold:
    """The training and held-out row indices of one fold."""

    training: torch.Tensor
    held_out: torch.Tensor


def assign_setting_ids(specs: Iterable[Input], inputs: FloatArray) -> IndexArray:
    """Return a setting ID [rows] for `inputs` [rows, inputs], equal for nearly identical rows.

    Archives repeat a setting with jitter, and such repeats must not leak from training into the held-out rows.
    """
    bin_indices = []
    for spec, column in zip(specs, inputs.T, strict=True):
        bin_width = max(spec.span / BINS_PER_INPUT, spec.get_tolerance(np.median(column)) if spec.tolerance else 0)
        if is_log_distributed(column):
            column = np.log(np.abs(column))
            bin_width = np.ptp(column) / BINS_PER_INPUT
        bin_indices.append(np.floor(column / bin_width + BIN_OFFSET))
    for rows in (np.column_stack(bin_indices), inputs):  # fall back to exact values if a scan is finer than the bins
        setting_ids: IndexArray = np.unique(rows, axis=0, return_inverse=True)[1].ravel()
        if setting_ids.max() + 1 >= MIN_ROWS:
            return setting_ids
    raise BeamtwinError(f"the data has fewer than the {MIN_ROWS} distinct settings that training needs")


def split_train_test(config: Config, data: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Split `data` by setting into 80 % training and 20 % test rows. The split depends only on `data` and `seed`."""
    return split_by_setting(data, assign_setting_ids(config.inputs.values(), data.inputs), TEST_PERCENT, seed)


def split_by_setting(data: Dataset, setting_ids: IndexArray, test_percent: float, seed: int) -> tuple[Dataset, Dataset]:
    """Return the training and test rows of `data`, with `test_percent` of the `setting_ids` in the test rows."""
    ranks = np.random.default_rng([seed, TEST_PERCENT]).permutation(setting_ids.max() + 1)
    is_test = ranks[setting_ids] < max(1, len(ranks) * test_percent // 100)
    return data[~is_test], data[is_test]


def make_folds(setting_ids: IndexArray, outputs: FloatArray, rng: np.random.Generator) -> list[Fold]:
    """Return one fold that holds out 10 % of the settings or, for scarce data, cross-validation folds.

    Cross-validation gives five folds, then one that trains the final members on all rows. `outputs` [rows, outputs] is
    NaN where a value is missing.
    """
    setting_count = int(setting_ids.max()) + 1
    ranks, rows = torch.as_tensor(rng.permutation(setting_count)[setting_ids]).sort(stable=True)
    min_value_count = np.isfinite(outputs).sum(axis=0).min()
    if setting_count >= MIN_HOLDOUT_SETTINGS and min_value_count >= MIN_HOLDOUT_SETTINGS / 4:
        is_held_out = ranks < min(setting_count // 10, MAX_HELD_OUT_SETTINGS)
        return [Fold(rows[~is_held_out], rows[is_held_out])]
    masks = [ranks % FOLD_COUNT == fold for fold in range(FOLD_COUNT)]
    return [*(Fold(rows[~is_held_out], rows[is_held_out]) for is_held_out in masks), Fold(rows, rows[:0])]
