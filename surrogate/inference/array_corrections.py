"""The inverses of common faults in a camera's or a digitizer's data path. Each is a hypothesis to test."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np

from beamtwin.config.array_types import FloatArray

ArrayCorrection = Callable[[FloatArray, FloatArray], FloatArray]  # (array, training array) -> corrected array

PEDESTAL_QUANTILE = 0.1


def list_corrections(dimension_count: int, is_normalized: bool) -> Iterator[tuple[str, ArrayCorrection]]:
    """Yield each fault's description, which follows "seems", with its inverse."""
    axis_names = ("first", "second", "third")
    for count in range(1, dimension_count + 1):
        for axes in combinations(range(dimension_count), count):
            if dimension_count == 1:
                description = "reversed"
            elif dimension_count == count == 2:
                description = "rotated by 180 degrees"
            else:
                description = f"flipped along the {' and '.join(axis_names[axis] for axis in axes)} axis"
            yield description, partial(_flip_array, axes)
    if dimension_count > 1:
        yield "transposed", partial(_transpose_and_flip, ())
    if dimension_count == 2:
        yield "rotated by 90 degrees", partial(_transpose_and_flip, (0,))
        yield "rotated by 90 degrees", partial(_transpose_and_flip, (1,))
        yield "transposed about the other diagonal", partial(_transpose_and_flip, (0, 1))
    if is_normalized:
        yield "to have a background pedestal", lambda array, _: array - array.min()
        yield "to have a background pedestal", _match_relative_pedestal
        yield "inverted", lambda array, _: array.max() - array
    else:
        yield (
            "to have a background pedestal",
            lambda array, reference: array - _get_floor(array) + _get_floor(reference),
        )
        yield "to have the wrong sign", lambda array, _: -array
        yield "to have the wrong scale", _match_scale


def _flip_array(axes: tuple[int, ...], array: FloatArray, reference: FloatArray) -> FloatArray:
    return np.flip(array, axes)


def _transpose_and_flip(axes: tuple[int, ...], array: FloatArray, reference: FloatArray) -> FloatArray:
    """Read `array` in column-major order, since a waveform of a transposed frame keeps its configured shape."""
    return np.flip(array.reshape(array.shape[::-1]).T, axes)


def _get_floor(array: FloatArray) -> float:
    return float(np.quantile(array, PEDESTAL_QUANTILE))


def _match_relative_pedestal(array: FloatArray, reference: FloatArray) -> FloatArray:
    """Give `array` the floor that `reference` has, relative to its peak."""
    signal = array - _get_floor(array)
    reference_floor = _get_floor(reference)
    reference_peak = float(reference.max()) - reference_floor
    return signal + (reference_floor * float(signal.max()) / reference_peak if reference_peak else 0.0)


def _match_scale(array: FloatArray, reference: FloatArray) -> FloatArray:
    return array * (float(np.abs(reference).max()) / (float(np.abs(array).max()) or 1.0))
