"""The content of each Phoebus display."""

from __future__ import annotations

import math
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from beamtwin.config import pvs
from beamtwin.config.pvs import CommandName
from beamtwin.config.schema import Config

from . import bob
from .bob import Box
from .columns import ColumnFactory
from .layout import (
    CONTROL_HEIGHT,
    FILL_WIDTH,
    HEADING_HEIGHT,
    SPACING,
    Cell,
    TableColumn,
    compute_table_height,
    lay_out_grid,
    lay_out_row,
    lay_out_table,
    split_left,
    split_top,
)
from .proposal_panel import ProposalPanel
from .widgets import (
    ALIGN_CENTER,
    ALIGN_LEFT,
    ALIGN_RIGHT,
    AMBER,
    BACKGROUND_COLOR,
    BOLD_FONT,
    FIELD_COLOR,
    LARGE_FONT,
    RED,
    WHITE,
    PVWidgetFactory,
    Widget,
    make_label,
    make_link_button,
)

# px; leaves space for Phoebus's bars on a 1366 x 768 screen
DISPLAY_WIDTH = 1320
DISPLAY_HEIGHT = 620
HEADER_HEIGHT = 104
ABORT_COLUMN_WIDTH = 170
MESSAGE_HEIGHT = 36
MAX_OVERVIEW_KNOBS = 8  # with more knobs, knobs.bob is also generated
MAIN_FILE_NAME = "main.bob"
DISPLAY_TITLES = {
    MAIN_FILE_NAME: "Overview",
    "knobs.bob": "Knobs",
    "trends.bob": "Trends",
    "images.bob": "Images",
    "whatif.bob": "What-if",
    "steering.bob": "Steering",
    "calibration.bob": "Calibration",
    "history.bob": "History",
}


def build_displays(config: Config, output_ranges: Mapping[str, tuple[float, float]]) -> dict[str, str]:
    """Return the XML of each non-empty display for `config`, by file name. `output_ranges` set the precisions."""
    builder = _DisplayBuilder(config, PVWidgetFactory(config.prefix, pvs.iter_agent_pvs(config, output_ranges)))
    top, body = split_top(
        Box(SPACING, SPACING, DISPLAY_WIDTH - 2 * SPACING, DISPLAY_HEIGHT - 2 * SPACING), HEADER_HEIGHT
    )
    bodies = {file_name: elements for file_name, elements in builder.build_bodies(body).items() if elements}
    display_properties = {"width": DISPLAY_WIDTH, "height": DISPLAY_HEIGHT, "background_color": BACKGROUND_COLOR}
    return {
        file_name: bob.serialize_display(
            {"name": f"{config.name}: {DISPLAY_TITLES[file_name]}", **display_properties},
            builder.build_header(top, file_name, [*bodies]) + elements,
        )
        for file_name, elements in bodies.items()
    }


