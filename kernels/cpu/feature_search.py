"""kNN in more than three dimensions, where a tree would skip little: each query is measured against every point.

Distances are summed from differences. A matrix product would take half the instructions, but it loses the nearest
neighbours to cancellation when the points lie far from the origin.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.launch import Kernel, join, take, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import squared_distances
from pointattn.kernels.cpu.ranking import Best, clear, insert_lanes, nth_best, take_best
from pointattn.kernels.cpu.records import elements, size
from pointattn.kernels.cpu.search import Clouds, check_clouds, cloud_at, first_row, write_found
from pointattn.kernels.cpu.spans import cloud_span
from pointattn.kernels.cpu.tree import as_batch
from pointattn.kernels.cpu.vectors import LANES, full, load, mask_bits, minimum, smallest_lane, store, where

# A panel holds this many consecutive points, transposed, and stays in the L1 cache while a task's queries pass.
_PANEL = 64
_TASK_QUERIES, _TILE_POINTS = 48, 1024
_TILE_STRIDE = _TILE_POINTS + LANES  # rows a power of two apart would compete for the same sets of the cache


class Call(NamedTuple):
    points: Clouds
    queries: Clouds  # contiguous
    panels: Tensor  # (panels, dims, _PANEL): the points of all clouds, one cloud after another
    k: int
    index: Tensor
    distance: Tensor


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, index: Tensor, distance: Tensor
) -> None:
    """Fills `index` and `distance`, (..., queries, k). The coordinates are float32."""
    rows = xyz.flatten(0, -2)
    if spare := -len(rows) % _PANEL:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, spare))
    panels = rows.unflatten(0, (-1, _PANEL)).mT.contiguous()
    points, centres = Clouds(as_batch(xyz), bounds), Clouds(as_batch(queries).contiguous(), query_bounds)
    clouds = xyz.shape[0] if bounds is None else bounds.shape[0] - 1
    work = queries.numel() * len(rows) // (clouds * LANES) + 30 * index.numel()
    _search_features(Call(points, centres, panels, index.shape[-1], index, distance), work, index, distance)


@Kernel
def _search_features(call: Call) -> None:
    """Each task takes a run of queries, which may span several clouds."""
    worker, queries = join(call), call.queries
    clouds, total = check_clouds(worker, call.points, queries), size(queries.xyz, 0) * size(queries.xyz, 1)
    best = take_best(worker, call.k, np.float32, _TASK_QUERIES)
    tile, rows = take(worker, _TASK_QUERIES * _TILE_STRIDE, np.float32), take(worker, _TILE_POINTS, np.int32)
    minima = take(worker, _PANEL, np.float32)
    for task in tasks(worker, (total + _TASK_QUERIES - 1) // _TASK_QUERIES):
        begin = task * _TASK_QUERIES
        end, cloud = min(begin + _TASK_QUERIES, total), cloud_at(queries, clouds, begin)
        while begin < end:
            stop = min(end, first_row(queries, cloud) + cloud_span(queries.xyz, queries.bounds, cloud).rows)
            _answer(call, cloud, begin, stop - begin, best, tile, rows, minima)
            begin, cloud = stop, cloud + 1


@inline
def _answer(
    call: Call, cloud: int, begin: int, count: int, best: Best, tile: Pointer, rows: Pointer, minima: Pointer
) -> None:
    """Answers `count` queries of one cloud, a tile of points at a time."""
    span, dims = cloud_span(call.points.xyz, call.points.bounds, cloud), size(call.panels, 1)
    first = first_row(call.points, cloud)
    queries = elements(call.queries.xyz, np.float32) + begin * dims
    for query in range(count):
        clear(nth_best(best, query))
    for corner in range(first & -_PANEL, first + span.rows, _TILE_POINTS):
        points = min(_TILE_POINTS, first + span.rows - corner)
        width = (points + _PANEL - 1) & -_PANEL
        for column in range(0, width, _PANEL):
            panel = elements(call.panels, np.float32) + (corner + column) * dims
            squared_distances(tile + column, _TILE_STRIDE, queries, dims, panel, _PANEL, count, _PANEL, dims)
        for column in range(width):
            rows[column] = corner + column - first
        for query in range(count):
            costs = tile + query * _TILE_STRIDE
            for column in range(first - corner):  # the first and last panels also hold points of other clouds
                costs[column] = np.inf
            for column in range(points, width):
                costs[column] = np.inf
            _select(nth_best(best, query), costs, rows, width, minima, corner <= first)
    for query in range(count):
        write_found(nth_best(best, query), span.start, call.index, call.distance, begin + query, np.float32)


@jit
def _select(best: Best, costs: Pointer, rows: Pointer, width: int, minima: Pointer, is_first: bool) -> None:
    """Inserts a row of the tile into `best`. The rows rise, so a tie never replaces an earlier point."""
    ceiling = _ceiling(costs, width, best.k, minima) if is_first else np.float32(np.inf)
    taken = 0 if is_first else best.k
    for column in range(0, width, LANES):
        lanes = load(costs, column)
        better = mask_bits((lanes <= ceiling) & (lanes < best.costs[best.k - 1]))
        if better:
            taken = insert_lanes(best, taken, lanes, rows + column, better)


@inline
def _ceiling(costs: Pointer, width: int, k: int, minima: Pointer) -> float:
    """A cost that k points reach, and few more: the k-th lowest of the minima over each column of the panels.

    Without it the first points would all be inserted, only to be pushed out again.
    """
    for lane in range(0, _PANEL, LANES):
        lowest = full(np.inf, np.float32)
        for column in range(lane, width, _PANEL):
            lowest = minimum(load(costs, column), lowest)
        store(minima, lane, lowest)
    ceiling = full(np.inf, np.float32)
    for lane in range(0, _PANEL, LANES):
        lowest, reached = load(minima, lane), full(0, np.int32)
        for column in range(_PANEL):
            reached = where(minima[column] <= lowest, reached + 1, reached)
        ceiling = where(reached >= k, minimum(lowest, ceiling), ceiling)
    return smallest_lane(ceiling)
