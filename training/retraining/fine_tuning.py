"""Fine-tune a model on measurements by fitting a residual patch, with the base weights frozen."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from beamtwin.calibration.output_limits import find_physical_limits
from beamtwin.calibration.priors import fit_output_transform
from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import SAMPLE_ROW_COUNT, UNTRAINED, Score
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.adapted import AdaptedNetwork
from beamtwin.surrogate.networks.stored_names import translate_architecture
from beamtwin.surrogate.networks.support_region import SupportRegion
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.fitting.ensemble_fit import TargetColumn, TrainingJob, fit_ensemble
from beamtwin.training.fitting.folds import assign_setting_ids
from beamtwin.training.fitting.network_io import set_buffers

from .comparison import predict_dataset
from .input_errors import InputErrors, are_errors_significant
from .region import wrap_to_region
from .residual_dataset import (
    PSEUDO_LABEL_ROWS,
    PseudoLabeler,
    ResidualDataset,
    drop_outdated_measurements,
    sample_replay_rows,
)
from .steady_state_segments import MIN_TRAINING_ROWS

log = logging.getLogger(__name__)

MAX_ERROR_RATIO = 0.95  # held-out error with the patch over that without; above this, the patch only adds noise
LARGE_DATASET_ROWS = 500  # per output
LIMIT_VIOLATION_FRACTION = 0.1  # of the measurements, above which an output limit of the model is removed


def fine_tune(job: TrainingJob, incumbent: Model, data: Dataset) -> Model:
    """Return `incumbent` with a patch fitted to `data`, which is oldest first with its inputs in the model's order.

    An existing patch is replaced, and its predictions are replayed where there are no new measurements.
    """
    config = job.config
    names = list(incumbent.manifest.outputs)
    rng = np.random.default_rng(job.seed)
    base, input_errors = _unwrap_base_model(config, incumbent)
    targets = np.full((len(data), len(names)), np.nan)
    targets[:, list(map(names.index, config.predicted_outputs))] = data.outputs
    base_predictions = predict_dataset(base, replace(data, inputs=input_errors.apply_gain_and_offset(data.inputs)))[0]
    measured = ResidualDataset(data.inputs, targets, base_predictions).drop_unusable_rows()
    if len(measured.rows) < MIN_TRAINING_ROWS:
        raise BeamtwinError(f"the model has finite predictions for fewer than {MIN_TRAINING_ROWS} measurements")
    asinh_scales = fit_output_transform(base, targets)[0].scale
    measured = drop_outdated_measurements(config, names, measured, asinh_scales)
    dataset = measured
    region = measured.build_region(config)
    min_uncertainty = np.zeros(len(names))

    def build_dataset(rows: FloatArray, values: FloatArray) -> ResidualDataset:
        predictions = base.bind_arrays(base.sample_arrays).predict_rows(input_errors.apply_gain_and_offset(rows))[0]
        return ResidualDataset(rows, values, predictions).drop_unusable_rows()

    if labeler := _fit_pseudo_labeler(config, base, input_errors, measured):
        fitted_errors = input_errors.compose_with(labeler.correction)
        if corrected := _apply_significant_errors(base, fitted_errors, measured, asinh_scales):
            log.info("The measurements show errors in the inputs' gains and offsets; those apply everywhere.")
            input_errors = fitted_errors
            measured = corrected
        dataset = measured
        if len(labeler.unused_indices) < PSEUDO_LABEL_ROWS:
            rows, values, uncertainty = labeler.generate_labels(rng)
            dataset = build_dataset(rows, values).concatenate(measured[labeler.unused_indices])
            # Scale by the pseudo-labeled fraction: the patch learns the noise of measured rows itself.
            min_uncertainty = uncertainty * np.sqrt(len(rows) / len(dataset.rows))
    if adaptation := incumbent.network.get_adaptation():
        previous_region = adaptation.region
        rows, values = sample_replay_rows(incumbent, previous_region, region, InputErrors.from_config(config), rng)
        replayed_data = build_dataset(rows, values)
        center_count = len(previous_region.centers)
        previous_centers = build_dataset(rows[:center_count], values[:center_count])
        dataset = dataset.concatenate(replayed_data)
        region = measured.concatenate(previous_centers).build_region(config)
        is_replayed = np.isfinite(replayed_data.targets).any(0)
        min_uncertainty = np.maximum(min_uncertainty, is_replayed * adaptation.min_sigma)

    network, architecture, steps = _fit_patch(job, base, input_errors, dataset, region, asinh_scales)
    set_buffers(network, _compute_output_limits(base, dataset.targets) | {"min_sigma": min_uncertainty})
    sources = tuple(dict.fromkeys([*incumbent.manifest.training.data, *data.files]))
    training_info = UNTRAINED.model_copy(
        update={"recipe": "retrain", "seed": job.seed, "data": sources, "steps": steps}
    )
    manifest_update = {"kind": network.kind, "architecture": architecture, "training": training_info}
    return _build_patched_model(incumbent, network, manifest_update, measured.rows, measured.targets)


def _unwrap_base_model(config: Config, model: Model) -> tuple[Model, InputErrors]:
    input_errors = InputErrors.from_config(config)
    if not (adaptation := model.network.get_adaptation()):
        return model, input_errors
    base = Model(model.manifest.model_copy(update=model.manifest.architecture["base"]), adaptation.base, model.sample)
    return base, input_errors._replace(gains=adaptation.gains, offsets=adaptation.offsets)


def _fit_pseudo_labeler(
    config: Config, base: Model, input_errors: InputErrors, measured: ResidualDataset
) -> PseudoLabeler | None:
    """Return None if the fit fails or `base` has array inputs, which a calibration needs to be fixed."""
    with suppress(ArithmeticError, np.linalg.LinAlgError):
        return None if base.manifest.array_inputs else PseudoLabeler(config, base, input_errors, measured)
    return None


def _apply_significant_errors(
    base: Model, input_errors: InputErrors, measured: ResidualDataset, asinh_scales: FloatArray
) -> ResidualDataset | None:
    """Return `measured` with the base predictions for `input_errors`, or None if those errors are not significant."""
    if base.manifest.array_outputs:  # array outputs are predicted from the uncorrected inputs
        return None
    corrected = base.predict_rows(input_errors.apply_gain_and_offset(measured.rows))[0]
    transformed = (
        np.arcsinh(values / asinh_scales) for values in (measured.targets, measured.base_predictions, corrected)
    )
    is_significant = are_errors_significant(measured.rows, *transformed)
    return replace(measured, base_predictions=corrected) if is_significant else None


def _fit_patch(
    job: TrainingJob,
    base: Model,
    input_errors: InputErrors,
    dataset: ResidualDataset,
    region: SupportRegion,
    asinh_scales: FloatArray,
) -> tuple[AdaptedNetwork, dict[str, Any], int]:
    """Return the patched network, its manifest's `architecture` and the number of training steps."""
    transformed, residuals = dataset.compute_residuals(asinh_scales)
    is_patched = np.isfinite(residuals).any(0)
    features = np.hstack([wrap_to_region(region, dataset.rows), transformed[:, is_patched]])
    fitted = fit_ensemble(
        job,
        Dataset(dataset.rows, np.zeros((len(dataset.rows), len(job.config.predicted_outputs))), ()),
        features,
        assign_setting_ids(job.config.inputs.values(), dataset.rows),
        [TargetColumn(column, "", 1.0) for column in residuals.T[is_patched]],
        single_holdout=np.isfinite(residuals).sum(0)[is_patched].min() >= LARGE_DATASET_ROWS,
    )
    architecture: dict[str, Any] = {"base": base.manifest.model_dump(include={"kind", "architecture"})}
    architecture |= {
        "patch": fitted.architecture,
        "region": region.architecture,
        "has_input_correction": input_errors.is_nonzero,
    }
    network = AdaptedNetwork(**architecture)
    network.base = base.network
    network.patch = fitted.network
    network.region = region
    buffers = {"gains": input_errors.gains, "offsets": input_errors.offsets, "center": input_errors.center}
    buffers |= {"asinh_scale": asinh_scales, "selection": np.eye(len(asinh_scales))[:, is_patched]}
    for name, values in (("patch_input", features), ("residual", residuals[:, is_patched])):
        low = np.nanmin(values, axis=0)
        high = np.nanmax(values, axis=0)
        buffers |= {f"min_{name}": low - (high - low) / 4, f"max_{name}": high + (high - low) / 4}
    is_useful = np.array(list(map(_reduces_error, fitted.scores, residuals.T[is_patched])))
    buffers |= {name: is_useful * buffers[name] for name in ("min_residual", "max_residual")}
    buffers["residual_std"] = np.ma.masked_invalid(np.abs(residuals)).mean(0).filled(0)
    set_buffers(network, buffers)
    return network, translate_architecture(AdaptedNetwork, architecture), fitted.steps


