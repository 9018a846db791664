"""Run a model's array inputs and outputs. These functions are slow, and may be called from any thread."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from beamtwin.agent.errors import ModelError
from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.inference.array_inspection import ArrayFinding
from beamtwin.surrogate.model import Model
from beamtwin.surrogate.networks.base import EMPTY_ENCODING, ArrayEncoding

from .outputs import NOT_FINITE_MESSAGE

Arrays = Mapping[str, NDArray[Any]]  # one row per array variable


class EncodedArrays(NamedTuple):
    """The array inputs and the model's encoding of them."""

    arrays: Arrays
    encoded: ArrayEncoding = EMPTY_ENCODING
    finding: ArrayFinding = ArrayFinding()  # of these arrays; it widens the sigmas
    alarm: ArrayFinding | None = None  # debounced; it lowers TRUST
    error_message: str | None = None
    is_pending: bool = False  # an array is invalid, or not yet encoded

    @property
    def anomaly(self) -> ArrayFinding | None:
        """The graver of `finding` and `alarm`, or None if neither is anomalous."""
        findings = [finding for finding in (self.finding, self.alarm) if finding and finding.reason]
        return max(findings, key=lambda finding: (finding.is_fault, finding.score), default=None)


def encode_arrays(model: Model, arrays: Arrays) -> EncodedArrays:
    """Return the encoding and inspection of the array inputs `arrays` by `model`, or raise `ModelError`."""
    try:
        bound = model.bind_inspected_arrays(arrays)
        return EncodedArrays(arrays, bound.encoded, bound.array_findings[0], error_message=bound.array_errors.get(0))
    except Exception as error:
        raise ModelError.from_exception(error) from error


def predict_array_outputs(model: Model, rows: FloatArray) -> Arrays:
    """Return the finite array outputs of `model` at `rows` [rows, inputs], or raise `ModelError`."""
    try:
        arrays = model.predict_arrays(rows)
    except Exception as error:
        raise ModelError.from_exception(error) from error
    if not all(np.isfinite(values).all() for values in arrays.values()):
        raise ModelError(NOT_FINITE_MESSAGE)
    return arrays
