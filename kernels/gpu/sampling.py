"""Farthest point sampling: one program for each cloud, since every pick waits for the one before it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu import device, spatial
from pointattn.kernels.gpu.segments import Clouds, clouds_of
from pointattn.kernels.gpu.spatial import (
    INF,
    NO_ROW,
    Batch,
    cloud_rows,
    is_finite,
    load_boxes,
    load_points,
    load_xyz,
    squared_distance,
    squared_gap,
    without_nan,
)

# For each size of cloud that one program can keep in registers, the warps that it takes.
_WARPS = {256: 1, 1024: 4, 2048: 4, 4096: 8, 8192: 8, 16384: 16}
# Larger clouds are cut into at most this many cells, each a multiple of the block.
_CELLS, _CELL_BLOCK = 1024, 1024

# These stand in for a point's squared distance to the samples so far. Compared by their bits, as integers, any real
# distance beats both, and a point that is not finite beats one that is already taken.
_NOT_FINITE, _TAKEN = tl.constexpr(-2.0), tl.constexpr(-1.0)
_LOWEST = tl.constexpr(-(2**31))


def farthest_point_sample(
    xyz: Tensor, bounds: Tensor | None, longest: int, start: int | Tensor, index: Tensor, sample_bounds: Tensor | None
) -> None:
    """Fill `index`: (clouds, count), or flat with `sample_bounds`."""
    batch = Batch(xyz, bounds)
    samples = clouds_of(index if sample_bounds is None else index[None], sample_bounds)
    shared = (batch.xyz, batch.clouds, index, samples, start)
    for size, warps in _WARPS.items():
        if longest <= size:
            registers = min(255, 2048 // warps)  # without this, the compiler spills to fit a second program
            return device.launch(
                _resident_kernel, batch.count, xyz.device, *shared,
                POINTS=size, THREADS=32 * warps, num_warps=warps, maxnreg=registers,
            )  # fmt: skip
    cell = _CELL_BLOCK * math.ceil(longest / (_CELL_BLOCK * (_CELLS - 1)))
    curve = spatial.sort_along_curve(batch, spatial.measure(batch))
    points, boxes = spatial.build_tree(batch.xyz, curve, cell, levels=1)
    nearest = torch.where(points[:3].isfinite().all(0), INF.value, _NOT_FINITE.value).float()
    device.launch(
        _cell_kernel, batch.count, xyz.device, *shared, points, boxes, nearest,
        batch.rows, cell, CELLS=_CELLS, BLOCK=_CELL_BLOCK, num_warps=8,
    )  # fmt: skip


@triton.jit
def _first_pick(start: tl.tensor) -> tl.tensor:
    """`start` is one number for all clouds, or points to a number for each."""
    if start.dtype.is_ptr():
        return tl.load(start + tl.program_id(0)).to(tl.int32)
    else:
        return start


@triton.jit
def _farthest(nearest: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest distance, as its bits, and its lowest row. An integer reduction is one instruction in a warp."""
    bits = nearest.to(tl.int32, bitcast=True)
    max_bits = tl.max(bits)
    return max_bits, tl.min(tl.where(bits == max_bits, row, NO_ROW))


