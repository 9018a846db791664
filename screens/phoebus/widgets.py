"""Standard Phoebus widgets, configured from PV definitions. The background is gray, and color marks abnormal states."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from beamtwin.config.arrays import Axis
from beamtwin.config.pvs import KnobResult, ProposalState, PVSpec, TrustState

from . import bob
from .bob import Box, Color, Font, MacroText

BACKGROUND_COLOR = Color(212, 212, 212)
FIELD_COLOR = Color(230, 230, 230)
BUTTON_COLOR = Color(196, 196, 196)
WHITE = Color(255, 255, 255)
DARK_GRAY = Color(40, 40, 40)
SLATE_BLUE = Color(70, 105, 150)
AMBER = Color(255, 184, 48)
RED = Color(200, 20, 20)
STATE_COLORS: dict[str, Color] = {
    **dict.fromkeys((ProposalState.READY, ProposalState.APPLYING, KnobResult.PENDING), WHITE),
    **dict.fromkeys((TrustState.EXTRAPOLATING, TrustState.DRIFTED, TrustState.SUSPECT, TrustState.NO_BEAM), AMBER),
    **dict.fromkeys((ProposalState.ABORTED, KnobResult.STOPPED), AMBER),
    **dict.fromkeys((TrustState.NO_DATA, ProposalState.FAILED, KnobResult.FAILED, KnobResult.RUNNING_ON), RED),
}
SMALL_FONT = Font(11)
TEXT_FONT = Font(13)
BOLD_FONT = Font(13, bold=True)
LARGE_FONT = Font(20, bold=True)
BUTTON_STYLE = {"font": TEXT_FONT, "background_color": BUTTON_COLOR}

# Phoebus stores an enumerated property as its ordinal.
ALIGN_LEFT = 0
ALIGN_CENTER = 1
ALIGN_RIGHT = 2
ALIGN_TOP = 0
ALIGN_MIDDLE = 1
FORMAT_DEFAULT = 0
FORMAT_DECIMAL = 1
FORMAT_EXPONENTIAL = 2
FORMAT_COMPACT = 5
FORMAT_STRING = 6
TRACE_LINE = 1
TRACE_STEP = 2

NUMBER_CHARACTERS = 10
NUMBER_WIDTH = 80
TREND_SPAN = "5 minutes"
SLIDER_STEPS = 100
# Upper bounds for regular and bold Liberation Sans, as a fraction of the font size. Other glyphs count as 1.06.
GLYPH_WIDTHS = {
    **dict.fromkeys(" !'(),-./:;I[]fijlt|", 0.34),
    **dict.fromkeys("*0123456789_acekrsvxyz", 0.56),
    **dict.fromkeys("bdghnopqu", 0.62),
    **dict.fromkeys("ABCDEFGHJKLNOPQRSTUVXYZw", 0.78),
    **dict.fromkeys("Mm%", 0.89),
}


@dataclass(frozen=True)
class Widget:
    """A widget's type and properties, without a position."""

    kind: str
    properties: Mapping[str, object]

    def to_element(self, box: Box) -> Element:
        """Return the widget's XML element at `box`. A label's text is truncated to fit."""
        properties = dict(self.properties)
        if self.kind == "label" and isinstance(font := properties["font"], Font):
            properties["text"] = truncate_middle(str(properties["text"]), font, box.width)
        return bob.make_widget_element(self.kind, box, properties)


def truncate_middle(text: str, font: Font, width: int) -> str:
    """Return `text` elided to fit `width` px in `font`. Both ends are kept: device names often differ only there."""
    truncated = text
    end_length = min(len(text), width) // 2
    while end_length >= 0 and sum(GLYPH_WIDTHS.get(glyph, 1.06) for glyph in truncated) * font.size > width:
        truncated = f"{text[:end_length]}…{text[len(text) - end_length :]}"
        end_length -= 1
    return truncated


def make_label(text: str, font: Font = TEXT_FONT, align: int = ALIGN_LEFT) -> Widget:
    """Return a static, single-line label with `text`."""
    return Widget("label", {"text": text, **_get_text_properties(font, align), "wrap_words": False})


def make_link_button(text: str, file_name: str) -> Widget:
    """Return a button labeled `text` that replaces the current display with `file_name`."""
    action = bob.make_element(
        "action", {"file": file_name, "target": "replace", "description": text}, type="open_display"
    )
    return Widget("action_button", {"text": text, "actions": [action], "tooltip": "", **BUTTON_STYLE})


