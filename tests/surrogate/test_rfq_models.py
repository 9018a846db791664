"""Tests of the built-in RFQ models against their trackers, on unseen rows."""

import numpy as np
import pytest

from beamtwin import load_model
from beamtwin.builtin.rfq import RFQ_CELLS
from beamtwin.builtin.rfq.physics.design import REFERENCE_DESIGN
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config
from beamtwin.surrogate.networks.features import FeatureSet
from beamtwin.training.generation.generator import sample_inputs, simulate_rows


def simulate_and_predict(name, count):
    """Return `count` tracked rows of the machine `name`, and its model's predictions for them."""
    config = load_config(name)
    rows = simulate_rows(config, sample_inputs(config, count, 404), 404, particles=8192)
    return rows, load_model(name).predict(rows)


def test_design_model_is_accurate_and_identifies_lossy_designs():
    truth, predicted = simulate_and_predict("rfq-design", 512)
    has_high_transmission = truth["transmission"] >= 60
    limits = {
        "transmission": 0.6,
        "energy": 0.05,
        "length": 0.05,
        "emit_long": 2.5,
        "emit_x": 2.1,
        "emit_y": 2.1,
    }
    for name, limit in limits.items():
        assert 100 * np.abs(predicted[name] / truth[name] - 1)[has_high_transmission].mean() < limit, name
    assert (~has_high_transmission).sum() > 100
    assert np.abs(predicted["transmission"] - truth["transmission"])[~has_high_transmission].mean() < 1
    assert predicted["transmission"][~has_high_transmission].max() < 66


def test_front_end_model_is_within_one_point():
    truth, predicted = simulate_and_predict("rfq", 256)
    errors = np.abs(predicted["transmission"] - truth["transmission"])
    has_high_transmission = truth["transmission"] > 50
    assert errors[has_high_transmission].mean() < 1
    assert np.mean(errors < 1.96 * predicted["transmission_sigma"]) > 0.9


def test_invalid_design_predicts_nan(caplog):
    predicted = load_model("rfq-design").predict(
        {"mtau1": [100, np.nan, 100], "Bmax": [10, 10, -1], "mX1": [85, 40, 40]}
    )
    assert np.isfinite(predicted["length"]).tolist() == [True, False, False]
    assert "in row 1, mX2 is 92.649, and must be at least mX1 + 10 = 95" in caplog.text


def test_features_match_inputs_by_name():
    expected = FeatureSet(RFQ_CELLS, list(REFERENCE_DESIGN))(
        np.array([[*(REFERENCE_DESIGN | {"Eref": 0.06, "Bmax": 11}).values()]])
    )
    np.testing.assert_array_equal(FeatureSet(RFQ_CELLS, ["Eref", "Bmax"])(np.array([[0.06, 11]])), expected)
    with pytest.raises(BeamtwinError, match="'bmax' is not a design variable"):
        FeatureSet(RFQ_CELLS, ["bmax"])
    with pytest.raises(BeamtwinError, match="upgrade"):
        FeatureSet("rfq-cells/2", ["Bmax"])


def test_stored_model_features_are_stable():
    (features,) = FeatureSet(RFQ_CELLS, list(REFERENCE_DESIGN))(np.array([[*REFERENCE_DESIGN.values()]]))
    assert len(features) == 112
    assert features @ np.cos(np.arange(112)) == pytest.approx(-127.314649, abs=1e-5)
