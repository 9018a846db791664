"""Gain and offset errors of the inputs. They apply globally, so they are kept only if significant."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from beamtwin.calibration.correction import Correction, wrap_phases
from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config

from .linear_baseline import compute_linear_residuals

MIN_ROWS_PER_INPUT = 5
MIN_VARIATION_RATIO = 0.1  # measured over predicted standard deviation of a working diagnostic
MIN_ERROR_REDUCTION = 1.5  # factor relative to the error of the linear baseline


class InputErrors(NamedTuple):
    """The gain and offset of each input, with the center of its range and its period (0 if not periodic)."""

    gains: FloatArray
    offsets: FloatArray
    center: FloatArray
    period: FloatArray

    @classmethod
    def from_config(cls, config: Config) -> InputErrors:
        """Return unit gains and zero offsets for the inputs of `config`."""
        columns = [(1, 0, sum(spec.range) / 2, spec.period or 0) for spec in config.inputs.values()]
        return cls(*np.array(columns, np.float64).T)

    @property
    def is_nonzero(self) -> bool:
        return bool((self.gains != 1).any() or self.offsets.any())

    def apply_gain_and_offset(self, rows: FloatArray) -> FloatArray:
        """Return the effective inputs for `rows` [rows, inputs], with periodic inputs wrapped."""
        return np.asarray(wrap_phases(np, rows * self.gains + self.offsets, self.center, self.period))

    def compose_with(self, correction: Correction) -> InputErrors:
        """Return these errors followed by the gains and offsets of `correction`."""
        gains = correction.gains[0]
        offsets = correction.offsets[0]
        return self._replace(gains=gains * self.gains, offsets=gains * self.offsets + offsets)


def are_errors_significant(rows: FloatArray, true: FloatArray, uncorrected: FloatArray, corrected: FloatArray) -> bool:
    """Return whether `corrected` explains `true` clearly better than `uncorrected` plus a linear fit in `rows`.

    `true`, `uncorrected` and `corrected` are asinh-transformed outputs [rows, outputs]. Over a small region an input
    offset is indistinguishable from any other linear trend, and would not be safe to extrapolate.
    """
    input_count = rows.shape[1]
    is_finite = np.isfinite(true + uncorrected + corrected)

    def estimate_error(output: int, predicted: FloatArray, features: FloatArray, parameter_count: int) -> float:
        """Estimate the out-of-sample mean absolute error, with a degrees-of-freedom correction."""
        mask = is_finite[:, output]
        regressors = np.column_stack([features, predicted[:, output]])[mask]
        mean = compute_linear_residuals(regressors, (true - predicted)[mask, output]).mean()
        return float(mean / np.sqrt(1 - (parameter_count + 2) / mask.sum())) + 1e-300

    def is_informative(output: int) -> bool:
        """Exclude a dead diagnostic, which any errors that lead to a flat region of the model would explain."""
        mask = is_finite[:, output]
        has_enough_rows = mask.sum() >= MIN_ROWS_PER_INPUT * (input_count + 1)
        return bool(
            has_enough_rows and true[mask, output].std() > MIN_VARIATION_RATIO * uncorrected[mask, output].std()
        )

    error_ratios = [
        estimate_error(output, uncorrected, rows, input_count)
        / estimate_error(output, corrected, rows[:, :0], 2 * input_count)
        for output in filter(is_informative, range(true.shape[1]))
    ]
    return min(max(error_ratios, default=0), float(np.prod(error_ratios))) > MIN_ERROR_REDUCTION
