"""kNN and ball query. Both keep the k points of lowest cost for each query, with ties going to the lowest row.

For kNN the cost is the squared distance. For a ball it is the row, or infinite outside the ball. A box and its lowest
row give a cost that none of its points can beat, so a search enters the cheapest box first and skips most others.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointattn.kernels.cpu.clouds import cloud_span, count_clouds, longest_cloud, offset_of
from pointattn.kernels.cpu.compiler import inline, jit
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
from pointattn.kernels.cpu.records import elements, is_given, size
from pointattn.kernels.cpu.tree import (
    BUILD_SCRATCH,
    MOST_LEVELS,
    Tree,
    as_batch,
    box_distances,
    build,
    point_distances,
    room_for,
    tree_at,
)
from pointattn.kernels.cpu.vectors import (
    LANES,
    Vector,
    convert,
    count_bits,
    full,
    lane_numbers,
    load,
    lowest_bit,
    mask_bits,
    maximum,
    minimum,
    padded,
    resize,
    shift_in,
    smallest_lane,
    square_root,
    store,
    store_first,
    where,
)

_TASK_QUERIES = 128
# Around so many points, queries come in any order, since the whole tree stays in the cache.
_CACHED_POINTS = 2**14


class Clouds(NamedTuple):
    xyz: Tensor  # (batch, rows, 3)
    bounds: Tensor | None
    trees: Tensor  # memory for the tree of each cloud


class Call(NamedTuple):
    points: Clouds
    queries: Clouds  # their trees only put them in order, so that each finds the last one's leaves in the cache
    is_self: bool  # whether the queries are the points, and share their trees
    squared_radius: Tensor | None  # one number in the precision of the coordinates, or None for kNN
    k: int
    index: Tensor
    distance: Tensor | None


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, index: Tensor, distance: Tensor
) -> None:
    _launch(xyz, queries, bounds, query_bounds, None, index, distance)


def ball_query(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, radius: float, index: Tensor
) -> None:
    _launch(xyz, queries, bounds, query_bounds, xyz.new_tensor(radius * radius), index, None)


def _launch(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None,
    squared_radius: Tensor | None, index: Tensor, distance: Tensor | None,
) -> None:  # fmt: skip
    is_self = bounds is query_bounds and xyz.is_set_to(queries)
    points = _clouds(xyz, bounds)
    centres = points if is_self else _clouds(queries, query_bounds)
    call = Call(points, centres, is_self, squared_radius, index.shape[-1], index, distance)
    kernel = _search_float32 if xyz.dtype == torch.float32 else _search_float64
    kernel(call, 20 * xyz.numel() + 100 * queries.numel() + 50 * index.numel())


def _clouds(xyz: Tensor, bounds: Tensor | None) -> Clouds:
    clouds = xyz.shape[0] if bounds is None else bounds.shape[0] - 1
    room = inspect.unwrap(room_for)(xyz.numel() // 3, clouds)  # as plain Python
    return Clouds(as_batch(xyz), bounds, xyz.new_empty(room))


@Kernel
def _search_float32(call: Call) -> None:
    _search(join(call), call, np.float32)


@Kernel
def _search_float64(call: Call) -> None:
    _search(join(call), call, np.float64)


class Best(NamedTuple):
    """A query's cheapest points so far, in order. Free slots have an infinite cost and row -1."""

    costs: Pointer
    rows: Pointer
    k: int


