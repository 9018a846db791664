"""The schema of `model.json`, the manifest of a model directory."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from beamtwin.config.arrays import Axis
from beamtwin.config.variables import Bound, Column, Input, Output

if TYPE_CHECKING:
    from beamtwin.config.array_types import FloatArray

SAMPLE_ROW_COUNT = 1024  # training rows that are stored with a model
CONTEXT_FORMAT = 2  # the first with `context`


class StoredSchema(BaseModel):
    """The base class of stored JSON objects: immutable, with finite numbers and no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Column(StoredSchema):
    name: str
    scale: Annotated[float, Field(gt=0)] | Annotated[float, Field(lt=0)]
    offset: float


class _Bound(StoredSchema):
    input: str
    offset: float


class _Axis(StoredSchema):
    name: str
    units: str
    range: tuple[float, float]


def _build_converters(
    schema: type[StoredSchema], config_class: type[BaseModel]
) -> tuple[PlainValidator, PlainSerializer]:
    """Return converters that store `config_class` as `schema`, which stays fixed when a release changes the config."""

    def extract_fields(raw: object) -> dict[str, Any]:
        return dict(schema.model_validate(raw, from_attributes=True))

    validator = PlainValidator(lambda raw: config_class.model_construct(**extract_fields(raw)))
    return validator, PlainSerializer(extract_fields)


StoredColumn = Annotated[Column, *_build_converters(_Column, Column)]
StoredBound = Annotated[Bound, *_build_converters(_Bound, Bound)]
StoredAxis = Annotated[Axis, *_build_converters(_Axis, Axis)]


class ModelVariable(StoredSchema):
    """The metadata of a scalar input or output."""

    units: str = ""
    column: StoredColumn | None = None
    pvs: tuple[str, ...] = ()
    range: tuple[float, float]  # an input's declared range; the minimum and maximum of an output's data


class InputRange(StoredSchema):
    """An input's range, and its bounds relative to other inputs."""

    range: tuple[float, float]
    at_least: StoredBound | None = None
    at_most: StoredBound | None = None


class ModelInput(InputRange, ModelVariable):
    """A scalar input of a model."""

    covered: tuple[float, float]  # the part of `range` that the training rows span
    default: float | None = None

    @classmethod
    def from_spec(cls, spec: Input, covered: tuple[float, float]) -> ModelInput:
        """Build the metadata of the input `spec`, whose training rows span `covered`."""
        return cls(covered=covered, **{key: getattr(spec, key) for key in cls.model_fields if key != "covered"})


class ModelOutput(ModelVariable):
    """A scalar output of a model."""

    spread: float  # a robust standard deviation over the training rows

    @classmethod
    def from_spec(cls, spec: Output, values: FloatArray) -> ModelOutput:
        """Build the metadata of the output `spec` from its training `values` [rows]."""
        import numpy as np  # loading a manifest does not require numpy

        interquartile_range = np.ptp(np.quantile(values, [0.25, 0.75]))
        robust_std = min(values.std(), 3 * interquartile_range or np.inf)  # outliers must not determine the scale
        extremes = values.min(), values.max()
        return cls(units=spec.units, column=spec.column, pvs=spec.pvs, range=extremes, spread=robust_std)


class ModelArray(StoredSchema):
    """An array input or output of a model."""

    units: str = ""
    column: StoredColumn | None = None
    pvs: tuple[str, ...] = ()
    shape: tuple[int, ...]
    axes: tuple[StoredAxis, ...] = ()
    normalized: bool = False


class Score(StoredSchema):
    """The accuracy metrics of one output. A metric is None where it is undefined, such as R² of a constant."""

    mape: float | None  # %, over the rows whose true value is not zero
    r2: float | None
    abs95: float | None  # the 95th percentile of the absolute errors
    coverage95: float | None  # fraction of rows within 1.96 sigma


class DataFile(StoredSchema):
    """The name, hash and row count of a training data file."""

    name: str
    sha256: str
    rows: int


class TrainingRecord(StoredSchema):
    """How a model was trained, and its scores by output."""

    recipe: str
    seed: int
    data: tuple[DataFile, ...]
    rows: int
    held_out_rows: int
    steps: int
    scores: dict[str, Score]


UNTRAINED = TrainingRecord(recipe="", seed=0, data=(), rows=0, held_out_rows=0, steps=0, scores={})


class Manifest(StoredSchema):
    """The contents of `model.json`."""

    format: int = 1  # the oldest format that holds the contents, so that an earlier release can read them
    name: str
    created: datetime
    kind: str  # the network's name and version, such as "residual-ensemble/1"
    architecture: dict[str, Any]
    inputs: dict[str, ModelInput]
    outputs: dict[str, ModelOutput]
    array_inputs: dict[str, ModelArray] = {}
    array_outputs: dict[str, ModelArray] = {}
    training: TrainingRecord
    tensors_sha256: str = ""  # set when the directory is written
    context: Annotated[str | None, Field(exclude_if=lambda value: value is None)] = None  # None: valid in all

    def restrict_to_context(self, context: str) -> Manifest:
        """Return a copy that is valid only in `context`. A release that would serve it in all cannot read that."""
        return self.model_copy(update={"context": context, "format": max(self.format, CONTEXT_FORMAT)})

    @property
    def version(self) -> str:
        """The name and a hash prefix, short enough for a Channel Access string."""
        name = self.name.encode()[:30].decode(errors="ignore")
        return f"{name}-{self.tensors_sha256[:8]}".removesuffix("-")
