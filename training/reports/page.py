"""The report data model, text formatting helpers and HTML rendering."""

from __future__ import annotations

import base64
import io
import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from beamtwin.config.errors import BeamtwinError

from .plotting import PLOT_STYLE
from .report_file import save_html

log = logging.getLogger(__name__)

MISSING_TEXT = "\N{EN DASH}"


class TableCell(NamedTuple):
    """A table cell with an optional warning flag and background bar."""

    text: str
    is_flagged: bool = False
    bar_fraction: float = 0.0  # of the cell's width


@dataclass(frozen=True)
class ReportTable:
    """A table with an optional caption."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str | TableCell]]
    caption: str = ""
    label_column_count: int = 2  # leading columns of left-aligned text


@dataclass(frozen=True)
class ReportFigure:
    """A captioned figure, which `draw` creates at render time."""

    draw: Callable[[], Figure]
    caption: str


@dataclass(frozen=True)
class ReportSection:
    """A titled sequence of figures and tables."""

    title: str
    blocks: Sequence[ReportFigure | ReportTable]


@dataclass(frozen=True)
class Report:
    """The content of one report, as page.html renders it."""

    title: str
    verdict: str
    is_good: bool
    remarks: Sequence[str]
    score_tables: Sequence[ReportTable]
    metadata: dict[str, str]  # about the data and the model
    sections: Sequence[ReportSection]  # those without blocks are not rendered
    omissions: Sequence[str] = field(default_factory=list)


def format_number(value: float | None, format_spec: str = ".3g") -> str:
    """Format `value` by `format_spec`, without a positive exponent below 1e6. None, NaN and infinity give a dash."""
    if value is None or not math.isfinite(value):
        return MISSING_TEXT
    text = format(value, format_spec if abs(value) < 1e6 else ".3g")
    return f"{float(text):.0f}" if "e+" in text and abs(value) < 1e6 else text


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized as needed."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], max_count: int = 6) -> str:
    """Join the first `max_count` of `names` with commas, and count the remainder."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def select_applicable(sentences: Mapping[str, object]) -> list[str]:
    """Return the keys of `sentences` whose value is truthy."""
    return [sentence for sentence, condition in sentences.items() if condition]


def write_report(build_report: Callable[[], Report], path: Path) -> None:
    """Render the result of `build_report` to `path`. Call this after the command's other results are saved."""
    try:
        save_html(_render_html(build_report()), path)
    except Exception as error:
        raise BeamtwinError(f"{path}: not written ({error}); the other results are unaffected") from error


def _render_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(report=report, render_figure=_render_figure, created=datetime.now().astimezone())


def _render_figure(figure: ReportFigure) -> str | None:
    """Return `figure` as an SVG data URL, or None if drawing fails, so that the report is still written."""
    svg = io.BytesIO()
    try:
        with matplotlib.style.context(["default", PLOT_STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
            figure.draw().savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    except Exception as error:
        log.warning("A figure of the report could not be drawn: %s", error)
        return None
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
