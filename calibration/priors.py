"""Priors of the input gains and offsets, and the scales of the output transform."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input
from beamtwin.surrogate.model import Model

from .correction import AsinhTransform

GAIN_SIGMA = 0.05
MAX_GAIN_EFFECT = 0.2  # fraction of a range; limits the gain error of a narrow input, such as an RF frequency
# Fractions of an input's range.
OFFSET_SIGMA = 0.02
STEERING_OFFSET_SIGMA = 0.05
NO_PV_OFFSET_SIGMA = 0.1
READ_ONLY_FACTOR = 0.3  # on the sigmas of an input without a setpoint
SAMPLE_COUNTS = (33, 65)  # the second if the first is too few to span all gains and offsets
TRACKING_SAMPLE_COUNT = 5  # for a network that tracks particles
EXCURSION_STDS = 3.0  # local stds between an output's median and a value in its tail
OUTER_QUANTILE = 0.2  # of the readings; beyond it they may be outliers
PARAMETER_DOF = 3.0  # of each parameter's Student's t prior: occasionally one magnet has a large error
SHARED_SCALE_DOF = 4.0  # of the prior of the scale that all parameters share


def choose_sample_count(model: Model) -> int:
    """Return the number of posterior samples in a calibration of `model`."""
    if model.is_placeholder:
        return 1
    if model.manifest.array_inputs:
        return TRACKING_SAMPLE_COUNT
    if 2 * len(model.manifest.inputs) >= SAMPLE_COUNTS[0] - 1:
        return SAMPLE_COUNTS[1]
    return SAMPLE_COUNTS[0]


def compute_local_std(model: Model, name: str, value: float) -> float:
    """Return the scale on which the output `name` varies near `value`, in the output's units.

    This is its robust std over the training rows. If `value` is far in their tail, as the top of a narrow peak is, it
    is a third of the distance from their median.
    """
    excursion = abs(value - np.nanmedian(model.sample[name]))
    return float(np.fmax(model.manifest.outputs[name].spread, excursion / EXCURSION_STDS))


def estimate_prior_widths(parameters: FloatArray) -> FloatArray:
    """Return a factor on each prior sigma, from posterior `parameters` [samples, n] in units of that sigma.

    This is one expectation-maximization step of a hierarchical Student's t prior: all gain and offset errors of a
    machine may be larger than expected, and so may any one of them.
    """
    second_moments = (parameters[1:] ** 2).mean(0) if len(parameters) > 1 else np.ones(parameters.shape[1])
    shared_variance = (SHARED_SCALE_DOF + second_moments.sum()) / (SHARED_SCALE_DOF + len(second_moments))
    widths: FloatArray = np.sqrt((PARAMETER_DOF * max(shared_variance, 1) + second_moments) / (PARAMETER_DOF + 1))
    return widths


@dataclass(frozen=True)
class InputPriors:
    """Gaussian priors for effective input = gain * input + offset. Fields are [inputs]."""

    gain_sigma: FloatArray  # the prior mean is 1
    offset_sigma: FloatArray  # the prior mean is 0
    center: FloatArray
    span: FloatArray
    period: FloatArray  # 0 for an input that is not a phase
    can_drift: FloatArray  # 1 for an input that has a PV

    @classmethod
    def from_config(cls, config: Config, model: Model) -> InputPriors:
        """Build the nominal priors for the inputs of `model`."""
        specs = [config.inputs[name] for name in model.manifest.inputs]
        columns = [
            (*_compute_prior_sigmas(spec), sum(spec.range) / 2, spec.span, spec.period or 0, bool(spec.pvs))
            for spec in specs
        ]
        return cls(*np.array(columns, dtype=np.float64).reshape(-1, 6).T)

    def compute_gains_and_offsets(self, parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Convert standardized `parameters` [samples, 2 * inputs] to gains and offsets, each [samples, inputs]."""
        gains, offsets = np.split(parameters, 2, axis=1)
        return 1 + gains * self.gain_sigma, offsets * self.offset_sigma

    def scale_sigmas(self, factors: FloatArray) -> InputPriors:
        """Return a copy with the sigmas multiplied by `factors` [2 * inputs]: gains, then offsets."""
        gain_factors, offset_factors = np.split(factors, 2)
        return replace(self, gain_sigma=self.gain_sigma * gain_factors, offset_sigma=self.offset_sigma * offset_factors)


def _compute_prior_sigmas(spec: Input) -> tuple[float, float]:
    low, high = spec.range
    if not spec.pvs:
        return 0.0, NO_PV_OFFSET_SIGMA * spec.span
    gain_sigma = 0.0 if spec.period else min(GAIN_SIGMA, MAX_GAIN_EFFECT * spec.span / max(-low, high))
    # A bipolar knob's offset, such as a steerer's, also represents the misalignments that it corrects.
    offset_sigma = (STEERING_OFFSET_SIGMA if low < 0 < high else OFFSET_SIGMA) * spec.span
    factor = 1.0 if spec.setpoint else READ_ONLY_FACTOR
    return factor * gain_sigma, factor * offset_sigma


def fit_output_transform(model: Model, readings: FloatArray) -> tuple[AsinhTransform, FloatArray]:
    """Return the outputs' asinh transform, and their robust stds [outputs] after it.

    The transform is nearly logarithmic for an output of one sign, whose errors and noise are relative, and otherwise
    nearly linear. For a placeholder `model`, the scales come from `readings` [points, outputs].
    """
    statistics = []
    for (name, output), column in zip(model.manifest.outputs.items(), readings.T, strict=True):
        extremes = output.range
        if not model.is_placeholder:
            values = model.sample[name]
            robust_std = output.spread
            if np.isfinite(column).any():  # random rows seldom hit the top of a peak in many dimensions
                quantiles = np.nanquantile(column, [OUTER_QUANTILE, 1 - OUTER_QUANTILE], method="nearest")
                robust_std = max(compute_local_std(model, name, value) for value in quantiles)
                extremes = min(extremes[0], quantiles[0]), max(extremes[1], quantiles[1])
            robust_std = robust_std or (output.range[1] - output.range[0]) / 4
        else:
            values = column[np.isfinite(column)] if np.isfinite(column).any() else np.zeros(1)
            magnitude = np.quantile(np.abs(values[values != 0] if values.any() else values), 0.8, method="lower")
            values = values.clip(-magnitude, magnitude)
            robust_std = magnitude / 3
        median_magnitude = float(np.nanmedian(np.abs(values)))
        robust_std = robust_std or median_magnitude / 10 or 1.0
        scale = robust_std * (4 if np.nanmin(values) * np.nanmax(values) < -0.1 * robust_std**2 else 0.5)
        statistics.append(
            (scale, min(robust_std / np.hypot(scale, median_magnitude), 1.0), np.nanmedian(values), *extremes)
        )
    scales, robust_stds, *median_and_range = np.reshape(statistics, (-1, 5)).T
    median, low, high = np.arcsinh(np.array(median_and_range) / scales)
    prior_variance = np.maximum(high - low, robust_stds) ** 2
    return AsinhTransform(scales, median, prior_variance, 2 * low - high, 2 * high - low), robust_stds
