"""Predict rows that have array variables in chunks, to bound the memory."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import check_array_memory
from beamtwin.config.columns import ArrayColumn

from .evaluator import NetworkEvaluator

log = logging.getLogger(__name__)

MAX_CHUNK_ROWS = 64  # the encoding of one row's array inputs may take megabytes
MAX_CHUNK_ELEMENTS = 2**23
NamedArrays = dict[str, NDArray[Any]]


def split_into_chunks(row_count: int, specs: Mapping[str, Any]) -> list[slice]:
    """Split `row_count` rows into slices that are small enough for arrays of the shapes in `specs`."""
    element_count = sum(math.prod(spec.shape) for spec in specs.values())
    chunk_size = max(1, min(MAX_CHUNK_ROWS, MAX_CHUNK_ELEMENTS // max(element_count, 1)))
    return [slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size)]


def iterate_bound_chunks[Evaluator: NetworkEvaluator](
    model: Evaluator, row_count: int, read_arrays: Callable[[slice], NamedArrays]
) -> Iterator[tuple[slice, Evaluator]]:
    """Yield each chunk's slice, and `model` bound to the arrays that `read_arrays` returns for it.

    After the last chunk, log warnings for invalid, faulty and out-of-distribution arrays.
    """
    manifest = model.manifest
    ood_count = 0
    faults: dict[int, str | None] = {}
    errors: dict[int, str] = {}
    for chunk in split_into_chunks(row_count, manifest.array_inputs | manifest.array_outputs):
        bound_model = model.bind_inspected_arrays(read_arrays(chunk))
        errors |= {chunk.start + row: message for row, message in bound_model.array_errors.items()}
        for row, finding in enumerate(bound_model.array_findings, chunk.start):
            if finding.is_fault:
                faults[row] = finding.reason
            elif finding.reason:
                ood_count += 1
        yield chunk, bound_model
    if errors:
        row, message = next(iter(errors.items()))
        log.warning("%d of %d rows give no prediction: in row %d, %s", len(errors), row_count, row + 1, message)
    if faults:
        row, reason = next(iter(faults.items()))
        log.warning("%d of %d rows have faulty arrays: in row %d, %s", len(faults), row_count, row + 1, reason)
    if ood_count:
        log.warning("%d of %d rows have arrays outside the model's training distribution", ood_count, row_count)


def predict_in_chunks(
    model: NetworkEvaluator, rows: FloatArray, array_columns: Mapping[str, ArrayColumn], with_arrays: bool
) -> tuple[FloatArray, FloatArray, NamedArrays]:
    """Return the means and sigmas [rows, outputs] of `rows`, and the array outputs if `with_arrays` is true."""
    means, sigmas = np.empty((2, len(rows), len(model.manifest.outputs)))
    specs = model.manifest.array_outputs if with_arrays else {}
    check_array_memory(len(rows), specs.values())
    arrays = {name: np.empty((len(rows), *spec.shape)) for name, spec in specs.items()}

    def read_arrays(chunk: slice) -> NamedArrays:
        return {name: column.read_rows(chunk) for name, column in array_columns.items()}

    for chunk, bound_model in iterate_bound_chunks(model, len(rows), read_arrays):
        means[chunk], sigmas[chunk] = bound_model.predict_reported_rows(rows[chunk])
        if arrays:
            for name, values in bound_model.predict_arrays(rows[chunk]).items():
                arrays[name][chunk] = values
    return means, sigmas, arrays
