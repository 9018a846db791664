"""The numbered models in a state directory, and their promotion history.

A promotion consists of exactly one journal entry, so it is atomic and always recorded.
"""

from __future__ import annotations

import getpass
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from beamtwin.config.builtin import resolve_model_directory
from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import UNTRAINED_SOURCE_KEYS, Config
from beamtwin.osutil.atomic_write import stage_output, write_file

from .comparison import ModelComparison
from .journal import Journal, read_last_entry
from .journal_entry import ClientIdentity, EntryKind, JournalEntry, JournalError
from .model_contexts import ModelAssignment, ModelKey, infer_contexts
from .model_directory import encode_json, read_manifest, read_versioned_json

MODELS_DIRECTORY = "models"
COMPARISON_FILENAME = "comparison.json"
LOCK_TIMEOUT_SECONDS = 30.0


class _Promotion(BaseModel):
    promoted: list[int]
    highest: int  # model numbers are never reused


class ModelStore:
    """Adds, finds and promotes the models in the state directory of `config`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._directory = config.state / MODELS_DIRECTORY

    def get_directory(self, number: int) -> Path:
        """Return the directory of model `number`."""
        return self._directory / str(number)

    def list_numbers(self) -> list[int]:
        """Return the numbers of the stored models, in ascending order."""
        return sorted(int(directory.name) for directory in self._directory.glob("[1-9]*") if directory.name.isdecimal())

    def find_model(self, name: str | None) -> tuple[int | None, Path]:
        """Return the number and directory of the model `name` (a number, version or path), or of the newest if None.

        A model outside the store has the number None.
        """
        numbers = sorted(self.list_numbers(), reverse=True)
        for number in numbers:
            with suppress(BeamtwinError):  # a damaged model can be found only by its number
                if name in (None, str(number)) or name == read_manifest(self.get_directory(number)).version:
                    return number, self.get_directory(number)
        if name and (directory := resolve_model_directory(name)).is_dir():
            matching_numbers = (number for number in numbers if self.get_directory(number).samefile(directory))
            return next(matching_numbers, None), directory
        message = f"no model '{name}'; see `models CONFIG list`" if name else "no model; `retrain` makes one"
        raise BeamtwinError(f"{self._directory} has {message}, or name a model directory")

    def read_comparison(self, number: int) -> ModelComparison | None:
        """Return the stored comparison of model `number`, or None."""
        path = self.get_directory(number) / COMPARISON_FILENAME
        return read_versioned_json(path, "comparison", ModelComparison) if path.exists() else None

    def list_promoted(self) -> list[int]:
        """Return the stack of promoted model numbers. The last is current, and a rollback pops it."""
        return self.find_promoted() or []

    def find_promoted(self) -> list[int] | None:
        """Return the stack of promoted model numbers, or None if no journal records a promotion."""
        return promotion.promoted if (promotion := self._read_last_promotion()) else None

    def _read_last_promotion(self) -> _Promotion | None:
        try:
            entry = read_last_entry(self._config.state, EntryKind.MODEL)
        except BeamtwinError:
            if self._directory.exists():
                raise
            return None  # journal errors are irrelevant if there are no stored models
        try:
            return _Promotion.model_validate(entry.details) if entry else None
        except ValidationError as error:
            cause = "; ".join(f"{detail['loc']}: {detail['msg']}" for detail in error.errors())
            raise BeamtwinError(f"{self._config.state}: the journal's last promotion is damaged ({cause})") from error

    def build_config(self, key: ModelKey) -> Config:
        """Return the config with its model replaced by the stored model `key`, unless that is None."""
        return replace_model(self._config, self.get_directory(key)) if key else self._config

    def read_contexts(self, key: ModelKey) -> tuple[str, ...]:
        """Return the context of the model `key`: none if it is valid in all, and several if it is unknown which."""
        if not self._config.context or (not key and self._config.untrained_source_key):
            return ()
        try:
            manifest = read_manifest(self.build_config(key).model)
        except BeamtwinError:  # loading the model reports the error
            return ()
        if manifest.context:
            return (manifest.context,)
        if not key:
            return ()
        comparison = None
        with suppress(BeamtwinError):
            comparison = self.read_comparison(key)
        return infer_contexts(manifest, comparison.judged_on if comparison else "", self._config.state)

    def assign_models(self, promoted: Sequence[int]) -> ModelAssignment:
        """Return the assignment to contexts of the config's model and the stack `promoted`."""
        newest_first: dict[ModelKey, None] = dict.fromkeys([*reversed(promoted), None])
        return ModelAssignment({key: self.read_contexts(key) for key in reversed(newest_first)})

    def add_model(self, save: Callable[[Path], None], comparison: ModelComparison | None) -> int:
        """Atomically add the model directory that `save` writes, with its `comparison`, and return its number."""
        with self._acquire_lock():
            promotion = self._read_last_promotion()  # its model directories may have been deleted
            number = max([promotion.highest if promotion else 0, *self.list_numbers()]) + 1
            with stage_output(self.get_directory(number)) as staged_directory:
                save(staged_directory)
                if comparison:
                    write_file(staged_directory / COMPARISON_FILENAME, encode_json(comparison))
            return number

    def set_promoted(self, expected: Sequence[int], promoted: Sequence[int], text: str, **details: object) -> None:
        """Journal `promoted` as the new stack, unless the stack no longer equals `expected` (compare-and-swap)."""
        with self._acquire_lock():
            if self.list_promoted() != list(expected):
                raise BeamtwinError("another command changed the promoted model; check it, and try again")
            details |= {"promoted": list(promoted), "highest": max([0, *expected, *self.list_numbers()])}
            try:
                with closing(Journal(self._config.state)) as journal:
                    journal.append(JournalEntry(EntryKind.MODEL, text, None, details, _get_local_identity()))
            except JournalError as error:
                raise BeamtwinError(f"nothing has changed: the journal cannot be written ({error})") from error

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        self._directory.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self._directory / ".lock", timeout=LOCK_TIMEOUT_SECONDS):
                yield
        except Timeout as error:
            raise BeamtwinError(f"{self._directory}: locked by another command; try again") from error


def apply_promotion(config: Config, context: str | None = None) -> Config:
    """Return `config` with its model replaced by the one that is promoted for `context`, if there is one.

    Without a `context`, that is the model for all contexts, or else the newest.
    """
    store = ModelStore(config)
    assignment = store.assign_models(store.list_promoted())
    selected = store.build_config(assignment.select_model(context or ""))
    return selected if context or selected.has_model else store.build_config(assignment.active_keys[0])


def replace_model(config: Config, directory: Path) -> Config:
    """Return a copy of `config` that uses the model in `directory`."""
    config = config.model_copy(update={"model": directory, **dict.fromkeys(UNTRAINED_SOURCE_KEYS)})
    config._has_explicit_model = True
    return config


def _get_local_identity() -> ClientIdentity:
    user = str(os.getuid())
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return ClientIdentity(user, socket.gethostname())
