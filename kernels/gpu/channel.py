"""The products of channel-wise attention, which read each feature once and copy none. See `pointattn.ops.channel`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.interfaces import Mix
from pointattn.kernels.gpu import device
from pointattn.kernels.gpu.merge import count_splits
from pointattn.kernels.gpu.products import narrow, precision, product
from pointattn.kernels.gpu.replay import replayed
from pointattn.kernels.gpu.segments import (
    Clouds,
    Segment,
    at_least_once,
    clouds_of,
    count_tiles,
    decode,
    find_tile,
    segment_of,
    split_range,
)
from pointattn.kernels.gpu.tiles import tiles_for
from pointattn.kernels.gpu.views import View, load_block, store_block, view


class Matrices(NamedTuple):
    """A kernel argument: (clouds, heads, rows, columns). Either of the last two axes may be adjacent."""

    pointer: Any
    cloud_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any


@replayed
def gram(a: Tensor, b: Tensor, power: int, bounds: Tensor | None, moments: Tensor) -> None:
    clouds, heads, _, dim = moments.shape
    tiles = tiles_for("gram", a, dim)
    block, block_n = tiles.block_m, tiles.block_n
    programs = clouds * heads * math.ceil(dim / block) ** 2
    splits = count_splits(programs, tiles.warps, clouds * dim, a, bounds)
    partials = moments if splits == 1 else moments.new_empty((splits, *moments.shape))
    arguments = (
        view(a),
        view(b),
        partials,
        clouds_of(a, bounds),
        heads,
        splits,
        power,
        block,
        block_n,
        precision(a.dtype),
    )
    device.launch(_gram, programs * splits, a.device, *arguments, **tiles.options())
    if splits > 1:
        torch.sum(partials, 0, out=moments)


@replayed
def mix(products: Sequence[Mix], bounds: Tensor | None) -> None:
    like = products[0].out
    heads, dim = like.shape[2:]
    tiles = tiles_for("mix", like, dim)
    rows, block = tiles.block_m, tiles.block_n
    if dim > 64 and like.dtype == torch.bfloat16:  # every program reads much of a wide matrix, so round it once
        products = [job._replace(matrix=job.matrix.bfloat16()) for job in products]
    jobs = tuple(
        (view(x), view(out), _matrices(matrix), None if shift is None else _matrices(shift.unsqueeze(2)), view(shifted))
        for x, matrix, shift, shifted, out in products
    )
    programs = count_tiles(like, bounds, rows) * heads * math.ceil(dim / block)
    arguments = jobs, clouds_of(like, bounds), heads, len(jobs), rows, block, precision(like.dtype)
    device.launch(_mix, programs, like.device, *arguments, **tiles.options())


def _matrices(matrices: Tensor) -> Matrices:
    return Matrices(matrices, *matrices.stride())


@triton.jit(do_not_specialize=["heads", "splits"])
def _gram(
    a: View,
    b: View,
    partials: tl.tensor,
    clouds: Clouds,
    heads: tl.tensor,
    splits: tl.tensor,
    POWER: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    DIM: tl.constexpr = a.width
    BLOCKS: tl.constexpr = (DIM + BLOCK - 1) // BLOCK
    block, matrix = tl.program_id(0) % (BLOCKS * BLOCKS), tl.program_id(0) // (BLOCKS * BLOCKS)
    first_row, first_column, count = block // BLOCKS * BLOCK, block % BLOCKS * BLOCK, decode(clouds.encoded_count)
    segment = segment_of(clouds, matrix // heads % count, matrix % heads)
    begin, end = split_range(segment.length, matrix // heads // count, splits, BLOCK_N)
    acc = tl.full((BLOCK, BLOCK), 0, tl.float32)
    a_sums, b_sums = tl.full((BLOCK_N, BLOCK), 0, tl.float32), tl.full((BLOCK_N, BLOCK), 0, tl.float32)
    for start in range(begin, at_least_once(begin, end), BLOCK_N):
        left = load_block(a, segment, start, first_row, BLOCK_N, BLOCK)
        right = load_block(b, segment, start, first_column, BLOCK_N, BLOCK)
        if POWER == 0:
            acc = product(tl.trans(left), right, acc, PRECISION)
        else:
            # Using the product at once makes Triton wait for it: see `offline.refills_too_early`.
            acc = tl.fma(product(tl.trans(left), right, None, PRECISION), 1.0, acc)
            a_sums += _power(left, POWER)
            b_sums += _power(right, POWER)

    target = partials + matrix.to(tl.int64) * ((DIM + 2 if POWER > 0 else DIM) * DIM)
    rows, columns = first_row + tl.arange(0, BLOCK), first_column + tl.arange(0, BLOCK)
    tl.store(target + rows[:, None] * DIM + columns[None, :], acc, (rows < DIM)[:, None] & (columns < DIM)[None, :])
    if POWER > 0:
        if first_row == first_column:
            tl.store(target + DIM * DIM + columns, tl.sum(a_sums, 0), columns < DIM)
            tl.store(target + (DIM + 1) * DIM + columns, tl.sum(b_sums, 0), columns < DIM)


@triton.jit
def _power(x: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * x if POWER == 2 else x


@triton.jit(do_not_specialize=["heads"])
def _mix(
    jobs: tl.tuple,
    clouds: Clouds,
    heads: tl.tensor,
    JOBS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The jobs of one program read the same rows, so only the first fetches them from memory."""
    DIM: tl.constexpr = jobs[0][0].width
    BLOCKS: tl.constexpr = (DIM + BLOCK - 1) // BLOCK
    first_column, tile = tl.program_id(0) % BLOCKS * BLOCK, tl.program_id(0) // BLOCKS
    segment, first = find_tile(clouds, tile // heads, tile % heads, ROWS)
    if first < segment.length:
        for job in tl.static_range(JOBS):
            _mix_block(*jobs[job], segment, first, first_column, ROWS, BLOCK, PRECISION)


@triton.jit
def _mix_block(
    x: View,
    out: View,
    matrices: Matrices,
    shifts: Matrices,
    shifted: View,
    segment: Segment,
    first: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = min(BLOCK, 128 * 8 // x.pointer.dtype.element_ty.primitive_bitwidth)
    acc = tl.full((ROWS, BLOCK), 0, tl.float32)
    for depth in range(0, x.width, DEPTH):
        left = load_block(x, segment, first, depth, ROWS, DEPTH)
        right = _load_matrix(matrices, segment, depth, first_column, x.width, DEPTH, BLOCK)
        if left.dtype == tl.float16:
            # Gradients of sums over a cloud lie outside float16's range, so each column is scaled into it.
            peak = tl.maximum(tl.max(tl.abs(right), 0), 1e-30)[None, :]
            acc += product(left, narrow(right * (1 / peak), left.dtype), None, PRECISION) * peak
        else:
            acc = product(left, narrow(right, left.dtype), acc, PRECISION)
    if shifts is not None:
        shift = _load_matrix(shifts, segment, 0, first_column, x.width, 1, BLOCK)
        if shifted is None:
            acc += shift
        else:
            acc += shift * load_block(shifted, segment, first, first_column, ROWS, BLOCK).to(tl.float32)
    store_block(out, segment, first, first_column, acc)


@triton.jit
def _load_matrix(
    source: Matrices,
    segment: Segment,
    row: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    origin = source.pointer + segment.cloud.to(tl.int64) * source.cloud_stride + segment.head * source.head_stride
    pointers = origin + rows * source.row_stride + columns * source.column_stride
    return tl.load(pointers, (rows < DIM) & (columns < DIM), 0.0)
