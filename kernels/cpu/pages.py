"""Huge pages for large results.

The system maps fresh memory one page at a time, as it is first written. With pages of 4 kB that can take longer than
the kernel that writes them. NumPy asks for huge pages for the same reason, and from the same size on.
"""

import ctypes
import mmap
import sys

from torch import Tensor

_LEAST_BYTES = 1 << 22

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(*fresh: Tensor | None) -> None:
    """A hint for contiguous tensors that have not been written yet. The system may ignore it."""
    if sys.platform == "linux":
        for tensor in fresh:
            if tensor is not None and tensor.nbytes >= _LEAST_BYTES:
                skipped = -tensor.data_ptr() % mmap.PAGESIZE
                whole_pages = (tensor.nbytes - skipped) & -mmap.PAGESIZE
                _madvise(tensor.data_ptr() + skipped, whole_pages, mmap.MADV_HUGEPAGE)
