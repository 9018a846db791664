"""Row batches, the summary of kept and dropped rows, and the Parquet writer of `import`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.osutil.atomic_write import stage_output
from beamtwin.storage.format_versions import FORMAT_VERSIONS
from beamtwin.training.readers.parquet import IMPORT_FORMAT_KEY, PV_UNITS_MARKER, check_import_format

ROW_GROUP_SIZE = 1 << 17


class RowBatch(NamedTuple):
    """Consecutive rows of a source. `run` and `context` are each one string, or one string per row."""

    times: FloatArray  # Unix s, or NaN
    run: Any
    context: Any
    columns: Mapping[str, FloatArray]  # by variable, in PV units; an absent variable has missing values
    dropped_rows: Mapping[str, int] = {}  # counts by reason
    dropped_readings: int = 0  # within the kept rows


@dataclass
class ImportSummary:
    """Counts of kept rows, of dropped rows by reason, and of dropped readings."""

    kept_rows: int = 0
    dropped_rows: Counter[str] = field(default_factory=Counter)
    dropped_readings: int = 0

    def add_batch(self, batch: RowBatch) -> None:
        """Add the counts of `batch`."""
        self.kept_rows += len(batch.times)
        self.dropped_rows.update(batch.dropped_rows)
        self.dropped_readings += batch.dropped_readings

    def __str__(self) -> str:
        lines = [f"Kept {self.kept_rows} of {self.kept_rows + self.dropped_rows.total()} rows."]
        if self.dropped_rows:
            lines[0] += " Dropped:"
        reasons = sorted(self.dropped_rows.items(), key=lambda item: (-item[1], item[0]))
        lines += [f"{count:>10}  {reason}" for reason, count in reasons]
        if self.dropped_readings:
            lines.append(f"Within the kept rows, {self.dropped_readings} more readings were dropped.")
        return "\n".join(lines)


def convert_to_arrow(batch: RowBatch, variables: Collection[str]) -> pa.Table:
    """Convert `batch` to an Arrow table. One of `variables` named `time`, `run` or `context` keeps that name."""
    row_count = len(batch.times)
    variable_names = {name.lower() for name in variables}
    microseconds = pa.array(np.round(batch.times * 1e6), from_pandas=True).cast(pa.int64())
    origins = {"timestamp" if "time" in variable_names else "time": microseconds.cast(pa.timestamp("us", "UTC"))}
    for name, label in (("run", batch.run), ("context", batch.context)):
        origins[name] = pa.repeat(label, row_count) if isinstance(label, str) else pa.array(label, pa.string())
    missing_values = np.full(row_count, np.nan)
    return pa.table(
        {name: cells for name, cells in origins.items() if name not in variable_names}
        | {
            name: pa.array(batch.columns.get(name, missing_values), pa.float64(), from_pandas=True)
            for name in variables
        }
    )


def check_output_path(path: Path, input_paths: Iterable[Path]) -> None:
    """Raise unless `path` is new, empty, or an earlier output of `import` that is not among `input_paths`."""
    if path.suffix != ".parquet" or path.is_dir():
        raise BeamtwinError(f"{path}: expected a file name that ends in .parquet")
    if not (path.exists() and path.stat().st_size):
        return
    if any(input_path.exists() and input_path.samefile(path) for input_path in input_paths):
        raise BeamtwinError(f"{path}: is also an input file; choose another output path")
    try:
        metadata = pyarrow.parquet.read_schema(path).metadata or {}
    except (pa.ArrowException, OSError):
        metadata = {}
    check_import_format(path, metadata)
    if IMPORT_FORMAT_KEY not in metadata:
        raise BeamtwinError(f"{path}: exists and was not written by `import`; choose another output path")


def write_import_table(sources: Iterable[Iterable[RowBatch]], variables: Collection[str], path: Path) -> ImportSummary:
    """Stream the `variables` of all batches in `sources` to the Parquet file `path`, in bounded memory."""
    metadata = {
        IMPORT_FORMAT_KEY: b"%d" % FORMAT_VERSIONS["imported table"],
        PV_UNITS_MARKER[0]: b"{%s}" % PV_UNITS_MARKER[1],
    }
    schema = convert_to_arrow(RowBatch(np.empty(0), "", "", {}), variables).schema.with_metadata(metadata)
    label_columns = [column.name for column in schema if column.type == pa.string()]
    summary = ImportSummary()
    row_group = schema.empty_table()
    with (
        stage_output(path) as staged_path,
        pyarrow.parquet.ParquetWriter(staged_path, schema, use_dictionary=label_columns) as writer,
    ):
        for batch in (batch for source in sources for batch in source):
            summary.add_batch(batch)
            row_group = pa.concat_tables([row_group, convert_to_arrow(batch, variables)])
            if len(row_group) >= ROW_GROUP_SIZE:
                writer.write_table(row_group)
                row_group = schema.empty_table()
        if not summary.kept_rows:
            raise BeamtwinError(format_no_rows_error(summary))
        if len(row_group):
            writer.write_table(row_group)
    return summary


def format_no_rows_error(summary: ImportSummary) -> str:
    """Return the error message for an import that kept no rows."""
    if not summary.dropped_rows:
        return "no output has a sample in this time range; check the range and the `measured` PVs"
    message = f"all rows were dropped. {summary}"
    if any(reason.startswith("ramp") for reason in summary.dropped_rows):
        message += "\nIf each reading was taken in steady state, set `safety: {settle: 0}`."
    return message
