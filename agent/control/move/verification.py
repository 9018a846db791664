"""Decide whether a ramp that reached its target counts as applied, and explain what is unusual about it. No I/O."""

from __future__ import annotations

from beamtwin.agent.control.knob_bounds import is_same_setpoint
from beamtwin.config.pvs import ProposalState
from beamtwin.config.schema import Config

from .guards import is_violation_reduced
from .ramp import Ramp, RampPlan, RampStopError


def require_effective_puts(ramp: Ramp, plan: RampPlan) -> str:
    """Return a note on the setpoints that `ramp` left unchanged against `plan`. Raise `RampStopError` if all are."""
    moved_knobs = [name for name, end in plan.target.items() if plan.knobs[name].is_distinct(end)]
    unchanged_knobs = [
        name
        for name in moved_knobs
        if is_same_setpoint(plan.knobs[name].spec, ramp.knob_ramps[name].stored_position, plan.knobs[name].setpoint)
    ]
    if not unchanged_knobs:
        return ""
    names = ", ".join(unchanged_knobs)
    if len(unchanged_knobs) == len(plan.target):
        reason = f"a put had no effect: the record of {names} ignores puts, or rounds off so small a change"
        raise RampStopError(reason, ProposalState.FAILED, tuple(unchanged_knobs))
    return f" The setpoint of {names} is unchanged: its record ignores puts, or rounds off so small a change."


def describe_violated_guards(config: Config, ramp: Ramp) -> str:
    """Return a note on each guard that is outside its constraint at the end of the undo `ramp`."""
    values = {name: ramp.snapshot.measured[name].value for name in ramp.guards}
    return "".join(
        f" WARNING: {name} is {value:.4g}, outside its constraint."
        for name, value in values.items()
        if config.constraints[name].compute_violation(value)
    )


def require_guard_recovery(config: Config, ramp: Ramp, plan: RampPlan) -> str:
    """Return a note on the guards that `ramp` left violated. Raise `RampStopError` unless it improved each of them.

    These guards were violated at the start of `plan`, since any other would have stopped the ramp.
    """
    note = ""
    for name, start in plan.guard_baselines.items():
        end = ramp.snapshot.measured[name]
        if not config.constraints[name].compute_violation(end.value):
            continue
        change = f"{name} went from {start.value:.4g} to {end.value:.4g}"
        if not is_violation_reduced(config, name, start, end):
            raise RampStopError(f"the knobs arrived, but {change}, no nearer to its constraint")
        note += f" {change}, and is still outside its constraint."
    return note
