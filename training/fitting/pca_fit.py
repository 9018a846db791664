"""The default recipe for generic arrays: PCA of each array, and an ensemble on the PCA coefficients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.config.arrays import Array, ArrayInput
from beamtwin.config.errors import BeamtwinError
from beamtwin.surrogate.inference.array_inputs import prepare_array
from beamtwin.surrogate.inference.batches import split_into_chunks
from beamtwin.surrogate.networks.array_network import PLACEHOLDER_ENSEMBLE
from beamtwin.surrogate.networks.component_ensemble import ComponentEnsemble, PCABasis
from beamtwin.training.data.cleaning import MIN_ROWS
from beamtwin.training.data.dataset import Dataset

from .array_fit import append_array_features, assign_array_setting_ids
from .ensemble_fit import TargetColumn, TrainingJob, build_targets, fit_ensemble
from .holdout import FitResult

MAX_PCA_ROWS = 4000
MAX_PCA_ELEMENTS = 2**27
MAX_INPUT_COMPONENTS = 24  # per array
MAX_OUTPUT_COMPONENTS = 64  # per array
MAX_TOTAL_INPUT_COMPONENTS = 96
MAX_TOTAL_OUTPUT_COMPONENTS = 384
MIN_SINGULAR_VALUE_RATIO = 2e-3  # relative to the largest singular value
NOISE_FLOOR_FACTOR = 1.25  # times the level at which the singular values plateau


def fit_pca_ensemble(job: TrainingJob, data: Dataset) -> FitResult:
    """Fit a PCA basis to each array in `data`, then an ensemble on the scalars and the PCA coefficients."""
    config = job.config
    rng = np.random.default_rng([job.seed, 1])

    def fit_bases(specs: Mapping[str, Array], max_per_array: int, max_total: int) -> list[PCABasis]:
        return [
            _fit_pca_basis(name, spec, data, max(2, min(max_per_array, max_total // len(specs))), rng)
            for name, spec in specs.items()
        ]

    input_bases = fit_bases(config.array_inputs, MAX_INPUT_COMPONENTS, MAX_TOTAL_INPUT_COMPONENTS)
    output_bases = fit_bases(config.array_outputs, MAX_OUTPUT_COMPONENTS, MAX_TOTAL_OUTPUT_COMPONENTS)
    architecture: dict[str, Any] = {
        key: [(basis.shape, basis.component_count) for basis in bases]
        for key, bases in (("inputs", input_bases), ("outputs", output_bases))
    }
    network = ComponentEnsemble(PLACEHOLDER_ENSEMBLE, **architecture)
    network.input_bases = torch.nn.ModuleList(input_bases)
    network.output_bases = torch.nn.ModuleList(output_bases)
    data, rows = append_array_features(job.scale_progress(0.05), network, data)
    targets = build_targets(config, data)
    for (name, spec), basis in zip(config.array_outputs.items(), output_bases, strict=True):
        coefficients = np.vstack(
            [
                basis.project_arrays(data[batch].read_arrays([name])[name])
                for batch in split_into_chunks(len(data), {name: spec})
            ]
        )
        coefficients = np.where(np.isfinite(coefficients[:, -1:]), coefficients[:, :-1], np.nan)
        stds = np.nanstd(coefficients, axis=0) + 1e-300
        # Each array has the weight of one scalar output, divided among its components by standard deviation.
        targets += [
            TargetColumn(values, "", std / stds.sum()) for values, std in zip(coefficients.T, stds, strict=True)
        ]
    residual_columns = [len(config.inputs) + index for index in network.quality_indices]
    rows[:, residual_columns] = 0  # the ensemble ignores constant inputs
    fit_result = fit_ensemble(job.scale_progress(0.95), data, rows, assign_array_setting_ids(config, data), targets)
    architecture["ensemble"] = fit_result.architecture
    network.ensemble = fit_result.network
    return FitResult(network.to(fit_result.network.offset.device), architecture, data, fit_result.steps)


def _fit_pca_basis(name: str, spec: Array, data: Dataset, max_components: int, rng: np.random.Generator) -> PCABasis:
    # PCA overfits the noise of its rows. An input's basis uses half of them, so the others behave like new data.
    count = max(len(data) // 2, 2 * MIN_ROWS) if isinstance(spec, ArrayInput) else len(data)
    sampled_rows = np.sort(rng.permutation(len(data))[: min(count, MAX_PCA_ROWS, MAX_PCA_ELEMENTS // spec.size)])
    arrays: NDArray[Any] = data[sampled_rows].read_arrays([name])[name]
    is_valid = np.asarray(np.isfinite(arrays.reshape(len(arrays), -1)).all(axis=1))
    if isinstance(spec, ArrayInput):
        arrays, errors = prepare_array(spec, arrays)
        is_valid[list(errors)] = False
    if is_valid.sum() < MIN_ROWS:
        raise BeamtwinError(f"{name}: only {is_valid.sum()} rows are valid; the others are blank or not finite")
    rows = torch.from_numpy(arrays[is_valid]).flatten(1)
    mean = rows.mean(0, dtype=torch.float64)
    lower_bound = 0.0 if rows.min() >= 0 else -torch.inf
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**32)))
        _, singular_values, components = torch.svd_lowrank(
            rows.sub_(mean).float(), min(2 * max_components, *rows.shape), niter=4
        )
    noise_floor = NOISE_FLOOR_FACTOR * singular_values[-1] if len(singular_values) == 2 * max_components else 0.0
    threshold = max(noise_floor, MIN_SINGULAR_VALUE_RATIO * singular_values[0])
    basis = PCABasis(spec.shape, int((singular_values > threshold).sum().clamp(1, max_components)))
    basis.mean.copy_(mean)
    basis.components.copy_(components.T[: basis.component_count])
    basis.min_value.fill_(lower_bound)
    return basis
