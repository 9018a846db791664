"""Config sections for array variables, which have a `shape`: images, profiles and spectra."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Annotated, Any, Protocol, Self

from pydantic import BeforeValidator, Field, model_validator

from .errors import BeamtwinError
from .section import ConfigKeyError, ConfigSection, Interval, PVName, Units
from .variables import Variable

MAX_ARRAY_ELEMENTS = 2**20
MAX_DIMENSIONS = 3
MAX_IN_MEMORY_ELEMENTS = 2**29


class Axis(ConfigSection):
    """The name, units and physical range of one array dimension."""

    name: str = Field(description="The name of the coordinate")
    units: Units = Field(default="", description="At most 8 bytes")
    range: Interval = Field(description="From the outer edge of the first element to that of the last")


class Array(Variable):
    """An array variable. Elements are in row-major order, in files and in waveforms."""

    shape: Annotated[
        tuple[Annotated[int, Field(gt=0)], ...],
        BeforeValidator(lambda raw: raw if isinstance(raw, list | tuple) else [raw]),
    ] = Field(description="One to three sizes, with at most 1,048,576 elements in total")
    axes: tuple[Axis, ...] = Field(default=(), description="Optional: one axis for each size in `shape`")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pvs(self) -> tuple[str, ...]:
        return ()

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if not (1 < self.size <= MAX_ARRAY_ELEMENTS and len(self.shape) <= MAX_DIMENSIONS):
            limits = f"2 to {MAX_ARRAY_ELEMENTS:,} elements, in at most {MAX_DIMENSIONS} dimensions"
            raise ConfigKeyError(("shape",), f"an array must have {limits}; omit `shape` for a scalar")
        if self.axes and len(self.axes) != len(self.shape):
            raise ConfigKeyError(("axes",), f"expected one axis for each of the {len(self.shape)} sizes in `shape`")
        return self


class ArrayInput(Array):
    """An array input, which is read from a waveform or NTNDArray PV."""

    readback: PVName | None = Field(
        default=None, description="A waveform or NTNDArray PV whose element count matches `shape`"
    )
    normalize: bool | None = Field(
        default=None,
        description="Whether to divide the array by its sum, so that its total intensity has no effect. The default "
        "is `true` only for two-dimensional arrays",
    )

    @property
    def pvs(self) -> tuple[str, ...]:
        return (self.readback,) if self.readback else ()

    @property
    def normalized(self) -> bool:
        """Whether the array is divided by its sum. Images are by default: their brightness is mostly camera gain."""
        return len(self.shape) == 2 if self.normalize is None else self.normalize


class ArrayInputLike(Protocol):
    """An array input from a config or a model manifest."""

    @property
    def normalized(self) -> bool: ...


def find_array_error(spec: ArrayInputLike, values: Any) -> str | None:
    """Return the reason why `values`, one array of the correct size, is unusable as input `spec`, or None."""
    min_value = values.min()
    max_value = values.max()
    if not (math.isfinite(min_value) and math.isfinite(max_value)):
        return "has elements that are not finite"
    if spec.normalized and max_value <= 0:
        return "has no element above zero" if min_value else "is all zero"
    return None


def check_array_memory(row_count: int, arrays: Iterable[Any]) -> None:
    """Raise BeamtwinError if `row_count` rows of `arrays`, which each have a `shape`, would not fit in memory."""
    row_size = sum(math.prod(array.shape) for array in arrays)
    if row_count * row_size > MAX_IN_MEMORY_ELEMENTS:
        max_rows = MAX_IN_MEMORY_ELEMENTS // row_size
        raise BeamtwinError(
            f"the arrays of {row_count:,} rows exceed the memory limit; give {max_rows:,} rows at a time"
        )


def separate_arrays(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the raw config `raw` with its array variables moved to `array_inputs` and `array_outputs`.

    A file lists arrays and scalars together, but most code handles only one of the two kinds.
    """
    separated = dict(raw)
    for section in ("inputs", "outputs"):
        if f"array_{section}" in raw:
            raise ConfigKeyError((f"array_{section}",), f"unknown key; list them under `{section}`")
        if isinstance(variables := raw.get(section), dict):
            arrays = {name: spec for name, spec in variables.items() if isinstance(spec, dict) and "shape" in spec}
            separated[f"array_{section}"] = arrays
            separated[section] = {name: spec for name, spec in variables.items() if name not in arrays}
    return separated
