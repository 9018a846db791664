"""Schedule the searches of auto-propose. No I/O."""

from __future__ import annotations

import math

POST_MOVE_DELAY_SECONDS = 3.0  # keeps a move's outcome on display before the next search


class AutoProposeScheduler:
    """A scheduler that allows one automatic search per state key, after an optional delay."""

    def __init__(self) -> None:
        self._last_state_key: object = None  # the `state_key` of the last search
        self._pending_delay: float | None = None  # s; from the next `try_start_search`, since commands have no clock
        self._next_search_time = -math.inf

    def allow_search(self) -> None:
        """Allow another search even if the state key is unchanged."""
        self._last_state_key = None

    def delay_search(self, seconds: float) -> None:
        """Allow another search after `seconds`, replacing any earlier delay."""
        self._pending_delay = seconds
        self._last_state_key = None

    def try_start_search(self, now: float, state_key: object, can_search: bool) -> bool:
        """Return True once per `state_key`, provided that `can_search` and that the delay has elapsed at `now`."""
        if self._pending_delay is not None:
            self._next_search_time = now + self._pending_delay
            self._pending_delay = None
        is_due = can_search and state_key != self._last_state_key and now >= self._next_search_time
        if is_due:
            self._last_state_key = state_key
        return is_due
