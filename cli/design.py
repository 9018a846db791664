"""The `design` command."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .arguments import ConfigArgument, ReportOption, SeedOption
from .progress import show_progress
from .tables import format_table

if TYPE_CHECKING:
    from beamtwin.config.schema import Config
    from beamtwin.training.design.study import DesignStudy


def search_designs(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The front: one design per row, best first.")],
    calls: Annotated[
        int, typer.Option(min=200, max=10**8, metavar="N", help="The budget of model evaluations.")
    ] = 120_000,
    refine: Annotated[
        int,
        typer.Option(min=0, max=10**8, metavar="N", help="The budget of tracker evaluations for refinement."),
    ] = 28_000,
    seed: SeedOption = 0,
    report: ReportOption = None,
) -> None:
    """Find the Pareto front of the objectives on the model, and confirm it with the tracker."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config)

    from beamtwin.storage.model_resolution import resolve_current_model
    from beamtwin.training.design.output_files import check_design_path, write_study
    from beamtwin.training.reports.report_file import check_report_path

    machine_config = resolve_current_model(machine_config, required=True)
    check_design_path(out, machine_config)
    check_report_path(report_path := report or out.with_suffix(".html"))

    from beamtwin.surrogate.configured_model import load_configured_model
    from beamtwin.training.design.study import DesignOptimizer

    model = load_configured_model(machine_config)
    with show_progress("Searching", 1) as advance:
        study = DesignOptimizer(machine_config, model, calls, refine, seed, advance).run_study()
    files = write_study(machine_config, model.manifest, study, out)
    selection_text = f", {study.is_selected.sum()} of them in the selection" if machine_config.selection else ""
    print(f"Found {len(study.is_selected)} designs{selection_text}. The first is recommended:")
    print(_format_summary(machine_config, list(model.manifest.outputs), study))
    print(f"Wrote {', '.join(map(str, files))}.")

    from beamtwin.training.reports.design import build_design_report
    from beamtwin.training.reports.page import write_report

    options = f"--calls {calls} --refine {refine} --seed {seed}; the designs are in {out.name}"
    write_report(lambda: build_design_report(machine_config, model, study, options), report_path)
    print(f"Wrote {report_path}.")


def _format_summary(config: Config, outputs: list[str], study: DesignStudy) -> str:
    recommended = study.get_recommended_outputs(("predicted", "sigma", "confirmed", "at the defaults"))
    improvements = study.improvements
    table = [["output", *recommended, "gain" if improvements else ""]]
    for name in config.predicted_outputs:
        values = [f"{row[outputs.index(name)]:.4g}" for row in recommended.values()]
        table.append([name, *values, f"{improvements[name]:.0%}" if name in improvements else ""])
    return format_table(table)
