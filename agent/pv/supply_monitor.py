"""Decide whether an input's readback follows its setpoint, and whether a magnet is on its hysteresis branch. No I/O."""

from __future__ import annotations

import math

import numpy as np

from beamtwin.config import signal_rules
from beamtwin.config.steady_state import OBSERVATION_SECONDS
from beamtwin.config.variables import TOLERANCE_SIGMAS, Input

from .quantization import QuantizationDetector
from .signal_history import SignalHistory

NOISE_REFRESH_SECONDS = 0.25
FULL_HISTORY_REFRESH_SECONDS = 1.0
MIN_SETPOINT_CHANGE = 1e-6  # fraction of the range; above the rounding of a float32


class SupplyMonitor:
    """The state of one scalar input, from the histories of its PVs. Times are monotonic seconds."""

    def __init__(self, spec: Input, settle_seconds: float) -> None:
        self.spec = spec
        self._min_segment_seconds = settle_seconds + OBSERVATION_SECONDS
        self.setpoint = math.nan
        self.setpoint_time = -math.inf  # of the last change
        self.move_time = -math.inf  # of the last change of the setpoint, or of the readback beyond its tolerance
        self._reference_value = math.nan  # the readback after the last move
        self._noise = 0.0
        self._noise_expiry_time = -math.inf
        self._agreed_setpoint = math.nan  # the last setpoint that the readback agreed with, or else the first
        self._agreed_offset = math.nan
        self._missing_travel = 0.0  # in the direction of `approach`, to return to that branch
        self._is_last_change_reversed = False
        self._quantization = QuantizationDetector(spec.tune.max_step / 2) if spec.tune and spec.readback else None

    def add_setpoint(self, setpoint: float, now: float) -> bool:
        """Record `setpoint` at `now`, and return whether it differs from the previous one."""
        change = self.spec.compute_difference(setpoint, self.setpoint)
        self.setpoint = setpoint
        if self._quantization and change:
            self._quantization.add_setpoint(setpoint)
        if not abs(change) > 0:
            return False
        self.setpoint_time = now
        if (tune := self.spec.tune) and tune.approach and abs(change) > MIN_SETPOINT_CHANGE * self.spec.span:
            reverse_travel = change * math.copysign(1, tune.approach_offset)
            # A ramp cannot overshoot beyond `limits`, so a limit is on both branches.
            is_inside_limits = tune.limits[0] < setpoint < tune.limits[1]
            self._is_last_change_reversed = reverse_travel > 0 and is_inside_limits
            max_travel = abs(tune.approach_offset) * is_inside_limits
            self._missing_travel = min(max(self._missing_travel + reverse_travel, 0.0), max_travel)
        return True

    @property
    def is_reversed(self) -> bool:
        """Whether the setpoint was reached against `approach`, or with less than half of `overshoot`."""
        tune = self.spec.tune
        return self._is_last_change_reversed or bool(tune and self._missing_travel > abs(tune.approach_offset) / 2)

    def add_value(self, history: SignalHistory, now: float) -> bool:
        """Record the input's value from `history` at `now`, and return whether it has moved beyond its tolerance."""
        value = history.value
        if self._quantization and not math.isnan(value):
            self._quantization.add_readback(value)
        if math.isnan(self._reference_value):
            self._reference_value = value
        if (
            math.isnan(value)
            or self.spec.is_close(value, self._reference_value, self._noise)
            or self.spec.is_close(value, self._reference_value, self.get_noise(history, now))
        ):
            return False
        self._reference_value = value
        return True

    def get_noise(self, history: SignalHistory, now: float) -> float:
        """Return the standard deviation of the readback with `history`; 0 if it is not noisy at `now`."""
        if self.spec.readback and now >= self._noise_expiry_time:
            intervals = history.changes.intervals
            is_full = len(intervals) == signal_rules.HISTORY_LENGTH
            self._noise_expiry_time = now + (FULL_HISTORY_REFRESH_SECONDS if is_full else NOISE_REFRESH_SECONDS)
            # Without a setpoint, slow changes may be someone's moves, and leave time for observations anyway.
            is_current = (
                len(intervals) >= signal_rules.MIN_EVIDENCE_SAMPLES
                and (self.spec.setpoint or np.median(intervals) < self._min_segment_seconds)
                and now - history.arrival_time < signal_rules.compute_timeout(intervals)
            )
            self._noise = signal_rules.estimate_readback_noise(self.spec, history.changes.values) if is_current else 0.0
        return self._noise

    def get_uncertainty(self, history: SignalHistory, now: float) -> float:
        """Return `get_noise`, raised until the tolerance that follows from it covers the readback's quantisation."""
        max_error = self._quantization.max_error if self._quantization else 0.0
        return max(self.get_noise(history, now), max_error / TOLERANCE_SIGMAS)

    def is_following(self, history: SignalHistory, now: float) -> bool:
        """Return whether the readback with `history` has followed the setpoint at `now`, up to a constant offset."""
        spec = self.spec
        offset = spec.compute_difference(history.value, self.setpoint)
        if math.isnan(offset):
            return True
        tolerance = spec.get_tolerance(self.setpoint, self._noise)
        if abs(offset) > tolerance:
            tolerance = spec.get_tolerance(self.setpoint, self.get_uncertainty(history, now))
        if abs(offset) <= tolerance or math.isnan(self._agreed_offset):
            self._agreed_setpoint = self.setpoint
            self._agreed_offset = offset
        setpoint_change = spec.compute_difference(self.setpoint, self._agreed_setpoint)
        return bool(signal_rules.is_following(offset, self._agreed_offset, setpoint_change, tolerance))
