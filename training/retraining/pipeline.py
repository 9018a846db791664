"""The retraining pipeline: load measurements, hold out the latest, fit a candidate and compare it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.comparison import ModelComparison
from beamtwin.surrogate.model import Model
from beamtwin.training.data.cleaning import clean_dataset
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.fitting.ensemble_fit import TrainingJob
from beamtwin.training.fitting.train import train_model
from beamtwin.training.fitting.training_loop import LossCurve

from .comparison import compare_models
from .fine_tuning import fine_tune
from .measurements import MeasurementSelection, get_origins, load_measurements, match_config_to_model
from .region import compute_membership
from .steady_state_segments import (
    MIN_HOLDOUT_ROWS,
    MIN_TRAINING_ROWS,
    aggregate_segments,
    describe_measurements,
    select_holdout,
)

log = logging.getLogger(__name__)


class RetrainingResult(NamedTuple):
    """The models, data split and comparison of one retraining."""

    final_model: Model  # the candidate, or with `learn_all` its refit on all rows
    candidate: Model
    comparison: ModelComparison
    config: Config  # restricted to the outputs that have enough measurements
    training_set: Dataset
    holdout: Dataset
    loss_curves: list[LossCurve]


def retrain_model(
    config: Config,
    incumbent: Model,
    selection: MeasurementSelection,
    recipe: str = "default",
    seed: int = 0,
    progress: Callable[[float], None] = lambda fraction: None,
    learn_all: bool = False,
) -> RetrainingResult:
    """Fit a candidate to the measurements in `selection`, and compare it with `incumbent` on the held-out latest ones.

    A placeholder `incumbent` is trained from scratch. `learn_all` refits on all rows after the comparison. `progress`
    receives the completed fraction. The result is valid only in the context of the measurements, if they name one.
    """
    if not config.predicted_outputs or not config.inputs:
        raise BeamtwinError(f"{config.file}: retraining requires a scalar input and a scalar output")
    full_config = match_config_to_model(incumbent.manifest, config)
    config, data = _prepare_measurements(full_config, load_measurements(full_config, selection))
    is_held_out = select_holdout(config, data)
    training_set = data[~is_held_out]
    holdout = data[is_held_out]
    log.info("Training on %s.", describe_measurements(training_set))
    _warn_of_data_leakage(incumbent, holdout)
    missing_outputs = [name for name in full_config.predicted_outputs if name not in config.predicted_outputs]
    if incumbent.is_placeholder and missing_outputs:
        raise BeamtwinError(f"a first model needs measurements of every output, and {missing_outputs[0]} has too few")

    fit_count = 2 if learn_all else 1

    def fit_model(rows: Dataset, curves: list[LossCurve]) -> Model:
        job = TrainingJob(config, recipe, seed, lambda fraction: progress(fraction / fit_count), curves)
        if incumbent.is_placeholder:
            return train_model(config, rows, recipe, seed, job.progress, loss_curves=curves)
        return fine_tune(job, incumbent, rows)

    curves: list[LossCurve] = []
    candidate = fit_model(training_set, curves)
    comparison = compare_models(config, candidate, incumbent, holdout)
    final_model = fit_model(data, []) if learn_all else candidate
    if learn_all:
        comparison = comparison.model_copy(update={"judged_on": f"{comparison.judged_on}, before it learnt those"})
    elif adaptation := candidate.network.get_adaptation():
        outside_count = (compute_membership(adaptation.region, holdout.inputs).max(axis=1) < 0.5).sum()
        if outside_count > len(holdout) / 2:
            log.warning(
                "%d of the %d latest settings are far from all earlier ones, so the patch does not cover them; "
                "--learn-all includes them after the comparison",
                outside_count,
                len(holdout),
            )
    scores = {name: errors.score for name, errors in comparison.outputs.items()}
    training_update = {"rows": len(data), "held_out_rows": len(holdout), "scores": scores}
    final_model.manifest = final_model.manifest.model_copy(
        update={"training": final_model.manifest.training.model_copy(update=training_update)}
    )
    if context := next(filter(None, get_origins(data)["context"]), selection.context):
        final_model.manifest = final_model.manifest.restrict_to_context(context)
    elif config.context:
        log.warning("The measurements name no context, so the model will serve in all; --context restricts it")
    return RetrainingResult(final_model, candidate, comparison, config, training_set, holdout, curves)


def evaluate_candidate(
    config: Config, candidate: Model, incumbent: Model, selection: MeasurementSelection
) -> ModelComparison:
    """Compare `candidate` with `incumbent` on all of the files in `selection`, or else on the latest observations."""
    config = match_config_to_model(candidate.manifest, config)
    config, data = _prepare_measurements(
        config, load_measurements(config, replace(selection, include_recorded=not selection.files))
    )
    holdout = data if selection.files else data[select_holdout(config, data)]
    for model in (candidate, incumbent):
        _warn_of_data_leakage(model, holdout)
    return compare_models(config, candidate, incumbent, holdout)


def _prepare_measurements(config: Config, data: Dataset) -> tuple[Config, Dataset]:
    """Clean `data`, reduce it to one row per steady-state segment, and keep the outputs that have enough rows."""
    if not len(data):
        raise BeamtwinError(f"{config.state} has no measurements; run the agent, or pass --data FILE")
    config, data = _drop_sparse_outputs(config, data)
    return _drop_sparse_outputs(config, aggregate_segments(config, clean_dataset(config, data)))


def _drop_sparse_outputs(config: Config, data: Dataset) -> tuple[Config, Dataset]:
    counts = np.isfinite(data.outputs).sum(axis=0)
    min_count = MIN_TRAINING_ROWS + MIN_HOLDOUT_ROWS
    if counts.max() < min_count:
        raise BeamtwinError(f"the measurements are from only {counts.max()} settings, and {min_count} are needed")
    outputs = {}
    for (name, spec), count in zip(config.predicted_outputs.items(), counts, strict=True):
        if count >= min_count:
            outputs[name] = spec
        elif count:
            log.warning("%s: excluded, since it was measured at only %d settings", name, count)
    data = replace(data, outputs=data.outputs[:, counts >= min_count])
    return config.model_copy(update={"outputs": outputs}), data[np.flatnonzero(np.isfinite(data.outputs).any(axis=1))]


def _warn_of_data_leakage(model: Model, holdout: Dataset) -> None:
    training = model.manifest.training
    training_hashes = {file.sha256 for file in training.data if training.recipe != "retrain"}
    for file in (holdout.files[index] for index in np.unique(get_origins(holdout)["file"])):
        if file.sha256 in training_hashes:
            log.warning(
                "%s: %s was trained on this file, so its scores are optimistic", file.name, model.manifest.version
            )
