"""Submanifold convolution. Features are (rows, channels), and the weight is (out, slots, in).

A task takes a block of the table's columns. For each slot it lists the pairs of a row and its neighbour, which leaves
out every empty voxel, and multiplies them a few at a time, gathered into scratch that stays in the cache.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointattn.kernels.cpu import threads
from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.features import adjacent, prefetch_channels, read_channels, write_channels
from pointattn.kernels.cpu.launch import Kernel, await_turn, join, pass_turn, take, take_turns, tasks
from pointattn.kernels.cpu.neighbor_table import find_neighbors, sort_keys
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import SUM_RUN, add_product_at, product
from pointattn.kernels.cpu.records import FLOAT32, dtype_of, elements, is_given, size, stride
from pointattn.kernels.cpu.tiles import fill, floats, partial_sums, transpose
from pointattn.kernels.cpu.vectors import (
    LANES,
    lane_numbers,
    load,
    load_first,
    lowest_bit,
    mask_bits,
    padded,
    store,
    store_first,
)
from pointattn.neighbor_table import NeighborTable

__all__ = ["convolve", "find_neighbors", "input_gradient", "sort_keys", "weight_gradient"]

_TASK_ROWS = 1024  # each task copies its part of the weight, which takes as long as about ten pairs of each slot
_TASK_CHANNELS = 64
_PAIRS = 48  # in one product: a whole number of its blocks of 6 or 8 rows
# These fix the order in which the weight's gradient is summed, so they must not depend on the threads.
_SUMMED_ROWS = 4096
_SUMMED_CHANNELS = 128
_AHEAD = 16  # rows
_WORD = 64  # columns whose occupied slots are the bits of one integer


class Convolve(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    sources: Tensor  # (slots, rows)
    order: Tensor
    is_first: Tensor | None  # with these two, x is the gradient of an output, and `out` that of the input
    next_duplicate: Tensor | None
    out: Tensor
    task_rows: int


class WeightGradient(NamedTuple):
    x: Tensor
    grad: Tensor
    sources: Tensor  # (slots, rows)
    order: Tensor
    partial: Tensor | None  # see `partial_sums`
    out: Tensor


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, table: NeighborTable, out: Tensor) -> None:
    _launch(x, weight, None if bias is None else adjacent(bias), table, (None, None), out)


def input_gradient(grad: Tensor, weight: Tensor, table: NeighborTable, out: Tensor) -> None:
    """The table mirrors itself, so this is a convolution too, of each voxel's summed gradients."""
    _launch(grad, weight, None, table, (table.is_first.view(-1).view(torch.uint8), table.next_duplicate), out)


