"""The report of `evaluate`."""

from __future__ import annotations

from functools import partial

import numpy as np

from beamtwin.storage.manifest import Manifest, Score
from beamtwin.surrogate.model import Model
from beamtwin.training.evaluation.evaluate import Evaluation, find_training_files

from .figures import plot_array_outputs
from .metrics import MIN_GOOD_R2, OutputPredictions, is_too_narrow
from .page import (
    Report,
    ReportFigure,
    ReportSection,
    ReportTable,
    TableCell,
    format_count,
    format_list,
    format_number,
    select_applicable,
)
from .sections import (
    SCORE_HEADERS,
    build_accuracy_sections,
    build_sensitivity_section,
    describe_model,
    format_data_files,
    format_score_cells,
    select_worst_outputs,
)

MIN_VERDICT_ROWS = 20
MAX_PLOTTED_ARRAYS = 6


def build_evaluation_report(model: Model, evaluation: Evaluation) -> Report:
    """Build the report of `evaluation`, which holds the scores and predictions of `model`."""
    manifest = model.manifest
    sigmas = {name: sigma if model.has_sigma(name) else None for name, sigma in evaluation.sigma.items()}
    without_sigma = [name for name, sigma in sigmas.items() if name in evaluation.scores and sigma is None]
    scores = evaluation.scores
    row_counts = {name: int(np.isfinite(true).sum()) for name, true in evaluation.actual.items()}
    plotted, omissions = select_worst_outputs({name: score.r2 for name, score in scores.items() if name in row_counts})
    outputs = [
        OutputPredictions.from_finite_rows(
            name, manifest.outputs[name].units, evaluation.actual[name], evaluation.predicted[name], sigmas[name]
        )
        for name in plotted
    ]
    verdict_scores = {
        name: score
        for name, score in scores.items()
        if score.r2 is not None and row_counts.get(name, evaluation.row_count) >= MIN_VERDICT_ROWS
    }
    verdict, is_good = _compute_verdict(verdict_scores, row_counts)
    training_files = [file.name for file in find_training_files(manifest, evaluation.data)]
    return Report(
        f"Evaluation of {manifest.version}",
        verdict,
        is_good and not training_files,
        _build_remarks(
            manifest,
            evaluation,
            training_files,
            without_sigma,
            [name for name in scores if verdict_scores and name not in verdict_scores],
        ),
        _build_score_tables(manifest, scores, row_counts),
        describe_model(manifest) | {"Scored on": format_data_files(evaluation.data.files)},
        [
            *build_accuracy_sections(outputs),
            build_sensitivity_section(model, evaluation.data.inputs, plotted, "a sample of these rows"),
            _build_arrays_section(model, evaluation),
        ],
        omissions,
    )


def _compute_verdict(scores: dict[str, Score], row_counts: dict[str, int]) -> tuple[str, bool]:
    """Return the verdict text for `scores`, and whether it is favorable."""
    if not (r2 := {name: score.r2 for name, score in scores.items() if score.r2 is not None}):
        return f"No verdict: it requires {MIN_VERDICT_ROWS} rows with a non-constant output.", False
    low_r2_outputs = sorted((name for name in r2 if r2[name] < MIN_GOOD_R2), key=r2.__getitem__)
    coverages = {name: score.coverage95 for name, score in scores.items() if score.coverage95 is not None}
    undercovered = [name for name, fraction in coverages.items() if is_too_narrow(fraction, row_counts[name])]
    min_r2 = format_number(min(r2.values()), ".4f")
    if low_r2_outputs:
        count_text = f"{len(low_r2_outputs)} of {format_count(len(r2), 'output')}"
        message = f"R² is under {MIN_GOOD_R2} for {count_text}, down to {min_r2} ({format_list(low_r2_outputs, 3)})."
    else:
        message = f"The model follows the data closely: the lowest R² is {min_r2}."
    if undercovered:
        message += f"\nThe 95 % intervals are too narrow for {format_list(undercovered, 3)}."
    elif coverages:
        message += "\nThe 95 % intervals have adequate coverage."
    return message, not (low_r2_outputs or undercovered)


def _build_remarks(
    manifest: Manifest, evaluation: Evaluation, training_files: list[str], without_sigma: list[str], excluded: list[str]
) -> list[str]:
    low, high = np.reshape([spec.covered for spec in manifest.inputs.values()], (-1, 2)).T
    outside_count = int(((evaluation.data.inputs < low) | (evaluation.data.inputs > high)).any(axis=1).sum())
    missing_outputs = [name for name in (*manifest.outputs, *manifest.array_outputs) if name not in evaluation.scores]
    remarks = {
        f"Scored on {format_count(evaluation.row_count, 'row')}.": True,
        f"The model was trained on {format_list(training_files)}, so these scores are optimistic.": training_files,
        f"In {format_count(outside_count, 'row')} an input is outside its trained range.": outside_count,
        f"The data has no values of {format_list(missing_outputs)}.": missing_outputs,
        f"The model provides no sigma for {format_list(without_sigma)}.": without_sigma,
        f"The verdict excludes outputs that are constant or have too few values: {format_list(excluded)}.": excluded,
    }
    return [" ".join(select_applicable(remarks))]


def _build_score_tables(manifest: Manifest, scores: dict[str, Score], row_counts: dict[str, int]) -> list[ReportTable]:
    scalar_rows: list[list[str | TableCell]] = [
        [name, spec.units, f"{row_counts[name]:,}", *format_score_cells(scores[name], row_counts[name])]
        for name, spec in manifest.outputs.items()
        if name in scores
    ]
    array_rows: list[list[str | TableCell]] = [
        [
            name,
            spec.units,
            " \N{MULTIPLICATION SIGN} ".join(map(str, spec.shape)),
            *format_score_cells(scores[name], 0)[:3],
        ]
        for name, spec in manifest.array_outputs.items()
        if name in scores
    ]
    tables = [
        ReportTable(
            ["Output", "Units", "Rows", *SCORE_HEADERS],
            scalar_rows,
            "R² is 1 for a perfect model, and 0 for the mean. The bound on errors is in the output's units, "
            "and the interval is ±1.96 sigma.",
        ),
        ReportTable(
            ["Array output", "Units", "Shape", *SCORE_HEADERS[:3]],
            array_rows,
            "An array's error is the sum over its elements.",
        ),
    ]
    return [table for table in tables if table.rows]


def _build_arrays_section(model: Model, evaluation: Evaluation) -> ReportSection:
    specs = model.manifest.array_outputs
    first_row = evaluation.data[:1]
    if not (names := [name for name in specs if name in evaluation.scores]):
        return ReportSection("", [])
    true = first_row.read_arrays(names[:MAX_PLOTTED_ARRAYS])
    predicted = model.bind_arrays(first_row.read_arrays(model.manifest.array_inputs)).predict_arrays(first_row.inputs)
    pairs = {name: (values.ravel(), predicted[name].ravel()) for name, values in true.items()}
    caption = "The first row of the data, as an example. The two panels of a pair have the same scale."
    if len(names) > MAX_PLOTTED_ARRAYS:
        caption += f" These are the first {MAX_PLOTTED_ARRAYS} of {len(names)} arrays."
    return ReportSection("Array outputs", [ReportFigure(partial(plot_array_outputs, specs, pairs), caption)])
