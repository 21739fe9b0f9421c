"""Reductions over neighbours. Lanes run over channels, and every index is checked as it is read."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu import threads
from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.features import adjacent, read_channels, write_channels
from pointattn.kernels.cpu.launch import BAD_INDEX, Kernel, Worker, fail, join, take, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import BFLOAT16, FLOAT32, INT32, INT64, dtype_of, elements, is_given, size, stride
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
    winners: Tensor | None  # for a maximum that needs a gradient
    out: Tensor  # contiguous, as the winners of the forward pass are
    width: int = 0  # for the gradient: the channels of one task


def neighbor_max(features: Tensor, index: Tensor, out: Tensor, winners: Tensor | None) -> None:
    work = index.numel() * (2 + out.shape[2] // 8)
    _maximize(Call(adjacent(features), adjacent(index), None, winners, out), work, out, winners)


def neighbor_sum(features: Tensor, index: Tensor, weight: Tensor, out: Tensor) -> None:
    work = index.numel() * (4 + out.shape[2] // 8)
    _sum(Call(adjacent(features), adjacent(index), adjacent(weight.float()), None, out), work, out)


def neighbor_spread(grad: Tensor, index: Tensor, winners: Tensor | None, weight: Tensor | None, out: Tensor) -> None:
    winners = None if winners is None else adjacent(winners)
    weight = None if weight is None else adjacent(weight.float())
    # No two threads add to the same sum, so they share out the channels where there are too few clouds.
    parts = -(-threads.available() // out.shape[0])
    width = LANES * -(-out.shape[2] // (LANES * parts))
    _spread(Call(adjacent(grad), adjacent(index), weight, winners, out, width), grad.numel() + out.numel() // 4, out)


class Group(NamedTuple):
    """The neighbours of one query."""

    cloud: int
    query: int
    points: Pointer  # by slot, and -1 where one is missing
    slots: int  # up to the last that is present


@inline
def _offset(tensor: Tensor, cloud: int, row: int) -> int:
    return cloud * stride(tensor, 0) + row * stride(tensor, 1)


@inline
def _copy_integers(worker: Worker, source: Tensor, offset: int, count: int, low: int, end: int, to: Pointer) -> bool:
    """Copies a row of indices or winners. Unless they all lie in `range(low, end)`, it fails the launch."""
    wrong = 0
    for at in range(0, count, LANES):
        if dtype_of(source) == INT64:
            numbers = load_first(elements(source, np.int64), offset + at, count - at)
        elif dtype_of(source) == INT32:
            numbers = resize(load_first(elements(source, np.int32), offset + at, count - at), np.int64)
        else:
            numbers = resize(load_first(elements(source, np.uint8), offset + at, count - at), np.int64)
        store(to, at, numbers)
        wrong |= mask_bits((numbers < low) | (numbers >= end))
    if wrong:
        fail(worker, BAD_INDEX)
    return wrong == 0


@inline
def _read_group(worker: Worker, index: Tensor, cloud: int, query: int, end: int, points: Pointer) -> Group:
    """A group with an index out of range comes back empty."""
    slots = size(index, 2)
    if not _copy_integers(worker, index, _offset(index, cloud, query), slots, -1, end, points):
        slots = 0
    while slots and points[slots - 1] < 0:
        slots -= 1
    return Group(cloud, query, points, slots)


@inline
def _weight(weight: Tensor, group: Group, slot: int) -> float:
    return elements(weight, np.float32)[_offset(weight, group.cloud, group.query) + slot]


@inline
def _count_tasks(index: Tensor) -> int:
    return size(index, 0) * ((size(index, 1) + _TASK_QUERIES - 1) // _TASK_QUERIES)


@inline
def _queries_of(index: Tensor, task: int) -> tuple[int, range]:
    """The cloud of a task of the forward pass, and its queries."""
    cloud, part = divmod(task, _count_tasks(index) // size(index, 0))
    return cloud, range(part * _TASK_QUERIES, min((part + 1) * _TASK_QUERIES, size(index, 1)))


@Kernel
def _sum(call: Call) -> None:
    worker, features, channels = join(call), call.source, size(call.out, 2)
    points = take(worker, padded(size(call.index, 2)), np.int64)
    for task in tasks(worker, _count_tasks(call.index)):
        cloud, queries = _queries_of(call.index, task)
        for query in queries:
            group = _read_group(worker, call.index, cloud, query, size(features, 1), points)
            for channel in range(0, channels, LANES):
                total = full(0, np.float32)
                for slot in range(group.slots):
                    if points[slot] >= 0:
                        x = read_channels(
                            features, _offset(features, cloud, points[slot]) + channel, channels - channel
                        )
                        total = fma(x, _weight(call.weight, group, slot), total)
                write_channels(call.out, _offset(call.out, cloud, query) + channel, channels - channel, total)


@Kernel
def _maximize(call: Call) -> None:
    worker, features = join(call), call.source
    points = take(worker, padded(size(call.index, 2)), np.int64)
    offsets = take(worker, padded(size(call.index, 2)), np.int64)
    for task in tasks(worker, _count_tasks(call.index)):
        cloud, queries = _queries_of(call.index, task)
        for query in queries:
            group, first = _read_group(worker, call.index, cloud, query, size(features, 1), points), 0
            while first < group.slots and points[first] < 0:
                first += 1
            for slot in range(0, group.slots, LANES):  # a missing neighbour repeats the first, and so never wins
                present = where(load(points, slot) < 0, points[first], load(points, slot))
                store(offsets, slot, present * stride(features, 1) + cloud * stride(features, 0))
            row = _offset(call.out, cloud, query)
            if dtype_of(features) == FLOAT32:  # noqa: SIM114 (each copy is compiled without its tests of the dtype)
                _write_maxima(call, offsets, first, group.slots, row)
            elif dtype_of(features) == BFLOAT16:
                _write_maxima(call, offsets, first, group.slots, row)
            else:
                _write_maxima(call, offsets, first, group.slots, row)


@inline
def _write_maxima(call: Call, offsets: Pointer, first: int, end: int, row: int) -> None:
    """Of the features at `offsets[first:end]`. Two vectors at a time keep the processor busy.

    The comparisons pass over NaN. A sum is the cheapest way to notice one, and the last loop then starts again.
    """
    features, channels = call.source, size(call.out, 2)
    empty, done = (full(-np.inf if end else 0.0, np.float32), full(first, np.int32)), 0
    while done + 2 * LANES <= channels:
        low, high, total = empty, empty, full(0, np.float32)
        for slot in range(first, end):
            x = read_channels(features, offsets[slot] + done, LANES)
            y = read_channels(features, offsets[slot] + done + LANES, LANES)
            low, high, total = _compare(low, x, slot), _compare(high, y, slot), fma(x, y, total)
        if mask_bits(total != total):
            break
        _write_winners(call, row + done, LANES, low)
        _write_winners(call, row + done + LANES, LANES, high)
        done += 2 * LANES
    for channel in range(done, channels, LANES):
        (largest, winners), total = empty, full(0, np.float32)
        for slot in range(first, end):
            x = read_channels(features, offsets[slot] + channel, channels - channel)
            (largest, winners), total = _compare((largest, winners), x, slot), total + x
        for slot in range(end - 1 if mask_bits(total != total) else -1, first - 1, -1):
            x = read_channels(features, offsets[slot] + channel, channels - channel)
            largest, winners = where(x != x, x, largest), where(x != x, slot, winners)
        _write_winners(call, row + channel, channels - channel, (largest, winners))


@inline
def _compare(best: tuple[Vector, Vector], x: Vector, slot: int) -> tuple[Vector, Vector]:
    """The largest values and their slots, with one more slot."""
    return maximum(x, best[0]), where(x > best[0], slot, best[1])


@inline
def _write_winners(call: Call, offset: int, count: int, best: tuple[Vector, Vector]) -> None:
    write_channels(call.out, offset, count, best[0])
    if dtype_of(call.winners) == INT32:
        store_first(elements(call.winners, np.int32), offset, count, best[1])
    elif is_given(call.winners):
        store_first(elements(call.winners, np.uint8), offset, count, resize(best[1], np.uint8))


class Sums(NamedTuple):
    """The float32 sums of some channels of one cloud's points."""

    values: Pointer
    pitch: int  # the distance between points
    width: int


