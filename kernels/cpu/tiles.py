"""Moving blocks of rows between tensors and float32 scratch.

In scratch, a block lies either by rows, each padded with zeros to whole vectors, or transposed, with one channel after
another and the rows along the lanes.
"""

import numpy as np
import torch
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.features import narrow, prefetch_channels, read_channels, widen, write_channels
from pointattn.kernels.cpu.grid import Block
from pointattn.kernels.cpu.launch import Worker, take
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import elements, size, stride
from pointattn.kernels.cpu.vectors import LANES, fma, load, load_first, padded, store, store_first, transpose_square

_CACHED_ELEMENTS = 2**17  # a tensor up to this size is taken to be in a cache
_AHEAD = 64  # rows


def partial_sums(result: Tensor, is_needed: bool) -> Tensor | None:
    """Where the items that share a result keep its sums so far: in the result itself, unless that has 16 bits."""
    if not is_needed:
        return None
    return result if result.dtype == torch.float32 else torch.empty_like(result, dtype=torch.float32)


@inline
def floats(worker: Worker, count: int) -> Pointer:
    return take(worker, count, np.float32)


@inline
def row_width(features: Tensor) -> int:
    """Of a row in scratch."""
    return padded(size(features, 3))


@inline
def block_offset(tensor: Tensor, block: Block) -> int:
    return block.batch * stride(tensor, 0) + block.start * stride(tensor, 1) + block.head * stride(tensor, 2)


@jit
def fill(target: Pointer, target_stride: int, rows: int, columns: int, value: float) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            store(target, row * target_stride + column, value)


@inline
def prefetch_rows(features: Tensor, block: Block, ahead: int) -> None:
    """Asks for the rows that lie `ahead` of a block's. A processor does not foresee them if it reads one head."""
    if size(features, 0) * size(features, 1) * size(features, 2) * size(features, 3) > _CACHED_ELEMENTS:
        at, step = block_offset(features, block), stride(features, 1)
        for row in range(ahead, ahead + block.rows):
            for channel in range(0, size(features, 3), LANES):
                prefetch_channels(features, at + row * step + channel)


@jit
def load_rows(target: Pointer, features: Tensor, block: Block) -> None:
    at, step, width = block_offset(features, block), stride(features, 1), size(features, 3)
    for _ in range(block.rows):
        channel = 0
        while channel + LANES <= width:
            prefetch_channels(features, at + _AHEAD * step + channel)
            store(target, channel, read_channels(features, at + channel, LANES))
            channel += LANES
        if channel < width:
            prefetch_channels(features, at + _AHEAD * step + width - 1)
            store(target, channel, read_channels(features, at + channel, width % LANES))
        at, target = at + step, target + padded(width)


@jit
def store_rows(features: Tensor, block: Block, source: Pointer) -> None:
    at, step, width = block_offset(features, block), stride(features, 1), size(features, 3)
    for _ in range(block.rows):
        channel = 0
        while channel + LANES <= width:
            prefetch_channels(features, at + _AHEAD * step + channel)
            write_channels(features, at + channel, LANES, load(source, channel))
            channel += LANES
        if channel < width:
            prefetch_channels(features, at + _AHEAD * step + width - 1)
            write_channels(features, at + channel, width % LANES, load(source, channel))
        at, source = at + step, source + padded(width)


@jit
def store_result(result: Tensor, residual: Tensor, block: Block, source: Pointer) -> None:
    """Also stores what rounding takes from the rows, if `residual` has room for that. It may overwrite `source`."""
    store_rows(result, block, source)
    if size(residual, 1) > 0:
        for at in range(0, block.rows * row_width(result), LANES):
            store(source, at, load(source, at) - widen(result, narrow(result, load(source, at))))
        store_rows(residual, block, source)


@jit
def add_up_rows(partial: Tensor, block: Block, source: Pointer, is_first: bool, is_last: bool) -> None:
    """Joins an item's share to `partial_sums`. After the last share, the total is in `source` and nowhere else."""
    if is_first and is_last:
        return
    width = size(partial, 3)
    for row in range(block.rows):
        sums = elements(partial, np.float32) + (block_offset(partial, block) + row * stride(partial, 1))
        for channel in range(0, width, LANES):
            total = load(source, row * padded(width) + channel)
            if not is_first:
                total += load_first(sums, channel, width - channel)
            if is_last:
                store(source, row * padded(width) + channel, total)
            else:
                store_first(sums, channel, width - channel, total)


