"""Find the grid on which a quantised signal's values lie."""

from __future__ import annotations

import math
import struct
from collections.abc import Collection

FLOAT32_ROUNDING = 2**-23  # relative
FLOAT64_ROUNDING = 2**-44  # relative, with a margin for a record's arithmetic


def round_to_float32(value: float) -> float:
    """Return the single-precision number that is nearest to `value`; `value` itself if it would overflow."""
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return value


def find_grid_spacing(values: Collection[float]) -> float:
    """Return the greatest common divisor of the differences between `values`; infinity if they are all equal.

    Euclid's algorithm ends when the remainder is within its propagated rounding error, so unquantised values give a
    spacing near zero.
    """
    is_single_precision = all(round_to_float32(value) == value for value in values)
    value_error = (FLOAT32_ROUNDING if is_single_precision else FLOAT64_ROUNDING) * max(map(abs, values), default=0.0)
    origin = min(values, default=0.0)
    spacing = 0.0
    spacing_error = 0.0
    for value in sorted(values):
        dividend = value - origin
        dividend_error = value_error
        if not spacing:
            spacing = dividend if dividend > value_error else 0.0
            spacing_error = value_error
            continue
        while True:
            quotient = round(dividend / spacing)
            remainder = abs(dividend - quotient * spacing)
            remainder_error = dividend_error + quotient * spacing_error
            if remainder <= remainder_error:
                break
            dividend = spacing
            dividend_error = spacing_error
            spacing = remainder
            spacing_error = remainder_error
    return spacing or math.inf
