"""kNN and ball query: one launch builds the tree of each cloud, and then shares out the queries."""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline
from pointattn.kernels.cpu.launch import (
    BAD_BOUNDS,
    Kernel,
    Worker,
    await_turn,
    fail,
    join,
    pass_turn,
    take,
    take_turns,
    tasks,
)
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.ranking import SCAN_POINTS, Best, scan_ball, search_tree, take_best
from pointattn.kernels.cpu.records import elements, is_given, size
from pointattn.kernels.cpu.spans import cloud_span, count_clouds, longest_cloud, offset_of
from pointattn.kernels.cpu.tree import BUILD_SCRATCH, Tree, as_batch, build, point_at, room_for, tree_at
from pointattn.kernels.cpu.vectors import LANES, load, resize, square_root, store_first, where

_TASK_QUERIES = 128
# A tree of so many points stays in the cache. The queries of a larger one are sorted into runs that each touch few.
_CACHED_POINTS, _RUN_POINTS = 2**14, 2**10
# In a query's first slot, this says that the scan gave up on it.
_UNSETTLED = -2
_room_for = inspect.unwrap(room_for)  # as plain Python


class Clouds(NamedTuple):
    xyz: Tensor  # (batch, rows, 3)
    bounds: Tensor | None
    trees: Tensor | None = None  # memory for the tree of each cloud


class Call(NamedTuple):
    points: Clouds
    queries: Clouds  # their trees only put them in order
    is_self: bool  # whether the queries are the points, and share their trees
    k: int
    index: Tensor
    distance: Tensor | None = None  # for kNN
    squared_radius: Tensor | None = None  # for balls: one number, in the precision of the coordinates
    is_scan: bool = False


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, index: Tensor, distance: Tensor
) -> None:
    _launch(Call(*_both(xyz, queries, bounds, query_bounds), index.shape[-1], index, distance))


def ball_query(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, radius: float, index: Tensor
) -> None:
    """A scan in the order of the rows soon fills a crowded ball. The tree then finds the points of the others."""
    clouds = _both(xyz, queries, bounds, query_bounds)
    call = Call(*clouds, index.shape[-1], index, squared_radius=xyz.new_tensor(radius * radius))
    _launch(call._replace(is_scan=True))
    if xyz.shape[-2] > 2 * SCAN_POINTS and index[..., 0].min() == _UNSETTLED:  # smaller clouds are scanned whole
        _launch(call)


