"""The report of `retrain`, which compares the candidate with the incumbent."""

from __future__ import annotations

from functools import partial

from beamtwin.storage.comparison import TIE_RATIO, ModelComparison
from beamtwin.storage.manifest import Manifest
from beamtwin.surrogate.model import Model
from beamtwin.training.evaluation.evaluate import MAX_PREDICTION_MAGNITUDE
from beamtwin.training.retraining.comparison import predict_by_name
from beamtwin.training.retraining.measurements import get_origins
from beamtwin.training.retraining.pipeline import RetrainingResult
from beamtwin.training.retraining.steady_state_segments import describe_measurements

from .figures import plot_error_sequence, plot_loss_curve
from .metrics import MIN_GOOD_R2, OutputPredictions, is_too_narrow
from .page import (
    Report,
    ReportFigure,
    ReportSection,
    ReportTable,
    TableCell,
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
    format_percent,
    format_score_cells,
    select_worst_outputs,
)


def build_retraining_report(result: RetrainingResult, incumbent: Model, model_number: int) -> Report:
    """Build the report of `result` against `incumbent`. `model_number` identifies the new model in the store."""
    config = result.config
    candidate = result.candidate
    comparison = result.comparison
    holdout = result.holdout
    errors = comparison.outputs
    manifest = result.final_model.manifest
    plotted, omissions = select_worst_outputs(
        {name: entry.score.r2 if entry.incumbent is None else -entry.ratio for name, entry in errors.items()}
    )
    candidate_outputs, incumbent_outputs = (predict_by_name(config, model, holdout) for model in (candidate, incumbent))
    true = dict(zip(config.predicted_outputs, holdout.outputs.T, strict=True))
    outputs = [
        OutputPredictions.from_finite_rows(
            name,
            manifest.outputs[name].units,
            true[name],
            mean=candidate_outputs[name][0].clip(-MAX_PREDICTION_MAGNITUDE, MAX_PREDICTION_MAGNITUDE),
            sigma=candidate_outputs[name][1].clip(0, MAX_PREDICTION_MAGNITUDE),
            incumbent_mean=None
            if incumbent.is_placeholder
            else incumbent_outputs[name][0].clip(-MAX_PREDICTION_MAGNITUDE, MAX_PREDICTION_MAGNITUDE),
        )
        for name in plotted
    ]
    sequence_caption = "Predicted minus measured, in time order. Closer to zero is better, and a slope indicates drift."
    loss_caption = (
        "The fit stops at the minimum validation error. Its rows are not the held-out rows above, "
        "and may come from a calibration to the measurements."
    )
    r2 = {name: entry.score.r2 for name, entry in errors.items() if entry.incumbent is None}
    low_r2_outputs = [
        name for name, value in r2.items() if value is not None and value < MIN_GOOD_R2
    ]  # only without an incumbent
    contexts = sorted({*get_origins(holdout)["context"], *get_origins(result.training_set)["context"]} - {""})
    metadata = {
        "Candidate": f"{manifest.version}, stored as model {model_number}",
        "Incumbent": comparison.incumbent or "none",
        "Inputs": describe_model(manifest)["Inputs"],
        "Measurements": format_data_files(holdout.files),
        "Context": format_list(contexts),
        "Learnt from": describe_measurements(result.training_set),
        "Judged on": comparison.judged_on,
    }
    return Report(
        f"Retraining of {config.name}: model {model_number}",
        f"The candidate is {comparison.verdict}.",
        not (comparison.is_worse or low_r2_outputs),
        _build_remarks(manifest, comparison, low_r2_outputs),
        [_build_comparison_table(manifest, comparison)],
        metadata,
        [
            ReportSection(
                "Errors on the held-out settings",
                [ReportFigure(partial(plot_error_sequence, outputs), sequence_caption)],
            ),
            *build_accuracy_sections(outputs, "measured"),
            build_sensitivity_section(candidate, holdout.inputs, plotted, "the held-out settings"),
            ReportSection(
                "Loss curve",
                [ReportFigure(partial(plot_loss_curve, curve), loss_caption) for curve in result.loss_curves],
            ),
        ],
        omissions,
    )


def _build_remarks(manifest: Manifest, comparison: ModelComparison, low_r2_outputs: list[str]) -> list[str]:
    errors = comparison.outputs
    undercovered = [name for name, entry in errors.items() if is_too_narrow(entry.score.coverage95, entry.rows)]
    unevaluated = [name for name in (*manifest.outputs, *manifest.array_outputs) if name not in errors]
    remarks = {
        "It was evaluated on the latest measurements, which were held out from its training.": True,
        "Promoting it requires --force.": comparison.is_worse,
        f"R² is under {MIN_GOOD_R2} for {format_list(low_r2_outputs)}.": low_r2_outputs,
        f"Its 95 % intervals are too narrow for {format_list(undercovered)}.": undercovered,
        f"Not evaluated, for lack of measurements: {format_list(unevaluated)}.": unevaluated,
    }
    return select_applicable(remarks)


def _build_comparison_table(manifest: Manifest, comparison: ModelComparison) -> ReportTable:
    rows: list[list[str | TableCell]] = [
        [
            name,
            manifest.outputs[name].units,
            f"{entry.rows:,}",
            format_number(entry.incumbent),
            format_number(entry.candidate),
            TableCell(
                format_percent(None if entry.incumbent is None else entry.ratio - 1, "+.0f"), entry.ratio > TIE_RATIO
            ),
            *format_score_cells(entry.score, entry.rows)[1:],
        ]
        for name, entry in comparison.outputs.items()
    ]
    return ReportTable(
        [
            "Output",
            "Units",
            "Settings",
            "Incumbent's\nerror",
            "Candidate's\nerror",
            "Change",
            *SCORE_HEADERS[1:],
        ],
        rows,
        "Mean absolute errors, in the output's units. The last three columns are the candidate's.",
    )
