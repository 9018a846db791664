"""A retrained network: the unchanged base network, and a residual patch that acts only near the measurements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from beamtwin.config.array_types import BoolArray, FloatArray

from .base import Adaptation, ArrayEncoding, ArrayList, Network, NormalPrior
from .ensemble import ResidualEnsemble
from .registry import build_network
from .support_region import SupportRegion

MAX_PATCH_SIGMA = 10.0  # in asinh-transformed units


class AdaptedNetwork(Network):
    """The patch predicts a residual in asinh(output / `asinh_scale`), from the inputs and the transformed base outputs.

    If `has_input_correction` is true, the base receives `gains` * input + `offsets` everywhere.
    """

    kind = "adapted/1"
    has_limits = True
    stored_argument_names: ClassVar[Mapping[str, str]] = {
        "has_input_correction": "shifted",
        "region.center_count": "centres",
    }
    stored_attribute_names: ClassVar[Mapping[str, str]] = {
        "lower_bound": "lowest",
        "upper_bound": "highest",
        "center": "centre",
        "asinh_scale": "knees",
        "selection": "picks",
        "residual_std": "unexplained",
        "min_sigma": "least_doubt",
        "min_patch_input": "least_columns",
        "max_patch_input": "most_columns",
        "min_residual": "least_steps",
        "max_residual": "most_steps",
    }

    gains: Tensor
    offsets: Tensor
    center: Tensor  # of each input's range
    asinh_scale: Tensor  # of each output
    selection: Tensor  # one-hot [outputs, patched outputs]
    residual_std: Tensor  # the transformed sigma where the patch does not act, estimated as the mean |residual|
    min_sigma: Tensor  # minimum transformed sigma where it acts, if it was trained on noise-free pseudo-labels
    # Bounds on the patch: far from its training rows it may overflow, and a zero weight would not cancel that.
    min_patch_input: Tensor
    max_patch_input: Tensor
    min_residual: Tensor
    max_residual: Tensor

    def __init__(
        self, base: Mapping[str, Any], patch: Mapping[str, Any], region: Mapping[str, int], has_input_correction: bool
    ) -> None:
        super().__init__()
        self.base = build_network(**base)
        self.has_input_correction = has_input_correction
        self.patch = ResidualEnsemble(**patch)
        self.region = SupportRegion(**region)
        self.feature_count = self.base.feature_count
        self.is_recordable = self.base.is_recordable
        self._input_count = region["inputs"]
        for name in ("gains", "offsets", "center"):
            self.register_buffer(name, torch.zeros(self._input_count, dtype=torch.float64))
        for name in ("asinh_scale", "residual_std", "min_sigma", "lower_bound", "upper_bound"):
            self.register_buffer(name, torch.zeros(region["outputs"], dtype=torch.float64))
        for name, size in (("patch_input", patch["inputs"]), ("residual", patch["outputs"])):
            for bound in ("min", "max"):
                self.register_buffer(f"{bound}_{name}", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("selection", torch.zeros(region["outputs"], patch["outputs"], dtype=torch.float64))

    def get_adaptation(self) -> Adaptation:
        buffers = (self.gains, self.offsets, self.min_sigma)
        return Adaptation(self.base, self.region, *(buffer.cpu().numpy() for buffer in buffers))

    def get_latent_priors(self) -> dict[str, NormalPrior]:
        return self.base.get_latent_priors()

    def has_sigma(self, output_index: int) -> bool:
        return self.base.has_sigma(output_index)

    def encode_arrays(self, arrays: ArrayList) -> ArrayEncoding:
        return self.base.encode_arrays(arrays)

    def predict_arrays(self, rows: FloatArray, encoded: ArrayEncoding) -> ArrayList:
        return self.base.predict_arrays(rows, encoded)

    def is_out_of_distribution(self, codes: FloatArray) -> BoolArray:
        return self.base.is_out_of_distribution(codes)

    def compute_ood_scores(self, encoded: ArrayEncoding) -> FloatArray:
        return self.base.compute_ood_scores(encoded)

    def score_arrays(self, arrays: ArrayList) -> tuple[float, float]:
        return self.base.score_arrays(arrays)

    def compute_features(self, rows: FloatArray, encoded: ArrayEncoding) -> FloatArray:
        return self.base.compute_features(rows, encoded)

    def compute_feature_jacobian(self, rows: FloatArray, encoded: ArrayEncoding) -> FloatArray | None:
        return self.base.compute_feature_jacobian(rows, encoded)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs = rows[:, : self._input_count]
        centered = self.region.center_rows(inputs)
        if self.has_input_correction:
            differences = torch.addcmul(self.offsets, inputs, self.gains) - self.center
            corrected = self.center + self.region.wrap_differences(differences)
            has_other_columns = rows.shape[1] > self._input_count
            rows = torch.cat([corrected, rows[:, self._input_count :]], dim=1) if has_other_columns else corrected
        base_mean, sigma = self.base.forward(rows)
        transformed = (base_mean / self.asinh_scale).asinh()
        weights = self.region.compute_weights(centered)
        patch_input = torch.cat([self.region.box_center + centered, transformed @ self.selection], dim=1)
        residual, patch_sigma = self.patch.forward(patch_input.clamp(self.min_patch_input, self.max_patch_input))
        residual = residual.clamp(self.min_residual, self.max_residual)
        patch_sigma = patch_sigma.clamp(0.0, MAX_PATCH_SIGMA)
        mean = torch.addcmul(transformed, weights, residual @ self.selection.T).sinh() * self.asinh_scale
        mean = mean.clamp(self.lower_bound, self.upper_bound)
        slope = torch.hypot(mean, self.asinh_scale)
        sigma_inside = torch.hypot(patch_sigma @ self.selection.T, self.min_sigma) * slope
        sigma_outside = torch.hypot(sigma, self.residual_std * slope)
        return mean, torch.addcmul(sigma_outside, weights, sigma_inside - sigma_outside)
