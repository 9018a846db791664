"""The parts of a model, which every source returns, and their conversion to and from tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.storage.manifest import Manifest
from beamtwin.surrogate.inference.device import fall_back_to_cpu, select_device
from beamtwin.surrogate.inference.evaluator import NetworkEvaluator
from beamtwin.surrogate.networks.base import Network
from beamtwin.surrogate.networks.stored_names import get_stored_key

SAMPLE_PREFIX = "sample."


class ModelParts(NamedTuple):
    """The arguments of `Model`."""

    manifest: Manifest
    network: Network
    sample: Mapping[str, NDArray[Any]]  # rows that represent where the network is valid, by variable name


def export_tensors(network: Network, sample: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the weights of `network` and the columns of `sample` as contiguous numpy arrays, by stored key."""
    tensors = {get_stored_key(network, key): tensor.cpu().numpy() for key, tensor in network.state_dict().items()}
    tensors |= {SAMPLE_PREFIX + name: rows for name, rows in sample.items()}
    return {key: np.ascontiguousarray(array) for key, array in tensors.items()}


def restore_parts(
    create_network: Callable[[], Network], manifest: Manifest, tensors: Mapping[str, NDArray[Any]], device: str
) -> ModelParts:
    """Load `tensors` into the result of `create_network`, on `device`. Raise `ValueError` if they do not fit."""
    sample = {key.removeprefix(SAMPLE_PREFIX): rows for key, rows in tensors.items() if key.startswith(SAMPLE_PREFIX)}
    weights = {key: torch.tensor(array) for key, array in tensors.items() if not key.startswith(SAMPLE_PREFIX)}
    try:
        network = create_network()
        state_keys = {get_stored_key(network, key): key for key in network.state_dict()}
        network.load_state_dict({state_keys[stored_key]: tensor for stored_key, tensor in weights.items()})
        # A trial prediction verifies that the tensor shapes match the manifest.
        evaluator = NetworkEvaluator(manifest, network)
        arrays = {name: sample[name][:1] for name in manifest.array_inputs}
        evaluator.bind_arrays(arrays).predict_rows(evaluator.trained_bounds[:1])
    except (RuntimeError, LookupError) as error:
        raise ValueError(error) from error
    try:
        return ModelParts(manifest, network.to(select_device(device)), sample)
    except RuntimeError as error:  # the GPU is out of memory
        return restore_parts(create_network, manifest, tensors, fall_back_to_cpu(device, error).type)
