"""Transfer of NumPy values to and from a network on any device."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.networks.base import Network

PREDICTION_BATCH_ROWS = 16_384


def set_buffers(module: torch.nn.Module, buffers: Mapping[str, ArrayLike]) -> None:
    """Copy each value of `buffers` into the buffer of `module` with the same name."""
    for name, values in buffers.items():
        module.get_buffer(name).copy_(torch.from_numpy(np.array(values, np.float64)))


def predict_in_batches(network: Network, rows: FloatArray) -> FloatArray:
    """Return the means and sigmas [2, outputs, rows] of `network` for `rows` [rows, inputs + features]."""
    device = next(network.parameters()).device
    with torch.no_grad():
        predictions = [
            torch.stack(network.forward(batch.to(device))).cpu()
            for batch in torch.split(torch.from_numpy(rows), PREDICTION_BATCH_ROWS)
        ]
    return torch.cat(predictions, dim=1).mT.numpy()
