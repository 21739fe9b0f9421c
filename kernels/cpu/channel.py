"""The products of channel-wise attention. See `pointattn.ops.channel`.

They do little work for each byte, so an item takes all heads of its rows, and reads memory in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.interfaces import Mix
from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import (
    Block,
    Grid,
    at_head,
    begin_turn,
    block_rows,
    end_turn,
    first_item,
    next_item,
    open_grid,
    part_of,
)
from pointattn.kernels.cpu.launch import Kernel, join
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import product
from pointattn.kernels.cpu.records import is_given, size
from pointattn.kernels.cpu.tiles import add_up_rows, fill, floats, load_rows, row_width, rows_to_lanes, store_rows
from pointattn.kernels.cpu.vectors import LANES, fma, full, load, store

_STEP = 64  # rows


class Gram(NamedTuple):
    grid: Grid
    a: Tensor
    b: Tensor | None  # None if it is a
    power: int
    moments: Tensor  # (clouds, rows, heads, dim), like features


class Job(NamedTuple):
    """A `Mix`, with its matrix and shift laid out like features: (clouds, rows, heads, dim)."""

    x: Tensor | None = None
    matrix: Tensor | None = None
    is_transposed: bool = False
    shift: Tensor | None = None
    shifted: Tensor | None = None
    out: Tensor | None = None


class Mixes(NamedTuple):
    grid: Grid
    first: Job
    second: Job


def gram(a: Tensor, b: Tensor, power: int, bounds: Tensor | None, moments: Tensor) -> None:
    grid = Grid(1, a, bounds, block_rows(a))
    _gram(Gram(grid, adjacent(a), None if b is a else adjacent(b), power, moments.transpose(1, 2)), _cycles(a), moments)


def mix(products: Sequence[Mix], bounds: Tensor | None) -> None:
    x, jobs = products[0].x, [*map(_as_job, products), Job()]
    _mix(
        Mixes(Grid(1, x, bounds, block_rows(x)), jobs[0], jobs[1]), _cycles(x) * len(products), jobs[0].out, jobs[1].out
    )


def _as_job(product: Mix) -> Job:
    x, matrix, shift, shifted, out = product
    is_transposed = matrix.stride(3) != 1 and matrix.stride(2) == 1
    matrix = matrix.permute(0, 3, 1, 2) if is_transposed else adjacent(matrix).transpose(1, 2)
    shift = None if shift is None else adjacent(shift).unsqueeze(1)
    return Job(adjacent(x), matrix, is_transposed, shift, None if shifted is None else adjacent(shifted), out)


def _cycles(x: Tensor) -> int:
    return x.numel() * (x.shape[3] + LANES) // 32


@inline
def _of_cloud(cloud: int, rows: int, head: int) -> Block:
    return Block(cloud, 0, rows, head, True, True)


@Kernel
def _gram(call: Gram) -> None:
    worker, heads, dim, width = join(call), size(call.a, 2), size(call.a, 3), row_width(call.a)
    turns, _ = open_grid(worker, call.grid)
    each = size(call.moments, 1) * width
    sums, left, other = floats(worker, heads * each), floats(worker, _STEP * width), floats(worker, _STEP * width)
    right = other if is_given(call.b) else left

    item = first_item(worker, call.grid)
    while item.cloud >= 0:
        fill(sums, 0, 1, heads * each, 0.0)
        for start in range(0, item.queries.rows, _STEP):
            for head in range(heads):
                block, own = at_head(part_of(item.queries, start, _STEP), head), sums + head * each
                load_rows(left, call.a, block)
                if is_given(call.b):
                    load_rows(right, call.b, block)
                product(own, width, left, 1, width, right, width, dim, width, block.rows, True)
                if call.power > 0:
                    _add_powers(own + dim * width, left, block.rows, width, call.power)
                    _add_powers(own + (dim + 1) * width, right, block.rows, width, call.power)
        begin_turn(turns, item)
        for head in range(heads):
            target = _of_cloud(item.cloud, size(call.moments, 1), head)
            add_up_rows(call.moments, target, sums + head * each, item.queries.is_first, False)
        end_turn(turns, item)
        item = next_item(worker, call.grid, item)


@jit
def _add_powers(sums: Pointer, rows: Pointer, count: int, width: int, power: int) -> None:
    for channel in range(0, width, LANES):
        total = full(0, np.float32)
        for row in range(count):
            x = load(rows, row * width + channel)
            total += x * x if power == 2 else x
        store(sums, channel, load(sums, channel) + total)


@Kernel
def _mix(call: Mixes) -> None:
    worker, heads, width = join(call), size(call.first.x, 2), row_width(call.first.x)
    open_grid(worker, call.grid)
    jobs, each = 1 + is_given(call.second.x), (width + 1) * width  # a matrix, and then its shift
    matrices, rows = floats(worker, jobs * heads * each), floats(worker, max(_STEP, width) * width)
    result, loaded_cloud = floats(worker, _STEP * width), -1

    item = first_item(worker, call.grid)
    while item.cloud >= 0:
        for start in range(0, item.queries.rows, _STEP):
            for head in range(heads):
                block = at_head(part_of(item.queries, start, _STEP), head)
                for number in range(jobs):
                    job, matrix = call.second if number else call.first, matrices + (head * jobs + number) * each
                    if loaded_cloud != item.cloud:
                        _load_matrix(matrix, job, item.cloud, head, rows)
                    load_rows(rows, job.x, block)
                    product(result, width, rows, width, 1, matrix, width, block.rows, width, size(job.x, 3), False)
                    if is_given(job.shift):
                        _add_shift(result, job, block, matrix + width * width, rows)
                    store_rows(job.out, block, result)
            loaded_cloud = item.cloud
        item = next_item(worker, call.grid, item)


@jit
def _load_matrix(matrix: Pointer, job: Job, cloud: int, head: int, spare: Pointer) -> None:
    dim, width = size(job.x, 3), row_width(job.x)
    load_rows(spare if job.is_transposed else matrix, job.matrix, _of_cloud(cloud, dim, head))
    if job.is_transposed:
        rows_to_lanes(matrix, width, spare, width, dim)
    if is_given(job.shift):
        load_rows(matrix + width * width, job.shift, _of_cloud(cloud, 1, head))


@jit
def _add_shift(result: Pointer, job: Job, block: Block, shift: Pointer, spare: Pointer) -> None:
    width = row_width(job.x)
    if is_given(job.shifted):
        load_rows(spare, job.shifted, block)
    else:
        fill(spare, 0, 1, block.rows * width, 1.0)
    for channel in range(0, width, LANES):
        factor = load(shift, channel)
        for at in range(channel, block.rows * width, width):
            store(result, at, fma(load(spare, at), factor, load(result, at)))
