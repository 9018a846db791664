"""Array-valued columns that may be larger than memory."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.columns import ArrayColumn

MAX_ELEMENTS_PER_READ = 2**22


def compress_chunk(rows: NDArray[Any], chunk_rows: int) -> NDArray[np.uint8]:
    """Pad `rows` to `chunk_rows` rows and compress them, as HDF5's gzip filter stores a chunk."""
    padding = [(0, chunk_rows - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    return np.frombuffer(zlib.compress(np.pad(rows, padding).data, 1), np.uint8)


@dataclass(frozen=True)
class CompressedColumn:
    """A column of chunks from `compress_chunk`, which can be written to HDF5 without recompression."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int
    chunks: Callable[[], Iterator[bytes]]

    def iter_decompressed(self) -> Iterator[bytes]:
        """Yield the decompressed bytes of each chunk in order, without padding."""
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        for start, chunk in zip(range(0, self.shape[0], self.chunk_rows), self.chunks(), strict=True):
            yield zlib.decompress(chunk)[: (self.shape[0] - start) * row_bytes]


class ArrayStack:
    """The array columns of one variable from several files, concatenated lazily."""

    def __init__(self, columns: Sequence[ArrayColumn]) -> None:
        self.columns = list(columns)
        self.shape = columns[0].shape
        # Use float32 unless that loses precision.
        self._dtype = np.result_type(np.float32, *(column.read_rows(slice(0, 0)).dtype for column in columns))

    def read_rows(self, indices: NDArray[np.int64]) -> NDArray[np.floating]:
        """Return the arrays [rows, *shape] at `indices`, which may be unsorted. Nearby rows are read together."""
        result = np.empty((len(indices), *self.shape), self._dtype)
        max_rows_per_read = max(1, MAX_ELEMENTS_PER_READ // math.prod(self.shape))
        start = 0
        for column in self.columns:
            positions = np.flatnonzero((indices >= start) & (indices < start + column.row_count))
            positions = positions[indices[positions].argsort()]
            rows = indices[positions] - start
            is_next_block = np.diff(rows // max_rows_per_read) > 0
            breaks = np.flatnonzero(is_next_block | (np.diff(rows) > max_rows_per_read // 16)) + 1
            for targets, group in zip(np.split(positions, breaks), np.split(rows, breaks), strict=True):
                if len(group):
                    result[targets] = column.read_rows(slice(group[0], group[-1] + 1), group - group[0])
            start += column.row_count
        return result
