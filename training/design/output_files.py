"""Output files of a design study: the Pareto front and the recommended design's cell table."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.schema import Config
from beamtwin.physics.configured_tracker import load_configured_tracker
from beamtwin.storage.manifest import Manifest
from beamtwin.training.data.table_writer import check_replaceable, write_table

if TYPE_CHECKING:
    from .study import DesignStudy

RECOMMENDED_COLUMN = "design.recommended"  # cannot collide: variable names contain no dot


def check_design_path(file: Path, config: Config) -> None:
    """Raise before the search if `file` is unwritable or holds other data, or if the tracker fails to load."""
    check_replaceable(file, lambda headers: RECOMMENDED_COLUMN in headers, [_get_cell_table_path(file)])
    if config.tracker:
        load_configured_tracker(config)


def _get_cell_table_path(file: Path) -> Path:
    return file.with_name(f"{file.stem}-cells.csv")


def write_study(config: Config, manifest: Manifest, study: DesignStudy, file: Path) -> list[Path]:
    """Write the front of `study` to `file`, and the cell table if the tracker has one. Return the written paths."""
    front = study.front
    outputs = list(manifest.outputs)
    inputs = dict(zip(manifest.inputs, front.inputs.T, strict=True))
    table: dict[str, NDArray[Any]] = dict(inputs)
    for name in config.predicted_outputs:
        values_by_suffix = {"_predicted": front.predicted, "_sigma": front.sigma, "_confirmed": front.confirmed}
        table |= {
            name + suffix: rows[:, outputs.index(name)] for suffix, rows in values_by_suffix.items() if rows is not None
        }
    if config.selection:
        table["design.selected"] = study.is_selected.astype(int)
    table[RECOMMENDED_COLUMN] = (np.arange(len(front.inputs)) == 0).astype(int)
    write_table(table, file)
    tracker = load_configured_tracker(config) if config.tracker else None
    if not (tracker and tracker.build_layout):
        return [file]
    write_table(tracker.build_layout(tracker.build_table(inputs)[0]), _get_cell_table_path(file))
    return [file, _get_cell_table_path(file)]
