"""The recipe `paper`: the phase-space paper's three training stages, with frozen layers and an L1 loss."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.surrogate.inference.array_inputs import prepare_array
from beamtwin.surrogate.inference.device import select_device
from beamtwin.training.data.cleaning import MIN_ROWS
from beamtwin.training.data.dataset import Dataset
from beamtwin.training.evaluation.metrics import compute_conformal_factor
from beamtwin.training.fitting.array_fit import append_array_features
from beamtwin.training.fitting.ensemble_fit import TrainingJob
from beamtwin.training.fitting.holdout import FitResult
from beamtwin.training.fitting.network_io import predict_in_batches
from beamtwin.training.fitting.torch_settings import override_torch_settings

from .autoencoders import IMAGE_SHAPE, INPUT_IMAGE_SUM, StationAutoencoders
from .optics_fit import describe_configured_line
from .physics.screens import STATION_NAMES, TRANSMISSION_NAMES

DEFAULT_EPOCHS = 10
BATCH_SIZE = 64
CHUNK_ROWS = 256  # adjacent rows, which are read together
CHUNKS_PER_SHUFFLE = 8
CALIBRATION_ROWS = 2000
WARMUP_FRACTION = 0.03  # of a stage
LEARNING_RATE_FACTOR = 4.0


class TrainingStage(NamedTuple):
    """One stage of the schedule, and the submodules that it trains."""

    step_fraction: float
    learning_rate: float
    trains_images: bool  # the autoencoders and the latent steps
    trains_loss_predictor: bool  # the beam-loss predictor


STAGES = (
    TrainingStage(0.67, 0.01, True, False),
    TrainingStage(0.03, 0.01, False, True),
    TrainingStage(0.3, 0.001, True, True),
)


class ImageBatch(NamedTuple):
    """A batch in which each row has the images of one station, resampled each epoch; all four would be slow."""

    settings: Tensor
    entrance: Tensor  # [rows, projections, *IMAGE_SHAPE]
    station: Tensor
    images: Tensor
    transmissions: Tensor


def _build_architecture(config: Config) -> dict[str, Any]:
    describe_configured_line(config)
    for name in config.predicted_outputs:
        if name not in TRANSMISSION_NAMES:
            message = "the recipe paper predicts only images and transmissions"
            raise BeamtwinError(f"{config.file}: outputs.{name}: {message}")
    image_keys = [name.split("_", 1) for name in config.array_outputs]
    stations = {station for station, _ in image_keys}
    projections = {projection for _, projection in image_keys}
    is_complete = len(image_keys) == len(stations) * len(projections)
    if not (image_keys and is_complete) or any(spec.shape != IMAGE_SHAPE for spec in config.arrays.values()):
        requirement = f"images of {list(IMAGE_SHAPE)}, and the same output projections at each station"
        raise BeamtwinError(f"{config.file}: the recipe paper needs {requirement}")
    return {
        "inputs": len(config.inputs),
        "entrance_projections": [name.split("_", 1)[1] for name in config.array_inputs],
        "images": [(STATION_NAMES.index(station) - 1, projection) for station, projection in image_keys],
        "transmissions": list(map(TRANSMISSION_NAMES.index, config.predicted_outputs)),
    }


def _list_output_projections(network: StationAutoencoders) -> list[str]:
    return [name for name in network.latent_sizes if any(name == projection for _, projection in network.images)]


def _load_valid_rows(config: Config, network: StationAutoencoders, chunk: Dataset, station: int) -> ImageBatch:
    """Load `chunk` with the images at `station`, without rows that have a missing value or an invalid image."""
    prepared_inputs = [
        prepare_array(config.array_inputs[name], rows) for name, rows in chunk.read_arrays(config.array_inputs).items()
    ]
    station_images = chunk.read_arrays(
        f"{STATION_NAMES[station + 1]}_{name}" for name in _list_output_projections(network)
    )
    entrance = np.stack([rows for rows, _ in prepared_inputs], axis=1, dtype=np.float32)
    images = np.stack(list(station_images.values()), axis=1, dtype=np.float32)
    is_valid = np.isfinite(chunk.outputs.sum(axis=1) + images.sum(axis=(1, 2, 3)))
    is_valid[[row for _, errors in prepared_inputs for row in errors]] = False
    columns = chunk.inputs, entrance, np.full(len(chunk), station), images, chunk.outputs.astype(np.float32)
    return ImageBatch(*(torch.from_numpy(column if is_valid.all() else column[is_valid]) for column in columns))


def _iter_batches(
    config: Config, network: StationAutoencoders, data: Dataset, rng: np.random.Generator
) -> Iterator[ImageBatch]:
    """Yield shuffled batches of `data` indefinitely."""
    assert data.array_indices is not None
    chunks = np.split(np.arange(len(data)), np.flatnonzero(np.diff(data.array_indices // CHUNK_ROWS)) + 1)
    stations = cycle(sorted({station for station, _ in network.images}))
    while True:
        order = rng.permutation(len(chunks))
        valid_count = 0
        for start in range(0, len(chunks), CHUNKS_PER_SHUFFLE):
            chunk_indices = order[start : start + CHUNKS_PER_SHUFFLE]
            loaded_chunks = [
                _load_valid_rows(config, network, data[chunks[index]], next(stations)) for index in chunk_indices
            ]
            shuffle_buffer = ImageBatch(*map(torch.cat, zip(*loaded_chunks, strict=True)))
            count = len(shuffle_buffer.station)
            valid_count += count
            if not count:
                continue
            for indices in np.array_split(rng.permutation(count), math.ceil(count / BATCH_SIZE)):
                yield ImageBatch(*(tensor[indices].to(network.sigma.device) for tensor in shuffle_buffer))
        if valid_count < MIN_ROWS:
            raise BeamtwinError(f"paper: only {valid_count} rows have every image and output; add rows")


def _compute_loss(network: StationAutoencoders, batch: ImageBatch, stage: TrainingStage) -> Tensor:
    """Return the L1 loss of the transmissions and the images, weighting the entrance as one station of five."""
    with torch.set_grad_enabled(stage.trains_images):
        codes = network.encode_images(batch.entrance.unbind(1))
        latents = network.propagate_latents(torch.cat([batch.settings, codes], dim=1))
    loss = codes.new_zeros(())
    if stage.trains_images:
        subset = slice(len(codes) // 4 + 1)
        reconstructed = torch.stack(list(network.decode_images(codes[subset]).values()), dim=1)
        decoded = network.decode_images(latents[batch.station, torch.arange(len(codes), device=codes.device)])
        station_images = torch.stack([decoded[name] for name in _list_output_projections(network)], dim=1)
        loss = 0.2 * l1_loss(reconstructed, INPUT_IMAGE_SUM * batch.entrance[subset])
        loss = loss + 0.8 * l1_loss(station_images, batch.images / network.image_scale)
    if stage.trains_loss_predictor:
        loss = loss + l1_loss(network.predict_transmission_fractions(latents), batch.transmissions / 100)
    return loss


def fit_autoencoders(job: TrainingJob, data: Dataset) -> FitResult:
    """Train the paper's network on `data`, and calibrate its sigma on held-out rows."""
    config = job.config
    rng = np.random.default_rng(job.seed)
    architecture = _build_architecture(config)
    device = select_device(config.device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.seed)
        network = StationAutoencoders(**architecture).to(device)
    is_held_out = np.zeros(len(data), bool)
    is_held_out[rng.permutation(len(data))[: min(CALIBRATION_ROWS, max(len(data) // 10, MIN_ROWS))]] = True
    batches = _iter_batches(config, network, data[~is_held_out], rng)
    _set_scaling_buffers(config, network, next(batches))
    steps = math.ceil((job.epochs or DEFAULT_EPOCHS) * len(data) / BATCH_SIZE)
    with override_torch_settings("medium", threaded=True):
        for stage in STAGES:
            _run_stage(
                job.scale_progress(stage.step_fraction), network, batches, stage, math.ceil(stage.step_fraction * steps)
            )
    network.requires_grad_(False)
    held_out, rows = append_array_features(job.scale_progress(0), network, data[is_held_out])
    means, sigmas = predict_in_batches(network, rows)
    network.sigma.mul_(network.sigma.new_tensor(list(map(compute_conformal_factor, held_out.outputs.T, means, sigmas))))
    return FitResult(network, architecture, data, steps)


def _set_scaling_buffers(config: Config, network: StationAutoencoders, batch: ImageBatch) -> None:
    """Scale the settings to -1..1, and the station images to the entrance intensity at full transmission."""
    low, high = network.sigma.new_tensor([spec.range for spec in config.inputs.values()]).T
    network.input_slope.copy_(2 / (high - low))
    network.input_offset.copy_((low + high) / (low - high))
    network.image_scale.fill_(float(batch.images.sum((2, 3)).max()) / INPUT_IMAGE_SUM or 1.0)


def _run_stage(
    job: TrainingJob, network: StationAutoencoders, batches: Iterator[ImageBatch], stage: TrainingStage, steps: int
) -> None:
    """Train `network` for `steps` batches of `stage`.

    The paper gives a learning rate but no optimizer, and plain Adam barely converges at 0.01. The rate is therefore
    scaled by each layer's initial weight scale, with linear warm-up and decay.
    """
    network.requires_grad_(stage.trains_images).loss_predictor.requires_grad_(stage.trains_loss_predictor)
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    optimizer = torch.optim.Adam(
        [
            {
                "params": layer.parameters(),
                "lr": stage.learning_rate * LEARNING_RATE_FACTOR / math.sqrt(max(layer.weight[0].numel(), 64)),
            }
            for layer in layers
            if layer.weight.requires_grad
        ],
        betas=(0.9, 0.99),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / steps / WARMUP_FRACTION, (1 - step / steps) / (1 - WARMUP_FRACTION), 1)
    )
    for batch in islice(batches, steps):
        optimizer.zero_grad()
        _compute_loss(network, batch, stage).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()
        job.progress(1 / steps)
