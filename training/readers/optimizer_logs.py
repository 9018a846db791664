"""Read Xopt dumps, Badger archives and workflow files that nest dumps, without importing anything they name."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from beamtwin.config.array_types import FloatArray
from beamtwin.config.columns import TableColumns
from beamtwin.config.errors import BeamtwinError

from .cell_conversion import format_cell, parse_numbers, sort_row_keys
from .stacked_table import StackedTable, select_tables
from .vocs import Vocs

log = logging.getLogger(__name__)

DUMP_KEY_PATTERN = re.compile(rb"^(generator|vocs|task_handlers):", re.MULTILINE)


class _XoptDump(TableColumns):
    """One dump, whose `data` maps each column to {row: value}. A failed row keeps its inputs and has no outputs."""

    def __init__(self, source: str, dump: Mapping[str, Any]) -> None:
        generator = dump.get("generator")
        self.vocs = dump.get("vocs") or (generator.get("vocs") if isinstance(generator, dict) else None)
        self._data = {name: _index_by_row(source, name, cells) for name, cells in dump["data"].items()}
        rows = set[str]().union(*self._data.values())
        self._row_keys = sort_row_keys(rows)
        super().__init__(source, self._data, len(rows), self._read_numbers, read_cells=self._read_cells)
        self.is_failed = np.zeros(len(rows), bool)
        if "xopt_error" in self._data:
            self.is_failed = self._read_numbers("xopt_error") > 0

    def _read_cells(self, header: str) -> pa.Array:
        return pa.array([format_cell(self._data[header].get(row)) for row in self._row_keys])

    def _read_numbers(self, header: str) -> FloatArray:
        cells = list(map(self._data[header].get, self._row_keys))
        variables = self.vocs.get("variables") if isinstance(self.vocs, dict) else None
        if not (isinstance(variables, dict) and header in variables):
            for index in np.flatnonzero(self.is_failed):
                cells[index] = None
        return parse_numbers(cells, lambda index: f"{self.source}: row {self._row_keys[index]}: column '{header}'")


def _index_by_row(source: str, name: str, cells: Any) -> dict[str, Any]:
    if isinstance(cells, list):
        return {str(row): cell for row, cell in enumerate(cells)}
    if not isinstance(cells, dict):
        raise BeamtwinError(f"{source}: data.{name}: expected a value for each row, as `'0': 1.5`")
    return cells


class OptimizerLog(StackedTable):
    """The concatenated dumps of one file, with each dump as a run."""

    def __init__(self, source: str, dumps: Mapping[str, _XoptDump]) -> None:
        super().__init__(source, dumps)
        self._dumps = dumps
        self.is_failed = np.concatenate([dump.is_failed for dump in dumps.values()])
        if self.is_failed.any():
            log.warning("%s: %d of %d rows failed, and have no results", source, self.is_failed.sum(), self.row_count)

    def merge_vocs_into(self, vocs: Vocs) -> None:
        """Merge the `vocs` section of each dump into `vocs`."""
        for dump in self._dumps.values():
            vocs.merge(dump.source, dump.vocs)


def read_optimizer_log(source: str, run_prefix: str, document: Any, requested_headers: Collection[str]) -> OptimizerLog:
    """Read the dumps in `document` that have any of `requested_headers`, as runs named `run_prefix` plus the step."""
    dumps = {
        run_prefix + step: _XoptDump(source + step, dump)
        for step, dump in _find_dumps(document)
        if isinstance(dump, dict) and isinstance(dump.get("data"), dict) and dump["data"]
    }
    if not dumps:
        raise BeamtwinError(f"{source}: expected an Xopt dump or a Badger archive, with rows under `data`")
    return OptimizerLog(source, {label: dumps[label] for label in select_tables(source, dumps, requested_headers)})


def _find_dumps(document: Any) -> Iterator[tuple[str, Any]]:
    yield "", document
    handlers = document.get("task_handlers") if isinstance(document, dict) else None
    if not isinstance(handlers, dict):
        return
    for step, calls in handlers.items():
        for number, call in enumerate(calls if isinstance(calls, list) else [calls]):
            if isinstance(call, dict):
                yield f"/{step}/{number}", call.get("xopt")
