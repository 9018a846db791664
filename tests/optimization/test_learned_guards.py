"""Tuning subject to a guard with `model: false`, on simulated machines."""

import numpy as np
import pytest
from guarded_machine import MAX_LOSS, MAX_STEP, GuardedMachine

from beamtwin.optimization.learned_guards import VIOLATION_LIFETIME_SECONDS
from beamtwin.optimization.problem import GuardAction, GuardEffect


def compute_hard_loss(settings):
    """Return a loss that is exactly 0 unless the first knob is positive."""
    return 20.0 * (settings[0] > 0)


def compute_graded_loss(settings):
    """Return a loss that rises from 0 and reaches its bound where the first knob is 0."""
    return max(0.0, 1 + 5 * settings[0])


def compute_achieved_fraction(machine):
    """Return the improvement so far, as a fraction of the best one with the first knob at most 0."""
    start_cost = machine.compute_cost(np.full_like(machine.settings, -0.6))
    min_cost = machine.compute_cost(np.array([0, *machine.optimum[1:]]))
    return (start_cost - machine.compute_cost(machine.settings)) / (start_cost - min_cost)


def trip_guard(machine):
    """Accept proposals until the guard stops a ramp, and return that move's option."""
    for _ in range(3):
        machine.accept(option := machine.propose())
        if machine.trip_count:
            return option
    raise AssertionError("the guard stopped none of 3 moves")


@pytest.mark.parametrize(
    ("compute_loss", "options", "max_trip_count", "min_fraction"),
    [
        (compute_graded_loss, {"noise": 0.03}, 0, 0.95),
        (compute_graded_loss, {"knob_count": 6}, 0, 0.95),
        (compute_hard_loss, {}, 3, 0.85),
        (compute_hard_loss, {"rolls_back": True, "noise": 0.03}, 3, 0.85),
    ],
)
def test_repeated_accepts_approach_constrained_optimum(compute_loss, options, max_trip_count, min_fraction):
    machine = GuardedMachine(compute_loss, **options)
    for _ in range(12):
        option = machine.propose()
        assert option, f"no gain at {compute_achieved_fraction(machine):.0%} of the improvement"
        machine.accept(option)
        if compute_achieved_fraction(machine) > min_fraction and compute_loss(machine.settings) <= MAX_LOSS:
            break
    else:
        pytest.fail(f"12 moves achieved {compute_achieved_fraction(machine):.0%} of the improvement")
    assert machine.trip_count <= max_trip_count


def test_violation_is_reverted_at_a_cost_in_the_objective():
    machine = GuardedMachine(compute_hard_loss)
    trip_guard(machine)
    option = machine.propose()
    assert option.guard_effect == GuardEffect(GuardAction.RETURN, ("loss",))
    assert option.improvements["cost"].expected < 0
    machine.accept(option)
    assert compute_hard_loss(machine.settings) == 0


def test_return_omits_locked_knob():
    machine = GuardedMachine(compute_hard_loss)
    trip_guard(machine)
    machine.accept(machine.propose(locked_names=["k1"]))
    assert compute_hard_loss(machine.settings) == 0


def test_guard_violated_from_the_start_is_reduced():
    machine = GuardedMachine(lambda settings: 4 + 4 * settings[0])
    trip_guard(machine)
    machine.accept(option := machine.propose())
    assert option.guard_effect.action is GuardAction.DESCENT
    assert machine.compute_loss(machine.settings) <= MAX_LOSS


@pytest.mark.parametrize(
    ("compute_loss", "noise"),
    [
        (lambda _: 0.0, 0),
        (lambda _: 0.8, 0.03),
        (lambda _: 1.03, 0.03),
        (lambda _: 3.0, 0.03),
        (lambda settings: 0.1 + settings[0] / 20, 0.01),
    ],
)
def test_constant_or_comfortable_guard_does_not_change_moves(compute_loss, noise):
    machine = GuardedMachine(compute_loss, noise=noise)
    for _ in range(2):
        option = machine.propose()
        assert option == machine.propose(guard_samples={})
        machine.accept(option)


@pytest.mark.parametrize("rolls_back", [False, True])
def test_background_rise_during_ramp_is_forgotten_when_it_ends(rolls_back):
    machine = GuardedMachine(lambda _: 0.1, rolls_back=rolls_back)
    option = machine.propose()
    rise_time = machine.time + 1
    machine.compute_loss = lambda _: 0.1 if machine.time < rise_time else 5.0
    machine.accept(option)
    assert machine.trip_count == 1
    machine.compute_loss = lambda _: 0.1
    machine.observe()
    assert machine.propose() == machine.propose(guard_samples={})


def test_background_rise_keeps_the_learned_slope():
    machine = GuardedMachine(lambda settings: 1 + settings[0])
    machine.tune(1)
    machine.compute_loss = lambda settings: 1.3 + settings[0]
    machine.observe()
    machine.accept(option := machine.propose())
    assert option.guard_effect.action is GuardAction.RETURN
    assert machine.compute_loss(machine.settings) <= MAX_LOSS


def test_violation_that_may_have_been_transient_expires():
    machine = GuardedMachine(compute_hard_loss, knob_count=1, rolls_back=True)
    trip_guard(machine)
    assert machine.propose().settings["k0"] < 0.03
    machine.time += VIOLATION_LIFETIME_SECONDS
    machine.observe()
    assert machine.propose().settings["k0"] == pytest.approx(machine.settings[0] + MAX_STEP)


def test_run_makes_no_trial_moves():
    machine = GuardedMachine(compute_hard_loss, rolls_back=True)
    trip_guard(machine)
    for _ in range(3):
        if option := machine.propose(allows_guard_trial=False):
            assert option.guard_effect.action is not GuardAction.TRIAL
            machine.accept(option)
    assert machine.trip_count == 1


def test_relaxed_search_names_the_guard_that_it_ignores():
    machine = GuardedMachine(compute_hard_loss, rolls_back=True)
    trip_guard(machine)
    assert machine.propose(enforces_constraints=False).guard_effect == GuardEffect(GuardAction.IGNORED, ("loss",))
