"""Remove the readings of a faulty diagnostic from the operating points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from beamtwin.storage.observation_store import Retraction

from .operating_points import OperatingPoint


def retract_readings(
    points: Sequence[OperatingPoint], output_index: int, retraction: Retraction
) -> list[OperatingPoint] | None:
    """Return copies of `points` without the readings of `retraction`, or None if they contain no such reading.

    `output_index` is the position of its output in an observation. A point with no reading left is omitted.
    """
    remaining_points = []
    is_changed = False
    for point in points:
        observations = [list(values) for values in point.observations]
        for values in observations:
            if point.time >= retraction.start_time and retraction.low <= values[output_index] <= retraction.high:
                values[output_index] = math.nan
                is_changed = True
        if observations := [values for values in observations if not all(map(math.isnan, values))]:
            remaining_points.append(replace(point, observations=observations))
    return remaining_points if is_changed else None
