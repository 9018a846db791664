"""The fast path of `predict` for a mapping of scalars, which optimisers call in a loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .columns import build_columns
from .evaluator import NetworkEvaluator
from .session import InferenceSession

_NO_HEADER = object()  # the header of an input that takes its default, which no row contains


class _RowPredictor:
    """An inference session, with the mapping from the last call's keys to the model's inputs."""

    def __init__(self, model: NetworkEvaluator) -> None:
        # The recorded graph outlives the caller's inference and autocast modes.
        with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False):
            self._session = InferenceSession(model)
        self._headers: list[Any] | None = None
        self._conversions: list[tuple[Any, float, float]] = []  # header, scale, offset

    def __call__(self, model: NetworkEvaluator, row: Mapping[Any, float]) -> dict[str, float]:
        if (headers := list(row)) != self._headers:
            self._conversions = _resolve_conversions(model, row)
            self._headers = headers
        inputs = [row.get(header, 0.0) * scale + offset for header, scale, offset in self._conversions]
        self._session.inputs[:] = inputs
        model.warn_of_extrapolation(self._session.rows)
        if not all(map(math.isfinite, inputs)):
            return dict.fromkeys(model.output_headers, math.nan)
        values = self._session.replay()[:, 0].T.ravel().tolist()
        for index in model.unknown_sigma_indices:
            values[2 * index + 1] = math.nan
        return dict(zip(model.output_headers, values, strict=True))


def _resolve_conversions(model: NetworkEvaluator, row: Mapping[Any, float]) -> list[tuple[Any, float, float]]:
    columns = build_columns(row, model.manifest)[0]
    inputs = model.manifest.inputs
    columns.read_inputs(inputs, model.defaults)  # raises if a required input is missing
    matches = {name: columns.find_column(name, spec) for name, spec in inputs.items()}
    return [
        (match[0], match[1].scale, match[1].offset) if match else (_NO_HEADER, 0.0, model.defaults[name] or 0.0)
        for name, match in matches.items()
    ]


_idle_predictors: WeakKeyDictionary[NetworkEvaluator, list[_RowPredictor]] = WeakKeyDictionary()


def predict_single_row(model: NetworkEvaluator, row: Mapping[Any, float]) -> dict[str, float]:
    """Return each output and `<output>_sigma` for `row`. Concurrent threads use separate inference sessions."""
    idle_predictors = _idle_predictors.setdefault(model, [])
    try:
        predictor = idle_predictors.pop()
    except IndexError:
        predictor = _RowPredictor(model)
    predicted = predictor(model, row)
    idle_predictors.append(predictor)
    return predicted
