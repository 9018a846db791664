"""Adapt an external simulator, an installed function or a command, to the tracker API."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.arrays import Array
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.ranges import compute_initial_values
from beamtwin.config.schema import Config, TrackerChoice
from beamtwin.physics.tracker import BatchResult, FailedRunError, Tracker, count_usable_cores

from .function_server import INPUTS_FILE, OUTPUTS_FILE
from .simulator_files import SimulatorFiles
from .simulator_process import SimulatorProcess

MAX_OUTPUT_BYTES = 256_000_000


def create_external_tracker(config: Config, tracker_config: TrackerChoice, files: SimulatorFiles) -> Tracker:
    """Return a tracker that runs the simulator of `tracker_config`, with the inputs and outputs of `config`."""
    inputs = compute_initial_values(config.inputs) | {name: sum(bounds) / 2 for name, bounds in config.unseen.items()}
    pool = _ProcessPool(tracker_config)

    def run_row(
        table: FloatArray, seed: int, row: int, particle_count: int, arrays: Mapping[str, Array]
    ) -> BatchResult:
        [values] = table.tolist()
        shapes = dict.fromkeys(config.outputs, ()) | {name: spec.shape for name, spec in arrays.items()}
        row_inputs = dict(zip(inputs, values, strict=True))
        with pool.acquire_process() as process:
            content = _run_simulator(process, files, row_inputs, _derive_row_seed(seed, row), shapes)
        outputs = parse_outputs(content, shapes, optional_names=config.outputs.keys() - config.predicted_outputs.keys())
        return np.array([[outputs[name] for name in config.outputs]]), [outputs[name][None] for name in arrays]

    return Tracker(
        inputs,
        {},
        tuple(config.outputs),
        lambda table, seed, row, particle_count: run_row(table, seed, row, particle_count, {})[0],
        batch_size=1,
        run_with_arrays=run_row,
        check_arrays=lambda arrays: None,
        max_concurrency=tracker_config.at_once or max(1, count_usable_cores() // tracker_config.threads),
        stop=pool.stop,
    )


def _derive_row_seed(seed: int, row: int) -> int:
    """Return a seed from 1 to 2**31 - 1, a range that any random number generator accepts."""
    return int(np.random.SeedSequence([seed, row]).generate_state(1)[0]) % (2**31 - 1) + 1


def _run_simulator(
    process: SimulatorProcess,
    files: SimulatorFiles,
    inputs: Mapping[str, float],
    seed: int,
    output_names: Collection[str],
) -> bytes:
    process.reset_scratch()
    files.copy_to(process.scratch_directory)
    (process.scratch_directory / INPUTS_FILE).write_text(json.dumps(inputs, indent=1))
    if files.command:
        process.run_command(files.command, seed)
    else:
        if not process.is_reusable:
            process.load_function()
        process.call_function(seed, output_names)
    if not (outputs_path := process.scratch_directory / OUTPUTS_FILE).is_file():
        raise FailedRunError(f"the simulator wrote no {OUTPUTS_FILE} in its working directory{process.read_log_tail()}")
    if outputs_path.stat().st_size > MAX_OUTPUT_BYTES:
        raise FailedRunError(f"{OUTPUTS_FILE} is larger than {MAX_OUTPUT_BYTES:,} bytes")
    return outputs_path.read_bytes()


def parse_outputs(
    content: bytes, shapes: Mapping[str, tuple[int, ...]], optional_names: set[str]
) -> dict[str, FloatArray]:
    """Parse the JSON `content` into arrays of `shapes`. The outputs in `optional_names` may be absent.

    NaN and null denote a missing value, such as the size of a lost beam.
    """
    try:
        document = json.loads(content, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise FailedRunError(f"{OUTPUTS_FILE} is not JSON ({error})") from None
    if not isinstance(document, dict):
        raise FailedRunError(f'{OUTPUTS_FILE} must hold one object, as {{"{next(iter(shapes))}": 1.5}}')
    for name in shapes:
        if name not in document and name not in optional_names:
            raise FailedRunError(f"output '{name}' is missing; received: {', '.join(document) or 'nothing'}")
    outputs = {name: _parse_output_value(name, document.get(name), shape) for name, shape in shapes.items()}
    if all(np.isnan(values).all() for values in outputs.values()):
        raise FailedRunError("every output is NaN or null")
    return outputs


def _parse_output_value(name: str, raw_value: Any, shape: tuple[int, ...]) -> FloatArray:
    if raw_value is None:
        return np.full(shape, np.nan)
    expected = f"finite numbers of shape {list(shape)}" if shape else "one finite number"
    try:
        values = np.asarray(raw_value)
        if values.dtype.kind in "fb" and values.shape in (shape, (np.prod(shape),)) and not np.isinf(values).any():
            return values.astype(np.float64).reshape(shape)
    except ValueError:  # ragged nested lists
        pass
    raise FailedRunError(f"'{name}' is {raw_value!r:.60}, and must be {expected}")


class _ProcessPool:
    """Reuse a function's process for later rows, since imports and compilation can be slow."""

    def __init__(self, tracker_config: TrackerChoice) -> None:
        self._tracker_config = tracker_config
        self._lock = threading.Lock()
        self._idle: list[SimulatorProcess] = []
        self._busy: set[SimulatorProcess] = set()
        self._finalizer = weakref.finalize(self, _close_processes, self._idle)

    @contextmanager
    def acquire_process(self) -> Iterator[SimulatorProcess]:
        with self._lock:
            if not self._finalizer.alive:
                raise BeamtwinError("the simulator was stopped")
            while self._idle and not self._idle[-1].is_reusable:
                self._idle.pop().close()
            process = self._idle.pop() if self._idle else SimulatorProcess(self._tracker_config)
            self._busy.add(process)
        try:
            yield process
        finally:
            with self._lock:
                self._busy.remove(process)
                is_reusable = self._finalizer.alive and process.is_reusable
                if is_reusable:
                    self._idle.append(process)
            if not is_reusable:
                process.close()

    def stop(self) -> None:
        with self._lock:
            for process in self._busy:
                process.interrupt()
            self._finalizer()


def _close_processes(processes: list[SimulatorProcess]) -> None:
    for process in processes:
        process.interrupt()
    for process in processes:
        process.close()
