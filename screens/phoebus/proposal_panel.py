"""The Phoebus panel that displays the proposal and its commands."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from beamtwin.config import pvs
from beamtwin.config.pvs import CommandName
from beamtwin.config.schema import Config

from .bob import Box
from .columns import ColumnFactory
from .layout import (
    CONTROL_HEIGHT,
    FILL_WIDTH,
    Cell,
    TableColumn,
    compute_table_height,
    lay_out_row,
    lay_out_table,
    split_bottom,
    split_top,
)
from .widgets import ALIGN_CENTER, ALIGN_RIGHT, BOLD_FONT, LARGE_FONT, SMALL_FONT, PVWidgetFactory, Widget, make_label


class ProposalPanel:
    """The proposal widgets. The agent keeps each ID command PV at 0, so no entry field is ever prefilled with an ID."""

    def __init__(self, config: Config, widgets: PVWidgetFactory, columns: ColumnFactory) -> None:
        self._config = config
        self._widgets = widgets
        self._columns = columns
        self._has_operators = bool(config.safety.operators)  # otherwise the agent is advisory

    def build_panel(self, box: Box) -> list[Element]:
        """Return the elements of the full panel in `box`: title, improvements, knobs and commands."""
        objectives = list(self._config.objectives)
        columns = self._columns
        top, box = split_top(box, CONTROL_HEIGHT)
        propose_cells: list[Cell] = [(100, self._widgets.make_button(CommandName.PROPOSE, "Propose"))]
        if self._has_operators:
            propose_cells.insert(0, (140, self._widgets.make_checkbox(CommandName.AUTO, "Propose unasked")))
        elements = lay_out_row(top, [*self._make_title_cells(), (FILL_WIDTH, None), *propose_cells])
        for cells in reversed(self._make_command_rows()):
            box, area = split_bottom(box, CONTROL_HEIGHT)
            elements += lay_out_row(area, cells)
        area, box = split_top(box, compute_table_height(len(objectives), 3))
        improvement_columns = [
            columns.make_proposal_column("Gain", lambda name: pvs.get_improvement_pvs(name)[0]),
            columns.make_proposal_column("95 %: from", lambda name: pvs.get_improvement_pvs(name)[1]),
            columns.make_proposal_column("to", lambda name: pvs.get_improvement_pvs(name)[2]),
        ]
        return (
            elements
            + lay_out_table(area, "Objective", objectives, [columns.units_column, *improvement_columns])
            + self._build_knob_table(box)
        )

    def build_knob_panel(self, box: Box) -> list[Element]:
        """Return the elements of only the title and the knob table in `box`."""
        top, box = split_top(box, CONTROL_HEIGHT)
        return lay_out_row(top, self._make_title_cells()) + self._build_knob_table(box)

    def build_options(self, box: Box) -> tuple[list[Element], Box]:
        """Return the elements for the Pareto options, and the unused remainder of `box`."""
        objectives = list(self._config.objectives)
        widgets = self._widgets
        area, box = split_top(box, compute_table_height(len(objectives), 3))
        choice_box, box = split_top(box, CONTROL_HEIGHT)
        options_column = self._columns.make_proposal_column(
            "What each option gives, from 1", pvs.get_options_pv
        )._replace(width=420)
        cells: list[Cell] = [(130, make_label("Proposed is option")), (40, widgets.make_readout(pvs.PROPOSAL_OPTION))]
        cells += [(16, make_label("of")), (40, widgets.make_readout(pvs.PROPOSAL_OPTIONS))]
        cells += self._make_entry_cells("Propose another: its number", CommandName.CHOOSE)
        return lay_out_table(area, "Objective", objectives, [options_column]) + lay_out_row(choice_box, cells), box

    def _make_title_cells(self) -> list[Cell]:
        return [
            (100, make_label("Proposal", LARGE_FONT)),
            (100, self._widgets.make_readout(pvs.PROPOSAL_ID, LARGE_FONT, ALIGN_CENTER)),
            (110, self._widgets.make_led(pvs.PROPOSAL_STATE)),
            (64, self._widgets.make_readout(pvs.PROPOSAL_KIND, align=ALIGN_CENTER)),
        ]

    def _build_knob_table(self, box: Box) -> list[Element]:
        columns = self._columns
        arrow = TableColumn("", lambda _: make_label("→"), 14)
        knob_columns = [
            columns.units_column,
            columns.input_column,
            arrow,
            columns.make_proposal_column("Proposed", pvs.get_proposed_pv),
        ]
        # Accepting a run authorizes any setpoint within these bounds.
        if self._has_operators and self._config.safety.runs:
            knob_columns.append(columns.make_proposal_column("Lowest", lambda name: pvs.get_travel_bound_pvs(name)[0]))
            knob_columns.append(columns.make_proposal_column("Highest", lambda name: pvs.get_travel_bound_pvs(name)[1]))
        knob_columns.append(columns.make_proposal_column("Share", pvs.get_contribution_pv)._replace(width=56))
        if self._has_operators:
            knob_columns.append(TableColumn("Last move", self._make_result_led, 86, ALIGN_CENTER))
        return lay_out_table(box, "Knob", list(self._config.knobs), knob_columns)

    def _make_result_led(self, knob: str) -> Widget:
        return self._widgets.make_led(pvs.get_result_pv(knob), SMALL_FONT)

    def _make_command_rows(self) -> list[list[Cell]]:
        if not self._has_operators:
            return []
        widgets = self._widgets
        accept_row: list[Cell] = [
            (380, make_label("To accept, type the proposal's number and press Enter", BOLD_FONT)),
            (100, widgets.make_entry(CommandName.ACCEPT, BOLD_FONT)),
            (FILL_WIDTH, None),
            (100, widgets.make_button(CommandName.REJECT, "Reject")),
        ]
        undo_row: list[Cell] = [(85, make_label("Last move")), (70, widgets.make_readout(pvs.UNDO_ID))]
        undo_row += self._make_entry_cells("To undo it, type its number", CommandName.UNDO, 213)
        undo_row += self._make_entry_cells("Restore start of", CommandName.RESTORE)
        if not (runs := self._config.safety.runs):
            return [accept_row, undo_row]
        run_row: list[Cell] = [(85, make_label("Moves made")), (70, widgets.make_readout(pvs.PROPOSAL_DONE))]
        run_row += [(70, make_label("of at most", align=ALIGN_RIGHT)), (70, widgets.make_readout(pvs.PROPOSAL_MOVES))]
        run_row += self._make_entry_cells(f"Propose a run of 2 to {runs.max_moves} moves", CommandName.RUN)
        return [accept_row, undo_row, run_row]

    def _make_entry_cells(self, prompt: str, command: CommandName, width: int = FILL_WIDTH) -> list[Cell]:
        return [(width, make_label(prompt, align=ALIGN_RIGHT)), (100, self._widgets.make_entry(command))]
