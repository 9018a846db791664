"""The agent's journal, verified against its checkpoint, so that lost state never makes a restart more permissive."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .journal import JOURNAL_FILENAME, Journal
from .journal_checkpoint import (
    CHECKPOINT_FILENAME,
    Checkpoint,
    invalidate_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from .journal_entry import EntryKind, JournalEntry, JournalError
from .observation_store import OBSERVATIONS_FILENAME

RETRIED_KINDS = (EntryKind.SWITCH, EntryKind.OUTCOME)  # state that is in effect whether or not its write succeeds
MAX_UNSAVED_ENTRIES = 1000  # beyond this, the oldest are dropped; each SWITCH entry holds all switches
ID_EPOCH_SECONDS = 1_767_225_600  # 2026-01-01 in Unix time; the seconds since then fit an int32 PV until 2094
_FREQUENT_KINDS = (EntryKind.COMMAND, EntryKind.REFUSAL, EntryKind.WRITE)  # these do not advance the checkpoint
_DEFAULT_SWITCHES: Mapping[str, Any] = {"enabled": True, "locks": [], "auto": None, "aims": {}}


class RecoverableJournal:
    """The journal and checkpoint in `state_directory`, whose lock the caller holds. Not thread-safe.

    If the journal cannot be opened, every append fails. `error_message` is set after such a failure in the
    constructor, including one to save a recovery.
    """

    def __init__(self, state_directory: Path) -> None:
        self._checkpoint_path = state_directory / CHECKPOINT_FILENAME
        self._saved_checkpoint: Checkpoint | None = None  # the content of the file, if it is valid
        self._unsaved_entries: deque[JournalEntry] = deque(maxlen=MAX_UNSAVED_ENTRIES)
        self._journal: Journal | None = None
        self.error_message: str | None = None
        self.state_entries: list[JournalEntry] = []
        """The entries from which the agent's persistent state is restored, including those of a recovery."""
        self._checkpoint = self._load_checkpoint(state_directory)
        try:
            self._journal = Journal(state_directory)
        except JournalError as error:
            self.error_message = str(error)
            self.state_entries = [self._make_recovery_entry("", enabled=False)]
            return
        self.state_entries = self._journal.state_entries
        self._journal.state_entries = []
        self._recover_state(self._journal)

    @property
    def is_saved(self) -> bool:
        """Whether `flush` has nothing to retry."""
        return self._journal is None or (not self._unsaved_entries and self._checkpoint == self._saved_checkpoint)

    def append(self, entry: JournalEntry) -> None:
        """Append `entry`, or raise `JournalError`. After a failure, an entry of `RETRIED_KINDS` stays queued."""
        if entry.kind == EntryKind.SWITCH:
            self._checkpoint = replace(self._checkpoint, switches=entry.details, has_unsaved_switches=True)
            if self._journal or self._saved_checkpoint:
                self._save_checkpoint()
            else:  # these switches do not derive from the stored ones, so they must not replace them
                invalidate_checkpoint(self._checkpoint_path)
        if entry.kind in RETRIED_KINDS:
            self._unsaved_entries.append(entry)
        self.flush()
        if entry.kind not in RETRIED_KINDS:
            self._write_entry(entry)
            self._save_checkpoint()

    def flush(self) -> None:
        """Write the queued entries in order, and then the checkpoint. Raise `JournalError` if an entry fails."""
        if self._journal is None:
            raise JournalError(f"{self.error_message}; fix the error and restart")
        while self._unsaved_entries:
            self._write_entry(self._unsaved_entries[0])
            self._unsaved_entries.popleft()
        self._checkpoint = replace(self._checkpoint, has_unsaved_switches=False, loss_reason=None)
        self._save_checkpoint()

    def close(self) -> None:
        """Retry the queued entries, and close the journal."""
        if self._journal:
            with suppress(JournalError):
                self.flush()
            if not self._checkpoint_path.exists():  # deleted while the agent ran, possibly with the journal
                self._saved_checkpoint = None
                self._save_checkpoint()
            self._journal.close()

    def _load_checkpoint(self, state_directory: Path) -> Checkpoint:
        """Return the checkpoint, with a `loss_reason` if it is damaged or the journal file is missing or empty."""
        journal_path = state_directory / JOURNAL_FILENAME
        checkpoint = Checkpoint()
        if self._checkpoint_path.exists():
            try:
                checkpoint = self._saved_checkpoint = read_checkpoint(self._checkpoint_path)
            except (OSError, ValueError) as error:
                checkpoint = Checkpoint(loss_reason=f"{CHECKPOINT_FILENAME} cannot be used ({error})")
        elif not journal_path.exists() and not (state_directory / OBSERVATIONS_FILENAME).exists():
            return checkpoint  # no agent has run here
        if journal_path.exists() and journal_path.stat().st_size:
            return checkpoint
        # Without any record of the last ID, continue from a count that grows faster than proposals are made.
        last_id = checkpoint.last_proposal_id if self._saved_checkpoint else max(int(time.time()) - ID_EPOCH_SECONDS, 0)
        reason = f"{JOURNAL_FILENAME} was {'empty' if journal_path.exists() else 'missing'}"
        self._checkpoint = replace(checkpoint, last_proposal_id=last_id, loss_reason=reason)
        self._save_checkpoint()  # before a new journal file hides the loss
        return self._checkpoint

    def _recover_state(self, journal: Journal) -> None:
        """Compare `journal` with the checkpoint, and append a SWITCH entry if the journal lacks any state."""
        checkpoint = self._checkpoint
        loss_reason = checkpoint.loss_reason
        if checkpoint.entry_number and journal.read_entry_time(checkpoint.entry_number) != checkpoint.entry_time:
            loss_reason = loss_reason or f"{JOURNAL_FILENAME} lacks its newest entries"
        switch_entries = [entry for entry in self.state_entries if entry.kind == EntryKind.SWITCH]
        switches = switch_entries[-1].details if switch_entries else None
        if loss_reason or checkpoint.has_unsaved_switches:
            switches = checkpoint.switches or switches
        last_id = max([checkpoint.last_proposal_id, *(entry.last_proposal_id for entry in self.state_entries)])
        self._checkpoint = replace(checkpoint, last_proposal_id=last_id, switches=switches, loss_reason=loss_reason)
        if loss_reason:
            message = (
                f"State was lost on {time.strftime('%Y-%m-%d')}: {loss_reason}. "
                "ENABLE is 0; check the locks and bounds, then put ENABLE 1."
            )
            entry = self._make_recovery_entry(message, enabled=False, lost=True)
        elif checkpoint.has_unsaved_switches:
            entry = self._make_recovery_entry("Restored the switches that the previous agent could not journal.")
        else:
            entry_number, entry_time = journal.read_last_position()
            self._checkpoint = replace(self._checkpoint, entry_number=entry_number, entry_time=entry_time)
            self._save_checkpoint()
            return
        self.state_entries.append(entry)
        try:
            self.append(entry)
        except JournalError as error:
            self.error_message = str(error)

    def _make_recovery_entry(self, message: str, **changes: bool) -> JournalEntry:
        """Return a SWITCH entry with the checkpoint's switches and last proposal ID, and `changes` to its details."""
        switches = self._checkpoint.switches or {}
        details = {key: switches.get(key, default) for key, default in _DEFAULT_SWITCHES.items()}
        details |= {"last_proposal": self._checkpoint.last_proposal_id, **changes}
        return JournalEntry(EntryKind.SWITCH, message, None, details, time=time.time())

    def _write_entry(self, entry: JournalEntry) -> None:
        assert self._journal
        entry_number, entry_time = self._journal.append(entry)
        if entry.kind not in _FREQUENT_KINDS:
            last_id = max(self._checkpoint.last_proposal_id, entry.last_proposal_id)
            self._checkpoint = replace(
                self._checkpoint, entry_number=entry_number, entry_time=entry_time, last_proposal_id=last_id
            )

    def _save_checkpoint(self) -> None:
        """Write the checkpoint if it has changed. If that fails, invalidate the file, which is now outdated."""
        if self._checkpoint == self._saved_checkpoint:
            return
        try:
            write_checkpoint(self._checkpoint_path, self._checkpoint)
            self._saved_checkpoint = self._checkpoint
        except OSError:
            self._saved_checkpoint = None
            invalidate_checkpoint(self._checkpoint_path)
