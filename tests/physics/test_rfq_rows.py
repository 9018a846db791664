"""Tests of the `rfq-design` and `rfq` trackers through `track`."""

import numpy as np
import pytest

from beamtwin.builtin.rfq.physics.features import compute_cell_features
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config
from beamtwin.config.ranges import InputRanges
from beamtwin.physics.tracker import load_tracker, track
from beamtwin.training.generation.generator import simulate_rows

DESIGN_TRACKER = load_tracker("rfq-design")
FRONT_END_TRACKER = load_tracker("rfq")


def track_row(tracker, particles=4096, **values):
    """Return the outputs of `tracker` for one row with the input `values`."""
    rows = {name: np.array([value], float) for name, value in values.items()}
    return {name: column[0] for name, column in track(tracker, rows, 0, particles=particles).items()}


def test_config_defaults_equal_tracker_reference_values():
    for name, tracker in ("rfq-design", DESIGN_TRACKER), ("rfq", FRONT_END_TRACKER):
        assert {key: spec.default for key, spec in load_config(name).inputs.items()} == tracker.inputs


def test_design_space_corners_give_valid_rfqs():
    config = load_config("rfq-design")
    corners = InputRanges(config.inputs).map_from_unit_cube(np.random.default_rng(0).integers(0, 2, (300, 14)))
    result = track(DESIGN_TRACKER, dict(zip(config.inputs, corners.T, strict=True)), 0, particles=200)
    assert ((result["transmission"] >= 0) & (result["transmission"] <= 100)).all()
    assert (np.abs(result["energy"] - corners[:, -1]) < 0.013).all()
    assert np.isfinite(result["emit_x"][result["transmission"] >= 25]).all()
    features = compute_cell_features(corners)
    assert np.isfinite(features).all()
    np.testing.assert_array_equal(features[:, 0], 1 - 2 * (result["cells"] % 2))


def test_rows_are_reproducible_and_have_low_noise():
    rows = {"Bmax": np.full(12, 10.0)}
    full_result = track(DESIGN_TRACKER, rows, 7, particles=4096)
    np.testing.assert_equal(full_result, track(DESIGN_TRACKER, rows, 7, particles=4096, workers=1))
    tail_result = track(DESIGN_TRACKER, {"Bmax": np.full(2, 10.0)}, 7, particles=4096, first_row=10)
    np.testing.assert_equal(tail_result["emit_x"], full_result["emit_x"][10:])
    assert len(set(full_result["emit_x"])) == 12
    assert full_result["transmission"].std() < 0.4
    assert full_result["emit_x"].std() < 0.02 * full_result["emit_x"].mean()


def test_cell_count_parity_swaps_transverse_emittances():
    even = track_row(DESIGN_TRACKER)
    odd = track_row(DESIGN_TRACKER, Eref=0.0745)
    assert (even["cells"], odd["cells"]) == (72, 73)
    assert even["emit_x"] > even["emit_y"]
    assert odd["emit_x"] < odd["emit_y"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mX1": 100}, "'mX2' is 92.649 in row 1; it must be between mX1 and 180"),
        ({"mY1": 0.9}, "'mY1'"),
        ({"PhiY2": 60}, "'PhiY2'"),
        ({"Eref": 70}, "'Eref' is 70 .* MeV"),
        ({"mtau1": 0}, "above zero"),
    ],
)
def test_tracker_rejects_invalid_design(values, message):
    with pytest.raises(BeamtwinError, match=message):
        track_row(DESIGN_TRACKER, **values)


def test_non_accelerating_design_fails_only_its_own_row(caplog):
    inputs = {name: np.array([value, 1.0]) for name, value in {"mY1": 1.1, "mY2": 1.4, "mY3ref": 1.6}.items()}
    result = simulate_rows(load_config("rfq-design"), inputs, 0, particles=100)
    assert np.isnan(result["transmission"]).tolist() == [False, True]
    assert "(the first is row 2): the design does not reach Eref" in caplog.text


def test_front_end_is_matched_at_defaults():
    nominal = track_row(FRONT_END_TRACKER)
    assert nominal["transmission"] == pytest.approx(track_row(DESIGN_TRACKER)["transmission"], abs=1.5)
    for change in (
        {"solenoid1": 190},
        {"solenoid2": 275},
        {"steerer_x1": 15},
        {"steerer_y2": -15},
        {"rf_amplitude": 19},
    ):
        assert track_row(FRONT_END_TRACKER, **change)["transmission"] < nominal["transmission"] - 2, change


@pytest.mark.parametrize("error", FRONT_END_TRACKER.hidden_errors)
def test_each_hidden_error_affects_outputs(error):
    assert track_row(FRONT_END_TRACKER, 500, **{error: FRONT_END_TRACKER.hidden_errors[error]}) != track_row(
        FRONT_END_TRACKER, 500
    )


@pytest.mark.parametrize(
    "values", [{"solenoid1": 1e9}, {"steerer_x1": 1e30}, {"rf_amplitude": 0}, {"source_current": 1e12}]
)
def test_extreme_settings_lose_beam(values):
    result = track_row(FRONT_END_TRACKER, 500, **values)
    assert result["transmission"] == 0
    assert np.isnan(result["emit_x"])
