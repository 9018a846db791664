"""Load a network that beamtwin did not train. Its predictions across the input ranges replace the training rows."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.ranges import InputRanges
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import SAMPLE_ROW_COUNT, UNTRAINED, Manifest, ModelInput, ModelOutput
from beamtwin.surrogate.inference.evaluator import NetworkEvaluator
from beamtwin.surrogate.networks.base import Network

from .parts import ModelParts, export_tensors, restore_parts

log = logging.getLogger(__name__)

REPEATABILITY_TOLERANCE = 0.01  # as a fraction of an output's value plus its range; devices round differently
MIN_RELATIVE_SIGMA = 1e-6  # as a fraction of an output's robust standard deviation, since sigmas are divisors


class UntrainedNetwork(Network):
    """A network whose constructor loads its own weights, in each process. Subclasses implement `compute_outputs`."""

    is_storable = False

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.min_sigma = nn.Parameter(torch.zeros(output_count, dtype=torch.float64))
        self.is_sigma_known = [False] * output_count

    def compute_outputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and sigma [rows, outputs] of `rows`. An unknown sigma is zero."""
        raise NotImplementedError

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, sigma = self.compute_outputs(rows)
        return mean, torch.hypot(sigma, self.min_sigma)

    def has_sigma(self, output_index: int) -> bool:
        return self.is_sigma_known[output_index]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return only the results of probing."""
        return {"min_sigma": self.min_sigma.detach(), "is_sigma_known": torch.tensor(self.is_sigma_known)}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Restore only the results of probing from `state_dict`."""
        self.min_sigma.data = state_dict["min_sigma"]
        self.is_sigma_known = state_dict["is_sigma_known"].tolist()


def load_untrained(
    config: Config, config_key: str, name: str, network_class: type[UntrainedNetwork], architecture: dict[str, Any]
) -> ModelParts:
    """Build `network_class(**architecture)` as the model `name` of `config`, probe it, and move it to the device.

    Every failure raises a `BeamtwinError` that names `config_key`.
    """
    create_network = partial(network_class, **architecture)
    try:
        if config.arrays:
            array_name = next(iter(config.arrays))
            raise BeamtwinError(f"a {config_key} supports only scalar variables, and '{array_name}' is an array")
        manifest = Manifest(
            name=name,
            created=datetime.now(UTC),
            kind=network_class.kind,
            architecture=architecture,
            inputs={key: ModelInput.from_spec(spec, spec.range) for key, spec in config.inputs.items()},
            outputs={},
            training=UNTRAINED,
        )
        unit_points = np.random.default_rng(0).random((SAMPLE_ROW_COUNT, len(config.inputs)))
        rows = InputRanges(config.inputs).map_from_unit_cube(unit_points)
        network = create_network()
        means, sigmas = _probe_network(config, config_key, NetworkEvaluator(manifest, network), rows)
        probed = _describe_network(config, manifest, network, rows, means, sigmas)
        parts, repeated_means = _repeat_on_device(create_network, probed, rows, config.device)
        absolute_tolerance = REPEATABILITY_TOLERANCE * np.ptp(means, axis=0)
        if not np.allclose(repeated_means, means, REPEATABILITY_TOLERANCE, absolute_tolerance):
            raise BeamtwinError(f"two instances give different predictions; the {config_key} must load its weights")
    except Exception as error:
        reason = error if isinstance(error, BeamtwinError) else f"{type(error).__name__}: {error}"
        raise BeamtwinError(f"{config.file}: {config_key}: {reason}") from error
    return parts


def _probe_network(
    config: Config, config_key: str, evaluator: NetworkEvaluator, rows: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the means and sigmas at `rows`. They must be finite, and differentiable if `config` needs gradients."""
    needs_gradients = bool(config.knobs or config.calibrated_outputs)
    prediction = evaluator.forward(torch.tensor(rows, requires_grad=needs_gradients))
    if needs_gradients and not prediction[0].requires_grad:
        raise BeamtwinError("its outputs have no gradient, which tuning and calibration require")
    means, sigmas = (tensor.detach().numpy() for tensor in prediction)
    is_finite = np.isfinite(means + sigmas).all(axis=1)
    if not is_finite.all():
        location = ", ".join(f"{key} {value:g}" for key, value in zip(config.inputs, rows[~is_finite][0], strict=True))
        raise BeamtwinError(f"it gives no finite prediction at {location}; fix the {config_key}, or narrow the ranges")
    return means, sigmas


def _describe_network(
    config: Config,
    manifest: Manifest,
    network: UntrainedNetwork,
    rows: FloatArray,
    means: FloatArray,
    sigmas: FloatArray,
) -> ModelParts:
    """Complete `manifest` and `network` from the probed `means` and `sigmas`, whose hash becomes the version."""
    sample = dict(zip([*config.inputs, *config.predicted_outputs], [*rows.T, *means.T], strict=True))
    outputs = {key: ModelOutput.from_spec(spec, sample[key]) for key, spec in config.predicted_outputs.items()}
    min_sigma = MIN_RELATIVE_SIGMA * np.array([spec.spread or 1 for spec in outputs.values()], np.float64)
    network.min_sigma.copy_(torch.from_numpy(min_sigma))
    network.is_sigma_known = (sigmas > min_sigma).any(axis=0).tolist()
    digest = hashlib.sha256(b"".join(array.tobytes() for array in (min_sigma, *sample.values()))).hexdigest()
    return ModelParts(manifest.model_copy(update={"outputs": outputs, "tensors_sha256": digest}), network, sample)


def _repeat_on_device(
    create_network: Callable[[], Network], probed: ModelParts, rows: FloatArray, device: str
) -> tuple[ModelParts, FloatArray]:
    """Return a second instance of `probed` on `device`, and its means at `rows`. "auto" falls back to the CPU."""
    parts = restore_parts(create_network, probed.manifest, export_tensors(probed.network, probed.sample), device)
    evaluator = NetworkEvaluator(parts.manifest, parts.network)
    try:
        return parts, evaluator.predict_rows(rows)[0]
    except BeamtwinError as error:
        if device != "auto" or evaluator.device.type == "cpu":
            raise
        log.warning("%s runs on the CPU, since on the GPU %s.", parts.manifest.name, error)
        return _repeat_on_device(create_network, probed, rows, "cpu")
