"""The state of the installed calibration relative to the observations. No I/O."""

from __future__ import annotations

from enum import Enum, auto


class FitState(Enum):
    """Whether the calibration includes the first measurement of each output at the current settings."""

    CURRENT = auto()  # it does; a fit may still be refining it
    RESTORING = auto()  # stored operating points await their first fit, and observation is suspended
    OUTDATED = auto()  # a first measurement awaits its fit, and proposals wait for that
    FAILED = auto()  # as CURRENT, but the last fit failed
    FAILED_OUTDATED = auto()  # as OUTDATED, but the last fit failed, so proposals do not wait


class FitStateMachine:
    """The transitions between the states of `FitState`. `error_message` is set in the two failed states."""

    def __init__(self) -> None:
        self.restart(has_unfitted_points=False)

    @property
    def is_pending(self) -> bool:
        """Whether a proposal should wait for a fit."""
        return self.state in (FitState.RESTORING, FitState.OUTDATED)

    @property
    def is_restoring(self) -> bool:
        """Whether there is no calibration yet to compare an observation with."""
        return self.state is FitState.RESTORING

    @property
    def has_unfitted_data(self) -> bool:
        return self.state not in (FitState.CURRENT, FitState.FAILED)

    @property
    def unfitted_reason(self) -> str | None:
        """The reason that TRUST is lowered in this state, or None."""
        if self.is_restoring:
            return "the calibration is being restored"
        return "the calibration cannot be fitted" if self.error_message else None

    def restart(self, has_unfitted_points: bool) -> None:
        """Start over for another context or model, which is restored first if it `has_unfitted_points`."""
        self.state = FitState.RESTORING if has_unfitted_points else FitState.CURRENT
        self.error_message = ""

    def handle_first_measurement(self) -> None:
        """Record that an output was measured for the first time at the current settings."""
        transitions = {FitState.CURRENT: FitState.OUTDATED, FitState.FAILED: FitState.FAILED_OUTDATED}
        self.state = transitions.get(self.state, self.state)

    def handle_success(self, is_refit_requested: bool) -> None:
        """Record a fit. If `is_refit_requested`, an observation arrived after that fit had started."""
        self.state = FitState.OUTDATED if self.has_unfitted_data and is_refit_requested else FitState.CURRENT
        self.error_message = ""

    def handle_failure(self, error_message: str) -> None:
        """Record that a fit failed with `error_message`."""
        self.state = FitState.FAILED_OUTDATED if self.has_unfitted_data else FitState.FAILED
        self.error_message = error_message

    def handle_no_points(self) -> None:
        """Record that a requested fit was skipped, because there is no operating point."""
        self.state = FitState.FAILED if self.error_message else FitState.CURRENT
