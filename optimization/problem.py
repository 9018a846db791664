"""An optimization problem and its results, keyed by variable name. Importable without torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from beamtwin.config.schema import Constraint, Objective

if TYPE_CHECKING:
    from beamtwin.calibration.correction import Correction
    from beamtwin.calibration.guard_history import GuardSample

CONSTRAINT_MARGIN_SIGMAS = 2.0  # between a prediction and a constraint's bound


@dataclass(frozen=True)
class OptimizationProblem:
    """A request for better settings, starting from the inputs `current`."""

    current: Mapping[str, float]  # every input
    bounds: Mapping[str, tuple[float, float]]  # the knobs that may move; a phase's bounds may cross its wrap
    arrays: Mapping[str, Any] = field(default_factory=dict)  # one row of each array input
    correction: Correction | None = None
    extra_sigma: Any = None  # added to the sigma of each of the model's outputs, in quadrature
    objectives: Mapping[str, Objective] = field(default_factory=dict)  # override the config's
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    include_alternatives: bool = True  # whether to return other trade-offs between the objectives
    resolutions: Mapping[str, float] = field(default_factory=dict)  # by knob: moves are multiples of it
    readback_offsets: Mapping[str, float] = field(default_factory=dict)  # the model takes setpoint + this
    explores: bool = True  # whether probe moves are allowed
    guard_samples: Mapping[str, Sequence[GuardSample]] = field(default_factory=dict)  # of guards with `model: false`
    allows_guard_trial: bool = True  # whether a move may risk violating such a guard, to locate its bound
    # False only to diagnose why there is no improvement; such a result is never proposed.
    enforces_constraints: bool = True
    enforces_ranges: bool = True  # the dependent ranges, and the range of the training rows
    candidates: Sequence[Mapping[str, float]] = ()  # if given, the best of these settings is selected, without a search


class Improvement(NamedTuple):
    """An objective's predicted improvement, in its own units, with a 95 % interval."""

    expected: float
    low: float
    high: float


class GuardAction(Enum):
    """How a guard with `model: false` determined a move."""

    LIMIT = auto()  # a better move might violate it
    PROBE = auto()  # a safe move that measures it
    TRIAL = auto()  # a move that may violate it
    RETURN = auto()  # toward settings at which it was satisfied
    DESCENT = auto()  # a move that is predicted to reduce its violation
    IGNORED = auto()  # the move may violate it, since `enforces_constraints` is false


class GuardEffect(NamedTuple):
    """The `action` of the guards `names` on a move."""

    action: GuardAction
    names: tuple[str, ...]


@dataclass(frozen=True)
class MoveOption:
    """One result of an optimization: new settings, and their predicted improvement for each objective."""

    settings: Mapping[str, float]  # of the knobs in the problem's bounds
    improvements: Mapping[str, Improvement] = field(default_factory=dict)
    contributions: Mapping[str, float] = field(default_factory=dict)  # each knob's fraction of the improvement
    is_probe: bool = False  # chosen for its information gain rather than its improvement
    guard_effect: GuardEffect | None = None
