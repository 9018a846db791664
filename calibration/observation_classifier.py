"""Classify each observation as data, noise, an outlier, no beam or drift, and schedule refits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beamtwin.config.array_types import FloatArray
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import Manifest

from .drift_detector import CusumDetector, PredictionJitter
from .no_beam_detector import NoBeamDetector
from .operating_points import MAX_OBSERVATION_COUNT, OperatingPoint, prune_points

OVERFLOW_FACTOR = 1e9  # times the largest training value; instruments report overflow above this
DEFAULT_OVERFLOW_LIMIT = 1e30  # the limit for an output whose range is zero
WARMUP_OBSERVATION_COUNT = 3  # at new settings, before drift detection; enough to outvote an outlier among them
MIN_NOISE_DOF = 5  # degrees of freedom of the noise estimate that drift detection requires
REFIT_OBSERVATION_COUNTS = (1, 2, 3, 4, 6, 10, MAX_OBSERVATION_COUNT)  # in a segment; afterwards, once per point
ALARM_CLEAR_COUNT = 10  # net observations within `AGREEMENT_SIGMAS` of the prediction that clear a drift alarm
AGREEMENT_SIGMAS = 3.0


class Observation(NamedTuple):
    """The outputs `values`, measured at the inputs `row`. Both are in the model's order."""

    time: float  # s, Unix
    row: list[float]
    values: list[float]  # NaN where an output was not measured
    is_repeated: bool = False  # the readings are unchanged, from PVs that post no update while constant
    uncalibrated: Sequence[float] = ()  # the model's prediction, if it has array inputs
    standard_errors: Sequence[float] = ()  # of each value, or NaN
    setpoints: Sequence[float] = ()  # of the knobs; any change is a move, even one within the tolerance
    input_noise: Sequence[float] = ()  # the standard deviation of each readback
    prediction_jitter: Sequence[float] = ()  # the standard deviation that `input_noise` gives each output
    held_values: Sequence[float] = ()  # the last reading of each usable output that has no new one, or NaN


class ExpectedObservation(NamedTuple):
    """The predictive distribution of an observation, including its noise. Fields are [outputs]."""

    mean: FloatArray
    sigma: FloatArray


