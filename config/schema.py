"""The schema of a machine's config file."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from .arrays import Array, ArrayInput, separate_arrays
from .errors import format_suggestion
from .ranges import InputRanges, compute_initial_values
from .registry import FEATURES, TRACKERS
from .section import (
    ConfigKeyError,
    ConfigSection,
    Interval,
    Name,
    NoneAsEmpty,
    Positive,
    Prefix,
    PVName,
    normalize_pv_name,
)
from .variables import Condition, Input, Measured, Output, Tune

UNTRAINED_SOURCE_KEYS = ("module",)  # config keys that specify a model in place of a model directory


class Objective(ConfigSection):
    """An output to minimize, maximize or bring to a target."""

    goal: Literal["minimize", "maximize", "target"] = Field(
        default="target", description="`minimize` or `maximize`. Omit it with `target`"
    )
    target: float | None = Field(default=None, description="The value to approach as closely as possible")
    weight: Positive = Field(default=1.0, description="The weight relative to the other objectives")

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            return raw
        if str(raw).lower() not in ("minimize", "maximize"):
            raise ValueError("write minimize, maximize or {target: VALUE}")
        return {"goal": raw.lower()}

    @model_validator(mode="after")
    def _check_goal(self) -> Self:
        if (self.goal == "target") != (self.target is not None):
            raise ValueError("give either `target` or a `goal` of minimize or maximize")
        return self

    def compute_cost(self, value: float) -> float:
        """Return the unweighted cost of the output's `value`; lower is better."""
        if self.target is not None:
            return abs(value - self.target)
        return value if self.goal == "minimize" else -value


class Constraint(ConfigSection):
    """Lower and upper bounds on an output."""

    min: float | None = Field(default=None, description="The minimum allowed value")
    max: float | None = Field(default=None, description="The maximum allowed value")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError(f"min {self.min:g} is not below max {self.max:g}; swap them")
        return self

    def compute_violation(self, value: float) -> float:
        """Return the distance by which `value` is outside the bounds; 0 if it is inside."""
        below = 0.0 if self.min is None else self.min - value
        return max(below, 0.0 if self.max is None else value - self.max, 0.0)


class Operator(ConfigSection):
    """A client that is authorized to command the agent."""

    host: Annotated[str, Field(min_length=1)] = Field(
        description="An IP address, or a host name that is resolved at startup"
    )
    user: str | None = Field(default=None, description="The client's user name. If omitted, any user on that host")


class Runs(ConfigSection):
    """The limits of a run, which makes several moves under one accept."""

    max_moves: Annotated[int, Field(ge=2, le=1000)] = Field(
        default=50, description="The maximum number of moves that one accept authorizes"
    )
    reach: Positive = Field(
        default=2.0, description="The maximum distance of a knob from the run's start, in multiples of `max_step`"
    )


def _expand_boolean(raw: Any) -> Any:
    """Convert `true` to a section with default values, and `false` to None."""
    if isinstance(raw, str | bool):
        with suppress(ValidationError):
            return {} if TypeAdapter(bool).validate_python(raw) else None
    return raw


class Safety(ConfigSection):
    """The authorization, permits and timing of writes to the machine."""

    operators: Annotated[tuple[Operator, ...], BeforeValidator(lambda raw: raw or ())] = Field(
        default=(), description="The clients that may command the agent. With none, the agent never writes"
    )
    permits: Annotated[dict[PVName, Condition], NoneAsEmpty] = Field(
        default_factory=dict, description="By PV: conditions that must all be satisfied before each step of a ramp"
    )
    settle: Annotated[float, Field(ge=0)] = Field(
        default=0.5,
        description="The beam's settling time after a ramp, in seconds. Readings in that time are not used for "
        "calibration. Measured constraints are monitored for this time plus their longest `window`",
    )
    expires: Positive = Field(default=120.0, description="The time for which a proposal stays valid, in seconds")
    on_violation: Literal["hold", "back"] = Field(
        default="hold",
        description="The action when a measured constraint stops a ramp: `hold` the current setpoints, or ramp "
        "`back` to the start of that move",
    )
    runs: Annotated[Runs | None, BeforeValidator(_expand_boolean)] = Field(
        default=None,
        description="Enables [runs](../how-to/operate.md#runs); `true` uses the defaults. "
        "Every objective must be `measured`",
    )


