"""Serialize operating points by variable name, so that they remain valid when the config or the model changes.

This is part of the format of observations.sqlite: see docs/reference/formats.md.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from beamtwin.config.schema import Config
from beamtwin.storage.manifest import Manifest
from beamtwin.storage.observation_store import get_variable_definitions

from .operating_points import OperatingPoint


def serialize_points(config: Config, manifest: Manifest, points: Sequence[OperatingPoint]) -> dict[str, Any]:
    """Return `points` as JSON data. Each point's values are in the order of the keys `inputs` and `outputs`."""
    definitions = get_variable_definitions(config)
    return {
        "model": manifest.version,
        "inputs": {name: definitions[name] for name in manifest.inputs},
        "outputs": {name: definitions.get(name) for name in manifest.outputs},
        "visits": [
            {
                "time": point.time,
                "row": point.row,
                "readings": point.observations,
                "repeats": point.repeat_count,
                "after_change": point.after_change,
                "bare": point.uncalibrated,
                "errors": point.standard_errors,
            }
            for point in points
        ],
    }


def deserialize_points(config: Config, manifest: Manifest, data: Mapping[str, Any]) -> list[OperatingPoint]:
    """Return the operating points in `data` that are still valid for `config` and `manifest`."""
    current = serialize_points(config, manifest, [])
    if current["inputs"] != data["inputs"] or (manifest.array_inputs and current["model"] != data["model"]):
        return []
    input_indices = [list(data["inputs"]).index(name) for name in current["inputs"]]
    output_indices = [
        list(data["outputs"]).index(name) if definition and (name, definition) in data["outputs"].items() else None
        for name, definition in current["outputs"].items()
    ]

    def reorder_outputs(values: Sequence[float]) -> list[float]:
        return [math.nan if column is None else values[column] for column in output_indices] if values else []

    points = (
        OperatingPoint(
            time=stored["time"],
            row=[stored["row"][index] for index in input_indices],
            observations=list(map(reorder_outputs, stored["readings"])),
            repeat_count=stored["repeats"],
            after_change=stored["after_change"],
            uncalibrated=stored["bare"],
            standard_errors=reorder_outputs(stored["errors"]),
        )
        for stored in data["visits"]
    )
    return [point for point in points if any(math.isfinite(value) for values in point.observations for value in values)]
