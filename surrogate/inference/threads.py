"""Run independent chunks of torch work on one core each."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

# OpenMP's threads do not survive a fork, and the child would deadlock waiting for them.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def run_chunks(function: Callable[[int], None], chunks: Sequence[int], is_parallel: bool) -> None:
    """Call `function` for each of `chunks`, in single-core threads if `is_parallel` is true.

    This avoids torch's intra-op parallelism, which is very slow on a loaded host.
    """
    thread_count = torch.get_num_threads()
    if not is_parallel or min(thread_count, len(chunks)) < 2:
        for chunk in chunks:
            function(chunk)
        return
    try:
        with ThreadPoolExecutor(thread_count, initializer=use_single_thread) as executor:
            list(executor.map(function, chunks))
    finally:
        torch.set_num_threads(thread_count)  # restore the default for later threads


def use_single_thread() -> None:
    """Limit torch to one intra-op thread in the calling thread."""
    torch.get_num_threads()  # forces this thread's lazy initialisation, which would otherwise override the next line
    torch.set_num_threads(1)