def weight_gradient(x: Tensor, grad: Tensor, table: NeighborTable, out: Tensor) -> None:
    partial = partial_sums(out, len(x) > _SUMMED_ROWS)
    call = WeightGradient(adjacent(x), adjacent(grad), table.sources.flatten(0, 2), table.order, partial, out)
    _weight_gradient(call, _work(x, out), out)


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, table: NeighborTable,
    duplicates: tuple[Tensor | None, Tensor | None], out: Tensor,
) -> None:  # fmt: skip
    rows, parts = len(x), -(-threads.available() // -(-out.shape[1] // _TASK_CHANNELS))
    blocks = parts * -(-rows // (_TASK_ROWS * parts))  # equal blocks, of which each thread gets as many
    sources, task_rows = table.sources.flatten(0, 2), -(-rows // blocks)
    call = Convolve(adjacent(x), adjacent(weight), bias, sources, table.order, *duplicates, out, task_rows)
    _convolve(call, _work(x, weight), out)


def _work(x: Tensor, weight: Tensor) -> int:
    """About a quarter of the slots of a surface are occupied."""
    return len(x) * (weight.shape[1] + weight.numel() // 128)


class Channels(NamedTuple):
    first: int
    count: int


@inline
def _count_parts(length: int, part: int) -> int:
    return (length + part - 1) // part


@inline
def _channels(number: int, part: int, width: int) -> Channels:
    return Channels(number * part, min(part, width - number * part))


@inline
def _pitch(width: int) -> int:
    """Of rows in scratch. An odd number of cache lines spreads them over all the sets of the L1 cache."""
    return padded(width) | LANES


@jit
def _list_pairs(
    table: Pointer, rows: Pointer, columns: int, count: int, sources: Pointer, targets: Pointer, is_local: bool
) -> int:
    """Lists the neighbours in some columns of one slot, and the rows that read them, or if `is_local` their columns.

    A number that is not one of the `count` rows is taken for an empty voxel, so no read goes out of bounds.
    """
    pairs = 0
    for first in range(0, columns, _WORD):
        word = 0
        for at in range(first, min(first + _WORD, columns), LANES):
            source, row = load_first(table, at, columns - at), load_first(rows, at, columns - at)
            is_pair = (source >= 0) & (source < count) & (row >= 0) & (row < count) & (lane_numbers() < columns - at)
            word |= mask_bits(is_pair) << (at - first)
        while word:
            column = first + lowest_bit(word)
            sources[pairs], targets[pairs] = table[column], column if is_local else rows[column]
            pairs, word = pairs + 1, word & (word - 1)
    for at in range(pairs, pairs + _AHEAD, LANES):  # `_gather` looks this far ahead
        store(sources, at, 0)
        store(targets, at, 0)
    return pairs


@inline
def _copy_row(target: Pointer, matrix: Tensor, at: int, following: int, width: int) -> None:
    """Copies the row at one offset, padded with zeros, and asks for the row at another."""
    channel = 0
    while channel + LANES <= width:
        prefetch_channels(matrix, following + channel)
        store(target, channel, read_channels(matrix, at + channel, LANES))
        channel += LANES
    if channel < width:
        prefetch_channels(matrix, following + channel)
        store(target, channel, read_channels(matrix, at + channel, width % LANES))


@inline
def _copy_rows(target: Pointer, matrix: Tensor, rows: Pointer, count: int, channels: Channels) -> None:
    step, pitch = stride(matrix, 0), _pitch(channels.count)
    for number in range(count):
        at, following = rows[number] * step + channels.first, rows[number + _AHEAD] * step + channels.first
        _copy_row(target + number * pitch, matrix, at, following, channels.count)


@jit
def _gather(target: Pointer, features: Tensor, rows: Pointer, count: int, channels: Channels) -> None:
    if dtype_of(features) == FLOAT32:  # each copy is compiled without its tests of the dtype
        _copy_rows(target, features, rows, count, channels)
    else:
        _copy_rows(target, features, rows, count, channels)


@jit
def _add_duplicates(target: Pointer, grad: Tensor, rows: Pointer, count: int, next_duplicate: Pointer) -> None:
    """Adds the other rows of its voxel to each gathered row. Rows must rise, so a damaged chain cannot loop."""
    width = size(grad, 1)
    for number in range(count):
        row, sums = rows[number], target + number * _pitch(width)
        while row < next_duplicate[row] < size(grad, 0):
            row = next_duplicate[row]
            for channel in range(0, width, LANES):
                other = read_channels(grad, row * stride(grad, 0) + channel, width - channel)
                store(sums, channel, load(sums, channel) + other)


@jit
def _load_weight(
    target: Pointer, weight: Tensor, slot: int, first: int, count: int, channels: Channels, pitch: int
) -> None:
    """Some channels of `count` outputs of one slot."""
    step = stride(weight, 0)
    for number in range(count):
        at = (first + number) * step + slot * stride(weight, 1) + channels.first
        _copy_row(target + number * pitch, weight, at, at + _AHEAD * step, channels.count)


@Kernel
def _convolve(call: Convolve) -> None:
    """A task sums some output channels of a block of rows. Each sum runs over the slots in their order."""
    worker, x, out, is_backward = join(call), call.x, call.out, is_given(call.is_first)
    count, slots, inputs = size(x, 0), size(call.sources, 0), Channels(0, size(x, 1))
    pitch, widest = _pitch(inputs.count), padded(min(size(out, 1), _TASK_CHANNELS))
    listed = padded(call.task_rows) + LANES + _AHEAD
    sources, targets, readers = (
        take(worker, listed, np.int32),
        take(worker, listed, np.int32),
        take(worker, listed, np.int32),
    )
    sums, weight = floats(worker, call.task_rows * widest), floats(worker, padded(inputs.count) * widest)
    gathered = floats(worker, _PAIRS * pitch)
    parts = _count_parts(size(out, 1), _TASK_CHANNELS)
    for task in tasks(worker, _count_parts(count, call.task_rows) * parts):
        begin, outputs = task // parts * call.task_rows, _channels(task % parts, _TASK_CHANNELS, size(out, 1))
        columns, width = min(call.task_rows, count - begin), padded(outputs.count)
        rows = elements(call.order, np.int32) + begin
        if is_backward:  # only the first row of a voxel was read by its neighbours
            for column in range(columns):
                row = rows[column]
                readers[column] = row if 0 <= row < count and elements(call.is_first, np.uint8)[row] else -1
        fill(sums, width, columns, width, 0.0)
        for slot in range(slots):
            is_merged = is_backward and slot != slots // 2
            table = elements(call.sources, np.int32) + (slot * count + begin)
            pairs = _list_pairs(table, readers if is_merged else rows, columns, count, sources, targets, True)
            if pairs and is_backward:
                _load_weight(weight, call.weight, slots - 1 - slot, 0, inputs.count, outputs, width)
            elif pairs:
                for first in range(0, outputs.count, LANES):
                    some = min(LANES, outputs.count - first)
                    _load_weight(gathered, call.weight, slot, outputs.first + first, some, inputs, pitch)
                    fill(gathered + some * pitch, pitch, LANES - some, inputs.count, 0.0)
                    transpose(weight + first, width, gathered, pitch, some, inputs.count)
            for first in range(0, pairs, _PAIRS):
                some = min(_PAIRS, pairs - first)
                _gather(gathered, x, sources + first, some, inputs)
                if is_merged:
                    _add_duplicates(gathered, x, sources + first, some, elements(call.next_duplicate, np.int32))
                add_product_at(sums, width, targets + first, gathered, pitch, weight, width, some, width, inputs.count)
        _store_sums(out, rows, columns, outputs, sums, call.bias)


@jit
def _store_sums(out: Tensor, rows: Pointer, count: int, channels: Channels, sums: Pointer, bias: Tensor | None) -> None:
    for number in range(count):
        if 0 <= rows[number] < size(out, 0):
            at = rows[number] * stride(out, 0) + channels.first
            following = rows[min(number + _AHEAD, count - 1)] * stride(out, 0) + channels.first
            for channel in range(0, channels.count, LANES):
                total, left = load(sums, number * padded(channels.count) + channel), channels.count - channel
                if is_given(bias):
                    total += read_channels(bias, channels.first + channel, left)
                prefetch_channels(out, following + channel)
                write_channels(out, at + channel, left, total)


@Kernel
def _weight_gradient(call: WeightGradient) -> None:
    """A task sums one tile of one slot over a block of rows. The blocks then add their sums up in turn."""
    worker, out, count, slots = join(call), call.out, size(call.x, 0), size(call.out, 1)
    across, down = _count_parts(size(out, 2), _SUMMED_CHANNELS), _count_parts(size(out, 0), _SUMMED_CHANNELS)
    listed = padded(min(count, _SUMMED_ROWS)) + LANES + _AHEAD
    sources, targets = take(worker, listed, np.int32), take(worker, listed, np.int32)
    x, grad = floats(worker, SUM_RUN * _pitch(_SUMMED_CHANNELS)), floats(worker, SUM_RUN * _pitch(_SUMMED_CHANNELS))
    sums = floats(worker, _SUMMED_CHANNELS * _pitch(_SUMMED_CHANNELS))
    tiles, blocks = slots * down * across, _count_parts(count, _SUMMED_ROWS)
    turns = take_turns(worker, tiles)
    for task in tasks(worker, blocks * tiles):
        block, tile = task // tiles, task % tiles
        slot, begin = tile // across % slots, block * _SUMMED_ROWS
        inputs = _channels(tile % across, _SUMMED_CHANNELS, size(out, 2))
        outputs = _channels(tile // (across * slots), _SUMMED_CHANNELS, size(out, 0))
        table, rows = elements(call.sources, np.int32) + (slot * count + begin), elements(call.order, np.int32) + begin
        pairs = _list_pairs(table, rows, min(_SUMMED_ROWS, count - begin), count, sources, targets, False)
        pitch, step = _pitch(inputs.count), _pitch(outputs.count)
        for first in range(0, max(pairs, 1), SUM_RUN):  # a product of no pairs writes the zeros
            some = min(SUM_RUN, pairs - first)
            _gather(x, call.x, sources + first, some, inputs)
            _gather(grad, call.grad, targets + first, some, outputs)
            product(sums, pitch, grad, 1, step, x, pitch, outputs.count, inputs.count, some, first > 0)
        await_turn(turns, tile, block)
        for output in range(outputs.count):
            at = (outputs.first + output) * stride(out, 0) + slot * stride(out, 1) + inputs.first
            for channel in range(0, inputs.count, LANES):
                total, left = load(sums, output * pitch + channel), inputs.count - channel
                if block > 0:
                    total += load_first(elements(call.partial, np.float32), at + channel, left)
                if block < blocks - 1:
                    store_first(elements(call.partial, np.float32), at + channel, left, total)
                else:
                    write_channels(out, at + channel, left, total)
        pass_turn(turns, tile, block)
