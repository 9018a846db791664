"""The default network for generic arrays: an ensemble that maps between their principal components."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from beamtwin.config.array_types import FloatArray

from .array_network import ArrayNetwork
from .base import EMPTY_ENCODING, ArrayEncoding, ArrayList
from .ensemble import ResidualEnsemble

BasisSpec = tuple[Sequence[int], int]  # an array's shape, and its number of principal components

MAX_NOISE_FRACTION = 0.06  # of an array's peak; a rougher residual is not taken for noise
NOISE_SIGMAS = 4.0
TRAINING_NOISE_MARGIN = 1.5  # times the noise in training, since a few rows underestimate a noisy code's range


class PCABasis(nn.Module):
    """Principal components: array = `mean` + coefficients @ `components`, clamped to at least `min_value`."""

    stored_attribute_names: ClassVar[Mapping[str, str]] = {
        "mean": "middle",
        "components": "directions",
        "min_value": "least",
    }

    mean: Tensor
    components: Tensor
    min_value: Tensor

    def __init__(self, shape: Sequence[int], component_count: int) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.component_count = component_count
        self.register_buffer("mean", torch.zeros(math.prod(shape), dtype=torch.float64))
        self.register_buffer("components", torch.zeros(component_count, math.prod(shape), dtype=torch.float32))
        self.register_buffer("min_value", torch.zeros(1, dtype=torch.float64))

    def project_arrays(self, arrays: NDArray[Any]) -> FloatArray:
        """Return [rows, components + 1]: the coefficients of `arrays`, followed by the norm of the residual."""
        centered = (self.mean.new_tensor(arrays).flatten(1) - self.mean).float()
        coefficients = centered @ self.components.T
        residual_norm = (centered - coefficients @ self.components).norm(dim=1, keepdim=True)
        return np.asarray(torch.cat([coefficients, residual_norm], dim=1).double().cpu())

    @property
    def residual_dof(self) -> int:
        """The degrees of freedom that the components leave."""
        return max(math.prod(self.shape) - self.component_count, 1)

    def estimate_noise(self, arrays: NDArray[Any]) -> FloatArray:
        """Return the rms white noise [rows] of an element of `arrays`, from the differences of adjacent residuals."""
        values = self.mean.new_tensor(arrays).flatten(1)
        centered = (values - self.mean).float()
        residuals = (centered - centered @ self.components.T @ self.components).view(-1, *self.shape)
        axes = [axis for axis, size in enumerate(self.shape, start=1) if size > 1]
        variances = torch.stack([residuals.diff(dim=axis).flatten(1).square().mean(1) / 2 for axis in axes]).amin(0)
        noise = (variances.double() * math.prod(self.shape) / self.residual_dof).sqrt()
        return np.asarray(noise.minimum(MAX_NOISE_FRACTION * values.abs().amax(1)).cpu())

    def reconstruct_arrays(self, coefficients: Tensor) -> FloatArray:
        """Return the arrays [rows, *shape] for `coefficients` [rows, components]."""
        values = (self.mean + coefficients.float() @ self.components).clamp(min=self.min_value)
        return np.asarray(values.view(-1, *self.shape).cpu())


class ComponentEnsemble(ArrayNetwork):
    """An ensemble whose outputs are the scalar outputs, followed by the coefficients of each array output."""

    kind = "component-ensemble/1"

    def __init__(self, ensemble: Mapping[str, Any], inputs: Sequence[BasisSpec], outputs: Sequence[BasisSpec]) -> None:
        end_indices = list(accumulate(count + 1 for _, count in inputs))
        super().__init__(max(end_indices, default=0), (end - 1 for end in end_indices))
        self.ensemble = ResidualEnsemble(**ensemble)
        self.input_bases = nn.ModuleList(PCABasis(*spec) for spec in inputs)
        self.output_bases = nn.ModuleList(PCABasis(*spec) for spec in outputs)
        self._component_counts = [count for _, count in outputs]

    @property
    def _scalar_count(self) -> int:
        return len(self.ensemble.offset) - sum(self._component_counts)

    def encode_arrays(self, arrays: ArrayList) -> ArrayEncoding:
        bases: Any = self.input_bases
        projections = [basis.project_arrays(values) for basis, values in zip(bases, arrays, strict=True)]
        if not projections:
            return EMPTY_ENCODING
        noises = np.column_stack([basis.estimate_noise(values) for basis, values in zip(bases, arrays, strict=True)])
        excess_variances = (self._repeat_for_codes(noises) ** 2 - self._training_noise**2).clip(min=0)
        return ArrayEncoding(np.hstack(projections), code_noise=np.sqrt(excess_variances))

    def compute_ood_scores(self, encoded: ArrayEncoding) -> FloatArray:
        """Allow for white noise, which a model that was trained on a simulation has never seen."""
        codes = encoded.codes.copy()
        noise = np.zeros_like(codes) if encoded.code_noise is None else encoded.code_noise
        dof = self._residual_dofs
        noise_squares = noise[:, self.quality_indices] ** 2 * (dof + NOISE_SIGMAS * np.sqrt(dof))
        codes[:, self.quality_indices] = np.sqrt((codes[:, self.quality_indices] ** 2 - noise_squares).clip(min=0))
        return self._measure_range_excess(codes, NOISE_SIGMAS * noise + TRAINING_NOISE_MARGIN * self._training_noise)

    @property
    def _residual_dofs(self) -> FloatArray:
        bases: Any = self.input_bases
        return np.array([basis.residual_dof for basis in bases], np.float64)

    @property
    def _training_noise(self) -> FloatArray:
        """An upper bound [codes] on the noise of an element in training, from the largest residual."""
        return self._repeat_for_codes(self.max_codes.cpu().numpy()[self.quality_indices] / np.sqrt(self._residual_dofs))

    def _repeat_for_codes(self, values: FloatArray) -> FloatArray:
        """Expand `values` [..., array inputs] to [..., codes]."""
        return np.repeat(values, np.diff([-1, *self.quality_indices]), axis=-1)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, sigma = self.ensemble.forward(rows)
        return mean[:, : self._scalar_count], sigma[:, : self._scalar_count]

    def predict_arrays(self, rows: FloatArray, encoded: ArrayEncoding) -> ArrayList:
        coefficients = self.ensemble.forward(self.append_features(rows, encoded))[0][:, self._scalar_count :]
        bases: Any = self.output_bases
        groups = torch.split(coefficients, self._component_counts, dim=1)
        return [basis.reconstruct_arrays(group) for basis, group in zip(bases, groups, strict=True)]
