"""Publish values among which a sigma or an interval may be unknown."""

from __future__ import annotations

import math
from collections.abc import Sequence

from beamtwin.config.pvs import Alarm, Publisher, PVValue


def publish_with_unknowns(
    publisher: Publisher, values: Sequence[tuple[str, PVValue]], alarm: Alarm = Alarm.NONE, timestamp: int | None = None
) -> None:
    """Publish the NaN scalars of `values` with the UNDEFINED alarm, and then the others with `alarm`."""
    if unknown_values := {pv: value for pv, value in values if isinstance(value, float) and math.isnan(value)}:
        publisher.publish(list(unknown_values.items()), Alarm.UNDEFINED, timestamp)
        values = [pair for pair in values if pair[0] not in unknown_values]
    publisher.publish(values, alarm, timestamp)
