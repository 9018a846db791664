"""An autoencoder for each phase-space projection, with dense networks from station to station.

This is the network of Tran et al., "Predicting Beam Transmission Using 2-Dimensional Phase Space Projections of Hadron
Accelerators".
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.networks.array_network import ArrayNetwork
from beamtwin.surrogate.networks.base import ArrayEncoding, ArrayList

IMAGE_SHAPE = (33, 33)
STEP_WIDTH = 384
LOSS_WIDTH = 256
DECODER_WIDTH = 192
DECODER_MAPS = 8
INPUT_IMAGE_SUM = 100.0  # makes the pixels of an entrance image of order one

_create_linear = partial(nn.Linear, dtype=torch.float32)
# Three of these reduce a side of 33 pixels to 17, 9 and 5.
_create_strided_convolution = partial(nn.Conv2d, kernel_size=3, stride=2, padding=1, dtype=torch.float32)


def get_latent_size(projection: str) -> int:
    """Return the latent dimension for `projection`, such as "x_xp"."""
    return 32 if projection in ("x_xp", "y_yp") else 16


def _build_encoder(latent_size: int) -> nn.Module:
    convolutions = (_create_strided_convolution(*channels) for channels in ((1, 8), (8, 16), (16, 32)))
    layers = [layer for convolution in convolutions for layer in (convolution, nn.ELU())]
    return nn.Sequential(*layers, nn.Flatten(), _create_linear(32 * 5 * 5, latent_size))


class _Decoder(nn.Module):
    stored_attribute_names: ClassVar[Mapping[str, str]] = {"upsample": "spread"}

    def __init__(self, latent_size: int) -> None:
        super().__init__()
        self.maps = _build_mlp(latent_size, 11 * 11 * DECODER_MAPS, DECODER_WIDTH)
        # A transposed convolution of stride 3, as one matrix product.
        self.upsample = _create_linear(DECODER_MAPS, 3 * 3)

    def forward(self, latents: Tensor) -> Tensor:
        patches: Tensor = self.upsample(leaky_relu(self.maps(latents), 0.05).view(-1, DECODER_MAPS))
        return patches.view(-1, 11, 11, 3, 3).transpose(2, 3).reshape(-1, *IMAGE_SHAPE)


def _build_mlp(inputs: int, outputs: int, *hidden_widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in hidden_widths:
        layers += [_create_linear(inputs, width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, _create_linear(inputs, outputs))


class StationAutoencoders(ArrayNetwork):
    """`entrance_projections` names the inputs. `images` and `transmissions` give each output's zero-based station.

    The stations share the decoders and the loss predictor. Sigma is a constant for each output.
    """

    kind = "station-autoencoders/1"
    stored_argument_names: ClassVar[Mapping[str, str]] = {"entrance_projections": "seen"}

    input_slope: Tensor
    input_offset: Tensor
    image_scale: Tensor  # converts a decoder's pixels to the data's units
    sigma: Tensor
    transmission_stations: Tensor  # a tensor, since a CUDA graph cannot index by a list

    def __init__(
        self,
        inputs: int,
        entrance_projections: Sequence[str],
        images: Sequence[tuple[int, str]],
        transmissions: Sequence[int],
    ) -> None:
        super().__init__(sum(map(get_latent_size, entrance_projections)))
        self.entrance_projections = list(entrance_projections)
        self.images = list(images)
        self.latent_sizes = {
            name: get_latent_size(name) for name in (*entrance_projections, *(name for _, name in images))
        }
        width = sum(self.latent_sizes.values())
        stations = 1 + max([*transmissions, *(station for station, _ in images)])
        self.encoders = nn.ModuleList(_build_encoder(self.latent_sizes[name]) for name in entrance_projections)
        self.decoders = nn.ModuleDict({name: _Decoder(size) for name, size in self.latent_sizes.items()})
        self.steps = nn.ModuleList(
            _build_mlp(inputs + (width if station else self.feature_count), width, STEP_WIDTH, STEP_WIDTH)
            for station in range(stations)
        )
        self.loss_predictor = _build_mlp(width, 1, LOSS_WIDTH)
        for name, size in ("input_slope", inputs), ("input_offset", inputs), ("sigma", len(transmissions)):
            self.register_buffer(name, torch.ones(size, dtype=torch.float64))
        self.register_buffer("image_scale", torch.ones(1, dtype=torch.float32))
        self.register_buffer("transmission_stations", torch.tensor(transmissions), persistent=False)

    def encode_images(self, normalized: Sequence[Tensor]) -> Tensor:
        """Return the concatenated codes [rows, codes] of the `normalized` entrance images."""
        pairs = zip(self.encoders, normalized, strict=True)
        return torch.cat([encoder(INPUT_IMAGE_SUM * images[:, None]) for encoder, images in pairs], dim=1)

    def propagate_latents(self, rows: Tensor) -> Tensor:
        """Return the latents [stations, rows, latent] for `rows` of settings followed by the entrance codes."""
        input_count = len(self.input_slope)
        settings = torch.addcmul(self.input_offset, rows[:, :input_count], self.input_slope).float()
        latents = [rows[:, input_count:].float()]
        for step in self.steps:
            latents.append(step(torch.cat([settings, latents[-1]], dim=1)))
        return torch.stack(latents[1:])

    def predict_transmission_fractions(self, latents: Tensor) -> Tensor:
        """Return the transmitted fractions [rows, transmissions] from `latents` [stations, rows, latent]."""
        fractions: Tensor = self.loss_predictor(latents)[self.transmission_stations, :, 0].T
        return fractions

    def decode_images(self, latents: Tensor) -> dict[str, Tensor]:
        """Decode `latents` [rows, latent] to an image per projection. Entrance codes give the entrance images."""
        images = {}
        start = 0
        for name, size in self.latent_sizes.items():
            if start < latents.shape[1]:
                images[name] = self.decoders[name](latents[:, start : start + size])
            start += size
        return images

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean = (100 * self.predict_transmission_fractions(self.propagate_latents(rows))).clamp(0, 100).double()
        return mean, self.sigma.expand_as(mean)

    def encode_arrays(self, arrays: ArrayList) -> ArrayEncoding:
        codes = self.encode_images([self.image_scale.new_tensor(images) for images in arrays])
        return ArrayEncoding(codes.double().cpu().numpy())

    def predict_arrays(self, rows: FloatArray, encoded: ArrayEncoding) -> ArrayList:
        stations = [
            self.decode_images(latents) for latents in self.propagate_latents(self.append_features(rows, encoded))
        ]
        return [np.asarray((self.image_scale * stations[station][name].relu()).cpu()) for station, name in self.images]
