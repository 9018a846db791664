"""The signal definitions that decide whether stored observations still apply."""

import pytest
import toy_machine

from beamtwin.storage.observation_store import get_variable_definitions


@pytest.mark.parametrize(
    ("measured", "is_equal"),
    [
        ({"scale": 1, "window": 2}, True),
        ({"scale": 2}, False),
        ({"divide_by": "TOY:SOURCE"}, False),
        ({"last": 10}, False),
    ],
)
def test_signal_definition_changes_only_with_measured_quantity(measured, is_equal):
    before, after = (
        get_variable_definitions(
            toy_machine.create_config({"outputs.spot.measured": {"pv": "TOY:SPOT", "reduce": "sum", **overrides}})
        )
        for overrides in ({}, measured)
    )
    assert (before == after) == is_equal
