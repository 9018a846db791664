"""Select the config's outputs from a model's, and clip them to their physical limits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from beamtwin.agent.errors import ModelError
from beamtwin.calibration.operating_points import OperatingPoint
from beamtwin.calibration.output_limits import drop_violated_limits, find_physical_limits, get_output_limits
from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.model import Model

NOT_FINITE_MESSAGE = "the model gives no finite prediction for these inputs"


class OutputSelector:
    """The outputs `names` of `model`, with their limits."""

    def __init__(self, model: Model, names: Sequence[str]) -> None:
        outputs = model.manifest.outputs
        self._indices = [list(outputs).index(name) for name in names]
        self._spans = np.array([spec.range[1] - spec.range[0] for spec in outputs.values()])
        self._training_limits = get_output_limits(model)
        self._physical_limits = find_physical_limits(model)
        self._set_limits(self._training_limits)

    def _set_limits(self, training_limits: FloatArray) -> None:
        limits = training_limits.clip(*self._physical_limits)
        self._limits: list[list[float]] = limits[:, self._indices].tolist()

    def with_points(self, points: Sequence[OperatingPoint]) -> OutputSelector:
        """Return a copy with the physical limits, and those training limits that no reading in `points` far exceeds."""
        selector = copy(self)
        selector._set_limits(drop_violated_limits(self._training_limits, self._spans, points))
        return selector

    def select_values(self, values: NDArray[np.floating]) -> list[float]:
        """Return `values` [model outputs] in the order of `names`. Raise `ModelError` if one is not finite."""
        all_values = values.tolist()
        selected_values = [all_values[index] for index in self._indices]
        if not math.isfinite(sum(selected_values)):
            raise ModelError(NOT_FINITE_MESSAGE)
        return selected_values

    def clip_values(self, values: list[float]) -> list[float]:
        """Return the selected `values`, clipped to their limits."""
        lower_limits, upper_limits = self._limits
        return list(map(min, map(max, values, lower_limits), upper_limits))
