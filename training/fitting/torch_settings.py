"""Temporary overrides of torch's process-wide settings during a fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.backends import cudnn


@contextmanager
def override_torch_settings(precision: str, threaded: bool) -> Iterator[None]:
    """Set the float32 matmul `precision`, make cuDNN deterministic, and use one thread unless `threaded`."""
    previous_threads = torch.get_num_threads()
    previous_precision = torch.get_float32_matmul_precision()
    was_deterministic = cudnn.deterministic
    torch.set_num_threads(previous_threads if threaded else 1)
    torch.set_float32_matmul_precision(precision)
    cudnn.deterministic = True
    try:
        yield
    finally:
        torch.set_num_threads(previous_threads)
        torch.set_float32_matmul_precision(previous_precision)
        cudnn.deterministic = was_deterministic
