"""Figures of a model's accuracy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from beamtwin.storage.manifest import ModelArray

from .metrics import (
    COVERAGE_LEVELS,
    OutputPredictions,
    compute_binned_quantiles,
    compute_coverage,
    compute_errors,
    sample_indices,
)
from .plotting import BLUE, GRAY, MAX_SCATTER_POINTS, ORANGE, create_panels, format_label, set_log_scale

if TYPE_CHECKING:
    from beamtwin.training.fitting.training_loop import LossCurve

WORST_POINT_COUNT = 20  # plotted in addition to the random sample, which would miss them
MARKERS = "osD^"


def _create_output_panels(
    outputs: Sequence[OutputPredictions], height: float
) -> tuple[Figure, Iterator[tuple[Axes, OutputPredictions]]]:
    figure, grid = create_panels(len(outputs), height)
    for axes, output in zip(grid, outputs, strict=True):
        axes.set_title(format_label(output.name))
        axes.locator_params(nbins=5)
    return figure, zip(grid, outputs, strict=True)


def _plot_scatter(axes: Axes, x: Any, y: Any, color: str, name: str = "", marker: str = "o") -> None:
    size, alpha = (4, 0.8) if len(x) < 200 else (2, 0.45)
    axes.plot(
        x,
        y,
        marker,
        color=color,
        ms=size,
        mew=0.8 if marker == "x" else 0.0,
        alpha=alpha,
        label=name,
        rasterized=True,
    )


def _add_legend(figure: Figure) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=3, markerscale=1.6)


def plot_predicted_vs_true(outputs: Sequence[OutputPredictions], truth_label: str = "true") -> Figure:
    """Plot predicted against true values for each of `outputs`."""
    figure, grid = _create_output_panels(outputs, 3.0)
    for axes, output in grid:
        true = output.true
        indices = sample_indices(len(output.true), MAX_SCATTER_POINTS)
        if output.incumbent_mean is not None:
            _plot_scatter(axes, true[indices], output.incumbent_mean[indices], ORANGE, "incumbent", "x")
        _plot_scatter(axes, true[indices], output.mean[indices], BLUE, "candidate")
        if len(indices) < len(true):
            worst = np.argpartition(-np.abs(output.mean - true), WORST_POINT_COUNT)[:WORST_POINT_COUNT]
            axes.plot(true[worst], output.mean[worst], "o", color="black", ms=4, mfc="none", mew=0.6)
        if threshold := output.symlog_threshold:
            set_log_scale(axes, "x", threshold)
            set_log_scale(axes, "y", threshold)
        axes.autoscale_view()
        axis_limits = [*axes.get_xlim(), *axes.get_ylim()]
        limits = min(axis_limits), max(axis_limits)
        axes.plot(limits, limits, color="0.25", linewidth=0.7)
        axes.set(
            xlim=limits,
            ylim=limits,
            xlabel=format_label(truth_label, output.units),
            ylabel=format_label("predicted", output.units),
        )
    if outputs[0].incumbent_mean is not None:
        _add_legend(figure)
    return figure


def plot_binned_errors(outputs: Sequence[OutputPredictions], truth_label: str) -> Figure:
    """Plot the errors of each of `outputs` against its true values, with their quantiles per bin."""
    figure, grid = _create_output_panels(outputs, 2.5)
    for axes, output in grid:
        threshold = output.symlog_threshold
        (true, errors) = compute_errors(output)
        bin_centers, (lower95, lower68, median, upper68, upper95) = compute_binned_quantiles(true, errors)
        indices = sample_indices(len(true), MAX_SCATTER_POINTS // 3)
        if threshold:
            set_log_scale(axes, "x", threshold)
        _plot_scatter(axes, true[indices], errors[indices], GRAY)
        axes.axhline(0, color="0.25", linewidth=0.7)
        axes.vlines(bin_centers, lower95, upper95, BLUE, linewidth=1)
        axes.vlines(bin_centers, lower68, upper68, BLUE, linewidth=5, alpha=0.55)
        axes.plot(bin_centers, median, "o", color="black", markersize=3)
        if (margin := (upper95.max() - lower95.min()) / 3) > 0:  # keep outliers from compressing the bars
            axes.set_ylim(min(lower95.min(), 0) - margin, max(upper95.max(), 0) + margin)
        axes.set_xlabel(format_label(truth_label, output.units))
        axes.set_ylabel(
            f"error (% of {truth_label})" if threshold else format_label(f"predicted - {truth_label}", output.units)
        )
    return figure


def plot_error_sequence(outputs: Sequence[OutputPredictions]) -> Figure:
    """Plot the errors of each of `outputs` in row order, which reveals drift."""
    figure, grid = _create_output_panels(outputs, 2.5)
    for axes, output in grid:
        indices = sample_indices(len(output.true), MAX_SCATTER_POINTS)
        axes.axhline(0, color="0.25", linewidth=0.7)
        if output.incumbent_mean is not None:
            _plot_scatter(axes, indices + 1, (output.incumbent_mean - output.true)[indices], ORANGE, "incumbent", "x")
        _plot_scatter(axes, indices + 1, (output.mean - output.true)[indices], BLUE, "candidate")
        axes.set(xlabel="held-out setting, oldest first", ylabel=format_label("error", output.units))
        axes.locator_params("x", integer=True)
    _add_legend(figure)
    return figure


def plot_coverage(outputs: Sequence[OutputPredictions]) -> Figure:
    """Plot empirical against nominal interval coverage for `outputs`, with a two-sigma binomial band."""
    figure, (axes,) = create_panels(1, 3.4, columns=2)
    nominal = np.linspace(0, 1, 101)
    sampling_error = 2 * np.sqrt(nominal * (1 - nominal) / np.median([len(output.true) for output in outputs]))
    axes.fill_between(
        100 * nominal, 100 * (nominal - sampling_error), 100 * (nominal + sampling_error), color=GRAY, alpha=0.25, lw=0
    )
    axes.plot([0, 100], [0, 100], color="0.25", linewidth=0.7)
    lines = [
        axes.plot(
            100 * np.array(COVERAGE_LEVELS),
            100 * compute_coverage(output),
            marker=MARKERS[index % 4],
            ms=4,
            lw=1,
            clip_on=False,
        )[0]
        for index, output in enumerate(outputs)
    ]
    axes.set(xlim=(0, 100), ylim=(0, 100), xlabel="nominal coverage (%)", ylabel="empirical coverage (%)")
    figure.legend(lines, [format_label(output.name, max_width=40) for output in outputs], loc="outside right upper")
    return figure


def plot_loss_curve(curve: LossCurve) -> Figure:
    """Plot the training and validation losses of `curve`, and mark the selected step."""
    figure, (axes,) = create_panels(1, 3.0, columns=2)
    axes.plot(curve.steps, curve.training, color=GRAY, linestyle="--", label="training rows")
    axes.plot(curve.steps, curve.held_out, color=BLUE, label="validation rows")
    axes.axvline(curve.best_step, color=ORANGE, linewidth=1, label="selected step")
    set_log_scale(axes, "x")
    set_log_scale(axes, "y")
    axes.set(xlabel="step", ylabel="mean error (scaled outputs)")
    axes.legend()
    return figure


def plot_array_outputs(specs: Mapping[str, ModelArray], pairs: Mapping[str, Sequence[NDArray[Any]]]) -> Figure:
    """Plot one row's (true, predicted) arrays in `pairs`. A 3-D array is summed over its first axis."""
    figure, grid = create_panels(2 * len(pairs), 2.4, columns=4)
    for index, (name, pair) in enumerate(pairs.items()):
        spec = specs[name]
        images = np.array(pair, float).reshape(2, *specs[name].shape)
        images = images.sum(axis=1) if len(spec.shape) == 3 else images
        axis_ranges = [axis.range for axis in spec.axes] or [(0, size) for size in spec.shape]
        axis_labels = [format_label(axis.name, axis.units, 24) for axis in spec.axes] or ["index"] * len(spec.shape)
        low = np.ma.masked_invalid(images).min()
        high = np.ma.masked_invalid(images).max()
        pair_axes = grid[2 * index : 2 * index + 2]
        pair_axes[1].sharey(pair_axes[0])
        for axes, values, title in zip(pair_axes, images, ("true", "predicted"), strict=True):
            axes.set_title(format_label(f"{name}, {title}", max_width=24), fontsize=9)
            if values.ndim == 1:
                edges = np.linspace(*axis_ranges[0], len(values) + 1)
                axes.plot((edges[1:] + edges[:-1]) / 2, values, color=BLUE, rasterized=True)
                axes.set(xlabel=axis_labels[0], ylabel=format_label("value", spec.units, 24))
            else:
                extent = (*axis_ranges[-2], *axis_ranges[-1])
                axes.imshow(values.T, "Blues", vmin=low, vmax=high, extent=extent, origin="lower", aspect="auto")
                axes.set(xlabel=axis_labels[-2], ylabel=axis_labels[-1])
                axes.grid(False)
    return figure
