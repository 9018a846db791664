"""Access a copy of a directory as a user who may only read it."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

NOBODY_UID = 65534


@contextmanager
def open_read_only_copy(source_directory):
    """Yield a copy of `source_directory` that this process cannot write, even if it runs as root."""
    original_uid = os.geteuid()
    with tempfile.TemporaryDirectory() as parent_directory:  # only its owner may enter pytest's directory
        directory = shutil.copytree(source_directory, Path(parent_directory, "copy"))
        for path in (directory.parent, directory, *directory.rglob("*")):
            path.chmod(0o555)
        os.seteuid(original_uid or NOBODY_UID)
        try:
            assert not os.access(directory, os.W_OK, effective_ids=True)
            yield directory
        finally:
            os.seteuid(original_uid)
