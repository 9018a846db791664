"""The default network for images of the `lebt` line: tomography, tracking and a learned correction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from beamtwin.config.array_types import FloatArray
from beamtwin.physics.tracker import count_usable_cores
from beamtwin.surrogate.networks.array_network import ArrayNetwork
from beamtwin.surrogate.networks.base import ArrayEncoding, ArrayList
from beamtwin.surrogate.networks.ensemble import ResidualEnsemble

from .physics.image_consistency import compute_inconsistency, measure_images
from .physics.optics import (
    COARSE_PARTICLE_COUNT,
    CORRELATION_INDICES,
    DESCRIPTOR_COUNT,
    FIRST_LOG_SIZE_INDEX,
    PARTICLE_COUNT,
    QUALITY_DESCRIPTOR_COUNT,
    LineDescription,
    LineOptics,
    compute_descriptors,
)
from .physics.screens import TRANSMISSION_NAMES
from .physics.tomography import NoBeamError

STATION_COUNT = len(TRANSMISSION_NAMES)
CORRELATION_MARGIN = 0.03  # beyond the training range; a flip changes the sign of an image's correlation
SIZE_MARGIN = 0.15  # of the logarithm


def _map_in_threads(function: Callable[..., Any], item_count: int, *arguments: Iterable[Any]) -> list[Any]:
    if item_count == 1:
        return list(map(function, *arguments))
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        return list(pool.map(function, *arguments))


class CorrectedOptics(ArrayNetwork):
    """A network whose features are the tracked transmissions and the beam's descriptors, computed on the host.

    The ensemble predicts an additive correction to each transmission, and any other output directly.
    """

    kind = "corrected-optics/1"
    has_limits = True
    stored_argument_names: ClassVar[Mapping[str, str]] = {"optics.driven_elements": "driven"}

    station_selection: Tensor  # [stations, outputs], 1 where an output is that station's transmission
    image_scale: Tensor  # each image's sum at full transmission

    def __init__(self, ensemble: Mapping[str, Any], optics: Mapping[str, Any], outputs: Sequence[str]) -> None:
        super().__init__(DESCRIPTOR_COUNT, range(DESCRIPTOR_COUNT - QUALITY_DESCRIPTOR_COUNT, DESCRIPTOR_COUNT))
        self.feature_count += STATION_COUNT
        self.ensemble = ResidualEnsemble(**ensemble)
        self._optics = LineOptics(LineDescription(**optics))
        selection = torch.tensor([[name == station for name in outputs] for station in TRANSMISSION_NAMES])
        self.register_buffer("station_selection", selection.double(), persistent=False)
        is_transmission = selection.any(0)
        self.register_buffer("lower_bound", torch.where(is_transmission, 0, -torch.inf).double(), persistent=False)
        self.register_buffer("upper_bound", torch.where(is_transmission, 100, torch.inf).double(), persistent=False)
        self.register_buffer("image_scale", torch.ones(len(self._optics.screens), dtype=torch.float64))

    def encode_arrays(self, arrays: ArrayList) -> ArrayEncoding:
        row_count = len(arrays[0])
        codes = np.full((row_count, DESCRIPTOR_COUNT), np.nan)
        errors = {}

        def reconstruct_row(row: int) -> Any:
            try:
                beam = self._optics.reconstruct_beam([images[row] for images in arrays])
            except NoBeamError as error:
                errors[row] = error.image_index, "shows no beam above its noise"
                return None
            codes[row] = compute_descriptors(beam)
            return beam

        return ArrayEncoding(codes, _map_in_threads(reconstruct_row, row_count, range(row_count)), errors)

    def score_arrays(self, arrays: ArrayList) -> tuple[float, float]:
        """Score the images by their moments, without the tomography."""
        screens = self._optics.entrance_screens
        moments = measure_images(screens, [images[0] for images in arrays])
        indices = [CORRELATION_INDICES[frozenset(pair)] for pair in screens["coordinate"].tolist()]
        correlation_excess = self._compute_excess(moments.correlations, indices)
        size_excess = self._compute_excess(np.log(moments.sizes), FIRST_LOG_SIZE_INDEX + screens["coordinate"])
        scores = np.append(correlation_excess / (CORRELATION_MARGIN + moments.biases / 4), size_excess / SIZE_MARGIN)
        return compute_inconsistency(screens, moments), float(scores.max())

    def _compute_excess(self, values: FloatArray, code_indices: Any) -> FloatArray:
        """Return how far `values` lie outside the training range of the codes at `code_indices`."""
        low, high = (codes.cpu().numpy()[code_indices] for codes in (self.min_codes, self.max_codes))
        return np.asarray(np.maximum(low - values, values - high))

    def _map_over_beams(
        self, function: Callable[[Any, FloatArray], Any], rows: FloatArray, encoded: ArrayEncoding
    ) -> list[Any]:
        """Call `function` with each beam and its rows. There is one beam for all `rows`, or one per row."""
        beams = encoded.states
        return _map_in_threads(function, len(beams), beams, np.split(rows, len(beams)))

    def compute_features(self, rows: FloatArray, encoded: ArrayEncoding) -> FloatArray:
        particle_count = COARSE_PARTICLE_COUNT if encoded.is_coarse else PARTICLE_COUNT

        def track_beam(beam: Any, settings: FloatArray) -> FloatArray:
            if not beam:
                return np.full((1, STATION_COUNT), np.nan)
            return self._optics.compute_transmissions(beam, settings, particle_count)

        tracked = np.vstack(self._map_over_beams(track_beam, rows, encoded))
        return np.hstack([tracked, super().compute_features(rows, encoded)])

    def compute_feature_jacobian(self, rows: FloatArray, encoded: ArrayEncoding) -> FloatArray:
        jacobian = np.vstack(self._map_over_beams(self._optics.compute_jacobian, rows, encoded))
        return np.pad(jacobian, [(0, 0), (0, DESCRIPTOR_COUNT), (0, 0)])

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        # The tracking is valid for any beam, but the correction must not extrapolate beyond the training codes.
        codes = rows[:, -DESCRIPTOR_COUNT:].clamp(self.min_codes, self.max_codes)
        correction, sigma = self.ensemble.forward(torch.cat([rows[:, :-DESCRIPTOR_COUNT], codes], dim=1))
        tracked = rows[:, -self.feature_count : -DESCRIPTOR_COUNT]
        return torch.addmm(correction, tracked, self.station_selection).clamp(self.lower_bound, self.upper_bound), sigma

    def predict_arrays(self, rows: FloatArray, encoded: ArrayEncoding) -> ArrayList:
        """Return the tracked images, each scaled by the correction to its station's transmission."""
        fallback_beam = next(filter(None, encoded.states))  # a row without a beam has NaN codes, and so NaN images
        results = self._map_over_beams(
            lambda beam, settings: self._optics.compute_images(beam or fallback_beam, settings), rows, encoded
        )
        tracked = np.vstack([transmissions for transmissions, _ in results])
        extended = np.hstack([rows, tracked, super().compute_features(rows, encoded)])
        mean = self.forward(self.image_scale.new_tensor(extended))[0]
        selection = self.station_selection
        corrected = np.where(selection.any(1).cpu(), (mean @ selection.T).cpu(), tracked)
        factors = ((corrected + 1) / (tracked + 1))[:, self._optics.screens["station"] - 1]  # + 1 avoids 0 / 0
        factors = (factors * self.image_scale.cpu().numpy()).astype(np.float32)
        return [
            np.concatenate([images[index] for _, images in results]) * factors[:, index, None, None]
            for index in range(len(self.image_scale))
        ]
