"""The definitions of the agent's PVs, shared by the servers, the screens and the docs."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import TYPE_CHECKING, Any, Literal, Protocol

from .arrays import Array, Axis
from .errors import BeamtwinError
from .schema import Config
from .variables import Variable

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_PV_NAME_LENGTH = 59  # EPICS base's limit for a record name
SIGNIFICANT_DIGITS = 5
THROTTLED_EVENT_MASK = 0x80  # an unused bit of the CA event mask: send only the latest value, after a short delay

TableValue = Mapping[str, Sequence[float] | Sequence[str]]
type PVValue = float | str | Sequence[float] | TableValue | NDArray[Any]


class TrustState(StrEnum):
    """The states of the TRUST PV."""

    OK = "OK"
    EXTRAPOLATING = "EXTRAPOLATING"
    DRIFTED = "DRIFTED"
    NO_DATA = "NO_DATA"
    SUSPECT = "SUSPECT"
    NO_BEAM = "NO_BEAM"


class ProposalState(StrEnum):
    """The states of the PROPOSAL:STATE PV."""

    IDLE = "IDLE"
    SEARCHING = "SEARCHING"
    READY = "READY"
    NO_GAIN = "NO_GAIN"
    APPLYING = "APPLYING"
    APPLIED = "APPLIED"
    REJECTED = "REJECTED"
    EXPIRED = "EXPIRED"
    ABORTED = "ABORTED"
    FAILED = "FAILED"


class ProposalKind(StrEnum):
    """The states of the PROPOSAL:KIND PV."""

    MOVE = "MOVE"
    PROBE = "PROBE"
    RUN = "RUN"
    OVERRIDE = "OVERRIDE"


class KnobResult(StrEnum):
    """The result of the last move for one knob."""

    UNCHANGED = "UNCHANGED"
    PENDING = "PENDING"
    REACHED = "REACHED"
    STOPPED = "STOPPED"
    RUNNING_ON = "RUNNING_ON"  # a self-ramping supply that could not be halted
    FAILED = "FAILED"
    RETURNED = "RETURNED"


class CommandName(StrEnum):
    """The names of the agent's command PVs."""

    PROPOSE = "PROPOSE"
    ACCEPT = "ACCEPT"
    REJECT = "REJECT"
    UNDO = "UNDO"
    RESTORE = "RESTORE"
    ENABLE = "ENABLE"
    ABORT = "ABORT"
    CHOOSE = "CHOOSE"
    RUN = "PROPOSE:RUN"
    AUTO = "PROPOSE:AUTO"
    RESET = "CAL:RESET"
    # These are prefixes, with one PV per variable.
    LOCK = "LOCK"
    WEIGHT = "WEIGHT"
    TARGET = "TARGET"
    MIN = "MIN"
    MAX = "MAX"


class DemoFault(StrEnum):
    """The PVs that inject faults into the demo's virtual machine. They have no prefix."""

    DETUNE = "DEMO:DETUNE"
    DRIFT = "DEMO:DRIFT"
    NO_PERMIT = "DEMO:NO_PERMIT"


class Alarm(Enum):
    """EPICS alarm (severity, status) pairs."""

    NONE = (0, 0)
    WARNING = (1, 15)  # MINOR, SOFT
    NO_INPUT = (3, 14)  # INVALID, LINK
    UNDEFINED = (3, 17)  # INVALID, UDF


class Publisher(Protocol):
    """The interface of a PV server."""

    def publish(
        self, values: Iterable[tuple[str, PVValue]], alarm: Alarm = Alarm.NONE, timestamp: int | None = None
    ) -> None:
        """Send the (name, value) pairs immediately, in order. `timestamp` is Unix time in ns; None means now."""


@dataclass(frozen=True)
class PVSpec:
    """The definition of one served PV: its type, write access and display metadata."""

    name: str  # without the prefix
    kind: Literal[
        "float", "waveform", "array", "integer", "enum", "string", "text", "table"
    ]  # text: a char waveform; table: PVA only
    description: str
    writers: Literal["nobody", "operators", "anyone"] = "nobody"
    units: str = ""
    limits: tuple[float, float] = (0, 0)
    states: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # of an array
    axes: tuple[Axis, ...] = ()
    constant: Sequence[float] = ()  # the value of a constant waveform

    @property
    def precision(self) -> int:
        """The number of decimals that shows five significant digits of the span of `limits`."""
        span = self.limits[1] - self.limits[0]
        digits = SIGNIFICANT_DIGITS - 1 - (math.floor(math.log10(span)) if span > 0 else 0)
        return min(max(digits, 0), 17)


def get_prediction_pv(output: str) -> str:
    """Return the name of the PV for the calibrated prediction of `output`."""
    return f"PRED:{output.upper()}"


