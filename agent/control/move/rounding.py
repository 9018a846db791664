"""Distinguish a setpoint record's own rounding from another client's put, and keep rounding inside limits. No I/O."""

from __future__ import annotations

import math

from beamtwin.agent.control.knob_bounds import Interval, clip_to_interval
from beamtwin.config.grid import FLOAT32_ROUNDING, find_grid_spacing

MAX_GRID_POINTS = 16
MIN_SPACING_FRACTION = 1e-3  # of the largest rounding error; any values fit a finer grid
RELATIVE_TOLERANCE = 1e-4  # of a grid spacing
# A spacing that exceeds the largest rounding error by more than this factor is a multiple of the record's resolution.
MAX_SPACING_RATIO = 20.0
MIN_RESOLUTION_RATIO = 4.0  # assumed ratio of the resolution to a change that the record rounded off


class RoundingModel:
    """What one move's puts reveal about a record that starts at `start` and rounds by at most `max_error`.

    A record that rounds stores only points of one grid, each less than a grid spacing from the value that was put.
    """

    def __init__(self, start: float, max_error: float) -> None:
        self._start = start
        self.max_error = max_error
        self._grid_points: dict[float, None] = {}  # the values stored before the last put, oldest first
        self._error_range = 0.0, 0.0  # of stored value - put value, before the last put
        self._last_point: float | None = None
        self._last_error = 0.0

    def add_sample(self, stored: float, error: float) -> None:
        """Record that a new put left the record at `stored`, which exceeds the put value by `error`."""
        if self._last_point is not None:
            self._grid_points[self._last_point] = None
            if len(self._grid_points) > MAX_GRID_POINTS:
                del self._grid_points[next(iter(self._grid_points))]
        self._error_range = self._get_error_range()
        self.replace_sample(stored, error)

    def replace_sample(self, stored: float, error: float) -> None:
        """Correct the last sample, whose arguments are those of `add_sample`."""
        self._last_point = stored
        self._last_error = error

    def is_rounding(self, put: float, stored: float, is_delayed: bool) -> bool:
        """Return whether rounding explains `stored` as the result of `put`, the last sample's put.

        `is_delayed` means that the record held another value first. That leaves time for another client's put, so the
        test is stricter.
        """
        error = abs(stored - put)
        has_rounded = any(self._error_range)
        points = [*self._grid_points, stored]
        if not has_rounded and (self._grid_points or is_delayed):
            points += [self._start] if self._grid_points else [self._start, 0.0]
        spacing = find_grid_spacing(points)
        if (
            is_delayed
            and len(self._grid_points) < 2
            and not math.isclose(spacing, float(f"{spacing:.2g}"), rel_tol=1e-5)
        ):
            return False  # so few points fit some grid by chance, but hardly a decimal one
        if is_delayed and spacing < MIN_SPACING_FRACTION * self.max_error:
            return False
        if is_delayed:
            max_error = spacing / 2 * (1 + RELATIVE_TOLERANCE)
        else:
            max_error = spacing * (1 + RELATIVE_TOLERANCE if has_rounded else 1 - RELATIVE_TOLERANCE)
        return error <= min(max_error, self.max_error)

    @property
    def has_rounded(self) -> bool:
        return any(self._get_error_range())

    def limit_put(self, put: float, bounds: Interval) -> float:
        """Return the value nearest to `put` whose stored value is within `bounds`, which contain the current one."""
        put = clip_to_interval(put, bounds)
        current = self._start if self._last_point is None else self._last_point
        for sign, bound, opposing_error in zip((1, -1), reversed(bounds), self._get_error_range(), strict=True):
            if sign * (bound - put) >= self.max_error:
                continue
            spacing = self._get_spacing()
            distance = max(sign * (bound - current), 0.0)
            slack = RELATIVE_TOLERANCE * min(spacing, distance) + 4 * FLOAT32_ROUNDING * abs(bound)
            grid_distance = (distance + slack) // spacing * spacing if spacing < math.inf else 0.0
            if self.has_rounded and not opposing_error:  # it may always round toward this bound
                max_distance = max(grid_distance, distance - spacing)
            else:  # on any grid, a value up to half way is nearer to a point inside the bound than to one outside
                max_distance = max(grid_distance, distance / 2, distance - min(spacing / 2, self.max_error))
            if sign * (put - current) > max_distance + slack:
                put = current + sign * max_distance
        return put

    def estimate_resolution(self, previous_estimate: float) -> float:
        """Return the record's resolution; 0 if it does not round, or `previous_estimate` if no put contradicts that."""
        spacing = self._get_spacing()
        max_error = max(map(abs, self._get_error_range()))
        if not max_error:
            return previous_estimate if spacing >= previous_estimate * (1 - RELATIVE_TOLERANCE) else 0.0
        if spacing == math.inf:
            return max(previous_estimate, min(MIN_RESOLUTION_RATIO * max_error, self.max_error))
        is_plausible = max_error * (1 - RELATIVE_TOLERANCE) <= spacing <= MAX_SPACING_RATIO * max_error
        return spacing if is_plausible else previous_estimate

    def _get_error_range(self) -> Interval:
        return min(self._error_range[0], self._last_error), max(self._error_range[1], self._last_error)

    def _get_spacing(self) -> float:
        """Return a multiple of the record's resolution; infinity if it has held only one value."""
        points = {*self._grid_points} if self._last_point is None else {*self._grid_points, self._last_point}
        # A record that rounds puts may have been initialized between two grid points.
        return find_grid_spacing(points if self.has_rounded and len(points) > 1 else {*points, self._start})