@triton.jit
def _farthest_resident(nearest: tl.tensor, THREADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same for a whole cloud. Each thread searches its own rows first, so no row number needs a register."""
    bits = tl.reshape(nearest, (nearest.numel // THREADS, THREADS)).to(tl.int32, bitcast=True)
    max_bits = tl.max(bits, 0)
    turn = tl.min(tl.where(bits == max_bits[None, :], tl.arange(0, bits.shape[0])[:, None], bits.shape[0]), 0)
    return _farthest(max_bits.to(tl.float32, bitcast=True), turn * THREADS + tl.arange(0, THREADS))


@triton.jit(do_not_specialize=["start"])
def _resident_kernel(
    xyz: tl.tensor, clouds: Clouds, index: tl.tensor, samples: Clouds, start: tl.tensor,
    POINTS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """The cloud stays in registers. The largest size fills them all, and some of it spills to the cache."""
    first, end = cloud_rows(clouds, tl.program_id(0))
    sample, sample_end = cloud_rows(samples, tl.program_id(0))
    first_sample, base = sample, 0 if clouds.bounds is None else first
    xyz += 3 * first.to(tl.int64)
    row = tl.arange(0, POINTS)
    x, y, z = load_xyz(xyz, row, row < end - first)
    finite = is_finite(x, y, z)
    nearest = tl.where(finite, INF, _NOT_FINITE)  # the padding's rows are the highest, so it comes last
    x, y, z = tl.where(finite, x, 0), tl.where(finite, y, 0), tl.where(finite, z, 0)
    max_bits, pick = tl.full((), 1, tl.int32), _first_pick(start)
    while (sample < sample_end) & (max_bits > 0):
        tl.store(index + sample, base + pick)
        nearest = tl.minimum(nearest, squared_distance((x, y, z), without_nan(load_xyz(xyz, pick, True))))
        max_bits, pick = _farthest_resident(nearest, THREADS)
        sample += 1
    if sample < sample_end:
        # The points that remain are copies of samples. Both have a distance of 0, so the samples are now marked.
        tl.debug_barrier()
        for other in range(first_sample, sample_end):
            if other < sample:
                pick = (tl.load(index + other) - base).to(tl.int32)
            else:
                _, pick = _farthest_resident(nearest, THREADS)
                tl.store(index + other, base + pick)
            nearest = tl.where(row == pick, _TAKEN, nearest)


@triton.jit(do_not_specialize=["start", "total_rows"])
def _cell_kernel(
    xyz: tl.tensor, clouds: Clouds, index: tl.tensor, samples: Clouds, start: tl.tensor,
    points: tl.tensor, boxes: tl.tensor, distances: tl.tensor, total_rows: tl.tensor, cell_rows: tl.tensor,
    CELLS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each cell's box and farthest point stay in registers. A pick updates only the cells that it can change."""
    first, end = cloud_rows(clouds, tl.program_id(0))
    first_sample, sample_end = cloud_rows(samples, tl.program_id(0))
    cell = first // cell_rows + tl.arange(0, CELLS)
    ours = cell.to(tl.int64) * cell_rows < end
    box = load_boxes(boxes, tl.cdiv(total_rows.to(tl.int64), cell_rows), cell, ours)
    cell_max = tl.full((CELLS,), _LOWEST, tl.int32)
    cell_row = tl.full((CELLS,), NO_ROW, tl.int32)  # until the first pick has visited every cell
    pick = first + _first_pick(start)
    for sample in range(first_sample, sample_end):
        tl.store(index + sample, pick - (first if clouds.bounds is None else 0))
        centre = load_xyz(xyz, pick, True)
        reached = squared_gap(centre, box) < cell_max.to(tl.float32, bitcast=True)
        queue = tl.where(ours & (reached | (cell_row == pick) | (cell_row == NO_ROW)), cell, NO_ROW)
        chosen = tl.min(queue)
        while chosen < NO_ROW:
            max_bits, max_row = tl.full((), _LOWEST, tl.int32), tl.full((), NO_ROW, tl.int32)
            for offset in range(0, cell_rows, BLOCK):
                at = chosen.to(tl.int64) * cell_rows + offset + tl.arange(0, BLOCK)
                inside = (at >= first) & (at < end)
                x, y, z, row = load_points(points, total_rows, at, inside)
                nearest = tl.load(distances + at, inside, _TAKEN)
                squared = squared_distance((x, y, z), centre)
                nearest = tl.where(row == pick, _TAKEN, tl.where(squared < nearest, squared, nearest))
                tl.store(distances + at, nearest, inside)
                block_max, block_row = _farthest(nearest, row)
                wins = (block_max > max_bits) | ((block_max == max_bits) & (block_row < max_row))
                max_bits, max_row = tl.where(wins, block_max, max_bits), tl.where(wins, block_row, max_row)
            cell_max, cell_row = (
                tl.where(cell == chosen, max_bits, cell_max),
                tl.where(cell == chosen, max_row, cell_row),
            )
            chosen = tl.min(tl.where(queue > chosen, queue, NO_ROW))
        tl.debug_barrier()  # the next pick may read these distances in other threads
        _, pick = _farthest(cell_max, cell_row)
