"""Debounce the findings of successive frames into the alarm that lowers TRUST."""

from __future__ import annotations

from beamtwin.surrogate.inference.array_inspection import CLEAR_SCORE, ArrayFinding

DEBOUNCE_SECONDS = 1.0
NORMAL_SCORE = 0.7  # a frame below it ends an alarm at once


class ArrayAlarm:
    """A clear finding takes effect at once, and a marginal one after `DEBOUNCE_SECONDS`. Times are monotonic."""

    def __init__(self) -> None:
        self._finding = ArrayFinding()
        self._change_time = 0.0  # when the frames became anomalous, or ceased to be
        self._alarm: ArrayFinding | None = None

    def add_finding(self, finding: ArrayFinding, now: float) -> None:
        """Record the `finding` of the newest frames."""
        if bool(finding.reason) != bool(self._finding.reason):
            self._change_time = now
        self._finding = finding

    def poll_alarm(self, now: float) -> ArrayFinding | None:
        """Return the finding that lowers TRUST at `now`, or None."""
        finding = self._finding
        is_clear = finding.score < NORMAL_SCORE or (finding.score > CLEAR_SCORE and not finding.may_be_transient)
        if is_clear or now - self._change_time >= DEBOUNCE_SECONDS:
            self._alarm = finding if finding.reason else None
        return self._alarm