class Metrics(ConfigSection):
    """The address of the Prometheus metrics endpoint."""

    host: str = Field(default="127.0.0.1", description="The address to listen on")
    port: Annotated[int, Field(ge=0, le=65535)] = Field(default=9464, description="The TCP port; 0 selects a free one")


def _validate_argument_list(raw: Any) -> Any:
    if isinstance(raw, str):
        raise ValueError("write a list, as [python, run.py]; no shell is used")
    return raw


def _coerce_to_sequence(raw: Any) -> Any:
    return [raw] if isinstance(raw, str) else raw or ()


class TrackerChoice(ConfigSection):
    """The simulator: a built-in tracker, an entry point or an external command."""

    name: str | None = Field(
        default=None,
        description="".join(f"`{name}`, " for name in TRACKERS) + "or the name of an installed entry point",
    )
    command: Annotated[
        tuple[Annotated[str, Field(pattern=r"^[^\x00]*$")], ...], BeforeValidator(_validate_argument_list)
    ] = Field(default=(), description="Instead of `name`: a program and its arguments")
    files: Annotated[tuple[Path, ...], BeforeValidator(_coerce_to_sequence)] = Field(
        default=(),
        description="Files and directories under the config's directory to copy into each run's temporary directory: "
        "at most 10,000 files and 100 MB",
    )
    timeout: Annotated[float, Field(gt=0, le=10**7)] = Field(
        default=3600.0, description="The time limit for one run, in seconds"
    )
    at_once: Annotated[int, Field(ge=1, le=10_000)] | None = Field(
        default=None,
        description="The number of concurrent runs; by default, the core count divided by `threads`. On a cluster it "
        "limits the total, for example for licences, and the default is one per worker thread",
    )
    threads: Annotated[int, Field(ge=1, le=1024)] = Field(
        default=1, description="The value of `OMP_NUM_THREADS` and similar variables in each run"
    )

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        if isinstance(raw, str):
            return {"name": raw}
        return {"command": raw} if isinstance(raw, list) else raw

    @model_validator(mode="after")
    def _check_name_or_command(self) -> Self:
        if bool(self.name) == bool(self.command):
            raise ValueError("give either `name` or `command`")
        return self


def _validate_features_name(name: str) -> str:
    if name not in FEATURES:
        raise ValueError(f"unknown features '{name}'; {format_suggestion(name, FEATURES)}")
    return name


FeaturesName = Annotated[str, AfterValidator(_validate_features_name), Field(json_schema_extra={"enum": [*FEATURES]})]


def _describe_empty_range(spec: Input, preceding_inputs: dict[str, Input]) -> str | None:
    """Return the reason why values of `preceding_inputs` can make the range of `spec` empty, or None."""
    lower = spec.at_least
    upper = spec.at_most
    low = preceding_inputs[lower.input].range[1] + lower.offset if lower else -math.inf
    high = preceding_inputs[upper.input].range[0] + upper.offset if upper else math.inf
    if low >= spec.range[1]:
        return f"{lower} can reach {low:g} and the range ends at {spec.range[1]:g}"
    if high <= spec.range[0]:
        return f"{upper} can fall to {high:g} and the range starts at {spec.range[0]:g}"
    can_cross = lower.offset >= upper.offset if lower and upper and lower.input == upper.input else low >= high
    return f"{lower} can reach {upper}" if can_cross else None


