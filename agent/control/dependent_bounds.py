"""Keep the inputs' dependent ranges (`at_least`, `at_most`) satisfied between the ends of a move. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping

from beamtwin.agent.snapshot import Settings
from beamtwin.config.variables import Input

from .knob_bounds import Interval, clip_to_interval, intersect_intervals


class DependentBounds:
    """The dependent bounds of `inputs`, each relaxed just enough to admit both `start` and `end`.

    A bound on an input that is missing from `start` is ignored.
    """

    def __init__(self, inputs: Mapping[str, Input], start: Settings, end: Settings) -> None:
        # (lower, upper, offset), for the inequality lower <= upper + offset
        inequalities = [
            (name, spec.at_most.input, spec.at_most.offset) for name, spec in inputs.items() if spec.at_most
        ]
        inequalities += [
            (spec.at_least.input, name, -spec.at_least.offset) for name, spec in inputs.items() if spec.at_least
        ]
        self._inequalities = [
            (lower, upper, max(offset, start[lower] - start[upper], end[lower] - end[upper]))
            for lower, upper, offset in inequalities
            if lower in start and upper in start
        ]
        self._end = end

    def get_interval(self, name: str, occupied: Mapping[str, Interval]) -> Interval:
        """Return the values of `name` that are legal wherever the other inputs are in their `occupied` intervals.

        An input that is missing from `occupied` is at `end`.
        """
        low = -math.inf
        high = math.inf
        for lower, upper, offset in self._inequalities:
            if name == lower:
                high = min(high, occupied.get(upper, (self._end[upper],))[0] + offset)
            elif name == upper:
                low = max(low, occupied.get(lower, (self._end[lower],))[-1] - offset)
        return low, high

    def limit_overshoots(self, target: Settings, turning_points: Settings) -> dict[str, float]:
        """Return `turning_points`, with each overshoot beyond the legal `target` shortened until it is legal."""
        occupied = {name: (value, value) for name, value in target.items()}
        for name, turning_point in turning_points.items():
            value = clip_to_interval(
                turning_point, intersect_intervals(target[name], self.get_interval(name, occupied))
            )
            occupied[name] = value, value
        return {name: value for name, (value, _) in occupied.items()}
