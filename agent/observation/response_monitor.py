"""Detect a stuck or saturated diagnostic: one whose reading stays the same when the model expects a clear change."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from beamtwin.agent.prediction.predictor import Predictor
from beamtwin.agent.prediction.service import PredictionService
from beamtwin.agent.snapshot import Measurement
from beamtwin.calibration.priors import InputPriors, compute_local_std
from beamtwin.config.schema import Config
from beamtwin.storage.observation_store import Retraction

from .contradiction_detector import MAX_INDEPENDENT_READINGS
from .diagnostic import Diagnostic
from .level_evidence import LevelEvidence
from .resolution_estimator import ResolutionEstimator, find_decimal_step, is_full_scale_value
from .sensitivity import propagate_input_sigmas

ROUNDING_TOLERANCE = 1e-9  # relative; a mean of identical readings is not exactly equal to them
AVERAGING_SECONDS = 1.0
STEADY_MARGIN_SECONDS = 0.5  # after the diagnostic's response time, for the updates of all PVs to arrive
OVERDUE_SECONDS = 12.0  # after a move; longer than the slowest standard SCAN period
# An identical reading is unresponsive if the expected change exceeds each of these.
MIN_CHANGE_FRACTION = 0.05  # of the output's local standard deviation
MIN_CHANGE_STEPS = 2.0  # of the diagnostic's resolution
MIN_CHANGE_SIGMAS = 3.0  # of the network, which may depend spuriously on a knob
MAX_NETWORK_SIGMA_FRACTION = 0.1  # of the local standard deviation; caps a sigma that is large or unknown
CEILING_CHANGE_FRACTION = 1.0  # replaces `MIN_CHANGE_FRACTION` at a physical limit, where a plateau is ordinary
# A noisy reading needs stronger evidence.
LEVEL_SECONDS = 0.65  # shorter than an observation, after which a run moves on
NOISE_BAND_SIGMAS = 5.0  # a single reading beyond this has changed
MIN_NOISY_CHANGE_SIGMAS = 8.0  # of the noise
MIN_NOISY_CHANGE_FRACTION = 0.1
PLATEAU_CHANGE_FRACTIONS = (0.5, 1.5)  # bounds on `MIN_CHANGE_SIGMAS` of the prediction, at the output's maximum
# A constant reading is unverified if it is this far from the prediction.
UNVERIFIED_SIGMAS = 4.0
MIN_FULL_SCALE_ERROR_FRACTION = 0.25  # of the local standard deviation, for a value such as 60.0
MIN_GROSS_ERROR_FRACTION = 0.3  # of the larger magnitude or the local standard deviation, for any other value


class OperatingState(NamedTuple):
    """The inputs `row` at the monotonic time `now`, in the steady-state segment that began at `segment_time`."""

    now: float
    row: Sequence[float]
    setpoints: Mapping[str, float]  # by knob
    segment_time: float


class DiagnosticFault(NamedTuple):
    """Why a diagnostic cannot be believed, and which of its past readings are false."""

    reason: str
    retraction: Retraction
    is_exact: bool = True  # the reading was identical, so any other value ends the fault


@dataclass
class _Reference:
    """A reading `value`, the `predictor` that had not yet learnt from it, and the first steady `state` with it."""

    value: float
    state: OperatingState
    predictor: Predictor
    start_time: float  # s, monotonic, when `value` first appeared
    unix_time: float  # of the same instant
    is_steady: bool  # false while `state` is provisional, since the PVs of a moving machine lag each other
    tested_segment_time: float  # of the last segment whose reading was compared with `value`
    ignored_move_count: int = 0  # of moves whose expected change only quantisation can have hidden


class ResponseMonitor:
    """The tests of one `diagnostic`.

    `unverified_error` is nonzero while a constant reading contradicts the model and may be saturated. Only a move
    can tell: a change of the reading clears it, and no change is a `DiagnosticFault`.
    """

    def __init__(self, config: Config, service: PredictionService, diagnostic: Diagnostic) -> None:
        self._config = config
        self._service = service
        self._diagnostic = diagnostic
        self._resolution = ResolutionEstimator()
        self._constant: _Reference | None = None  # while the reading is identical
        self._level: _Reference | None = None  # while a noisy reading stays within its noise
        self._evidence = LevelEvidence(0.0, 0.0)  # about `_level`
        self._level_error = 0.0
        self._segment_time = -math.inf
        self._segment_values: dict[float, float] = {}  # settled readings, with their times
        self._is_constant_checked = False
        self._saturation_value = math.nan
        self.has_responded = False
        self._constant_error = 0.0

    @property
    def unverified_error(self) -> float:
        return max(self._constant_error, self._level_error)

    @property
    def resolution(self) -> float:
        """The diagnostic's quantisation step, or 0."""
        return self._resolution.estimate_step(self._diagnostic.get_scale(self._constant.value if self._constant else 0))

    def discard_references(self) -> None:
        """Stop comparing with earlier readings, as after a change of context or an interval without beam."""
        self._constant = None
        self._constant_error = 0.0
        self._discard_level()

    def get_frozen_retraction(self, now: float) -> Retraction | None:
        """Return the retraction of a reading that has been identical for an observation, unless it can be true."""
        constant = self._constant
        if not constant or now < constant.start_time + AVERAGING_SECONDS or self._is_at_floor(constant.value):
            return None
        return self._make_constant_retraction(constant)

    async def check_reading(self, measurement: Measurement, state: OperatingState) -> DiagnosticFault | None:
        """Return the fault that `measurement` shows, or None. Raise `ModelError` if a row cannot be predicted."""
        if not self._constant or not math.isclose(measurement.value, self._constant.value, rel_tol=ROUNDING_TOLERANCE):
            self.has_responded |= self._constant is not None
            self._constant = self._create_reference(measurement.value, state)
            self._resolution.add_value(measurement.value)
            self._is_constant_checked = False
            self._constant_error = 0.0
        if not self._is_steady(state):
            return await self._check_level(measurement, state)
        if not self._constant.is_steady:
            self._constant.is_steady = True
            self._constant.state = state
            self._constant.tested_segment_time = state.segment_time
        return await self._check_constant(self._constant, measurement, state) or await self._check_level(
            measurement, state
        )

    def _create_reference(self, value: float, state: OperatingState) -> _Reference:
        predictor = copy(self._service.predictor)
        return _Reference(value, state, predictor, state.now, time.time(), self._is_steady(state), state.segment_time)

    def _is_steady(self, state: OperatingState) -> bool:
        return state.now >= state.segment_time + self._diagnostic.response_seconds + STEADY_MARGIN_SECONDS

    def _is_at_floor(self, value: float, noise: float = 0.0) -> bool:
        return self._diagnostic.is_at_floor(value, NOISE_BAND_SIGMAS * noise)

    async def _check_constant(
        self, constant: _Reference, measurement: Measurement, state: OperatingState
    ) -> DiagnosticFault | None:
        name = self._diagnostic.name
        if self._is_at_floor(constant.value):
            return None
        if not self._is_constant_checked and state.now > constant.start_time + AVERAGING_SECONDS:
            self._is_constant_checked = True
            if constant.value == self._saturation_value:
                reason = f"reads exactly {constant.value:g} again, where it is saturated"
                return DiagnosticFault(reason, self._make_constant_retraction(constant))
            self._constant_error = await self._compute_unverified_error(constant)
        # A record that is read on demand has no reading after a move, which is no fault unless the last is in doubt.
        is_overdue = self._constant_error and state.now > state.segment_time + max(
            OVERDUE_SECONDS, self._diagnostic.response_seconds + 2 * measurement.update_interval
        )
        if constant.tested_segment_time == state.segment_time or not (measurement.is_settled or is_overdue):
            return None
        constant.tested_segment_time = state.segment_time
        min_change = self._get_min_change(constant.value)
        states = constant.state, state
        changes = [
            (await self._predict_change(predictor, *states))[0]
            for predictor in (constant.predictor, self._service.predictor)
        ]
        if (change := max(changes, key=abs)) and abs(change) > min_change and not self._is_hidden(constant, change):
            uncalibrated = copy(self._service.predictor)
            uncalibrated.set_calibration(None, None)
            max_sigma = MAX_NETWORK_SIGMA_FRACTION * self._compute_local_std(constant.value)
            if abs(change) > MIN_CHANGE_SIGMAS * min((await self._predict_change(uncalibrated, *states))[1], max_sigma):
                if self._is_saturation_value(constant.value):
                    self._saturation_value = constant.value
                reason = f"stayed at exactly {constant.value:g} when a move should have changed {name} by {change:+.3g}"
                return DiagnosticFault(reason, self._make_constant_retraction(constant))
        return None

    def _is_hidden(self, constant: _Reference, change: float) -> bool:
        """Return whether quantisation may have hidden `change` from `constant`, and count the move.

        A lone value such as 60.0 suggests a coarse step that no other value confirms, so each move halves that guess.
        """
        resolution = self.resolution
        if not self._resolution.is_quantised(self._diagnostic.get_scale(constant.value)):
            resolution = max(resolution * 0.5**constant.ignored_move_count, find_decimal_step(constant.value))
        constant.ignored_move_count += 1
        return abs(change) <= MIN_CHANGE_STEPS * resolution

    def _is_saturation_value(self, value: float) -> bool:
        """Return whether `value` is round, although the diagnostic's other readings are not."""
        return is_full_scale_value(value) and not self._resolution.is_quantised(self._diagnostic.get_scale(value))

    def _make_constant_retraction(self, constant: _Reference) -> Retraction:
        start_time = 0.0 if self._is_saturation_value(constant.value) else constant.unix_time
        margin = ROUNDING_TOLERANCE * abs(constant.value)
        return Retraction(self._diagnostic.name, constant.value - margin, constant.value + margin, start_time)

    async def _compute_unverified_error(self, constant: _Reference) -> float:
        """Return the distance of a constant reading from the prediction, if that may be due to saturation; else 0."""
        is_round = self._is_saturation_value(constant.value)
        predictor = constant.predictor
        if predictor.is_model_free or self._diagnostic.is_at_ceiling(constant.value, 0.0):
            return 0.0
        if self.has_responded and not is_round:
            return 0.0
        mean, sigma = await self._predict_output(predictor, constant.state.row)
        error = abs(constant.value - mean)
        local_std = self._compute_local_std(constant.value)
        if is_round:
            min_error = max(MIN_FULL_SCALE_ERROR_FRACTION * local_std, find_decimal_step(constant.value))
        else:
            min_error = MIN_GROSS_ERROR_FRACTION * max(abs(constant.value), abs(mean), local_std)
            if error > min_error:  # ordinary gain and offset errors may explain it
                sigma = math.hypot(sigma, await self._compute_prior_sigma(predictor, constant.state.row))
        return error if error > max(min_error, UNVERIFIED_SIGMAS * sigma) else 0.0

    async def _compute_prior_sigma(self, predictor: Predictor, row: Sequence[float]) -> float:
        priors = InputPriors.from_config(self._config, predictor.backend.model)
        input_sigmas = list(map(math.hypot, priors.gain_sigma * row, priors.offset_sigma))
        return (await propagate_input_sigmas(predictor, row, input_sigmas))[self._diagnostic.name]

    async def _check_level(self, measurement: Measurement, state: OperatingState) -> DiagnosticFault | None:
        """Test a noisy reading, by its mean over the first `LEVEL_SECONDS` in which it reflects each segment."""
        if self._level and abs(measurement.value - self._level.value) > NOISE_BAND_SIGMAS * measurement.noise:
            self._discard_level()
        if state.segment_time != self._segment_time:
            self._segment_time = state.segment_time
            self._segment_values = {}
        level = self._level
        is_tested = level and level.tested_segment_time == state.segment_time
        has_responded = state.now >= state.segment_time + self._diagnostic.response_seconds
        if is_tested or not (measurement.noise and measurement.is_settled and has_responded):
            return None
        self._segment_values.setdefault(measurement.value, state.now)
        is_slow = measurement.update_interval > LEVEL_SECONDS
        if not self._is_steady(state) or not (
            is_slow or state.now >= min(self._segment_values.values()) + LEVEL_SECONDS
        ):
            return None
        mean = fmean(self._segment_values)
        reading_count = 1 if self._diagnostic.window_seconds else len(self._segment_values)
        standard_error = measurement.noise / math.sqrt(min(reading_count, MAX_INDEPENDENT_READINGS))
        evidence = self._evidence
        if not level or evidence.has_changed(mean, standard_error):
            self._discard_level()
            self._level = self._create_reference(mean, state)
            self._evidence = LevelEvidence(mean, standard_error)
            return None
        level.tested_segment_time = state.segment_time
        if self._is_at_floor(mean, measurement.noise):
            return None
        name = self._diagnostic.name
        change, sigma = await self._predict_change(level.predictor, level.state, state)
        is_model_free = level.predictor.is_model_free or name in level.predictor.calibration.model_free_outputs
        if not is_model_free or abs(change) > MIN_CHANGE_SIGMAS * sigma:  # far from its data, it predicts their mean
            evidence.add_move(change, mean, standard_error)
        if not evidence.is_suspect:
            return None
        if evidence.predicted_range <= await self._compute_min_range(level, state, measurement.noise, sigma):
            return None
        self._level_error = evidence.predicted_range
        if not evidence.is_stuck:
            return None
        margin = NOISE_BAND_SIGMAS * measurement.noise
        start_time = level.unix_time - 2 * AVERAGING_SECONDS - STEADY_MARGIN_SECONDS - measurement.update_interval
        return DiagnosticFault(
            f"stayed near {mean:.3g} over {evidence.move_count} moves that should have changed {name}",
            Retraction(name, level.value - margin, level.value + margin, start_time),
            is_exact=False,
        )

    def _discard_level(self) -> None:
        self._level = None
        self._level_error = 0.0
        self._segment_values = {}

    async def _compute_min_range(self, level: _Reference, state: OperatingState, noise: float, sigma: float) -> float:
        """Return the range of predictions over which a healthy reading with `noise` may stay at `level`.

        `sigma` is that of the prediction at `state`. It matters on a plateau, whose edge the model may misplace.
        """
        local_std = self._compute_local_std(level.value)
        min_range = max(
            MIN_NOISY_CHANGE_FRACTION * local_std, MIN_NOISY_CHANGE_SIGMAS * noise, MIN_CHANGE_STEPS * self.resolution
        )
        is_highest = max(self._evidence.changes) <= min_range and self._diagnostic.is_near_maximum(level.value)
        if not (is_highest or self._diagnostic.is_at_ceiling(level.value, NOISE_BAND_SIGMAS * noise)):
            return min_range
        if not level.predictor.calibration.correction:
            sigma = math.hypot(sigma, await self._compute_prior_sigma(level.predictor, state.row))
        low, high = (fraction * local_std for fraction in PLATEAU_CHANGE_FRACTIONS)
        return max(min_range, low, min(MIN_CHANGE_SIGMAS * sigma, high))

    def _compute_local_std(self, value: float) -> float:
        predictor = self._service.predictor
        if predictor.is_model_free:
            return abs(value)
        return compute_local_std(predictor.backend.model, self._diagnostic.name, value)

    def _get_min_change(self, value: float) -> float:
        is_at_ceiling = self._diagnostic.is_at_ceiling(value, 0.0)
        return (CEILING_CHANGE_FRACTION if is_at_ceiling else MIN_CHANGE_FRACTION) * self._compute_local_std(value)

    async def _predict_change(
        self, predictor: Predictor, start: OperatingState, end: OperatingState
    ) -> tuple[float, float]:
        """Return the output's change from `start` to `end`, and the larger sigma of the two predictions.

        A readback may lag its magnet, and a magnet its setpoint, so the change is the smaller of those that the
        readbacks and the setpoints imply.
        """
        if start.setpoints == end.setpoints or self._diagnostic.name in predictor.calibration.unobserved_outputs:
            return 0.0, 0.0
        start_mean, start_sigma = await self._predict_output(predictor, start.row)
        end_mean, end_sigma = await self._predict_output(predictor, end.row)
        start_by_setpoints, _ = await self._predict_output(predictor, start.row, start.setpoints)
        end_by_setpoints, _ = await self._predict_output(predictor, start.row, end.setpoints)
        return min(end_mean - start_mean, end_by_setpoints - start_by_setpoints, key=abs), max(start_sigma, end_sigma)

    async def _predict_output(
        self, predictor: Predictor, row: Sequence[float], setpoints: Mapping[str, float] | None = None
    ) -> tuple[float, float]:
        """Return the output's mean and sigma at `row`, in which `setpoints` replace their readbacks."""
        await asyncio.sleep(0)  # each of many outputs may need several predictions
        inputs = {**dict(zip(predictor.input_names, row, strict=True)), **(setpoints or {})}
        prediction = await PredictionService(predictor).run_query(lambda snapshot: snapshot.predict_posterior(inputs))
        return prediction.mean[self._diagnostic.name], prediction.sigma[self._diagnostic.name]
