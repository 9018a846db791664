"""Convert cells from JSON or YAML to numbers or text, and order their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import MISSING_VALUE_TOKENS
from beamtwin.config.errors import BeamtwinError

FLOAT_LITERALS = dict.fromkeys((*MISSING_VALUE_TOKENS, "~", ".nan"), "nan")
FLOAT_LITERALS |= {"true": "1", "false": "0", ".inf": "inf", "-.inf": "-inf"}


def sort_row_keys(keys: Iterable[str]) -> list[str]:
    """Sort the row `keys` of a mapping in numeric order, so that '2' precedes '10'."""
    return sorted(keys, key=lambda key: (len(key), key))


def format_cell(cell: Any) -> str:
    """Return `cell` as text, which is empty for a missing value."""
    text = "a list" if isinstance(cell, list | dict) else str(cell)
    return "" if FLOAT_LITERALS.get(text.lower()) == "nan" else text


def parse_numbers(cells: Sequence[Any], describe_cell: Callable[[int], str]) -> FloatArray:
    """Convert `cells` to floats, with NaN for missing values. `describe_cell` maps an index to an error location."""
    with suppress(ValueError, TypeError, OverflowError):
        return np.fromiter(cells, float, len(cells))
    values = np.empty(len(cells))
    for index, text in enumerate(map(format_cell, cells)):
        try:
            values[index] = float(FLOAT_LITERALS.get(text.strip().lower(), text))
        except ValueError:
            raise BeamtwinError(
                f"{describe_cell(index)}: {text[:40]!r} is not a number; correct it, or write null"
            ) from None
    return values
