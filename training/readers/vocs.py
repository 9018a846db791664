"""Parse the `vocs` (variables, objectives, constraints) of Xopt 2 and 3."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from beamtwin.config.errors import BeamtwinError


@dataclass
class Vocs:
    """The optimization problem of one or more Xopt runs."""

    ranges: dict[str, list[float]] = field(default_factory=dict)  # bounds or discrete values, by variable
    outputs: dict[str, None] = field(default_factory=dict)  # an ordered set
    objectives: dict[str, str] = field(default_factory=dict)  # minimize or maximize
    constraints: dict[str, dict[str, float]] = field(default_factory=dict)  # min, max or both

    def merge(self, source: str, raw_vocs: Any) -> None:
        """Merge in one run's `raw_vocs`. Ranges widen to cover all runs; objectives and constraints are overwritten."""
        for section in ("variables", "objectives", "constraints", "observables"):
            entries = raw_vocs.get(section) if isinstance(raw_vocs, dict) else None
            if isinstance(entries, list):
                entries = {name: None for name in entries if isinstance(name, str)}
            if not isinstance(entries, dict):
                continue
            for name, entry in entries.items():
                try:
                    self._add_entry(section, name, entry)
                except (KeyError, TypeError, ValueError, AttributeError) as error:
                    raise BeamtwinError(f"{source}: vocs.{section}.{name}: not in Xopt's format ({error!r})") from error

    def _add_entry(self, section: str, name: str, entry: Any) -> None:
        if section == "variables":
            bounds: Any = entry.get("domain", entry.get("values", [])) if isinstance(entry, dict) else entry
            self.ranges.setdefault(name, []).extend(filter(math.isfinite, map(_parse_float, bounds)))
            return
        self.outputs[name] = None
        if section == "objectives":
            kind = (entry["type"] if isinstance(entry, dict) else entry).lower().removesuffix("objective")
            if kind in ("minimize", "maximize"):  # `explore` is ignored
                self.objectives[name] = kind
        elif section == "constraints":
            kind, value = (entry["type"], entry.get("value")) if isinstance(entry, dict) else entry
            kind = kind.lower().replace("_", "").removesuffix("constraint")
            if kind == "bounds":
                self.constraints[name] = dict(zip(("min", "max"), map(_parse_float, entry["range"]), strict=True))
            else:
                self.constraints[name] = {{"lessthan": "max", "greaterthan": "min"}[kind]: _parse_float(value)}


def _parse_float(text: Any) -> float:
    return float(str(text).lower().replace(".inf", "inf"))
