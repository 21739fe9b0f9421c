"""Farthest point sampling. Each node of the tree knows its children's farthest points from the samples so far.

A new sample enters only the boxes that lie nearer to it than that, which soon leaves a few leaves for each sample.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.launch import BAD_BOUNDS, Kernel, Worker, fail, join, take, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import elements, is_given, stride
from pointattn.kernels.cpu.spans import cloud_span, count_clouds, longest_cloud, offset_of
from pointattn.kernels.cpu.tree import (
    BUILD_SCRATCH,
    MOST_LEVELS,
    NO_ROW,
    Point,
    Tree,
    as_batch,
    box_distances,
    build,
    most_nodes,
    point_distances,
    room_for,
    tree_at,
)
from pointattn.kernels.cpu.vectors import (
    LANES,
    Vector,
    full,
    largest_lane,
    load,
    lowest_bit,
    mask_bits,
    maximum,
    minimum,
    smallest_lane,
    store,
    where,
)

# In place of a squared distance to the samples so far. Both lose to any real one.
_NOT_FINITE, _TAKEN = -1.0, -2.0
# With no more points or samples than these, updating every point is faster than sorting them.
_SCAN_POINTS, _SCAN_SAMPLES = 1536, 48


class Call(NamedTuple):
    xyz: Tensor  # (batch, rows, 3)
    bounds: Tensor | None
    start: int
    starts: Tensor | None  # (clouds,), in place of `start`
    index: Tensor  # (batch, samples)
    sample_bounds: Tensor | None


def farthest_point_sample(
    xyz: Tensor, bounds: Tensor | None, longest: int, start: int | Tensor, index: Tensor, sample_bounds: Tensor | None
) -> None:
    first, starts = (0, start) if isinstance(start, Tensor) else (start, None)
    picks = index if sample_bounds is None else index.unsqueeze(0)
    call = Call(as_batch(xyz), bounds, first, starts, picks, sample_bounds)
    kernel = _sample_float32 if xyz.dtype == torch.float32 else _sample_float64
    is_one_cloud = xyz.numel() == 3 * longest
    kernel(call, 0 if is_one_cloud else 20 * xyz.numel() + 300 * index.numel())


@Kernel
def _sample_float32(call: Call) -> None:
    _sample(join(call), call, np.float32)


@Kernel
def _sample_float64(call: Call) -> None:
    _sample(join(call), call, np.float64)


class Farthest(NamedTuple):
    """What lies farthest from the samples so far. Child c of a node is entry c - 1."""

    of_points: Pointer  # by place, the squared distance to the nearest sample
    of_children: Pointer  # the largest such distance within each child
    rows: Pointer  # the lowest row that has it


@inline
def _sample(worker: Worker, call: Call, real: Any) -> None:
    """Each task samples one cloud."""
    xyz, clouds = call.xyz, count_clouds(call.xyz, call.bounds)
    longest = longest_cloud(worker, xyz, call.bounds)
    longest_cloud(worker, call.index, call.sample_bounds)
    if count_clouds(call.index, call.sample_bounds) != clouds:
        fail(worker, BAD_BOUNDS)
    memory, scratch = take(worker, room_for(longest, 1), real), take(worker, BUILD_SCRATCH, np.int32)
    children = LANES * most_nodes(longest)
    of_children, rows = take(worker, children, real), take(worker, children, np.int32)
    pending = take(worker, MOST_LEVELS, np.int64)
    for cloud in tasks(worker, clouds):
        span, samples = cloud_span(xyz, call.bounds, cloud), cloud_span(call.index, call.sample_bounds, cloud)
        if samples.rows == 0:
            continue
        row = elements(call.starts, np.int64)[cloud] if is_given(call.starts) else call.start
        if samples.rows > span.rows or not 0 <= row < span.rows:
            fail(worker, BAD_BOUNDS)
            continue
        source, tree = elements(xyz, real) + offset_of(xyz, span), tree_at(memory, span.rows)
        is_scan = span.rows <= _SCAN_POINTS or samples.rows <= _SCAN_SAMPLES
        build(tree, source, xyz, span.rows if is_scan else 4 * span.rows // samples.rows, scratch)
        farthest = Farthest(tree.spare, of_children, rows)
        _begin(tree, farthest, row, real)
        index = elements(call.index, np.int64) + offset_of(call.index, samples)
        index[0] = span.start + row
        for number in range(1, samples.rows):
            point, step = source + row * stride(xyz, 1), stride(xyz, 2)
            sample = point[0], point[step], point[2 * step]
            row = _scan(tree, farthest, row, sample) if is_scan else _add_sample(tree, farthest, row, sample, pending)
            index[number] = span.start + row


@inline
def _begin(tree: Tree, farthest: Farthest, start: int, real: Any) -> None:
    """Every child that holds points names the first sample as its farthest, which makes that sample enter it."""
    for place in range(0, tree.count, LANES):
        x = load(tree.points, place)
        distances = where(x == x, full(np.inf, real), _NOT_FINITE)
        store(farthest.of_points, place, where(load(tree.rows, place) == NO_ROW, _TAKEN, distances))
    for child in range(0, tree.first_leaf + (tree.count - 1) // LANES, LANES):
        lowest_rows = load(tree.lowest_rows, child)
        store(farthest.of_children, child, _TAKEN)
        store(farthest.rows, child, where(lowest_rows == NO_ROW, lowest_rows, start))


@jit
def _add_sample(tree: Tree, farthest: Farthest, row: int, sample: Point, pending: Pointer) -> int:
    """Returns the next sample. `pending` keeps a mask for each level: the children that are still to be entered."""
    node = level = 0
    while True:
        is_near = box_distances(tree, node, sample) < load(farthest.of_children, node * LANES)
        lanes = mask_bits(is_near | (load(farthest.rows, node * LANES) == row))  # the sample must be marked as taken
        while True:
            if lanes:
                child, lanes = node * LANES + 1 + lowest_bit(lanes), lanes & (lanes - 1)
                if child < tree.first_leaf:
                    pending[level], node, level = lanes, child, level + 1
                    break
                distances, rows = _update(tree, farthest, (child - tree.first_leaf) * LANES, row, sample)
            else:  # the node is done, and reports to its parent as a leaf does
                distances, rows = load(farthest.of_children, node * LANES), load(farthest.rows, node * LANES)
                if node == 0:
                    return _largest(distances, rows)[1]
                child, node, level = node, (node - 1) >> 4, level - 1
                lanes = pending[level]
            farthest.of_children[child - 1], farthest.rows[child - 1] = _largest(distances, rows)


@inline
def _scan(tree: Tree, farthest: Farthest, row: int, sample: Point) -> int:
    """Like `_add_sample`, for a tree whose points are still in the order of their rows."""
    largest, its_rows = _update(tree, farthest, 0, row, sample)
    for place in range(LANES, tree.count, LANES):
        distances, rows = _update(tree, farthest, place, row, sample)
        largest, its_rows = maximum(distances, largest), where(distances > largest, rows, its_rows)
    return _largest(largest, its_rows)[1]


@inline
def _update(tree: Tree, farthest: Farthest, place: int, row: int, sample: Point) -> tuple[Vector, Vector]:
    """Adds a sample to one leaf. Returns its points' distances and rows."""
    distances, rows = point_distances(tree, place, sample), load(tree.rows, place)
    distances = where(rows == row, _TAKEN, minimum(distances, load(farthest.of_points, place)))
    store(farthest.of_points, place, distances)
    return distances, rows


@inline
def _largest(distances: Vector, rows: Vector) -> tuple[float, int]:
    """The largest distance, and the lowest row that has it."""
    distance = largest_lane(distances)
    return distance, smallest_lane(where(distances == distance, rows, NO_ROW))