@jit
def scale_rows(rows: Pointer, width: int, count: int, factors: Pointer, step: int) -> None:
    """Multiplies row i by `factors[i * step]`."""
    for row in range(count):
        factor = factors[row * step]
        for at in range(row * width, (row + 1) * width, LANES):
            store(rows, at, load(rows, at) * factor)


@jit
def transpose(
    target: Pointer, target_stride: int, source: Pointer, source_stride: int, rows: int, columns: int
) -> None:
    """Both buffers must have room for whole squares of 16 x 16."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            square = source + (row * source_stride + column)
            transpose_square(target + (column * target_stride + row), target_stride, square, source_stride)


@inline
def rows_to_lanes(target: Pointer, target_stride: int, rows: Pointer, width: int, count: int) -> None:
    """Transposes rows, and makes the spare lanes 0."""
    fill(rows + count * width, width, padded(count) - count, width, 0.0)
    transpose(target, target_stride, rows, width, count, width)


@inline
def column_of(term: Tensor, block: Block) -> Pointer:
    """The first of a block's numbers in a float32 (batch, rows, heads) tensor. They lie `stride(term, 1)` apart."""
    return elements(term, np.float32) + block_offset(term, block)


@jit
def load_column(target: Pointer, step: int, term: Tensor, block: Block, factor: float) -> None:
    source = column_of(term, block)
    for row in range(block.rows):
        target[row * step] = source[row * stride(term, 1)] * np.float32(factor)


@inline
def load_lanes(target: Pointer, term: Tensor, block: Block, padding: float) -> None:
    """One number for each row, along the lanes."""
    if block.rows % LANES:
        store(target, block.rows & -LANES, padding)
    load_column(target, 1, term, block, 1.0)


@jit
def store_column(term: Tensor, block: Block, source: Pointer, adds: bool) -> None:
    target, step = column_of(term, block), stride(term, 1)
    for row in range(block.rows):
        target[row * step] = target[row * step] + source[row] if adds else source[row]


@jit
def sum_each_vector(vectors: Pointer, count: int) -> None:
    """Replaces `count` vectors with their `count` sums. The buffer must hold a multiple of 16 vectors."""
    for first in range(0, count, LANES):
        square = vectors + first * LANES
        transpose_square(square, LANES, square, LANES)
        total = load(square, 0)
        for lane in range(1, LANES):
            total += load(square, lane * LANES)
        store(vectors, first, total)


@jit
def _add_row_dots(dots: Pointer, rows: Pointer, features: Tensor, block: Block) -> None:
    """Adds the products of each row in scratch and the same row of a tensor to that row's vector of `dots`."""
    at, width = block_offset(features, block), size(features, 3)
    for row in range(block.rows):
        total = load(dots, row * LANES)
        for channel in range(0, width, LANES):
            prefetch_channels(features, at + (row + _AHEAD) * stride(features, 1) + channel)
            channels = read_channels(features, at + row * stride(features, 1) + channel, width - channel)
            total = fma(load(rows, row * padded(width) + channel), channels, total)
        store(dots, row * LANES, total)


@jit
def row_dots(dots: Pointer, rows: Pointer, result: Tensor, residual: Tensor | None, block: Block) -> None:
    """Each row in scratch times that row of a tensor, plus its residual. `dots` needs a vector for each row."""
    fill(dots, 0, 1, padded(block.rows) * LANES, 0.0)
    _add_row_dots(dots, rows, result, block)
    if size(residual, 1) > 0:
        _add_row_dots(dots, rows, residual, block)
    sum_each_vector(dots, block.rows)


@jit
def add_vectors(sums: Pointer, source: Pointer, source_stride: int, count: int) -> None:
    """Adds `count` vectors that lie `source_stride` apart to as many adjacent ones."""
    for row in range(count):
        store(sums, row * LANES, load(sums, row * LANES) + load(source, row * source_stride))


@inline
def scale_all(numbers: Pointer, count: int, factor: float) -> None:
    for at in range(0, count, LANES):
        store(numbers, at, load(numbers, at) * factor)
