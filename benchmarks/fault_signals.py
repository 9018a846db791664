"""The faults of the campaign that fail quietly: imperfect signals, and changes of the hidden truth."""

import common  # noqa: F401 (extends sys.path)
from imperfect_machine import ROLE_SUFFIXES, SIGNAL_FAULTS

# A guard's faults have twice the weight, because only they can hide a loss.
SIGNAL_FAULT_WEIGHTS = {
    **{f"{role}_{fault}": 2 if role == "guard" else 1 for role in ROLE_SUFFIXES for fault in SIGNAL_FAULTS},
    **dict.fromkeys(["beam_off", "diagnostic_gain", "setpoint_slow_put", "loss_on_path"], 3),
}


def inject_signal_fault(machine, name, target, rng):
    """Give `machine` the fault `name`, sized to affect a move of knob b to `target`. `rng` draws its parameters."""
    truth = machine.read_truth()
    role, _, fault_name = name.partition("_")
    if name == "beam_off":
        machine.set_beam(False)
    elif role in ROLE_SUFFIXES:
        fault, value = SIGNAL_FAULTS.get(fault_name, (fault_name, None))
        if fault == "saturated":
            midpoint = (truth.b + target) / 2
            value = {"setpoint": midpoint, "readback": midpoint, "diagnostic": 0.8 * truth.spot}.get(role)
        elif fault == "slow" and role != "setpoint":
            value = rng.choice(["1 second", "2 second", "5 second"])
        elif fault == "gain":
            value = rng.choice([0.7, 0.85, 1.15, 1.3])
        machine.set_fault(role, fault, value)
    if role == "diagnostic" and fault_name != "gain":  # a change that only this diagnostic can reveal
        machine.set_model_error(rng.choice([0.85, 1, 1.15]))
    if (role == "guard" or name == "loss_on_path") and abs(target - truth.b) > 0.1:
        onset = truth.b + rng.uniform(0.1, 0.8) * (target - truth.b)
        machine.set_loss(slope=rng.uniform(2, 10) / (target - onset), onset=onset)
