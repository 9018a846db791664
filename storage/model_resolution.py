"""Resolution of the model that a config currently selects, without importing torch."""

import logging

from beamtwin.config.schema import Config

from .model_directory import check_model
from .model_store import ModelStore, apply_promotion

log = logging.getLogger(__name__)


def resolve_current_model(config: Config, *, required: bool, context: str | None = None) -> Config:
    """Return `config` with the model promoted for `context`, if any, in place of its own, and validate its manifest.

    Unless a model is `required`, the result may have none (see `Config.has_model`).
    """
    selected = apply_promotion(config, context)
    if required or selected.has_model:
        check_model(selected)
    if required and config.context and not context:
        _warn_of_context_models(ModelStore(config), selected)
    return selected


def _warn_of_context_models(store: ModelStore, selected: Config) -> None:
    assignment = store.assign_models(store.list_promoted())
    for key in assignment.active_keys:
        if assignment.contexts[key]:
            directory = store.build_config(key).model
            usage = "is valid only" if directory == selected.model else "is not used here, but the agent serves it"
            log.warning("The model in %s %s %s", directory, usage, assignment.describe_contexts(key))
