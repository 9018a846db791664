"""Atomic writes: an output is staged beside its destination and then renamed, so no reader sees a partial one."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path


def ensure_writable_directory(directory: Path) -> None:
    """Create `directory` if it is absent. Raise `OSError` if files cannot be created in it."""
    directory.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=directory).close()


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a new file or directory, and rename it to `path` if the block succeeds.

    Missing parent directories are created. Nothing is flushed to disk; `write_file` and `write_directory` do that.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as staging_directory:
        staged_path = Path(staging_directory, path.name)
        yield staged_path
        staged_path.replace(path)


def write_file(path: Path, content: bytes) -> None:
    """Atomically replace the file `path` with `content`, which is flushed to disk first."""
    with stage_output(path) as staged_path:
        _write_and_fsync(staged_path, content)


def write_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` (content by name) to `directory`, and keep any other files in it.

    A new directory appears complete. In an existing one, all of `files` are flushed to disk and then renamed in order,
    so a file that refers to the others must come last.
    """
    with ExitStack() as renames:
        if not directory.is_dir():
            directory = renames.enter_context(stage_output(directory))
        for name in reversed(list(files)):  # the stack unwinds in reverse order
            _write_and_fsync(renames.enter_context(stage_output(directory / name)), files[name])


def _write_and_fsync(path: Path, content: bytes) -> None:
    with path.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
