"""The style, panel layout and axis helpers that all figures share."""

from __future__ import annotations

import math
import textwrap
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

PAGE_WIDTH_INCHES = 9.9
MAX_SCATTER_POINTS = 3000
MAX_PLOTTED_OUTPUTS = 12
MAX_PLOTTED_INPUTS = 20
BLUE = "#1f6fb2"
ORANGE = "#d9660b"
GRAY = "#8793a0"

PLOT_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # variable names and units are literal text
    "svg.fonttype": "none",
    "savefig.dpi": 130,  # for rasterized scatter plots and images; everything else is vector graphics
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 5),
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ecf0",
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.09,
    "figure.constrained_layout.w_pad": 0.07,
}


def create_panels(count: int, height: float, columns: int = 3) -> tuple[Figure, list[Axes]]:
    """Create a figure of `count` axes in rows `height` inches high. Fewer axes than `columns` make it narrower."""
    columns = 2 if (count, columns) == (4, 3) else columns
    used_columns = min(count, columns)
    row_count = math.ceil(count / columns)
    width = PAGE_WIDTH_INCHES * min(1, 1.4 * used_columns / columns)
    figure = Figure(figsize=(width, (height + 0.1) * row_count + 0.2), dpi=90, layout="constrained")
    return figure, [figure.add_subplot(row_count, used_columns, index + 1) for index in range(count)]


def format_label(name: str, units: str = "", max_width: int = 34) -> str:
    """Return `name` and `units` wrapped to `max_width` characters, without control characters, which SVG forbids."""
    text = "".join(filter(str.isprintable, f"{name} ({units})" if units else name))
    return textwrap.fill(text, max_width, max_lines=3, placeholder="…")


def set_log_scale(axes: Axes, axis_name: Literal["x", "y"], linear_threshold: float | None = None) -> None:
    """Make axis `axis_name` of `axes` logarithmic, or symlog if `linear_threshold` is given."""
    axis: Any = getattr(axes, f"{axis_name}axis")
    set_scale = getattr(axes, f"set_{axis_name}scale")
    if linear_threshold:
        set_scale("symlog", linthresh=linear_threshold, linscale=2)
    else:
        set_scale("log")
    axis.set_major_formatter("{x:g}")  # the default formatter emits mathtext
    axis.set_minor_locator(NullLocator())
    if linear_threshold:
        axis.get_major_locator().set_params(numticks=6)
    elif (limits := axis.get_view_interval())[1] < 1000 * limits[0]:
        axis.get_major_locator().set_params(subs=(1, 2, 5))
