"""The neighbour table of a submanifold convolution.

Adding a slot's step to the sorted keys leaves them sorted, so each slot is one merge of two sorted lists.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.launch import Kernel, join, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import elements, size
from pointattn.kernels.cpu.vectors import LANES, full, load_first, store_first, where

_TASK_ROWS = 4096


class Search(NamedTuple):
    keys: Tensor
    rows: Tensor
    steps: Tensor  # (slots,)
    sources: Tensor


def sort_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """NumPy's vectorised sort is many times faster than a stable one. With its row in its low bits, no key ties."""
    bits = len(keys).bit_length()
    if int(keys.max()) >> (63 - bits):
        return keys.sort(stable=True)
    tagged = torch.arange(len(keys), device="cpu").add_(keys, alpha=1 << bits)
    tagged.numpy().sort()
    return tagged >> bits, tagged & ((1 << bits) - 1)


def find_neighbors(keys: Tensor, rows: Tensor, steps: Tensor, sources: Tensor, order: Tensor) -> None:
    order.copy_(rows)
    _search(Search(keys, order, steps.flatten(), sources), 3 * sources.numel(), sources)


@inline
def _count_smaller(keys: Pointer, count: int, key: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@Kernel
def _search(call: Search) -> None:
    """The lanes hold the keys that 16 rows want, and each key in their range is compared with all of them at once."""
    worker, count, slots = join(call), size(call.keys, 0), size(call.steps, 0)
    keys, rows = elements(call.keys, np.int64), elements(call.rows, np.int32)
    for task in tasks(worker, (count + _TASK_ROWS - 1) // _TASK_ROWS * slots):
        slot, begin = task % slots, task // slots * _TASK_ROWS
        step, end = elements(call.steps, np.int64)[slot], min(begin + _TASK_ROWS, count)
        sources = elements(call.sources, np.int32) + slot * count
        candidate = _count_smaller(keys, count, keys[begin] + step)
        for column in range(begin, end, LANES):
            wanted, last = load_first(keys, column, end - column) + step, keys[min(column + LANES, end) - 1] + step
            found, previous = full(-1, np.int32), -1
            if slot == slots // 2:
                found = load_first(rows, column, end - column)
            else:
                while candidate < count:
                    key = keys[candidate]
                    if key != previous:  # only the first row of a voxel is read
                        found = where(wanted == key, rows[candidate], found)
                    if key >= last:  # the next rows may want it too
                        break
                    previous, candidate = key, candidate + 1
            store_first(sources, column, end - column, found)
