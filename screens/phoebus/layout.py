"""Layout of widgets in rows, tables and grids. Content that overflows its box is split across tabs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from . import bob
from .bob import Box
from .widgets import (
    ALIGN_LEFT,
    ALIGN_RIGHT,
    BACKGROUND_COLOR,
    BOLD_FONT,
    NUMBER_WIDTH,
    SMALL_FONT,
    Widget,
    make_label,
    truncate_middle,
)

# All sizes are in px. Phoebus draws an alarm border of up to 4 px outside the widget.
SPACING = 6
ROW_HEIGHT = 22
ROW_PITCH = 26
HEADING_HEIGHT = 20
CONTROL_HEIGHT = 28
MAX_NAME_WIDTH = 280  # a wider name column makes rows hard to follow
TAB_HEIGHT = 22
TAB_BAR_HEIGHT = 36
TAB_NAME_WIDTH = 180
FILL_WIDTH = 0  # a cell with this width takes the remaining space

type Cell = tuple[int, Widget | None]  # (width, widget)


class TableColumn(NamedTuple):
    """A table column: its heading, the factory of its cells, its width in px and the heading's alignment."""

    heading: str
    make_cell: Callable[[str], Widget | None]  # takes a variable name
    width: int = NUMBER_WIDTH
    align: int = ALIGN_RIGHT


def split_top(box: Box, height: int) -> tuple[Box, Box]:
    """Return the top `height` px of `box`, and the remainder below a margin."""
    offset = height + SPACING if height else 0
    return box._replace(height=height), box._replace(y=box.y + offset, height=box.height - offset)


def split_bottom(box: Box, height: int) -> tuple[Box, Box]:
    """Return the remainder of `box` above a margin, and its bottom `height` px."""
    return split_top(box, box.height - height - SPACING)


def split_left(box: Box, width: int) -> tuple[Box, Box]:
    """Return the left `width` px of `box`, and the remainder to the right of a margin."""
    offset = width + 3 * SPACING
    return box._replace(width=width), box._replace(x=box.x + offset, width=box.width - offset)


def lay_out_row(box: Box, cells: Sequence[Cell]) -> list[Element]:
    """Return the elements of `cells`, positioned from left to right in `box`."""
    remaining_width = box.width - sum(width + SPACING for width, _ in cells) + SPACING
    elements = []
    x = box.x
    for width, widget in cells:
        if widget:
            elements.append(widget.to_element(Box(x, box.y, width or remaining_width, box.height)))
        x += (width or remaining_width) + SPACING
    return elements


def compute_table_height(row_count: int, max_visible_rows: int) -> int:
    """Return the height in px of a table of `row_count` rows that shows up to `max_visible_rows` per tab."""
    if not row_count:
        return 0
    return (
        HEADING_HEIGHT
        + min(row_count, max_visible_rows) * ROW_PITCH
        + (TAB_BAR_HEIGHT if row_count > max_visible_rows else 0)
    )


def lay_out_table(box: Box, title: str, names: Sequence[str], columns: Sequence[TableColumn]) -> list[Element]:
    """Return the elements of a table in `box`, with a row for each of `names` and a name column headed `title`."""
    if not names:
        return []
    remaining_width = _get_tab_content_box(box).width - sum(column.width + SPACING for column in columns)
    columns = [TableColumn(title, make_label, min(remaining_width, MAX_NAME_WIDTH), ALIGN_LEFT), *columns]
    headings = [(column.width, make_label(column.heading, BOLD_FONT, column.align)) for column in columns]

    def lay_out_tab(area: Box, tab_names: Sequence[str]) -> list[Element]:
        elements = lay_out_row(area._replace(height=HEADING_HEIGHT), headings)
        for index, name in enumerate(tab_names):
            y = area.y + HEADING_HEIGHT + index * ROW_PITCH + (ROW_PITCH - ROW_HEIGHT) // 2
            cells = [(column.width, column.make_cell(name)) for column in columns]
            elements += lay_out_row(area._replace(y=y, height=ROW_HEIGHT), cells)
        return elements

    if len(names) <= (box.height - HEADING_HEIGHT) // ROW_PITCH:
        return lay_out_tab(box, names)
    names_per_tab = (_get_tab_content_box(box).height - HEADING_HEIGHT) // ROW_PITCH
    names_by_title = {
        f"{start + 1}-{min(start + names_per_tab, len(names))}": names[start : start + names_per_tab]
        for start in range(0, len(names), names_per_tab)
    }
    return _lay_out_tabs(box, list(names_by_title.items()), lay_out_tab)


def lay_out_grid(box: Box, names: Sequence[str], lay_out_tile: Callable[[Box, str], list[Element]]) -> list[Element]:
    """Return the elements of `lay_out_tile` for each of `names`, in up to three columns and two rows per tab."""
    if not names:
        return []
    column_count = min(len(names), 2 if len(names) == 4 else 3)
    row_count = 1 if len(names) <= 3 else 2

    def lay_out_tab(area: Box, tab_names: Sequence[str]) -> list[Element]:
        width = (area.width + 2 * SPACING) // column_count
        height = (area.height + SPACING) // row_count
        elements = []
        for index, name in enumerate(tab_names):
            row, column = divmod(index, column_count)
            x = area.x + column * width
            y = area.y + row * height
            elements += lay_out_tile(Box(x, y, width - 2 * SPACING, height - SPACING), name)
        return elements

    if len(names) <= (names_per_tab := column_count * row_count):
        return lay_out_tab(box, names)
    chunks = [names[start : start + names_per_tab] for start in range(0, len(names), names_per_tab)]
    titles = [f"{chunk[0]} to {chunk[-1]}" if len(chunk) > 1 else chunk[0] for chunk in chunks]
    return _lay_out_tabs(box, list(zip(titles, chunks, strict=True)), lay_out_tab)


def _get_tab_content_box(box: Box) -> Box:
    """Return the content area of a tabs widget at `box`, in the tab's own coordinates."""
    return Box(SPACING, 0, box.width - 2 * SPACING, box.height - TAB_BAR_HEIGHT)


def _lay_out_tabs(
    box: Box,
    titled_names: Sequence[tuple[str, Sequence[str]]],
    lay_out_tab: Callable[[Box, Sequence[str]], list[Element]],
) -> list[Element]:
    tabs = [
        {
            "name": truncate_middle(title, SMALL_FONT, TAB_NAME_WIDTH),
            "children": lay_out_tab(_get_tab_content_box(box), tab_names),
        }
        for title, tab_names in titled_names
    ]
    style = {"font": SMALL_FONT, "background_color": BACKGROUND_COLOR, "tab_height": TAB_HEIGHT}
    return [bob.make_widget_element("tabs", box, {**style, "tabs": tabs})]
