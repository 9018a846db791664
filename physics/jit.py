"""Numba compilation decorators for the tracking kernels."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from numba import njit
from numba.core import config as numba_config

from beamtwin.osutil.cache_directory import create_private_cache_directory

# Allow reassociation and fused multiply-add, so that loops vectorise. Full fast-math would also assume that no value is
# NaN or infinite, which is false for lost particles.
_FAST_MATH_FLAGS = {"contract", "reassoc", "nsz"}

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SOURCE_FILES = sorted(
    [*_PACKAGE_DIRECTORY.glob("physics/**/*.py"), *_PACKAGE_DIRECTORY.glob("builtin/*/physics/*.py")]
)
SOURCE_FINGERPRINT = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCE_FILES)))
"""The CRC-32 of the source code of all trackers."""


def jit_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` with a disk cache, to run without the GIL.

    It may call `jit_inline` functions but no other kernel, which would round differently when loaded from the cache.
    """
    # numba keys its cache by this name, and would not otherwise detect an edited helper in another file.
    function.__qualname__ += f"_{SOURCE_FINGERPRINT:x}"
    kernel = njit(nogil=True, fastmath=_FAST_MATH_FLAGS, error_model="numpy")(function)
    if kernel is not function:  # NUMBA_DISABLE_JIT returns `function` itself
        _enable_caching(kernel)
    return cast(Function, kernel)


def _enable_caching(kernel: Any) -> None:
    """Cache `kernel` in numba's usual directories, or else in a temporary one, or else not at all."""
    try:
        kernel.enable_caching()
    except RuntimeError:  # NUMBA_CACHE_DIR, the installation and the home directory are all unwritable
        with suppress(OSError, RuntimeError):
            vars(numba_config)["CACHE_DIR"] = str(create_private_cache_directory("numba"))
            kernel.enable_caching()


def jit_inline[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` for inlining into the kernels that call it."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # never called from Python
    return cast(Function, njit(forceinline=True, fastmath=_FAST_MATH_FLAGS, error_model="numpy", **options)(function))
