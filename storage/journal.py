"""The journal: an SQLite log of every command, proposal and write."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from beamtwin.config.errors import BeamtwinError

from .database import is_missing, open_database, open_read_only, read_database_version, translate_errors
from .journal_entry import ClientIdentity, EntryKind, JournalEntry, JournalError

JOURNAL_FILENAME = "journal.sqlite"
BUSY_TIMEOUT_SECONDS = 1.0  # while another process locks the database

_SCHEMA_SQL = """
CREATE TABLE entries (
    number INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL, proposal INTEGER, text TEXT NOT NULL,
    user TEXT NOT NULL, host TEXT NOT NULL, address TEXT NOT NULL, details TEXT NOT NULL
);
CREATE INDEX by_kind ON entries (kind);
"""
_COLUMNS = "time, kind, proposal, text, user, host, address, details"
# Commands do not affect the persistent state, and a ramp's writes do so only until it has an outcome.
_STATE_CONDITION = """
kind NOT IN ('command', 'refusal', 'result', 'write', 'model', 'swap')
OR kind = 'write' AND number > (SELECT coalesce(max(number), 0) FROM entries WHERE kind = 'outcome')
"""


class Journal:
    """The writable journal in `state_directory`. Not thread-safe. Every failure raises `JournalError`."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / JOURNAL_FILENAME
        options = {"timeout": BUSY_TIMEOUT_SECONDS, "isolation_level": None, "check_same_thread": False}
        with translate_errors(self._path, JournalError), ExitStack() as exit_stack:
            self._connection = exit_stack.enter_context(open_database(self._path, "journal", _SCHEMA_SQL, **options))
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            self._inode = self._path.stat().st_ino
            self.state_entries = list(_select_entries(self._connection, _STATE_CONDITION))
            """The existing entries from which the agent's persistent state is restored."""
            self._exit_stack = exit_stack.pop_all()

    def append(self, entry: JournalEntry) -> tuple[int, float]:
        """Append `entry` with the current time. Return its number and that time, once it is on disk."""
        details = json.dumps(entry.details)
        client = entry.client
        row = time.time(), entry.kind, entry.proposal, entry.text, client.user, client.host, client.address, details
        with translate_errors(self._path, JournalError):
            file_status = self._path.stat()  # SQLite would continue writing to an unlinked or emptied file
            if file_status.st_ino != self._inode or not file_status.st_size:
                raise OSError("the file was replaced or emptied; restart the agent")
            cursor = self._connection.execute(f"INSERT INTO entries ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        return cursor.lastrowid or 0, row[0]

    def read_entry_time(self, number: int) -> float | None:
        """Return the time of the entry `number`, or None if there is no such entry."""
        with translate_errors(self._path, JournalError):
            row = self._connection.execute("SELECT time FROM entries WHERE number = ?", (number,)).fetchone()
        return row[0] if row else None

    def read_last_position(self) -> tuple[int, float]:
        """Return the number and time of the newest entry that affects the persistent state, or zeros."""
        with translate_errors(self._path, JournalError):
            query = f"SELECT number, time FROM entries WHERE {_STATE_CONDITION} ORDER BY number DESC LIMIT 1"
            return self._connection.execute(query).fetchone() or (0, 0.0)

    def close(self) -> None:
        """Close the database connection."""
        self._exit_stack.close()


def read_journal(
    state_directory: Path, proposal_id: int | None = None, include_writes: bool = True
) -> Iterator[JournalEntry]:
    """Return the entries, oldest first, optionally of one `proposal_id`. Safe while an agent is running."""
    path = state_directory / JOURNAL_FILENAME
    if is_missing(path):
        raise BeamtwinError(f"{path}: no journal yet; `beamtwin run` starts one")
    return _read_entries(
        path, "(? IS NULL OR proposal = ?) AND (? OR kind != 'write')", (proposal_id, proposal_id, include_writes)
    )


def read_last_entry(state_directory: Path, kind: EntryKind) -> JournalEntry | None:
    """Return the newest entry of `kind`, or None."""
    path = state_directory / JOURNAL_FILENAME
    condition = "number = (SELECT max(number) FROM entries WHERE kind = ?)"
    entries = [] if is_missing(path) else list(_read_entries(path, condition, (kind,)))
    return entries[0] if entries else None


def _read_entries(path: Path, condition: str, parameters: Sequence[Any]) -> Iterator[JournalEntry]:
    with translate_errors(path, BeamtwinError), open_read_only(path) as connection:
        if read_database_version("journal", connection):
            yield from _select_entries(connection, condition, parameters)


def _select_entries(
    connection: sqlite3.Connection, condition: str, parameters: Sequence[Any] = ()
) -> Iterator[JournalEntry]:
    rows = connection.execute(f"SELECT {_COLUMNS} FROM entries WHERE {condition} ORDER BY number", parameters)
    for timestamp, kind, proposal_id, text, user, host, address, details in rows:
        yield JournalEntry(
            EntryKind(kind), text, proposal_id, json.loads(details), ClientIdentity(user, host, address), timestamp
        )