def get_sigma_pv(prediction_pv: str) -> str:
    """Return the name of the PV for the standard deviation of `prediction_pv`."""
    return f"{prediction_pv}:SIGMA"


def append_sigma_pvs(prediction_pvs: Iterable[str]) -> list[str]:
    """Return `prediction_pvs`, followed by their sigma PVs in the same order."""
    mean_pvs = list(prediction_pvs)
    return [*mean_pvs, *map(get_sigma_pv, mean_pvs)]


def get_residual_pv(output: str) -> str:
    """Return the name of the PV for measured minus predicted `output`."""
    return f"{get_prediction_pv(output)}:RESIDUAL"


def get_extent_pv(array_pv: str) -> str:
    """Return the name of the PV for the axis ranges and sizes of `array_pv`."""
    return f"{array_pv}:EXTENT"


def make_array_pv(name: str, description: str, spec: Array) -> PVSpec:
    """Return the definition of the array PV `name`, with the units, shape and axes of `spec`."""
    return PVSpec(name, "array", description, units=spec.units, shape=spec.shape, axes=spec.axes)


def get_input_pv(name: str) -> str:
    """Return the name of the PV that mirrors the current value of input `name`."""
    return f"INPUT:{name.upper()}"


def get_whatif_pv(name: str) -> str:
    """Return the name of the PV for the what-if value of input `name`."""
    return f"WHATIF:{name.upper()}"


def get_whatif_prediction_pv(output: str) -> str:
    """Return the name of the PV for the what-if prediction of `output`."""
    return f"WHATIF:{get_prediction_pv(output)}"


def get_proposed_pv(knob: str) -> str:
    """Return the name of the PV for the proposed setpoint of `knob`."""
    return f"PROPOSAL:SET:{knob.upper()}"


def get_result_pv(knob: str) -> str:
    """Return the name of the PV for the last move's result for `knob`."""
    return f"PROPOSAL:RESULT:{knob.upper()}"


def get_override_pv(command: CommandName, name: str) -> str:
    """Return the name of the PV for the per-variable `command` on variable `name`."""
    return f"{command}:{name.upper()}"


def get_raw_prediction_pv(output: str) -> str:
    """Return the name of the PV for the uncalibrated prediction of `output`."""
    return f"{get_prediction_pv(output)}:RAW"


def get_gain_pv(name: str) -> str:
    """Return the name of the PV for the calibration gain of input `name`."""
    return f"CAL:GAIN:{name.upper()}"


def get_offset_pv(name: str) -> str:
    """Return the name of the PV for the calibration offset of input `name`."""
    return f"CAL:OFFSET:{name.upper()}"


def get_improvement_pvs(objective: str) -> tuple[str, str, str]:
    """Return the PV names for the expected improvement of `objective` and its lower and upper 95 % bounds."""
    pv = f"PROPOSAL:GAIN:{objective.upper()}"
    return pv, f"{pv}:LOW", f"{pv}:HIGH"


def get_contribution_pv(knob: str) -> str:
    """Return the name of the PV for the fraction of the improvement that is attributed to `knob`."""
    return f"PROPOSAL:SHARE:{knob.upper()}"


def get_travel_bound_pvs(knob: str) -> tuple[str, str]:
    """Return the PV names for the minimum and maximum setpoint of `knob` during the proposal."""
    return f"PROPOSAL:LOW:{knob.upper()}", f"PROPOSAL:HIGH:{knob.upper()}"


def get_options_pv(objective: str) -> str:
    """Return the name of the PV for the predicted `objective` of each Pareto option."""
    return f"PROPOSAL:OPTIONS:{objective.upper()}"


def get_measured_pv(output: str) -> str:
    """Return the name of the PV for the measured value of `output`."""
    return f"MEAS:{output.upper()}"


def get_proposal_prediction_pv(output: str) -> str:
    """Return the name of the PV for the prediction of `output` at the proposed setpoints."""
    return f"PROPOSAL:{get_prediction_pv(output)}"


TRUST = "TRUST"
HEARTBEAT = "HEARTBEAT"
MODEL = "MODEL"
MESSAGE = "MESSAGE"
PROPOSAL_ID = "PROPOSAL:ID"
PROPOSAL_STATE = "PROPOSAL:STATE"
PROPOSAL_TABLE = "PROPOSAL:TABLE"
UNDO_ID = "UNDO:ID"
WHATIF_MESSAGE = "WHATIF:MESSAGE"
PROPOSAL_KIND = "PROPOSAL:KIND"
PROPOSAL_MOVES = "PROPOSAL:MOVES"
PROPOSAL_DONE = "PROPOSAL:DONE"
PROPOSAL_OPTIONS = "PROPOSAL:OPTIONS"
PROPOSAL_OPTION = "PROPOSAL:OPTION"
HISTORY = "HISTORY"
PERMITTED = "PERMITTED"
CONFIG = "CONFIG"
CAL_MESSAGE = "CAL:MESSAGE"
CAL_VISITS = "CAL:VISITS"
TABLE_COLUMNS = {"id": int, "name": str, "units": str, "present": float, "proposed": float, "sigma": float}

