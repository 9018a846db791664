"""Input ranges that depend on other inputs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import kstest

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config, parse_config
from beamtwin.config.ranges import InputRanges, compute_initial_values
from beamtwin.training.generation.generator import sample_inputs


def create_config(second_keys, first_spec="{range: [0, 10]}"):
    """Return a config with the inputs `a-1`, defined by `first_spec`, and `b`, with the extra YAML `second_keys`."""
    text = f"inputs:\n  a-1: {first_spec}\n  b: {{range: [0, 20], {second_keys}}}\noutputs: {{y: }}"
    return parse_config(text.encode(), Path("machine.yaml"))


@pytest.mark.parametrize(
    ("expression", "offset"),
    [
        ("a-1", 0),
        ("a-1 + 2.5", 2.5),
        ("a-1+1e-1", 0.1),
        ("a-1 - 3", -3),
        ("a-1 -3", -3),
        ("{input: a-1, offset: 2}", 2),
    ],
)
def test_bound_expression_parses_to_input_and_offset(expression, offset):
    bound = create_config(f"at_least: {expression}").inputs["b"].at_least
    assert (bound.input, bound.offset) == ("a-1", offset)


@pytest.mark.parametrize(
    ("second_keys", "message"),
    [
        ("at_least: a1", r"machine.yaml:3: inputs.b.at_least: no input 'a1' comes before it.*a-1"),
        ("at_least: b", "comes before it"),
        ("at_least: a-1 * 2", "NAME \\+ 10"),
        ("at_least: a-1 + x", "number"),
        ("at_least: a-1 + 10", "the range can be empty"),
        ("at_most: a-1", "the range can be empty"),
        ("at_least: a-1 + 2, at_most: a-1 + 1", "the range can be empty"),
        ("at_least: a-1, period: 20", "a periodic input cannot be part of a dependent bound"),
        (
            "at_least: a-1 + 1, default: 5",
            r"inputs.b.default: at the initial values, b is 5, and must be at least a-1 \+ 1 = 6",
        ),
    ],
)
def test_invalid_bound_is_rejected(second_keys, message):
    with pytest.raises(BeamtwinError, match=message):
        create_config(second_keys, "{range: [0, 10], default: 5}")


def test_samples_follow_paper_equation_1_and_decorrelate_by_equation_2():
    design_config = load_config("rfq-design")
    rows = sample_inputs(design_config, 4096, 0)
    for name, parent, offset, high in [
        ("mX2", "mX1", 10, 160),
        ("mY2", "mY1", 0.05, 1.85),
        ("PhiY2", "PhiY1", 2.5, -25),
        ("mY3ref", "mY2", 0.05, 2),
        ("PhiY3ref", "PhiY2", 2.5, -20),
    ]:
        low = rows[parent] + offset
        assert kstest((rows[name] - low) / (high - low), "uniform").statistic < 0.002
        assert np.corrcoef(rows[name], rows[parent])[0, 1] > 0.5
    unit = InputRanges(design_config.inputs).map_to_unit_cube(np.column_stack([*rows.values()]))
    assert np.corrcoef(unit.T) == pytest.approx(np.eye(14), abs=0.01)


@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
def test_unit_cube_maps_to_feasible_region_and_back(to_array):
    inputs = create_config("at_least: a-1 - 2, at_most: a-1 + 3").inputs
    ranges = InputRanges(inputs)
    unit = to_array(np.random.default_rng(0).random((100, 2)).round(1))
    rows = ranges.map_from_unit_cube(unit)
    assert not ranges.compute_violation(rows).any()
    assert not any(map(ranges.describe_violation, rows.tolist()))
    assert rows.min() >= 0
    np.testing.assert_allclose(ranges.map_to_unit_cube(rows), unit, atol=1e-12)
    assert ranges.compute_violation(to_array(np.array([[5.0, 10], [5, 1]]))).tolist() == pytest.approx([0.1, 0.1])
    assert ranges.describe_violation([5, 10]) == "b is 10, and must be at most a-1 + 3 = 8"
    assert compute_initial_values(inputs) == {"a-1": 5, "b": 5.5}
