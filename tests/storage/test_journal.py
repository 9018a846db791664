"""The journal's persistence, CSV export and format version check."""

import csv
import io
import sqlite3
from contextlib import closing

import pytest

from beamtwin import BeamtwinError
from beamtwin.storage.journal import JOURNAL_FILENAME, Journal, read_journal
from beamtwin.storage.journal_entry import ClientIdentity, EntryKind, JournalEntry, JournalError
from beamtwin.storage.journal_export import write_csv


def write_journal(state_directory, *entries):
    """Append `entries` to the journal in `state_directory`."""
    with closing(Journal(state_directory)) as journal:
        for entry in entries:
            journal.append(entry)


def test_reopened_journal_loads_writes_only_for_unfinished_move(tmp_path):
    kinds = ["command", "intent", "write", "outcome", "refusal", "intent", "write", "write"]
    write_journal(tmp_path, *(JournalEntry(EntryKind(kind), str(index)) for index, kind in enumerate(kinds)))
    with closing(Journal(tmp_path)) as journal:
        assert "".join(entry.text for entry in journal.state_entries) == "13567"
    assert [entry.kind for entry in read_journal(tmp_path)] == kinds


def test_csv_export_sanitizes_client_names(tmp_path):
    client = ClientIdentity("=1+1", "'); DROP TABLE entries; --\x1b[2J\n", "127.0.0.1")
    write_journal(tmp_path, JournalEntry(EntryKind.REFUSAL, "x", client=client))
    write_csv(read_journal(tmp_path), output := io.StringIO())
    (row,) = csv.DictReader(io.StringIO(output.getvalue()))
    assert (row["user"], row["host"]) == ("'=1+1", "'); DROP TABLE entries; --?[2J?")


def test_append_fails_after_journal_file_is_deleted(tmp_path):
    with closing(Journal(tmp_path)) as journal:
        (tmp_path / JOURNAL_FILENAME).unlink()
        with pytest.raises(JournalError):
            journal.append(JournalEntry(EntryKind.NOTE))


def test_journal_rejects_newer_format(tmp_path):
    with closing(sqlite3.connect(tmp_path / JOURNAL_FILENAME)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(JournalError, match="upgrade beamtwin"):
        Journal(tmp_path)
    with pytest.raises(BeamtwinError, match="upgrade beamtwin"):
        list(read_journal(tmp_path))