_COMMON_PVS = (
    PVSpec(TRUST, "enum", "Reliability of the predictions", states=tuple(TrustState)),
    PVSpec(HEARTBEAT, "integer", "Increments once per second"),
    PVSpec(MODEL, "string", "Model version"),
    PVSpec(MESSAGE, "text", "Last event or refused command"),
    PVSpec(HISTORY, "text", "Recent events, newest first"),
    PVSpec(CONFIG, "string", "Config digest that screens must match"),
    PVSpec(PERMITTED, "integer", "1 while all permits are satisfied", limits=(0, 1)),
    PVSpec(WHATIF_MESSAGE, "text", "Reason why the what-if is INVALID"),
    PVSpec(PROPOSAL_ID, "integer", "Proposal ID, never reused"),
    PVSpec(PROPOSAL_STATE, "enum", "Proposal state", states=tuple(ProposalState)),
    PVSpec(PROPOSAL_TABLE, "table", "Complete proposal in one update"),
    PVSpec(PROPOSAL_KIND, "enum", "Proposal kind", states=tuple(ProposalKind)),
    PVSpec(PROPOSAL_MOVES, "integer", "Maximum number of moves"),
    PVSpec(PROPOSAL_DONE, "integer", "Number of moves completed in the run"),
    PVSpec(PROPOSAL_OPTIONS, "integer", "Number of options for CHOOSE"),
    PVSpec(PROPOSAL_OPTION, "integer", "Number of the proposed option"),
    PVSpec(CAL_MESSAGE, "text", "Calibration status"),
    PVSpec(CAL_VISITS, "integer", "Operating points in the calibration"),
    PVSpec(CommandName.RUN, "integer", "Put a move count to request a run", "operators"),
    PVSpec(CommandName.AUTO, "integer", "1 enables automatic proposals", "operators", limits=(0, 1)),
    PVSpec(CommandName.CHOOSE, "integer", "Put an option number to propose it", "operators"),
    PVSpec(CommandName.RESET, "integer", "Put 1 to reset the calibration", "operators"),
    PVSpec(UNDO_ID, "integer", "ID that UNDO accepts, or 0"),
    PVSpec(CommandName.PROPOSE, "integer", "Put 1 to request a proposal", "operators"),
    PVSpec(CommandName.ACCEPT, "integer", "Put the proposal ID to apply it", "operators"),
    PVSpec(CommandName.REJECT, "integer", "Put 1 to reject the proposal", "operators"),
    PVSpec(CommandName.UNDO, "integer", "Put the last move's ID to ramp back", "operators"),
    PVSpec(CommandName.RESTORE, "integer", "Put an ID to propose its initial values", "operators"),
    PVSpec(CommandName.ENABLE, "integer", "0 disables all writes", "operators", limits=(0, 1)),
    PVSpec(CommandName.ABORT, "integer", "Put 1 to stop a ramp immediately", "anyone"),
)


