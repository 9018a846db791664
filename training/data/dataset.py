"""Datasets loaded from data files, in the units of the config's variables."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import BoolArray, FloatArray
from beamtwin.config.arrays import Array
from beamtwin.config.columns import TableColumns, list_candidate_headers, stack_columns
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.registry import FEATURES
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input, Output
from beamtwin.storage.manifest import DataFile, ModelArray, ModelInput, ModelOutput
from beamtwin.training.importing.file_source import extract_settled_rows, read_files
from beamtwin.training.importing.plan import ImportPlan, build_plan_from_config, build_plan_from_model
from beamtwin.training.readers.array_stack import ArrayStack
from beamtwin.training.readers.optimizer_logs import OptimizerLog
from beamtwin.training.readers.origins import ORIGIN_DTYPE, read_origins
from beamtwin.training.readers.series import TimeSeriesTable

__all__ = ["ORIGIN_DTYPE", "Dataset", "load_dataset", "load_training_data"]

log = logging.getLogger(__name__)

ArraySpecs = Mapping[str, Array | ModelArray]


@dataclass(frozen=True)
class Dataset:
    """Scalar `inputs` [rows, inputs], which are finite, and `outputs` [rows, outputs], with NaN where missing.

    Array variables remain in their files until `read_arrays` is called.
    """

    inputs: FloatArray
    outputs: FloatArray
    files: tuple[DataFile, ...]
    auxiliary: FloatArray | None = None  # [rows, columns] that the config's `features` request; NaN where missing
    arrays: Mapping[str, ArrayStack] = field(default_factory=dict)
    array_indices: NDArray[np.int64] | None = None  # each row's index in `arrays`
    origins: NDArray[np.void] | None = None  # `ORIGIN_DTYPE` [rows], if requested
    is_optimizer_log: bool = False  # whether every file is an Xopt or Badger file

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: BoolArray | NDArray[np.int64] | slice) -> Dataset:
        return replace(
            self,
            inputs=self.inputs[rows],
            outputs=self.outputs[rows],
            auxiliary=None if self.auxiliary is None else self.auxiliary[rows],
            array_indices=None if self.array_indices is None else self.array_indices[rows],
            origins=None if self.origins is None else self.origins[rows],
        )

    def read_arrays(self, names: Iterable[str]) -> dict[str, NDArray[np.floating]]:
        """Read the array variables `names` from their files, each as [rows, *shape]."""
        indices = np.arange(len(self)) if self.array_indices is None else self.array_indices
        return {name: self.arrays[name].read_rows(indices) for name in names}


def load_training_data(files: Sequence[Path], config: Config, *, with_origins: bool = False) -> Dataset:
    """Load the inputs and predicted outputs of `config` from `files`, with row origins if `with_origins`."""
    return load_dataset(
        files,
        config.inputs,
        config.predicted_outputs,
        config.array_inputs,
        config.array_outputs,
        plan=replace(build_plan_from_config(config), outputs=config.predicted_outputs),
        auxiliary_columns=FEATURES[config.features].auxiliary_columns if config.features else (),
        with_origins=with_origins,
    )


def load_dataset(
    files: Sequence[Path],
    inputs: Mapping[str, Input | ModelInput],
    outputs: Mapping[str, Output | ModelOutput],
    array_inputs: ArraySpecs,
    array_outputs: ArraySpecs,
    *,
    plan: ImportPlan | None = None,
    auxiliary_columns: Sequence[Sequence[str]] = (),
    with_origins: bool = False,
) -> Dataset:
    """Load and concatenate the valid rows of `files`. An array output is included only if every file has it.

    Time series are aligned by `plan`, or by PV names if it is None. `auxiliary_columns` gives the alternative
    headers of each column of `Dataset.auxiliary`. `with_origins` also loads the row origins.
    """
    datasets = []
    lengths = []
    row_counts = dict[int, int]()
    for file_indices, contents in read_files(files, list_candidate_headers({**inputs, **outputs})):
        table = (
            extract_settled_rows(contents, plan or build_plan_from_model(inputs, outputs))
            if isinstance(contents, TimeSeriesTable)
            else contents
        )
        dataset, is_valid = _load_table(table, inputs, outputs, array_inputs, array_outputs)
        origins = read_origins(table, {**inputs, **outputs}, file_indices[0]) if with_origins else None
        auxiliary = _read_auxiliary_columns(table, auxiliary_columns) if auxiliary_columns else None
        datasets.append(replace(dataset, auxiliary=auxiliary, origins=origins)[is_valid])
        lengths.append(table.row_count)
        row_counts |= dict.fromkeys(file_indices, table.row_count)
    starts = accumulate(lengths, initial=0)
    return Dataset(
        np.concatenate([dataset.inputs for dataset in datasets]),
        np.concatenate([dataset.outputs for dataset in datasets]),
        tuple(_describe_file(file, row_counts[index]) for index, file in enumerate(files)),
        _concatenate_optional([dataset.auxiliary for dataset in datasets]),
        {
            name: ArrayStack([column for dataset in datasets for column in dataset.arrays[name].columns])
            for name in datasets[0].arrays
            if all(name in dataset.arrays for dataset in datasets)
        },
        np.concatenate(
            [start + np.asarray(dataset.array_indices) for start, dataset in zip(starts, datasets, strict=False)]
        ),
        _concatenate_optional([dataset.origins for dataset in datasets]),
        all(dataset.is_optimizer_log for dataset in datasets),
    )


def _concatenate_optional[Scalar: np.generic](arrays: Sequence[NDArray[Scalar] | None]) -> NDArray[Scalar] | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None


def _read_auxiliary_columns(table: TableColumns, columns: Sequence[Sequence[str]]) -> FloatArray:
    headers = [next(filter(None, map(table.find_header, alternatives)), None) for alternatives in columns]
    return stack_columns([table.read_numbers(header) if header else np.nan for header in headers], table.row_count)


def _describe_file(file: Path, row_count: int) -> DataFile:
    with file.open("rb") as stream:
        return DataFile(name=file.name, sha256=hashlib.file_digest(stream, "sha256").hexdigest(), rows=row_count)


def _load_table(
    table: TableColumns,
    inputs: Mapping[str, Input | ModelInput],
    outputs: Mapping[str, Output | ModelOutput],
    array_inputs: ArraySpecs,
    array_outputs: ArraySpecs,
) -> tuple[Dataset, BoolArray]:
    """Return all rows of `table` as a dataset, and a mask of those with every input and at least one output."""
    file = table.source
    input_columns = table.read_recorded_inputs(inputs)
    output_columns = {name: table.read_values(name, spec) for name, spec in outputs.items()}
    arrays = {name: table.require_array(name, spec, spec.shape) for name, spec in array_inputs.items()}
    arrays |= {
        name: array_column
        for name, spec in array_outputs.items()
        if (array_column := table.find_array(name, spec, spec.shape))
    }
    expected = {**outputs, **array_outputs}
    if missing := [name for name in expected if output_columns.get(name) is None and name not in arrays]:
        if len(missing) == len(expected):
            raise table.make_missing_error(missing[0], expected[missing[0]])
        log.warning("%s: no column for %s", file, ", ".join(missing))
    input_rows, output_rows = (
        stack_columns([np.nan if values is None else values for values in columns.values()], table.row_count)
        for columns in (input_columns, output_columns)
    )
    output_rows[~np.isfinite(output_rows)] = np.nan
    has_output = np.isfinite(output_rows).any(axis=1) | (len(arrays) > len(array_inputs))
    is_valid = np.asarray(np.isfinite(input_rows).all(axis=1) & has_output)
    if not is_valid.any():
        raise BeamtwinError(f"{file}: no row has every input and at least one output")
    if not is_valid.all():
        log.warning(
            "%s: dropped %d of %d rows that lack an input or all outputs",
            file,
            (~is_valid).sum(),
            table.row_count,
        )
    stacks = {name: ArrayStack([column]) for name, column in arrays.items()}
    dataset = Dataset(input_rows, output_rows, (), arrays=stacks, array_indices=np.arange(table.row_count))
    return replace(dataset, is_optimizer_log=isinstance(table, OptimizerLog)), is_valid
