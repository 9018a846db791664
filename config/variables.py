"""Config sections for scalar inputs and outputs. All values are in the units of their PVs."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .section import ConfigKeyError, ConfigSection, Interval, NoneAsEmpty, Positive, PVName, Units

REDUCTIONS = ("mean", "median", "min", "max", "sum", "std")
BOOLEAN_LITERALS = {"true": 1, "on": 1, "yes": 1, "false": 0, "off": 0, "no": 0}
TOLERANCE_SIGMAS = 6.0  # the minimum tolerance of a noisy readback; two samples rarely differ by more


class Column(ConfigSection):
    """The column of a variable in a data file: value = scale * column + offset."""

    name: str = Field(description="The column header in the data file")
    scale: float = Field(default=1.0, description="The factor by which the column is multiplied")
    offset: float = Field(default=0.0, description="The offset that is added after scaling")

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        return {"name": raw} if isinstance(raw, str) else raw

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.scale == 0:
            raise ConfigKeyError(("scale",), "must not be 0; omit `scale` for the default of 1")
        return self


class Bound(ConfigSection):
    """A range bound that depends on another input: that input's value plus `offset`."""

    input: str = Field(description="The name of an input that is listed earlier")
    offset: float = Field(default=0.0, description="The offset that is added to that input's value")

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        if not isinstance(raw, str):
            return raw
        # A name may contain a hyphen, so a minus sign must be preceded by a space.
        match = re.fullmatch(r"\s*([^\s+]+)\s*(?:(\+|(?<=\s)-)\s*(\S+)\s*)?", raw)
        if not match:
            raise ValueError("write an input's name, alone or as `NAME + 10` or `NAME - 10`")
        return {"input": match[1], "offset": match[2] + match[3] if match[2] else 0}

    def __str__(self) -> str:
        return f"{self.input} {'-' if self.offset < 0 else '+'} {abs(self.offset):g}".removesuffix(" + 0")


class Tolerance(ConfigSection):
    """The maximum difference at which two values count as equal."""

    absolute: Annotated[float, Field(ge=0)] = Field(default=0.0, description="In the input's units")
    percent: Annotated[float, Field(ge=0)] = Field(
        default=0.0,
        description="A percentage of the value, or of a tenth of the range if that is larger. It is added to "
        "`absolute`",
    )

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            return raw
        text = str(raw).strip()
        return {"percent": text[:-1].strip()} if text.endswith("%") else {"absolute": text}


class Condition(ConfigSection):
    """A requirement on a PV's value and age. The PV must also be connected and not INVALID."""

    equals: float | None = Field(default=None, description="The required value. An enum is compared by its index")
    min: float | None = Field(default=None, description="The minimum allowed value")
    max: float | None = Field(default=None, description="The maximum allowed value")
    max_age: Positive | None = Field(
        default=None,
        description="The maximum time since the PV last updated, in seconds. It replaces the [learnt "
        "timeout](../explanations/signals.md#stopped-and-frozen-signals)",
    )

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        return raw if isinstance(raw, dict) else {"equals": BOOLEAN_LITERALS.get(str(raw).lower(), raw)}

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if all(value is None for _, value in self):
            raise ValueError("give the required value, or any of `equals`, `min`, `max` and `max_age`")
        bounds = [value for value in (self.min, self.equals, self.max) if value is not None]
        if bounds != sorted(bounds):
            raise ValueError("no value satisfies this condition; it requires min <= equals <= max")
        return self


def _validate_reduction(name: str) -> str:
    percentile = re.fullmatch(r"p(\d+(\.\d+)?)", name)
    if name not in REDUCTIONS and not (percentile and float(percentile[1]) <= 100):
        raise ValueError(f"write one of {', '.join(REDUCTIONS)}, or a percentile such as p80")
    return name


class Measured(ConfigSection):
    """The measurement of an output: scale * reduce(pv) / divide_by, with each PV averaged over `window` seconds."""

    pv: PVName = Field(description="The diagnostic's PV")
    divide_by: PVName | None = Field(default=None, description="A PV to divide by, such as an upstream current")
    scale: float = Field(default=1.0, description="The factor by which the result is multiplied")
    reduce: Annotated[str, AfterValidator(_validate_reduction)] | None = Field(
        default=None,
        description="For a waveform: `mean`, `median`, `min`, `max`, `sum`, `std`, or a percentile such as `p80`. "
        "NaN elements are excluded",
    )
    last: Annotated[int, Field(gt=0)] | None = Field(
        default=None,
        description="The number of trailing elements to reduce, for a buffer that ends with its newest shots. "
        "`safety.settle` must cover the time that they span",
    )
    window: Annotated[float, Field(ge=0, le=600)] = Field(
        default=0.0, description="The time over which each PV is averaged before the division, in seconds"
    )
    static: bool = Field(
        default=False,
        description="`true` for a record that never processes, although its value is always current. Otherwise a ramp "
        "waits for [new readings of a guard](../explanations/safety.md#during-a-move)",
    )

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        return {"pv": raw} if isinstance(raw, str) else raw

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.scale == 0:
            raise ConfigKeyError(("scale",), "must not be 0; omit `scale` for the default of 1")
        return self

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.pv, self.divide_by) if self.divide_by else (self.pv,)


