"""Encode a PV's value and metadata as any DBR type, in the layouts of EPICS base's db_access.h."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from caproto import ChannelType, native_type

from beamtwin.config.pvs import Alarm, PVSpec

from .common import truncate_utf8

EPICS_EPOCH_NS = 631_152_000 * 10**9
STRING_BYTES = 40  # like the other sizes, with the terminating NUL
LONG_STRING_BYTES = 61  # a string field under the `$` modifier; the size of NAME in EPICS base
TEXT_BYTES = 2048
UNITS_BYTES = 8
STATE_BYTES = 26
STATE_COUNT = 16
MAX_WAVEFORM_LENGTH = 1024
MAX_FIXED_POINT_MAGNITUDE = 1e7
ELEMENT_DTYPES = {
    ChannelType.INT: ">i2",
    ChannelType.FLOAT: ">f4",
    ChannelType.ENUM: ">u2",
    ChannelType.CHAR: "u1",
    ChannelType.LONG: ">i4",
    ChannelType.DOUBLE: ">f8",
}
NATIVE_TYPES = {
    "integer": ChannelType.LONG,
    "enum": ChannelType.ENUM,
    "string": ChannelType.STRING,
    "text": ChannelType.CHAR,
}
# The bytes between a DBR type's metadata and its value.
PADDING_BYTES = {
    ChannelType.STS_CHAR: 1,
    ChannelType.STS_DOUBLE: 4,
    ChannelType.TIME_INT: 2,
    ChannelType.TIME_ENUM: 2,
    ChannelType.TIME_CHAR: 3,
    ChannelType.TIME_DOUBLE: 4,
    ChannelType.GR_CHAR: 1,
    ChannelType.CTRL_CHAR: 1,
}
SHORT_PAIR = struct.Struct("!hh")
TIME_FIELDS = struct.Struct("!hhII")  # status, severity, seconds, ns


def get_native_type(pv: PVSpec, is_long_string: bool) -> tuple[ChannelType, int]:
    """Return the type and maximum element count of `pv`. `is_long_string` makes a string a char array."""
    if is_long_string and pv.kind == "string":
        return ChannelType.CHAR, LONG_STRING_BYTES
    max_lengths = {"text": TEXT_BYTES, "waveform": MAX_WAVEFORM_LENGTH, "array": math.prod(pv.shape)}
    return NATIVE_TYPES.get(pv.kind, ChannelType.DOUBLE), max_lengths.get(pv.kind, 1)


def convert_to_elements(pv: PVSpec, value: Any, is_long_string: bool) -> Any:
    """Return the sequence of native elements of `value`. An enum's element is its index."""
    if pv.kind == "text" or is_long_string:
        _, max_length = get_native_type(pv, is_long_string)
        return np.frombuffer(truncate_utf8(value, max_length - 1) + b"\0", np.uint8)
    if pv.kind == "string":
        return [value]
    if pv.kind == "enum":
        return [pv.states.index(value)]
    return [int(value)] if pv.kind == "integer" else np.ravel(value).astype(np.float64, copy=False)


def encode_elements(pv: PVSpec, elements: Any, data_type: ChannelType, count: int) -> bytes:
    """Return `count` values of `data_type`: `elements`, truncated or zero-padded. Raise ValueError if impossible."""
    elements = elements[:count]
    has_precision = data_type == ChannelType.STSACK_STRING
    if has_precision or native_type(data_type) == ChannelType.STRING:
        strings = (_format_element(pv, element, has_precision) for element in elements)
        return b"".join(map(encode_string, strings)).ljust(count * STRING_BYTES, b"\0")
    dtype = np.dtype(ELEMENT_DTYPES[native_type(data_type)])
    numbers = [float(elements[0] or 0)] if len(elements) and isinstance(elements[0], str) else elements
    return _encode_numbers(numbers, dtype).ljust(count * dtype.itemsize, b"\0")


def _format_element(pv: PVSpec, element: Any, has_precision: bool) -> str:
    if pv.kind == "enum":
        return str(pv.states[element])
    if has_precision and isinstance(element, float) and abs(element) <= MAX_FIXED_POINT_MAGNITUDE:
        return f"{element:.{pv.precision}f}"
    return str(element)


def encode_string(text: str, size: int = STRING_BYTES) -> bytes:
    """Return `text` as a NUL-terminated field of `size` bytes."""
    return truncate_utf8(text, size - 1).ljust(size, b"\0")


def _encode_numbers(numbers: Any, dtype: np.dtype[Any]) -> bytes:
    """Return `numbers` as `dtype`. An integer type saturates, and has 0 for NaN."""
    array = np.asarray(numbers)
    if dtype.kind != "f" and array.dtype != dtype:
        array = np.clip(np.nan_to_num(array.astype(np.float64)), np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return array.astype(dtype).tobytes()


def encode_time_fields(alarm: Alarm, timestamp: int) -> bytes:
    """Return the start of every DBR_TIME type. `timestamp` is Unix time in ns."""
    severity, status = alarm.value
    return TIME_FIELDS.pack(status, severity, *divmod(max(timestamp - EPICS_EPOCH_NS, 0), 10**9))


def encode_metadata(pv: PVSpec, alarm: Alarm, timestamp: int, data_type: ChannelType) -> bytes:
    """Return the bytes that precede the value in `data_type`. Raise ValueError for a type that cannot be read."""
    severity, status = alarm.value
    alarm_fields = SHORT_PAIR.pack(status, severity)
    match data_type.name.partition("_"):
        case (_, "", _):
            fields = b""
        case ("TIME", _, _):
            fields = encode_time_fields(alarm, timestamp)
        case ("STSACK", _, _):
            fields = alarm_fields + SHORT_PAIR.pack(0, 0)  # ACKT and ACKS: no alarm needs acknowledgement
        case ("STS", _, _) | ("GR" | "CTRL", _, "STRING"):
            fields = alarm_fields
        case ("GR" | "CTRL", _, "ENUM"):
            states = b"".join(encode_string(str(state), STATE_BYTES) for state in pv.states)
            fields = alarm_fields + len(pv.states).to_bytes(2) + states.ljust(STATE_COUNT * STATE_BYTES, b"\0")
        case ("GR" | "CTRL" as family, _, _):
            fields = alarm_fields + _encode_limits(pv, np.dtype(ELEMENT_DTYPES[native_type(data_type)]), family)
        case _:
            raise ValueError(f"{data_type.name} cannot be read")
    return fields + bytes(PADDING_BYTES.get(data_type, 0))


def _encode_limits(pv: PVSpec, dtype: np.dtype[Any], family: str) -> bytes:
    low, high = pv.limits
    limits = [high, low, *[math.nan] * 4]  # screens draw the four alarm limits unless they are NaN
    if family == "CTRL":
        limits += [high, low]
    has_decimals = pv.kind not in NATIVE_TYPES
    precision = SHORT_PAIR.pack(pv.precision if has_decimals else 0, 0) if dtype.kind == "f" else b""
    units = truncate_utf8(pv.units, UNITS_BYTES).ljust(UNITS_BYTES, b"\0")
    return precision + units + _encode_numbers(limits, dtype)
