"""Atomic writes leave either the previous output or the complete new one, and no temporary files."""

import os

import pytest

from beamtwin.osutil.atomic_write import stage_output, write_directory, write_file


def read_tree(directory):
    """Return the content of each file under `directory`, and None for each subdirectory, by relative path."""
    return {
        str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None for path in directory.rglob("*")
    }


def test_write_file_creates_parents_and_replaces_content(tmp_path):
    write_file(tmp_path / "new" / "file", b"old")
    write_file(tmp_path / "new" / "file", b"new")
    assert read_tree(tmp_path) == {"new": None, "new/file": b"new"}


def test_stage_output_keeps_previous_file_after_error(tmp_path):
    def write_partially(path):
        with stage_output(path) as staged_path:
            staged_path.write_bytes(b"partial")
            raise KeyboardInterrupt

    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_partially(tmp_path / "file")
    assert read_tree(tmp_path) == {"file": b"old"}


def test_write_directory_keeps_other_files(tmp_path):
    write_directory(tmp_path / "model", {"notes": b"old", "manifest": b"old"})
    write_directory(tmp_path / "model", {"manifest": b"new"})
    assert read_tree(tmp_path) == {"model": None, "model/notes": b"old", "model/manifest": b"new"}


@pytest.mark.parametrize("directory_name", ["existing", "new"])
def test_write_directory_changes_nothing_if_last_flush_fails(tmp_path, monkeypatch, directory_name):
    flushed_descriptors = []

    def fail_second_fsync(descriptor):
        flushed_descriptors.append(descriptor)
        if len(flushed_descriptors) == 2:
            raise OSError("the disk is full")

    write_directory(tmp_path / "existing", {"tensors": b"old", "manifest": b"old"})
    expected = read_tree(tmp_path)
    monkeypatch.setattr(os, "fsync", fail_second_fsync)
    with pytest.raises(OSError, match="the disk is full"):
        write_directory(tmp_path / directory_name, {"tensors": b"new", "manifest": b"new"})
    assert read_tree(tmp_path) == expected


def test_write_directory_renames_in_order_until_failure(tmp_path):
    (tmp_path / "second").mkdir()
    with pytest.raises(IsADirectoryError):
        write_directory(tmp_path, {"first": b"new", "second": b"new", "third": b"new"})
    assert read_tree(tmp_path) == {"first": b"new", "second": None}
