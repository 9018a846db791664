"""Table columns of PV widgets, with one row per variable."""

from __future__ import annotations

from collections.abc import Callable

from beamtwin.config import pvs
from beamtwin.config.pvs import CommandName
from beamtwin.config.schema import Config

from .layout import TableColumn
from .widgets import ALIGN_LEFT, SMALL_FONT, PVWidgetFactory, Widget, make_label

type PVNameGetter = Callable[[str], str]  # maps a variable name to a PV name


class ColumnFactory:
    """Creates table columns. A cell is empty if its variable has no such PV."""

    def __init__(self, config: Config, widgets: PVWidgetFactory) -> None:
        self._widgets = widgets
        variables = config.inputs | config.outputs
        self.units_column = TableColumn("", lambda name: make_label(variables[name].units, SMALL_FONT), 62, ALIGN_LEFT)
        self.input_column = self.make_value_column("Present", pvs.get_input_pv)

    def make_value_column(self, heading: str, get_pv: PVNameGetter) -> TableColumn:
        """Return a column that displays the PV `get_pv(name)` of each variable."""
        return self._make_column(heading, get_pv, self._widgets.make_readout)

    def make_value_and_sigma_columns(self, heading: str, get_pv: PVNameGetter) -> list[TableColumn]:
        """Return a value column for `get_pv`, and a column for its sigma."""
        return [
            self.make_value_column(heading, get_pv),
            self.make_value_column("± sigma", lambda name: pvs.get_sigma_pv(get_pv(name))),
        ]

    def make_proposal_column(self, heading: str, get_pv: PVNameGetter) -> TableColumn:
        """Return a value column without alarm borders: NaN is normal with no proposal. A disconnection still shows."""
        return self._make_column(
            heading, get_pv, lambda pv: self._widgets.make_readout(pv, border_alarm_sensitive=False)
        )

    def make_override_column(self, heading: str, command: CommandName, is_editable: bool) -> TableColumn:
        """Return a column for the per-variable `command` PVs, with text entries if `is_editable`."""

        def make_cell(name: str) -> Widget | None:
            if (pv := pvs.get_override_pv(command, name)) not in self._widgets:
                return None
            # These PVs have no limits to derive the precision from, so use those of the variable's PV.
            variable_pvs = (
                candidate
                for candidate in (pvs.get_input_pv(name), pvs.get_prediction_pv(name))
                if candidate in self._widgets
            )
            format_pv = pv if command == CommandName.WEIGHT else next(variable_pvs, pv)
            return (
                self._widgets.make_entry(pv, format_pv=format_pv)
                if is_editable
                else self._widgets.make_readout(pv, format_pv=format_pv)
            )

        return TableColumn(heading, make_cell, 100, ALIGN_LEFT) if is_editable else TableColumn(heading, make_cell)

    def _make_column(self, heading: str, get_pv: PVNameGetter, make_widget: Callable[[str], Widget]) -> TableColumn:
        return TableColumn(heading, lambda name: make_widget(get_pv(name)) if get_pv(name) in self._widgets else None)
