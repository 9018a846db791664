"""The WebSocket feed of the console: PV updates, and the trend history for newly opened pages."""

from __future__ import annotations

import asyncio
import base64
import json
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from beamtwin.config.measurements import INVALID_SEVERITY
from beamtwin.config.pvs import PVSpec

from .pv_client import ConsolePVClient

MIN_MESSAGE_SECONDS = 0.025  # minimum interval between messages; the first change after a pause is sent immediately
COALESCE_SECONDS = 0.002  # delay for the remaining PVs of one prediction to arrive
STREAMING_INTERVAL_SECONDS = 0.12  # a PV that updates faster than this counts as streaming
JITTER_FACTOR = 5.0  # a change of up to this multiple of the mean step counts as jitter
TREND_PERIOD_SECONDS = 0.5
TREND_SAMPLES = 600
MAX_HISTORY_VALUES = 50_000  # about 1 MB; a page times out on a message that takes 2.5 s to arrive
MAX_QUEUED_MESSAGES = 100  # a page with a longer backlog is disconnected, and reconnects
MAX_IMAGE_SIDE = 128
MAX_PROFILE_POINTS = 512

TrendSample = list[float | None]  # the Unix time, then the trended values
MessageQueue = asyncio.Queue[str | None]  # None closes the connection


class _JitterFilter:
    """Separates significant changes of a streaming PV from jitter, which is deferred to the next trend sample."""

    def __init__(self) -> None:
        self._time = -math.inf
        self._value = math.nan
        self._severity = 0
        self._mean_step = 0.0

    def is_significant(self, value: float, severity: int) -> bool:
        now = time.monotonic()
        step = abs(value - self._value)
        is_streaming = (
            now - self._time < STREAMING_INTERVAL_SECONDS and severity == self._severity and math.isfinite(step)
        )
        is_jitter = is_streaming and step <= JITTER_FACTOR * self._mean_step
        self._mean_step = 0.9 * self._mean_step + 0.1 * step if is_streaming else 0.0
        self._time = now
        self._value = value
        self._severity = severity
        return not is_jitter


class ConsoleFeed:
    """Broadcasts JSON messages to the open pages.

    A message has `pvs`, which maps names to [value, severity] or null, and optionally `trend`, a list of samples.
    """

    def __init__(self, prefix: str, pv_specs: Mapping[str, PVSpec], trend_pvs: Sequence[str]) -> None:
        self.client = ConsolePVClient(prefix, pv_specs, self._mark_changed)
        self._trend_pvs = trend_pvs
        self._trend: deque[TrendSample] = deque(maxlen=TREND_SAMPLES)
        self._changed_pvs: set[str] = set()
        self._jitter_filters = defaultdict[str, _JitterFilter](_JitterFilter)
        self._send_event = asyncio.Event()
        self._queues: set[MessageQueue] = set()

    async def run(self) -> None:
        """Monitor the PVs, broadcast their changes and sample the trend until cancelled."""
        await asyncio.gather(self.client.run(), self._send_changes(), self._sample_trend())

    @contextmanager
    def subscribe(self, layout: Mapping[str, Any]) -> Iterator[MessageQueue]:
        """Yield a queue of messages for one page. The first has `layout`, all current values and the trend history."""
        queue = MessageQueue()
        queue.put_nowait(self._encode_message(self.client.pv_specs, layout=layout, trend=decimate_trend(self._trend)))
        self._queues.add(queue)
        try:
            yield queue
        finally:
            self._queues.discard(queue)

    def _mark_changed(self, name: str) -> None:
        self._changed_pvs.add(name)
        value = self.client.values.get(name)
        if not isinstance(value, float) or self._jitter_filters[name].is_significant(value, value.severity):  # type: ignore[attr-defined]
            self._send_event.set()

    async def _send_changes(self) -> None:
        while True:
            await self._send_event.wait()
            await asyncio.sleep(COALESCE_SECONDS)
            self._broadcast_changes()
            await asyncio.sleep(MIN_MESSAGE_SECONDS - COALESCE_SECONDS)

    async def _sample_trend(self) -> None:
        """Sample and broadcast the trend periodically. These messages also serve as the console's heartbeat."""
        while True:
            readings = map(self.client.values.get, self._trend_pvs)
            values = [
                None if value is None or value.severity == INVALID_SEVERITY else _encode_number(value)
                for value in readings
            ]
            self._trend.append([time.time(), *values])
            self._broadcast_changes(trend=[self._trend[-1]])
            await asyncio.sleep(TREND_PERIOD_SECONDS)

    def _broadcast_changes(self, **extra_fields: Any) -> None:
        changed = self._changed_pvs
        self._changed_pvs = set()
        self._send_event.clear()
        message = self._encode_message(changed, **extra_fields) if self._queues else ""
        for queue in list(self._queues):
            if is_behind := queue.qsize() >= MAX_QUEUED_MESSAGES:
                self._queues.remove(queue)
            queue.put_nowait(None if is_behind else message)

    def _encode_message(self, names: Iterable[str], **extra_fields: Any) -> str:
        pv_specs = self.client.pv_specs
        values = self.client.values
        entries = {
            name: [_encode_value(pv_specs[name], values[name]), values[name].severity] if name in values else None
            for name in names
        }
        return json.dumps({"pvs": entries, **extra_fields}, separators=(",", ":"))


def decimate_trend(trend: Sequence[TrendSample]) -> list[TrendSample]:
    """Return evenly spaced samples of `trend`, up to the latest, with at most about `MAX_HISTORY_VALUES` values."""
    step = max(math.ceil(sum(map(len, trend)) / MAX_HISTORY_VALUES), 1)
    first_index = (len(trend) - 1) % step
    return list(trend)[first_index::step]


def _encode_number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def _encode_value(pv: PVSpec, value: Any) -> Any:
    if pv.kind in ("float", "integer"):
        return _encode_number(value)
    if pv.kind == "waveform":
        return list(map(_encode_number, np.ravel(value)))
    return encode_image(pv, np.asarray(value)) if pv.kind == "array" else str(value)


def encode_image(pv: PVSpec, values: Any) -> dict[str, Any] | None:
    """Return the flat array `values` of `pv` quantized to 256 levels, or None if it is invalid.

    Axes after the second are summed, and large arrays are downsampled by max pooling.
    """
    if values.size != math.prod(pv.shape) or not np.isfinite(values).all():
        return None
    values = values.reshape(pv.shape).sum(tuple(range(2, len(pv.shape))))
    for axis, size in enumerate(values.shape):
        step = math.ceil(size / (MAX_IMAGE_SIDE if values.ndim > 1 else MAX_PROFILE_POINTS))
        values = np.maximum.reduceat(values, range(0, size, step), axis) if step > 1 else values
    low = min(float(values.min()), 0)
    high = float(values.max())
    levels = np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)
    return {"shape": values.shape, "low": low, "high": high, "levels": base64.b64encode(levels.data).decode()}
