"""A cache directory for a user whose installation and home directory are read-only."""

import os
import stat
import tempfile
from pathlib import Path


def create_private_cache_directory(name: str) -> Path:
    """Return this user's directory for the cache `name` in the temporary directory, creating it if it is absent.

    A cache may hold executable code, so raise `OSError` if another user could have written to the directory.
    """
    directory = Path(tempfile.gettempdir(), f"beamtwin-{name}-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{directory} is not a directory that only this user can write")
    return directory
