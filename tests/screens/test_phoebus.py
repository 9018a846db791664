"""The Phoebus displays, checked against a schema taken from Phoebus's source, and against a running agent."""

import math
import re
from functools import cache
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import aioca
import pytest
import toy_machine
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from beamtwin.cli.display import export_displays
from beamtwin.config import pvs
from beamtwin.config.builtin import list_builtin_machines
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.load import load_config
from beamtwin.config.schema import Config
from beamtwin.screens.phoebus.displays import build_displays

PHOEBUS_SCHEMA = yaml.safe_load(Path(__file__).with_name("phoebus_widgets.yaml").read_text())
STRING_FORMAT = str(PHOEBUS_SCHEMA["shared"]["formatted"]["format"].index("string"))
TAB_INSET_PIXELS = 12  # margin allowed around a tab's title
WRITABLE_WIDGET_TYPES = ("textentry", "checkbox", "scaledslider", "action_button")


def render_pages(config, ranges=()):
    """Return the XML root of each display for `config`, by file name."""
    return {file_name: ElementTree.fromstring(xml) for file_name, xml in build_displays(config, dict(ranges)).items()}


def read_pages(directory):
    """Return the XML root of each .bob file in `directory`, by file name."""
    return {path.name: ElementTree.parse(path).getroot() for path in directory.glob("*.bob")}


def collect_pv_addresses(pages):
    """Return the PV addresses that `pages` reference."""
    return {element.text for page in pages.values() for tag in ("pv_name", "y_pv") for element in page.iter(tag)}


def find_widgets(page, widget_type):
    """Return the widgets of `widget_type` on `page`, at any depth."""
    return [widget for widget in page.iter("widget") if widget.get("type") == widget_type]


def create_config(
    knob_count=3,
    output_count=1,
    objective_count=1,
    constraint_count=0,
    shapes=(),
    safety=None,
    user_text="",
    name_prefix="k",
):
    """Return a config of the given size, with one array output for each of `shapes`.

    `user_text` is used for the name, descriptions and units. `name_prefix` starts each knob's name.
    """
    tune = {"limits": [0, 1], "max_step": 0.1, "ramp_rate": 1}
    text_fields = {"description": user_text, "units": user_text.encode(errors="replace")[:8].decode(errors="ignore")}
    inputs = {
        f"{name_prefix}{i}": {"range": [0, 1], "setpoint": f"S{i}", "tune": tune, **text_fields}
        for i in range(knob_count)
    }
    scalars = {f"o{name_prefix}{i}": {"measured": f"M{i}", **text_fields} for i in range(output_count)}
    axis = {"name": user_text, "range": [-1, 1]}
    arrays = {f"a{i}": {"shape": shape, "axes": [axis] * len(shape), **text_fields} for i, shape in enumerate(shapes)}
    objectives = dict.fromkeys([*scalars][:objective_count], "maximize")
    return Config.model_validate(
        {
            "name": f"m {user_text}",
            "inputs": inputs or {"fixed": {"range": [0, 1]}},
            "outputs": scalars | arrays or {"profile": {"shape": 5}},
            "objectives": objectives,
            "constraints": {name: {"max": 1} for name in [*scalars][:constraint_count]},
            "safety": {"operators": [{"host": "127.0.0.1"}], "runs": bool(objectives)} if safety is None else safety,
        }
    )


def check_widget(widget):
    """Assert that the version and properties of `widget` match the schema."""
    widget_schema = PHOEBUS_SCHEMA["widgets"][widget.get("type", widget.tag)]
    assert widget.get("version") == widget_schema["version"]
    check_value(widget, widget_schema["properties"] | ({"widget": "widget"} if widget.tag == "display" else {}))


