"""Input ranges that depend on other inputs: mapping to and from the unit cube, and bound checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from .variables import Bound

RELATIVE_TOLERANCE = 1e-9  # a fraction of the range, so that a value on its bound counts as inside


class InputWithRange(Protocol):
    """An input from a config or a model manifest."""

    @property
    def range(self) -> tuple[float, float]: ...

    @property
    def at_least(self) -> Bound | None: ...

    @property
    def at_most(self) -> Bound | None: ...


class InputWithDefault(InputWithRange, Protocol):
    """An input that may also have a default value."""

    @property
    def default(self) -> float | None: ...


def compute_initial_values(inputs: Mapping[str, InputWithDefault]) -> dict[str, float]:
    """Return the default of each of `inputs`, or else the midpoint of the range that the preceding inputs allow."""
    values: dict[str, float] = {}
    for name, spec in inputs.items():
        low = max(spec.range[0], values[spec.at_least.input] + spec.at_least.offset) if spec.at_least else spec.range[0]
        high = min(spec.range[1], values[spec.at_most.input] + spec.at_most.offset) if spec.at_most else spec.range[1]
        values[name] = (low + high) / 2 if spec.default is None else spec.default
    return values


class InputRanges:
    """The feasible region of `inputs`. Rows are numpy arrays or torch tensors [rows, inputs], in that order."""

    def __init__(self, inputs: Mapping[str, InputWithRange]) -> None:
        self._names = list(inputs)
        self._specs = list(inputs.values())
        # (input index, sign, reference input index, bound), with the constraint sign * (value - bound) >= 0
        self._dependent_bounds = [
            (index, sign, self._names.index(bound.input), bound)
            for index, spec in enumerate(self._specs)
            for sign, bound in ((1, spec.at_least), (-1, spec.at_most))
            if bound
        ]

    @property
    def has_dependent_bounds(self) -> bool:
        return bool(self._dependent_bounds)

    def _compute_bounds(self, rows: Any, index: int) -> tuple[Any, Any]:
        low, high = self._specs[index].range
        limits = {
            sign: (rows[:, reference_index] + bound.offset).clip(low, high)
            for bounded_index, sign, reference_index, bound in self._dependent_bounds
            if bounded_index == index
        }
        return limits.get(1, low), limits.get(-1, high)

    def map_from_unit_cube(self, unit_rows: Any) -> Any:
        """Map `unit_rows` in 0..1 linearly onto each input's dependent range (Eq. 1 of arXiv:2210.11451)."""
        rows = unit_rows * 1.0  # a float copy, for both numpy and torch
        for index in range(len(self._specs)):
            low, high = self._compute_bounds(rows, index)
            rows[:, index] = low + (high - low) * unit_rows[:, index]
        return rows

    def map_to_unit_cube(self, rows: Any) -> Any:
        """Map `rows` to the unit cube, which decorrelates the inputs (Eq. 2 of arXiv:2210.11451)."""
        unit_rows = rows * 1.0
        for index in range(len(self._specs)):
            low, high = self._compute_bounds(rows, index)
            unit_rows[:, index] = (rows[:, index] - low) / (high - low)
        return unit_rows

    def compute_violation(self, rows: Any) -> Any:
        """Return the total violation [rows] of the dependent bounds, as fractions of the ranges; 0 if feasible."""
        total = 0.0 * rows[:, 0]
        for index, sign, reference_index, bound in self._dependent_bounds:
            low, high = self._specs[index].range
            violation = sign * (rows[:, reference_index] + bound.offset - rows[:, index]) / (high - low)
            total = total + (violation - RELATIVE_TOLERANCE).clip(min=0)
        return total

    def describe_violation(self, row: Sequence[float], tolerances: Sequence[float] | None = None) -> str | None:
        """Describe the first dependent bound that `row` violates by more than its inputs' `tolerances`, or return None.

        The message starts with the name of the input.
        """
        for index, sign, reference_index, bound in self._dependent_bounds:
            low, high = self._specs[index].range
            limit = row[reference_index] + bound.offset
            tolerance = (
                tolerances[index] + tolerances[reference_index] if tolerances else RELATIVE_TOLERANCE * (high - low)
            )
            if sign * (limit - row[index]) > tolerance:
                relation = "at least" if sign > 0 else "at most"
                return f"{self._names[index]} is {row[index]:g}, and must be {relation} {bound} = {limit:g}"
        return None
