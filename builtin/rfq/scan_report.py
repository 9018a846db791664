"""The report of `scan`, the RFQ paper's architecture scan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config
from beamtwin.training.reports.metrics import MIN_GOOD_R2, OutputPredictions
from beamtwin.training.reports.page import (
    Report,
    ReportFigure,
    ReportSection,
    ReportTable,
    TableCell,
    format_count,
    format_list,
    format_number,
)
from beamtwin.training.reports.plotting import MAX_PLOTTED_INPUTS
from beamtwin.training.reports.sections import build_accuracy_sections, format_data_files, select_worst_outputs

from .architecture_scan import ScanResult, ScanTrial
from .paper_recipes import PaperRecipe
from .scan_figures import format_network_size, plot_fold_errors, plot_input_correlations, plot_parity, plot_trial_losses

MAX_LOSS_CURVES = 10


def build_scan_report(config: Config, recipe: PaperRecipe, scan: ScanResult) -> Report:
    """Build the report of `scan`, whose networks were trained with `recipe`."""
    best = scan.best_trial
    names = list(config.predicted_outputs)
    ranked = sorted(scan.trials, key=lambda trial: -trial.aggregate_r2.mean())
    r2 = dict(zip(names, np.nan_to_num(best.r2.mean(axis=0), nan=np.inf), strict=True))
    plotted, omissions = select_worst_outputs(r2)
    indices = [names.index(name) for name in plotted]
    outputs = [
        OutputPredictions.from_finite_rows(
            name, config.outputs[name].units, scan.data.outputs[:, index], best.predictions[:, index]
        )
        for name, index in zip(plotted, indices, strict=True)
    ]
    if len(ranked) > MAX_LOSS_CURVES:
        omissions.append(f"Loss curves are drawn for the best {MAX_LOSS_CURVES} of {len(ranked)} sizes.")
    if len(config.inputs) > MAX_PLOTTED_INPUTS:
        omissions.append(f"Correlations are drawn for the first {MAX_PLOTTED_INPUTS} of {len(config.inputs)} inputs.")
    loss_caption = "Mean and standard deviation over the folds. A curve that is still falling needs more epochs."
    fold_caption = (
        "Each point is a fold of the best size. Validation errors far above training errors show overfitting."
    )
    correlation_caption = "Red and blue cells off the diagonal are inputs that are correlated in the data."
    parity_caption = (
        "The parity of the cell count splits the emittances into two clusters, which a good model reproduces."
    )
    verdict = f"The best is {format_network_size(best)}, with R² {_format_mean_and_std(best.aggregate_r2, '.4f')}."
    has_r2 = np.isfinite(best.aggregate_r2).all()
    is_poor = not best.aggregate_r2.mean() >= MIN_GOOD_R2
    has_parity = bool(config.features and {"emit_x", "emit_y"} <= set(names))
    remarks = _build_remarks(best, ranked) if has_r2 else []
    if has_r2 and is_poor:
        remarks.append(f"R² is under {MIN_GOOD_R2}, so it does not follow the data closely.")
    parity_plots = [ReportFigure(partial(plot_parity, config, scan), parity_caption)] if has_parity else []
    return Report(
        f"Architecture scan of {config.name}",
        verdict if has_r2 else "No verdict: all outputs are constant in at least one fold.",
        not is_poor,
        remarks,
        _build_score_tables(config, scan),
        _build_metadata(config, recipe, scan),
        [
            ReportSection(
                "Loss curves", [ReportFigure(partial(plot_trial_losses, ranked[:MAX_LOSS_CURVES]), loss_caption)]
            ),
            ReportSection(
                "Training against validation",
                [ReportFigure(partial(plot_fold_errors, plotted, indices, best), fold_caption)],
            ),
            *build_accuracy_sections(outputs),
            ReportSection(
                "Correlations of the inputs",
                [ReportFigure(partial(plot_input_correlations, config, scan), correlation_caption)],
            ),
            ReportSection("Parity of the cell count", parity_plots),
        ],
        omissions,
    )


def _format_mean_and_std(fold_values: FloatArray, format_spec: str = ".3g") -> str:
    return (
        f"{format_number(fold_values.mean(), format_spec)} ± {format_number(fold_values.std(ddof=1), '.1g')}"
        if np.isfinite(fold_values).all()
        else format_number(None)
    )


def _build_remarks(best: ScanTrial, ranked: Sequence[ScanTrial]) -> list[str]:
    """Compare `best` with the other `ranked` trials by paired differences, since all trials use the same folds."""
    r2_differences = {
        format_network_size(trial): best.aggregate_r2 - trial.aggregate_r2 for trial in ranked if trial is not best
    }
    tied_sizes = [
        size
        for size, difference in r2_differences.items()
        if difference.mean() <= 2 * difference.std(ddof=1) / len(difference) ** 0.5
    ]
    if tied_sizes:
        suffix = " and others" if len(tied_sizes) > 4 else ""
        return [f"It is not significantly better than {'; '.join(tied_sizes[:4])}{suffix}."]
    return ["Its R² exceeds that of every other size by more than two standard errors."] if r2_differences else []


def _build_score_tables(config: Config, scan: ScanResult) -> list[ReportTable]:
    best = scan.best_trial
    cells = {
        (trial.depth, trial.width): TableCell(
            _format_mean_and_std(trial.aggregate_r2, ".4f"), bar_fraction=float(trial is best)
        )
        for trial in scan.trials
    }
    depths, widths = (sorted(set(sizes)) for sizes in zip(*cells, strict=True))
    grid: list[list[str | TableCell]] = [
        [f"Width {width}", *(cells[depth, width] for depth in depths)] for width in widths
    ]
    rows = [
        [
            name,
            spec.units,
            _format_mean_and_std(best.r2[:, index], ".4f"),
            _format_mean_and_std(best.mape[:, index]),
            _format_mean_and_std(best.training_mape[:, index]),
        ]
        for index, (name, spec) in enumerate(config.predicted_outputs.items())
    ]
    return [
        ReportTable(
            ["R²", *(f"Depth {depth}" for depth in depths)],
            grid,
            "The mean over the outputs, on validation rows, ± the standard deviation of the five folds.",
            label_column_count=1,
        ),
        ReportTable(
            ["Output", "Units", "R²", "Validation error\n(% of true)", "Training error\n(% of true)"],
            rows,
            f"Each output at {format_network_size(best)}. The predictions below are that size's, on validation rows.",
        ),
    ]


def _build_metadata(config: Config, recipe: PaperRecipe, scan: ScanResult) -> dict[str, str]:
    min_transmission = recipe.min_transmission
    steps = {"parity": recipe.use_parity, "decorrelation": recipe.use_decorrelation}
    return {
        "Config": str(config.file),
        "Networks": f"the RFQ paper's, with sigmoid layers, for {format_count(recipe.epochs, 'epoch')} each",
        "Without": format_list([name for name, is_used in steps.items() if not is_used]),
        "Inputs": format_list(list(config.inputs), MAX_PLOTTED_INPUTS),
        "Data": format_data_files(scan.data.files),
        "Rows": f"{len(scan.data):,} in five folds; the 20 % test split is not used"
        + ("" if min_transmission is None else f", nor are rows with transmission under {min_transmission:g} %"),
    }