def iter_agent_pvs(config: Config, output_ranges: Mapping[str, tuple[float, float]]) -> Iterator[PVSpec]:
    """Yield every PV that the agent serves for `config`. The model's `output_ranges` become display limits."""
    yield from _COMMON_PVS
    is_calibrated = bool(config.calibrated_outputs)
    for name, spec in config.inputs.items():
        label = _get_label(name, spec)
        yield PVSpec(get_input_pv(name), "float", f"Present {label}", units=spec.units, limits=spec.range)
        yield PVSpec(get_whatif_pv(name), "float", f"What-if {label}", "anyone", spec.units, spec.range)
        if spec.tune:
            yield PVSpec(get_proposed_pv(name), "float", f"Proposed {label}", units=spec.units, limits=spec.tune.limits)
            yield PVSpec(get_result_pv(name), "enum", f"Last move of {label}", states=tuple(KnobResult))
            yield PVSpec(get_contribution_pv(name), "float", f"Contribution of {label}", limits=(0, 1))
            for pv, bound in zip(get_travel_bound_pvs(name), ("Minimum", "Maximum"), strict=True):
                yield PVSpec(pv, "float", f"{bound} proposed {label}", units=spec.units, limits=spec.tune.limits)
        if is_calibrated:
            for pv, qualifier, units, (low, high) in (
                (get_gain_pv(name), "Gain", "", (0.8, 1.2)),
                (get_offset_pv(name), "Offset", spec.units, (-spec.span / 5, spec.span / 5)),
            ):
                yield PVSpec(pv, "float", f"{qualifier} of {label}", units=units, limits=(low, high))
                yield PVSpec(
                    get_sigma_pv(pv),
                    "float",
                    f"Sigma of {qualifier.lower()} of {label}",
                    units=units,
                    limits=(0, high - low),
                )
    for pv, (command, name) in get_override_pvs(config).items():
        variable = config.inputs.get(name) or config.outputs[name]
        if command == CommandName.LOCK:
            yield PVSpec(pv, "integer", f"1 locks {_get_label(name, variable)}", "operators", limits=(0, 1))
        else:
            units = "" if command == CommandName.WEIGHT else variable.units
            yield PVSpec(pv, "float", f"{command.title()} of {_get_label(name, variable)}", "operators", units)
    for name, output in config.outputs.items():
        label = _get_label(name, output)
        units = output.units
        low, high = output_ranges.get(name, (0, 0))
        if output.measured:
            yield PVSpec(get_measured_pv(name), "float", f"Measured {label}", units=units, limits=(low, high))
        if not output.model:
            continue
        yield PVSpec(get_raw_prediction_pv(name), "float", f"Uncalibrated {label}", units=units, limits=(low, high))
        if name in config.objectives:
            yield PVSpec(get_options_pv(name), "waveform", f"Each option's {label}", units=units, limits=(low, high))
            for pv, qualifier in zip(get_improvement_pvs(name), ("Expected", "Minimum", "Maximum"), strict=True):
                yield PVSpec(pv, "float", f"{qualifier} gain in {label}", units=units, limits=(low - high, high - low))
        for pv, qualifier in (
            (get_prediction_pv(name), "Predicted"),
            (get_whatif_prediction_pv(name), "What-if"),
            (get_proposal_prediction_pv(name), "Expected"),
        ):
            yield PVSpec(pv, "float", f"{qualifier} {label}", units=units, limits=(low, high))
            yield PVSpec(get_sigma_pv(pv), "float", f"Sigma of {label}", units=units, limits=(0, (high - low) / 10))
        if output.measured:
            limits = ((low - high) / 10, (high - low) / 10)
            yield PVSpec(get_residual_pv(name), "float", f"Measured - predicted {label}", units=units, limits=limits)
    for name, array in config.array_outputs.items():
        yield make_array_pv(get_prediction_pv(name), f"Predicted {_get_label(name, array)}", array)
        ranges = [axis.range for axis in array.axes] or [(0, size) for size in array.shape]
        extents = [
            float(bound) for axis_range, size in zip(ranges, array.shape, strict=True) for bound in (*axis_range, size)
        ]
        yield PVSpec(
            get_extent_pv(get_prediction_pv(name)), "waveform", "Low, high and size of each axis", constant=extents
        )


def compute_config_digest(config: Config) -> str:
    """Return a digest of the parts of `config` that a screen must match to display a proposal correctly."""
    inputs = {name: (spec.units, spec.setpoint, bool(spec.tune)) for name, spec in config.inputs.items()}
    goals = {name: config.outputs[name].units for name in (*config.objectives, *config.constraints)}
    return hashlib.sha256(json.dumps([inputs, goals], sort_keys=True).encode()).hexdigest()[:12]


def get_override_pvs(config: Config) -> dict[str, tuple[CommandName, str]]:
    """Return the (command, variable name) of each per-variable command PV of `config`, by PV name."""
    target_names = [name for name, objective in config.objectives.items() if objective.target is not None]
    bounded_names = [*config.knobs, *config.constraints]
    names_by_command: dict[CommandName, Iterable[str]] = {
        CommandName.LOCK: config.knobs,
        CommandName.WEIGHT: config.objectives,
    }
    names_by_command |= {
        CommandName.TARGET: target_names,
        CommandName.MIN: bounded_names,
        CommandName.MAX: bounded_names,
    }
    return {
        get_override_pv(command, name): (command, name)
        for command, variable_names in names_by_command.items()
        for name in variable_names
    }


def _get_label(name: str, variable: Variable) -> str:
    return variable.description or name


def check_pv_names(config: Config) -> None:
    """Raise BeamtwinError if a PV name of `config` is too long or is not unique."""
    name_counts = Counter(config.prefix + pv.name for pv in iter_agent_pvs(config, {}))
    for name, count in name_counts.items():
        if len(name) > MAX_PV_NAME_LENGTH:
            raise BeamtwinError(
                f"{config.file}: the PV {name} is over EPICS's {MAX_PV_NAME_LENGTH} characters; "
                "shorten `prefix` or the variable's name"
            )
        if count > 1:
            raise BeamtwinError(f"{config.file}: two variables would share the PV {name}; rename one")
