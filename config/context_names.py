"""The names of calibration contexts, shared by the agent, the archive importer and the readers of stored data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

_BYTE_ARRAY_PATTERN = re.compile(r"(?<= = )\[((?:-?\d{1,3}\.0(?:, )?)*)\](?=, |$)")


def format_context_term(pv: str, value: Any) -> str:
    """Return the term "`pv` = `value`" of a context, whose terms are joined by commas. A char waveform is text."""
    if np.ndim(value):
        elements = np.trim_zeros(value, "b").tolist()
        text = _decode_text(elements) if np.ndim(value) == 1 else None
        value = elements if text is None else text
    return f"{pv} = {value!r}".removesuffix(".0")


def migrate_context_name(name: str) -> str:
    """Return the stored context `name` as it is spelled now. Release 0.1.0 spelled a char waveform as floats."""

    def format_array(match: re.Match[str]) -> str:
        text = _decode_text([float(number) for number in re.findall(r"-?\d+\.0", match[1])])
        return match[0] if text is None else repr(text)

    return _BYTE_ARRAY_PATTERN.sub(format_array, name) if "[" in name else name


def _decode_text(elements: Sequence[float]) -> str | None:
    """Return `elements` as text if they are the signed or unsigned bytes of printable UTF-8, else None.

    Archives and stored names lack the element type, so only the values can decide. Bytes after a NUL are kept, so that
    the values of a numeric waveform that resembles text stay distinct.
    """
    if not all(-128 <= element <= 255 and element == int(element) for element in elements):
        return None
    try:
        text = bytes(int(element) % 256 for element in elements).decode()
    except UnicodeDecodeError:
        return None
    first_string = text.partition("\0")[0]
    return text if first_string.isprintable() and (first_string or not text) else None
