"""Logging setup for long-running commands."""

import atexit
import logging
import time
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue

REPEAT_PERIOD_SECONDS = 60.0
MAX_TRACKED_MESSAGES = 1000


class _RateLimitFilter(logging.Filter):
    """A filter that limits a repeated warning, e.g. from a flapping input or a faulty client, to one per minute."""

    def __init__(self) -> None:
        super().__init__()
        self._last_log_times: dict[tuple[str, int, str], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        # Ignore the numbers in a message, because an out-of-range value differs each time.
        key = (record.name, record.lineno, record.getMessage().translate(_STRIP_DIGITS))
        now = time.monotonic()
        if now - self._last_log_times.get(key, -REPEAT_PERIOD_SECONDS) < REPEAT_PERIOD_SECONDS:
            return False
        if len(self._last_log_times) >= MAX_TRACKED_MESSAGES:
            self._last_log_times.clear()
        self._last_log_times[key] = now
        return True


_STRIP_DIGITS = str.maketrans("", "", "0123456789.-+")


def configure_service_logging() -> None:
    """Log from a background thread, so that a full pipe or a slow disk cannot block the event loop."""
    root = logging.getLogger()
    record_queue = SimpleQueue[logging.LogRecord]()
    for handler in root.handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    listener = QueueListener(record_queue, *root.handlers)
    root.handlers = [QueueHandler(record_queue)]
    root.handlers[0].addFilter(_RateLimitFilter())
    listener.start()
    atexit.register(listener.stop)
