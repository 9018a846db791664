"""The default network: a deep ensemble of residual networks, evaluated as one batched matrix product per layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .base import Layer, Network

ONEDNN_MIN_ROWS = 512  # each oneDNN call has a setup cost of 15 µs


class EnsembleMembers(nn.Module):
    """Map scaled inputs [members, rows, inputs] to [members, rows, 2 * outputs].

    The first half holds each output's z-score (see `ResidualEnsemble`), and the second the log of its predicted error.
    """

    def __init__(self, inputs: int, outputs: int, members: int, width: int, blocks: int) -> None:
        super().__init__()
        sizes = [(inputs, width), *[(width, width)] * (2 * blocks), (width, 2 * outputs)]
        self.weights = nn.ParameterList(torch.zeros(members, *size, dtype=torch.float32) for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, size[1], dtype=torch.float32) for size in sizes)
        self.member_count = members
        # Indexing a ParameterList is slower than a one-row matrix product.
        self.layers: list[Layer] = list(zip(self.weights, self.biases, strict=True))

    def forward(self, scaled: Tensor) -> Tensor:
        """Return the scores and log errors of the `scaled` inputs."""
        return run_residual_layers(self.layers, scaled)


def run_residual_layers(layers: Sequence[Layer], scaled: Tensor) -> Tensor:
    """Apply the batched residual `layers` to `scaled` [members, rows, inputs]."""
    if not _can_use_onednn(scaled):
        return _run_blocks(layers, scaled, torch.baddbmm)
    members = ([(weight[index], bias[index]) for weight, bias in layers] for index in range(len(scaled)))
    return torch.stack([_run_blocks(*member, _apply_onednn_layer) for member in zip(members, scaled, strict=True)])


def _can_use_onednn(scaled: Tensor) -> bool:
    """oneDNN's matrix products are twice as fast as torch's default on AMD processors, but have no gradients."""
    return (
        torch.is_inference_mode_enabled()
        and scaled.is_cpu
        and scaled.shape[1] >= ONEDNN_MIN_ROWS
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    )


def _apply_onednn_layer(bias: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight.T, bias[0], "none", [], "")
    return result


def _run_blocks(
    layers: Sequence[Layer], scaled: Tensor, apply_layer: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    (weight, bias), *hidden, (head_weight, head_bias) = layers
    stream = apply_layer(bias, scaled, weight)
    for (weight, bias), (second_weight, second_bias) in zip(hidden[::2], hidden[1::2], strict=True):
        inner = silu(apply_layer(bias, silu(stream), weight))
        stream = stream + apply_layer(second_bias, inner, second_weight)
    return apply_layer(head_bias, stream, head_weight)


class ResidualEnsemble(Network):
    """A deep ensemble that predicts z-scores: output = offset + scale * sinh(gain * z + shift).

    Depending on its constants, this transform is linear, logarithmic or symmetric-logarithmic. Inputs go through its
    inverse. Both transforms use float64, so that an RF frequency of 476 MHz keeps a resolution of 1 Hz.
    """

    kind = "residual-ensemble/1"
    has_limits = True
    stored_attribute_names: ClassVar[Mapping[str, str]] = {
        "lower_bound": "lowest",
        "upper_bound": "highest",
        "min_z": "lowest_score",
        "max_z": "highest_score",
        "variance_floor": "least_variance",
    }

    input_slope: Tensor
    input_offset: Tensor
    input_gain: Tensor
    input_shift: Tensor
    offset: Tensor
    scale: Tensor
    gain: Tensor
    shift: Tensor
    min_z: Tensor
    max_z: Tensor
    variance_floor: Tensor  # of a z-score: the members underestimate their error on the training rows
    sigma_gain: Tensor  # scale * gain, times the factor calibrated on held-out rows

    def __init__(
        self,
        inputs: int,
        outputs: int,
        members: int,
        width: int,
        blocks: int,
        features: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(features)
        inputs += self.feature_count
        self.members = EnsembleMembers(inputs, outputs, members, width, blocks)
        self.layers = self.members.layers
        for name in ("input_slope", "input_offset", "input_gain", "input_shift"):
            self.register_buffer(name, torch.zeros(inputs, dtype=torch.float64))
        for name in ("offset", "scale", "gain", "shift", "lower_bound", "upper_bound", "sigma_gain"):
            self.register_buffer(name, torch.zeros(outputs, dtype=torch.float64))
        for name in ("min_z", "max_z", "variance_floor"):
            self.register_buffer(name, torch.zeros(outputs, dtype=torch.float32))

    def scale_inputs(self, rows: Tensor) -> Tensor:
        """Return the float32 asinh transform of `rows` [rows, inputs + features]."""
        arguments = torch.addcmul(self.input_offset, rows, self.input_slope).asinh()
        return torch.addcmul(self.input_shift, arguments, self.input_gain).float()

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        scaled = self.scale_inputs(rows).expand(self.members.member_count, -1, -1)
        scores, log_errors = self.members.forward(scaled).chunk(2, dim=2)
        scores = scores.clamp(self.min_z, self.max_z)
        score = scores.mean(0)
        # Add the spread between the members and their predicted error in quadrature.
        variance = torch.hypot(scores - score, log_errors.exp()).square().mean(0) + self.variance_floor
        argument = torch.addcmul(self.shift, score, self.gain)
        mean = torch.addcmul(self.offset, argument.sinh(), self.scale).clamp(self.lower_bound, self.upper_bound)
        return mean, argument.cosh() * variance.sqrt() * self.sigma_gain
