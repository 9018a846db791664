"""Decide whether one set of array inputs is plausible for a network, and name the likely fault if it is not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from beamtwin.config.array_types import FloatArray
from beamtwin.storage.manifest import Manifest
from beamtwin.surrogate.networks.base import Network

from .array_corrections import list_corrections
from .array_inputs import prepare_array

Frames = Mapping[str, NDArray[Any]]  # one array for each array input, without a row axis

OOD_REASON = "the array inputs are out of distribution"
OOD_SIGMA_FRACTION = 0.3  # of an output's robust standard deviation, for arrays just out of distribution
FAULT_SIGMA_FRACTION = 0.5  # of an output's range in training, so that two sigmas cover all of it
CLEAR_SCORE = 3.0  # beyond it, an anomaly is not a fluctuation
EXPLAINED_FRACTION = 0.2  # a correction that leaves at most this fraction of the score explains an anomaly
MIN_SATURATED_COUNTS = (3, 6, 6)  # by number of dimensions; a symmetric peak has up to 2 or 4 equal elements
SATURATION_PILE_UP = 3.0  # elements at the maximum, over the mean count of the next levels
COMPARED_LEVEL_COUNT = 4


class ArrayFinding(NamedTuple):
    """The result of an inspection. A `score` above 1 is anomalous, and then `reason` describes it."""

    score: float = 0.0
    reason: str | None = None
    is_fault: bool = False  # the arrays misrepresent the beam, as opposed to showing an unfamiliar one
    may_be_transient: bool = False  # arrays that update one after another give the same result
    noise_sigma: tuple[float, ...] = ()  # by output: the effect of noise that the training arrays did not have

    def compute_sigma(self, manifest: Manifest) -> FloatArray:
        """Return the least sigma [outputs] of a prediction from these arrays."""
        outputs = manifest.outputs.values()
        ood_sigma = OOD_SIGMA_FRACTION * np.array([spec.spread for spec in outputs])
        fault_sigma: FloatArray = FAULT_SIGMA_FRACTION * np.array([spec.range[1] - spec.range[0] for spec in outputs])
        if self.is_fault:
            return fault_sigma
        return np.asarray(np.minimum(ood_sigma * max(self.score / CLEAR_SCORE, 1), fault_sigma) * bool(self.reason))


def compute_saturation_score(array: NDArray[Any]) -> float:
    """Return a score above 1 if more elements of `array` equal its maximum than quantization explains."""
    tie_count = int(np.count_nonzero(array == array.max()))
    score = tie_count / (MIN_SATURATED_COUNTS[array.ndim - 1] - 0.5)
    if score <= 1:
        return 0.0
    lower_counts = np.unique_counts(array).counts[1:-1][-COMPARED_LEVEL_COUNT:]  # without the background's level
    return min(score, tie_count / (SATURATION_PILE_UP * float(lower_counts.mean()))) if len(lower_counts) else score


class ArrayInspector:
    """The test of array inputs for `network`. `reference` holds the arrays of one training row."""

    def __init__(self, manifest: Manifest, network: Network, reference: Frames) -> None:
        self._specs = manifest.array_inputs
        self._network = network
        self._reference = {name: np.asarray(array, np.float64) for name, array in reference.items()}
        self._unsaturated_names = [name for name in self._specs if compute_saturation_score(reference[name]) <= 1]

    def inspect_frames(self, frames: Frames, ood_score: float) -> ArrayFinding:
        """Inspect the valid `frames`, whose codes have the out-of-distribution score `ood_score`."""
        for name in self._unsaturated_names:
            if (score := compute_saturation_score(frames[name])) > 1:
                return ArrayFinding(score, f"{name} seems saturated: its highest values are clipped", is_fault=True)
        prepared = {name: self._prepare_frame(name, frames[name]) for name in self._specs}
        inconsistency, estimated_score = self._score_frames(prepared)
        anomaly = max(inconsistency, estimated_score)
        score = max(anomaly, ood_score)
        if score <= 1:
            return ArrayFinding(score)
        if anomaly > 1:
            remainder, reason = min(self._test_corrections(frames, prepared), key=lambda result: result[0])
            if remainder <= max(1, EXPLAINED_FRACTION * anomaly) and math.isfinite(remainder):
                if anomaly > CLEAR_SCORE or inconsistency > 1:
                    return ArrayFinding(score, reason, is_fault=True)
                return ArrayFinding(score, f"{OOD_REASON}, or {reason}")  # it may be a beam at the edge of the range
        if inconsistency > 1:
            reason = "the array inputs contradict one another: one may be misoriented, clipped or stale"
            return ArrayFinding(score, reason, is_fault=True, may_be_transient=True)
        return ArrayFinding(score, OOD_REASON)

    def _prepare_frame(self, name: str, frame: NDArray[Any]) -> FloatArray:
        return prepare_array(self._specs[name], frame[None])[0]

    def _score_frames(self, prepared: Mapping[str, FloatArray]) -> tuple[float, float]:
        device_type = next(self._network.parameters()).device.type
        with torch.inference_mode(), torch.autocast(device_type, enabled=False):
            scores = self._network.score_arrays(list(prepared.values()))
        inconsistency, ood_score = (math.inf if math.isnan(score) else score for score in scores)
        return inconsistency, ood_score

    def _test_corrections(self, frames: Frames, prepared: Mapping[str, FloatArray]) -> Iterator[tuple[float, str]]:
        """Yield the score after each correction, of one array or of all similar ones, and the fault that it undoes."""
        similar_names: dict[tuple[int, bool], list[str]] = {}
        for name, spec in self._specs.items():
            similar_names.setdefault((len(spec.shape), spec.normalized), []).append(name)
        for (dimension_count, is_normalized), names in similar_names.items():
            for description, correct in list_corrections(dimension_count, is_normalized):
                corrected = {
                    name: self._prepare_frame(name, correct(np.asarray(frames[name], float), self._reference[name]))
                    for name in names
                }
                for name in names:
                    yield max(self._score_frames({**prepared, name: corrected[name]})), f"{name} seems {description}"
                if len(names) > 1:
                    subject = "every image" if dimension_count == 2 else "every array input"
                    yield max(self._score_frames({**prepared, **corrected})), f"{subject} seems {description}"
