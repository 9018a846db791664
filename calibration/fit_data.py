"""Summarize operating points as the transformed targets, noise statistics and kernels of a calibration fit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from beamtwin.config.array_types import FloatArray, IndexArray
from beamtwin.config.schema import Config
from beamtwin.config.variables import Input
from beamtwin.surrogate.model import Model

from .correction import AsinhTransform, compute_squared_distances
from .gaussian_process import ResidualProcess
from .operating_points import OperatingPoint, summarize_observations
from .priors import InputPriors

DRIFT_TIME_CONSTANT_HOURS = 10.0  # drift is mean-reverting, so its variance saturates on this time scale
STANDARD_ERROR_DOF = 2  # credited to a standard error, since consecutive readings are correlated
PRIOR_MEAN_PENALTY = 0.3  # robust stds by which the model-free mean is worse than the mean of the observations


class FitData:
    """The data of one fit. Attributes with an output axis hold only the outputs at `measured_indices`.

    `robust_stds` and the sigma `noise` of one observation are given for all of the model's outputs, after `transform`.
    """

    def __init__(
        self,
        config: Config,
        model: Model,
        points: Sequence[OperatingPoint],
        transform: AsinhTransform,
        robust_stds: FloatArray,
        noise: FloatArray,
    ) -> None:
        self.transform = transform
        self.rows = rows = np.array([point.row for point in points], dtype=np.float64)
        self.nominal_priors = priors = InputPriors.from_config(config, model)
        self._squared_distances = compute_squared_distances(np, rows, rows, priors.span, priors.period)
        specs = [config.inputs[name] for name in model.manifest.inputs]
        self.setting_count = _count_settings(points, specs, self._squared_distances)

        scale = transform.scale
        summaries = [
            summarize_observations(np.arcsinh(np.array(point.observations) / scale), noise) for point in points
        ]
        targets, counts, noise_squares = np.transpose(summaries, (1, 2, 0))
        if points[0].uncalibrated:  # adjust the targets to the current array inputs
            past_means = np.array([point.uncalibrated for point in points])
            targets += (np.arcsinh(model.predict_rows(rows)[0] / scale) - np.arcsinh(past_means / scale)).T
        self.measured_indices = indices = np.flatnonzero(counts.any(1))
        self.targets: FloatArray = targets[indices]
        self._counts = counts[indices]
        self.is_measured = self._counts > 0
        self.robust_stds = robust_stds[indices]
        extra_squares, extra_dof = _convert_standard_errors(points, scale * np.cosh(targets).T, counts)
        self._noise_squares = (noise_squares + extra_squares).sum(1)[indices]
        self._noise_dof = ((counts - 1).clip(min=0) + extra_dof).sum(1)[indices]

        age_hours = np.array([points[-1].time - point.time for point in points]).clip(min=0) / 3600
        saturated_ages = -DRIFT_TIME_CONSTANT_HOURS * np.expm1(-age_hours / DRIFT_TIME_CONSTANT_HOURS)
        self._drift_kernel = np.minimum.outer(saturated_ages, saturated_ages)
        change_counts = np.cumsum([point.after_change for point in points])
        self._jump_kernel = change_counts[-1] - np.maximum.outer(change_counts, change_counts)

        cost_signs = {
            name: {"minimize": 1, "maximize": -1}.get(objective.goal, 0)
            for name, objective in config.objectives.items()
        }
        penalties = PRIOR_MEAN_PENALTY * (robust_stds * [cost_signs.get(name, 0) for name in model.manifest.outputs])
        self.constant_mean = (self.targets * self.is_measured).sum(1) / self.is_measured.sum(1) + penalties[indices]

    def compute_drift_covariance(self) -> FloatArray:
        """Return the covariance [outputs, points, points] of a unit drift of the response's mean and shape."""
        correlation = 1 + np.exp(-2 * self._squared_distances.sum(2))
        return np.asarray(correlation * self.robust_stds[:, None, None] ** 2)

    def build_process(
        self, targets: FloatArray, jacobian: FloatArray, model_sigmas: FloatArray, drift_covariance: FloatArray
    ) -> ResidualProcess:
        """Return the Gaussian process of `targets`. See `ResidualProcess` and `compute_drift_covariance`."""
        return ResidualProcess(
            targets * self.is_measured,
            jacobian,
            model_sigmas,
            self._counts,
            self._noise_squares,
            self._noise_dof,
            self._squared_distances,
            drift_covariance * self._drift_kernel,
            drift_covariance * self._jump_kernel,
            np.zeros_like(targets),
        )


def _count_settings(points: Sequence[OperatingPoint], specs: Sequence[Input], squared_distances: FloatArray) -> int:
    """Return the number of distinct settings: points with different setpoints, or beyond a tolerance.

    `squared_distances` [points, points, inputs] are in units of the ranges in `specs`.
    """
    pairs = zip(specs, points[-1].row, strict=True)
    tolerances = np.array([spec.get_tolerance(value) / spec.span for spec, value in pairs])
    is_near = np.tril((squared_distances <= tolerances**2).all(2), -1)

    def is_repeat(index: int) -> bool:
        setpoints = points[index].setpoints
        return any(
            not (setpoints and points[earlier_index].setpoints) or points[earlier_index].setpoints == setpoints
            for earlier_index in np.flatnonzero(is_near[index]).tolist()
        )

    return sum(not is_repeat(index) for index in range(len(points)))


def _convert_standard_errors(
    points: Sequence[OperatingPoint], slopes: FloatArray, counts: FloatArray
) -> tuple[FloatArray, IndexArray]:
    """Return the sums of squares and degrees of freedom [outputs, points] that standard errors add to the pure error.

    Only points with small `counts` [outputs, points] add any. `slopes` [points, outputs] are the inverse transform's.
    """
    missing_errors = [np.nan] * len(counts)
    standard_errors = (np.array([point.standard_errors or missing_errors for point in points]) / slopes).T
    is_used = np.isfinite(standard_errors) & (counts > 0) & (counts <= STANDARD_ERROR_DOF)
    extra_dof = np.where(is_used, STANDARD_ERROR_DOF, 0)
    return extra_dof * np.nan_to_num(standard_errors) ** 2, extra_dof
