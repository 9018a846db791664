"""The recipes `default`, `quick` and `thorough`, which choose the network from the config and the data."""

from __future__ import annotations

from pkgutil import resolve_name

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.registry import FEATURES
from beamtwin.storage.manifest import TrainingRecord
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.features import FeatureSet
from beamtwin.training.data.cleaning import append_features, clean_dataset
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.metrics import compute_score

from .constant_model import build_constant_model, is_short_run
from .ensemble_fit import TrainingJob, build_targets, fit_ensemble
from .folds import assign_setting_ids, split_train_test
from .holdout import train_with_holdout
from .model_builder import build_model
from .network_io import predict_in_batches
from .pca_fit import fit_pca_ensemble


def train_default_model(job: TrainingJob, data: Dataset) -> Model:
    """Train the network that the config's `features` declare, or else an ensemble, with a PCA of any arrays."""
    config = job.config
    features = FEATURES[config.features] if config.features else None
    if features and features.fit_target:
        return train_with_holdout(job, data, resolve_name(features.fit_target))
    if config.arrays:
        if features:
            raise BeamtwinError(f"{config.file}: features: {config.features} cannot be used with arrays; remove it")
        return train_with_holdout(job, data, fit_pca_ensemble)
    if not features and is_short_run(data):
        return build_constant_model(config, data, job.seed)
    feature_set = FeatureSet(features.feature_set, list(config.inputs)) if features and features.feature_set else None
    return _train_ensemble(job, clean_dataset(config, data), feature_set)


def _train_ensemble(job: TrainingJob, data: Dataset, features: FeatureSet | None) -> Model:
    config = job.config
    data, test = split_train_test(config, data, job.seed) if job.test_split else (data, None)
    data, rows = append_features(data, features)
    setting_ids = assign_setting_ids(config.inputs.values(), data.inputs)
    fit_result = fit_ensemble(job, data, rows, setting_ids, build_targets(config, data), features)
    held_out_count = fit_result.held_out_count
    scores = fit_result.scores
    if test is not None:
        test, test_rows = append_features(test, features)
        held_out_count = len(test)
        scores = list(map(compute_score, test.outputs.T, *predict_in_batches(fit_result.network, test_rows)))
    record = TrainingRecord(
        recipe=job.recipe,
        seed=job.seed,
        data=data.files,
        rows=len(data) + len(test or ()),
        held_out_rows=held_out_count,
        steps=fit_result.steps,
        scores=dict(zip(config.predicted_outputs, scores, strict=True)),
    )
    return build_model(config, fit_result.network, fit_result.architecture, data, fit_result.training_rows, record)