class PVWidgetFactory:
    """Creates widgets that are bound to PVs. Methods take a PV's `name` without the prefix."""

    def __init__(self, prefix: str, pv_specs: Iterable[PVSpec]) -> None:
        self._prefix = prefix
        self._pv_specs = {pv.name: pv for pv in pv_specs}

    def __contains__(self, name: str) -> bool:
        return name in self._pv_specs

    def make_readout(
        self, name: str, font: Font = TEXT_FONT, align: int = ALIGN_RIGHT, format_pv: str = "", **overrides: object
    ) -> Widget:
        """Return a text update for PV `name`. `format_pv` optionally names another PV to take the precision from."""
        style = {**_get_text_properties(font, align), "background_color": FIELD_COLOR, "wrap_words": False}
        return self._make_widget(
            "textupdate", name, {**style, **_get_format_properties(self._pv_specs[format_pv or name]), **overrides}
        )

    def make_message_box(self, name: str, is_scrollable: bool = False) -> Widget:
        """Return a word-wrapped text update for PV `name`."""
        return self.make_readout(
            name, align=ALIGN_LEFT, vertical_alignment=ALIGN_TOP, wrap_words=True, interactive=is_scrollable
        )

    def make_led(self, name: str, font: Font = BOLD_FONT, states: Mapping[str, Color] | None = None) -> Widget:
        """Return a multi-state LED for PV `name`. Each of `states` is labeled, so color is never the only indicator."""
        states = states or {state: STATE_COLORS.get(state, FIELD_COLOR) for state in self._pv_specs[name].states}
        state_properties = [
            {"value": index, "label": state_label, "color": color}
            for index, (state_label, color) in enumerate(states.items())
        ]
        style = {"states": state_properties, "fallback_label": "NO LINK", "square": True, "font": font}
        return self._make_widget("multi_state_led", name, style)

    def make_entry(self, name: str, font: Font = TEXT_FONT, format_pv: str = "") -> Widget:
        """Return a text entry for PV `name`. Enter puts the value; Escape or loss of focus discards it."""
        style = {"font": font, "background_color": WHITE}
        return self._make_widget(
            "textentry", name, {**style, **_get_format_properties(self._pv_specs[format_pv or name])}
        )

    def make_button(self, name: str, text: str, value: int = 1, **overrides: object) -> Widget:
        """Return a button labeled `text` that puts `value` to PV `name`."""
        action_properties = {"pv_name": self._get_address(name), "value": value, "description": text}
        actions = [bob.make_element("action", action_properties, type="write_pv")]
        tooltip = f"{self._get_address(name)}: {self._pv_specs[name].description}"
        properties = {"text": text, "actions": actions, "tooltip": tooltip, **BUTTON_STYLE, **overrides}
        return self._make_widget("action_button", name, properties)

    def make_checkbox(self, name: str, text: str) -> Widget:
        """Return a checkbox labeled `text` for PV `name`."""
        return self._make_widget("checkbox", name, {"label": text, "font": TEXT_FONT})

    def make_slider(self, name: str) -> Widget:
        """Return a slider over the limits of PV `name`."""
        low, high = self._pv_specs[name].limits
        scale = {"minimum": low, "maximum": high, "increment": (high - low) / SLIDER_STEPS}
        disabled_options = ("limits_from_pv", "show_scale", "show_lolo", "show_low", "show_high", "show_hihi")
        return self._make_widget("scaledslider", name, scale | dict.fromkeys(disabled_options, False))

    def make_strip_chart(self, measured_pv: str, prediction_pv: str) -> Widget:
        """Return a strip chart of `measured_pv` and `prediction_pv`, omitting either if it is not served."""
        traces = [
            {
                "name": trace_name,
                "y_pv": self._get_address(name),
                "trace_type": TRACE_STEP,
                "color": color,
                "line_width": width,
            }
            for name, trace_name, color, width in (
                (measured_pv, "Measured", DARK_GRAY, 1),
                (prediction_pv, "Predicted", SLATE_BLUE, 3),
            )
            if name in self
        ]
        fonts = {"label_font": SMALL_FONT, "scale_font": SMALL_FONT}
        return Widget("stripchart", {**_get_plot_properties(traces), **fonts, "show_legend": True, "start": TREND_SPAN})

    def make_profile_plot(self, name: str) -> Widget:
        """Return a plot of the one-dimensional array PV `name` against its index."""
        pv = self._pv_specs[name]
        title = "index" + "".join(
            f", for {_format_axis_title(axis)} from {axis.range[0]:g} to {axis.range[1]:g}" for axis in pv.axes
        )
        traces = [
            {
                "name": "",
                "y_pv": self._get_address(name),
                "trace_type": TRACE_LINE,
                "color": SLATE_BLUE,
                "line_width": 2,
            }
        ]
        return Widget(
            "xyplot",
            {
                **_get_plot_properties(traces),
                "show_legend": False,
                "x_axis": _get_axis_properties(title, 0, pv.shape[0] - 1),
            },
        )

    def make_image(self, name: str) -> Widget:
        """Return an image of the array PV `name`. The planes of a three-dimensional array are stacked vertically."""
        pv = self._pv_specs[name]
        *leading_sizes, row_count, column_count = pv.shape
        x_axis = (
            _get_axis_properties(_format_axis_title(pv.axes[-1]), *pv.axes[-1].range)
            if pv.axes
            else _get_axis_properties("column", 0, column_count)
        )
        # Phoebus draws the first row at the top, where the axis has its `maximum`.
        if pv.axes and not leading_sizes:
            y_axis = _get_axis_properties(_format_axis_title(pv.axes[0]), *reversed(pv.axes[0].range))
        else:
            row_count *= leading_sizes[0] if leading_sizes else 1
            y_axis = _get_axis_properties("row", row_count, 0)
        image_properties = {
            "data_width": column_count,
            "data_height": row_count,
            "x_axis": x_axis,
            "y_axis": y_axis,
            "autoscale": True,
        }
        style = {"background_color": BACKGROUND_COLOR, "color_bar": {"bar_size": 12, "scale_font": SMALL_FONT}}
        return self._make_widget("image", name, image_properties | style)

    def _get_address(self, name: str) -> str:
        """Return the full name with `ca://`: a site may default to PV Access, which is optional in the agent."""
        return f"ca://{self._prefix}{self._pv_specs[name].name}"

    def _make_widget(self, kind: str, name: str, properties: Mapping[str, object]) -> Widget:
        tooltip = MacroText(f"$(pv_name)\n$(pv_value)\n{bob.escape_text(self._pv_specs[name].description)}")
        return Widget(kind, {"name": name, "pv_name": self._get_address(name), "tooltip": tooltip, **properties})


