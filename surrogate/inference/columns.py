"""Convert the Python values that are passed to `predict` to input columns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError
from beamtwin.storage.manifest import Manifest, ModelArray


def build_columns(
    values: Mapping[Any, Any], manifest: Manifest, row_count: int | None = None
) -> tuple[TableColumns, bool]:
    """Return the `values` passed to `predict` as columns, and whether they are a single row without a row axis.

    `row_count` is inferred from the columns if it is None.
    """

    def read_numbers(header: Any) -> FloatArray:
        try:
            array = values[header]
            if isinstance(array, np.ma.MaskedArray):
                array = np.where(np.ma.getmaskarray(array), np.nan, array.data)
            return np.asarray(array, dtype=np.float64)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise BeamtwinError(f"predict: '{header}' does not hold numbers ({error})") from error

    arrays = {}
    shared_headers = set()
    if manifest.array_inputs:
        headers = TableColumns("predict", values, 0, read_numbers)
        for name, spec in manifest.array_inputs.items():
            if match := headers.find_column(name, spec):
                arrays[match[0]] = array = read_numbers(match[0])
                if _is_single_array(name, spec, array):
                    shared_headers.add(match[0])
    other_columns = (column for header, column in values.items() if header not in shared_headers)
    lengths = {len(column) for column in other_columns if isinstance(column, list) or np.ndim(column)}
    if row_count is None and len(lengths) > 1:
        raise BeamtwinError(f"predict: the columns differ in length ({sorted(lengths)})")
    column_length = max(lengths, default=1) if row_count is None else row_count
    arrays |= {
        header: np.broadcast_to(arrays[header], (column_length, *arrays[header].shape)) for header in shared_headers
    }

    def read_column(header: Any) -> FloatArray:
        column = read_numbers(header)
        if column.ndim > 1:
            raise BeamtwinError(f"predict: '{header}' has the shape {column.shape}, not one number for each row")
        return column if column.ndim else column.repeat(column_length)

    return TableColumns("predict", values, column_length, read_column, arrays), row_count is None and not lengths


def _is_single_array(name: str, spec: ModelArray, array: FloatArray) -> bool:
    """Return whether `array` is one array for all rows, rather than one per row. Raise if it is neither."""
    valid_shapes = (spec.shape, (math.prod(spec.shape),))
    if array.shape not in valid_shapes and array.shape[1:] not in valid_shapes:
        raise BeamtwinError(f"predict: '{name}' has the shape {array.shape}, and must be {spec.shape} in each row")
    return array.shape in valid_shapes
