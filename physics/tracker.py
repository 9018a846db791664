"""The tracker API: load a built-in tracker by name, and compute rows of outputs from rows of inputs."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import BoolArray, FloatArray
from beamtwin.config.arrays import Array
from beamtwin.config.errors import BeamtwinError, format_suggestion
from beamtwin.config.registry import TRACKERS

from .failure_log import RowFailureLog

MIN_PARTICLES = 100
MAX_PARTICLES = 4_000_000
MAX_REASON_LENGTH = 400  # characters

InputViolation = tuple[str, BoolArray, str]
"""An input's name, a mask of the rows in which it is invalid, and a description of the valid values."""

BatchResult = tuple[FloatArray, list[NDArray[Any]]]
"""The scalar outputs [rows, outputs], and [rows, *shape] for each requested array."""


class FailedRunError(Exception):
    """The failure of one row, which is given NaN outputs. Only a tracker with a batch size of 1 may raise it."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            "".join(character if character.isprintable() else " " for character in reason[:MAX_REASON_LENGTH])
        )


@dataclass(frozen=True)
class Tracker:
    """A simulator's variables, input constraints and batch functions."""

    inputs: Mapping[str, float]
    """The reference value of each input."""
    hidden_errors: Mapping[str, float]
    """The rms of each hidden parameter on a realistic machine. All are 0 on the ideal machine."""
    outputs: tuple[str, ...]
    run_batch: Callable[[FloatArray, int, int, int], FloatArray]
    """(table, seed, index of the first row, particle count) -> [rows, outputs]. It should release the GIL.

    The table's columns are the inputs and then the hidden errors, in order.
    """
    particle_count: int = 10_000
    """Particles per row for training data and the virtual machine."""
    precise_particle_count: int = 10_000
    """Particles per row where the accuracy of individual rows matters."""
    positive_inputs: tuple[str, ...] = ()
    non_negative_inputs: tuple[str, ...] = ()
    find_violations: Callable[[Mapping[str, FloatArray]], Iterable[InputViolation]] = lambda inputs: ()
    """Evaluates any further constraints on the inputs."""
    failure_reason: str = ""
    """The reason for which all outputs of a row can be NaN."""
    batch_size: int = 64
    """The maximum rows per call of `run_batch`. A call cannot be interrupted, so it should take milliseconds."""
    extra_outputs: tuple[str, ...] = ()
    """Outputs that tables include even if the config does not list them."""
    build_layout: Callable[[FloatArray], Mapping[str, NDArray[np.generic]]] | None = None
    """Maps one row of the table to named columns that describe its hardware."""
    run_with_arrays: Callable[[FloatArray, int, int, int, Mapping[str, Array]], BatchResult] | None = None
    """Like `run_batch`, but also computes the requested arrays."""
    check_arrays: Callable[[Mapping[str, Array]], object] | None = None
    """Raises for an array that the tracker cannot compute."""
    max_concurrency: int | None = None
    """Set only for an external simulator, which takes one row per run and chooses its own particle count."""
    stop: Callable[[], None] = lambda: None
    """Terminates an external simulator's processes permanently. Thread-safe."""

    def build_table(self, rows: Mapping[str, FloatArray]) -> FloatArray:
        """Validate `rows` and return the table for `run_batch`, with reference values in the absent columns."""
        table = self._fill_table(rows)
        for name, is_invalid, requirement in self._find_all_violations(table):
            if is_invalid.any():
                row = int(is_invalid.argmax())
                value = table[row, self._column_indices[name]]
                raise BeamtwinError(f"input '{name}' is {value:g} in row {row + 1}; it must be {requirement}")
        return table

    def can_track(self, rows: Mapping[str, FloatArray]) -> BoolArray:
        """Return a mask of the `rows` that satisfy all input constraints."""
        table = self._fill_table(rows)
        is_valid = np.ones(len(table), bool)
        for _, is_invalid, _ in self._find_all_violations(table):
            is_valid &= ~is_invalid
        return is_valid

    def _fill_table(self, rows: Mapping[str, FloatArray]) -> FloatArray:
        row_count = np.size(next(iter(rows.values()))) if rows else 1
        table = np.empty((row_count, len(self._column_indices)))
        table[:] = self._reference_row
        for name, column in rows.items():
            if name not in self._column_indices:
                raise BeamtwinError(
                    f"the tracker has no input '{name}'; {format_suggestion(name, self._column_indices)}"
                )
            try:
                values = np.asarray(column, dtype=np.float64)
            except (TypeError, ValueError) as error:
                raise BeamtwinError(f"input '{name}' must hold numbers: {error}") from None
            if values.shape != (row_count,):
                raise BeamtwinError(
                    f"input '{name}' must hold one value for each of {row_count} rows, not shape {values.shape}"
                )
            table[:, self._column_indices[name]] = values
        return table

    def _find_all_violations(self, table: FloatArray) -> Iterator[InputViolation]:
        columns = dict(zip(self._column_indices, table.T, strict=True))
        if not np.isfinite(table).all():
            for name in columns:
                yield name, ~np.isfinite(columns[name]), "a finite number"
        yield from ((name, columns[name] <= 0, "above zero") for name in self.positive_inputs)
        yield from ((name, columns[name] < 0, "zero or more") for name in self.non_negative_inputs)
        yield from self.find_violations(columns)

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        return {name: column for column, name in enumerate([*self.inputs, *self.hidden_errors])}

    @cached_property
    def _reference_row(self) -> FloatArray:
        return np.array([self.inputs.get(name, 0.0) for name in self._column_indices], dtype=np.float64)