def _get_format_properties(pv: PVSpec) -> dict[str, object]:
    if pv.kind in ("text", "string"):
        return {"format": FORMAT_STRING}  # otherwise a char waveform is displayed as bytes
    number_format = FORMAT_DECIMAL
    precision = 0
    if pv.kind == "enum":
        number_format = FORMAT_DEFAULT
    elif pv.kind != "integer":
        magnitude = max(map(abs, pv.limits))
        if 1e-3 <= magnitude < 1e9:  # decimal notation fits the field
            precision = max(0, min(pv.precision, NUMBER_CHARACTERS - len(f"-{magnitude:.0f}.")))
        else:  # without limits, the compact format picks a notation for each value
            number_format = FORMAT_EXPONENTIAL if magnitude else FORMAT_COMPACT
            precision = 4
    return {"format": number_format, "precision": precision, "show_units": False}


def _get_text_properties(font: Font, align: int) -> dict[str, object]:
    return {"font": font, "horizontal_alignment": align, "vertical_alignment": ALIGN_MIDDLE}


def _get_plot_properties(traces: list[dict[str, object]]) -> dict[str, object]:
    y_axis = {"title": "", "autoscale": True, "show_grid": True}
    return {"background_color": FIELD_COLOR, "show_toolbar": False, "y_axes": [y_axis], "traces": traces}


def _get_axis_properties(title: str, start: float, end: float) -> dict[str, object]:
    return {"title": title, "minimum": start, "maximum": end, "title_font": SMALL_FONT, "scale_font": SMALL_FONT}


def _format_axis_title(axis: Axis) -> str:
    return f"{axis.name} ({axis.units})" if axis.units else axis.name
