"""Validate every model that an agent would serve, and test the one for the machine's present context."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from beamtwin.agent.startup import make_model_free_config
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.model_contexts import ModelKey
from beamtwin.storage.model_directory import check_model
from beamtwin.storage.model_store import ModelStore

from .result import CheckResult

if TYPE_CHECKING:
    from beamtwin.surrogate.model import Model


class ModelCheck:
    """The models of `config`. `results` holds the outcome of loading each."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._store = ModelStore(config)
        self._models: dict[ModelKey, Model] = {}
        self.results: list[CheckResult] = []
        try:
            self._assignment = self._store.assign_models(self._store.list_promoted())
        except BeamtwinError as error:
            self.results.append(CheckResult("problem", str(error)))
            return
        for key in self._assignment.active_keys:
            scope = self._assignment.describe_contexts(key)
            try:
                result = CheckResult("ok", self._load_model(key))
            except BeamtwinError as error:
                result = CheckResult("problem", str(error))
            self.results.append(CheckResult(result.level, f"{scope}: {result.message}") if scope else result)

    def _load_model(self, key: ModelKey) -> str:
        config = self._store.build_config(key)
        if not config.has_model:
            learned_outputs = ", ".join(make_model_free_config(config).calibrated_outputs)
            return f"no model: the agent will learn {learned_outputs} from observations alone"
        check_model(config)  # fail before the slow import of torch
        from beamtwin.surrogate.configured_model import load_configured_model

        model = self._models[key] = load_configured_model(config)
        return f"the model {model.manifest.version} matches the config, and runs on the {model.device.type.upper()}"

    def check_present_values(self, values: Mapping[str, Any], context: str | None) -> Iterator[CheckResult]:
        """Yield the warnings of the model for `context`, which is None if unreadable, about the variables' `values`."""
        if context is None or not self._models:
            return
        if warning := self._assignment.get_warning(context):
            yield CheckResult("warning", warning)
        elif model := self._models.get(self._assignment.select_model(context)):
            from .predictions import check_predictions

            yield from check_predictions(self._config, model, values)
