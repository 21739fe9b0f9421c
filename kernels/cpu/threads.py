"""Running one C function on several threads at once.

PyTorch's OpenMP workers spin for a while after each of its operations, so a pool of our own would fight them for the
cores. The kernels therefore run on those very workers.
"""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from pointattn.torch_internals import find_openmp_symbol

_FORKED_WITHOUT_EXEC = 0x40  # one of a Linux process's flags


def _was_forked() -> bool:
    """Whether this process was forked before it imported this module."""
    status = Path("/proc/self/stat")
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


# OpenMP's workers do not survive a fork, and a child that waited for them would hang.
_is_forked = _was_forked()


def _note_fork() -> None:
    global _is_forked
    _is_forked = True
    _openmp_parallel.cache_clear()
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _openmp_parallel() -> Any:
    """The entry point of GCC's OpenMP runtime, which LLVM's and Intel's have too, except on Windows."""
    function = None if _is_forked else find_openmp_symbol("GOMP_parallel")
    if function:
        function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return function


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="pointattn")


def available() -> int:
    """How many threads a kernel may use."""
    return torch.get_num_threads()


def describe() -> str:
    count = available()
    return "1 thread" if count == 1 else f"{count} threads of {'OpenMP' if _openmp_parallel() else 'Python'}"


def run(function: Any, argument: int, threads: int) -> None:
    """Calls a ctypes function on at least one thread, and on `threads` or more if they can be had."""
    if threads == 1:
        function(argument)
    elif parallel := _openmp_parallel():
        parallel(function, argument, available(), 0)  # a smaller team would make OpenMP end its spare workers
    else:
        others = [_pool().submit(function, argument) for _ in range(threads - 1)]
        try:
            function(argument)
        finally:  # after Ctrl-C too, since the others still write to the caller's tensors
            for other in others:
                other.result()