def load_tracker(name: str, file: Path | None = None) -> Tracker:
    """Return the registered tracker `name`. Give a `file` if, and only if, the tracker is built from one."""
    if name not in TRACKERS:
        raise BeamtwinError(f"there is no tracker '{name}'; {format_suggestion(name, TRACKERS)}")
    if bool(TRACKERS[name].required_file) != (file is not None):
        raise BeamtwinError(f"the {name} tracker {'takes no file' if file else 'needs a file'}")
    target = resolve_name(TRACKERS[name].target)
    tracker: Tracker = target(Path(file)) if file else target
    return tracker


def track(
    tracker: Tracker,
    rows: Mapping[str, FloatArray],
    seed: int,
    *,
    particles: int | None = None,
    first_row: int = 0,
    workers: int | None = None,
    progress: Callable[[int], None] | None = None,
    arrays: Mapping[str, Array] | None = None,
    failed: Callable[[int, str], None] | None = None,
) -> dict[str, NDArray[Any]]:
    """Return each output, and each of `arrays`, for each of `rows`.

    An absent input takes its reference value and an absent hidden error is 0, so `{}` is one reference row. A row's
    particles depend only on `seed` and the row's index, counted from `first_row`, and not on `workers` (default: every
    usable core). Both callbacks run in the calling thread: `progress` receives the number of newly finished rows, and
    `failed` the index and reason of each failed row, whose outputs are NaN.
    """
    if workers is not None and workers < 1:
        raise BeamtwinError(f"workers must be 1 or more, not {workers}")
    particles = tracker.particle_count if particles is None else particles
    if not MIN_PARTICLES <= particles <= MAX_PARTICLES:
        raise BeamtwinError(f"particles must be from {MIN_PARTICLES} to {MAX_PARTICLES:,}, not {particles}")
    table = tracker.build_table(rows)
    row_count = len(table)
    results = np.empty((len(tracker.outputs), row_count))
    workers = 1 if row_count <= 1 else workers or tracker.max_concurrency or count_usable_cores()
    max_batch_size = 1 if tracker.max_concurrency else tracker.batch_size * tracker.particle_count // particles
    batch_size = max(1, min(max_batch_size, row_count // workers))
    batch_starts = range(0, row_count, batch_size)
    arrays_by_batch: dict[int, list[NDArray[Any]]] = {}
    on_failure = failed or RowFailureLog().add_failure

    def report_batch(start: int, reason: str | None) -> None:
        if reason is not None:
            on_failure(first_row + start, reason)
        if progress:
            progress(min(batch_size, row_count - start))

    def run_batch(start: int) -> tuple[int, str | None]:
        batch = table[start : start + batch_size]
        arguments = batch, int(seed) % 2**64, first_row + start, particles
        try:
            if arrays and tracker.run_with_arrays:
                outputs, arrays_by_batch[start] = tracker.run_with_arrays(*arguments, arrays)
            else:
                outputs = tracker.run_batch(*arguments)
        except FailedRunError as error:
            results[:, start] = np.nan
            arrays_by_batch[start] = [np.full((1, *spec.shape), np.nan) for spec in (arrays or {}).values()]
            return start, str(error)
        results[:, start : start + batch_size] = outputs.T
        return start, None

    if workers == 1:
        for start in batch_starts:
            report_batch(*run_batch(start))
    else:
        pool = ThreadPoolExecutor(workers, thread_name_prefix="tracker")
        try:
            for future in as_completed([pool.submit(run_batch, start) for start in batch_starts]):
                report_batch(*future.result())
        except BaseException:
            tracker.stop()
            raise
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, wait only for the running batches
    stacked = {
        name: np.concatenate([arrays_by_batch[start][index] for start in batch_starts])
        for index, name in enumerate(arrays or ())
    }
    return dict(zip(tracker.outputs, results, strict=True)) | stacked


def count_usable_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
