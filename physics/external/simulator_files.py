"""The command and input files of an external simulator, and their fingerprint."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path

from beamtwin.config.errors import BeamtwinError
from beamtwin.config.schema import TrackerChoice

from .function_server import ENTRY_POINT_GROUP, INPUTS_FILE, OUTPUTS_FILE

# Limits on the files that are copied for each run.
MAX_TOTAL_BYTES = 100_000_000
MAX_FILE_COUNT = 10_000


@dataclass(frozen=True)
class SimulatorFiles:
    """A simulator's command, and the files that are copied into the scratch directory of each run."""

    command: tuple[str, ...]  # as run in the scratch directory; empty for an entry point
    files: Mapping[str, tuple[bytes, int]]  # (content, mode), keyed by path relative to the scratch directory

    @classmethod
    def from_config(cls, tracker_config: TrackerChoice, directory: Path) -> SimulatorFiles:
        """Read the files that `tracker_config` lists, and those in `directory` that its command's arguments name.

        Files outside `directory` are not copied, and are passed by absolute path.
        """
        command = list(tracker_config.command)
        relative_paths = list(tracker_config.files)
        for index, argument in enumerate(command):
            is_on_path = index == 0 and "/" not in argument and shutil.which(argument)
            if is_on_path or argument in (INPUTS_FILE, OUTPUTS_FILE) or not _is_file(directory / argument):
                continue
            if _is_inside_directory(argument) and (directory / argument).resolve().is_relative_to(directory.resolve()):
                relative_paths.append(Path(argument))
                command[index] = f"./{argument}" if index == 0 and "/" not in argument else argument
            else:
                command[index] = str(directory / argument)
        if command:
            _check_program(command[0], directory)
        files: dict[str, tuple[bytes, int]] = {}
        total_bytes = 0
        for file in (file for name in relative_paths for file in _walk_files(directory, name)):
            total_bytes += file.stat().st_size
            if total_bytes > MAX_TOTAL_BYTES or len(files) >= MAX_FILE_COUNT:
                raise BeamtwinError(
                    f"{file}: each run gets a copy of at most {MAX_FILE_COUNT:,} files and {MAX_TOTAL_BYTES:,} bytes; "
                    "give the simulator the absolute path of larger data"
                )
            files[str(file.relative_to(directory))] = file.read_bytes(), file.stat().st_mode & 0o777 | 0o600
        files.pop(OUTPUTS_FILE, None)  # a stale one from a manual run would be read as each run's result
        return cls(tuple(command), files)

    def copy_to(self, directory: Path) -> None:
        """Write the files into `directory` with their modes."""
        for name, (content, mode) in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
            (directory / name).chmod(mode)

    def compute_fingerprint(self, tracker_config: TrackerChoice) -> str:
        """Return a hash of the command, its program and its files, or of the entry point's package."""
        identity = tracker_config.name, self.command, tracker_config.threads, sorted(self.files)
        digest = hashlib.sha256(repr(identity).encode())
        for name in sorted(self.files):
            digest.update(hashlib.sha256(self.files[name][0]).digest())
        for file in self._find_external_files() if self.command else ():
            digest.update(_hash_file(file))
        return digest.hexdigest() + (compute_package_fingerprint(tracker_config.name) if tracker_config.name else "")

    def _find_external_files(self) -> Iterator[Path]:
        program, *arguments = self.command
        paths = map(Path, [program if "/" in program else shutil.which(program) or "", *arguments])
        return (path for path in paths if path.is_absolute() and _is_file(path) and os.access(path, os.R_OK))


def compute_package_fingerprint(name: str) -> str:
    """Return a hash of the package that provides the entry point `name`, without importing it."""
    from importlib.metadata import entry_points

    digest = hashlib.sha256()
    for entry in tuple(entry_points(group=ENTRY_POINT_GROUP, name=name))[:1]:
        digest.update(f"{entry.value} {entry.dist and entry.dist.version}".encode())
        if spec := find_spec(entry.module.partition(".")[0]):
            directories = map(Path, spec.submodule_search_locations or ())
            files = {Path(spec.origin or ""), *(file for directory in directories for file in directory.rglob("*"))}
            for file in sorted(files):
                if file.suffix in all_suffixes() and file.suffix != ".pyc" and file.is_file():
                    digest.update(_hash_file(file))
    return digest.hexdigest()


def _hash_file(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  # Path.is_file raises for an argument that exceeds the name limit


def _is_inside_directory(name: str | Path) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _check_program(program: str, directory: Path) -> None:
    if "/" in program and _is_file(directory / program):
        if not os.access(directory / program, os.X_OK):
            raise BeamtwinError(f"{program} is not executable; use chmod +x, or put its interpreter first")
    elif "/" in program or not shutil.which(program):
        raise BeamtwinError(f"there is no program '{program}' on the PATH or in the config's directory")


def _walk_files(directory: Path, name: Path) -> Iterator[Path]:
    if not _is_inside_directory(name) or not name.parts or not (directory / name).exists():
        raise BeamtwinError(f"files: '{name}' is not a file or directory inside the config's directory")
    if (directory / name).is_file():
        yield directory / name
    for parent, _, files in os.walk(directory / name, followlinks=True):
        if Path(parent).name != "__pycache__":
            yield from (Path(parent, file) for file in files)
