"""Generation of training data with a machine's tracker."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import qmc

from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import Array, check_array_memory
from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError, format_suggestion
from beamtwin.config.ranges import InputRanges
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input
from beamtwin.physics.configured_tracker import TrackerBundle, load_configured_tracker
from beamtwin.physics.failure_log import RowFailureLog
from beamtwin.physics.tracker import Tracker, track
from beamtwin.training.readers.array_stack import CompressedColumn

from .parallel_job import ProgressCallback
from .shards import (
    DTYPE_SUFFIX,
    FAILURE_KEY,
    SCALARS_KEY,
    SHARD_SUFFIX,
    Shard,
    Table,
    TrackingJob,
    iter_compressed_chunks,
    read_shard,
)
from .task_runner import WorkerOptions, run_tasks

log = logging.getLogger(__name__)

BATCHES_PER_SHARD = 256  # a few seconds of tracking
MAX_SHARD_ELEMENTS = 2**24


def _list_hidden_inputs(config: Config) -> list[str]:
    """Return the names of the tracker's inputs and errors that are not inputs of `config`."""
    tracker = load_configured_tracker(config)
    return [name for name in (*tracker.inputs, *tracker.hidden_errors) if name not in config.inputs]


def _get_sampled_inputs(config: Config) -> dict[str, Input]:
    return config.inputs | {name: Input.model_construct(range=bounds) for name, bounds in config.unseen.items()}


def read_tracker_inputs(config: Config, table: TableColumns) -> Table:
    """Return the columns to track: the inputs and `unseen` inputs of `config`, and other tracker inputs in `table`."""
    reference = load_configured_tracker(config).inputs
    defaults = {name: spec.default for name, spec in config.inputs.items()}
    columns = table.read_inputs(
        _get_sampled_inputs(config), defaults | {name: reference.get(name, 0.0) for name in config.unseen}
    )
    columns |= {
        name: table.read_numbers(header) for name in _list_hidden_inputs(config) if (header := table.find_header(name))
    }
    return {name: np.full(table.row_count, values) for name, values in columns.items()}


def fix_unseen_inputs(config: Config, values: Mapping[str, float]) -> Config:
    """Return a copy of `config` in which each tracker input in `values` is `unseen` and fixed at its value."""
    hidden_inputs = _list_hidden_inputs(config)
    for name in values:
        if name not in hidden_inputs:
            is_input = name in config.inputs
            hint = (
                "it is a model input, sampled from its `range`" if is_input else format_suggestion(name, hidden_inputs)
            )
            raise BeamtwinError(f"--hold: '{name}' is not an unseen input of the tracker; {hint}")
    fixed_ranges = {name: (value, value) for name, value in values.items()}
    return config.model_copy(update={"unseen": config.unseen | fixed_ranges})


def sample_inputs(config: Config, row_count: int, seed: int) -> Table:
    """Return `row_count` scrambled Sobol samples of the inputs and `unseen` inputs of `config`.

    Sobol points cover the ranges more evenly than random points do.
    """
    specs = _get_sampled_inputs(config)
    unit_points = qmc.Sobol(len(specs), rng=seed).random_base2(math.ceil(math.log2(row_count)))[:row_count]
    return dict(zip(specs, InputRanges(specs).map_from_unit_cube(np.asfortranarray(unit_points)).T, strict=True))


def list_scalar_outputs(config: Config, tracker: Tracker) -> list[str]:
    """Return the names of the scalar output columns that `tracker` produces for `config`."""
    return list(dict.fromkeys([*config.outputs, *tracker.extra_outputs]))


def simulate_rows(
    config: Config,
    inputs: Mapping[str, FloatArray],
    seed: int,
    progress: ProgressCallback | None = None,
    particles: int | None = None,
    with_arrays: bool = False,
) -> Table:
    """Track `inputs`, and return them with the outputs of `config`, including its arrays if `with_arrays`."""
    tracker = load_configured_tracker(config)
    arrays = config.arrays if with_arrays else {}
    row_count = max(map(len, inputs.values()), default=1)
    failures = RowFailureLog()
    check_array_memory(row_count, arrays.values())
    results = track(
        tracker,
        inputs,
        seed,
        particles=_validate_particles(tracker, particles) or tracker.precise_particle_count,
        progress=progress,
        arrays=arrays,
        failed=failures.add_failure,
    )
    failures.report_summary(row_count)
    outputs = {name: results[name] for name in list_scalar_outputs(config, tracker)}
    return _merge_columns(tracker, inputs, outputs) | {name: results[name] for name in arrays}


def _merge_columns(tracker: Tracker, inputs: Mapping[str, FloatArray], outputs: Table) -> Table:
    if tracker.failure_reason and len(empty_rows := np.flatnonzero(np.isnan(list(outputs.values())).all(axis=0))):
        log.warning(
            "%d rows have no outputs (the first is row %d): %s",
            len(empty_rows),
            empty_rows[0] + 1,
            tracker.failure_reason,
        )
    return {**inputs, **outputs}


