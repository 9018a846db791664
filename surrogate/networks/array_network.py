"""The base class of networks with array inputs or outputs.

Arrays change rarely and settings often. Array inputs are therefore encoded once, and each scalar prediction reuses the
encoding. Array outputs are a third step, which only some callers need.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from beamtwin.config.array_types import BoolArray, FloatArray

from .base import ArrayEncoding, Network

# The architecture that is used until a network's features are known.
PLACEHOLDER_ENSEMBLE = {"inputs": 1, "outputs": 1, "members": 1, "width": 1, "blocks": 0}
CODE_MARGIN = 0.1  # fraction of a code's range in training


class ArrayNetwork(Network):
    """A network whose last features are the codes of its array inputs.

    The codes at `quality_indices` measure defects of the arrays, so a low value is never out of distribution.
    """

    stored_attribute_names: ClassVar[Mapping[str, str]] = {"min_codes": "lowest_codes", "max_codes": "highest_codes"}

    min_codes: Tensor
    max_codes: Tensor

    def __init__(self, code_count: int, quality_indices: Iterable[int] = ()) -> None:
        super().__init__()
        self.quality_indices = list(quality_indices)
        self.feature_count = code_count
        for name in ("min_codes", "max_codes"):
            self.register_buffer(name, torch.zeros(code_count, dtype=torch.float64))

    def compute_features(self, rows: FloatArray, encoded: ArrayEncoding) -> FloatArray:
        return np.broadcast_to(encoded.codes, (len(rows), len(self.min_codes)))

    def append_features(self, rows: FloatArray, encoded: ArrayEncoding) -> Tensor:
        """Return `rows` with their features appended, as the input tensor of `forward`."""
        return self.min_codes.new_tensor(np.hstack([rows, self.compute_features(rows, encoded)]))

    def set_code_range(self, codes: FloatArray) -> None:
        """Store the minimum and maximum of the training `codes` [rows, codes]."""
        self.min_codes.copy_(torch.as_tensor(codes.min(axis=0)))
        self.max_codes.copy_(torch.as_tensor(codes.max(axis=0)))

    def is_out_of_distribution(self, codes: FloatArray) -> BoolArray:
        """Return a mask of the rows of `codes` that lie outside the training range by more than `CODE_MARGIN`."""
        return self.compute_ood_scores(ArrayEncoding(codes)) > 1

    def compute_ood_scores(self, encoded: ArrayEncoding) -> FloatArray:
        return self._measure_range_excess(encoded.codes, 0.0)

    def _measure_range_excess(self, codes: FloatArray, extra_margins: FloatArray | float) -> FloatArray:
        """Return the largest distance of each row of `codes` from the training range, in margins."""
        low = self.min_codes.cpu().numpy()
        high = self.max_codes.cpu().numpy()
        margin = CODE_MARGIN * (high - low) + extra_margins + 1e-9
        below = np.delete((low - codes) / margin, self.quality_indices, axis=1)
        return np.asarray(np.hstack([below, (codes - high) / margin]).max(axis=1, initial=-np.inf))
