"""Detect a readback that reports only multiples of a quantum, and so cannot match its setpoint more closely. No I/O."""

from __future__ import annotations

import math
from collections import deque

from beamtwin.config.grid import FLOAT32_ROUNDING, find_grid_spacing

READBACK_COUNT = 4
SETPOINT_COUNT = 64
MIN_GRID_POINTS = 3  # fewer lie on some grid by chance, so they must be on a decimal one
DECIMAL_MANTISSAS = (5.0, 2.5, 2.0, 1.0)
DECADE_COUNT = 3  # between the largest and the smallest quantum
RELATIVE_TOLERANCE = 1e-3  # of a quantum


class QuantizationDetector:
    """The quantisation of one supply's readback, whose quantum is at most `max_quantum`.

    An exact readback of a ramp also lies on a grid, so at least one of its values must never have been a setpoint.
    """

    def __init__(self, max_quantum: float) -> None:
        self._max_quantum = max_quantum
        self._readbacks = deque[float](maxlen=READBACK_COUNT)
        self._setpoints = deque[float](maxlen=SETPOINT_COUNT)
        self._was_setpoint = deque[bool](maxlen=READBACK_COUNT)  # for each of `_readbacks`
        self._max_error: float | None = None  # cached until the next value

    def add_setpoint(self, setpoint: float) -> None:
        """Record a new `setpoint`, whose update may have been overtaken by the readback's."""
        self._setpoints.append(setpoint)
        if self._readbacks and math.isclose(setpoint, self._readbacks[-1], rel_tol=FLOAT32_ROUNDING):
            self._was_setpoint[-1] |= len(self._setpoints) == 1 or len(self._readbacks) > 1
        self._max_error = None

    def add_readback(self, readback: float) -> None:
        """Record a new `readback`."""
        self._readbacks.append(readback)
        self._was_setpoint.append(readback in self._setpoints)
        self._max_error = None

    @property
    def max_error(self) -> float:
        """The largest difference from the setpoint that quantisation explains; 0 if there is no evidence of any."""
        if self._max_error is None:
            has_evidence = (
                self._setpoints and not all(self._was_setpoint) and self._readbacks[-1] != self._setpoints[-1]
            )
            self._max_error = self._compute_max_error() if has_evidence else 0.0
        return self._max_error

    def _compute_max_error(self) -> float:
        points = set(self._readbacks)
        spacing = find_grid_spacing({0.0, *points})
        if spacing < self._max_quantum / 10**DECADE_COUNT:
            return 0.0
        if len(points) >= MIN_GRID_POINTS and spacing <= self._max_quantum:
            return spacing * (1 - RELATIVE_TOLERANCE)  # it may truncate
        max_error = self._find_decimal_quantum(spacing) / 2
        if len(points) == 1:  # no evidence but the offset at startup
            initial_offset = abs(self._readbacks[0] - self._setpoints[0])
            max_error = initial_offset if initial_offset <= max_error * (1 + RELATIVE_TOLERANCE) else 0.0
        return max_error * (1 + RELATIVE_TOLERANCE)

    def _find_decimal_quantum(self, spacing: float) -> float:
        """Return the largest quantum such as 0.2 or 5 that divides `spacing`, or 0."""
        max_exponent = math.floor(math.log10(self._max_quantum))
        for exponent in range(max_exponent, max_exponent - DECADE_COUNT, -1):
            for quantum in (mantissa * 10.0**exponent for mantissa in DECIMAL_MANTISSAS):
                remainder = math.remainder(spacing, quantum) if spacing < math.inf else 0.0
                if quantum <= min(self._max_quantum, spacing * (1 + RELATIVE_TOLERANCE)) and (
                    abs(remainder) <= RELATIVE_TOLERANCE * quantum
                ):
                    return quantum
        return 0.0