def _both(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None
) -> tuple[Clouds, Clouds, bool]:
    clouds = xyz.shape[0] if bounds is None else bounds.shape[0] - 1
    xyz, queries = as_batch(xyz), as_batch(queries)
    points = Clouds(xyz, bounds, xyz.new_empty(_room_for(xyz.numel() // 3, clouds)))
    if bounds is query_bounds and xyz.is_set_to(queries):
        return points, points, True
    return points, Clouds(queries, query_bounds, xyz.new_empty(_room_for(queries.numel() // 3, clouds))), False


def _launch(call: Call) -> None:
    kernel = _search_float32 if call.points.xyz.dtype == torch.float32 else _search_float64
    work = 10 * call.points.xyz.numel() + 50 * call.queries.xyz.numel() + 30 * call.index.numel()
    kernel(call, work, call.points.trees, call.queries.trees, call.index, call.distance)


@Kernel
def _search_float32(call: Call) -> None:
    _search(join(call), call, np.float32)


@Kernel
def _search_float64(call: Call) -> None:
    _search(join(call), call, np.float64)


@inline
def _search(worker: Worker, call: Call, real: Any) -> None:
    """The first tasks build a tree each. The others take a run of queries, which may span several clouds."""
    points, queries = call.points, call.queries
    clouds, total = check_clouds(worker, points, queries), size(queries.xyz, 0) * size(queries.xyz, 1)
    best, scratch = take_best(worker, call.k, real, 1), take(worker, BUILD_SCRATCH, np.int32)
    trees = clouds if call.is_self else 2 * clouds
    built = take_turns(worker, trees)
    for task in tasks(worker, trees + (total + _TASK_QUERIES - 1) // _TASK_QUERIES):
        if task < trees:
            _build(call, task % clouds, task >= clouds, scratch, real)
            pass_turn(built, task, 0)
            continue
        begin = (task - trees) * _TASK_QUERIES
        end, cloud = min(begin + _TASK_QUERIES, total), cloud_at(queries, clouds, begin)
        while begin < end:
            await_turn(built, cloud, 1)
            await_turn(built, trees - clouds + cloud, 1)
            stop = min(end, first_row(queries, cloud) + cloud_span(queries.xyz, queries.bounds, cloud).rows)
            _answer(call, cloud, begin, stop, best, real)
            begin, cloud = stop, cloud + 1


@inline
def _build(call: Call, cloud: int, is_queries: bool, scratch: Pointer, real: Any) -> None:
    points = cloud_span(call.points.xyz, call.points.bounds, cloud).rows
    queries = cloud_span(call.queries.xyz, call.queries.bounds, cloud).rows
    clouds = call.queries if is_queries else call.points
    span = cloud_span(clouds.xyz, clouds.bounds, cloud)
    if call.is_scan or (is_queries and points <= _CACHED_POINTS):
        grain = span.rows
    else:
        grain = queries * _RUN_POINTS // points if is_queries else points // (queries + 1)
    source = elements(clouds.xyz, real) + offset_of(clouds.xyz, span)
    build(_tree_of(clouds, cloud, real), source, clouds.xyz, grain, scratch)


@inline
def _answer(call: Call, cloud: int, begin: int, end: int, best: Best, real: Any) -> None:
    """Answers some queries of one cloud. They are counted through all clouds, in the order of their trees."""
    tree, order = _tree_of(call.points, cloud, real), _tree_of(call.queries, cloud, real)
    first, start = first_row(call.queries, cloud), cloud_span(call.points.xyz, call.points.bounds, cloud).start
    is_ball = is_given(call.squared_radius)
    squared_radius = elements(call.squared_radius, real)[0] if is_ball else real(-1)
    answered = real(np.nan), real(np.nan), real(np.nan)
    for place in range(begin - first, end - first):
        query, row = point_at(order, place), first + order.rows[place]
        index = elements(call.index, np.int64) + row * call.k
        if call.is_scan:
            if not scan_ball(tree, query, squared_radius, best):
                index[0] = _UNSETTLED
                continue
        elif is_ball and index[0] != _UNSETTLED:
            continue
        elif query != answered:  # copies of a point, such as padding, follow each other
            search_tree(
                tree, tree.first_leaf + place // LANES if call.is_self else 0, query, squared_radius, best, real
            )
            answered = query
        write_found(best, start, call.index, call.distance, row, real)


@inline
def write_found(best: Best, start: int, index: Tensor, distance: Tensor | None, query: int, real: Any) -> None:
    """Writes one query's results. `start` is where its cloud begins on the points axis."""
    for slot in range(0, best.k, LANES):
        rows, offset = load(best.rows, slot), query * best.k + slot
        found = resize(where(rows < 0, -1, rows + start), np.int64)
        store_first(elements(index, np.int64), offset, best.k - slot, found)
        if is_given(distance):
            store_first(elements(distance, real), offset, best.k - slot, square_root(load(best.costs, slot)))


@inline
def check_clouds(worker: Worker, points: Clouds, queries: Clouds) -> int:
    """Fails the launch if the bounds are wrong. Returns the number of clouds."""
    clouds = count_clouds(points.xyz, points.bounds)
    longest_cloud(worker, points.xyz, points.bounds)
    longest_cloud(worker, queries.xyz, queries.bounds)
    if count_clouds(queries.xyz, queries.bounds) != clouds:
        fail(worker, BAD_BOUNDS)
    return clouds


@inline
def first_row(clouds: Clouds, cloud: int) -> int:
    """A cloud's first row, counted through all clouds."""
    span = cloud_span(clouds.xyz, clouds.bounds, cloud)
    return span.batch * span.rows + span.start


@inline
def cloud_at(clouds: Clouds, count: int, row: int) -> int:
    """Which of `count` clouds holds a row that is counted through all clouds."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if first_row(clouds, middle) <= row else (low, middle)
    return low


@inline
def _tree_of(clouds: Clouds, cloud: int, real: Any) -> Tree:
    memory = elements(clouds.trees, real) + room_for(first_row(clouds, cloud), cloud)
    return tree_at(memory, cloud_span(clouds.xyz, clouds.bounds, cloud).rows)
