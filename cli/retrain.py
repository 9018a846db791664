"""The `retrain` command."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ConfigArgument, ContextOption, MeasurementsOption, ReportOption, SeedOption, StateOption
from .progress import show_progress
from .tables import format_comparison_table

TIME_FORMATS = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]


class RecipeName(StrEnum):
    """The choices of `--recipe`."""

    default = "default"
    quick = "quick"
    thorough = "thorough"


def retrain_model(
    config: ConfigArgument,
    data: MeasurementsOption = None,
    state: StateOption = None,
    recorded: Annotated[bool, typer.Option(help="Whether to use the agent's observations too.")] = True,
    since: Annotated[
        datetime | None,
        typer.Option(formats=TIME_FORMATS, metavar="TIME", help="Exclude older rows, e.g. 2027-01-31T08:00."),
    ] = None,
    context: ContextOption = None,
    learn_all: Annotated[
        bool, typer.Option("--learn-all", help="After the comparison, refit with the held-out measurements too.")
    ] = False,
    recipe: Annotated[RecipeName, typer.Option(help="How long to train.")] = RecipeName.default,
    seed: SeedOption = 0,
    report: ReportOption = None,
) -> None:
    """Fine-tune the current model on measurements, evaluate it on the latest, and store it as a candidate."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config, state)

    from beamtwin.storage.model_resolution import resolve_current_model
    from beamtwin.storage.model_store import ModelStore
    from beamtwin.training.reports.report_file import REPORT_FILE_NAME, check_report_path
    from beamtwin.training.retraining.measurements import MeasurementSelection, find_context

    selection = MeasurementSelection(data or (), recorded, context, since.timestamp() if since else None)
    try:
        context_name = find_context(machine_config, selection)
    except BeamtwinError:
        resolve_current_model(machine_config, required=False)  # an unreadable model store is reported first
        raise
    serving_config = resolve_current_model(machine_config, required=False, context=context_name)
    if key := serving_config.untrained_source_key:
        message = f"beamtwin cannot retrain a user's {key}; `import --recorded` gives the data"
        raise BeamtwinError(f"{machine_config.file}: {key}: {message}")
    if report:
        check_report_path(report)

    from beamtwin.surrogate.configured_model import load_configured_model
    from beamtwin.training.retraining import pipeline as retraining

    incumbent = load_configured_model(serving_config)
    store = ModelStore(machine_config)
    with show_progress("Retraining", 1) as advance:
        result = retraining.retrain_model(serving_config, incumbent, selection, recipe.value, seed, advance, learn_all)
    candidate = result.final_model
    comparison = result.comparison
    number = store.add_model(candidate.save, comparison)
    scope = f", for {candidate.manifest.context}" if candidate.manifest.context else ""
    print(f"Stored {candidate.manifest.version} as model {number}{scope}. {format_comparison_table(comparison)}")
    if not comparison.is_worse:
        print(f"To use it: beamtwin models {config} promote {number}" + (f" --state {state}" if state else ""))

    from beamtwin.training.reports.page import write_report
    from beamtwin.training.reports.retraining import build_retraining_report

    report_path = report or store.get_directory(number) / REPORT_FILE_NAME
    write_report(lambda: build_retraining_report(result, incumbent, number), report_path)
    print(f"Wrote {report_path}.")
