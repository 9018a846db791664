"""The interface that every model source implements, and the capabilities that a network declares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.config.array_types import BoolArray, FloatArray

from .features import FeatureSet
from .support_region import SupportRegion

Layer = tuple[torch.Tensor, torch.Tensor]  # weight [networks, in, out], bias [networks, 1, out]
ArrayList = Sequence[NDArray[Any]]  # [rows, *shape] for each variable, in the manifest's order


class ArrayEncoding(NamedTuple):
    """A network's encoding of its array inputs. An encoding of one row broadcasts to any number of rows."""

    codes: FloatArray = np.empty((1, 0))  # NaN in an invalid row
    states: Sequence[Any] = ()  # one per row, if the network needs more than the codes; opaque to other code
    errors: Mapping[int, tuple[int, str]] = {}  # row -> (index of the array input, error message)
    is_coarse: bool = False  # trade accuracy for speed
    code_noise: FloatArray | None = None  # [rows, codes]: the rms noise of `codes`, beyond that in training


EMPTY_ENCODING = ArrayEncoding()


class NormalPrior(NamedTuple):
    """The prior of a latent parameter, in the parameter's units."""

    mean: float
    sigma: float


class Adaptation(NamedTuple):
    """The state that a retraining carries over from the previous one."""

    base: Network  # the network before any retraining
    region: SupportRegion  # where the patch acts
    gains: FloatArray  # [inputs]
    offsets: FloatArray  # [inputs]
    min_sigma: FloatArray  # [outputs], asinh-transformed, within `region`


class Network(torch.nn.Module):
    """Map float64 rows [rows, inputs + latents + features] to (mean, sigma), each [rows, outputs], in the PVs' units.

    The result is differentiable in the inputs and the latent parameters. Callers ask the attributes and methods below
    what a network can do, and never test its class or `kind`. The manifest declares whether it has array variables.
    """

    kind: ClassVar[str]  # identifies the class in a manifest
    feature_count = 0
    is_recordable = True  # control flow does not depend on the values, so it can replay as a graph
    is_storable = True  # a model directory can hold it
    is_placeholder = False  # it predicts nothing
    has_limits = False  # the outputs are clamped to `lower_bound` and `upper_bound`
    stored_argument_names: ClassVar[Mapping[str, str]] = {}  # see `stored_names`

    lower_bound: torch.Tensor
    upper_bound: torch.Tensor
    layers: list[Layer]

    def __init__(self, features: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._feature_set = FeatureSet(**features) if features else None
        if self._feature_set:
            self.feature_count = self._feature_set.count

    def forward(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean and sigma [rows, outputs] of `rows` [rows, inputs + latents + features]."""
        raise NotImplementedError

    def has_sigma(self, output_index: int) -> bool:
        """Return whether the sigma of an output estimates its error. If not, the uncertainty is unknown."""
        return True

    def get_latent_priors(self) -> dict[str, NormalPrior]:
        """Return the priors of the latent parameters, which are inputs that no PV provides, in column order."""
        return {}

    def get_adaptation(self) -> Adaptation | None:
        """Return what retraining added to the network, or None if it was never retrained."""
        return None

    def compute_features(self, rows: FloatArray, encoded: ArrayEncoding) -> FloatArray:
        """Return the features [rows, features] of `rows` [rows, inputs + latents] and `encoded`, on the host."""
        return self._feature_set(rows) if self._feature_set else np.empty((len(rows), 0))

    def compute_feature_jacobian(self, rows: FloatArray, encoded: ArrayEncoding) -> FloatArray | None:
        """Return the Jacobian [rows, features, inputs + latents], or None if the features pass no gradient."""
        return self._feature_set.compute_jacobian(rows) if self._feature_set else None

    @property
    def limits(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The lower and upper bounds of the outputs, such as 0 and 100 for a percentage, or None."""
        return (self.lower_bound, self.upper_bound) if self.has_limits else None

    def set_layers(self, fitted: Iterable[Layer]) -> None:
        """Copy the `fitted` weights and biases into `layers`."""
        for (weight, bias), (fitted_weight, fitted_bias) in zip(self.layers, fitted, strict=True):
            weight.copy_(fitted_weight)
            bias.copy_(fitted_bias)

    def encode_arrays(self, arrays: ArrayList) -> ArrayEncoding:
        """Encode the array inputs `arrays`, which are finite, and normalised where their variables require it."""
        raise NotImplementedError

    def is_out_of_distribution(self, codes: FloatArray) -> BoolArray:
        """Return a mask of the rows of `codes` [rows, codes] whose array inputs are out of distribution."""
        raise NotImplementedError

    def compute_ood_scores(self, encoded: ArrayEncoding) -> FloatArray:
        """Return a score for each row of `encoded`, which is above 1 if it is out of distribution."""
        return np.where(self.is_out_of_distribution(encoded.codes), 2.0, 0.0)

    def score_arrays(self, arrays: ArrayList) -> tuple[float, float]:
        """Return how far the one row of `arrays` contradicts itself, and how far it is out of distribution.

        Each score is above 1 for an anomaly. It is called for dozens of hypotheses, so it may use a fast estimate.
        """
        return 0.0, float(self.compute_ood_scores(self.encode_arrays(arrays))[0])

    def predict_arrays(self, rows: FloatArray, encoded: ArrayEncoding) -> ArrayList:
        """Return each array output [rows, *shape] for `rows` [rows, inputs + latents] and `encoded`."""
        raise NotImplementedError