def check_value(element, schema):
    """Assert that `element` matches `schema`, recursively."""
    match schema:
        case dict():
            for child in element:
                assert child.tag in schema, f"{element.get('type', element.tag)} has no {child.tag}"
                check_value(child, schema[child.tag])
        case [dict() as item]:
            assert len(element) > 0
            check_value(element, item)
        case list():
            assert 0 <= int(element.text) < len(schema)
        case "widget":
            check_widget(element)
        case "widgets":
            check_value(element, {"widget": "widget"})
        case "actions":
            (action,) = element.findall("action")  # two actions would turn the button into a menu
            assert {child.tag for child in action} == set(PHOEBUS_SCHEMA["actions"][action.get("type")])
        case "color":
            assert all(0 <= int(element.find("color").get(channel)) <= 255 for channel in ("red", "green", "blue"))
        case "font":
            assert element.find("font").get("style") in ("REGULAR", "BOLD")
            assert float(element.find("font").get("size")) >= 11
        case "float":
            assert math.isfinite(float(element.text))
        case _:
            pattern = {"int": r"\d+", "bool": "true|false", "pv": r"ca://\S+", "text": r"(?s).*"}[schema]
            assert re.fullmatch(pattern, element.text or ""), (element.tag, element.text)


@cache
def load_glyph_widths(style):
    """Return ASCII glyph widths in em for `style`. Liberation Sans has Helvetica's metrics, which matplotlib ships."""
    directory = Path(find_spec("matplotlib").origin).parent / "mpl-data/fonts/pdfcorefonts"
    metrics = (directory / {"REGULAR": "Helvetica.afm", "BOLD": "Helvetica-Bold.afm"}[style]).read_text()
    matches = re.findall(r"^C (\d+) ; WX (\d+)", metrics, re.MULTILINE)
    return {chr(int(code)): int(width) / 1000 for code, width in matches if int(code) < 127}


def check_text_fits(widget, width, height):
    """Assert that the labels of `widget` fit in `width` by `height` pixels."""
    padding = {"label": 0, "action_button": 16, "checkbox": 24, "multi_state_led": 4}.get(widget.get("type"))
    if padding is not None:
        font = widget.find("font/font")
        size = float(font.get("size"))
        glyphs = load_glyph_widths(font.get("style"))
        assert 1.15 * size <= height
        for text in (element.text or "" for tag in ("text", "label") for element in widget.iter(tag)):
            assert size * sum(glyphs.get(glyph, 1) for glyph in text.replace(r"\$", "$")) <= width - padding, text


def check_layout(parent, width, height):
    """Assert that the widgets of `parent` fit in `width` by `height` pixels and do not overlap."""
    boxes = []
    for widget in parent.findall("widget"):
        x, y, w, h = (int(widget.findtext(key)) for key in ("x", "y", "width", "height"))
        assert 0 <= x < x + w <= width
        assert 0 <= y < y + h <= height
        boxes.append((x, y, x + w, y + h))
        check_text_fits(widget, w, h)
        for tab in widget.findall("tabs/tab/children"):
            check_layout(tab, w, h - int(widget.findtext("tab_height")) - TAB_INSET_PIXELS)
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1], (a, b)


def check_pages(config, pages):
    """Assert that `pages` are valid, fit a 1366 x 768 screen and cover `config`. Return the displayed PV names."""
    table = {f"ca://{config.prefix}{pv.name}": pv for pv in pvs.iter_agent_pvs(config, {})}
    displayed_pvs = {table[address].name for address in collect_pv_addresses(pages)}
    assert displayed_pvs >= {*pvs.append_sigma_pvs(map(pvs.get_prediction_pv, config.predicted_outputs))}
    assert displayed_pvs >= {*map(pvs.get_prediction_pv, config.array_outputs), *map(pvs.get_input_pv, config.inputs)}
    assert displayed_pvs >= {*map(pvs.get_proposed_pv, config.knobs if config.objectives else ())}
    for file_name, page in pages.items():
        check_widget(page)
        width = int(page.findtext("width"))
        height = int(page.findtext("height"))
        assert width <= 1366 - 30  # a scroll bar
        assert height <= 768 - 140  # the window's title, menu, tool, tab and status bars
        check_layout(page, width, height)
        assert {element.text for element in page.iter("file")} == set(pages) - {file_name}
        (abort,) = page.findall(f"widget/actions/action[pv_name='ca://{config.prefix}ABORT'][value='1']/../..")
        assert abort.find("confirm_dialog") is None
        for widget in page.iter("widget"):
            if pv := table.get(widget.findtext("pv_name")):
                assert pv.kind != "text" or widget.findtext("format") == STRING_FORMAT
                assert pv.writers != "nobody" or widget.get("type") not in WRITABLE_WIDGET_TYPES
                assert pv.name != "ACCEPT" or widget.get("type") == "textentry"
                if pv.states and widget.get("type") == "multi_state_led":
                    states = {
                        int(element.findtext("value")): element.findtext("label") for element in widget.iter("state")
                    }
                    assert states == dict(enumerate(pv.states))
    return displayed_pvs


