"""Capture GPU work as a CUDA graph, which replays in one launch."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable

import torch

WARM_UP_RUNS = 3  # CUDA's libraries allocate on their first calls, which a graph cannot capture

_CAPTURE_LOCK = threading.Lock()  # torch allows one capture per process; other threads may compute and replay


def capture_cuda_graph(run: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Execute `run` `WARM_UP_RUNS` times, then capture it. The caller must keep its tensors alive for replays.

    `run` must not synchronise with the GPU, or read host data except by `non_blocking` copies of pinned memory. That
    excludes `item()`, `torch.tensor`, and indexing by a list or a mask.
    """
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with _CAPTURE_LOCK, torch.cuda.stream(stream):
        for _ in range(WARM_UP_RUNS):
            run()
        stream.synchronize()
        was_gc_enabled = gc.isenabled()
        gc.disable()  # garbage collection of an earlier graph would invalidate the capture
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                run()
        finally:
            if was_gc_enabled:
                gc.enable()
    return graph
