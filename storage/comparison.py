"""The comparison of a candidate model with the incumbent, on the same held-out measurements."""

from __future__ import annotations

import math
from typing import Annotated

from pydantic import Field

from .format_versions import FORMAT_VERSIONS
from .manifest import Score, StoredSchema

TIE_RATIO = 1.01  # an error ratio within this factor of 1 is a tie
MAX_OUTPUT_RATIO = 1.25  # a larger error ratio in any one output makes the candidate worse


class OutputErrors(StoredSchema):
    """The errors of the candidate and the incumbent for one output."""

    rows: int
    candidate: float  # the mean absolute error
    incumbent: float | None  # None if there was no model
    score: Score  # the candidate's

    @property
    def ratio(self) -> float:
        if self.incumbent is None or self.candidate == self.incumbent:
            return 1.0
        return max(self.candidate, 1e-300) / max(self.incumbent, 1e-300)


class ModelComparison(StoredSchema):
    """The contents of comparison.json."""

    format: int = FORMAT_VERSIONS["comparison"]
    incumbent: str | None  # its version
    judged_on: str  # a description of the evaluation data
    outputs: Annotated[dict[str, OutputErrors], Field(min_length=1)]

    @property
    def _mean_ratio(self) -> float:
        """The geometric mean of the outputs' error ratios."""
        return math.exp(sum(math.log(errors.ratio) for errors in self.outputs.values()) / len(self.outputs))

    @property
    def is_worse(self) -> bool:
        return self._mean_ratio > TIE_RATIO or any(errors.ratio > MAX_OUTPUT_RATIO for errors in self.outputs.values())

    @property
    def verdict(self) -> str:
        if self.incumbent is None:
            return "the first model"
        if not self.is_worse:
            return f"{'better than' if self._mean_ratio < 1 / TIE_RATIO else 'as good as'} {self.incumbent}"
        name = max(self.outputs, key=lambda name: self.outputs[name].ratio)
        return f"worse than {self.incumbent} ({self.outputs[name].ratio:.3g} times its error in {name})"
