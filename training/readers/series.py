"""Time series of archived PV samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beamtwin.config.array_types import BoolArray, FloatArray, IndexArray
from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError

Seconds = FloatArray  # Unix time

MIN_UNIX_SECONDS = 1e8  # 1973; a smaller number is relative to another epoch
MAX_UNIX_SECONDS = 9e9  # 2255
GOOD, ABSENT, DISCONNECTED, INVALID, TEXT, ARRAY = range(6)


@dataclass(frozen=True)
class SampleSeries:
    """One PV's samples in time order. Each is valid until the next, which may be a disconnection marker."""

    times: Seconds
    values: FloatArray  # finite where the kind is GOOD, otherwise NaN
    kinds: NDArray[np.int8]
    objects: NDArray[Any] | None = None  # the values of TEXT and ARRAY samples

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, key: Any) -> SampleSeries:
        objects = None if self.objects is None else self.objects[key]
        return SampleSeries(self.times[key], self.values[key], self.kinds[key], objects)

    def find_indices(self, times: Seconds) -> IndexArray:
        """Return the index of the sample in effect at `times`. The series must start with `NO_DATA_SENTINEL`."""
        return np.searchsorted(self.times, times, "right") - 1

    def sample_at(self, times: Seconds) -> SampleSeries:
        """Return the sample in effect at each of `times` (zero-order hold)."""
        return self[self.find_indices(times)]

    def get_value(self, index: int) -> Any:
        """Return the sample at `index` as the agent would read it: a float, a string or an array."""
        is_object = self.objects is not None and self.kinds[index] >= TEXT
        return self.objects[index] if is_object else float(self.values[index])  # type: ignore[index]


def make_markers(times: Seconds, kind: int) -> SampleSeries:
    """Return a series of valueless samples of `kind` at `times`."""
    return SampleSeries(times, np.full(len(times), np.nan), np.full(len(times), kind, np.int8))


NO_DATA_SENTINEL = make_markers(np.array([-np.inf]), ABSENT)


def build_series(
    times: Seconds, values: FloatArray, is_invalid: BoolArray, objects_by_index: Mapping[int, Any]
) -> SampleSeries:
    """Classify samples by kind, without sorting them. `objects_by_index` holds the strings and arrays."""
    kinds = np.where(np.isfinite(values), GOOD, INVALID).astype(np.int8)
    objects = np.full(len(times), None) if objects_by_index else None
    for index, value in objects_by_index.items():
        objects[index] = value  # type: ignore[index]
        if isinstance(value, str):
            kinds[index] = TEXT
        else:
            kinds[index] = ARRAY if np.isfinite(value).any() else INVALID
    kinds[is_invalid] = INVALID
    return SampleSeries(times, np.where(kinds == GOOD, values, np.nan), kinds, objects)


def merge_series(*parts: SampleSeries) -> SampleSeries:
    """Merge `parts` in time order. Samples with equal times keep the order of `parts`."""
    objects = None
    if any(part.objects is not None for part in parts):
        objects = np.concatenate([np.full(len(part), None) if part.objects is None else part.objects for part in parts])
    times, values, kinds = (
        np.concatenate([getattr(part, field) for part in parts]) for field in ("times", "values", "kinds")
    )
    merged = SampleSeries(times, values, kinds, objects)
    return merged if (times[1:] >= times[:-1]).all() else merged[np.argsort(times, kind="stable")]


class TimeSeriesTable(TableColumns):
    """Independently sampled PVs, viewed as a table with a row for each time at which any of them has a sample."""

    def __init__(
        self, source: str, parts: Iterable[tuple[str, SampleSeries]], extra_times: Iterable[Seconds] = ()
    ) -> None:
        """Merge the (PV, series) `parts`, which may repeat a PV and overlap. `extra_times` adds rows."""
        by_pv: dict[str, list[SampleSeries]] = {}
        for pv, part in parts:
            by_pv.setdefault(pv, []).append(part)
        self.series = {pv: _drop_duplicate_times(merge_series(*pv_parts)) for pv, pv_parts in by_pv.items()}
        sample_times = (series.times[series.kinds != DISCONNECTED] for series in self.series.values())
        self.times = np.unique(np.concatenate([np.empty(0), *sample_times, *extra_times]))
        super().__init__(
            source, ["time", *self.series], len(self.times), self._resample_pv, read_cells=self._read_cells
        )

    def _resample_pv(self, pv: str) -> FloatArray:
        if pv not in self.series:
            return self.times
        series = self.series[pv]
        if (series.kinds >= TEXT).any() and not (series.kinds == GOOD).any():
            raise BeamtwinError(
                f"{self.source}: {pv} holds text or arrays, not numbers; "
                "a config's `measured: {pv, reduce}` reduces an array to a number"
            )
        return merge_series(NO_DATA_SENTINEL, series).sample_at(self.times).values

    def _read_cells(self, pv: str) -> pa.Array:
        return pa.array(self._resample_pv(pv), from_pandas=True)


def _drop_duplicate_times(series: SampleSeries) -> SampleSeries:
    """Keep the last sample at each time. Disconnection markers are all kept, and replace no sample."""
    is_disconnected = series.kinds == DISCONNECTED
    samples = series[~is_disconnected]
    return merge_series(samples[np.diff(samples.times, append=np.inf) > 0], series[is_disconnected])
