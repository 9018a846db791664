"""The state that an agent restores after its journal was lost, or could not be written."""

import os
import resource
import shutil
from contextlib import closing, contextmanager

import pytest
from format_samples import SAMPLES_DIRECTORY

from beamtwin.agent.control.persistent_state import PersistentState
from beamtwin.storage.journal import JOURNAL_FILENAME, read_journal
from beamtwin.storage.journal_checkpoint import ALLOCATION_BYTES, CHECKPOINT_FILENAME
from beamtwin.storage.journal_entry import EntryKind, JournalEntry, JournalError
from beamtwin.storage.journal_recovery import RecoverableJournal

BOUNDS = {"MAX:B": [8.0, 9.0]}


def make_switch(is_enabled=True, locks=(), bounds=()):
    """Return a SWITCH entry."""
    details = {"enabled": is_enabled, "locks": list(locks), "auto": None, "aims": dict(bounds)}
    return JournalEntry(EntryKind.SWITCH, "switch", None, details)


def make_move(proposal_id):
    """Return the entries of the applied proposal `proposal_id`."""
    intent = {"undo": False, "start": {"a": 0.0}, "measured": {}, "anchors": {"a": 0.0}}
    return [
        JournalEntry(EntryKind.PROPOSAL, "proposal", proposal_id, {"start": {"a": 0.0}}),
        JournalEntry(EntryKind.INTENT, "intent", proposal_id, intent),
        JournalEntry(EntryKind.OUTCOME, "outcome", proposal_id, {"left": {"a": [1.0]}, "moved": True, "back": False}),
    ]


def restart_agent(state_directory, *entries):
    """Return the state that an agent restores from `state_directory`, and then append `entries`."""
    with closing(RecoverableJournal(state_directory)) as journal:
        state = PersistentState(journal.state_entries)
        for entry in entries:
            journal.append(entry)
    return state


@contextmanager
def limit_file_size(byte_count):
    """Make this process's writes fail beyond `byte_count` bytes of any file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def replace_with_longer_journal(path):
    """Replace the journal at `path` by another installation's, which has more entries."""
    (other_directory := path.parent / "other").mkdir()
    restart_agent(other_directory, *[make_switch()] * 20)
    shutil.copyfile(other_directory / JOURNAL_FILENAME, path)


def truncate_and_remove(path):
    """Start an agent on half of the journal at `path`, and then remove the file, as an operator would."""
    os.truncate(path, path.stat().st_size // 2)
    state = restart_agent(path.parent)
    assert (state.is_enabled, state.locks) == (False, {"a"})
    path.unlink()


@pytest.mark.parametrize(
    "damage_journal",
    [
        pytest.param(lambda path: path.write_bytes(b""), id="emptied"),
        pytest.param(lambda path: path.unlink(), id="deleted"),
        pytest.param(lambda path: shutil.copyfile(path.with_name("backup"), path), id="older_copy"),
        pytest.param(lambda path: path.with_name(CHECKPOINT_FILENAME).write_text("{}"), id="damaged_checkpoint"),
        replace_with_longer_journal,
        truncate_and_remove,
    ],
)
def test_lost_state_disables_writes_until_operator_enables_them(tmp_path, damage_journal):
    restart_agent(tmp_path, *make_move(1))
    shutil.copyfile(tmp_path / JOURNAL_FILENAME, tmp_path / "backup")
    restart_agent(tmp_path, *make_move(2), make_switch(locks="a", bounds=BOUNDS))
    damage_journal(tmp_path / JOURNAL_FILENAME)
    for _ in range(2):
        state = restart_agent(tmp_path)
        assert (state.is_enabled, state.locks, state.goal_overrides) == (False, {"a"}, BOUNDS)
        assert (state.last_proposal_id, state.undoable_move) == (2, None)
        assert "State was lost" in state.loss_message
    restart_agent(tmp_path, make_switch())
    state = restart_agent(tmp_path)
    assert (state.is_enabled, state.loss_message, state.last_proposal_id) == (True, None, 2)


def test_new_and_intact_state_directories_stay_enabled(tmp_path):
    (tmp_path / "models").mkdir()  # from `retrain --data`
    assert restart_agent(tmp_path).is_enabled
    assert restart_agent(tmp_path, *make_move(1), JournalEntry(EntryKind.COMMAND)).is_enabled
    state = restart_agent(tmp_path)
    assert (state.is_enabled, state.last_proposal_id, state.undoable_move.proposal_id) == (True, 1, 1)


@pytest.mark.parametrize("damage_journal", [lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_journal_lost_without_checkpoint_repeats_no_id(tmp_path, damage_journal):
    shutil.copytree(SAMPLES_DIRECTORY / "0.1.0" / "state", tmp_path, dirs_exist_ok=True)
    original_state = PersistentState(read_journal(tmp_path))
    damage_journal(tmp_path / JOURNAL_FILENAME)
    for _ in range(2):
        state = restart_agent(tmp_path)
        assert not state.is_enabled
        assert original_state.last_proposal_id < state.last_proposal_id < 2**31


def test_state_directory_without_checkpoint_is_restored_unchanged(tmp_path):
    shutil.copytree(SAMPLES_DIRECTORY / "0.1.0" / "state", tmp_path, dirs_exist_ok=True)
    entries = list(read_journal(tmp_path))
    restored, expected = (
        vars(state) | {"move_history": vars(state.move_history)}
        for state in (restart_agent(tmp_path), PersistentState(entries))
    )
    assert restored == expected
    assert list(read_journal(tmp_path)) == entries


@pytest.mark.parametrize("size_limit", [ALLOCATION_BYTES, 0], ids=["checkpoint_writable", "nothing_writable"])
def test_switch_put_on_full_disk_survives_crash_and_is_saved_later(tmp_path, size_limit):
    (state_directory := tmp_path / "state").mkdir()
    with closing(RecoverableJournal(state_directory)) as journal:
        for entry in (*make_move(1), *make_move(2)):
            journal.append(entry)
        with limit_file_size(size_limit), pytest.raises(JournalError):
            journal.append(make_switch(locks="a", bounds=BOUNDS))
        crashed_state = restart_agent(shutil.copytree(state_directory, tmp_path / "crashed"))
        if size_limit:
            assert (crashed_state.locks, crashed_state.goal_overrides) == ({"a"}, BOUNDS)
        assert crashed_state.is_enabled == bool(size_limit)
        assert not journal.is_saved
        journal.flush()
        assert journal.is_saved
    state = restart_agent(state_directory)
    assert (state.is_enabled, state.locks, state.goal_overrides) == (True, {"a"}, BOUNDS)


def test_append_fails_after_journal_is_emptied(tmp_path):
    with closing(RecoverableJournal(tmp_path)) as journal:
        os.truncate(tmp_path / JOURNAL_FILENAME, 0)
        with pytest.raises(JournalError, match="emptied"):
            journal.append(make_move(1)[0])
