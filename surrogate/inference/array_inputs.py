"""Validate, normalise and encode the array inputs of a network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import ArrayInputLike, find_array_error
from beamtwin.surrogate.networks.base import ArrayEncoding, Network


def prepare_array(spec: ArrayInputLike, arrays: NDArray[Any]) -> tuple[FloatArray, dict[int, str]]:
    """Return `arrays` [rows, *shape] normalised as `spec` requires, and an error message for each invalid row.

    Invalid rows are filled with a constant placeholder.
    """
    flat = np.array(arrays, np.float64).reshape(len(arrays), -1)
    errors = {row: message for row, values in enumerate(flat) if (message := find_array_error(spec, values))}
    flat[list(errors)] = 1.0
    if spec.normalized:
        flat /= np.abs(flat).max(axis=1, keepdims=True)  # scale by the maximum first, so that the sum cannot overflow
        flat /= np.abs(flat).sum(axis=1, keepdims=True)
    return flat.reshape(arrays.shape), errors


def encode_array_inputs(
    network: Network, specs: Mapping[str, ArrayInputLike], arrays: Mapping[str, NDArray[Any]]
) -> ArrayEncoding:
    """Encode `arrays` with `network`. An invalid row gets NaN codes and the error of its first invalid array."""
    prepared_inputs = [prepare_array(spec, arrays[name]) for name, spec in specs.items()]
    with torch.inference_mode(), torch.autocast(next(network.parameters()).device.type, enabled=False):
        encoded = network.encode_arrays([values for values, _ in prepared_inputs])
    errors = dict(encoded.errors)
    for index, (_, row_errors) in reversed(list(enumerate(prepared_inputs))):
        errors |= {row: (index, reason) for row, reason in row_errors.items()}
    encoded.codes[list(errors)] = np.nan
    return encoded._replace(errors=errors)
