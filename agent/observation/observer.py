"""Average readings into observations during steady-state segments. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import NamedTuple

import numpy as np

from beamtwin.agent.pv.machine_state import MachineState
from beamtwin.config.measurements import UnusableValueError
from beamtwin.config.schema import Config
from beamtwin.config.signal_rules import estimate_noise
from beamtwin.config.steady_state import compute_averaging_seconds, is_settled

OBSERVATION_GRACE_SECONDS = 1.0  # after which a proposal stops waiting for an overdue observation
TREND_THRESHOLD_SIGMAS = 4.0
MIN_TREND_FRACTION = 0.002  # of the mean value
MAX_TRENDING_PERIODS = 20
# A period contains a step, such as the beam's return, if the range of its readings exceeds both of these.
MIN_STEP_SIGMAS = 10.0
MIN_STEP_FRACTION = 0.1  # of the largest magnitude
MAX_STEP_PERIODS = 2  # consecutive; a signal that steps more often is averaged as it is


class AveragedReading(NamedTuple):
    """The mean inputs and measured outputs of one averaging period. `is_repeated`: no reading in it is new."""

    row: list[float]
    values: dict[str, float]
    standard_errors: dict[str, float]  # only for outputs with enough readings
    is_repeated: bool
    setpoints: dict[str, float]  # by knob
    held_values: dict[str, float]  # the last reading of each usable output that is not in `values`


@dataclass
class _OutputState:
    """The readings of one measured output."""

    pv: str
    is_used: bool = False  # the last reading is already in an observation
    samples: list[list[float]] = field(default_factory=list)  # source values of each reading in this period


class Observer:
    """An averager of the readings that `machine.signals` finds settled.

    Times are monotonic seconds. `segment_id` increments for each steady-state segment.
    """

    def __init__(self, config: Config, machine: MachineState, input_names: Sequence[str]) -> None:
        self._machine = machine
        self._settle_seconds = config.safety.settle
        self._specs_by_name = config.inputs
        self.set_input_order(input_names)
        self._outputs = {name: _OutputState(spec.pv) for name, spec in config.observed_outputs.items()}
        self._period_seconds = compute_averaging_seconds(config.observed_outputs.values())
        self._outputs_by_pv: dict[str, list[str]] = {}
        for name, spec in config.observed_outputs.items():
            self._outputs_by_pv.setdefault(spec.pv, []).append(name)
        self._reference_row: list[float] | None = None  # the inputs at the segment's start; None while unobservable
        self._rows: list[list[float]] = []
        self._move_count = 0
        self._period_start = math.inf
        self._period_count = 0
        self._trending_count = 0
        self._step_count = 0
        self.segment_id = 0

    def set_input_order(self, names: Sequence[str]) -> None:
        """Set the column order of subsequent rows to `names`. `restart_segment` must be called next."""
        self._specs = [self._specs_by_name[name] for name in names]

    def is_pending(self, now: float) -> bool:
        """Return whether the segment's first observation is still expected at `now`."""
        is_first_period = self._reference_row is not None and not self._period_count
        return (
            is_first_period
            and now < self._period_start + self._period_seconds + OBSERVATION_GRACE_SECONDS
            and any(map(self._is_readable, self._outputs))
        )

    def handle_pv_changes(self, changed_pvs: Sequence[str], row: Sequence[float] | None, now: float) -> None:
        """Start a segment after a move, and collect readings from `changed_pvs`.

        `row` holds the inputs, or is None while an input, a permit or the context is invalid.
        """
        signals = self._machine.signals
        has_moved = signals.move_count != self._move_count
        self._move_count = signals.move_count
        if has_moved:
            for output in self._outputs.values():
                output.is_used = False
        if row is None:
            self._reference_row = None
        elif has_moved or self._reference_row is None:
            self.restart_segment(row, now)
        for pv in changed_pvs:
            for name in self._outputs_by_pv.get(pv, ()):
                self._add_reading(name, now)

    def restart_segment(self, row: Sequence[float] | None, now: float) -> None:
        """Start a new segment at the inputs `row`, or suspend observation if `row` is None."""
        self._reference_row = list(row) if row else None
        self._period_count = 0
        self._trending_count = 0
        self.segment_id += 1
        self._begin_period(now + self._settle_seconds)

    def _begin_period(self, start_time: float) -> None:
        self._period_start = start_time
        self._rows = []
        for output in self._outputs.values():
            output.samples = []

    def _add_reading(self, name: str, now: float) -> None:
        output = self._outputs[name]
        output.is_used = False
        if self._reference_row is None or now < self._period_start:
            return
        signals = self._machine.signals
        history = signals.histories[output.pv]
        if history.is_frozen or not is_settled(history.acquisition_time, signals.move_time, self._settle_seconds):
            return
        try:
            output.samples.append(self._machine.get_source_values(name))
        except UnusableValueError:
            output.samples = []

    def _is_readable(self, name: str) -> bool:
        try:
            self._machine.get_source_values(name)
        except UnusableValueError:
            return False
        return True

    def poll_observation(self, row: Sequence[float], now: float) -> AveragedReading | None:
        """Sample the inputs `row` at `now`. Return an observation if a period ends with usable readings, else None."""
        if self._reference_row is None or now < self._period_start:
            return None
        if self._machine.signals.has_input_fault:
            self._begin_period(now)
            return None
        input_pairs = zip(self._specs, row, self._reference_row, strict=True)
        self._rows.append(
            [reference + spec.compute_difference(value, reference) for spec, value, reference in input_pairs]
        )
        if now < self._period_start + self._period_seconds:
            return None
        outputs = {name: output for name, output in self._outputs.items() if self._is_readable(name)}
        rows = self._rows
        fresh_samples = {name: output.samples for name, output in outputs.items() if output.samples}
        self._begin_period(now)
        if (
            not self._period_count
            and self._trending_count < MAX_TRENDING_PERIODS
            and any(starmap(self._has_trend, fresh_samples.items()))
        ):
            self._trending_count += 1
            return None
        if self._step_count < MAX_STEP_PERIODS and any(starmap(self._has_step, fresh_samples.items())):
            self._step_count += 1
            return None
        self._step_count = 0
        constant_outputs = {
            name: output
            for name, output in outputs.items()
            if name not in fresh_samples and self._is_last_reading_valid(output.pv, now)
        }
        unused_samples = fresh_samples | {
            name: [self._machine.get_source_values(name)]
            for name, output in constant_outputs.items()
            if not output.is_used
        }
        for name in unused_samples:
            outputs[name].is_used = True
        self._period_count += 1
        values = self._compute_means(
            unused_samples or {name: [self._machine.get_source_values(name)] for name in constant_outputs}
        )
        if not values:
            return None
        standard_errors = {
            name: error
            for name, samples in fresh_samples.items()
            if (error := self._compute_standard_error(name, samples))
        }
        means = np.mean(rows, 0).tolist()
        mean_row = [spec.wrap_phase(mean) for spec, mean in zip(self._specs, means, strict=True)]
        setpoints = {name: self._machine.signals.histories[pv].value for name, pv in self._machine.setpoint_pvs.items()}
        held_values = self._compute_means(
            {name: [self._machine.get_source_values(name)] for name in outputs if name not in values}
        )
        return AveragedReading(mean_row, values, standard_errors, not unused_samples, setpoints, held_values)

    def _has_step(self, name: str, samples: list[list[float]]) -> bool:
        """Return whether the `samples` [readings, sources] of the output `name` mix two states of the machine."""
        values = [sample[0] for sample in samples]
        extent = max(values) - min(values)
        if extent <= MIN_STEP_FRACTION * max(map(abs, values)):
            return False
        return extent > MIN_STEP_SIGMAS * max(estimate_noise(values), self._get_noise_estimate(name))

    def _has_trend(self, name: str, samples: list[list[float]]) -> bool:
        """Return whether the `samples` [readings, sources] of the output `name` are still settling."""
        return _is_trending(samples, 0.0) and _is_trending(samples, self._get_noise_estimate(name))

    def _get_noise_estimate(self, name: str) -> float:
        """Return the noise of the output `name`'s PV, or 0. One period underestimates it for some of many outputs."""
        signals = self._machine.signals
        pv = self._outputs[name].pv
        return 0.0 if signals.is_waveform(pv) else signals.histories[pv].noise

    def _is_last_reading_valid(self, pv: str, now: float) -> bool:
        """Return whether `pv` is constant, and no move has outdated its last reading."""
        signals = self._machine.signals
        history = signals.histories[pv]
        return signals.is_settled(pv) and (history.is_repeated or history.is_constant(now))

    def _compute_standard_error(self, name: str, samples: list[list[float]]) -> float | None:
        try:
            values = list(map(self._machine.measurers[name].combine_sources, samples))
        except UnusableValueError:
            return None
        return float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 2 else None

    def _compute_means(self, samples: Mapping[str, list[list[float]]]) -> dict[str, float]:
        values = {}
        for name, output_samples in samples.items():
            try:
                values[name] = self._machine.measurers[name].combine_sources(np.mean(output_samples, 0).tolist())
            except UnusableValueError:
                continue
        return values


def _is_trending(samples: list[list[float]], min_noise: float) -> bool:
    """Return whether the means of the two halves of `samples` [readings, sources] differ significantly."""
    values = np.array(samples)[:, 0]
    half_count = len(samples) // 2
    if half_count < 3:
        return False
    noise = max(np.sqrt(np.mean(np.diff(values, 2) ** 2) / 6), min_noise)  # second differences cancel a linear trend
    change = abs(values[-half_count:].mean() - values[:half_count].mean())
    return bool(
        change > TREND_THRESHOLD_SIGMAS * noise * math.sqrt(2 / half_count) + MIN_TREND_FRACTION * abs(values.mean())
    )