@contextmanager
def generate_table(
    config: Config,
    row_count: int,
    seed: int,
    particles: int | None,
    shard_directory: Path,
    progress: ProgressCallback,
    scheduler: str | None = None,
) -> Iterator[dict[str, NDArray[Any] | CompressedColumn]]:
    """Yield a table of `row_count` tracked Sobol samples, computed locally or on the Dask `scheduler`.

    Completed shards are kept in `shard_directory` until the `with` block succeeds, so that the same call can resume.
    Arrays remain compressed in the shards, and can be read only inside the block.
    """
    bundle = TrackerBundle(config)
    tracker = bundle.create_tracker(config.cell_table)
    inputs = sample_inputs(config, row_count, seed)
    names = list_scalar_outputs(config, tracker)
    arrays = config.arrays
    shard_rows = _choose_shard_rows(tracker, arrays)
    _check_trackable(config, tracker, inputs)
    particles = _validate_particles(tracker, particles) or tracker.particle_count
    run_key = repr((bundle.compute_fingerprint(), list(inputs), names, arrays, seed, particles)).encode()
    outputs = np.empty((len(names), row_count))
    failures = RowFailureLog()

    def iter_shards() -> Iterator[Shard]:
        for start in range(0, row_count, shard_rows):
            rows = {name: column[start : start + shard_rows] for name, column in inputs.items()}
            # The file name hashes everything that determines the results, so another run never reuses the shard.
            digest = hashlib.sha256(run_key + np.array(list(rows.values())).tobytes()).hexdigest()[:24]
            yield Shard(start, rows, shard_directory / f"{start}-{digest}{SHARD_SUFFIX}")

    is_resumed = np.zeros(row_count, bool)
    for shard in iter_shards() if shard_directory.is_dir() else ():
        if (shard_data := read_shard(shard.file)) and FAILURE_KEY not in shard_data:  # failed rows are retried
            outputs[:, shard.start : shard.start + shard_rows] = shard_data[SCALARS_KEY]
            is_resumed[shard.start : shard.start + shard_rows] = True
    if is_resumed.any():
        log.info("Resumed: %d rows were already tracked.", is_resumed.sum())
        progress(is_resumed.sum())

    def store_shard(shard: Shard, shard_data: Table) -> None:
        outputs[:, shard.start : shard.start + shard_rows] = shard_data[SCALARS_KEY]
        if FAILURE_KEY in shard_data:
            failures.add_failure(shard.start, shard_data[FAILURE_KEY].item())
        if arrays or FAILURE_KEY not in shard_data:
            shard_directory.mkdir(exist_ok=True)
            np.savez(shard.file, **shard_data)  # type: ignore[arg-type]

    run_tasks(
        TrackingJob(bundle, names, seed, particles, shard_rows),
        ((shard, min(shard_rows, row_count - shard.start)) for shard in iter_shards() if not is_resumed[shard.start]),
        store_shard,
        progress,
        WorkerOptions(scheduler, local_count=tracker.max_concurrency or 1, max_pending=bundle.tracker_config.at_once),
    )
    failures.report_summary(row_count)
    files = [shard.file for shard in iter_shards()] if arrays else []
    first_shard = read_shard(files[0]) if arrays else {}
    stacks = {
        name: CompressedColumn(
            (row_count, *spec.shape),
            first_shard[name + DTYPE_SUFFIX].dtype,
            shard_rows,
            partial(iter_compressed_chunks, files, name),
        )
        for name, spec in arrays.items()
    }
    yield {**_merge_columns(tracker, inputs, dict(zip(names, outputs, strict=True))), **stacks}
    for file in shard_directory.glob(f"*{SHARD_SUFFIX}"):
        file.unlink(missing_ok=True)
    with suppress(OSError):  # the directory contains other files
        shard_directory.rmdir()


def _validate_particles(tracker: Tracker, particles: int | None) -> int | None:
    if particles and tracker.max_concurrency:
        raise BeamtwinError("--particles: an external simulator sets its own particle count; omit this option")
    return particles


def _choose_shard_rows(tracker: Tracker, arrays: Mapping[str, Array]) -> int:
    """Return the rows per shard. With arrays, a shard is also the chunk that a reader decompresses at once."""
    if tracker.max_concurrency:  # an external simulator may take an hour per row
        return 1
    if arrays:
        return max(1, min(256, MAX_SHARD_ELEMENTS // sum(spec.size for spec in arrays.values())))
    return tracker.batch_size * BATCHES_PER_SHARD


def _check_trackable(config: Config, tracker: Tracker, inputs: Table) -> None:
    if not (is_trackable := tracker.can_track(inputs)).all():
        try:
            tracker.build_table({name: column[~is_trackable] for name, column in inputs.items()})
        except BeamtwinError as error:
            error_message = str(error).replace("in row 1", "in a sample")
            raise BeamtwinError(
                f"{config.file}: the input ranges exceed the tracker's: {error_message}; narrow them"
            ) from error