@Kernel
def _spread(call: Call) -> None:
    """Each task takes some channels of one cloud. It adds in `out` itself if that is float32, or else in scratch."""
    worker, grad, out = join(call), call.source, call.out
    rows, k, channels, is_in_place = size(out, 1), size(call.index, 2), size(out, 2), dtype_of(out) == FLOAT32
    scratch = take(worker, 0 if is_in_place else rows * call.width, np.float32)
    points, winners = take(worker, padded(k), np.int64), take(worker, call.width, np.int64)
    shares, parts = take(worker, call.width, np.float32), (channels + call.width - 1) // call.width
    for task in tasks(worker, size(grad, 0) * parts):
        cloud, first = task // parts, task % parts * call.width
        width, target = min(call.width, channels - first), _offset(out, cloud, 0) + first
        values, pitch = (elements(out, np.float32) + target, channels) if is_in_place else (scratch, call.width)
        sums = Sums(values, pitch, width)
        for row in range(rows):
            for channel in range(0, width, LANES):
                store_first(values, row * pitch + channel, width - channel, 0)
        for query in range(size(grad, 1)):
            group = _read_group(worker, call.index, cloud, query, rows, points)
            source, its_winners = _offset(grad, cloud, query) + first, _offset(call.winners, cloud, query) + first
            for channel in range(0, width, LANES):
                store(shares, channel, read_channels(grad, source + channel, width - channel))
            if is_given(call.weight):
                _add_weighted(sums, group, shares, call.weight)
            elif group.slots and _copy_integers(worker, call.winners, its_winners, width, 0, group.slots, winners):
                _add_to_winners(sums, group, shares, winners)
        for row in range(0 if is_in_place else rows):
            for channel in range(0, width, LANES):
                total = load(values, row * pitch + channel)
                write_channels(out, target + row * channels + channel, width - channel, total)


@inline
def _add_weighted(sums: Sums, group: Group, shares: Pointer, weight: Tensor) -> None:
    for slot in range(group.slots):
        if group.points[slot] >= 0:
            row, factor = sums.values + group.points[slot] * sums.pitch, _weight(weight, group, slot)
            for channel in range(0, sums.width, LANES):
                count = sums.width - channel
                store_first(row, channel, count, fma(load(shares, channel), factor, load_first(row, channel, count)))


@inline
def _add_to_winners(sums: Sums, group: Group, shares: Pointer, winners: Pointer) -> None:
    """It turns the group's points into offsets. A missing one never wins, and gets a harmless offset."""
    for slot in range(0, group.slots, LANES):
        store(group.points, slot, maximum(load(group.points, slot), 0) * sums.pitch)
    for channel in range(sums.width):
        sums.values[group.points[winners[channel]] + channel] += shares[channel]
