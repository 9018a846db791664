"""What-if predictions of `beamtwin run rfq-design`, through real PVs."""

import math

import aioca
import pytest
import yaml

from beamtwin import load_model
from beamtwin.config.builtin import MACHINES_DIRECTORY


def test_what_if_matches_model_and_enforces_dependent_ranges(harness):
    config = yaml.safe_load((MACHINES_DIRECTORY / "rfq-design.yaml").read_text()) | {"metrics": {"port": 0}}
    (harness.directory / "rfq.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    harness.start_agent("rfq.yaml")

    def read_length():
        value = harness.get("TWIN:WHATIF:PRED:LENGTH")
        return value, value.severity, harness.get("TWIN:WHATIF:MESSAGE", datatype=aioca.DBR_CHAR_STR)

    assert read_length() == (pytest.approx(164, abs=0.3), 0, "")
    assert harness.get("TWIN:TRUST") == "OK"

    assert harness.put("TWIN:WHATIF:MX1", 100)
    value, severity, message = read_length()
    assert math.isnan(value)
    assert (severity, message) == (3, "mX2 is 92.649, and must be at least mX1 + 10 = 110")

    assert harness.put("TWIN:WHATIF:MX2", 110)
    expected = load_model("rfq-design").predict({"mX1": 100, "mX2": 110})["length"]
    assert read_length() == (pytest.approx(expected, rel=1e-5), 0, "")
