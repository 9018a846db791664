"""Log the rows on which a simulator fails, and abort if it fails on all of them."""

import logging

from beamtwin.config.errors import BeamtwinError

log = logging.getLogger(__name__)

ABORT_ROW_COUNT = 20  # counted by row index, not completion order: failed runs tend to finish first
MAX_LOGGED_FAILURES = 5
SCRATCH_DIRECTORY_HINT = (
    "Each run starts in a scratch directory; list the files that it needs under the tracker's `files`."
)


class RowFailureLog:
    """The failed rows of one tracking job, and the reason for the one with the lowest index."""

    def __init__(self) -> None:
        self._failed_rows: set[int] = set()
        self._first_failure = (-1, "")

    def add_failure(self, row: int, reason: str) -> None:
        """Record that the zero-based `row` failed, in any order. Raise if the first `ABORT_ROW_COUNT` all failed."""
        if not self._failed_rows or row < self._first_failure[0]:
            self._first_failure = row, reason
        self._failed_rows.add(row)
        if len(self._failed_rows) <= MAX_LOGGED_FAILURES:
            log.warning("Row %d failed: %s", row + 1, reason)
        if self._failed_rows.issuperset(range(ABORT_ROW_COUNT)):
            raise BeamtwinError(
                f"the simulator failed on each of the first {ABORT_ROW_COUNT} rows. "
                f"{self._first_failure_message}\n{SCRATCH_DIRECTORY_HINT}"
            )

    def report_summary(self, row_count: int) -> None:
        """Log the number of failures after all `row_count` rows have run. Raise if every row failed."""
        if self._failed_rows and len(self._failed_rows) == row_count:
            raise BeamtwinError(
                f"the simulator failed on every row. {self._first_failure_message}\n{SCRATCH_DIRECTORY_HINT}"
            )
        if self._failed_rows:
            log.warning(
                "%d of %d rows failed, and have no outputs. %s",
                len(self._failed_rows),
                row_count,
                self._first_failure_message,
            )

    @property
    def _first_failure_message(self) -> str:
        return f"Row {self._first_failure[0] + 1}: {self._first_failure[1]}"
