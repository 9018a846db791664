"""Interpretation of PV readings, shared by the agent and the archive importer. Values typed `Any` may be arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .variables import Condition, Measured

INVALID_SEVERITY = 3


class UnusableValueError(Exception):
    """A variable currently has no usable value. The message gives the reason."""


def reduce_reading(pv: str, value: Any, spec: Measured) -> float:
    """Reduce the reading `value` of `pv` to a scalar as `spec` specifies. NaN elements (no beam) are excluded."""
    if spec.reduce is None:
        if not isinstance(value, float):
            raise UnusableValueError(f"{pv} is an array; give `reduce` under `measured`")
        return value
    shots = np.ravel(value)
    if spec.last:
        shots = shots[-spec.last :]
    shots = shots[~np.isnan(shots)]
    if not shots.size:
        raise UnusableValueError(f"{pv} has no recent shot")
    with np.errstate(invalid="ignore"):
        if spec.reduce.startswith("p"):
            return float(np.percentile(shots, float(spec.reduce[1:])))
        return float(getattr(np, spec.reduce)(shots))


def combine_readings(readings: Sequence[Any], spec: Measured) -> Any:
    """Return the measured value from `readings`: one reduced, optionally averaged value for each of `spec.sources`."""
    return spec.scale * readings[0] / (readings[1] if spec.divide_by else 1.0)


def iter_bound_checks(condition: Condition, value: Any) -> Iterator[tuple[Any, str, float]]:
    """Yield (whether `value` violates it, relation for messages, bound) for each bound of `condition`."""
    if condition.equals is not None:
        yield value != condition.equals, "not", condition.equals
    if condition.min is not None:
        yield value < condition.min, "below", condition.min
    if condition.max is not None:
        yield value > condition.max, "above", condition.max
