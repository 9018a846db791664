"""The contexts in which a model is valid, and the choice of a model for each context."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path

from .manifest import Manifest
from .observation_store import OBSERVATIONS_FILENAME, ObservationStore, ObservationStoreError

ModelKey = int | None  # a number in the model store; None is the config's own model


def infer_contexts(manifest: Manifest, judged_on: str, state_directory: Path) -> tuple[str, ...]:
    """Return the contexts for which a model that records none may have been retrained; empty if it has none.

    The manifest counts the observations that were stored at the time, and `judged_on` ends at the last one it used.
    """
    counts = [file.rows for file in manifest.training.data if file.name == OBSERVATIONS_FILENAME]
    last_times: dict[str, float] = {}
    if counts:
        with suppress(ObservationStoreError):
            for observation in islice(ObservationStore(state_directory).read_observations(), counts[-1]):
                last_times[observation.context] = observation.time
    last_times.pop("", None)
    matches = [
        name for name, time in last_times.items() if f" to {datetime.fromtimestamp(time):%Y-%m-%d %H:%M}" in judged_on
    ]
    return tuple(matches or last_times)


def format_scope(contexts: Sequence[str]) -> str:
    """Return the `contexts` of a model as a phrase, which is empty if it is valid in all."""
    return f"for {' or '.join(contexts)}" if contexts else ""


@dataclass(frozen=True)
class ModelAssignment:
    """The `contexts` of each model, oldest promotion first: none for all, and several if it is unknown which."""

    contexts: Mapping[ModelKey, tuple[str, ...]]

    @property
    def active_keys(self) -> list[ModelKey]:
        """The models that serve in some context, newest promotion first."""
        names = {name for contexts in self.contexts.values() for name in contexts}
        selected = {self.select_model(name) for name in (*names, "")}
        return [key for key in reversed(list(self.contexts)) if key in selected]

    def select_model(self, context: str) -> ModelKey:
        """Return the newest model that is valid in `context`, or else the oldest."""
        valid_keys = [key for key, contexts in self.contexts.items() if not contexts or context in contexts]
        return valid_keys[-1] if valid_keys else next(iter(self.contexts))

    def get_warning(self, context: str) -> str | None:
        """Return the reason that the model selected for `context` may not apply there, or None."""
        if not (contexts := self.contexts[self.select_model(context)]) or contexts == (context,):
            return None
        if context in contexts:
            return "the model was retrained for one context and does not record which; retrain it"
        return f"the model was retrained {format_scope(contexts)}, and this context has none"

    def describe_contexts(self, key: ModelKey) -> str:
        """Return where the model `key` serves, as a phrase; empty if no active model has a context."""
        return format_scope(self.contexts[key]) or ("for every other context" if len(self.active_keys) > 1 else "")

    def remove_model(self, key: ModelKey) -> ModelAssignment:
        """Return the assignment without the model `key`."""
        return ModelAssignment({other: contexts for other, contexts in self.contexts.items() if other != key})
