"""Config parsing, validation errors and model compatibility checks."""

import re
from pathlib import Path

import pytest
import toy_machine
from hypothesis import given
from hypothesis import strategies as st

from beamtwin import BeamtwinError
from beamtwin.config.builtin import list_builtin_machines
from beamtwin.config.load import load_config, parse_config
from beamtwin.storage.model_directory import check_model, read_manifest

MINIMAL_YAML = "inputs:\n  a: {range: [0, 1]}\noutputs:\n  y:\n"


def parse_yaml(text):
    """Parse `text`, a string or bytes, as the config file m.yaml."""
    return parse_config(text.encode() if isinstance(text, str) else text, Path("m.yaml"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("inputs.a.setpiont", "X", "inputs.a.setpiont: unknown key; did you mean 'setpoint'?"),
        ("safety.permit", {}, "safety.permit: unknown key; did you mean 'permits'?"),
        ("inputs.a.range", [1, -1], "inputs.a.range: [1, -1] is reversed; write [-1, 1]"),
        ("inputs.a.range", 3, "inputs.a.range: write two numbers"),
        ("inputs.a.range", None, "inputs.a.range: missing; add this key"),
        ("inputs.a.range", [0, float("inf")], "inputs.a.range.1: should be a valid number"),
        (
            "inputs.a.tune.limits",
            [-2, 0],
            "inputs.a.tune.limits: outside the trained range [-1, 1]; narrow the limits",
        ),
        ("inputs.a.tune.ramp_rate", 0, "inputs.a.tune.ramp_rate: should be greater than 0"),
        ("inputs.a.tune.ramp_rate", None, "inputs.a.tune.ramp_rate: missing; give the maximum change"),
        ("inputs.a.setpoint", None, "inputs.a.tune: there is no PV to write"),
        ("inputs.a.setpoint", "TOY:B:SP", "inputs.b.setpoint: TOY:B:SP also belongs to a"),
        ("inputs.a.tolerance", 0.6, "inputs.a.tolerance: 0.6 is not below `max_step`"),
        ("inputs.a.units", "MeV/nucleon", "inputs.a.units: Channel Access carries 8 bytes"),
        ("inputs.source.default", 1, "inputs.source.default: 1 is outside the trained range"),
        ("inputs.A", {"range": [0, 1]}, "inputs.A: inputs.a has this name"),
        ("outputs.spot_sigma", {}, "outputs.spot_sigma: the uncertainty of spot has this name"),
        ("outputs.my output", {}, "outputs.my output: a name becomes part of PV names"),
        ("outputs.spot.measured", {"pv": "X", "reduce": "p101"}, "a percentile such as p80"),
        ("outputs.loss.measured", None, "outputs.loss.model: this output would be neither"),
        ("objectives.spott", "minimize", "objectives.spott: no such output; did you mean 'spot'?"),
        ("objectives.spot", "least", "objectives.spot: write minimize, maximize or {target: VALUE}"),
        ("objectives.loss", "minimize", "objectives.loss: must be a predicted output"),
        ("constraints.loss", {"min": 2, "max": 1}, "constraints.loss: min 2 is not below max 1"),
        ("safety.operators", [{"user": "opr"}], "safety.operators.0.host: missing"),
    ],
)
def test_validation_error_names_file_line_key_and_fix(key, value, message):
    with pytest.raises(BeamtwinError, match=rf"^toy\.yaml:\d+: .*{re.escape(message)}"):
        toy_machine.create_config({key: value})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_YAML + "  y:\n", "m.yaml:5: 'y' is given twice"),
        (MINIMAL_YAML + "colour: red\n", "m.yaml:5: colour: unknown key"),
        (MINIMAL_YAML + f"prefix: {'P' * 50}\n", "over EPICS's 59 characters"),
        (MINIMAL_YAML + "  y:sigma:\n", "would share the PV TWIN:PRED:Y:SIGMA"),
        ("inputs:\n\ta: 1", "m.yaml:2: "),
        ("name: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("name: !!float abc", "m.yaml"),
        ("", "expected `inputs:` and `outputs:`"),
        ("[" * 5000, "m.yaml"),
        ("name: µ".encode("latin-1"), "UTF-8"),
    ],
)
def test_invalid_file_raises_descriptive_error(text, message):
    with pytest.raises(BeamtwinError, match=re.escape(message)):
        parse_yaml(text)


def test_parser_avoids_yaml_implicit_typing_pitfalls():
    config = parse_yaml(
        "\ufeffname: 2027\r\ninputs:\r\n  on: {range: [1e-6, 010], setpoint: 12:30, tolerance: 0.5 %}\r\n"
        "outputs:\r\n  no:\r\n    measured: XF:31{BPM:1}X-I\r\npva: off\r\nsafety:\r\n"
    )
    spec = config.inputs["on"]
    assert (config.name, spec.range, spec.setpoint, config.pva) == ("2027", (1e-6, 10), "12:30", False)
    assert config.outputs["no"].measured.pv == "XF:31{BPM:1}X-I"
    assert (spec.get_tolerance(4), spec.get_tolerance(0)) == pytest.approx((0.02, 0.005))


def test_paths_are_relative_to_config_file(tmp_path):
    (tmp_path / "m.yaml").write_text(MINIMAL_YAML)
    config = load_config(tmp_path / "m.yaml")
    assert (config.model, config.state) == (tmp_path / "model", tmp_path / "state")


@pytest.mark.parametrize("name", list_builtin_machines())
def test_builtin_config_is_compatible_with_its_model(name):
    check_model(config := load_config(name))
    assert read_manifest(config.model).name == name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs.source": None}, "inputs: the model also needs 'source'"),
        ({"inputs.extra": {"range": [0, 1]}}, "inputs.extra: not among the model's inputs"),
        ({"outputs.extra": {}}, "outputs.extra: not among the model's outputs"),
        ({"outputs.spot.units": "m"}, "outputs.spot.units: the model is in mm, not m"),
        (
            {"inputs.b.range": [0, 20], "inputs.b.tune.limits": [0, 15]},
            "inputs.b.tune.limits: outside the model's",
        ),
        ({"inputs.source.range": [8000, 12000]}, "inputs.source.range: extends outside"),
        ({"model": "nowhere"}, "no model here"),
    ],
)
def test_incompatible_model_is_rejected(tmp_path, toy_model, changes, message):
    with pytest.raises(BeamtwinError, match=rf"toy\.yaml: .*{re.escape(message)}"):
        check_model(load_config(toy_machine.write_config(tmp_path, toy_model, changes)))


SCALARS = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5)
KEYS = st.sampled_from(["pv", "min", "max_age", "host", "name", "limits", "target", 1])
ARBITRARY_VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
)
CONFIG_KEY_PATHS = (
    ["name", "prefix", "model", "features", "inputs", "outputs.spot", "objectives.spot", "constraints.loss", "metrics"]
    + [f"inputs.a.{key}" for key in ("range", "tune", "tolerance", "column", "valid_when", "period", "tune.limits")]
    + ["outputs.spot.measured", "outputs.spot.valid_when", "safety.operators", "safety.permits"]
)


@given(st.sampled_from(CONFIG_KEY_PATHS), ARBITRARY_VALUES.filter(lambda value: value is not None))
def test_arbitrary_value_loads_or_raises_config_error(key, value):
    try:
        assert toy_machine.create_config({key: value}).inputs
    except BeamtwinError as error:
        assert str(error).startswith("toy.yaml")  # noqa: PT017
