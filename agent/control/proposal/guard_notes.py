"""Describe how a guard with `model: false` determined a proposal. No I/O."""

from __future__ import annotations

from beamtwin.optimization.problem import GuardAction, GuardEffect

_TEMPLATES = {
    GuardAction.LIMIT: "The guard on {names} limits this move: its readings show that a better one might violate it.",
    GuardAction.PROBE: "The guard on {names} limits this move, which measures how it depends on the knobs.",
    GuardAction.TRIAL: "This move tests a new direction near the bound of the guard on {names}, which may stop it.",
    GuardAction.RETURN: "The guard on {names} is violated; this move returns toward settings that satisfied it.",
    GuardAction.DESCENT: "The guard on {names} is violated; its readings show that this move reduces the violation.",
}


def format_guard_note(effect: GuardEffect | None) -> str:
    """Return a sentence for the operator about `effect`; empty if no guard affected the move."""
    return _TEMPLATES.get(effect.action, "").format(names=", ".join(effect.names)) if effect else ""
