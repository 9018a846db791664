"""Distinguish readings without beam from readings of a poor beam."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from beamtwin.config.array_types import BoolArray, FloatArray
from beamtwin.config.schema import Config
from beamtwin.storage.manifest import Manifest

COLLAPSE_FRACTION = 0.03  # fraction of the predicted value, below which a reading has collapsed
RECOVERY_FRACTION = (
    0.25  # replaces it for a collapsed output at unchanged settings, so that noise does not end the state
)
NONZERO_SIGMAS = 4.0  # sigmas by which a prediction must differ from zero for a collapse to count
LOSS_RADIUS_FRACTION = 0.2  # fraction of each range; a second beam loss within it is attributed to the settings
MAX_LOSS_ROW_COUNT = 16

Row = list[float]


class NoBeamDetector:
    """Detects the absence of beam. `collapsed_index` is the index of the collapsed output, or None with beam."""

    def __init__(self, config: Config, manifest: Manifest, is_same_row: Callable[[Row, Row], bool]) -> None:
        self._is_same_row = is_same_row
        self._spans = np.array([config.inputs[name].span for name in manifest.inputs])
        low, high = np.reshape([spec.range for spec in manifest.outputs.values()], (-1, 2)).T
        nonzero_names = {name for name, objective in config.objectives.items() if objective.goal == "maximize"}
        nonzero_names |= {name for name, bounds in config.constraints.items() if (bounds.min or 0) > 0}
        self._is_one_signed = low * high >= 0
        # A loss or a position can be zero with beam, so only these outputs indicate no beam after a move.
        self._is_beam_indicator = self._is_one_signed & (
            np.isin(list(manifest.outputs), list(nonzero_names)) | (low * high > 0)
        )
        self._is_objective = np.isin(list(manifest.outputs), list(config.objectives))
        self.collapsed_index: int | None = None
        self._loss_row: Row | None = None  # the inputs at which a move appeared to lose the beam
        self._collapsed_row: Row = []  # the inputs of the last observation without beam
        self._past_loss_rows: list[Row] = []

    def select_usable(
        self, row: Row, values: FloatArray, mean: FloatArray, sigma: FloatArray, is_steady: bool
    ) -> BoolArray:
        """Return a mask [outputs] of the `values` to calibrate on, and update `collapsed_index`.

        `mean` and `sigma` are the prediction at the inputs `row`. `is_steady` is true if `row` has just been observed
        with beam.
        """
        magnitude = np.abs(mean)
        fractions = np.full(len(values), COLLAPSE_FRACTION)
        if self.collapsed_index is not None and self._is_same_row(row, self._collapsed_row):
            fractions[self.collapsed_index] = RECOVERY_FRACTION
        is_collapsed: BoolArray = (np.abs(values) < fractions * magnitude) & (magnitude > NONZERO_SIGMAS * sigma)
        is_indicator = self._is_beam_indicator | (self._is_one_signed & is_steady)
        is_collapsed &= is_indicator | (np.arange(len(values)) == self.collapsed_index)
        shows_beam = self._is_one_signed & (np.abs(values) > magnitude / 2) & (magnitude > NONZERO_SIGMAS * sigma)
        if not is_collapsed.any() or (shows_beam.any() and not (is_collapsed & self._is_objective).any()):
            loss_rows = [*self._past_loss_rows, *filter(None, [self._loss_row])][-MAX_LOSS_ROW_COUNT:]
            self._past_loss_rows = [loss_row for loss_row in loss_rows if not self._is_same_row(row, loss_row)]
            self.collapsed_index = self._loss_row = None
            return ~is_collapsed
        if self.collapsed_index is None and not is_steady:
            if any(
                (np.abs(np.subtract(row, loss_row)) < LOSS_RADIUS_FRACTION * self._spans).all()
                for loss_row in self._past_loss_rows
            ):
                return np.ones_like(is_collapsed)
            self._loss_row = row
        self._collapsed_row = row
        self.collapsed_index = int(is_collapsed.argmax())
        return np.zeros_like(is_collapsed)
