"""Kernels compile if numba's usual cache directories are unwritable."""

import os
import runpy
import tempfile

import pytest
from numba.core import config as numba_config

SOURCE = """
from beamtwin.physics.jit import jit_kernel

@jit_kernel
def add_one(value):
    return value + 1
"""


@pytest.mark.parametrize("is_directory_private", [True, False])
def test_kernel_compiles_without_writable_installation_or_home(tmp_path, monkeypatch, is_directory_private):
    (tmp_path / "kernels.py").write_text(SOURCE)
    (tmp_path / "__pycache__").touch()  # a file in place of each directory also blocks root
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__"))
    monkeypatch.setattr(numba_config, "CACHE_DIR", "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache_directory = tmp_path / f"beamtwin-numba-{os.getuid()}"
    if not is_directory_private:
        cache_directory.mkdir()
        cache_directory.chmod(0o777)
    assert runpy.run_path(str(tmp_path / "kernels.py"), run_name=__name__)["add_one"](1) == 2
    assert any(cache_directory.rglob("*.nbi")) == is_directory_private
