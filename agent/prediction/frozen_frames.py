"""Detect a camera whose frames were noisy and no longer change."""

from __future__ import annotations

from collections import deque
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_NOISY_FRAME_COUNT = 5  # consecutive, before identical frames are suspicious
MIN_REPEAT_COUNT = 3
MIN_FROZEN_SECONDS = 2.0
FROZEN_INTERVAL_COUNT = 5  # a record may scan faster than its camera, and so repeat each frame
# A camera that stops posting looks like a scan on demand, so that needs more evidence.
MIN_STREAM_FRAME_COUNT = 30
MIN_STOPPED_SECONDS = 20.0
STOPPED_INTERVAL_COUNT = 10
MAX_NOISE_AUTOCORRELATION = 0.6  # a change of the beam alone changes neighbouring elements together


def differs_by_noise(frame: NDArray[Any], previous_frame: NDArray[Any]) -> bool:
    """Return whether the change between two frames is rough from one element to the next, as noise is."""
    change = np.subtract(frame, previous_frame, dtype=np.float64)
    change /= np.abs(change).max()
    roughness = min(np.square(np.diff(change, axis=axis)).sum() for axis in np.flatnonzero(np.array(change.shape) > 1))
    return bool(1 - roughness / (2 * np.square(change).sum()) < MAX_NOISE_AUTOCORRELATION)


class FrozenFrameDetector:
    """The history of one array input. Times are monotonic, in seconds."""

    def __init__(self) -> None:
        self._frame: NDArray[Any] | None = None
        self._noisy_frame_times: deque[float] = deque(maxlen=MIN_STREAM_FRAME_COUNT)
        self._repeat_count = 0

    def add_frame(self, frame: NDArray[Any], is_noisy: bool | None, now: float) -> None:
        """Record a newly posted `frame`. `is_noisy` is the result of `compare_frame`."""
        self._frame = frame
        self._repeat_count = self._repeat_count + 1 if is_noisy is None else 0
        if is_noisy:
            self._noisy_frame_times.append(now)
        elif is_noisy is not None:
            self._noisy_frame_times.clear()

    def compare_frame(self, frame: NDArray[Any]) -> bool | None:
        """Return whether `frame` differs from the last one by noise, or None if it is identical. This is slow."""
        if self._frame is None:
            return False
        return None if np.array_equal(frame, self._frame) else differs_by_noise(frame, self._frame)

    def is_frozen(self, now: float) -> bool:
        """Return whether a new frame is overdue at `now`."""
        times = self._noisy_frame_times
        if len(times) < MIN_NOISY_FRAME_COUNT:
            return False
        interval = float(np.quantile([end - start for start, end in pairwise(times)], 0.9, method="lower"))
        if self._repeat_count >= MIN_REPEAT_COUNT:
            return now - times[-1] > max(MIN_FROZEN_SECONDS, FROZEN_INTERVAL_COUNT * interval)
        is_stream = len(times) == MIN_STREAM_FRAME_COUNT
        return is_stream and now - times[-1] > max(MIN_STOPPED_SECONDS, STOPPED_INTERVAL_COUNT * interval)
