"""Estimate the quantisation step of a diagnostic from the values that it has shown. No I/O."""

from __future__ import annotations

import math

import numpy as np

MAX_VALUE_COUNT = 16
MIN_EVIDENCE_VALUE_COUNT = 3  # fewer values share some fine step by chance
MIN_EVIDENT_STEP_FRACTION = 0.05  # of the output's scale; a step that two values seldom share by chance
MIN_OFFSET_VALUE_COUNT = 4  # with fewer values, the steps are assumed to be counted from zero
MAX_STEP_FRACTION = 0.25  # of the output's scale; a coarser diagnostic is useless for tuning
MIN_STEP_FRACTION = 0.005  # a finer step counts as none
MAX_CANDIDATE_COUNT = 1000
MULTIPLE_TOLERANCE = 0.002  # of a step; allows for single precision
ROUND_MANTISSAS = (1.0, 2.0, 2.5, 5.0)
RELATIVE_TOLERANCE = 1e-6
MIN_ADC_BITS = 7
MIN_DIGIT_COUNT = 2
MAX_DIGIT_COUNT = 4


class ResolutionEstimator:
    """The largest step of which all recent values are multiples. Few values give an overestimate."""

    def __init__(self) -> None:
        self._values: dict[float, None] = {}  # an ordered set

    def add_value(self, value: float) -> None:
        """Record the reading `value`."""
        self._values[value] = None
        if len(self._values) > MAX_VALUE_COUNT:
            del self._values[next(iter(self._values))]

    def is_quantised(self, scale: float) -> bool:
        """Return whether the values show a step, which is not negligible against `scale`."""
        if len(self._values) < MIN_EVIDENCE_VALUE_COUNT:
            return len(self._values) > 1 and self.estimate_step(scale) > MIN_EVIDENT_STEP_FRACTION * scale
        return self.estimate_step(scale) > 0

    def estimate_step(self, scale: float) -> float:
        """Return the step, or 0 if it is negligible against `scale`, on which the output varies."""
        if not self._values or not scale:
            return 0.0
        values = np.sort(list(self._values))
        min_step = MIN_STEP_FRACTION * scale
        max_step = MAX_STEP_FRACTION * scale
        if len(values) == 1:
            exponents = np.arange(math.floor(math.log10(min_step)), math.ceil(math.log10(max_step)))
            steps = np.outer(10.0**exponents, ROUND_MANTISSAS).ravel()
        else:
            difference = float(np.diff(values).min())
            if difference < min_step:
                return 0.0
            steps = difference / np.arange(1, min(difference / min_step, MAX_CANDIDATE_COUNT) + 1)
        if len(values) >= MIN_OFFSET_VALUE_COUNT:
            values = values - values[0]
            max_step = math.inf
        steps = steps[(steps >= min_step) & (steps <= max_step)]
        multiples = values[:, None] / steps
        is_step = (np.abs(multiples - multiples.round()) < MULTIPLE_TOLERANCE).all(0)
        return float(steps[is_step].max(initial=0.0))


def find_decimal_step(value: float) -> float:
    """Return the unit of the last digit of the nonzero `value`, counting at least two digits; 0 if it has many."""
    for digit_count in range(MIN_DIGIT_COUNT, MAX_DIGIT_COUNT + 1):
        mantissa, exponent = f"{value:.{digit_count - 1}e}".split("e")
        if math.isclose(value, float(f"{mantissa}e{exponent}"), rel_tol=RELATIVE_TOLERANCE):
            return 10.0 ** (int(exponent) - digit_count + 1)
    return 0.0


def is_full_scale_value(value: float) -> bool:
    """Return whether `value` could be the end of an instrument's range: two significant digits, or 2**n - 1 counts."""
    magnitude = abs(value)
    if math.isclose(magnitude, float(f"{magnitude:.1e}"), rel_tol=RELATIVE_TOLERANCE):
        return True
    bit_count = math.log2(magnitude + 1)
    return bit_count >= MIN_ADC_BITS and bit_count.is_integer()
