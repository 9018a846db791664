"""Read and write HDF5 and NPZ files, which have a named array per column with the row as its first axis."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError

from .array_stack import CompressedColumn

MAX_NPZ_BYTES = 4 * 2**30  # uncompressed; the whole file is loaded
NPZ_READ_ERRORS = (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


class _LazyDataset:
    """An HDF5 dataset that is read on slicing, so corruption may be detected long after the file was opened."""

    def __init__(self, path: Path, dataset: Any) -> None:
        self._path = path
        self._dataset = dataset
        self.shape = dataset.shape
        self.dtype = dataset.dtype

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: slice) -> Any:
        try:
            return self._dataset[rows]
        except OSError as error:
            raise BeamtwinError(f"{self._path}: damaged HDF5 file ({error})") from error


def read_hdf5(path: Path, content: Path | io.BytesIO) -> TableColumns:
    """Return the top-level datasets of `content` as a lazily read table. `path` names it in messages."""
    import h5py

    try:
        items = h5py.File(content, locking=False).items()
        datasets = {name: _LazyDataset(path, item) for name, item in items if isinstance(item, h5py.Dataset)}
    except (OSError, RuntimeError, KeyError) as error:
        raise BeamtwinError(f"{path}: damaged HDF5 file ({error})") from error
    return _build_table(path, datasets)


def read_npz(path: Path, content: bytes) -> TableColumns:
    """Return the arrays of the NPZ `content` as a table. `path` names it in messages."""
    try:
        members = zipfile.ZipFile(io.BytesIO(content)).infolist()
        with np.lib.npyio.NpzFile(io.BytesIO(content)) as archive:
            if not all(member.filename.endswith(".npy") for member in members):
                raise BeamtwinError(f"{path}: unsupported format; expected CSV, Excel (.xlsx), Parquet, HDF5 or NPZ")
            if sum(member.file_size for member in members) > MAX_NPZ_BYTES:
                raise BeamtwinError(f"{path}: uncompressed size exceeds {MAX_NPZ_BYTES // 2**30} GiB; save it as HDF5")
            return _build_table(path, dict(archive))
    except NPZ_READ_ERRORS as error:
        raise BeamtwinError(f"{path}: not readable as an NPZ file of numbers ({error})") from error


def _build_table(path: Path, items: Mapping[str, Any]) -> TableColumns:
    """Build a table of the numeric `items`. One of another length, such as bin edges, is an error only if used."""
    numeric = {name: item for name, item in items.items() if item.shape and item.dtype.kind in "fiub"}
    if not numeric:
        raise BeamtwinError(f"{path}: expected a top-level array of numbers for each column")
    arrays = {name: item for name, item in numeric.items() if len(item.shape) > 1}
    ((row_count, _),) = Counter(map(len, numeric.values())).most_common(1)

    def read_column(name: str) -> FloatArray:
        return np.asarray(numeric[name][:], np.float64)

    return TableColumns(str(path), numeric, row_count, read_column, arrays)


def write_hdf5(table: Mapping[str, NDArray[Any] | CompressedColumn], path: Path) -> None:
    """Write `table` to the HDF5 file `path`. Compressed columns are copied chunk by chunk."""
    import h5py

    with h5py.File(path, "w", track_order=True) as hdf5_file:
        for name, column in table.items():
            if not isinstance(column, CompressedColumn):
                hdf5_file.create_dataset(name, data=column, compression="gzip" if column.ndim > 1 else None)
                continue
            chunk_shape = (column.chunk_rows, *column.shape[1:])
            max_shape = (None, *column.shape[1:])
            dataset = hdf5_file.create_dataset(
                name, column.shape, column.dtype, chunks=chunk_shape, maxshape=max_shape, compression="gzip"
            )
            for index, content in enumerate(column.chunks()):
                dataset.id.write_direct_chunk((index * column.chunk_rows, *[0] * (len(chunk_shape) - 1)), content)


def write_npz(table: Mapping[str, NDArray[Any] | CompressedColumn], path: Path) -> None:
    """Write `table` to the NPZ file `path`. Compressed columns are streamed."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, column in table.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(column, CompressedColumn):
                    header = {"descr": column.dtype.str, "fortran_order": False, "shape": column.shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    member.writelines(column.iter_decompressed())
                else:
                    np.lib.format.write_array(member, column)
