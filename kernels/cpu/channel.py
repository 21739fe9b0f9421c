"""The two products of channel-wise attention, each on its own. See `pointattn.ops.channel`.

Here the two sides may differ in width, as those of a linear layer do, unless `gram` is given a power.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pointattn.interfaces import Mix
from pointattn.kernels.cpu.channel_products import (
    add_moments,
    matrix_size,
    mix_rows,
    of_cloud,
    product_cycles,
    step_rows,
    take_buffers,
)
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import Grid, at_head, block_rows, first_item, next_item, open_grid, part_of
from pointattn.kernels.cpu.launch import Kernel, join
from pointattn.kernels.cpu.records import is_given, size
from pointattn.kernels.cpu.tiles import floats, load_rows, row_width, rows_to_lanes


class Gram(NamedTuple):
    grid: Grid
    a: Tensor
    b: Tensor
    power: int
    moments: Tensor  # laid out like features: (clouds, rows, heads, dim)


class Mixing(NamedTuple):
    grid: Grid
    mix: Mix  # with its matrix and shift laid out like features
    is_transposed: bool  # the matrix


def gram(a: Tensor, b: Tensor, power: int, bounds: Tensor | None, moments: Tensor) -> None:
    grid = Grid(1, a, bounds, block_rows(a))
    _gram(Gram(grid, adjacent(a), adjacent(b), power, moments.transpose(1, 2)), product_cycles(a, b, 1), moments)


def mix(products: Sequence[Mix], bounds: Tensor | None) -> None:
    for x, matrix, shift, shifted, out in products:
        assert matrix.shape[1:] == (*x.shape[2:], out.shape[3])  # the scratch is sized for that
        is_transposed = matrix.stride(3) != 1 and matrix.stride(2) == 1
        matrix = matrix.permute(0, 3, 1, 2) if is_transposed else adjacent(matrix).transpose(1, 2)
        shift = None if shift is None else adjacent(shift).unsqueeze(1)
        job = Mix(adjacent(x), matrix, shift, None if shifted is None else adjacent(shifted), out)
        _mix(Mixing(Grid(1, x, bounds, block_rows(x)), job, is_transposed), product_cycles(x, out, 1), out)


@Kernel
def _gram(call: Gram) -> None:
    worker = join(call)
    turns, _ = open_grid(worker, call.grid)
    sums, buffers = floats(worker, size(call.a, 2) * matrix_size(call.a, call.b)), take_buffers(worker, call.a, call.b)
    item = first_item(worker, call.grid)
    while item.cloud >= 0:
        add_moments(call.moments, call.a, call.b, call.power, item, turns, sums, buffers)
        item = next_item(worker, call.grid, item)


@Kernel
def _mix(call: Mixing) -> None:
    worker, job = join(call), call.mix
    heads, width, each = size(job.x, 2), row_width(job.out), matrix_size(job.x, job.out)
    open_grid(worker, call.grid)
    matrices, spare, buffers = floats(worker, heads * each), floats(worker, each), take_buffers(worker, job.x, job.out)

    item, loaded_cloud = first_item(worker, call.grid), -1
    while item.cloud >= 0:
        for head in range(heads if item.cloud != loaded_cloud else 0):
            matrix = matrices + head * each
            load_rows(
                spare if call.is_transposed else matrix, job.matrix, of_cloud(item.cloud, size(job.matrix, 1), head)
            )
            if call.is_transposed:
                rows_to_lanes(matrix, width, spare, row_width(job.x), size(job.out, 3))
            if is_given(job.shift):
                load_rows(matrix + row_width(job.x) * width, job.shift, of_cloud(item.cloud, 1, head))
        for start in range(0, item.queries.rows, step_rows(job.x, job.out)):
            for head in range(heads):
                block = at_head(part_of(item.queries, start, step_rows(job.x, job.out)), head)
                mix_rows(job.out, job.x, matrices + head * each, is_given(job.shift), job.shifted, block, buffers)
        item, loaded_cloud = next_item(worker, call.grid, item), item.cloud
