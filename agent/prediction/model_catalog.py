"""The loaded models among which the agent switches when the context changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from beamtwin.storage.model_contexts import ModelAssignment, ModelKey

from .predictor import Predictor


@dataclass(frozen=True)
class ModelCatalog:
    """A predictor for each active model of `assignment`."""

    assignment: ModelAssignment
    predictors: Mapping[ModelKey, Predictor]

    def select_predictor(self, context: str | None) -> Predictor:
        """Return the predictor for `context`, or the newest while no context has been read."""
        assignment = self.assignment
        return self.predictors[assignment.active_keys[0] if context is None else assignment.select_model(context)]
