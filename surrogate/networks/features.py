"""Derived input features of a network, computed from its named inputs on the host."""

from __future__ import annotations

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Protocol

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.registry import FEATURE_SETS

RELATIVE_DIFFERENCE_STEP = 1e-6  # of an input's magnitude
MIN_DIFFERENCE_STEP = 1e-9


class FeatureFunction(Protocol):
    """Map rows [rows, inputs] to features [rows, count], which are NaN in an invalid row."""

    count: int
    failure_reason: str  # completes "dropped 3 rows that …"

    def __call__(self, rows: FloatArray) -> FloatArray: ...


class FeatureSet:
    """The registered, versioned feature set `name`, for rows whose columns are `inputs`."""

    def __init__(self, name: str, inputs: Sequence[str]) -> None:
        if name not in FEATURE_SETS:
            raise BeamtwinError(f"this release has no '{name}' features; upgrade beamtwin")
        self._function: FeatureFunction = resolve_name(FEATURE_SETS[name])(inputs)
        self.name = name
        self.inputs = list(inputs)
        self.count = self._function.count
        self.failure_reason = self._function.failure_reason

    def __call__(self, rows: FloatArray) -> FloatArray:
        return self._function(rows)

    def compute_jacobian(self, rows: FloatArray) -> FloatArray:
        """Return the Jacobian [rows, features, inputs] at `rows`, by finite differences.

        Features may be discontinuous, as a cell count is. Of the forward and the backward difference, the one with the
        smaller norm is used, which does not span a discontinuity. The derivative is 0 if neither is finite.
        """
        row_count, input_count = rows.shape
        steps = np.maximum(RELATIVE_DIFFERENCE_STEP * np.abs(rows), MIN_DIFFERENCE_STEP)
        signed_steps = np.stack([steps, -steps])[..., None]  # [directions, rows, inputs, 1]
        shifted_rows = rows[:, None] + signed_steps * np.eye(input_count)
        shifted_features = self(shifted_rows.reshape(-1, input_count)).reshape(2, row_count, input_count, self.count)
        slopes = (shifted_features - self(rows)[:, None]) / signed_steps
        norms = np.nan_to_num(np.abs(slopes).sum(3, keepdims=True), nan=np.inf)
        jacobian: FloatArray = np.nan_to_num(np.where(norms[0] <= norms[1], slopes[0], slopes[1])).mT
        return jacobian

    @property
    def architecture(self) -> dict[str, object]:
        """The constructor arguments with which a network recreates this feature set."""
        return {"features": {"name": self.name, "inputs": self.inputs}}
