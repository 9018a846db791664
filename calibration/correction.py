"""The fitted calibration: posterior samples of the input gains and offsets, and a residual Gaussian process.

`xp` is numpy or torch, matching the fields' type: live predictions need speed, and optimization needs gradients.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

SIGMA_INFLATION = 1.1  # allows for the small sample count and for MAP estimates of the hyperparameters


@dataclass(frozen=True)
class AsinhTransform:
    """The output transform asinh(output / scale), in which the calibration is fitted. Fields are [outputs].

    A network extrapolates arbitrarily, so its transformed prediction is clipped and shrunk toward `prior_mean`.
    """

    scale: Any
    prior_mean: Any
    prior_variance: Any  # about `prior_mean`, without the network
    lower_bound: Any
    upper_bound: Any

    def compute_shrinkage(self, mean: Any, sigma: Any) -> tuple[Any, Any]:
        """Return the shrinkage weight of the network's `mean` and `sigma`, and the transformed posterior variance."""
        variance = sigma * sigma / (mean * mean + self.scale * self.scale)
        shrinkage_weight = self.prior_variance / (self.prior_variance + variance)
        return shrinkage_weight, shrinkage_weight * variance

    def transform_and_shrink(self, xp: Any, means: Any, shrinkage_weight: Any) -> Any:
        """Transform and clip `means`, then shrink them toward `prior_mean`. A `shrinkage_weight` of 1 keeps them."""
        return self.prior_mean + shrinkage_weight * (
            xp.arcsinh(means / self.scale).clip(self.lower_bound, self.upper_bound) - self.prior_mean
        )


class KernelTerms(NamedTuple):
    """The terms of the residual Gaussian process at the query rows."""

    shrinkage_weight: Any  # [rows, outputs]: of the network's prediction
    amplitudes: Any  # [rows, outputs]: the kernel's standard deviation
    cross_covariance: Any  # [outputs, rows, points]: with the operating points


@dataclass(frozen=True)
class Correction:
    """The calibration posterior. Sample 0 is the MAP estimate; the others are posterior samples."""

    gains: Any  # [samples, inputs]
    offsets: Any  # [samples, inputs]
    center: Any  # [inputs]
    span: Any
    period: Any  # None if no input is a phase
    rows: Any  # [points, inputs]
    transform: AsinhTransform
    setting_count: int  # of distinct settings among the operating points
    model_weights: Any  # the network's weight in [0, 1], against the model-free fit
    relative_residual: Any  # the residual's rms at the last point, as a fraction of the output's robust std
    constant_mean: Any  # the model-free fit's transformed mean, times 1 - model_weights
    noise: Any  # the sigma of one transformed observation; 0 for an output that was never measured
    signal_variance: Any  # of the rational quadratic kernel
    constant_variance: Any  # of the constant kernel
    distance_weights: Any  # [inputs, outputs]: 1 / (2 * length_scale**2)
    amplitudes: Any  # [outputs, 1, points]: the kernel's standard deviation at the operating points
    coefficients: Any  # [outputs, points, samples]: precision @ residuals
    precision: Any  # [outputs, points, points]
    # For a model without a sigma; see `observation_support`.
    support_variance: Any  # the transformed variance of its error, far from the operating points
    support_precision: Any  # [outputs, points, points]

    @property
    def output_scale(self) -> Any:
        return self.transform.scale

    def apply_gain_and_offset(self, xp: Any, rows: Any, sample_slice: slice = slice(None)) -> Any:
        """Return the effective inputs [rows, samples, inputs] at `rows`, for the samples in `sample_slice`."""
        return wrap_phases(
            xp, rows[:, None] * self.gains[sample_slice] + self.offsets[sample_slice], self.center, self.period
        )

    def compute_kernel_terms(self, xp: Any, rows: Any, mean: Any, sigma: Any) -> KernelTerms:
        """Evaluate the kernel at `rows`. `mean` and `sigma` [rows, outputs] are the network's, for sample 0."""
        shrinkage_weight, variance = self.transform.compute_shrinkage(mean, sigma)
        amplitudes = xp.sqrt(self.signal_variance + self.model_weights * variance)
        correlation = evaluate_kernel(
            compute_squared_distances(xp, rows, self.rows, self.span, self.period) @ self.distance_weights
        )
        correlation = correlation.swapaxes(0, 2).swapaxes(1, 2)
        return KernelTerms(
            shrinkage_weight,
            amplitudes,
            correlation * self.amplitudes * amplitudes.T[:, :, None] + self.constant_variance[:, None, None],
        )

    def correct_means(self, xp: Any, means: Any, terms: KernelTerms) -> Any:
        """Return the calibrated predictions, from the network's `means` [rows, first samples, outputs]."""
        residuals = (terms.cross_covariance @ self.coefficients[:, :, : means.shape[1]]).swapaxes(0, 1).swapaxes(1, 2)
        transformed = self.transform.transform_and_shrink(xp, means, terms.shrinkage_weight[:, None])
        return xp.sinh(self.model_weights * transformed + self.constant_mean + residuals) * self.output_scale

    def compute_variance(self, terms: KernelTerms) -> Any:
        """Return the posterior variance [rows, outputs] of the transformed residual."""
        explained = ((terms.cross_covariance @ self.precision) * terms.cross_covariance).sum(2).T
        return (terms.amplitudes * terms.amplitudes + self.constant_variance - explained).clip(min=0)

    def compute_change_variance(self, xp: Any, rows: Any, terms: KernelTerms) -> Any:
        """Return the posterior variance [rows, outputs] of the transformed residual's change from `rows[0]`."""
        squared_distances = compute_squared_distances(xp, rows, rows[:1], self.span, self.period)[:, 0]
        amplitudes = terms.amplitudes
        changes = terms.cross_covariance - terms.cross_covariance[:, :1]
        prior_variance = (
            amplitudes * amplitudes
            + amplitudes[:1] ** 2
            - 2 * amplitudes * amplitudes[:1] * evaluate_kernel(squared_distances @ self.distance_weights)
        )
        return (prior_variance - ((changes @ self.precision) * changes).sum(2).T).clip(min=0)

    def compute_sigma(self, xp: Any, mean: Any, deviations: Any, variance: Any) -> Any:
        """Combine the samples' `deviations` [rows, samples, outputs] with the transformed `variance` at `mean`."""
        squared_slope = mean * mean + self.output_scale * self.output_scale
        return SIGMA_INFLATION * xp.sqrt(
            (deviations * deviations).mean(-2) + variance * squared_slope + 1e-18 * squared_slope
        )

    def convert_to_sigma(self, xp: Any, mean: Any, variance: Any) -> Any:
        """Convert a transformed `variance` at `mean` to a sigma in the outputs' units."""
        return xp.sqrt((variance + 1e-18) * (mean * mean + self.output_scale * self.output_scale))

    def compute_noise(self, xp: Any, mean: Any) -> Any:
        """Return the noise sigma of one observation at `mean`, in the outputs' units."""
        return self.noise * xp.sqrt(mean * mean + self.output_scale * self.output_scale)