class _DisplayBuilder:
    """Builds the header and the body of each display."""

    def __init__(self, config: Config, widgets: PVWidgetFactory) -> None:
        self._config = config
        self._widgets = widgets
        self._columns = ColumnFactory(config, widgets)
        self._proposal_panel = ProposalPanel(config, widgets, self._columns)
        self._can_tune = bool(config.knobs and config.objectives)
        self._can_write = self._can_tune and bool(config.safety.operators)
        positions = {name: output.position for name, output in config.outputs.items()}
        self._output_names = sorted(
            positions, key=lambda name: math.inf if (position := positions[name]) is None else position
        )
        self._predicted_names = [name for name in self._output_names if config.outputs[name].model]

    def build_bodies(self, box: Box) -> dict[str, list[Element]]:
        """Return the elements within `box` for each file in `DISPLAY_TITLES`; none if it does not apply."""
        return {
            MAIN_FILE_NAME: self._build_overview(box),
            "knobs.bob": self._build_knobs(box),
            "trends.bob": self._build_trends(box),
            "images.bob": self._build_images(box),
            "whatif.bob": self._build_whatif(box),
            "steering.bob": self._build_overrides(box),
            "calibration.bob": self._build_calibration(box),
            "history.bob": self._build_history(box),
        }

    def build_header(self, box: Box, current_file: str, file_names: list[str]) -> list[Element]:
        widgets = self._widgets
        box, abort_box = split_left(box, box.width - ABORT_COLUMN_WIDTH)
        status, box = split_top(box, CONTROL_HEIGHT)
        message, menu = split_top(box, MESSAGE_HEIGHT)
        abort = widgets.make_button(
            CommandName.ABORT, "ABORT", font=LARGE_FONT, background_color=RED, foreground_color=WHITE
        )
        status_cells: list[Cell] = [
            (FILL_WIDTH, make_label(self._config.name, LARGE_FONT)),
            (50, make_label("Trust", align=ALIGN_RIGHT)),
            (140, widgets.make_led(pvs.TRUST)),
            (110, widgets.make_led(pvs.PERMITTED, states={"NO PERMIT": RED, "PERMITTED": FIELD_COLOR})),
            (50, make_label("Model", align=ALIGN_RIGHT)),
            (290, widgets.make_readout(pvs.MODEL, align=ALIGN_LEFT)),
            (75, make_label("Heartbeat", align=ALIGN_RIGHT)),
            (80, widgets.make_readout(pvs.HEARTBEAT)),
        ]
        links: list[Cell] = [
            (
                96,
                make_label(DISPLAY_TITLES[file_name], BOLD_FONT, ALIGN_CENTER)
                if file_name == current_file
                else make_link_button(DISPLAY_TITLES[file_name], file_name),
            )
            for file_name in file_names
        ]
        enable_cells: list[Cell] = [(220, make_label("Advice only: nothing is written", align=ALIGN_RIGHT))]
        if self._can_write:
            enable_cells = [
                (110, widgets.make_led(CommandName.ENABLE, states={"WRITES OFF": AMBER, "WRITES ON": FIELD_COLOR})),
                (74, widgets.make_button(CommandName.ENABLE, "Enable")),
                (74, widgets.make_button(CommandName.ENABLE, "Disable", 0)),
            ]
        return [
            *lay_out_row(status, status_cells),
            widgets.make_message_box(pvs.MESSAGE).to_element(message),
            *lay_out_row(menu, [*links, (FILL_WIDTH, None), *enable_cells]),
            abort.to_element(abort_box),
        ]

    def _build_overview(self, box: Box) -> list[Element]:
        config = self._config
        columns = self._columns
        left, right = split_left(box, 560)
        table_box, plot_box = split_top(left, compute_table_height(len(self._output_names), 8))
        output_columns = [columns.units_column, columns.make_value_column("Measured", pvs.get_measured_pv)]
        output_columns += columns.make_value_and_sigma_columns("Predicted", pvs.get_prediction_pv)
        if self._can_tune:
            output_columns.append(columns.make_proposal_column("Expected", pvs.get_proposal_prediction_pv))
            right_elements = self._proposal_panel.build_panel(right)
        else:
            right_elements = lay_out_table(
                right, "Input", list(config.inputs), [columns.units_column, columns.input_column]
            )
        plotted_name = next(iter([*config.objectives, *self._output_names, *config.array_outputs]))
        return (
            lay_out_table(table_box, "Output", self._output_names, output_columns)
            + self._build_plot(plot_box, plotted_name)
            + right_elements
        )

    def _build_knobs(self, box: Box) -> list[Element]:
        if self._can_tune and len(self._config.knobs) > MAX_OVERVIEW_KNOBS:
            return self._proposal_panel.build_knob_panel(box)
        return []

    def _build_trends(self, box: Box) -> list[Element]:
        return lay_out_grid(box, self._output_names, self._build_plot)

    def _build_images(self, box: Box) -> list[Element]:
        return lay_out_grid(box, list(self._config.array_outputs), self._build_plot)

    def _build_whatif(self, box: Box) -> list[Element]:
        if not (self._config.inputs and self._predicted_names):
            return []
        widgets = self._widgets
        columns = self._columns
        top, box = split_top(box, MESSAGE_HEIGHT)
        left, right = split_left(box, 730)
        note = make_label("These settings are never written to the machine.")
        entries = TableColumn("Try", lambda name: widgets.make_entry(pvs.get_whatif_pv(name)), 100, ALIGN_LEFT)
        sliders = TableColumn("", lambda name: widgets.make_slider(pvs.get_whatif_pv(name)), 220)
        live_column = columns.make_value_column("Now", pvs.get_prediction_pv)
        whatif_columns = columns.make_value_and_sigma_columns("What-if", pvs.get_whatif_prediction_pv)
        return [
            *lay_out_row(top, [(400, note), (FILL_WIDTH, widgets.make_message_box(pvs.WHATIF_MESSAGE))]),
            *lay_out_table(
                left, "Input", list(self._config.inputs), [columns.units_column, columns.input_column, entries, sliders]
            ),
            *lay_out_table(
                right, "Output", self._predicted_names, [columns.units_column, live_column, *whatif_columns]
            ),
        ]

    def _build_overrides(self, box: Box) -> list[Element]:
        if not self._can_tune:
            return []
        config = self._config
        columns = self._columns
        left, right = split_left(box, 670)
        minimum = columns.make_override_column("Least", CommandName.MIN, self._can_write)
        maximum = columns.make_override_column("Greatest", CommandName.MAX, self._can_write)
        target = columns.make_override_column("Target", CommandName.TARGET, self._can_write)
        weight = columns.make_override_column("Weight", CommandName.WEIGHT, self._can_write)
        knob_columns = [columns.units_column, columns.input_column, minimum, maximum]
        if self._can_write:
            knob_columns.append(
                TableColumn(
                    "", lambda name: self._widgets.make_checkbox(pvs.get_override_pv(CommandName.LOCK, name), "Locked")
                )
            )
        elements = lay_out_table(left, "Knob", list(config.knobs), knob_columns)
        area, right = split_top(right, compute_table_height(len(config.objectives), 4))
        goal = TableColumn("Goal", lambda name: make_label(config.objectives[name].goal), 70, ALIGN_LEFT)
        elements += lay_out_table(
            area, "Objective", list(config.objectives), [columns.units_column, goal, target, weight]
        )
        if len(config.objectives) > 1:
            options, right = self._proposal_panel.build_options(right)
            elements += options
        return elements + lay_out_table(
            right, "Constraint", list(config.constraints), [columns.units_column, minimum, maximum]
        )

    def _build_calibration(self, box: Box) -> list[Element]:
        if not self._config.calibrated_outputs:
            return []
        widgets = self._widgets
        columns = self._columns
        top, box = split_top(box, MESSAGE_HEIGHT)
        left, right = split_left(box, 670)
        status: list[Cell] = [
            (FILL_WIDTH, widgets.make_message_box(pvs.CAL_MESSAGE)),
            (50, make_label("Visits", align=ALIGN_RIGHT)),
            (60, widgets.make_readout(pvs.CAL_VISITS)),
        ]
        if self._config.safety.operators:
            question = "Forget the calibration of the present context?"
            reset_button = widgets.make_button(
                CommandName.RESET, "Forget calibration", confirm_dialog=True, confirm_message=question
            )
            status.append((150, reset_button))
        inputs = [
            *columns.make_value_and_sigma_columns("Gain", pvs.get_gain_pv),
            *columns.make_value_and_sigma_columns("Offset", pvs.get_offset_pv),
            columns.units_column,
        ]
        outputs = [
            columns.units_column,
            columns.make_value_column("Raw model", pvs.get_raw_prediction_pv),
            columns.make_value_column("Calibrated", pvs.get_prediction_pv),
            columns.make_value_column("Measured", pvs.get_measured_pv),
            columns.make_value_column("Residual", pvs.get_residual_pv),
        ]
        return [
            *lay_out_row(top, status),
            *lay_out_table(left, "Input", list(self._config.inputs), inputs),
            *lay_out_table(right, "Output", self._predicted_names, outputs),
        ]

    def _build_history(self, box: Box) -> list[Element]:
        return [self._widgets.make_message_box(pvs.HISTORY, is_scrollable=True).to_element(box)]

    def _build_plot(self, box: Box, name: str) -> list[Element]:
        """Return a captioned plot of output `name`. Line plots have no alarm border, so a readout shows the alarm."""
        widgets = self._widgets
        pv = pvs.get_prediction_pv(name)
        position_text = ""
        readout: Widget | None
        if output := self._config.outputs.get(name):
            plot = widgets.make_strip_chart(pvs.get_measured_pv(name), pv)
            readout = widgets.make_readout(pv if output.model else pvs.get_measured_pv(name))
            position_text = "" if output.position is None else f"at {output.position:g} m"
        elif len(self._config.array_outputs[name].shape) == 1:
            plot = widgets.make_profile_plot(pv)
            readout = widgets.make_readout(pv)
        else:
            plot = widgets.make_image(pv)
            readout = None
        variable = output or self._config.array_outputs[name]
        caption_parts = (f"{name} ({variable.units})" if variable.units else name, position_text, variable.description)
        top, box = split_top(box, HEADING_HEIGHT)
        return [
            *lay_out_row(
                top, [(FILL_WIDTH, make_label(", ".join(filter(None, caption_parts)), BOLD_FONT)), (80, readout)]
            ),
            plot.to_element(box),
        ]