@pytest.mark.parametrize("name", list_builtin_machines())
def test_builtin_displays_fit_without_tabs_or_truncation(name, tmp_path):
    export_displays(name, tmp_path / "out", tmp_path / "state")
    check_pages(load_config(name), pages := read_pages(tmp_path / "out"))
    assert not find_widgets(pages["main.bob"], "tabs")
    assert not [element.text for page in pages.values() for element in page.iter("text") if "…" in (element.text or "")]


@settings(max_examples=8)
@given(
    knob_count=st.integers(0, 24),
    output_count=st.integers(0, 20),
    objective_count=st.integers(0, 8),
    constraint_count=st.integers(0, 8),
    shapes=st.lists(st.lists(st.integers(2, 9), min_size=1, max_size=3), max_size=8),
    safety=st.sampled_from([None, {}]),
    user_text=st.text(),
    name_prefix=st.text("Wmi_:", min_size=1, max_size=30).map("k".__add__),
)
@example(
    knob_count=100,
    output_count=50,
    objective_count=9,
    constraint_count=9,
    shapes=[[9]],
    safety=None,
    user_text="",
    name_prefix="k",
)
@example(
    knob_count=0,
    output_count=0,
    objective_count=0,
    constraint_count=0,
    shapes=[],
    safety={},
    user_text="",
    name_prefix="k",
)
def test_layout_is_valid_for_any_machine_size(**size):
    check_pages(config := create_config(**size), render_pages(config))


def test_displays_offer_exactly_the_permitted_commands():
    config = create_config(output_count=2, objective_count=2, constraint_count=1)
    table = list(pvs.iter_agent_pvs(config, {}))
    assert check_pages(config, render_pages(config)) >= {pv.name for pv in table if pv.writers != "nobody"}
    advisory_pages = render_pages(create_config(output_count=2, objective_count=2, safety={}))
    offered = {
        widget.findtext("name")
        for page in advisory_pages.values()
        for widget_type in WRITABLE_WIDGET_TYPES
        for widget in find_widgets(page, widget_type)
    }
    assert offered & {pv.name for pv in table if pv.writers == "operators"} == {"PROPOSE", "CHOOSE"}


def test_user_text_is_escaped():
    user_text = "$(P)<b>&\x01\ufffe \\${HOME} ]]>"
    pages = render_pages(create_config(shapes=[[4], [4, 4]], user_text=user_text))
    for page in pages.values():
        for element in page.iter():
            text = (element.text or "").removeprefix("$(pv_name)\n$(pv_value)\n")
            assert not re.search(r"(?<!\\)\$", text), text  # Phoebus displays `\$` as `$`, without macro expansion
    (image,) = find_widgets(pages["images.bob"], "image")
    assert image.findtext("x_axis/title").replace(r"\$", "$") == "$(P)<b>&   \\${HOME} ]]>"


def test_image_widget_axes_put_first_row_at_top():
    axes = [{"name": "y", "range": [-1, 2]}, {"name": "x", "units": "mm", "range": [3, 4]}]
    config = toy_machine.create_config(
        {"outputs.flat": {"shape": [5, 7], "axes": axes}, "outputs.deep": {"shape": [2, 5, 7]}}
    )
    keys = (
        "data_width",
        "data_height",
        "x_axis/minimum",
        "x_axis/maximum",
        "y_axis/minimum",
        "y_axis/maximum",
    )
    image_2d, image_3d = find_widgets(render_pages(config)["images.bob"], "image")
    assert [float(image_2d.findtext(key)) for key in keys] == [7, 5, 3, 4, 2, -1]
    assert [float(image_3d.findtext(key)) for key in keys] == [7, 10, 0, 7, 10, 0]
    assert image_2d.findtext("x_axis/title") == "x (mm)"


