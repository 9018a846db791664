"""Operators' run-time overrides of switches and goals (weights, targets and bounds). No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from beamtwin.config.pvs import CommandName, get_override_pv
from beamtwin.config.schema import Config

from .commands import GOAL_VERBS, Command, CommandRefusedError

# By PV: (operator's value, config's value at that time). An override lapses when the config's value changes.
GoalOverrides = Mapping[str, Sequence[float]]


def get_goal_values(config: Config) -> dict[str, float]:
    """Return the weights, targets and bounds of `config`, keyed by PV name."""
    goals = {}
    for name, objective in config.objectives.items():
        goals[get_override_pv(CommandName.WEIGHT, name)] = objective.weight
        if objective.target is not None:
            goals[get_override_pv(CommandName.TARGET, name)] = objective.target
    intervals = {name: tune.limits for name, tune in config.knobs.items()} | {
        name: (
            -math.inf if bounds.min is None else bounds.min,
            math.inf if bounds.max is None else bounds.max,
        )
        for name, bounds in config.constraints.items()
    }
    for name, (low, high) in intervals.items():
        goals |= {get_override_pv(CommandName.MIN, name): low, get_override_pv(CommandName.MAX, name): high}
    return goals


def apply_overrides(config: Config, overrides: GoalOverrides) -> Config:
    """Return `config` with those `overrides` applied whose base value still matches it."""
    if not overrides:
        return config
    configured_goals = get_goal_values(config)
    goals = configured_goals | {
        pv: value for pv, (value, base_value) in overrides.items() if configured_goals.get(pv) == base_value
    }

    def get_bounds(name: str) -> tuple[float, float]:
        min_pv = get_override_pv(CommandName.MIN, name)
        max_pv = get_override_pv(CommandName.MAX, name)
        valid_goals = goals if goals[min_pv] < goals[max_pv] else configured_goals
        return valid_goals[min_pv], valid_goals[max_pv]

    objectives = {
        name: objective.model_copy(
            update={
                "weight": goals[get_override_pv(CommandName.WEIGHT, name)],
                "target": goals.get(get_override_pv(CommandName.TARGET, name)),
            }
        )
        for name, objective in config.objectives.items()
    }
    constraints = {
        name: bounds.model_copy(
            update={
                key: bound if math.isfinite(bound) else None
                for key, bound in zip(("min", "max"), get_bounds(name), strict=True)
            }
        )
        for name, bounds in config.constraints.items()
    }
    knobs = {
        name: config.inputs[name].model_copy(update={"tune": tune.model_copy(update={"limits": get_bounds(name)})})
        for name, tune in config.knobs.items()
    }
    return config.model_copy(
        update={"objectives": objectives, "constraints": constraints, "inputs": config.inputs | knobs}
    )


def update_switches(config: Config, switches: Mapping[str, Any], command: Command) -> dict[str, Any]:
    """Return a copy of `switches` with `command` applied, or raise `CommandRefusedError`."""
    verb = command.verb
    name = command.variable or ""
    value = command.value
    if verb in GOAL_VERBS:
        return {**switches, "aims": _update_overrides(config, switches["aims"], verb, name, value)}
    if verb == CommandName.LOCK:
        other_locks = {*switches["locks"]} - {name}
        return {**switches, "locks": sorted(other_locks | {name} if value else other_locks)}
    return {**switches, "enabled" if verb == CommandName.ENABLE else "auto": bool(value)}


def _update_overrides(
    config: Config, overrides: GoalOverrides, verb: CommandName, name: str, value: float
) -> GoalOverrides:
    """Return `overrides` with the goal `verb` of `name` set to `value`. A bound may not exceed the config's."""
    configured_goals = get_goal_values(config)
    goals = get_goal_values(apply_overrides(config, overrides))
    pv = get_override_pv(verb, name)
    if not math.isfinite(value) and value != configured_goals[pv]:
        raise CommandRefusedError("put a finite number")
    goals[pv] = value
    if verb == CommandName.WEIGHT:
        if not 0 <= value <= 1e9:
            raise CommandRefusedError("put a weight from 0 to 1e9")
        if not any(goals[get_override_pv(verb, other)] for other in config.objectives):
            raise CommandRefusedError("at least one objective must have a non-zero weight")
    elif verb != CommandName.TARGET:
        min_pv = get_override_pv(CommandName.MIN, name)
        max_pv = get_override_pv(CommandName.MAX, name)
        if not configured_goals[min_pv] <= value <= configured_goals[max_pv]:
            raise CommandRefusedError(
                f"the config limits {name} to [{configured_goals[min_pv]:g}, {configured_goals[max_pv]:g}]"
            )
        if goals[min_pv] >= goals[max_pv]:
            raise CommandRefusedError(f"{min_pv} must stay below {max_pv}")
    return {key: [goals[key], configured_goals[key]] for key in configured_goals if goals[key] != configured_goals[key]}
