"""Types and inline functions that particle-tracking kernels share."""

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from .jit import jit_inline

type Particles = NDArray[np.float32]  # [coordinates, particles]
type Real = Any  # a float32 scalar; constants are wrapped in f32() because numba would promote to float64

MIN_SURVIVORS = 50
"""With fewer, an rms size is uncertain by more than 10 % and an emittance by 15 %, so they are reported as NaN."""


@jit_inline
def evaluate_sine_series(angle: Real) -> Real:
    """Return the Taylor series of sin(`angle`), accurate to 4e-6 within ±π/2. A library call would not vectorise."""
    s = angle * angle
    return angle + angle * s * (f32(-1 / 6) + s * (f32(1 / 120) + s * (f32(-1 / 5040) + s * f32(1 / 362880))))
