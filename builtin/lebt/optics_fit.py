"""The default recipe for `lebt` images: an ensemble fitted to the residuals of tomography and optics."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.surrogate.inference.array_inputs import encode_array_inputs
from beamtwin.surrogate.networks.array_network import PLACEHOLDER_ENSEMBLE
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.fitting.array_fit import Arrays, append_array_features, assign_array_setting_ids
from beamtwin.training.fitting.ensemble_fit import TargetColumn, TrainingJob, build_targets, fit_ensemble
from beamtwin.training.fitting.holdout import FitResult

from .corrected_optics import STATION_COUNT, CorrectedOptics
from .physics.line_tracker import DRIVEN_ELEMENTS
from .physics.optics import LineDescription, describe_line
from .physics.screens import TRANSMISSION_NAMES

MAX_ROWS_BY_RECIPE = {"quick": 2000, "default": 40_000, "thorough": 160_000}  # one reconstruction per row
NOISY_ROW_FRACTION = 0.3
MAX_NOISE_LEVEL = 0.02  # relative to an image's peak
IMAGE_SCALE_ROWS = 128


def describe_configured_line(config: Config) -> LineDescription:
    """Return the beamline description for `config`, or raise if `config` does not match the `lebt` line."""
    try:
        if not config.predicted_outputs.keys() & set(TRANSMISSION_NAMES):
            raise BeamtwinError(f"needs one of the outputs {', '.join(TRANSMISSION_NAMES)}")
        units = dict.fromkeys(DRIVEN_ELEMENTS, "kV") | dict.fromkeys(TRANSMISSION_NAMES, "%")
        for name, spec in (config.inputs | config.predicted_outputs).items():
            if spec.units not in ("", units.get(name, spec.units)):
                raise BeamtwinError(f"needs '{name}' in {units[name]}, not in {spec.units}")
        for name, image in config.array_inputs.items():
            if not image.normalized:
                raise BeamtwinError(f"cannot use the intensity of '{name}'; remove its `normalize`")
        return describe_line(list(config.inputs), config.array_inputs, config.array_outputs)
    except BeamtwinError as error:
        raise BeamtwinError(f"{config.file}: features: lebt-optics: {error}") from error


def add_camera_noise(images: NDArray[Any], levels: FloatArray, rng: np.random.Generator) -> NDArray[Any]:
    """Return `images` [rows, height, width] with additive and gain noise, clipped at 0.

    `levels` [rows] is the rms additive noise relative to each image's peak. The rms gain noise is five times that.
    """
    levels = levels[:, None, None]
    noise = rng.standard_normal((2, *images.shape), np.float32) * levels
    return np.asarray(images * (1 + 5 * noise[0]) + images.max(axis=(1, 2), keepdims=True) * noise[1]).clip(min=0)


def fit_corrected_optics(job: TrainingJob, data: Dataset) -> FitResult:
    """Fit an ensemble that corrects the optics model's predictions, on a noise-augmented subsample of `data`."""
    config = job.config
    rng = np.random.default_rng([job.seed, 1])
    architecture: dict[str, Any] = {
        "optics": describe_configured_line(config)._asdict(),
        "outputs": list(config.predicted_outputs),
    }
    uncorrected = CorrectedOptics(PLACEHOLDER_ENSEMBLE, **architecture)

    def augment_with_noise(arrays: Arrays) -> Arrays:
        count = len(next(iter(arrays.values())))
        levels = rng.uniform(0, MAX_NOISE_LEVEL, count) * (rng.random(count) < NOISY_ROW_FRACTION)
        return {name: add_camera_noise(images, levels, rng) for name, images in arrays.items()}

    data = data[_sample_balanced_rows(config, data, MAX_ROWS_BY_RECIPE[job.recipe], rng)]
    data, rows = append_array_features(job.scale_progress(0.7), uncorrected, data, augment_with_noise)
    optics_transmissions = rows[:, len(config.inputs) :][:, :STATION_COUNT] @ uncorrected.station_selection.numpy()
    targets = [
        TargetColumn(target.values - baseline, "", target.importance) if name in TRANSMISSION_NAMES else target
        for name, target, baseline in zip(
            config.predicted_outputs, build_targets(config, data), optics_transmissions.T, strict=True
        )
    ]
    fit_result = fit_ensemble(job.scale_progress(0.3), data, rows, assign_array_setting_ids(config, data), targets)
    architecture["ensemble"] = fit_result.architecture
    network = CorrectedOptics(**architecture).to(fit_result.network.offset.device).requires_grad_(False)
    network.ensemble = fit_result.network
    network.set_code_range(rows[:, len(config.inputs) + STATION_COUNT :])
    _fit_image_scales(config, network, data[np.sort(fit_result.training_rows[:IMAGE_SCALE_ROWS])])
    return FitResult(network, architecture, data, fit_result.steps)


def _sample_balanced_rows(config: Config, data: Dataset, max_rows: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return at most `max_rows` row indices. Low-loss rows are rare and most important, so they are oversampled."""
    last_transmission = next(name for name in reversed(TRANSMISSION_NAMES) if name in config.predicted_outputs)
    transmissions = data.outputs[:, list(config.predicted_outputs).index(last_transmission)]
    bin_indices = (np.nan_to_num(transmissions) // 10).clip(0, 9).astype(int)
    weights = np.bincount(bin_indices)[bin_indices] ** -0.7
    return np.sort(rng.choice(len(data), min(max_rows, len(data)), False, weights / weights.sum()))


def _fit_image_scales(config: Config, network: CorrectedOptics, data: Dataset) -> None:
    """Set `network.image_scale` so that the predicted images have the intensity units of `data`."""
    predicted = network.predict_arrays(
        data.inputs, encode_array_inputs(network, config.array_inputs, data.read_arrays(config.array_inputs))
    )
    for index, (actual, unscaled) in enumerate(
        zip(data.read_arrays(config.array_outputs).values(), predicted, strict=True)
    ):
        is_finite = np.isfinite(actual) & np.isfinite(unscaled)
        network.image_scale[index] = torch.tensor(
            actual[is_finite].sum(dtype=float) / max(unscaled[is_finite].sum(dtype=float), 1e-9)
        )
