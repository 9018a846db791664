"""Stream rows from an EPICS Archiver Appliance, in chunks whose duration adapts to each PV's sample rate."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator

import pyarrow as pa

from beamtwin.config.errors import BeamtwinError
from beamtwin.training.importing.alignment import align_streams
from beamtwin.training.importing.output_table import RowBatch
from beamtwin.training.importing.plan import ImportPlan
from beamtwin.training.importing.steady_state import compute_horizon
from beamtwin.training.readers.series import SampleSeries
from beamtwin.training.readers.timestamps import parse_unix_times

from .client import ArchiverClient, ChunkFuture, FetchLimits, UnknownPVError

log = logging.getLogger(__name__)

FIRST_CHUNK_SECONDS = 600
MAX_CHUNK_SECONDS = 7 * 86400
MAX_CHUNK_GROWTH = 8  # ratio of consecutive chunk durations
LOOKAHEAD_SECONDS = 3 * 86400  # past the end, to find the sample that reports an earlier disconnection


class ArchiverSource:
    """An iterable of row batches for the Unix times from `time_range[0]` up to `time_range[1]`."""

    def __init__(
        self,
        url: str,
        plan: ImportPlan,
        time_range: tuple[float, float],
        limits: FetchLimits,
        report_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._plan = plan
        self._time_range = time_range
        self._required_end = math.ceil(time_range[1] + compute_horizon(plan))
        self._limits = limits
        self._report_progress = report_progress
        self._client = ArchiverClient(url, limits)
        for name, spec in plan.inputs.items():
            if not spec.pvs and spec.default is None:
                raise BeamtwinError(f"inputs.{name}: needs a `setpoint` or `readback` to fetch, or a `default`")
        if not plan.measured:
            raise BeamtwinError("outputs: no output has a `measured` PV, so there is nothing to fetch")

    def __iter__(self) -> Iterator[RowBatch]:
        previous_time = self._time_range[0]
        duration = self._time_range[1] - self._time_range[0]
        with self._client:
            for batch in align_streams(*self._open_streams(), self._time_range, time.time()):
                yield batch
                latest_time = float(batch.times.max(initial=previous_time))
                self._report_progress((latest_time - previous_time) / duration)
                previous_time = latest_time

    def _open_streams(self) -> tuple[ImportPlan, dict[str, Iterator[SampleSeries]]]:
        """Start a stream per PV. An unarchived PV is an error, unless its input has another PV."""
        plan = self._plan
        start = math.floor(self._time_range[0] - compute_horizon(plan))
        end = min(start + FIRST_CHUNK_SECONDS, self._required_end)
        first_chunks = {pv: self._client.submit_fetch(pv, start, end) for pv in plan.pvs}
        unknown_pvs = []
        for pv, future in first_chunks.items():
            try:
                future.result()
            except UnknownPVError:
                unknown_pvs.append(pv)
        reduced_plan = plan.exclude_pvs(unknown_pvs)
        optional_pvs = {pv for name, spec in plan.inputs.items() if reduced_plan.inputs[name].pvs for pv in spec.pvs}
        optional_pvs -= {*plan.condition_pvs, *plan.context, *reduced_plan.pvs}
        if missing_pvs := [pv for pv in unknown_pvs if pv not in optional_pvs]:
            error_message = f"has no PV {', '.join(missing_pvs)} (404); check the PV names and the URL"
            raise BeamtwinError(f"{self._client.url}: {error_message}")
        if unknown_pvs:
            log.warning("the archiver has no PV %s; using the other PV of each affected input", ", ".join(unknown_pvs))
        return reduced_plan, {pv: self._stream_pv(pv, start, first_chunks[pv]) for pv in reduced_plan.pvs}

    def _stream_pv(self, pv: str, start: int, future: ChunkFuture) -> Iterator[SampleSeries]:
        """Yield the chunks of `pv`, prefetching the next one while the caller processes the current one."""
        required_end = self._required_end
        last_time = -math.inf
        max_end = math.ceil(min(required_end + LOOKAHEAD_SECONDS, time.time()))
        while True:
            series, end, byte_count = future.result()
            last_time = float(series.times.max(initial=last_time))
            if (last_time >= self._time_range[1] and end >= required_end) or end >= max_end:
                yield series
                return
            duration = (end - start) * min(self._limits.target_chunk_bytes / max(byte_count, 1), MAX_CHUNK_GROWTH)
            start = end
            end = min(start + math.ceil(min(duration, MAX_CHUNK_SECONDS)), max_end)
            # Past the required end, only one more sample is needed, so the chunks start short again.
            lookahead = 0 if start < required_end else MAX_CHUNK_GROWTH * (start - required_end + 60)
            end = min(end, required_end + lookahead)
            future = self._client.submit_fetch(pv, start, end, last_time)
            yield series


def parse_time_range(start: str, end: str | None) -> tuple[float, float]:
    """Parse the --from and --to values `start` and `end` into Unix seconds, with the end clamped to now."""
    now = time.time()
    time_range = []
    for option, text in (("--from", start), ("--to", end or "now")):
        time_range.append(now if text == "now" else float(parse_unix_times(pa.array([text]), option)[0]))
        if math.isnan(time_range[-1]):
            raise BeamtwinError(f"{option}: expected a time such as 2026-01-05T08:00, got {text!r}")
    if time_range[0] >= min(time_range[1], now):
        raise BeamtwinError("--from: must be in the past, and before --to")
    return time_range[0], min(time_range[1], now)
