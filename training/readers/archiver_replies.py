"""Parse the JSON replies of an EPICS Archiver Appliance."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.measurements import INVALID_SEVERITY

from .json_loader import load_json
from .series import (
    DISCONNECTED,
    MAX_UNIX_SECONDS,
    MIN_UNIX_SECONDS,
    SampleSeries,
    build_series,
    make_markers,
    merge_series,
)

EXPECTED_FORMAT = '[{"meta": {"name": …}, "data": [{"secs": …, "nanos": …, "val": …}]}]'
DISCONNECTED_SEVERITIES = (3904, 3872, 3848)  # from the Channel Archiver: disconnected, off, disabled
RECONNECTION_FIELDS = {"cnxlostepsecs", "cnxregainedepsecs"}
METADATA_PATTERN = re.compile(rb'"meta"\s*:\s*\{.*?\}\s*,\s*"data"', re.DOTALL)


class _Sample(msgspec.Struct, gc=False):
    secs: float
    nanos: float | None = None
    val: Any = None
    severity: int | None = None
    fields: dict[str, Any] | None = None  # metadata, such as units, limits and the last disconnection


class _Metadata(msgspec.Struct):
    name: Any


class _Entry(msgspec.Struct):
    meta: _Metadata
    data: list[_Sample] | None = None


def decode_reply(body: bytes) -> Any:
    """Decode the samples of one PV for `parse_reply`. Raise `BeamtwinError` if `body` is truncated or is not JSON."""
    # msgspec is four times as fast as `load_json`, but rejects NaN and Infinity. A scalar NaN is common.
    try:
        return msgspec.json.decode(body.replace(b'"val": NaN', b'"val": null'), type=list[_Entry])
    except (ValueError, RecursionError):
        # The archiver does not escape the strings of `meta`, and writes text in its platform's encoding.
        body = METADATA_PATTERN.sub(b'"meta": {"name": ""}, "data"', body, count=1)
        return load_json("the reply", body.decode(errors="replace").encode())


def parse_reply(source: str, reply: Any, after: float = -math.inf) -> list[tuple[str, SampleSeries]]:
    """Return (PV, samples later than `after`) for each entry of the decoded JSON `reply`."""
    try:
        entries = msgspec.convert(reply, list[_Entry], strict=False)
        return [(str(entry.meta.name), _parse_samples(entry.data or [], after)) for entry in entries]
    except (TypeError, ValueError, OverflowError) as error:
        raise BeamtwinError(f"{source}: expected an archiver reply of the form {EXPECTED_FORMAT} ({error})") from error


def _parse_samples(samples: list[_Sample], after: float) -> SampleSeries:
    """Return the `samples` later than `after` in time order, with a marker at each disconnection."""
    seconds = np.fromiter(map(attrgetter("secs"), samples), float, len(samples))
    nanoseconds = np.fromiter(map(attrgetter("nanos"), samples), float, len(samples))
    times = seconds + np.nan_to_num(nanoseconds, copy=False) / 1e9
    severities = np.fromiter([sample.severity or 0 for sample in samples], int, len(samples))
    values, objects = _split_values([sample.val for sample in samples])
    series = build_series(times, values, severities >= INVALID_SEVERITY, objects)
    series.kinds[np.isin(severities, DISCONNECTED_SEVERITIES)] = DISCONNECTED
    is_new = (times > max(after, MIN_UNIX_SECONDS)) & (times < MAX_UNIX_SECONDS)
    series = merge_series(series[is_new])
    reconnections = {
        index: float(sample.fields.get("cnxlostepsecs") or 0)
        for index, sample in enumerate(samples)
        if sample.fields and is_new[index] and sample.fields.keys() & RECONNECTION_FIELDS
    }
    if not reconnections:
        return series
    # The first sample after a reconnection gives the disconnection time in whole seconds, or 0 if unknown.
    reconnect_times = times[list(reconnections)]
    previous_times = np.r_[after, series.times][np.searchsorted(series.times, reconnect_times)]
    disconnect_times = np.fmax(list(reconnections.values()), np.nextafter(previous_times, np.inf))
    disconnect_times = np.fmin(disconnect_times, np.nextafter(reconnect_times, 0))
    return merge_series(series, make_markers(disconnect_times, DISCONNECTED))


def _split_values(raw_values: list[Any]) -> tuple[FloatArray, dict[int, Any]]:
    """Return the scalars of `raw_values` (NaN elsewhere), and its strings and arrays by index."""
    with suppress(ValueError, TypeError):
        return np.fromiter(raw_values, float, len(raw_values)), {}
    values = np.full(len(raw_values), np.nan)
    objects = dict[int, Any]()
    for index, value in enumerate(raw_values):
        try:
            if (numbers := np.array(value, float)).size == 1:
                values[index] = numbers.item()
            else:
                objects[index] = numbers
        except ValueError:
            objects[index] = value if isinstance(value, str) else np.empty(0)
    return values, objects
