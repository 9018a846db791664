"""The RFQ paper's grid search over network depth and width, with five-fold cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config
from beamtwin.physics.tracker import count_usable_cores
from beamtwin.surrogate.inference.device import select_device
from beamtwin.surrogate.inference.threads import use_single_thread
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.metrics import compute_score
from beamtwin.training.fitting.folds import FOLD_COUNT, assign_setting_ids
from beamtwin.training.fitting.train import check_recipe
from beamtwin.training.generation.parallel_job import ProgressCallback
from beamtwin.training.generation.task_runner import WorkerOptions, run_tasks

from .paper_recipes import PaperRecipe, PreprocessedData
from .sigmoid_fit import fit_sigmoid_networks
from .sigmoid_network import run_sigmoid_layers

PREDICTION_BATCH_ROWS = 4096

FoldResults = tuple[NDArray[np.float32], FloatArray]  # scaled predictions [folds, rows, outputs], and losses


@dataclass(frozen=True)
class ScanTrial:
    """The cross-validation results for one depth and width. Scores are [folds, outputs]."""

    depth: int
    width: int
    losses: FloatArray  # [epochs, folds]
    r2: FloatArray
    mape: FloatArray
    training_mape: FloatArray
    predictions: FloatArray  # out-of-fold, [rows, outputs]

    @property
    def aggregate_r2(self) -> FloatArray:
        """The mean R² [folds] over the outputs, ignoring constant outputs."""
        return np.ma.masked_invalid(self.r2).mean(axis=1).filled(np.nan)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class ScanResult:
    """The trials of a scan, and the data that they used."""

    data: Dataset  # the 80 % training split
    trials: list[ScanTrial]

    @property
    def best_trial(self) -> ScanTrial:
        return max(self.trials, key=lambda trial: trial.aggregate_r2.mean())


@dataclass(frozen=True)
class CrossValidationJob:
    """A job that fits all folds for one depth and width, locally or on a cluster worker."""

    inputs: NDArray[np.float32]
    targets: NDArray[np.float32]
    training_rows: NDArray[np.int64]  # row indices [folds, rows]
    epochs: int
    seed: int
    device: str  # from the config; `auto` is resolved where the job runs

    @contextmanager
    def open_runner(
        self, thread_count: int | None
    ) -> Iterator[Callable[[tuple[int, int], ProgressCallback], FoldResults]]:
        """Yield a function that fits one (depth, width) on one thread, and restore torch's thread count on exit."""
        previous_threads = torch.get_num_threads()
        try:
            yield self._fit_folds
        finally:
            torch.set_num_threads(previous_threads)

    def _fit_folds(self, size: tuple[int, int], progress: ProgressCallback) -> FoldResults:
        use_single_thread()  # the rounding of sums depends on the thread count
        device = select_device(self.device)
        inputs, targets = (torch.tensor(values, device=device) for values in (self.inputs, self.targets))
        layers, losses = fit_sigmoid_networks(
            inputs, targets, torch.tensor(self.training_rows), size, self.epochs, self.seed, progress
        )
        scaled = [
            run_sigmoid_layers(layers, values.expand(FOLD_COUNT, -1, -1))
            for values in torch.split(inputs, PREDICTION_BATCH_ROWS)
        ]
        return torch.cat(scaled, dim=1).cpu().numpy(), losses


def run_scan(
    config: Config,
    data: Dataset,
    recipe: PaperRecipe,
    depths: Sequence[int],
    widths: Sequence[int],
    seed: int,
    progress: Callable[[float], None] = lambda fraction: None,
    scheduler: str | None = None,
) -> ScanResult:
    """Cross-validate `recipe` at every combination of `depths` and `widths`, on the training split of `data`."""
    check_recipe("rfqnet1", config)
    preprocessed = PreprocessedData(config, data, recipe, seed)
    setting_ids = assign_setting_ids(config.inputs.values(), preprocessed.training.inputs)
    rng = np.random.default_rng(seed)
    fold_of_row = rng.permutation(setting_ids.max() + 1)[setting_ids] % FOLD_COUNT
    # Batched folds need equal row counts, so the larger folds drop a few random rows.
    fold_rows = [rng.permutation(np.flatnonzero(fold_of_row != fold)) for fold in range(FOLD_COUNT)]
    rows = np.array([values[: min(map(len, fold_rows))] for values in fold_rows])
    sizes = list(product(depths, widths))
    trials = {}

    def record_trial(size: tuple[int, int], results: FoldResults) -> None:
        actual = preprocessed.training.outputs
        scaled, losses = results
        predictions = preprocessed.network.unscale_outputs(preprocessed.inputs.new_tensor(scaled)).cpu().numpy()
        r2, mape = _score_folds(actual, predictions, [fold_of_row == fold for fold in range(FOLD_COUNT)])
        training_mape = _score_folds(actual, predictions, list(rows))[1]
        held_out = predictions[fold_of_row, np.arange(len(actual))]
        trials[size] = ScanTrial(*size, losses, r2, mape, training_mape, held_out)

    inputs, targets = (values.cpu().numpy() for values in (preprocessed.inputs, preprocessed.targets))
    job = CrossValidationJob(inputs, targets, rows, recipe.epochs, seed, config.device)
    largest_first = sorted(sizes, key=lambda size: -size[0] * size[1] ** 2)  # balances the workers' load
    local_count = 1 if preprocessed.inputs.is_cuda else count_usable_cores()  # a GPU runs tasks serially
    run_tasks(
        job,
        ((size, 1) for size in largest_first),
        record_trial,
        lambda fraction: progress(fraction / len(sizes)),
        WorkerOptions(scheduler, local_count=local_count),
    )
    return ScanResult(preprocessed.training, [trials[size] for size in sizes])


def _score_folds(
    actual: FloatArray, predictions: FloatArray, rows: Sequence[NDArray[np.bool_ | np.int64]]
) -> tuple[FloatArray, FloatArray]:
    """Return the R² and MAPE [folds, outputs] of each fold's `predictions` on its `rows`."""
    scores = [
        [
            compute_score(values, means, np.zeros_like(means))
            for values, means in zip(actual[selection].T, fold[selection].T, strict=True)
        ]
        for fold, selection in zip(predictions, rows, strict=True)
    ]
    r2, mape = (
        np.array([[getattr(result, key) for result in fold] for fold in scores], float) for key in ("r2", "mape")
    )
    return r2, mape


def build_scan_table(outputs: Sequence[str], scan: ScanResult) -> dict[str, FloatArray]:
    """Return the scores of `scan` as a table with one row per depth, width and fold."""
    rows = [
        {"depth": trial.depth, "width": trial.width, "fold": fold + 1, "r2": trial.aggregate_r2[fold]}
        | {
            f"{name}_{key}": getattr(trial, key)[fold, index]
            for index, name in enumerate(outputs)
            for key in ("r2", "mape", "training_mape")
        }
        for trial in scan.trials
        for fold in range(FOLD_COUNT)
    ]
    return {key: np.array([row[key] for row in rows], float) for key in rows[0]}
