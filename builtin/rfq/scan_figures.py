"""The figures of `scan`, which reproduce those of the RFQ paper."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from beamtwin.config.ranges import InputRanges
from beamtwin.config.schema import Config
from beamtwin.training.reports.metrics import sample_indices
from beamtwin.training.reports.plotting import (
    BLUE,
    GRAY,
    MAX_PLOTTED_INPUTS,
    MAX_SCATTER_POINTS,
    ORANGE,
    create_panels,
    format_label,
    set_log_scale,
)

from .architecture_scan import ScanResult, ScanTrial
from .feature_sets import ParityFeature
from .paper_recipes import get_cell_parity

LOSS_CURVE_POINTS = 150
MAX_CORRELATION_ROWS = 50_000


def format_network_size(trial: ScanTrial) -> str:
    """Return the depth and width of `trial` as text."""
    return f"depth {trial.depth}, width {trial.width}"


def plot_trial_losses(trials: Sequence[ScanTrial]) -> Figure:
    """Plot the mean and standard deviation over the folds of the training loss of each of `trials` (Figure 6)."""
    figure, (axes,) = create_panels(1, 3.6, columns=1)
    for trial in trials:
        epochs = np.unique(np.geomspace(1, len(trial.losses), LOSS_CURVE_POINTS).round().astype(int))
        mean = trial.losses[epochs - 1].mean(1)
        std = trial.losses[epochs - 1].std(1)
        (line,) = axes.plot(epochs, mean, marker="o" if len(epochs) == 1 else "", label=format_network_size(trial))
        axes.fill_between(
            epochs,
            np.maximum(mean - std, mean / 2),
            mean + std,
            color=line.get_color(),
            alpha=0.2,
            lw=0,
        )
    set_log_scale(axes, "x")
    set_log_scale(axes, "y")
    axes.set(xlabel="epoch", ylabel="training loss (scaled outputs)")
    figure.legend(loc="outside right upper", title="best first")
    return figure


def plot_fold_errors(names: Sequence[str], output_indices: Sequence[int], best: ScanTrial) -> Figure:
    """Plot each fold's training and validation errors for the outputs `names` at `output_indices` (Figure 7)."""
    figure, (axes,) = create_panels(1, 0.8 + 0.4 * len(names), columns=1)
    splits = (-0.14, "training", best.training_mape, GRAY, "s"), (0.14, "validation", best.mape, BLUE, "o")
    for offset, split, errors, color, marker in splits:
        heights = np.tile(np.arange(len(names)) + offset, len(errors))
        axes.plot(errors[:, output_indices].ravel(), heights, marker, color=color, ms=5, alpha=0.7, label=split)
    axes.set_yticks(range(len(names)), [format_label(name) for name in names])
    axes.set(xlabel="mean error (% of true)", xlim=(0, None), ylim=(len(names) - 0.5, -0.5))
    figure.legend(loc="outside right upper")
    return figure


def plot_input_correlations(config: Config, scan: ScanResult) -> Figure:
    """Plot the input correlations of `scan`, before and after decorrelating dependent ranges (Figures 3 and 9)."""
    raw = scan.data.inputs[sample_indices(len(scan.data), MAX_CORRELATION_ROWS)]
    specs = list(config.inputs.items())
    dependent = [index for index, (_, spec) in enumerate(specs) if spec.at_least or spec.at_most]
    figure, grid = create_panels(3 if dependent else 1, 3.3 if dependent else 4.4, columns=3 if dependent else 2)
    names = [format_label(name, max_width=18) for name, _ in specs[:MAX_PLOTTED_INPUTS]]
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant input has no correlation
        decorrelated = InputRanges(config.inputs).map_to_unit_cube(raw)
        for axes, (title, rows) in zip(grid, (("as given", raw), ("decorrelated", decorrelated)), strict=False):
            matrix = np.atleast_2d(np.corrcoef(rows[:, :MAX_PLOTTED_INPUTS].T))
            image = axes.imshow(matrix, "RdBu_r", vmin=-1, vmax=1)
            axes.set_xticks(range(len(names)), names, rotation=90, fontsize=7.5)
            axes.set_yticks(range(len(names)), names, fontsize=7.5)
            axes.set_title(title)
            axes.grid(False)
    figure.colorbar(image, ax=grid[:2], shrink=0.7, label="correlation")
    for index in dependent[:1]:
        axes = grid[2]
        (name, spec) = specs[index]
        fractions = {"as given": (raw[:, index] - spec.range[0]) / spec.span, "decorrelated": decorrelated[:, index]}
        for title, values in fractions.items():
            axes.hist(values, 25, range=(0, 1), histtype="step", label=title)
        axes.set(xlabel=format_label(name, "fraction of its range"), ylabel="rows")
        axes.legend(loc="upper left")
    return figure


def plot_parity(config: Config, scan: ScanResult) -> Figure:
    """Plot the true and predicted emittances of `scan` by the parity of the cell count (Figures 4, 10 and 11)."""
    figure, (histogram, *scatter_axes) = create_panels(3, 3.0)
    indices = sample_indices(len(scan.data), MAX_SCATTER_POINTS)
    units = config.outputs["emit_x"].units
    data = scan.data[indices]
    output_indices = [list(config.predicted_outputs).index(f"emit_{plane}") for plane in "xy"]
    is_even = get_cell_parity(data, ParityFeature(list(config.inputs))(data.inputs)[:, 0]) > 0
    true = data.outputs[:, output_indices]
    predicted = scan.best_trial.predictions[indices][:, output_indices]
    for kind, rows, color in (("even", is_even, BLUE), ("odd", ~is_even, ORANGE)):
        differences = true[rows, 0] - true[rows, 1]
        histogram.hist(
            differences[np.isfinite(differences)],
            50,
            histtype="stepfilled",
            color=color,
            alpha=0.6,
            label=kind,
        )
        for axes, emittances in zip(scatter_axes, (true, predicted), strict=True):
            axes.plot(*emittances[rows].T, "o", color=color, ms=2, mew=0, alpha=0.5, rasterized=True)
    histogram.set(xlabel=format_label("emit_x - emit_y", units), ylabel="rows")
    histogram.legend()
    histogram.locator_params(nbins=5)
    for axes, title in zip(scatter_axes, ("true", "predicted"), strict=True):
        axes.set(
            xlabel=format_label("emit_x", units),
            ylabel=format_label("emit_y", config.outputs["emit_y"].units),
            title=title,
        )
    scatter_axes[1].sharex(scatter_axes[0])
    scatter_axes[1].sharey(scatter_axes[0])
    return figure
