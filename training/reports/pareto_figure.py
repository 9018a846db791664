"""The Pareto front figure of a design study."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config
from beamtwin.training.design.study import DesignStudy

from .plotting import BLUE, GRAY, ORANGE, PAGE_WIDTH_INCHES, format_label

MAX_PLOTTED_OBJECTIVES = 6  # more would make the panels too small


def plot_pareto_front(config: Config, outputs: Sequence[str], study: DesignStudy) -> Figure:
    """Plot the front of `study` for each pair of objectives.

    `outputs` names the columns of the front. A single objective is plotted against its prediction.
    """
    names = list(config.objectives)[:MAX_PLOTTED_OBJECTIVES]
    grid_size = max(len(names) - 1, 1)
    width = min(PAGE_WIDTH_INCHES, 4 + 2.5 * grid_size)
    figure = Figure(figsize=(width, (0.85 if grid_size > 1 else 0.6) * width), layout="constrained")
    grid = figure.add_gridspec(grid_size, grid_size)
    groups = _build_point_groups(config, study)
    titles = {name: format_label(name, config.outputs[name].units, 20 if grid_size > 3 else 32) for name in names}
    pairs = list(combinations(enumerate(names), 2)) or [((0, names[0]), (1, names[0]))]
    for (column, x_name), (row, y_name) in pairs:
        axes = figure.add_subplot(grid[row - 1, column])
        for group, (outcomes, predicted, style) in groups.items():
            x = (predicted if x_name == y_name else outcomes)[:, outputs.index(x_name)]
            axes.plot(x, outcomes[:, outputs.index(y_name)], linestyle="", label=group, **style)
        axes.set(xlabel=("predicted " if x_name == y_name else "") + titles[x_name], ylabel=titles[y_name])
        axes.locator_params(nbins=3 if grid_size > 2 else 6)
        axes.label_outer()
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        title="predicted" if study.front.confirmed is None else "tracked",
        loc="upper right" if grid_size > 1 else "outside right upper",
    )
    return figure


def _build_point_groups(
    config: Config, study: DesignStudy
) -> dict[str, tuple[FloatArray, FloatArray, Mapping[str, Any]]]:
    """Return (outcomes, predictions, style) for each group of points, in drawing order."""
    front = study.front
    dot_style = {"marker": "o", "ms": 3.5, "mew": 0, "rasterized": True}
    groups: dict[str, tuple[FloatArray, FloatArray, Mapping[str, Any]]] = {
        "front": (front.outputs, front.predicted, dot_style | {"color": GRAY})
    }
    if config.selection:
        selected_indices = np.flatnonzero(study.is_selected)
        groups["selection"] = (
            front.outputs[selected_indices],
            front.predicted[selected_indices],
            dot_style | {"color": BLUE},
        )
    if reference := study.reference:
        cross_style = {"color": "black", "marker": "X", "ms": 8, "mew": 0}
        groups["defaults"] = reference.outputs, reference.predicted, cross_style
    star_style = {"color": ORANGE, "marker": "*", "ms": 13, "mec": "black", "mew": 0.5}
    return groups | {"recommended": (front.outputs[:1], front.predicted[:1], star_style)}
