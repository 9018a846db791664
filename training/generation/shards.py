"""Shards of a generated table, each stored in a file until the table is complete."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.errors import BeamtwinError
from beamtwin.physics.configured_tracker import TrackerBundle
from beamtwin.physics.external.simulator_files import compute_package_fingerprint
from beamtwin.physics.tracker import Tracker, count_usable_cores, track
from beamtwin.training.readers.array_stack import compress_chunk

from .parallel_job import ProgressCallback

SHARD_SUFFIX = ".part.npz"
# Keys in a shard file. They cannot collide with variable names, which contain no dot.
SCALARS_KEY = ".numbers"
DTYPE_SUFFIX = ".type"
FAILURE_KEY = ".failure"

Table = dict[str, NDArray[Any]]


class Shard(NamedTuple):
    """Consecutive input `rows` from row index `start`, and the `file` that stores their results."""

    start: int
    rows: Table
    file: Path


class TrackingJob:
    """A job that tracks shards, locally or on a cluster worker."""

    def __init__(
        self, bundle: TrackerBundle, scalar_names: list[str], seed: int, particles: int, shard_rows: int
    ) -> None:
        self._bundle = bundle
        self._seed = seed
        self._particles = particles
        self._shard_rows = shard_rows
        self._scalar_names = scalar_names
        name = bundle.tracker_config.name
        self._package_fingerprint = compute_package_fingerprint(name) if name and not bundle.is_built_in else None

    @contextmanager
    def open_runner(self, thread_count: int | None) -> Iterator[Callable[[Shard, ProgressCallback], Table]]:
        """Start the tracker, and yield a function that tracks one shard with `thread_count` threads."""
        name = self._bundle.tracker_config.name
        if name and self._package_fingerprint and compute_package_fingerprint(name) != self._package_fingerprint:
            raise BeamtwinError(f"the tracker '{name}' is missing or differs; install the same version")
        tracker = self._bundle.unpack_tracker()
        try:
            yield partial(self._track_shard, tracker, thread_count)
        finally:
            tracker.stop()

    def _track_shard(
        self, tracker: Tracker, thread_count: int | None, shard: Shard, progress: ProgressCallback
    ) -> Table:
        config = self._bundle.config
        causes = []
        results = track(
            tracker,
            shard.rows,
            self._seed,
            particles=self._particles,
            first_row=shard.start,
            workers=thread_count,
            progress=progress,
            arrays=config.arrays,
            failed=lambda row, cause: causes.append(cause),
        )
        shard_data = {SCALARS_KEY: np.array([results[name] for name in self._scalar_names])}
        if causes:
            shard_data[FAILURE_KEY] = np.array(causes)
        arrays = {name: results[name] for name in config.arrays}
        return shard_data | _compress_arrays(arrays, self._shard_rows, thread_count)


def _compress_arrays(arrays: Table, chunk_rows: int, thread_count: int | None) -> Table:
    with ThreadPoolExecutor(thread_count or count_usable_cores()) as executor:
        compressed = executor.map(partial(compress_chunk, chunk_rows=chunk_rows), arrays.values())
        chunks = dict(zip(arrays, compressed, strict=True))
    return chunks | {name + DTYPE_SUFFIX: values[:0] for name, values in arrays.items()}


def iter_compressed_chunks(files: Iterable[Path], name: str) -> Iterator[bytes]:
    """Yield the compressed chunk of the array `name` from each of the shard `files`."""
    for file in files:
        with np.load(file) as shard:
            yield shard[name].tobytes()


def read_shard(file: Path) -> Table:
    """Return the arrays in the shard `file`, or an empty dict if it is missing, truncated or corrupt."""
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as shard:
            return dict(shard)
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile):
        return {}
