"""Read data files as row batches. Time series from all files are aligned together, as each may hold one PV."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from beamtwin.config.columns import TableColumns, list_candidate_headers
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.variables import Measured
from beamtwin.training.readers.optimizer_logs import OptimizerLog
from beamtwin.training.readers.origins import read_origins
from beamtwin.training.readers.series import SampleSeries, TimeSeriesTable
from beamtwin.training.readers.table_reader import read_table

from .alignment import align_streams
from .output_table import ImportSummary, RowBatch, convert_to_arrow, format_no_rows_error
from .plan import ImportPlan

log = logging.getLogger(__name__)


def read_files(files: Sequence[Path], requested_headers: Collection[str]) -> Iterator[tuple[list[int], TableColumns]]:
    """Yield (indices in `files`, table) for each table. All time series are merged into one table, which comes last."""
    name_counts = Counter(file.name for file in files)
    series_tables = {}
    for index, file in enumerate(files):
        table = read_table(file, requested_headers, str(file) if name_counts[file.name] > 1 else None)
        if isinstance(table, TimeSeriesTable):
            series_tables[index] = table
        else:
            yield [index], table
    if len(series_tables) == 1:
        yield list(series_tables), series_tables[min(series_tables)]
    elif series_tables:
        source = f"{files[min(series_tables)]} and {len(series_tables) - 1} more"
        pv_series = [pair for series_table in series_tables.values() for pair in series_table.series.items()]
        times = [series_table.times for series_table in series_tables.values()]
        yield list(series_tables), TimeSeriesTable(source, pv_series, times)


def read_file_batches(files: Sequence[Path], plan: ImportPlan) -> Iterator[RowBatch]:
    """Yield the rows of `files` for the variables of `plan`."""
    for _, table in read_files(files, list_candidate_headers(plan.variables)):
        if isinstance(table, TimeSeriesTable):
            yield from _align_table(table, plan)
        else:
            yield _convert_table(table, plan)


def _align_table(table: TimeSeriesTable, plan: ImportPlan) -> Iterator[RowBatch]:
    plan, series = _resolve_plan(table, plan)
    return align_streams(
        plan, {pv: iter([pv_series]) for pv, pv_series in series.items()}, data_end=table.times.max(initial=0)
    )


def _resolve_plan(table: TimeSeriesTable, plan: ImportPlan) -> tuple[ImportPlan, dict[str, SampleSeries]]:
    """Restrict `plan` to the PVs in `table`. A variable without its PVs is looked up by column or name instead."""
    headers = {pv: table.find_header(pv) or table.find_header(pv.removeprefix("pva://")) for pv in plan.pvs}
    series = {pv: table.series[header] for pv, header in headers.items() if header in table.series}
    if missing_pvs := ", ".join(dict.fromkeys(pv for pv in plan.condition_pvs if pv not in series)):
        log.warning("%s: has no %s, so its condition is not applied", table.source, missing_pvs)
    if missing_pvs := ", ".join(pv for pv in plan.context if pv not in series):
        context_pvs = ", ".join(plan.context)
        log.warning("%s: has no %s, so the whole context (%s) is dropped", table.source, missing_pvs, context_pvs)

    def add_fallback_series(name: str) -> str | None:
        if not (location := table.find_column(name, plan.variables[name])) or location[0] not in table.series:
            return None
        header, column = location
        key = header if header not in series else f"{header} ({name})"
        raw_series = table.series[header]
        series[key] = replace(raw_series, values=raw_series.values * column.scale + column.offset)
        return str(key)

    resolved = plan.exclude_pvs(headers.keys() - series.keys())
    inputs = dict(resolved.inputs)
    outputs = dict(resolved.outputs)
    for name, spec in resolved.inputs.items():
        if not spec.pvs and (pv := add_fallback_series(name)):
            inputs[name] = spec.model_copy(update={"readback": pv})
        elif not spec.pvs and (plan.inputs[name].pvs or spec.default is None):
            raise table.make_missing_error(name, plan.inputs[name])
    for name, output in resolved.outputs.items():
        if not (output.measured and set(output.measured.sources) <= series.keys()):
            pv = add_fallback_series(name)
            measured = Measured.model_construct(pv=pv) if pv else None
            outputs[name] = output.model_copy(update={"measured": measured})
    resolved = replace(resolved, inputs=inputs, outputs=outputs)
    source_names = {name: " and ".join(spec.sources) for name, spec in plan.measured.items()}
    missing_outputs = ", ".join(source_names.get(name, name) for name in outputs if name not in resolved.measured)
    if not resolved.measured:
        raise BeamtwinError(
            f"{table.source}: has no output (looked for {missing_outputs}); it has {', '.join(table.series)}"
        )
    if missing_outputs:
        log.warning("%s: has no %s", table.source, missing_outputs)
    return resolved, series


def extract_settled_rows(table: TimeSeriesTable, plan: ImportPlan) -> TableColumns:
    """Return the aligned, settled rows of `table`, as `import` would write them."""
    batches = list(_align_table(table, plan))
    summary = ImportSummary()
    for batch in batches:
        summary.add_batch(batch)
    if not summary.kept_rows:
        raise BeamtwinError(f"{table.source}: {format_no_rows_error(summary)}")
    log.info("%s: %s", table.source, summary)
    rows = pa.concat_tables(convert_to_arrow(batch, plan.variables) for batch in batches)
    settled = TableColumns(
        table.source, rows.column_names, len(rows), lambda name: np.asarray(rows[name]), read_cells=rows.column
    )
    settled.in_pv_units = True
    return settled


def _convert_table(table: TableColumns, plan: ImportPlan) -> RowBatch:
    """Convert `table`, whose rows are already aligned, to a batch without its failed or incomplete rows."""
    settings = table.read_recorded_inputs(plan.inputs)
    results = {
        name: output_values
        for name, spec in plan.outputs.items()
        if (output_values := table.read_values(name, spec)) is not None
    }
    if not results:
        raise table.make_missing_error(*next(iter(plan.outputs.items())))
    columns = {name: np.broadcast_to(values, table.row_count) for name, values in (settings | results).items()}
    columns = {name: np.where(np.isfinite(values), values, np.nan) for name, values in columns.items()}
    drop_masks = {}
    if isinstance(table, OptimizerLog):
        drop_masks["failed: the optimiser marks it with xopt_error"] = table.is_failed
    drop_masks |= {f"invalid: {name} has no value": np.isnan(columns[name]) for name in settings}
    drop_masks["invalid: no output has a value"] = np.asarray(np.isnan([columns[name] for name in results]).all(axis=0))
    is_kept = np.ones(table.row_count, bool)
    dropped = Counter[str]()
    for reason, mask in drop_masks.items():
        dropped[reason] = int((mask & is_kept).sum())
        is_kept &= ~mask
    origins = read_origins(table, plan.variables)[is_kept]
    columns = {name: values[is_kept] for name, values in columns.items()}
    return RowBatch(origins["time"], origins["run"], origins["context"], columns, +dropped)
