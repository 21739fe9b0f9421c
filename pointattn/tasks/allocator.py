"""Keeps the C library from returning memory to the system after every step of a network."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# From glibc's malloc.h. Left alone, it raises its two thresholds up to these sizes as a program frees large blocks.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USUAL_TRIM, _USUAL_MMAP = 2**26, 2**25
_KEPT = 2**30


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Within the block, the process keeps up to 1 GiB of freed memory for its next tensors.

    PyTorch has no caching allocator on a CPU. Without this, each step takes thousands of page faults to get back the
    memory that the step before it gave up. It does nothing where the C library is not glibc.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _USUAL_TRIM)
        libc.malloc_trim(0)
