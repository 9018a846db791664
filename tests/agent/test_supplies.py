"""Estimation of a supply's readback offset and resolution."""

import numpy as np
import pytest
import toy_machine

from beamtwin.agent.observation.supply_estimator import SupplyEstimator


def observe_knob_b(*pairs):
    """Return an estimator that has observed the (setpoint, readback) `pairs` of knob `b`, whose tolerance is 0.05."""
    estimator = SupplyEstimator(toy_machine.create_config())
    for setpoint, readback in pairs:
        estimator.add_observation({"a": 0.0, "b": setpoint}, {"a": 0.0, "b": readback})
    return estimator


def test_readback_offset_is_the_mean_at_the_current_setpoint():
    estimator = observe_knob_b((4, 4.04), (5, 5.01), (5, 5.03))
    assert estimator.readback_offsets["b"] == pytest.approx(0.02)
    assert estimator.resolutions == {}


def test_supply_that_is_off_has_no_offset_and_no_resolution():
    estimator = observe_knob_b((5, 5), (6, 0), (7, 0))
    assert "b" not in estimator.readback_offsets
    assert estimator.resolutions == {}


def test_ignored_move_sets_resolution_and_smaller_followed_move_lowers_it():
    ignored = [(5, 5), (5.01, 5)]
    assert observe_knob_b(*ignored).resolutions == pytest.approx({"b": 0.04})
    assert observe_knob_b(*ignored, (6.01, 6)).resolutions == pytest.approx({"b": 0.04})
    assert observe_knob_b(*ignored, (5.011, 5.001)).resolutions == pytest.approx({"b": 0.001})


def test_delayed_readback_sets_no_resolution():
    assert observe_knob_b((5, 5), (5.01, 5), (5.01, 5.01), (5.01, 5.01)).resolutions == {}


def test_resolution_equals_step_of_quantized_readback():
    assert observe_knob_b((5.019, 5), (5.021, 5.04)).resolutions == pytest.approx({"b": 0.04})


def test_resolution_is_cleared_after_consecutive_followed_moves():
    followed = [(value, value) for value in np.linspace(1, 4, 8).tolist()]
    assert observe_knob_b((5, 5), (5.01, 5), *followed[:-1]).resolutions
    assert not observe_knob_b((5, 5), (5.01, 5), *followed).resolutions


def test_noisy_readback_of_an_exact_supply_gives_no_resolution():
    rng = np.random.default_rng(0)
    for _ in range(50):
        setpoints = np.repeat(5 + np.cumsum(rng.normal(0, 0.01, 10)), 4)
        readbacks = setpoints + rng.normal(0, 0.002, len(setpoints))
        assert not observe_knob_b(*zip(setpoints.tolist(), readbacks.tolist(), strict=True)).resolutions
