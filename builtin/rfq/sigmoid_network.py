"""The network of the RFQ paper (arXiv:2210.11451): a sigmoid MLP whose inputs and outputs are scaled to -1..1."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from beamtwin.config.ranges import InputRanges
from beamtwin.storage.manifest import InputRange
from beamtwin.surrogate.networks.base import Layer, Network


def compute_layer_sizes(inputs: int, outputs: int, depth: int, width: int) -> list[tuple[int, int]]:
    """Return the (input, output) size of each layer of an MLP with `depth` hidden layers of `width` units."""
    return list(pairwise([inputs, *[width] * depth, outputs]))


def run_sigmoid_layers(layers: Iterable[Layer], scaled: Tensor) -> Tensor:
    """Apply the batched `layers` to `scaled` [networks, rows, inputs], giving [networks, rows, outputs]."""
    *hidden, (head_weight, head_bias) = layers
    for weight, bias in hidden:
        scaled = torch.baddbmm(bias, scaled, weight).sigmoid_()
    return torch.baddbmm(head_bias, scaled, head_weight)


class SigmoidNetwork(Network):
    """A sigmoid MLP with a constant sigma for each output. The inputs' `ranges` define the decorrelating transform."""

    kind = "sigmoid-stack/1"

    input_slope: Tensor
    input_offset: Tensor
    output_slope: Tensor
    output_offset: Tensor
    sigma: Tensor

    def __init__(
        self,
        ranges: Mapping[str, Mapping[str, Any]],
        outputs: int,
        depth: int,
        width: int,
        features: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(features)
        self._ranges = InputRanges({name: InputRange(**spec) for name, spec in ranges.items()})
        self._input_count = len(ranges)
        sizes = compute_layer_sizes(self._input_count + self.feature_count, outputs, depth, width)
        self.weights = nn.ParameterList(torch.zeros(1, *size, dtype=torch.float32) for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(1, 1, size[1], dtype=torch.float32) for size in sizes)
        self.layers = list(zip(self.weights, self.biases, strict=True))
        for name in ("input_slope", "input_offset"):
            self.register_buffer(name, torch.zeros(sizes[0][0], dtype=torch.float64))
        for name in ("output_slope", "output_offset", "sigma"):
            self.register_buffer(name, torch.ones(outputs, dtype=torch.float64))

    def decorrelate_inputs(self, rows: Tensor) -> Tensor:
        """Map the inputs in `rows` to the unit hypercube, leaving the feature columns unchanged."""
        return torch.cat(
            [self._ranges.map_to_unit_cube(rows[:, : self._input_count]), rows[:, self._input_count :]], dim=1
        )

    def scale_inputs(self, rows: Tensor) -> Tensor:
        """Decorrelate `rows` [rows, inputs + features], and scale them to -1..1 in float32."""
        return torch.addcmul(self.input_offset, self.decorrelate_inputs(rows), self.input_slope).float()

    def unscale_outputs(self, scaled: Tensor) -> Tensor:
        """Convert the `scaled` outputs from -1..1 to their units."""
        return torch.addcmul(self.output_offset, scaled, self.output_slope)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.unscale_outputs(run_sigmoid_layers(self.layers, self.scale_inputs(rows)[None])[0])
        return mean, self.sigma.expand_as(mean)
