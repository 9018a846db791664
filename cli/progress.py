"""Progress reporting on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_PERIOD_SECONDS = 5.0  # between progress lines when stderr is not a terminal


@contextmanager
def show_progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Display progress toward `total` under `label`, and yield a callback that takes each increment."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    completed = 0.0
    last_log_time = time.monotonic()

    def advance_progress(amount: float) -> None:
        nonlocal completed, last_log_time
        completed += amount
        if time.monotonic() > last_log_time + LOG_PERIOD_SECONDS:
            last_log_time = time.monotonic()
            print(f"{label}: {completed / total:.0%}", file=sys.stderr)

    yield advance_progress
    print(f"{label}: 100%", file=sys.stderr)
