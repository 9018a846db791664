"""Hot reload of promoted models: load, validate and warm up in the background, then activate."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

import torch

from beamtwin.agent.errors import ModelError
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import Config
from beamtwin.storage.model_contexts import ModelAssignment, ModelKey
from beamtwin.storage.model_store import ModelStore
from beamtwin.surrogate.configured_model import load_configured_model

from .prediction.encoded_arrays import encode_arrays
from .prediction.model_catalog import ModelCatalog
from .prediction.predictor import Predictor
from .prediction.service import PredictionService
from .startup import make_model_free_config
from .worker_client import WorkerClient

log = logging.getLogger(__name__)

STORE_POLL_SECONDS = 0.5
RAMP_POLL_SECONDS = 0.02
POLLS_PER_RETRY = 20  # for a model that failed to load, whose files may have been restored
GIL_SWITCH_INTERVAL_SECONDS = 1e-4  # while a model loads; Python's default is 5 ms


@dataclass(frozen=True)
class ServedModel:
    """The models in use. `config` is restricted to what they can serve; `error_message` explains any fallback."""

    config: Config
    service: PredictionService
    promotions: list[int] | None  # as read from the model store; None if unreadable
    error_message: str | None = None
    catalog: ModelCatalog | None = None  # None if the predictor of `service` is the config's own, for all contexts


def load_initial_model(config: Config) -> ServedModel:
    """Load the promoted models of `config`, falling back through earlier promotions as a rollback would."""
    torch.set_num_threads(1)  # the agent's matrix products finish before a second thread wakes, also in loading
    store = ModelStore(config)
    error_message = None
    try:
        promotions: list[int] | None = store.list_promoted()
    except BeamtwinError as error:
        promotions = None
        error_message = f"The model promotions cannot be read: {error}."
    assignment = store.assign_models(promotions or [])
    predictors: dict[ModelKey, Predictor] = {}
    while key := next((key for key in assignment.active_keys if key and key not in predictors), None):
        try:
            predictors[key] = _load_validated_predictor(store.build_config(key))
        except (BeamtwinError, OSError) as error:
            error_message = error_message or f"The promoted model cannot be used: {error}."
            log.warning("%s", error_message)
            assignment = assignment.remove_model(key)
    if not predictors:
        config = config if config.has_model else make_model_free_config(config)
        predictors[None] = Predictor(config, load_configured_model(config))
    catalog = _complete_catalog(store, assignment, predictors)
    return ServedModel(config, PredictionService(catalog.select_predictor(None)), promotions, error_message, catalog)


def _complete_catalog(
    store: ModelStore, assignment: ModelAssignment, loaded: Mapping[ModelKey, Predictor]
) -> ModelCatalog:
    """Load the active models of `assignment` that are not `loaded`. Promoted ones can do without the config's own."""
    predictors = {}
    for key in assignment.active_keys:
        try:
            predictors[key] = loaded.get(key) or _load_validated_predictor(store.build_config(key))
        except (BeamtwinError, OSError) as error:
            if key or not predictors:
                raise
            log.warning("The contexts without a retrained model have none: %s.", error)
            return _complete_catalog(store, assignment.remove_model(key), {**loaded, **predictors})
    return ModelCatalog(assignment, predictors)


def _load_validated_predictor(config: Config) -> Predictor:
    if not config.has_model and make_model_free_config(config).outputs != config.outputs:
        raise BeamtwinError("running without a model changes the set of PVs, which requires a restart")
    predictor = Predictor(config, load_configured_model(config))
    try:
        predictor.backend.validate_model()
    except ModelError as error:
        raise BeamtwinError(f"{config.model}: {error}") from error
    return predictor


class ModelReloader:
    """A poller of the model store. `activate_model` runs between two PV updates and must not block."""

    def __init__(
        self,
        served_model: ServedModel,
        worker: WorkerClient,
        is_moving: Callable[[], bool],
        activate_model: Callable[[Predictor], None],
        report_message: Callable[[str], None],
    ) -> None:
        self._service = served_model.service
        self._catalog = served_model.catalog or ModelCatalog(
            ModelAssignment({None: ()}), {None: self._service.predictor}
        )
        self._context: str | None = None  # the last that was read
        self._last_promotions = served_model.promotions
        self._store = ModelStore(served_model.config)
        self._worker = worker
        self._is_moving = is_moving
        self._activate_model = activate_model
        self._report_message = report_message
        self.is_failing = bool(served_model.error_message)

    def switch_context(self, context: str) -> Predictor:
        """Return the predictor for the machine's new `context`, which the caller must activate unless it is current."""
        self._context = context
        return self._select_predictor()

    def _select_predictor(self) -> Predictor:
        predictor = self._catalog.select_predictor(self._context)
        if self._context is not None:
            predictor.set_context_warning(self._catalog.assignment.get_warning(self._context))
        return predictor

    async def run(self) -> None:
        """Reload the model whenever the promotions change, and retry a failed load periodically, until cancelled."""
        for poll_count in count(1):
            await asyncio.sleep(STORE_POLL_SECONDS)
            promotions = await self._read_promotions()
            should_retry = self.is_failing and poll_count % POLLS_PER_RETRY == 0
            if promotions is None or (promotions == self._last_promotions and not should_retry):
                continue
            try:
                if not await self._reload_model(promotions):
                    continue
                self.is_failing = False
            except Exception as error:  # on any failure, keep serving the current model
                self.is_failing = True
                if promotions != self._last_promotions:
                    reason = str(error) or type(error).__name__
                    self._report_message(
                        f"Still serving {self._service.predictor.name}; the promoted model cannot be used: {reason}."
                    )
            self._last_promotions = promotions

    async def _read_promotions(self) -> list[int] | None:
        try:
            return await asyncio.to_thread(self._store.find_promoted)
        except (BeamtwinError, OSError):  # journal errors are reported by the journal writer
            return None

    async def _reload_model(self, promotions: list[int]) -> bool:
        """Load and activate the models of `promotions`. Return False if the store changed again in the meantime."""
        with _shorten_gil_switch_interval():
            catalog = await asyncio.to_thread(self._load_catalog, promotions)
        if (predictor := catalog.select_predictor(self._context)) is not self._service.predictor:
            await self._worker.warm_up_model(predictor.backend)
        elif self.is_failing:
            self._report_message(f"Serving {predictor.name}, which is the current model again.")
        while await self._read_promotions() == promotions:
            if not self._is_moving():
                self._catalog = catalog
                previous_warning = self._service.predictor.trust.context_warning
                if (predictor := self._select_predictor()) is not self._service.predictor or (
                    predictor.trust.context_warning != previous_warning
                ):
                    self._activate_model(predictor)
                return True
            await asyncio.sleep(RAMP_POLL_SECONDS)
        return False

    def _load_catalog(self, promotions: list[int]) -> ModelCatalog:
        catalog = _complete_catalog(self._store, self._store.assign_models(promotions), self._catalog.predictors)
        current = self._service.predictor  # it keeps its calibration if a copy of its model is promoted
        predictors = {
            key: current if predictor.manifest.version == current.manifest.version else predictor
            for key, predictor in catalog.predictors.items()
        }
        catalog = replace(catalog, predictors=predictors)
        if (predictor := catalog.select_predictor(self._context)) is not current and current.encoding.arrays:
            predictor.set_encoding(encode_arrays(predictor.backend.model, current.encoding.arrays))
        return catalog


@contextmanager
def _shorten_gil_switch_interval() -> Iterator[None]:
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(previous_interval)
