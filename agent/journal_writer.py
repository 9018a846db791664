"""Lock the state directory and write journal entries off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from beamtwin.config.errors import BeamtwinError
from beamtwin.storage.journal_entry import JournalEntry, JournalError
from beamtwin.storage.journal_recovery import RETRIED_KINDS, RecoverableJournal

LOCK_FILE_NAME = "agent.lock"
DISK_TIMEOUT_SECONDS = 5.0
RETRY_PERIOD_SECONDS = 0.5


class JournalWriter:
    """An asynchronous journal writer that holds the exclusive lock on `state_directory`.

    If the journal cannot be opened, `error_message` is set and every append fails with it.
    """

    def __init__(self, state_directory: Path) -> None:
        self._lock = FileLock(state_directory / LOCK_FILE_NAME, timeout=0, thread_local=False)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="journal")
        self._journal: RecoverableJournal | None = None
        self.error_message: str | None = None
        try:
            state_directory.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._journal = RecoverableJournal(state_directory)
            self.error_message = self._journal.error_message
        except Timeout as error:
            raise BeamtwinError(
                f"{state_directory}: another agent is using this state directory; stop it, or pass --state"
            ) from error
        except OSError as error:
            self.error_message = f"{error.filename or state_directory}: {error.strerror}"
        except JournalError as error:
            self.error_message = str(error)

    def pop_past_entries(self) -> list[JournalEntry]:
        """Return the entries that the journal held when it was opened, and release them from memory."""
        entries: list[JournalEntry] = []
        if self._journal:
            entries = self._journal.state_entries
            self._journal.state_entries = []
        return entries

    async def append_entry(self, entry: JournalEntry) -> None:
        """Write `entry` to disk in the journal thread. Raise `JournalError` on failure or timeout."""
        if self._journal is None:
            raise JournalError(f"{self.error_message}; fix the error and restart")
        await self._run_write(partial(self._journal.append, entry), can_cancel=entry.kind not in RETRIED_KINDS)

    async def run_retry_loop(self, report_message: Callable[[str], None]) -> None:
        """Save the switches and outcomes whose writes failed as soon as the disk allows it, until cancelled."""
        while journal := self._journal:
            await asyncio.sleep(RETRY_PERIOD_SECONDS)
            if self.error_message and not journal.is_saved:
                with suppress(JournalError):
                    await self._run_write(journal.flush, can_cancel=True)
                    report_message("The journal is writable again; the switches and the last move are saved.")

    async def _run_write(self, write: Callable[[], None], can_cancel: bool) -> None:
        """Run `write` in the journal thread. After a timeout it is dropped if `can_cancel`, or else stays queued."""
        future = asyncio.wrap_future(self._executor.submit(write))
        try:
            async with asyncio.timeout(DISK_TIMEOUT_SECONDS):
                await (future if can_cancel else asyncio.shield(future))
            self.error_message = None
        except (TimeoutError, JournalError) as error:
            self.error_message = str(error) or f"the disk write timed out after {DISK_TIMEOUT_SECONDS:g} s"
            raise JournalError(self.error_message) from error

    def close(self) -> None:
        """Wait for pending writes, close the journal and release the lock."""
        self._executor.shutdown()
        if self._journal:
            self._journal.close()
        self._lock.release()
