"""The inner loops of channel-wise attention: sums over the points, and each point's channels times a matrix.

They do little work for each byte, so an item takes all heads of its rows, and uses float32 rows where they lie.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.grid import Block, Item, at_head, begin_turn, end_turn, part_of
from pointattn.kernels.cpu.launch import Worker
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import product
from pointattn.kernels.cpu.records import FLOAT32, dtype_of, is_given, size, stride
from pointattn.kernels.cpu.target import INSTRUCTION_SET
from pointattn.kernels.cpu.tiles import (
    add_up_rows,
    column_of,
    fill,
    floats,
    load_rows,
    prefetch_rows,
    row_width,
    store_rows,
)
from pointattn.kernels.cpu.vectors import LANES, fma, full, load, store

_WHOLE = 2**20
_NARROW_SLICE = 24 if INSTRUCTION_SET == "AVX-512" else 6  # a multiple of the heights of the product's blocks


class Buffers(NamedTuple):
    """Scratch for one step's rows each, for features that cannot be used where they lie."""

    first: Pointer
    second: Pointer


def product_cycles(x: Tensor, y: Tensor, products: int) -> int:
    return x.numel() * (y.shape[3] + LANES) * products // 32


@inline
def step_rows(x: Tensor, y: Tensor) -> int:
    """Narrow heads take few rows at a time, so that fetching the next rows overlaps the product of these."""
    products = size(x, 3) * size(y, 3)
    return 24 if products <= 32 * 32 else 48 if products <= 64 * 64 else 64


@inline
def _slice_rows(x: Tensor, y: Tensor) -> int:
    """How many rows of a step's result one call of `product` forms.

    A processor stalls when it is asked for many cache lines at once. So with narrow heads, each slice of a product
    prefetches only its own share of the next step.
    """
    return _NARROW_SLICE if size(x, 3) * size(y, 3) <= 64 * 64 else _WHOLE


@inline
def _prefetch_next_step(x: Tensor, y: Tensor, share: Block) -> None:
    """Rows that cannot be used where they lie are prefetched as they are copied."""
    if _is_usable(x):
        prefetch_rows(x, share, step_rows(x, y))
    if _is_usable(y):
        prefetch_rows(y, share, step_rows(x, y))


@inline
def take_buffers(worker: Worker, x: Tensor, y: Tensor) -> Buffers:
    count = step_rows(x, y) * max(row_width(x), row_width(y))
    return Buffers(floats(worker, count), floats(worker, count))


@inline
def matrix_size(x: Tensor, y: Tensor) -> int:
    """Of a head's matrix in scratch, from x's channels to y's. Two more rows hold sums over the points, or shifts."""
    return (row_width(x) + 2) * row_width(y)


@inline
def of_cloud(cloud: int, rows: int, head: int) -> Block:
    """A head's matrix, in a tensor that is laid out like features: (clouds, rows, heads, dim)."""
    return Block(cloud, 0, rows, head, True, True)


@inline
def _is_usable(features: Tensor) -> bool:
    return dtype_of(features) == FLOAT32 and size(features, 3) % LANES == 0


@inline
def _rows_of(features: Tensor, block: Block, buffer: Pointer) -> tuple[Pointer, int]:
    """A block's rows in float32, and their stride."""
    if _is_usable(features):
        return column_of(features, block), stride(features, 1)
    load_rows(buffer, features, block)
    return buffer, row_width(features)


@jit
def add_moments(
    moments: Tensor,
    a: Tensor,
    b: Tensor,
    power: int,
    item: Item,
    turns: Pointer,
    sums: Pointer,
    buffers: Buffers,
) -> None:
    """Adds an item's share of `a^T b`, and with a power the sums of those powers. `sums` holds every head's matrix."""
    heads, dim, width, each = size(a, 2), size(a, 3), row_width(b), matrix_size(a, b)
    slice_rows = _slice_rows(a, b)
    fill(sums, each, heads, (dim + 2) * width, 0.0)
    for start in range(0, item.queries.rows, step_rows(a, b)):
        for head in range(heads):
            block, own = at_head(part_of(item.queries, start, step_rows(a, b)), head), sums + head * each
            left, left_stride = _rows_of(a, block, buffers.first)
            right, right_stride = _rows_of(b, block, buffers.second)
            for first in range(0, dim, slice_rows):
                count = min(slice_rows, dim - first)
                begin = first * block.rows // dim
                share = part_of(block, begin, (first + count) * block.rows // dim - begin)
                _prefetch_next_step(a, b, share)
                target, channels = own + first * width, left + first
                product(target, width, channels, 1, left_stride, right, right_stride, count, width, block.rows, True)
            if power > 0:
                _add_powers(own + dim * width, left, left_stride, block.rows, width, power)
                _add_powers(own + (dim + 1) * width, right, right_stride, block.rows, width, power)
    begin_turn(turns, item)
    for head in range(heads):
        add_up_rows(
            moments, of_cloud(item.cloud, size(moments, 1), head), sums + head * each, item.queries.is_first, False
        )
    end_turn(turns, item)


@jit
def _add_powers(sums: Pointer, rows: Pointer, row_stride: int, count: int, width: int, power: int) -> None:
    for channel in range(0, width, LANES):
        total = full(0, np.float32)
        for row in range(count):
            x = load(rows, row * row_stride + channel)
            total += x * x if power == 2 else x
        store(sums, channel, load(sums, channel) + total)


@jit
def mix_rows(
    out: Tensor, x: Tensor, matrix: Pointer, is_shifted: bool, shifted: Tensor | None, block: Block, buffers: Buffers
) -> None:
    """Writes one step's rows of `x @ matrix`, plus the row after the matrix times `shifted`, or times 1 without it."""
    width = row_width(out)
    rows, row_stride = _rows_of(x, block, buffers.first)
    result, result_stride = _rows_of(out, block, buffers.second) if _is_usable(out) else (buffers.second, width)
    for first in range(0, block.rows, _slice_rows(x, out)):
        share = part_of(block, first, _slice_rows(x, out))
        _prefetch_next_step(x, out, share)
        target, source = result + first * result_stride, rows + first * row_stride
        product(target, result_stride, source, row_stride, 1, matrix, width, share.rows, width, size(x, 3), False)
    if is_shifted:
        if is_given(shifted):
            rows, row_stride = _rows_of(shifted, block, buffers.first)
        else:
            rows, row_stride = buffers.first, 0
            fill(rows, 0, 1, width, 1.0)
        for channel in range(0, width, LANES):
            shift = load(matrix, row_width(x) * width + channel)
            for row in range(block.rows):
                at = row * result_stride + channel
                store(result, at, fma(load(rows, row * row_stride + channel), shift, load(result, at)))
    if not _is_usable(out):
        store_rows(out, block, result)
