"""The SQLite set-up that the journal and the observation store share."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from .format_versions import FORMAT_VERSIONS, check_format_version

READ_TIMEOUT_SECONDS = 5.0  # while another process locks the database
_LOG_SUFFIXES = ("-wal", "-journal")  # of the files from which SQLite recovers a database after a crash
_WRITE_ACCESS_ERRORS = ("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_IOERR_SHM")


@contextmanager
def translate_errors(path: Path, error_class: type[Exception]) -> Iterator[None]:
    """Re-raise any failure to use the database at `path` as `error_class`, with `path` in its message."""
    try:
        yield
    except (sqlite3.Error, OSError, ValueError, OverflowError) as error:
        raise error_class(f"{path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def open_database(path: Path, format_name: str, schema_sql: str, **options: Any) -> Iterator[sqlite3.Connection]:
    """Yield a connection to `path`, opened with the `options` of `sqlite3.connect`.

    A new database gets `schema_sql` and the current version of `format_name`, in one transaction.
    """
    with closing(sqlite3.connect(path, **options)) as connection:
        if not read_database_version(format_name, connection):
            version = FORMAT_VERSIONS[format_name]
            connection.executescript(f"BEGIN; {schema_sql} PRAGMA user_version = {version}; COMMIT;")
        yield connection


def is_missing(path: Path) -> bool:
    """Return whether `path` does not exist. Unlike with `Path.exists`, an inaccessible path is not missing."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


@contextmanager
def open_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection that reads every committed row of `path`, without write access to it or its directory.

    SQLite needs write access to create a write-ahead log's index and to recover from a crash. No writer is running in
    either case, so the file is then read without locks or, if it has a log, recovered in a temporary copy.
    """
    uri = path.absolute().as_uri()
    path.stat()  # names the cause if the directory is inaccessible
    with closing(sqlite3.connect(f"{uri}?mode=ro", timeout=READ_TIMEOUT_SECONDS, uri=True)) as connection:
        if not _needs_write_access(connection):
            yield connection
            return
    file_versions = _get_file_versions(path)
    with ExitStack() as exit_stack:
        if len(file_versions) == 1:
            uri += "?immutable=1"
        else:
            copy_directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="beamtwin-")))
            for file_path in file_versions:
                shutil.copyfile(file_path, copy_directory / file_path.name)
            uri = (copy_directory / path.name).as_uri()
        yield exit_stack.enter_context(closing(sqlite3.connect(uri, uri=True)))
    if _get_file_versions(path).get(path) != file_versions[path]:
        raise OSError("the file changed while it was read; try again")


def _needs_write_access(connection: sqlite3.Connection) -> bool:
    try:
        connection.execute("PRAGMA user_version").fetchall()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith(_WRITE_ACCESS_ERRORS):
            return True
        raise
    return False


def _get_file_versions(path: Path) -> dict[Path, int]:
    """Return the modification time in ns of the database `path`, and of each of its logs that is not empty."""
    log_paths = [path.with_name(path.name + suffix) for suffix in _LOG_SUFFIXES]
    paths = [path, *(log_path for log_path in log_paths if log_path.exists() and log_path.stat().st_size)]
    return {file_path: file_path.stat().st_mtime_ns for file_path in paths}


def read_database_version(format_name: str, connection: sqlite3.Connection) -> int:
    """Return the version of the database at `connection`, or 0 if it is new. Raise `NewerFormatError` if too new."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    check_format_version(format_name, version)
    return version
