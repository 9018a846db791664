"""The `models` command."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from beamtwin.config.errors import BeamtwinError

from .arguments import ConfigArgument, ContextOption, MeasurementsOption, StateOption
from .tables import format_comparison_table, format_score_table, format_table

if TYPE_CHECKING:
    from beamtwin.config.schema import Config
    from beamtwin.storage.model_store import ModelStore


class ModelAction(StrEnum):
    """The actions of the `models` command."""

    list = "list"
    show = "show"
    promote = "promote"
    rollback = "rollback"


def manage_models(
    config: ConfigArgument,
    action: Annotated[
        ModelAction, typer.Argument(metavar="list|show|promote|rollback", help="The action.")
    ] = ModelAction.list,
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]", help="A number or version in the store, or a directory. Defaults to the newest."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Promote a worse model, or an unevaluated one.")] = False,
    data: MeasurementsOption = None,
    context: ContextOption = None,
    state: StateOption = None,
) -> None:
    """List, show, promote or roll back the stored models. A running agent reloads the current one."""
    from beamtwin.config.load import load_config

    machine_config = load_config(config, state)

    from beamtwin.storage.model_store import ModelStore

    store = ModelStore(machine_config)
    if model and action in (ModelAction.list, ModelAction.rollback):
        raise BeamtwinError(f"{action} takes no MODEL; to return to a particular one, promote it")
    if state and not state.is_dir():
        raise BeamtwinError(f"{state}: no such state directory")
    if action == ModelAction.list:
        print(_format_model_list(machine_config, store))
    elif action == ModelAction.show:
        print(_format_model_details(store, model))
    else:
        from beamtwin.training.retraining import promotion
        from beamtwin.training.retraining.measurements import MeasurementSelection

        if action == ModelAction.promote:
            print(
                promotion.promote_model(machine_config, model, MeasurementSelection(data or (), context=context), force)
            )
        else:
            print(promotion.roll_back(machine_config))
        print("A running agent loads it shortly, or after the current ramp; see its MODEL and MESSAGE PVs.")


def _format_model_list(config: Config, store: ModelStore) -> str:
    from beamtwin.storage.journal import read_last_entry
    from beamtwin.storage.journal_entry import EntryKind
    from beamtwin.storage.model_contexts import format_scope
    from beamtwin.storage.model_directory import read_manifest

    promoted = store.list_promoted()
    assignment = store.assign_models(promoted)
    active_keys = assignment.active_keys
    rows = [["model", "version", "made"]]
    remarks = [""]
    source_key = config.untrained_source_key
    for number in (None, *sorted({*store.list_numbers(), *filter(None, active_keys)})):
        name = f"{'*' if number in active_keys else ' '} {number or 'config'}"
        if not number and (source_key or not config.has_model):
            rows.append([name, str(getattr(config, source_key)) if source_key else "none", ""])
            remarks.append(assignment.describe_contexts(None) if None in active_keys else "")
            continue
        try:
            manifest = read_manifest(store.get_directory(number) if number else config.model)
            comparison = store.read_comparison(number) if number else None
            rows.append([name, manifest.version, f"{manifest.created.astimezone():%Y-%m-%d %H:%M}"])
            is_active = number in active_keys
            scope_text = (
                assignment.describe_contexts(number) if is_active else format_scope(store.read_contexts(number))
            )
            remarks.append(", ".join(filter(None, [scope_text, comparison.verdict if comparison else ""])))
        except BeamtwinError as error:
            rows.append([name, "", ""])
            remarks.append(str(error))
    lines = [
        f"{line}  {remark}".rstrip() for line, remark in zip(format_table(rows).splitlines(), remarks, strict=True)
    ]
    swap = read_last_entry(config.state, EntryKind.SWAP)
    return "\n".join([*lines, "* is current." + (f" The agent's last reload message: {swap.text}" if swap else "")])


def _format_model_details(store: ModelStore, name: str | None) -> str:
    from beamtwin.storage.model_contexts import format_scope
    from beamtwin.storage.model_directory import read_manifest

    number, directory = store.find_model(name)
    manifest = read_manifest(directory)
    comparison = store.read_comparison(number) if number else None
    training = manifest.training
    contexts = store.read_contexts(number) if number else tuple(filter(None, [manifest.context]))
    lines = [
        f"{manifest.version}, of the kind {manifest.kind}, is in {directory}.",
        f"Created on {manifest.created.astimezone():%Y-%m-%d %H:%M} by the recipe {training.recipe}, "
        f"from {', '.join(file.name for file in training.data) or 'no file'}.",
        *([f"It is valid only {format_scope(contexts)}."] if contexts else []),
        f"On {training.held_out_rows} held-out rows of {training.rows}:",
        format_score_table(training.scores),
    ]
    return "\n".join([*lines, format_comparison_table(comparison)] if comparison else lines)
