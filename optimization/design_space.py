"""The mapping from the unit cube of a design study to the model's inputs."""

from __future__ import annotations

import logging

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.ranges import InputRanges, compute_initial_values
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import InputRange
from beamtwin.surrogate.model import Model

log = logging.getLogger(__name__)


class DesignSpace:
    """The unit cube of the inputs that a study varies: the knobs, or all inputs if there are no knobs."""

    def __init__(self, config: Config, model: Model) -> None:
        initial_values = compute_initial_values(config.inputs)
        ranges = {}
        self.varied_names = list(config.knobs or config.inputs)
        for name, spec in config.inputs.items():
            covered_low, covered_high = model.manifest.inputs[name].covered
            low, high = spec.tune.limits if spec.tune else spec.range
            bounds = (
                (max(low, covered_low), min(high, covered_high))
                if name in self.varied_names
                else (initial_values[name], initial_values[name])
            )
            if bounds[0] > bounds[1]:
                raise BeamtwinError(
                    f"{config.file}: inputs.{name}: [{low:g}, {high:g}] is outside the training data's range "
                    f"[{covered_low:g}, {covered_high:g}]; retrain the model"
                )
            if name not in self.varied_names and spec.default is None:
                log.warning("%s has no default, so it is fixed at %g", name, initial_values[name])
            ranges[name] = InputRange(range=bounds, at_least=spec.at_least, at_most=spec.at_most)
        self._ranges = InputRanges(ranges)
        self._input_count = len(ranges)
        self._varied_indices = [list(ranges).index(name) for name in self.varied_names]
        self._model_order = [list(ranges).index(name) for name in model.manifest.inputs]
        has_defaults = all(config.inputs[name].default is not None for name in self.varied_names)
        self.reference = np.array([[*initial_values.values()]])[:, self._model_order] if has_defaults else None
        with np.errstate(divide="ignore", invalid="ignore"):  # a fixed input's range has zero width
            point = self._ranges.map_to_unit_cube(np.array([[*initial_values.values()]]))[:, self._varied_indices]
        self.reference_points = point[has_defaults & ((point >= 0) & (point <= 1)).all(axis=1)]  # 0 or 1 rows
        self._declared_ranges = InputRanges(config.inputs)

    def convert_to_rows(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the rows at `points` [n, varied], in the model's order, and their dependent-range violations [n].

        Only a fixed input can violate its dependent range.
        """
        unit_rows = np.zeros((len(points), self._input_count))
        unit_rows[:, self._varied_indices] = points
        rows = self._ranges.map_from_unit_cube(unit_rows)
        return rows[:, self._model_order], self._declared_ranges.compute_violation(rows)
