"""Reading a state directory without write access, after a clean stop and after a crash."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from read_only_user import open_read_only_copy

from beamtwin.storage.journal import Journal, read_journal, read_last_entry
from beamtwin.storage.journal_entry import EntryKind, JournalEntry
from beamtwin.storage.observation_store import ObservationStore, StoredObservation


@pytest.mark.parametrize("variant", ["stopped", "killed", "killed_without_index"])
def test_read_only_user_reads_every_journal_entry(tmp_path, variant):
    (state_directory := tmp_path / "stopped").mkdir()
    with closing(Journal(state_directory)) as journal:
        for index in range(5):
            journal.append(JournalEntry(EntryKind.NOTE, str(index)))
        shutil.copytree(state_directory, tmp_path / "killed")
        shutil.copytree(state_directory, tmp_path / "killed_without_index", ignore=shutil.ignore_patterns("*-shm"))
    with open_read_only_copy(tmp_path / variant) as directory:
        assert "".join(entry.text for entry in read_journal(directory)) == "01234"
        assert read_last_entry(directory, EntryKind.NOTE).text == "4"


@pytest.mark.parametrize("variant", ["stopped", "killed"])
def test_read_only_user_reads_committed_observations(tmp_path, variant):
    (state_directory := tmp_path / "stopped").mkdir()
    store = ObservationStore(state_directory)
    store.append_observations(*(StoredObservation(index, "", {}, {"a": index}) for index in range(2000)))
    with closing(sqlite3.connect(store.path)) as writer:
        writer.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the file
        writer.execute("UPDATE observations SET time = -1")
        shutil.copytree(state_directory, tmp_path / "killed")
    with open_read_only_copy(tmp_path / variant) as directory:
        assert [row.time for row in ObservationStore(directory).read_observations()] == list(range(2000))