def _reduces_error(held_out: Score, residuals: FloatArray) -> bool:
    """Test the 95th percentile error, which is robust to outliers, and the mean square, which detects rare features."""
    if held_out.abs95 is None or held_out.r2 is None:
        return True
    reduces_quantile = held_out.abs95 < MAX_ERROR_RATIO * np.nanquantile(np.abs(residuals), 0.95)
    return bool(
        reduces_quantile or (1 - held_out.r2) * np.nanvar(residuals) < MAX_ERROR_RATIO**4 * np.nanmean(residuals**2)
    )


def _compute_output_limits(base: Model, measured: FloatArray) -> dict[str, FloatArray]:
    max_violations = LIMIT_VIOLATION_FRACTION * np.isfinite(measured).sum(0)
    limits: list[Any] = [limit.cpu().numpy() for limit in base.network.limits or ()] or [-np.inf, np.inf]
    physical_limits = find_physical_limits(base)  # readings beyond these show a fault of the diagnostic
    return {
        "lower_bound": np.where((measured < limits[0]).sum(0) > max_violations, physical_limits[0], limits[0]),
        "upper_bound": np.where((measured > limits[1]).sum(0) > max_violations, physical_limits[1], limits[1]),
    }


def _build_patched_model(
    incumbent: Model, network: AdaptedNetwork, manifest_update: dict[str, Any], rows: FloatArray, measured: FloatArray
) -> Model:
    """Return the model of `network`, with its trained ranges extended to the `rows` that have every output measured."""
    manifest = incumbent.manifest
    sample = dict(incumbent.sample)
    is_complete = np.isfinite(measured).all(1)
    inputs = dict(manifest.inputs)
    for (name, spec), column in zip(manifest.inputs.items(), rows[is_complete].T, strict=True):
        bounds = np.clip([*spec.covered, *column], *spec.range)
        inputs[name] = spec.model_copy(update={"covered": (float(bounds.min()), float(bounds.max()))})
    novel_rows = np.flatnonzero(is_complete)[-SAMPLE_ROW_COUNT:]
    novel_rows = novel_rows[incumbent.ood_detector.compute_squared_distance(np, rows[novel_rows]) > 1]
    for name, column in zip([*inputs, *manifest.outputs], np.hstack([rows, measured])[novel_rows].T, strict=True):
        sample[name] = np.concatenate([sample[name], column])
    outputs = {}
    for (name, output), column in zip(manifest.outputs.items(), measured.T, strict=True):
        bounds = np.r_[output.range, np.nanquantile(np.r_[column, output.range], [0.02, 0.98])]
        outputs[name] = output.model_copy(update={"range": (float(bounds.min()), float(bounds.max()))})
    manifest_update |= {"inputs": inputs, "outputs": outputs, "created": datetime.now(UTC).replace(microsecond=0)}
    manifest = manifest.model_copy(update=manifest_update | {"tensors_sha256": ""})
    return Model(manifest, network.to(incumbent.device), sample)