class Config(ConfigSection):
    """The configuration of one machine. `load_config` makes its paths absolute."""

    name: str = Field(
        default="", description="The prefix of a model's version; by default, the name of the config file"
    )
    prefix: Prefix = Field(
        default="TWIN:",
        description="The prefix of every PV that the agent serves. A full PV name has at most 59 characters",
    )
    model: Path = Field(
        default=Path("model"),
        description="A model directory, or the name of a built-in machine. If the key is omitted and the default "
        "directory does not exist, the agent [learns without a model](../explanations/calibration.md#with-no-model)",
    )
    module: str | None = Field(
        default=None,
        description="Instead of `model`: the entry point of [your own torch module](../how-to/own-model.md)",
    )
    state: Path = Field(
        default=Path("state"),
        description="The [state directory](../how-to/deploy.md#state). For built-in machines it is in the user's data "
        "directory",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="The device that runs the model. `auto` selects CUDA if a GPU is available"
    )
    tracker: TrackerChoice | None = Field(
        default=None, description="The simulator used by `simulate`, `generate`, `design`, `machine` and `demo`"
    )
    cell_table: Path | None = Field(
        default=None,
        description=". ".join(
            f"With `tracker: {name}`: {entry.required_file}" for name, entry in TRACKERS.items() if entry.required_file
        ),
    )
    features: FeaturesName | None = Field(
        default=None,
        description="Physics features that are computed from the inputs and passed to the network: "
        + ", or ".join(entry.description for entry in FEATURES.values()),
    )
    inputs: dict[Name, Input] = Field(
        description="By name: the model's inputs. One with a `shape` is an [array](#arrays)"
    )
    outputs: dict[Name, Annotated[Output, NoneAsEmpty]] = Field(
        description="By name: the quantities that are predicted, measured or both. These may also be arrays"
    )
    array_inputs: dict[Name, ArrayInput] = Field(default_factory=dict)
    array_outputs: dict[Name, Array] = Field(default_factory=dict)
    array_rate: Annotated[float, Field(gt=0, le=1000)] = Field(
        default=5.0, description="The maximum rate at which arrays are read and published, in Hz"
    )
    unseen: Annotated[dict[str, Interval], NoneAsEmpty] = Field(
        default_factory=dict,
        description="By name: the ranges of tracker inputs that `generate` varies, but that are not model inputs",
    )
    objectives: Annotated[dict[str, Objective], NoneAsEmpty] = Field(
        default_factory=dict, description="By output: the quantities that proposals and `design` optimize"
    )
    constraints: Annotated[dict[str, Constraint], NoneAsEmpty] = Field(
        default_factory=dict,
        description="By output: bounds that proposals and `design` satisfy. A constraint on a measured output also "
        "guards ramps",
    )
    selection: Annotated[dict[str, Constraint], NoneAsEmpty] = Field(
        default_factory=dict,
        description="By output: bounds within which [`design`](../how-to/design.md) marks designs and selects one",
    )
    focus: Annotated[dict[str, Constraint], NoneAsEmpty] = Field(
        default_factory=dict, description="By output: training samples the rows within these bounds six times as often"
    )
    safety: Annotated[Safety, NoneAsEmpty] = Field(
        default_factory=Safety, description="Who may move the machine, and under which conditions"
    )
    metrics: Annotated[Metrics, NoneAsEmpty] = Field(
        default_factory=Metrics,
        description="The address at which the [Prometheus metrics](../how-to/deploy.md#metrics) are served",
    )
    context: Annotated[tuple[PVName, ...], BeforeValidator(_coerce_to_sequence)] = Field(
        default=(),
        description="One or more PVs, such as the ion species or the beam mode. Each combination of their values has "
        "[its own calibration](../explanations/calibration.md#contexts)",
    )
    calibrate: bool = Field(
        default=True, description="`false` serves uncalibrated predictions. Observations are still recorded"
    )
    auto_propose: bool = Field(default=False, description="The value of `PROPOSE:AUTO` until an operator sets it")
    pva: bool = Field(default=True, description="Whether to serve PV Access as well, if the `pva` extra is installed")

    _path: Path = Path()
    _has_explicit_model: bool = True

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        return separate_arrays(raw) if isinstance(raw, dict) else raw

    @property
    def file(self) -> Path:
        """The path that the config was read from, for error messages."""
        return self._path

    @property
    def untrained_source_key(self) -> str | None:
        """The one of `UNTRAINED_SOURCE_KEYS` that is set, or None."""
        return next((key for key in UNTRAINED_SOURCE_KEYS if getattr(self, key)), None)

    @property
    def has_model(self) -> bool:
        """Whether a model is expected. An explicitly configured one is required; only the default may be absent."""
        return bool(self.untrained_source_key) or self._has_explicit_model or self.model.exists()

    @property
    def all_inputs(self) -> dict[str, Input | ArrayInput]:
        return {**self.inputs, **self.array_inputs}

    @property
    def arrays(self) -> dict[str, Array]:
        return {**self.array_inputs, **self.array_outputs}

    @property
    def knobs(self) -> dict[str, Tune]:
        """The `tune` section of each input that proposals may move."""
        return {name: spec.tune for name, spec in self.inputs.items() if spec.tune}

    @property
    def predicted_outputs(self) -> dict[str, Output]:
        return {name: spec for name, spec in self.outputs.items() if spec.model}

    @property
    def observed_outputs(self) -> dict[str, Measured]:
        """The outputs whose measurements are recorded."""
        return {name: spec.measured for name, spec in self.predicted_outputs.items() if spec.measured and self.inputs}

    @property
    def calibrated_outputs(self) -> dict[str, Measured]:
        """The outputs that the model is calibrated to."""
        return self.observed_outputs if self.calibrate else {}

    @property
    def conditions(self) -> list[tuple[str, Condition]]:
        """The (PV, condition) pairs of every `valid_when` and every permit."""
        variables = [*self.all_inputs.values(), *self.outputs.values()]
        return [
            *(pair for spec in variables for pair in spec.valid_when.items()),
            *self.safety.permits.items(),
        ]

    @property
    def guards(self) -> dict[str, Constraint]:
        """The constraints on measured outputs, which are monitored during a ramp."""
        return {name: bounds for name, bounds in self.constraints.items() if self.outputs[name].measured}

    @property
    def learned_guards(self) -> dict[str, Measured]:
        """The guards that the model does not predict, whose dependence on the knobs is learned from their readings."""
        specs = {name: self.outputs[name] for name in self.constraints if self.knobs}
        return {name: spec.measured for name, spec in specs.items() if spec.measured and not spec.model}

    @model_validator(mode="after")
    def _check_variables_and_goals(self) -> Self:
        for section in ("objectives", "constraints", "selection", "focus"):
            for name in getattr(self, section):
                if name in self.array_outputs:
                    raise ConfigKeyError((section, name), "must be a scalar output, not an array")
                if name not in self.outputs:
                    raise ConfigKeyError((section, name), f"no such output; {format_suggestion(name, self.outputs)}")
                if section != "constraints" and name not in self.predicted_outputs:
                    raise ConfigKeyError((section, name), "must be a predicted output; remove `model: false`")
        if not self.all_inputs:
            raise ConfigKeyError(("inputs",), "no input is defined; give at least one")
        if not self.predicted_outputs and not self.array_outputs:
            remedy = "remove a `model: false`" if self.outputs else "give at least one"
            raise ConfigKeyError(("outputs",), f"no output is predicted; {remedy}")
        return self

    @model_validator(mode="after")
    def _check_run_requirements(self) -> Self:
        if self.safety.runs and not (self.objectives and self.objectives.keys() <= self.calibrated_outputs.keys()):
            message = "a run recalibrates after each move; give every objective `measured`, and enable `calibrate`"
            raise ConfigKeyError(("safety", "runs"), message)
        return self

    @model_validator(mode="after")
    def _check_unseen_names(self) -> Self:
        for name in self.unseen.keys() & {*self.all_inputs, *self.outputs, *self.array_outputs}:
            raise ConfigKeyError(("unseen", name), "is also an input or output; remove one of the two")
        return self

    @model_validator(mode="after")
    def _check_dependent_ranges(self) -> Self:
        preceding_inputs: dict[str, Input] = {}
        for name, spec in self.inputs.items():
            for key, bound in (("at_least", spec.at_least), ("at_most", spec.at_most)):
                if bound and bound.input not in preceding_inputs:
                    hint = (
                        "list that one first"
                        if bound.input in self.inputs
                        else format_suggestion(bound.input, preceding_inputs)
                    )
                    raise ConfigKeyError(("inputs", name, key), f"no input '{bound.input}' comes before it; {hint}")
                if bound and (spec.period or preceding_inputs[bound.input].period):
                    raise ConfigKeyError(
                        ("inputs", name, key), "a periodic input cannot be part of a dependent bound; remove `period`"
                    )
            if message := _describe_empty_range(spec, preceding_inputs):
                key = "at_least" if spec.at_least else "at_most"
                raise ConfigKeyError(("inputs", name, key), f"{message}, so the range can be empty; change a `range`")
            preceding_inputs[name] = spec
        if violation := InputRanges(self.inputs).describe_violation([*compute_initial_values(self.inputs).values()]):
            message = f"at the initial values, {violation}; give both inputs a feasible `default`"
            raise ConfigKeyError(("inputs", violation.split()[0], "default"), message)
        return self

    @model_validator(mode="after")
    def _check_cell_table(self) -> Self:
        file_trackers = [name for name, entry in TRACKERS.items() if entry.required_file]
        if bool(self.tracker and self.tracker.name in file_trackers) != (self.cell_table is not None):
            key = "cell_table" if self.cell_table else "tracker"
            message = f"`tracker: {' or '.join(file_trackers)}` and `cell_table: FILE` require each other; give both"
            raise ConfigKeyError((key,), message)
        return self

    @model_validator(mode="after")
    def _check_unique_names(self) -> Self:
        owners = {f"{name}_sigma".upper(): f"the uncertainty of {name}" for name in self.outputs}
        for section, names in (
            ("inputs", self.all_inputs),
            ("outputs", [*self.outputs, *self.array_outputs]),
        ):
            for name in names:
                if owner := owners.get(name.upper()):
                    raise ConfigKeyError((section, name), f"{owner} has this name (ignoring case); rename one")
                owners[name.upper()] = f"{section}.{name}"
        return self

    @model_validator(mode="after")
    def _check_generated_columns(self) -> Self:
        for section, variables in (
            ("inputs", self.all_inputs),
            ("outputs", self.outputs | self.array_outputs),
        ):
            for name, spec in variables.items() if self.tracker else ():
                column = spec.column
                if column and column.name.lower() == name.lower() and (column.scale, column.offset) != (1, 0):
                    message = "tables generated by the tracker would also be converted; give the column another name"
                    raise ConfigKeyError((section, name, "column"), message)
        return self

    @model_validator(mode="after")
    def _check_unique_setpoints(self) -> Self:
        owners = {normalize_pv_name(pv): f"a permit, as {pv}" for pv in self.safety.permits}
        for name, spec in self.inputs.items():
            if not spec.setpoint:
                continue
            if owner := owners.get(normalized_name := normalize_pv_name(spec.setpoint)):
                raise ConfigKeyError(
                    ("inputs", name, "setpoint"), f"{spec.setpoint} also belongs to {owner}; give each its own PV"
                )
            owners[normalized_name] = f"{name}, as {spec.setpoint}"
        return self
