"""Message fragments that proposals, moves and the PV check share."""

from __future__ import annotations

from beamtwin.agent.snapshot import Settings


def format_changes(before: Settings, after: Settings, digits: int = 6) -> str:
    """Return "name old -> new" for each variable in `after`, with `digits` significant digits."""
    return ", ".join(f"{name} {before[name]:.{digits}g} -> {value:.{digits}g}" for name, value in after.items())


def format_readback_mismatch(name: str, readback: float, setpoint: float) -> str:
    """Return the statement that the `readback` of the knob `name` differs from its `setpoint`."""
    return f"{name} reads {readback:.6g} but is set to {setpoint:.6g}"


def format_difference(old_value: float, new_value: float) -> str:
    """Return "from old to new", with enough digits to tell `old_value` from `new_value`."""
    digits = next((count for count in range(6, 17) if f"{old_value:.{count}g}" != f"{new_value:.{count}g}"), 6)
    return f"from {old_value:.{digits}g} to {new_value:.{digits}g}"
