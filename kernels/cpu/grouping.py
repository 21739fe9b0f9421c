"""Reductions over neighbours. Lanes run over channels, and every index is checked as it is read."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu import threads
from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.features import adjacent, read_channels, write_channels
from pointattn.kernels.cpu.launch import BAD_INDEX, Kernel, Worker, fail, join, take, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import BFLOAT16, FLOAT32, INT64, UINT8, dtype_of, elements, is_given, size, stride
from pointattn.kernels.cpu.vectors import (
    LANES,
    Vector,
    fma,
    full,
    load,
    load_first,
    mask_bits,
    maximum,
    padded,
    resize,
    store,
    store_first,
    where,
)

_TASK_QUERIES = 64


class Call(NamedTuple):
    source: Tensor  # the features, or the gradient of the groups
    index: Tensor
    weight: Tensor | None  # for a sum
    winners: Tensor | None  # for a maximum that needs a gradient; contiguous
    out: Tensor  # contiguous
    width: int = 0  # for the gradient: the channels of one task


def neighbor_max(features: Tensor, index: Tensor, out: Tensor, winners: Tensor | None) -> None:
    _reduce(Call(adjacent(features), index, None, winners, out), index.numel() * (2 + out.shape[2] // 8))


def neighbor_sum(features: Tensor, index: Tensor, weight: Tensor, out: Tensor) -> None:
    _reduce(Call(adjacent(features), index, weight.float(), None, out), index.numel() * (2 + out.shape[2] // 8))


def neighbor_spread(grad: Tensor, index: Tensor, winners: Tensor | None, weight: Tensor | None, out: Tensor) -> None:
    winners, weight = None if winners is None else winners.contiguous(), None if weight is None else weight.float()
    # No two threads add to the same sum, so they share out channels where clouds are too few.
    parts = -(-threads.available() // len(out))
    width = LANES * -(-out.shape[2] // (LANES * parts))
    _spread(Call(adjacent(grad), index, weight, winners, out, width), grad.numel() + out.numel() // 4)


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
    # Within each branch the compiler knows the dtype and the count, and leaves their tests out of the loop.
    if count < LANES:
        largest, winners, total = _largest_number(features, offsets, slots, present, channel, count)
    elif dtype_of(features) == FLOAT32:  # noqa: SIM114
        largest, winners, total = _largest_number(features, offsets, slots, present, channel, LANES)
    elif dtype_of(features) == BFLOAT16:
        largest, winners, total = _largest_number(features, offsets, slots, present, channel, LANES)
    else:
        largest, winners, total = _largest_number(features, offsets, slots, present, channel, LANES)
    if mask_bits(total != total):  # a sum is the cheapest way to notice a NaN
        for member in range(present - 1, -1, -1):
            x = read_channels(features, offsets[member] + channel, count)
            winners, largest = where(x != x, slots[member], winners), where(x != x, x, largest)
    return largest, winners


@inline
def _largest_number(
    features: Tensor, offsets: Pointer, slots: Pointer, present: int, channel: int, count: int
) -> tuple[Vector, Vector, Vector]:
    """Like `_largest`, but it passes over NaN. It also returns the sums."""
    largest, winners, total = full(-np.inf, np.float32), full(slots[0], np.int32), full(0, np.float32)
    for member in range(present):
        x = read_channels(features, offsets[member] + channel, count)
        winners, largest, total = where(x > largest, slots[member], winners), maximum(x, largest), total + x
    return largest, winners, total


@Kernel
def _spread(call: Call) -> None:
    """Each task takes some channels of one cloud. It adds in `out` itself if that is float32, or else in scratch."""
    worker, grad, index, out = join(call), call.source, call.index, call.out
    points, k, channels, is_in_place = size(out, 1), size(index, 2), size(out, 2), dtype_of(out) == FLOAT32
    scratch = take(worker, 0 if is_in_place else points * call.width, np.float32)
    offsets, shares = take(worker, k, np.int64), take(worker, call.width, np.float32)
    slots = take(worker, call.width, np.int32)
    parts = (channels + call.width - 1) // call.width
    for task in tasks(worker, size(grad, 0) * parts):
        cloud, first = task // parts, task % parts * call.width
        width, target = min(call.width, channels - first), _offset(out, cloud, 0) + first
        sums, pitch = (elements(out, np.float32) + target, channels) if is_in_place else (scratch, padded(width))
        for point in range(points):
            for channel in range(0, width, LANES):
                store_first(sums, point * pitch + channel, width - channel, 0)
        for query in range(size(grad, 1)):
            for slot in range(k):
                offsets[slot] = pitch * _neighbor(worker, index, _offset(index, cloud, query), slot, points)
            for channel in range(0, width, LANES):
                store(shares, channel, read_channels(grad, _offset(grad, cloud, query) + first + channel, width - channel))
            if is_given(call.weight):
                for slot in range(k):
                    if offsets[slot] >= 0:
                        _add_scaled(sums + offsets[slot], shares, width, _weight(call.weight, cloud, query, slot))
            elif _read_winners(call.winners, _offset(call.winners, cloud, query) + first, width, k, slots):
                for channel in range(width):
                    offset = offsets[slots[channel]]
                    if offset >= 0:
                        sums[offset + channel] += shares[channel]
            else:
                fail(worker, BAD_INDEX)
        for point in range(0 if is_in_place else points):
            for channel in range(0, width, LANES):
                total = load(sums, point * pitch + channel)
                write_channels(out, target + point * channels + channel, width - channel, total)


@inline
def _add_scaled(sums: Pointer, shares: Pointer, width: int, weight: float) -> None:
    for channel in range(0, width, LANES):
        total = fma(load(shares, channel), weight, load_first(sums, channel, width - channel))
        store_first(sums, channel, width - channel, total)


@inline
def _read_winners(winners: Tensor, offset: int, width: int, k: int, slots: Pointer) -> bool:
    """Copies them to `slots`, and returns whether they all lie in a group."""
    wrong = 0
    for channel in range(0, width, LANES):
        if dtype_of(winners) == UINT8:
            some = resize(load_first(elements(winners, np.uint8), offset + channel, width - channel), np.int32)
        else:
            some = load_first(elements(winners, np.int32), offset + channel, width - channel)
        store(slots, channel, some)
        wrong |= mask_bits((some < 0) | (some >= k))
    return wrong == 0
