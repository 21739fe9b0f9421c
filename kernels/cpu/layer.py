"""A whole layer of a trained network in one pass over its rows: the product, the sums around it, and the ReLU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.launch import BAD_INDEX, Kernel, Worker, fail, join, take, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import product
from pointattn.kernels.cpu.records import elements, is_given, size, stride
from pointattn.kernels.cpu.vectors import LANES, fma, full, load, load_first, maximum, store, store_first

_TASK_ROWS = 48


class Weights(NamedTuple):
    """float32 and contiguous. The last axis of each is padded to whole vectors."""

    matrix: Tensor  # (inputs, outputs): the rows for x, and then those for `more`
    shift: Tensor
    scale: Tensor  # of the maximum over the neighbours


class Call(NamedTuple):
    weights: Weights
    x: Tensor  # (rows, channels), with any strides
    more: Tensor | None  # further channels, likewise
    added: Tensor | None  # like out
    pooled: Tensor | None  # (rows, padded outputs)
    neighbors: Tensor | None  # (clouds, points, k), contiguous, with no empty slot
    is_rectified: bool
    out: Tensor  # (rows, outputs), contiguous


def layer(call: Call) -> None:
    """`out = relu([x, more] @ matrix + shift + added + scale * max(pooled[neighbors]))`, without what is None."""
    rows, (inputs, width) = call.out.shape[0], call.weights.matrix.shape
    given = [call.x] if call.more is None else [call.x, call.more]
    floats = [each for each in (*given, call.added, call.pooled, call.out) if each is not None]
    assert all(each.shape[0] == rows and each.dtype == torch.float32 for each in floats)
    assert sum(each.shape[1] for each in given) == inputs
    _layer(call, rows * inputs * width // LANES, call.out)


@Kernel
def _layer(call: Call) -> None:
    worker, rows, channels, width = join(call), size(call.out, 0), size(call.out, 1), size(call.weights.matrix, 1)
    sums, offsets = take(worker, _TASK_ROWS * width, np.float32), take(worker, size(call.neighbors, 2), np.int64)
    matrix, shift = elements(call.weights.matrix, np.float32), elements(call.weights.shift, np.float32)
    for task in tasks(worker, (rows + _TASK_ROWS - 1) // _TASK_ROWS):
        first = task * _TASK_ROWS
        count = min(_TASK_ROWS, rows - first)
        _multiply(sums, call.x, first, count, matrix, width, False)
        if is_given(call.more):
            _multiply(sums, call.more, first, count, matrix + size(call.x, 1) * width, width, True)
        for row in range(first, first + count):
            own = sums + (row - first) * width
            if is_given(call.neighbors):
                _add_maximum(worker, call, row, offsets, own)
            for channel in range(0, channels, LANES):
                at, total = row * channels + channel, load(own, channel) + load(shift, channel)
                if is_given(call.added):
                    total += load_first(elements(call.added, np.float32), at, channels - channel)
                if call.is_rectified:
                    total = maximum(full(0, np.float32), total)
                store_first(elements(call.out, np.float32), at, channels - channel, total)


@inline
def _multiply(sums: Pointer, x: Tensor, first: int, count: int, matrix: Pointer, width: int, adds: bool) -> None:
    start = elements(x, np.float32) + first * stride(x, 0)
    product(sums, width, start, stride(x, 0), stride(x, 1), matrix, width, count, width, size(x, 1), adds)


@inline
def _add_maximum(worker: Worker, call: Call, row: int, offsets: Pointer, sums: Pointer) -> None:
    points, k, width = size(call.neighbors, 1), size(call.neighbors, 2), size(call.pooled, 1)
    index, pooled = elements(call.neighbors, np.int64) + row * k, elements(call.pooled, np.float32)
    start = row // points * points
    for slot in range(k):
        other = index[slot]
        if not 0 <= other < points:
            fail(worker, BAD_INDEX)
            other = 0
        offsets[slot] = (start + other) * width
    for channel in range(0, width, LANES):
        largest = full(-np.inf, np.float32)
        for slot in range(k):
            largest = maximum(largest, load(pooled, offsets[slot] + channel))
        scale = load(elements(call.weights.scale, np.float32), channel)
        store(sums, channel, fma(largest, scale, load(sums, channel)))
