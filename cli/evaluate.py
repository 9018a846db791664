"""The `evaluate` command."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from beamtwin.config.errors import BeamtwinError, format_suggestion

from .arguments import DataOption, ModelArgument, ReportOption
from .tables import format_score_table, format_table

if TYPE_CHECKING:
    from beamtwin.training.evaluation.evaluate import Evaluation


def evaluate_model(
    model: ModelArgument,
    data: DataOption,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    by_loss: Annotated[
        str | None,
        typer.Option(metavar="OUTPUT", help="Also score this transmission, in %, in 10-point bins of beam loss."),
    ] = None,
    report: ReportOption = None,
) -> None:
    """Score a model on a table of inputs and true outputs."""
    from beamtwin.training.reports.report_file import check_report_path

    if report:
        check_report_path(report)

    from beamtwin import load_model
    from beamtwin.training.evaluation.evaluate import evaluate_files
    from beamtwin.training.evaluation.metrics import compute_errors_by_loss

    loaded_model = load_model(model)
    outputs = loaded_model.manifest.outputs
    if by_loss and by_loss not in outputs:
        raise BeamtwinError(f"--by-loss: '{by_loss}' is not a scalar output; {format_suggestion(by_loss, outputs)}")
    if by_loss and outputs[by_loss].units != "%":
        raise BeamtwinError(f"--by-loss: needs a transmission in %, and '{by_loss}' has other units")
    evaluation = evaluate_files(loaded_model, data)
    loss_bins = compute_errors_by_loss(evaluation.actual[by_loss], evaluation.predicted[by_loss]) if by_loss else []
    print(_format_json(evaluation, loss_bins) if as_json else _format_tables(evaluation, loss_bins))
    if report:
        from beamtwin.training.reports.evaluation import build_evaluation_report
        from beamtwin.training.reports.page import write_report

        write_report(lambda: build_evaluation_report(loaded_model, evaluation), report)
        print(f"Wrote {report}.", file=sys.stderr if as_json else sys.stdout)


def _format_json(evaluation: Evaluation, loss_bins: list[tuple[int, float | None]]) -> str:
    outputs = {name: dict(score) for name, score in evaluation.scores.items()}
    by_loss = {"by_loss": [{"rows": row_count, "abs95": bound} for row_count, bound in loss_bins]} if loss_bins else {}
    return json.dumps({"rows": evaluation.row_count, "outputs": outputs, **by_loss})


def _format_tables(evaluation: Evaluation, loss_bins: list[tuple[int, float | None]]) -> str:
    lines = [
        [f"{10 * index}-{10 * index + 10} %", str(row_count), "-" if bound is None else f"{bound:.3g}"]
        for index, (row_count, bound) in enumerate(loss_bins)
    ]
    by_loss = f"\n\n{format_table([['loss', 'rows', '95 % of errors under'], *lines])}" if loss_bins else ""
    return f"On {evaluation.row_count} rows:\n{format_score_table(evaluation.scores)}{by_loss}"