class Tune(ConfigSection):
    """The limits and ramp parameters of a knob."""

    limits: Interval = Field(
        description="Hard limits, within `range`. A phase whose limits span its period may wrap around"
    )
    max_step: Positive = Field(description="The maximum change of the knob in one move")
    resolution: Positive | None = Field(
        default=None,
        description="The smallest change that the supply can make. Moves are integer multiples of it. By default it "
        "is [estimated from the readback](../explanations/optimization.md#the-smallest-move)",
    )
    ramp_rate: Positive | None = Field(
        default=None, description="The maximum change per second. Required, except with `ramp: device`"
    )
    ramp: Literal["agent", "device"] = Field(
        default="agent",
        description="`device` for a supply that ramps itself after a put. That requires a `readback`",
    )
    timeout: Positive | None = Field(
        default=None,
        description="The time in seconds to wait for a put to complete, and for the readback in addition to its update "
        "interval; by default 5, or 30 with `ramp: device`",
    )
    window: Positive | None = Field(
        default=None,
        description="The maximum distance of proposals from the value at which tuning started. Tuning restarts when "
        "another client moves the knob",
    )
    approach: Literal["above", "below"] | None = Field(
        default=None, description="The direction from which every setpoint is approached, for a magnet with hysteresis"
    )
    overshoot: Positive | None = Field(
        default=None,
        description="With `approach`: the distance by which a ramp passes its target before reversing; by default a "
        "fifth of `max_step`. It counts toward `max_step`",
    )

    @property
    def readback_timeout(self) -> float:
        """Seconds to wait for the readback."""
        return self.timeout or (30.0 if self.ramp == "device" else 5.0)

    @property
    def max_resolution(self) -> float:
        """The largest `resolution` at which half of `max_step` still allows more than one move size."""
        return self.max_step / 4

    @property
    def approach_offset(self) -> float:
        """The signed offset from a target to the point from which it is approached."""
        sign = {"above": 1, "below": -1, None: 0}[self.approach]
        return sign * (self.overshoot or self.max_step / 5)

    @model_validator(mode="after")
    def _check_ramp_parameters(self) -> Self:
        if self.ramp == "agent" and self.ramp_rate is None:
            raise ConfigKeyError(("ramp_rate",), "missing; give the maximum change per second, or `ramp: device`")
        if self.resolution and self.resolution > self.max_resolution:
            raise ConfigKeyError(
                ("resolution",),
                f"{self.resolution:g} is over a quarter of `max_step` ({self.max_step:g}); raise `max_step`",
            )
        if self.overshoot and not self.approach:
            raise ConfigKeyError(("overshoot",), "requires `approach`; add `approach`, or remove `overshoot`")
        if self.overshoot and self.overshoot >= self.max_step:
            raise ConfigKeyError(("overshoot",), "counts toward `max_step`; it must be smaller than `max_step`")
        return self


class Variable(ConfigSection):
    """The keys that all inputs and outputs have."""

    units: Annotated[Units, BeforeValidator(lambda raw: raw or "")] = Field(
        default="", description="At most 8 bytes, which is the limit of Channel Access"
    )
    description: Annotated[str, BeforeValidator(lambda raw: raw or "")] = Field(
        default="", description="Shown on screens, and in the PVs' `.DESC`"
    )
    column: Column | None = Field(default=None, description="The variable's column in a data file")
    valid_when: Annotated[dict[PVName, Condition], NoneAsEmpty] = Field(
        default_factory=dict,
        description="By PV: conditions that must be satisfied for the value to be valid. A condition without a PV, "
        "such as `{min: 0}`, applies to the variable's own PV",
    )

    @classmethod
    def _expand_shorthand(cls, raw: Any) -> Any:
        """Assign a `valid_when` condition that names no PV to the variable's own PV."""
        conditions = raw.get("valid_when") if isinstance(raw, dict) else None
        if not isinstance(conditions, dict) or not (keys := conditions.keys() & Condition.model_fields):
            return raw
        variable_pv = raw.get("readback") or raw.get("setpoint") or raw.get("measured")
        variable_pv = variable_pv.get("pv") if isinstance(variable_pv, dict) else variable_pv
        if not isinstance(variable_pv, str):
            raise ConfigKeyError(("valid_when",), "this variable has no PV; write {PV: condition}")
        other_conditions = {pv: condition for pv, condition in conditions.items() if pv not in keys}
        return {**raw, "valid_when": {**other_conditions, variable_pv: {key: conditions[key] for key in keys}}}


