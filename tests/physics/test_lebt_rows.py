"""Tests of the `lebt` tracker through `track`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from track_reference import sample_entrance_beam

from beamtwin.builtin.lebt.physics.kernels import FOCUS, X, Y, track_lattice
from beamtwin.builtin.lebt.physics.lattice import build_lattice
from beamtwin.builtin.lebt.physics.line_tracker import TRACKER
from beamtwin.physics.tracker import track

QUADRUPOLES = [f"q{number}" for number in range(1, 7)]
LOSSY_TUNE = dict(zip(QUADRUPOLES, [2.0, -2.0, 1.0, -1.0, 3.0, -3.0], strict=True))
STATIONS = ["transmission_q2", "transmission_q4", "transmission_q6", "transmission"]


def track_row(**values):
    """Return the outputs of one row with the input `values`."""
    result = track(TRACKER, {name: np.array([value]) for name, value in values.items()}, 0)
    return {name: column[0] for name, column in result.items()}


def test_reference_tune_has_full_transmission_with_margin():
    assert track_row()["transmission"] == 100
    for name in QUADRUPOLES:
        assert track(TRACKER, {name: TRACKER.inputs[name] + np.array([-0.2, 0.2])}, 0)["transmission"].min() > 99.5


def test_hidden_errors_cause_small_losses():
    rng = np.random.default_rng(0)
    errors = {name: rng.normal(0, size, 500) for name, size in TRACKER.hidden_errors.items()}
    assert 90 < track(TRACKER, errors, 0)["transmission"].min() < 100


def test_track_matches_direct_transport():
    beam = sample_entrance_beam(0)
    survivors = track_lattice(beam, build_lattice(list(LOSSY_TUNE.values()), TRACKER.inputs["buncher"]))
    result = track_row(**LOSSY_TUNE)
    assert [result[name] for name in STATIONS] == pytest.approx(survivors[[4, 7, 10, 15]] / 100)
    sizes = 1e3 * beam[[X, Y]][:, beam[FOCUS] > 0].astype(float).std(axis=1)
    assert [result["size_x"], result["size_y"]] == pytest.approx(sizes, rel=1e-5)


@pytest.mark.parametrize("name", [*TRACKER.inputs, *TRACKER.hidden_errors])
def test_every_input_and_error_affects_outputs(name):
    value = (TRACKER.inputs | LOSSY_TUNE).get(name, 0) + TRACKER.hidden_errors.get(name, 0.1)
    assert track_row(**LOSSY_TUNE | {name: value}) != track_row(**LOSSY_TUNE)


@pytest.mark.parametrize("plane", "xy")
def test_mismatch_errors_equal_changed_twiss_inputs(plane):
    errors = {
        f"alpha_{plane}_error": 0.2,
        f"beta_{plane}_error": np.log(1.5),
        f"emit_{plane}_error": np.log(0.5),
    }
    inputs = {f"alpha_{plane}": 1.2, f"beta_{plane}": 1.5, f"emit_{plane}": 0.1}
    assert track_row(**errors) == pytest.approx(track_row(**inputs), rel=1e-5)


@pytest.mark.parametrize("plane", "xy")
def test_common_offset_of_beam_and_quadrupoles_has_no_effect(plane):
    pencil = {"emit_x": 0.1, "emit_y": 0.1, "buncher": 0.0}  # Clear of the aperture, which is not offset.
    offsets = {f"q{number}_offset_{plane}": 1.5 for number in range(1, 10)} | {f"centroid_{plane}": 1.5}
    assert track_row(**pencil, **offsets) == pytest.approx(track_row(**pencil), rel=1e-4)


def test_sampling_noise_is_below_half_of_binomial_noise():
    result = track(TRACKER, {name: np.full(200, value) for name, value in LOSSY_TUNE.items()}, 0)["transmission"]
    assert 0 < result.std() < 0.5 * np.sqrt(result.mean() * (100 - result.mean()) / 10_000)


def test_sizes_are_nan_when_beam_is_lost():
    result = track_row(q1=100.0)
    assert result["transmission"] < 0.5
    assert np.isnan([result["size_x"], result["size_y"]]).all()


@pytest.mark.parametrize("name", ["q1", "q6", "buncher", "alpha_x", "beta_y", "emit_x", "q9_offset_y"])
def test_extreme_inputs_lose_beam(name):
    assert track_row(**{name: 1e30})["transmission"] < 0.1


def test_zero_emittance_gives_zero_size():
    result = track_row(emit_x=0.0, emit_y=0.0)
    assert (result["transmission"], result["size_x"], result["size_y"]) == (100, 0, 0)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys([*QUADRUPOLES, "buncher"], st.floats(-10, 10) | st.floats(-1e4, 1e4)),
            **dict.fromkeys(["alpha_x", "alpha_y", "centroid_x", "centroid_yp"], st.floats(-10, 10)),
            **dict.fromkeys(["beta_x", "beta_y"], st.floats(1e-3, 100)),
            **dict.fromkeys(["emit_x", "emit_y"], st.floats(0, 2)),
        },
    )
)
def test_transmission_is_monotonic_and_sizes_fit_aperture(row):
    result = track_row(**row)
    transmissions = [100, *(result[name] for name in STATIONS), 0]
    assert transmissions == sorted(transmissions, reverse=True)
    for size in result["size_x"], result["size_y"]:
        assert np.isnan(size) if result["transmission"] < 0.5 else 0 <= size <= 30
