"""Sections and table cells that several reports share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.storage.manifest import DataFile, Manifest, Score
from beamtwin.surrogate.model import Model

from .figures import WORST_POINT_COUNT, plot_binned_errors, plot_coverage, plot_predicted_vs_true
from .metrics import (
    COVERAGE_LEVELS,
    STEP_FRACTION,
    OutputPredictions,
    compute_coverage,
    compute_sensitivities,
    is_too_narrow,
)
from .page import ReportFigure, ReportSection, ReportTable, TableCell, format_count, format_list, format_number
from .plotting import MAX_PLOTTED_INPUTS, MAX_PLOTTED_OUTPUTS, MAX_SCATTER_POINTS

MAX_LISTED_FILES = 8
MAX_OUTPUT_COLUMNS = 6  # per table, so that it fits a printed page
SCORE_HEADERS = ("Mean error\n(% of true)", "R²", "95 % of\nerrors under", "Inside the\n95 % interval")


def format_score_cells(score: Score, row_count: int) -> list[str | TableCell]:
    """Return the cells under SCORE_HEADERS for `score`, which was computed on `row_count` rows."""
    coverage_cell = TableCell(format_percent(score.coverage95), is_flagged=is_too_narrow(score.coverage95, row_count))
    return [format_number(score.mape), format_number(score.r2, ".4f"), format_number(score.abs95), coverage_cell]


def format_percent(fraction: float | None, format_spec: str = ".1f") -> str:
    """Format `fraction` as a percentage, or as a dash if it is None or not finite."""
    return (
        format_number(None)
        if fraction is None or not np.isfinite(fraction)
        else f"{format_number(100 * fraction, format_spec)} %"
    )


def select_worst_outputs(scores: Mapping[str, float | None]) -> tuple[list[str], list[str]]:
    """Return the outputs with the lowest `scores`, in their original order, and a note on any that are omitted."""
    ranked = sorted(scores, key=lambda name: np.inf if (score := scores[name]) is None else score)
    worst = ranked[:MAX_PLOTTED_OUTPUTS]
    omitted = ranked[MAX_PLOTTED_OUTPUTS:]
    omissions = [f"The {MAX_PLOTTED_OUTPUTS} worst outputs are plotted. Omitted: {format_list(omitted)}."]
    return [name for name in scores if name in worst], omissions if omitted else []


def describe_model(manifest: Manifest) -> dict[str, str]:
    """Return the version, inputs and training data of `manifest` as report metadata."""
    training = manifest.training
    inputs = [*manifest.inputs, *manifest.array_inputs]
    recipe = f"{format_count(training.rows, 'row')}, recipe {training.recipe}, seed {training.seed}"
    created = f", created {manifest.created.astimezone():%Y-%m-%d %H:%M}" if training.recipe else ""
    return {
        "Model": f"{manifest.version} ({manifest.kind}){created}",
        "Inputs": format_list(inputs, MAX_PLOTTED_INPUTS),
        "Trained on": f"{recipe}\n{format_data_files(training.data)}".strip() if training.recipe else "",
    }


def format_data_files(files: Iterable[DataFile]) -> str:
    """Return a line with the name, row count and hash of each of `files`, up to MAX_LISTED_FILES."""
    lines = [f"{file.name} ({format_count(file.rows, 'row')}, SHA-256 {file.sha256[:12]})" for file in files]
    overflow = [f"and {len(lines) - MAX_LISTED_FILES} more files"] if len(lines) > MAX_LISTED_FILES else []
    return "\n".join(lines[:MAX_LISTED_FILES] + overflow)


def build_accuracy_sections(outputs: Sequence[OutputPredictions], truth_label: str = "true") -> list[ReportSection]:
    """Build the scatter, binned error and coverage sections for `outputs`. `truth_label` names the true values."""
    if not (outputs := [output for output in outputs if len(output.true)]):
        return []
    caption = "Each point is a row, and a perfect prediction lies on the diagonal."
    if max(len(output.true) for output in outputs) > MAX_SCATTER_POINTS:
        caption += f" The plot shows {MAX_SCATTER_POINTS:,} random rows, and the {WORST_POINT_COUNT} worst as rings."
    binned_caption = "The bars span 68 % and 95 % of the errors in each bin. A nonzero median (dot) indicates bias."
    return [
        ReportSection(
            f"Predicted against {truth_label}",
            [ReportFigure(partial(plot_predicted_vs_true, outputs, truth_label), caption)],
        ),
        ReportSection(
            "Error by range", [ReportFigure(partial(plot_binned_errors, outputs, truth_label), binned_caption)]
        ),
        _build_coverage_section([output for output in outputs if output.sigma is not None]),
    ]


def _build_coverage_section(outputs: Sequence[OutputPredictions]) -> ReportSection:
    if not outputs:
        return ReportSection("", [])
    caption = "Below the diagonal the model is overconfident; above it, underconfident. The band is sampling error."
    rows: list[list[str | TableCell]] = [
        [
            output.name,
            *(
                TableCell(format_percent(fraction), is_too_narrow(fraction, len(output.true), level))
                for level, fraction in zip(COVERAGE_LEVELS, compute_coverage(output), strict=True)
            ),
        ]
        for output in outputs
    ]
    headers = ["Stated level", *(format_percent(level, ".0f") for level in COVERAGE_LEVELS)]
    table = ReportTable(
        headers,
        rows,
        "The fraction of rows inside each interval. A flagged interval is too narrow.",
        label_column_count=1,
    )
    return ReportSection("Interval coverage", [ReportFigure(partial(plot_coverage, outputs), caption), table])


def build_sensitivity_section(
    model: Model, rows: FloatArray, names: Sequence[str], rows_description: str
) -> ReportSection:
    """Tabulate the sensitivity of the outputs `names` to each input at `rows` [rows, inputs]."""
    inputs = model.manifest.inputs
    outputs = model.manifest.outputs
    if not (inputs and names and len(rows)):
        return ReportSection("", [])
    steps, changes = compute_sensitivities(model, rows)
    changes = changes[:, [list(outputs).index(name) for name in names]]
    magnitudes = np.nan_to_num(changes)
    fractions = magnitudes / np.maximum(magnitudes.max(axis=0), np.finfo(float).tiny)
    strongest = np.sort(np.argsort(-fractions.max(axis=1), kind="stable")[:MAX_PLOTTED_INPUTS])
    caption = (
        f"The change in each prediction when one input changes by {format_percent(STEP_FRACTION, '.0f')} of its "
        f"trained range: the rms over {rows_description}. The longest bar of a column is that output's strongest input."
    )
    if model.manifest.array_inputs:
        caption += " Array inputs are fixed at those of one training row."
    if len(inputs) > MAX_PLOTTED_INPUTS:
        caption += f" These are the {MAX_PLOTTED_INPUTS} strongest of {len(inputs)} inputs."
    labels = [
        [name, f"{step:.3g} {spec.units}".strip()] for (name, spec), step in zip(inputs.items(), steps, strict=True)
    ]
    titles = [f"{name}\n({outputs[name].units})" if outputs[name].units else name for name in names]

    def build_cells(row: int, columns: Iterable[int]) -> list[TableCell]:
        return [
            TableCell(format_number(changes[row, column], ".2g"), bar_fraction=fractions[row, column])
            for column in columns
        ]

    tables = [
        ReportTable(
            ["Input", "Step", *(titles[column] for column in columns)],
            [[*labels[row], *build_cells(row, columns)] for row in strongest],
            caption,
            label_column_count=1,
        )
        for columns in np.array_split(np.arange(len(names)), math.ceil(len(names) / MAX_OUTPUT_COLUMNS))
    ]
    return ReportSection("Input sensitivities", tables)
