"""Promote a stored model or roll back a promotion, after validating the model."""

from __future__ import annotations

from dataclasses import replace

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.comparison import ModelComparison
from beamtwin.storage.model_contexts import format_scope
from beamtwin.storage.model_store import ModelStore, replace_model
from beamtwin.surrogate.configured_model import load_configured_model
from beamtwin.surrogate.model import Model

from .measurements import MeasurementSelection, find_context
from .pipeline import evaluate_candidate


def promote_model(config: Config, name: str | None, selection: MeasurementSelection, force: bool = False) -> str:
    """Promote the model `name`, and return a summary. An external model directory is copied into the store.

    Unless `force` is set, it must not be worse than the incumbent, by its stored comparison or on `selection`.
    """
    store = ModelStore(config)
    model_number, directory = store.find_model(name)
    promoted = store.list_promoted()
    candidate = _load_valid_model(replace_model(config, directory))
    version = candidate.manifest.version
    assignment = store.assign_models(promoted)
    contexts = store.read_contexts(model_number) if model_number else _get_recorded_contexts(config, candidate)
    context = contexts[0] if len(contexts) == 1 else ""
    scope = format_scope(contexts)
    if model_number and model_number == (assignment.select_model(context) if context else assignment.active_keys[0]):
        raise BeamtwinError(f"{version} is already the current model {scope}".rstrip())
    if context:
        if (selection.context or "") not in context:
            raise BeamtwinError(f"--context: {version} is valid only {scope}")
        selection = replace(selection, context=context)
    comparison: ModelComparison | None = None
    try:
        compared_context = context or (selection.context and find_context(config, selection))
        incumbent = load_configured_model(store.build_config(assignment.select_model(compared_context or "")))
        stored_comparison = store.read_comparison(model_number) if model_number and not selection.files else None
        if stored_comparison and stored_comparison.incumbent == incumbent.manifest.version:
            comparison = stored_comparison
        elif not incumbent.is_placeholder:
            comparison = evaluate_candidate(config, candidate, incumbent, selection)
    except BeamtwinError as error:
        if not force:
            raise BeamtwinError(f"{version} cannot be evaluated: {error}. --force promotes it anyway") from error
    verdict = f" It is {comparison.verdict} on {comparison.judged_on}." if comparison else ""
    if comparison and comparison.is_worse and not force:
        raise BeamtwinError(f"{version} is not promoted.{verdict} --force promotes it anyway")
    model_number = model_number or store.add_model(candidate.save, comparison)
    if not contexts and any(assignment.contexts[key] for key in assignment.active_keys):
        scope = "for every context, in place of their own models"
    terms = filter(None, [f"Promoted model {model_number}", version, scope, "by force" if force else ""])
    message = f"{', '.join(terms)}.{verdict}"
    details = comparison.model_dump(mode="json") if comparison else None
    store.set_promoted(promoted, [*promoted, model_number], message, forced=force, comparison=details)
    return message


def roll_back(config: Config) -> str:
    """Undo the latest promotion of `config`, and return a summary."""
    store = ModelStore(config)
    if not (promoted := store.list_promoted()):
        raise BeamtwinError("no model is promoted, so there is nothing to roll back")
    assignment = store.assign_models(promoted[:-1])
    contexts = store.read_contexts(promoted[-1])
    try:
        previous_model = _load_valid_model(store.build_config(assignment.select_model(contexts[0] if contexts else "")))
    except BeamtwinError as error:
        raise BeamtwinError(f"the previous model cannot be used: {error}; or promote another") from error
    version = "none" if previous_model.is_placeholder else previous_model.manifest.version
    scope = f", {format_scope(contexts)}" if contexts else ""
    message = f"Rolled back from model {promoted[-1]} to {version}{scope}."
    store.set_promoted(promoted, promoted[:-1], message)
    return message


def _get_recorded_contexts(config: Config, model: Model) -> tuple[str, ...]:
    return (model.manifest.context,) if config.context and model.manifest.context else ()


def _load_valid_model(config: Config) -> Model:
    model = load_configured_model(config.model_copy(update={"device": "cpu"}))
    if error_message := model.find_validation_error():
        raise BeamtwinError(f"{config.model}: {error_message}")
    return model