class ObservationClassifier:
    """Maintains the operating `points` that a calibration is fitted to, and the drift alarm. Performs no I/O."""

    def __init__(self, config: Config, manifest: Manifest, points: Sequence[OperatingPoint] = ()) -> None:
        self._inputs = [config.inputs[name] for name in manifest.inputs]
        output_count = len(manifest.outputs)
        self._spans = np.array([spec.span for spec in self._inputs])
        self._overflow_limits = [
            OVERFLOW_FACTOR * max(map(abs, spec.range)) or DEFAULT_OVERFLOW_LIMIT for spec in manifest.outputs.values()
        ]
        self.points = list(points)
        self._no_beam_detector = NoBeamDetector(config, manifest, self._is_same_row)
        self.drift_index: int | None = None  # the output that raised the drift alarm, until it clears
        self._cusum = CusumDetector(output_count)
        self._jitter = PredictionJitter()
        self._input_noise: Sequence[float] = [0.0] * len(self._inputs)
        self._current_row: list[float] | None = None
        self._setpoints: Sequence[float] = ()
        self._segment_length = 0  # observations at `_current_row`
        self._was_constant = False  # an observation at `_current_row` was repeated, so the readings have no noise
        self._pending: list[Observation] = []  # withheld from the fit, which would otherwise absorb a drift
        self._change_candidates: list[OperatingPoint] = []
        self._recent_residuals: list[FloatArray] = []
        self._drift_magnitude = np.zeros(output_count)
        self._agreement_count = 0

    @property
    def collapsed_index(self) -> int | None:
        """The index of the output that shows that there is no beam, or None."""
        return self._no_beam_detector.collapsed_index

    @property
    def drift_sigma(self) -> FloatArray:
        """The additional sigma [outputs] during a drift alarm. It decays as observations agree again."""
        return self._drift_magnitude * (1 - self._agreement_count / ALARM_CLEAR_COUNT)

    def add_observation(
        self, observation: Observation, expected: ExpectedObservation | None, is_calibrated: bool = True
    ) -> bool:
        """Process `observation`, given the prediction `expected`, and return whether a refit is due.

        Unless `is_calibrated`, a difference from `expected` does not count as drift.
        """
        values = np.array(observation.values)
        self._input_noise = observation.input_noise or self._input_noise
        has_moved = not self._is_at_current_row(observation)
        # A module's range comes from random rows, which may all miss its peak.
        expected_magnitudes = np.abs(expected.mean) if expected else 0.0
        values[np.abs(values) > np.fmax(self._overflow_limits, OVERFLOW_FACTOR * expected_magnitudes)] = np.nan
        if expected:
            readings = values.copy()
            if (index := self.collapsed_index) is not None and observation.held_values and np.isnan(values[index]):
                readings[index] = observation.held_values[index]  # a diagnostic that stays at 0 posts no update
            is_usable = self._no_beam_detector.select_usable(
                observation.row, readings, *expected, is_steady=not has_moved
            )
            values[~is_usable] = np.nan
        if np.isnan(values).all():
            return False
        standard_errors = np.where(np.isnan(values), np.nan, observation.standard_errors or np.nan).tolist()
        observation = observation._replace(
            values=values.tolist(), standard_errors=standard_errors if observation.standard_errors else ()
        )
        observation_count = self._count_last_observations()
        if has_moved:
            self._flush_pending()
            self._current_row = observation.row
            self._segment_length = 0
            self._was_constant = False
            self._setpoints = observation.setpoints
        self._segment_length += 1
        is_alarm = False
        is_monitored = self._is_monitored(observation)
        self._was_constant |= observation.is_repeated
        if expected and is_calibrated and self.points and (has_moved or is_monitored or self.drift_index is not None):
            jitter = np.hypot(self._jitter.sigma, observation.prediction_jitter or 0.0)
            is_alarm = self._update_drift_alarm(values - expected.mean, np.hypot(expected.sigma, jitter))
        self._jitter.add_prediction(observation.uncalibrated, has_moved)
        if has_moved or not observation.is_repeated or self._outvotes_last_point(values):
            self._pending.append(observation)
        if is_alarm:
            self._mark_change_point()
        elif not is_monitored or not self._cusum.is_above_warning_level or len(self._pending) >= MAX_OBSERVATION_COUNT:
            self._flush_pending(starts_point=has_moved)
            if not self._cusum.is_above_warning_level:
                self._change_candidates = []
            elif has_moved:
                self._change_candidates = self._change_candidates + self.points[-1:]
        if is_alarm or has_moved:
            return bool(self.points)
        is_point_complete = len(self.points[-1].observations) < observation_count and observation_count > 1
        return self._count_last_observations() != observation_count and (
            self._segment_length in REFIT_OBSERVATION_COUNTS or is_point_complete
        )

    def _is_monitored(self, observation: Observation) -> bool:
        """Return whether enough is known about the noise to test `observation` for drift."""
        if self._was_constant and (self._pending or not observation.is_repeated):
            return True
        noise_dof = sum(
            len(point.observations) - 1 + bool(np.isfinite(point.standard_errors).any()) for point in self.points
        )
        has_noise_estimate = noise_dof >= MIN_NOISE_DOF or observation.is_repeated
        return self._segment_length > WARMUP_OBSERVATION_COUNT and has_noise_estimate

    def _outvotes_last_point(self, values: FloatArray) -> bool:
        """Return whether the repeated `values` differ from a reading in the last point, which they show to be outdated.

        A noise-free diagnostic posts only one reading after a step of the machine.
        """
        return bool(self.points) and bool((np.abs(self.points[-1].observations - values) > 0).any())

    def _count_last_observations(self) -> int:
        return len(self.points[-1].observations) if self.points else 0

    def _is_at_current_row(self, observation: Observation) -> bool:
        if self._current_row is None or not np.array_equal(observation.setpoints, self._setpoints, equal_nan=True):
            return False
        return self._is_same_row(observation.row, self._current_row)

    def _is_same_row(self, row: list[float], other: list[float]) -> bool:
        columns = zip(self._inputs, row, other, self._input_noise, strict=True)
        return all(spec.is_close(value, reference, noise) for spec, value, reference, noise in columns)

    def _update_drift_alarm(self, residuals: FloatArray, sigma: FloatArray) -> bool:
        """Update the CUSUM with `residuals` / `sigma` [outputs], and return whether that raises the alarm."""
        self._recent_residuals = [*self._recent_residuals[-2:], np.nan_to_num(residuals)]
        if (alarm_index := self._cusum.add_residuals(residuals / sigma)) is not None:
            self.drift_index = alarm_index
            self._agreement_count = 0
            self._drift_magnitude = np.abs(self._recent_residuals).mean(0)
            return True
        if self.drift_index is not None and np.isfinite(residuals[self.drift_index]):
            self._agreement_count = (
                max(self._agreement_count - 1, 0)
                if abs(residuals[self.drift_index]) > AGREEMENT_SIGMAS * sigma[self.drift_index]
                else self._agreement_count + 1
            )
            if self._agreement_count >= ALARM_CLEAR_COUNT:
                self.drift_index = None
        return False

    def _mark_change_point(self) -> None:
        """Mark the point at which the machine changed, which down-weights all earlier points."""
        first_point = self._flush_pending(starts_point=True)
        if point := next(iter(self._change_candidates), first_point):
            point.after_change = True
        self._change_candidates = []
        self._segment_length = 1

    def _flush_pending(self, starts_point: bool = False) -> OperatingPoint | None:
        """Add the pending observations to `points`, and return the point that received the first."""
        first_point = None
        for observation in self._pending:
            point = self._add_to_points(observation, starts_point and first_point is None)
            first_point = first_point or point
        self._pending = []
        return first_point

    def _add_to_points(self, observation: Observation, starts_point: bool) -> OperatingPoint:
        last_point = self.points[-1] if self.points else None
        if last_point and not starts_point and len(last_point.observations) < MAX_OBSERVATION_COUNT:
            last_point.add_observation(
                observation.time,
                self._unwrap_phases(observation.row, last_point.row),
                observation.values,
                observation.uncalibrated,
            )
            return last_point
        repeat_count = last_point.repeat_count + 1 if last_point and not starts_point else 0
        point = OperatingPoint(
            observation.time,
            observation.row,
            [observation.values],
            repeat_count,
            uncalibrated=list(observation.uncalibrated),
            standard_errors=list(observation.standard_errors),
            setpoints=tuple(observation.setpoints),
        )
        self.points.append(point)
        prune_points(self.points, self._spans)
        return point

    def _unwrap_phases(self, row: list[float], reference_row: list[float]) -> list[float]:
        """Return `row` with each phase shifted by whole periods to be nearest to that of `reference_row`."""
        pairs = zip(self._inputs, row, reference_row, strict=True)
        return [reference + spec.compute_difference(value, reference) for spec, value, reference in pairs]
