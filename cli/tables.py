"""Plain-text tables of scores and model comparisons."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from beamtwin.storage.comparison import ModelComparison
    from beamtwin.storage.manifest import Score

SCORE_HEADERS = {
    "mape": "mean error, %",
    "r2": "R2",
    "abs95": "95 % of errors under",
    "coverage95": "within 1.96 sigma",
}
SCORE_FORMATS = {"mape": ".3g", "r2": ".5f", "abs95": ".3g", "coverage95": ".1%"}


def format_score_table(scores: Mapping[str, Score]) -> str:
    """Return `scores` as a text table with one row per output."""
    rows = [["output", *SCORE_HEADERS.values()]]
    for name, score in scores.items():
        rows.append([name, *("-" if value is None else format(value, SCORE_FORMATS[key]) for key, value in score)])
    return format_table(rows)


def format_comparison_table(comparison: ModelComparison) -> str:
    """Return the verdict of `comparison`, and a table of the incumbent's and the candidate's errors."""
    rows = [["output", "settings", "incumbent", "candidate"]]
    for name, errors in comparison.outputs.items():
        incumbent_error = "-" if errors.incumbent is None else f"{errors.incumbent:.3g}"
        rows.append([name, str(errors.rows), incumbent_error, f"{errors.candidate:.3g}"])
    return f"It is {comparison.verdict}.\nMean absolute errors on {comparison.judged_on}:\n{format_table(rows)}"


def format_table(rows: list[list[str]]) -> str:
    """Return `rows` as text, with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() for name, *cells in rows
    )
