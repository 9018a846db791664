"""The outputs for which a model's sigma means nothing, and what the observations say about their error."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from beamtwin.calibration.correction import Correction
from beamtwin.calibration.observation_support import compute_support_sigma
from beamtwin.config.array_types import FloatArray
from beamtwin.surrogate.model import Model

SEARCH_SIGMA_FRACTION = 0.1  # of a robust standard deviation; a constraint's margin needs a finite sigma


class UnknownSigmas:
    """The outputs of `model` that have no sigma, or all of them unless the model `is_valid` in this context."""

    def __init__(self, model: Model, is_valid: bool) -> None:
        self._names = list(model.manifest.outputs)
        self._robust_stds = np.array([spec.spread for spec in model.manifest.outputs.values()])
        self._is_unknown = np.array(
            [not model.is_placeholder and not (is_valid and model.has_sigma(name)) for name in self._names], bool
        )
        self._has_unknown = bool(self._is_unknown.any())

    def get_search_sigma(self, correction: Correction | None) -> FloatArray | None:
        """Return the sigma [model outputs] that decisions assume for those that were never measured, or None."""
        if not self._has_unknown:
            return None
        is_assumed = self._is_unknown & (correction.noise == 0) if correction else self._is_unknown
        return SEARCH_SIGMA_FRACTION * self._robust_stds * is_assumed if is_assumed.any() else None

    def compute_sigma(self, correction: Correction | None, row: Sequence[float], mean: FloatArray) -> FloatArray | None:
        """Return their sigma [model outputs] at `row`, NaN where no observation supports one; None without any."""
        if not self._has_unknown:
            return None
        sigma = compute_support_sigma(correction, np.array(row), mean) if correction else np.nan
        return np.where(self._is_unknown, sigma, 0.0)

    def list_unknown_outputs(self, correction: Correction | None, row: Sequence[float]) -> list[str]:
        """Return the outputs whose sigma is unknown at `row`."""
        sigma = self.compute_sigma(correction, row, self._robust_stds)
        return [] if sigma is None else [self._names[index] for index in np.flatnonzero(np.isnan(sigma))]
