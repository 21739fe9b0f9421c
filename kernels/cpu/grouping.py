"""Reductions over neighbours. Lanes run over channels, and every index is checked as it is read."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.features import adjacent, read_channels, write_channels
from pointattn.kernels.cpu.launch import BAD_INDEX, Kernel, Worker, fail, join, take, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import INT64, UINT8, dtype_of, elements, is_given, size, stride
from pointattn.kernels.cpu.vectors import (
    LANES,
    Vector,
    fma,
    full,
    load,
    load_first,
    mask_bits,
    maximum,
    resize,
    store,
    store_first,
    where,
)

_TASK_QUERIES = 64
# The backward pass gives each task this many channels of one cloud, so that no two threads add to the same sum.
_TASK_CHANNELS = 2 * LANES


class Call(NamedTuple):
    source: Tensor  # the features, or the gradient of the groups
    index: Tensor
    weight: Tensor | None  # for a sum
    winners: Tensor | None  # for a maximum that needs a gradient; contiguous
    out: Tensor  # contiguous


def neighbor_max(features: Tensor, index: Tensor, out: Tensor, winners: Tensor | None) -> None:
    _reduce(Call(adjacent(features), index, None, winners, out), index.numel() * (2 + out.shape[2] // 8))


def neighbor_sum(features: Tensor, index: Tensor, weight: Tensor, out: Tensor) -> None:
    _reduce(Call(adjacent(features), index, weight.float(), None, out), index.numel() * (2 + out.shape[2] // 8))


def neighbor_spread(grad: Tensor, index: Tensor, winners: Tensor | None, weight: Tensor | None, out: Tensor) -> None:
    winners, weight = None if winners is None else winners.contiguous(), None if weight is None else weight.float()
    _spread(Call(adjacent(grad), index, weight, winners, out), grad.numel() + out.numel() // 4)


@inline
def _offset(tensor: Tensor, cloud: int, row: int) -> int:
    return cloud * stride(tensor, 0) + row * stride(tensor, 1)


@inline
def _neighbor(worker: Worker, index: Tensor, group: int, slot: int, points: int) -> int:
    """The point in a slot of the group that starts at an offset, or -1. An index out of range fails the launch."""
    at = group + slot * stride(index, 2)
    point = elements(index, np.int64)[at] if dtype_of(index) == INT64 else elements(index, np.int32)[at]
    if -1 <= point < points:
        return point
    fail(worker, BAD_INDEX)
    return -1


@inline
def _weight(weight: Tensor, cloud: int, query: int, slot: int) -> float:
    return elements(weight, np.float32)[_offset(weight, cloud, query) + slot * stride(weight, 2)]


@Kernel
def _reduce(call: Call) -> None:
    worker, features, index = join(call), call.source, call.index
    queries, k, channels = size(index, 1), size(index, 2), size(features, 2)
    offsets, slots, weights = take(worker, k, np.int64), take(worker, k, np.int32), take(worker, k, np.float32)
    parts = (queries + _TASK_QUERIES - 1) // _TASK_QUERIES
    for task in tasks(worker, size(index, 0) * parts):
        cloud, first = task // parts, task % parts * _TASK_QUERIES
        for query in range(first, min(first + _TASK_QUERIES, queries)):
            present = 0
            for slot in range(k):
                point = _neighbor(worker, index, _offset(index, cloud, query), slot, size(features, 1))
                offsets[present], slots[present] = _offset(features, cloud, point), slot
                if is_given(call.weight):
                    weights[present] = _weight(call.weight, cloud, query, slot)
                present += point >= 0
            for channel in range(0, channels, LANES):
                at, count = (cloud * queries + query) * channels + channel, channels - channel
                result, winners = full(0, np.float32), full(0, np.int32)
                if is_given(call.weight):
                    for member in range(present):
                        result = fma(read_channels(features, offsets[member] + channel, count), weights[member], result)
                elif present:
                    result, winners = _largest(features, offsets, slots, present, channel, count)
                write_channels(call.out, at, count, result)
                if dtype_of(call.winners) == UINT8:
                    store_first(elements(call.winners, np.uint8), at, count, resize(winners, np.uint8))
                elif is_given(call.winners):
                    store_first(elements(call.winners, np.int32), at, count, winners)


@inline
def _largest(
    features: Tensor, offsets: Pointer, slots: Pointer, present: int, channel: int, count: int
) -> tuple[Vector, Vector]:
    """The maxima of a group, and the first slot that holds each. A NaN wins."""
    largest, winners, total = full(-np.inf, np.float32), full(slots[0], np.int32), full(0, np.float32)
    for member in range(present):
        x = read_channels(features, offsets[member] + channel, count)
        winners, largest, total = where(x > largest, slots[member], winners), maximum(x, largest), total + x
    if mask_bits(total != total):  # a sum is the cheapest way to notice a NaN
        for member in range(present - 1, -1, -1):
            x = read_channels(features, offsets[member] + channel, count)
            winners, largest = where(x != x, slots[member], winners), where(x != x, x, largest)
    return largest, winners


@Kernel
def _spread(call: Call) -> None:
    worker, grad, index = join(call), call.source, call.index
    points, k, channels = size(call.out, 1), size(index, 2), size(grad, 2)
    # The sums of point p are row p + 1. Row 0 takes what goes to missing neighbours.
    sums = take(worker, (points + 1) * _TASK_CHANNELS, np.float32)
    rows, shares = take(worker, k, np.int64), take(worker, LANES, np.float32)
    slots = take(worker, LANES, np.int32)
    parts = (channels + _TASK_CHANNELS - 1) // _TASK_CHANNELS
    for task in tasks(worker, size(grad, 0) * parts):
        cloud, first = task // parts, task % parts * _TASK_CHANNELS
        width = min(_TASK_CHANNELS, channels - first)
        for at in range(0, (points + 1) * _TASK_CHANNELS, LANES):
            store(sums, at, 0)
        for query in range(size(grad, 1)):
            for slot in range(k):
                rows[slot] = (_neighbor(worker, index, _offset(index, cloud, query), slot, points) + 1) * _TASK_CHANNELS
            for channel in range(0, width, LANES):
                count, own = min(LANES, width - channel), sums + channel
                share = read_channels(grad, _offset(grad, cloud, query) + first + channel, count)
                if is_given(call.weight):
                    for slot in range(k):
                        weight = _weight(call.weight, cloud, query, slot)
                        store(own, rows[slot], fma(share, weight, load(own, rows[slot])))
                    continue
                winners = _read_winners(call.winners, _offset(call.winners, cloud, query) + first + channel, count)
                if mask_bits((winners < 0) | (winners >= k)):
                    fail(worker, BAD_INDEX)
                    continue
                store(shares, 0, share)
                store(slots, 0, winners)
                for lane in range(LANES):
                    own[rows[slots[lane]] + lane] += shares[lane]
        for point in range(points):
            for channel in range(0, width, LANES):
                total = load(sums, (point + 1) * _TASK_CHANNELS + channel)
                write_channels(call.out, _offset(call.out, cloud, point) + first + channel, width - channel, total)


@inline
def _read_winners(winners: Tensor, offset: int, count: int) -> Vector:
    if dtype_of(winners) == UINT8:
        return resize(load_first(elements(winners, np.uint8), offset, count), np.int32)
    return load_first(elements(winners, np.int32), offset, count)