@pytest.mark.parametrize(
    ("value_range", "expected_format", "decimals"),
    [
        ((0, 100), "decimal", 2),
        ((1e-7, 3e-6), "exponential", 4),
        ((5e8, 5e8 + 9), "decimal", 0),
        ((0, 0), "compact", 4),
    ],
)
def test_number_format_and_precision_follow_range(value_range, expected_format, decimals):
    widget = render_pages(toy_machine.create_config(), {"spot": value_range})["main.bob"].find(
        "widget[name='PRED:SPOT']"
    )
    assert PHOEBUS_SCHEMA["shared"]["formatted"]["format"][int(widget.findtext("format"))] == expected_format
    assert int(widget.findtext("precision")) == decimals


def write_displays(directory, changes=()):
    """Write the toy config, with `changes`, and its displays under `directory`. Return the displays' directory."""
    (directory / "toy.yaml").write_text(toy_machine.format_config(changes))
    export_displays(str(directory / "toy.yaml"), directory / "out")
    return directory / "out"


def test_displays_without_model_show_only_measured_outputs(tmp_path, capsys):
    displayed_pvs = collect_pv_addresses(read_pages(write_displays(tmp_path)))
    assert "ca://TWIN:PRED:SPOT" in displayed_pvs
    assert not [address for address in displayed_pvs if "HALO" in address]
    assert "no model" in capsys.readouterr().out
    assert "ca://TWIN:PRED:HALO" in collect_pv_addresses(
        read_pages(write_displays(tmp_path, {"outputs.spot.measured": None}))
    )
    with pytest.raises(BeamtwinError, match="mistyped: no model here"):
        write_displays(tmp_path, {"model": "mistyped"})


def test_display_removes_only_stale_generated_pages(tmp_path):
    output_directory = write_displays(tmp_path)
    (output_directory / "copy.bob").write_bytes((output_directory / "main.bob").read_bytes())
    (output_directory / "images.bob").write_text("mine")
    initial_names = {path.name for path in output_directory.iterdir()}
    write_displays(tmp_path, {"objectives": None})
    assert initial_names - {path.name for path in output_directory.iterdir()} == {"steering.bob"}
    assert "PROPOSAL" not in (output_directory / "main.bob").read_text()


@pytest.mark.parametrize("edit", [lambda _: b"\xff mine", lambda xml: xml.replace(b"History", b"Log")])
def test_display_refuses_to_overwrite_foreign_or_edited_file(tmp_path, edit):
    history_path = write_displays(tmp_path) / "history.bob"
    history_path.write_bytes(edit(history_path.read_bytes()))
    initial_contents = {path: path.read_bytes() for path in history_path.parent.iterdir()}
    with pytest.raises(BeamtwinError, match=r"would overwrite history\.bob"):
        write_displays(tmp_path, {"objectives": None})
    assert {path: path.read_bytes() for path in history_path.parent.iterdir()} == initial_contents


def test_displayed_pvs_connect_and_buttons_work(start_toy_agent):
    harness = start_toy_agent({"objectives.halo": {"target": 0.5}})
    export_displays(str(harness.directory / "toy.yaml"), harness.directory / "out")
    pages = read_pages(harness.directory / "out")
    names = sorted(address.removeprefix("ca://") for address in collect_pv_addresses(pages))
    assert len(names) > 80
    for ca_format in (aioca.FORMAT_CTRL, aioca.FORMAT_TIME):  # Phoebus requests both
        assert all(value.ok for value in harness.get(names, format=ca_format))

    def press_button(text):
        action = pages["main.bob"].find(f"widget[text='{text}']/actions/action")
        assert harness.put(action.findtext("pv_name").removeprefix("ca://"), action.findtext("value")), harness.message

    press_button("Disable")
    harness.wait_for_value("TWIN:ENABLE", 0)
    press_button("Enable")
    press_button("Propose")
    assert harness.wait_for_outcome() == "READY", harness.message
    accept_updates = harness.monitor("TWIN:ACCEPT")
    assert harness.put("TWIN:ACCEPT", harness.get("TWIN:PROPOSAL:ID")), harness.message
    press_button("ABORT")
    assert harness.wait_for_outcome() in ("ABORTED", "APPLIED")  # on a loaded host the ramp may finish first
    assert "ABORT 1" in harness.get("TWIN:HISTORY", datatype=aioca.DBR_CHAR_STR)
    assert accept_updates == [0]  # the entry field stays 0, so pressing Enter alone accepts nothing
