"""The `scan` command."""

from __future__ import annotations

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ConfigArgument, DataOption, EpochsOption, ReportOption, SchedulerOption, SeedOption
from .progress import show_progress
from .tables import format_table

if TYPE_CHECKING:
    from beamtwin.builtin.rfq.architecture_scan import ScanResult

# The grid of the RFQ paper's Table 2.
DEFAULT_DEPTHS = (4, 5, 6)
DEFAULT_WIDTHS = (50, 75, 100)


class PreprocessingStep(StrEnum):
    """The preprocessing steps that `--without` can disable."""

    parity = "parity"
    decorrelation = "decorrelation"


def scan_architectures(
    config: ConfigArgument,
    data: DataOption,
    depth: Annotated[
        list[int] | None, typer.Option(min=1, max=32, metavar="N", help="Repeatable; 4, 5 and 6 by default.")
    ] = None,
    width: Annotated[
        list[int] | None,
        typer.Option(min=1, max=2048, metavar="N", help="Repeatable; 50, 75 and 100 by default."),
    ] = None,
    epochs: EpochsOption = None,
    min_transmission: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Drop rows with lower transmission; the paper uses 60."),
    ] = None,
    without: Annotated[list[PreprocessingStep] | None, typer.Option(help="Disable this step; repeatable.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The directory for scan.csv and report.html.")] = None,
    seed: SeedOption = 0,
    scheduler: SchedulerOption = None,
    report: ReportOption = None,
) -> None:
    """Cross-validate the RFQ paper's networks at each depth and width."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    from beamtwin.training.data.dataset import load_training_data
    from beamtwin.training.data.table_writer import check_replaceable, write_table
    from beamtwin.training.reports.report_file import REPORT_FILE_NAME, check_report_path

    dataset = load_training_data(data, machine_config)
    if out and out.is_file():
        raise BeamtwinError(f"{out}: expected a directory, got a file")
    if out:
        check_replaceable(out / "scan.csv", lambda headers: headers[:4] == ["depth", "width", "fold", "r2"])
    if report_path := report or (out and out / REPORT_FILE_NAME):
        check_report_path(report_path)

    from beamtwin.builtin.rfq import paper_recipes
    from beamtwin.builtin.rfq.architecture_scan import build_scan_table, run_scan

    recipe = replace(
        paper_recipes.PAPER_RECIPES["rfqnet1"],
        name="scan",
        min_transmission=min_transmission,
        epochs=epochs or paper_recipes.DEFAULT_EPOCHS,
        use_parity=PreprocessingStep.parity not in (without or ()),
        use_decorrelation=PreprocessingStep.decorrelation not in (without or ()),
    )
    with show_progress("Scanning", 1) as advance:
        result = run_scan(
            machine_config, dataset, recipe, depth or DEFAULT_DEPTHS, width or DEFAULT_WIDTHS, seed, advance, scheduler
        )
    print(f"Five folds of {len(result.data)} rows, {recipe.epochs} epochs each. R2, and mean errors in %:")
    print(_format_summary(list(machine_config.predicted_outputs), result))
    print(f"The best is depth {result.best_trial.depth}, width {result.best_trial.width}.")
    if out:
        write_table(build_scan_table(list(machine_config.predicted_outputs), result), out / "scan.csv")
        print(f"Wrote {out / 'scan.csv'}.")
    if report_path:
        from beamtwin.builtin.rfq.scan_report import build_scan_report
        from beamtwin.training.reports.page import write_report

        write_report(lambda: build_scan_report(machine_config, recipe, result), report_path)
        print(f"Wrote {report_path}.")


def _format_summary(outputs: list[str], scan: ScanResult) -> str:
    def format_mean_and_std(fold_scores: Any, format_spec: str) -> str:
        return f"{fold_scores.mean():{format_spec}} +-{fold_scores.std(ddof=1):.1g}"

    rows = [
        [
            str(trial.depth),
            str(trial.width),
            format_mean_and_std(trial.aggregate_r2, ".4f"),
            *(format_mean_and_std(fold_scores, ".3g") for fold_scores in trial.mape.T),
        ]
        for trial in scan.trials
    ]
    return format_table([["depth", "width", "R2", *outputs], *rows])
