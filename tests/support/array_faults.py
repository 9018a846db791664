"""Faults of a camera's data path. Each maps one frame to the frame that a waveform of the same shape then holds."""

import numpy as np

# Name: the fault, and a word of the reason that names it.
FAULTS = {
    "transposed": (lambda frame: frame.T.reshape(frame.shape), "transposed"),
    "flipped rows": (lambda frame: frame[::-1], "flipped"),
    "flipped columns": (lambda frame: frame[:, ::-1], "flipped"),
    "rotated by 90": (lambda frame: np.rot90(frame).reshape(frame.shape), "rotated"),
    "rotated by 180": (lambda frame: frame[::-1, ::-1], "rotated"),
    "clipped at 80 %": (lambda frame: frame.clip(max=0.8 * frame.max()), "saturated"),
    "clipped at 30 %": (lambda frame: frame.clip(max=0.3 * frame.max()), "saturated"),
    "pedestal": (lambda frame: frame + 0.2 * frame.max(), "pedestal"),
    "inverted": (lambda frame: frame.max() - frame, "inverted"),
}


def add_noise(frames, level, rng):
    """Return `frames` [rows, *shape] with white noise whose rms is `level` times each frame's peak."""
    peaks = frames.max(axis=tuple(range(1, frames.ndim)), keepdims=True)
    return frames + level * peaks * rng.standard_normal(frames.shape)