class Input(Variable):
    """A scalar input of the model."""

    range: Interval = Field(description="The range over which the model is trained. Training requires no other key")
    at_least: Bound | None = Field(
        default=None, description="A lower bound that depends on another input. `range` also applies"
    )
    at_most: Bound | None = Field(default=None, description="An upper bound that depends on another input")
    default: float | None = Field(
        default=None, description="The value of an input with no PV, or with no column in a table"
    )
    setpoint: PVName | None = Field(
        default=None, description="The setpoint PV. It is written only if the input has `tune`"
    )
    readback: PVName | None = Field(
        default=None, description="The readback PV. Predictions use it, or the setpoint if there is none"
    )
    tolerance: Tolerance | None = Field(
        default=None,
        description="A readback within this distance has reached its setpoint, and a smaller change counts as "
        "jitter. It is widened to 6 sigma of the readback's noise, and does not limit the minimum size of a move",
    )
    period: Positive | None = Field(
        default=None,
        description="The period of a phase, such as 360. Readings are wrapped into the range, and differences are "
        "taken modulo the period",
    )
    tune: Tune | None = Field(
        default=None,
        description="Makes the input a knob, which proposals may move. Requires a floating-point `setpoint`",
    )

    @property
    def pvs(self) -> tuple[str, ...]:
        """The readback and the setpoint, where configured. Predictions use the first."""
        return tuple(pv for pv in (self.readback, self.setpoint) if pv)

    @property
    def span(self) -> float:
        return self.range[1] - self.range[0]

    def get_tolerance(self, value: float, noise: float = 0.0) -> float:
        """Return the absolute tolerance at `value`, widened if a readback's standard deviation `noise` requires it."""
        if noise:
            return max(self.get_tolerance(value), TOLERANCE_SIGMAS * noise)
        if self.tolerance is None:
            # A supply holds its setpoint precisely. A read-only input, such as a source current, has more jitter.
            if not self.setpoint:
                return max(self.span, min(abs(value), 3 * self.span)) / 20
            return max(self.span / 200, (self.tune and self.tune.resolution) or 0.0)
        # A purely relative tolerance would be zero at a value of zero.
        return self.tolerance.absolute + self.tolerance.percent / 100 * max(abs(value), self.span / 10)

    def compute_difference(self, value: float, reference: float) -> float:
        """Return `value` - `reference`, wrapped to ±`period` / 2 for a periodic input."""
        if self.period is None:
            return value - reference
        return (value - reference + self.period / 2) % self.period - self.period / 2

    def is_close(self, value: float, reference: float, noise: float = 0.0) -> bool:
        """Return whether `value` is within tolerance of `reference`, given a readback's standard deviation `noise`."""
        return abs(self.compute_difference(value, reference)) <= self.get_tolerance(reference, noise)

    def wrap_phase(self, value: float, interval: tuple[float, float] | None = None) -> float:
        """Return `value` shifted by whole periods into, or nearest to, `interval` (by default `range`)."""
        low, high = interval or self.range
        if self.period is None or low <= value <= high:
            return value
        return (low + high) / 2 + self.compute_difference(value, (low + high) / 2)

    @model_validator(mode="after")
    def _check_default_and_tune(self) -> Self:
        low, high = self.range
        range_message = f"outside the trained range [{low:g}, {high:g}]"
        if self.default is not None and not low <= self.default <= high:
            raise ConfigKeyError(("default",), f"{self.default:g} is {range_message}; move it inside")
        if self.tune and not (low <= self.tune.limits[0] and self.tune.limits[1] <= high):
            raise ConfigKeyError(("tune", "limits"), f"{range_message}; narrow the limits, or train on a wider range")
        if self.tune and not self.setpoint:
            raise ConfigKeyError(("tune",), "there is no PV to write; add `setpoint`, or remove `tune`")
        if self.tune and self.tune.ramp == "device" and not self.readback:
            raise ConfigKeyError(
                ("tune", "ramp"), "`device` needs a readback to detect the end of the ramp; add `readback`"
            )
        if self.tune and self.get_tolerance(0) >= self.tune.max_step:
            raise ConfigKeyError(
                ("tolerance",), f"{self.get_tolerance(0):g} is not below `max_step`; set a smaller tolerance"
            )
        return self


class Output(Variable):
    """A scalar output, which is predicted, measured or both."""

    measured: Measured | None = Field(default=None, description="The diagnostic that measures the output")
    model: bool = Field(default=True, description="`false` for an output that is only measured, as a learned guard")
    importance: Positive = Field(default=1.0, description="The weight of the output's error in training")
    position: float | None = Field(
        default=None,
        description="The position along the beamline, in metres. Screens plot outputs that have a position and the "
        "same units as a profile",
    )

    @property
    def pvs(self) -> tuple[str, ...]:
        """The PV that holds this output without scaling or division, if there is one."""
        measured = self.measured
        return (measured.pv,) if measured and not measured.divide_by and measured.scale == 1 else ()

    @model_validator(mode="after")
    def _check_predicted_or_measured(self) -> Self:
        if not self.model and not self.measured:
            raise ConfigKeyError(("model",), "this output would be neither predicted nor measured; add `measured`")
        return self