@inline
def _search(worker: Worker, call: Call, real: Any) -> None:
    """The first tasks build a tree each. The others take a run of queries, which may span several clouds."""
    points, queries = call.points, call.queries
    clouds, total = count_clouds(points.xyz, points.bounds), size(queries.xyz, 0) * size(queries.xyz, 1)
    longest_cloud(worker, points.xyz, points.bounds)
    longest_cloud(worker, queries.xyz, queries.bounds)
    if count_clouds(queries.xyz, queries.bounds) != clouds:
        fail(worker, BAD_BOUNDS)
    best = Best(take(worker, padded(call.k), real), take(worker, padded(call.k), np.int32), call.k)
    pending, scratch = take(worker, (MOST_LEVELS + 1) * LANES, real), take(worker, BUILD_SCRATCH, np.int32)
    trees = clouds if call.is_self else 2 * clouds
    built = take_turns(worker, trees)
    is_ball = is_given(call.squared_radius)
    squared_radius = elements(call.squared_radius, real)[0] if is_ball else real(0)
    for task in tasks(worker, trees + (total + _TASK_QUERIES - 1) // _TASK_QUERIES):
        if task < trees:
            side, cloud = (points, task) if task < clouds else (queries, task - clouds)
            span = cloud_span(side.xyz, side.bounds, cloud)
            around = cloud_span(points.xyz, points.bounds, cloud).rows
            if task < clouds:
                grain = around // (cloud_span(queries.xyz, queries.bounds, cloud).rows + 1)
            else:
                grain = span.rows * 1024 // around if around > _CACHED_POINTS else span.rows
            source = elements(side.xyz, real) + offset_of(side.xyz, span)
            build(_tree_of(side, cloud, real), source, side.xyz, grain, scratch)
            pass_turn(built, task, 0)
            continue
        begin = (task - trees) * _TASK_QUERIES
        end, cloud = min(begin + _TASK_QUERIES, total), _cloud_at(queries, clouds, begin)
        while begin < end:
            await_turn(built, cloud, 1)
            await_turn(built, trees - clouds + cloud, 1)
            tree, order = _tree_of(points, cloud, real), _tree_of(queries, cloud, real)
            first, start = _first_row(queries, cloud), cloud_span(points.xyz, points.bounds, cloud).start
            for place in range(begin - first, min(end - first, order.count)):
                query = order.points + place
                x, y, z = query[0], query[order.plane], query[2 * order.plane]
                _find(tree, x, y, z, is_ball, squared_radius, best, pending, real)
                _write(call, first + order.rows[place], start, best, real)
            begin, cloud = first + order.count, cloud + 1


@inline
def _first_row(clouds: Clouds, cloud: int) -> int:
    """Counted through all clouds."""
    span = cloud_span(clouds.xyz, clouds.bounds, cloud)
    return span.batch * span.rows + span.start


@inline
def _cloud_at(clouds: Clouds, count: int, row: int) -> int:
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _first_row(clouds, middle) <= row else (low, middle)
    return low


@inline
def _tree_of(clouds: Clouds, cloud: int, real: Any) -> Tree:
    memory = elements(clouds.trees, real) + room_for(_first_row(clouds, cloud), cloud)
    return tree_at(memory, cloud_span(clouds.xyz, clouds.bounds, cloud).rows)


@inline
def _precedes(cost: Vector, row: Vector, other_cost: Vector, other_row: Vector) -> Vector:
    return (cost < other_cost) | ((cost == other_cost) & (row < other_row))


@jit
def _find(
    tree: Tree, x: float, y: float, z: float, is_ball: bool, squared_radius: float, best: Best, pending: Pointer,
    real: Any,
) -> None:  # fmt: skip
    """Fills `best` for one query. `pending` keeps a vector for each level: the costs of the boxes not yet entered."""
    for slot in range(0, best.k, LANES):
        store(best.costs, slot, np.inf)
        store(best.rows, slot, -1)
    if tree.count == 0:
        return
    worst, worst_row, taken = real(np.inf), np.int32(-1), 0
    node = level = 0
    while True:
        costs = box_distances(tree, node, x, y, z)
        if is_ball:
            costs = where(costs < squared_radius, convert(load(tree.lowest_rows, node * LANES), real), np.inf)
        while True:
            may_improve = _precedes(costs, load(tree.lowest_rows, node * LANES), worst, worst_row)
            if mask_bits(may_improve) == 0:
                if node == 0:
                    return
                node, level = (node - 1) >> 4, level - 1
                costs = load(pending, level * LANES)
                continue
            lane = lowest_bit(mask_bits(costs == smallest_lane(costs)))
            costs = where(lane_numbers() == lane, np.inf, costs)
            child = node * LANES + 1 + lane
            if child < tree.first_leaf:
                store(pending, level * LANES, costs)
                node, level = child, level + 1
                break
            place = (child - tree.first_leaf) * LANES
            leaf_costs, rows = point_distances(tree, place, x, y, z), load(tree.rows, place)
            if is_ball:
                leaf_costs = where(leaf_costs < squared_radius, convert(rows, real), np.inf)
            if_better = mask_bits(_precedes(leaf_costs, rows, worst, worst_row))
            if if_better:
                taken = _take(best, taken, leaf_costs, tree.rows + place, if_better, pending + MOST_LEVELS * LANES)
                worst, worst_row = best.costs[best.k - 1], best.rows[best.k - 1]


@inline
def _take(best: Best, taken: int, costs: Vector, rows: Pointer, lanes: int, spill: Pointer) -> int:
    """Inserts some lanes of a leaf into `best`, which has had `taken` points so far. Returns how many it has had."""
    store(spill, 0, costs)
    if count_bits(lanes) > best.k + 2:  # counting each lane's rivals costs about as much as two insertions
        cheaper = full(0, np.int32)
        for lane in range(LANES):
            cheaper += where(spill[lane] < costs, full(1, np.int32), 0)
        lanes &= mask_bits(cheaper < best.k)
    first_costs, first_rows = load(best.costs, 0), load(best.rows, 0)
    while lanes:
        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
        cost, row = spill[lane], rows[lane]
        slot = min(taken, best.k - 1) & -LANES
        while slot:
            lower_costs, lower_rows = load(best.costs, slot - LANES), load(best.rows, slot - LANES)
            _insert(best, slot, lower_costs, lower_rows, load(best.costs, slot), load(best.rows, slot), cost, row)
            slot = 0 if best.costs[slot - 1] < cost else slot - LANES
        first_costs, first_rows = _insert(best, 0, -1, 0, first_costs, first_rows, cost, row)
        taken += 1
    return taken


@inline
def _insert(
    best: Best, slot: int, lower_costs: Vector, lower_rows: Vector, costs: Vector, rows: Vector, cost: float, row: int
) -> tuple[Vector, Vector]:
    """Stores and returns one vector of `best` with a point inserted, given that vector and the one below it."""
    below_costs, below_rows = shift_in(lower_costs, costs), shift_in(lower_rows, rows)
    rows = where(_precedes(cost, row, costs, rows), row, rows)
    rows = where(_precedes(cost, row, below_costs, below_rows), below_rows, rows)
    costs = minimum(costs, maximum(below_costs, cost))
    store(best.costs, slot, costs)
    store(best.rows, slot, rows)
    return costs, rows


@inline
def _write(call: Call, query: int, start: int, best: Best, real: Any) -> None:
    for slot in range(0, best.k, LANES):
        rows, offset = load(best.rows, slot), query * best.k + slot
        index = resize(where(rows < 0, -1, rows + start), np.int64)
        store_first(elements(call.index, np.int64), offset, best.k - slot, index)
        if is_given(call.distance):
            store_first(elements(call.distance, real), offset, best.k - slot, square_root(load(best.costs, slot)))
