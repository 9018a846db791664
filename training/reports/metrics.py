"""Statistics for the reports: interval coverage, binned errors and input sensitivities."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.config.ranges import InputRanges
from beamtwin.surrogate.model import Model

COVERAGE_LEVELS = (0.2, 0.5, 0.68, 0.8, 0.9, 0.95, 0.99)
MAX_BIN_COUNT = 10
MIN_ROWS_PER_BIN = 20
ERROR_QUANTILES = (0.025, 0.16, 0.5, 0.84, 0.975)
MIN_GOOD_R2 = 0.9  # for the verdict that a model follows its data closely
LOG_SCALE_RATIO = 20  # of an output's large values to its median magnitude, above which its axes are logarithmic
STEP_FRACTION = 0.1  # of an input's trained range
SENSITIVITY_ROWS = 128
SENSITIVITY_ROWS_WITH_ARRAYS = 12  # each row may need a tracker run


@dataclass(frozen=True)
class OutputPredictions:
    """One output's true and predicted values [rows]."""

    name: str
    units: str
    true: FloatArray
    mean: FloatArray
    sigma: FloatArray | None = None
    incumbent_mean: FloatArray | None = None

    @classmethod
    def from_finite_rows(
        cls,
        name: str,
        units: str,
        true: FloatArray,
        mean: FloatArray,
        sigma: FloatArray | None = None,
        incumbent_mean: FloatArray | None = None,
    ) -> OutputPredictions:
        """Return the predictions for the rows in which both `true` and `mean` are finite."""
        is_finite = np.isfinite(true) & np.isfinite(mean)
        optional = (None if column is None else column[is_finite] for column in (sigma, incumbent_mean))
        return cls(name, units, true[is_finite], mean[is_finite], *optional)

    @cached_property
    def symlog_threshold(self) -> float | None:
        """The power of ten below nearly all nonzero true values, or None if they do not span decades."""
        if not len(magnitudes := np.abs(self.true[self.true != 0])):
            return None
        low, median, high = np.quantile(magnitudes, [0.02, 0.5, 0.98])
        return float(10 ** np.floor(np.log10(low))) if high > LOG_SCALE_RATIO * median else None


def compute_coverage(output: OutputPredictions) -> FloatArray:
    """Return the fraction of the rows of `output` inside the normal interval at each of COVERAGE_LEVELS."""
    assert output.sigma is not None
    errors = np.abs(output.mean - output.true)
    z_scores = (NormalDist().inv_cdf((1 + level) / 2) for level in COVERAGE_LEVELS)
    return np.array([np.mean(errors <= z_score * output.sigma) for z_score in z_scores])


def is_too_narrow(observed: float | None, row_count: int, level: float = 0.95) -> bool:
    """Return whether `observed` coverage is below `level` by over five points and three binomial deviations."""
    sampling_error = 3 * (level * (1 - level) / max(row_count, 1)) ** 0.5
    return observed is not None and level - observed > max(0.05, sampling_error)


def compute_errors(output: OutputPredictions) -> tuple[FloatArray, FloatArray]:
    """Return the true values and predicted minus true; on a log scale, in % of the nonzero true values."""
    true = output.true
    errors = output.mean - output.true
    if not output.symlog_threshold:
        return true, errors
    return true[true != 0], 100 * errors[true != 0] / np.abs(true[true != 0])


def compute_binned_quantiles(true: FloatArray, errors: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Split `true` into equal-count bins. Return their medians and the error quantiles [ERROR_QUANTILES, bins]."""
    bin_count = min(max(len(true) // MIN_ROWS_PER_BIN, 1), MAX_BIN_COUNT)
    edges = np.quantile(true, np.arange(1, bin_count) / bin_count)
    bin_indices = np.searchsorted(edges, true)  # equal values share a bin
    bins = [rows for index in range(bin_count) if len(rows := np.flatnonzero(bin_indices == index))]
    return (
        np.array([np.median(true[rows]) for rows in bins]),
        np.array([np.quantile(errors[rows], ERROR_QUANTILES) for rows in bins]).T,
    )


def compute_sensitivities(model: Model, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each input's step, and the rms change [inputs, outputs] that it causes on a sample of `rows`.

    A step is positive, or negative where needed to stay within the trained and dependent ranges. An input that cannot
    move gives NaN. Array inputs are fixed at those of a training row.
    """
    specs = model.manifest.inputs
    max_rows = SENSITIVITY_ROWS_WITH_ARRAYS if model.sample_arrays else SENSITIVITY_ROWS
    model = model.bind_arrays(model.sample_arrays)
    ranges = InputRanges(specs)
    rows = rows[sample_indices(len(rows), max_rows)]
    low, high = np.array([spec.covered for spec in specs.values()]).T
    steps = STEP_FRACTION * (high - low)
    baseline = model.predict_rows(rows)[0]
    changes = np.full((len(specs), baseline.shape[1]), np.nan)
    excess = ranges.compute_violation(rows)
    for index in np.flatnonzero(steps):
        offset = np.where(np.arange(len(steps)) == index, steps, 0)
        raised = rows + offset
        lowered = rows - offset
        can_raise = (raised[:, index] <= high[index]) & (ranges.compute_violation(raised) <= excess)
        can_lower = (lowered[:, index] >= low[index]) & (ranges.compute_violation(lowered) <= excess)
        squares = (model.predict_rows(np.where(can_raise[:, None], raised, lowered))[0] - baseline) ** 2
        is_valid = np.isfinite(squares) & (can_raise | can_lower)[:, None]
        with np.errstate(invalid="ignore"):
            changes[index] = np.sqrt(squares.sum(axis=0, where=is_valid) / is_valid.sum(axis=0))
    return steps, changes


def sample_indices(length: int, max_count: int) -> NDArray[np.int64]:
    """Return a sorted, reproducible random sample of at most `max_count` indices below `length`."""
    return np.sort(np.random.default_rng(0).choice(length, min(length, max_count), replace=False))
