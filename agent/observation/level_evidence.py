"""Weigh the evidence that a noisy reading is stuck, by a sequential likelihood-ratio test. No I/O."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

MEAN_CHANGE_SIGMAS = 4.0  # a mean beyond this many standard errors has changed
MIN_SUSPECT_RATIO = 15.0
MIN_FAULT_RATIO = 200.0
MIN_DISTANCE_SIGMAS = 2.5  # between two predictions that count as different
MIN_FAULT_MOVE_COUNT = 2  # one move may cross a peak, and end at the same height


@dataclass
class LevelEvidence:
    """The evidence that a diagnostic is stuck at `level`, which was measured with `standard_error`.

    A healthy reading follows the model roughly, and equals `level` after a move only by coincidence. That has the
    greatest probability if the model's error is as large as the predicted change, which is therefore assumed. The
    model's own sigma is not used: a large one makes a coincidence no more likely.
    """

    level: float
    standard_error: float
    changes: list[float] = field(default_factory=lambda: [0.0])  # predicted, since `level` was measured
    log_ratio: float = 0.0  # of the likelihoods of a stuck and of a healthy diagnostic
    move_count: int = 0  # that added to `log_ratio`

    def has_changed(self, mean: float, standard_error: float) -> bool:
        """Return whether `mean`, with its `standard_error`, differs significantly from `level`."""
        return abs(mean - self.level) > MEAN_CHANGE_SIGMAS * math.hypot(standard_error, self.standard_error)

    def add_move(self, change: float, mean: float, standard_error: float) -> None:
        """Record the reading `mean` at settings for which the model predicts `level + change`.

        Only the distance from the nearest earlier prediction counts, so that no coincidence is counted twice.
        """
        distance = min(abs(change - earlier_change) for earlier_change in self.changes)
        sigma = math.hypot(standard_error, self.standard_error)
        if distance > MIN_DISTANCE_SIGMAS * sigma:
            self.changes.append(change)
            self.log_ratio += math.log(distance / sigma) + (1 - ((mean - self.level) / sigma) ** 2) / 2
            self.move_count += 1

    @property
    def predicted_range(self) -> float:
        """The difference between the largest and the smallest prediction."""
        return max(self.changes) - min(self.changes)

    @property
    def is_suspect(self) -> bool:
        return self.log_ratio > math.log(MIN_SUSPECT_RATIO)

    @property
    def is_stuck(self) -> bool:
        return self.move_count >= MIN_FAULT_MOVE_COUNT and self.log_ratio > math.log(MIN_FAULT_RATIO)
