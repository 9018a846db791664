"""The checkpoint: a small file that records how far the journal has advanced, and the newest switches.

It is overwritten in place, which needs no free disk space, and has a checksum that detects a partial write.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from beamtwin.osutil.atomic_write import write_file

CHECKPOINT_FILENAME = "checkpoint.json"
ALLOCATION_BYTES = 32 * 1024  # the file is padded to a multiple of this, so that the switches can grow in place


@dataclass(frozen=True)
class Checkpoint:
    """What the journal must contain, and the state that survives its loss."""

    entry_number: int = 0  # of the last entry that changed the agent's state; 0 if there is none
    entry_time: float = 0.0  # of that entry: distinguishes it from an entry with that number in another journal
    last_proposal_id: int = 0
    switches: Mapping[str, Any] | None = None  # the details of the newest SWITCH entry
    has_unsaved_switches: bool = False  # `switches` may be newer than the journal's
    loss_reason: str | None = None  # of a loss of state that is not journalled yet


def read_checkpoint(path: Path) -> Checkpoint:
    """Return the checkpoint at `path`. Raise `OSError` if it is unreadable, or `ValueError` if it is damaged."""
    if not (data := path.read_bytes()):
        raise ValueError("it is empty, as after a failed write")
    try:
        content = json.loads(data)
        if content["crc32"] != _compute_checksum(content["checkpoint"]):
            raise ValueError("the checksum does not match")
        return Checkpoint(**content["checkpoint"])
    except (TypeError, LookupError) as error:
        raise ValueError(f"not a checkpoint ({error!r})") from error


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` and flush it to disk, or raise `OSError`."""
    fields = asdict(checkpoint)
    content = json.dumps({"crc32": _compute_checksum(fields), "checkpoint": fields}).encode()
    content = content.ljust((len(content) // ALLOCATION_BYTES + 1) * ALLOCATION_BYTES)
    if not path.exists():
        write_file(path, content)
        return
    with path.open("r+b") as stream:
        stream.write(content)
        stream.truncate()
        os.fsync(stream.fileno())


def invalidate_checkpoint(path: Path) -> None:
    """Empty the file at `path` if possible, so that the next start counts as a loss of state. Needs no disk space."""
    with suppress(OSError), path.open("wb") as stream:
        os.fsync(stream.fileno())


def _compute_checksum(fields: object) -> int:
    return zlib.crc32(json.dumps(fields).encode())
