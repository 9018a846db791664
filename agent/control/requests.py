"""The I/O requests of the control core.

A control procedure is a generator that yields a request and is sent the response. It reads sequentially, yet uses no
socket, disk or clock, so a test can supply any response.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from beamtwin.agent.control.proposal_data import Proposal
from beamtwin.agent.snapshot import Settings
from beamtwin.config.pvs import KnobResult, ProposalState
from beamtwin.optimization.problem import OptimizationProblem
from beamtwin.storage.journal_entry import JournalEntry


@dataclass(frozen=True)
class ReadRequest:
    """Read the variables `names` from their IOCs, then the permits if `with_permits`. Other values come from monitors.

    The response is a `MachineSnapshot`, or None as soon as `should_cancel` returns True.
    """

    names: Sequence[str]
    with_permits: bool = True
    should_cancel: Callable[[], bool] | None = None


class PutStatus(NamedTuple):
    """The puts that have ended since the last status, and those that have not, by knob."""

    completed: Mapping[str, float | None]  # the setpoint just after the put; None if it could not be read
    failures: Mapping[str, str]  # the error messages
    pending: frozenset[str] = frozenset()


@dataclass(frozen=True)
class WriteRequest:
    """Put the setpoints `values`, of knobs with no pending put. The response is a `PutStatus`, even of a slow put."""

    values: Settings


@dataclass(frozen=True)
class PutStatusRequest:
    """Ask about the pending puts. The response is immediate: a `PutStatus`."""


@dataclass(frozen=True)
class JournalRequest:
    """Write `entry` to the journal. On failure, `JournalError` is thrown into the generator."""

    entry: JournalEntry


@dataclass(frozen=True)
class SleepRequest:
    """Wait for `seconds`."""

    seconds: float


@dataclass(frozen=True)
class SearchRequest:
    """Solve `problem`. The response is a list of options, best first; on failure, `ModelError` is thrown."""

    problem: OptimizationProblem


@dataclass(frozen=True)
class PredictRequest:
    """Predict at `inputs`. The response is a `Prediction`; on failure, `ModelError` is thrown."""

    inputs: Settings


@dataclass(frozen=True)
class PublishRequest:
    """Publish `message` and the other fields that are set. Completes without yielding to other tasks."""

    message: str
    state: ProposalState | None = None
    proposal: Proposal | None = None
    knob_results: Mapping[str, KnobResult] = field(default_factory=dict)
    completed_moves: int | None = None


@dataclass(frozen=True)
class ResetRequest:
    """Reset the calibration. The response is immediate: an error message, or None on success."""


@dataclass(frozen=True)
class AcknowledgeRequest:
    """Complete the client's put successfully while the procedure continues. The response is immediate."""


Request = (
    ReadRequest
    | WriteRequest
    | PutStatusRequest
    | JournalRequest
    | SleepRequest
    | SearchRequest
    | PredictRequest
    | PublishRequest
    | ResetRequest
    | AcknowledgeRequest
)
type Steps[Result] = Generator[Request, Any, Result]