@dataclass(frozen=True)
class Calibration:
    """A correction, and the warm start for the next fit."""

    correction: Correction
    parameters: Any  # [samples, 2 * inputs]: standardized gain errors, then offsets
    hyperparameters: Any  # [with and without the network, outputs, hyperparameters]


def evaluate_kernel(scaled_distances: Any) -> Any:
    """Return the rational quadratic correlation (alpha = 1), which mixes length scales.

    `scaled_distances` are distance**2 / (2 * length_scale**2).
    """
    return 1 / (1 + scaled_distances)


def compute_squared_distances(xp: Any, rows: Any, others: Any, span: Any, period: Any) -> Any:
    """Return squared distances [rows, others, inputs] in units of `span`, chordal where `period` is nonzero.

    `period` is None if no input is a phase.
    """
    distances = rows[:, None] - others
    if period is not None:
        diameter = xp.where(period == 0, 1, period) / np.pi
        distances = xp.where(period > 0, xp.sin(distances / diameter) * diameter, distances)
    distances = distances / span
    return distances * distances


def wrap_phases(xp: Any, rows: Any, center: Any, period: Any) -> Any:
    """Shift each phase in `rows` by a multiple of its `period`, to the value nearest to `center`."""
    if period is None:
        return rows
    return rows - xp.round((rows - center) / xp.where(period == 0, 1, period)) * period


def convert_arrays[Arrays](arrays: Arrays, convert: Any) -> Arrays:
    """Return a copy of the dataclass `arrays` with `convert` applied to each numpy array."""
    values = {field.name: getattr(arrays, field.name) for field in fields(arrays)}  # type: ignore[arg-type]
    changes = {name: convert(value) for name, value in values.items() if isinstance(value, np.ndarray)}
    changes |= {
        name: convert_arrays(value, convert) for name, value in values.items() if isinstance(value, AsinhTransform)
    }
    return replace(arrays, **changes)  # type: ignore[type-var]
