"""One query's search: it keeps the k points of lowest cost, with ties going to the lowest row.

For kNN the cost is the squared distance. For a ball it is the row, or infinite outside the ball. A box and its lowest
row give a cost that none of its points can beat, so a search enters the cheapest box first and skips most others.
"""

from typing import Any, NamedTuple

import numpy as np

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.launch import Worker, take
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.tree import MOST_LEVELS, Point, Tree, box_distances, point_distances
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
    shift_in,
    smallest_lane,
    store,
    where,
)

# A scan reads about this many points in the time that a search of the tree spends on each neighbour.
SCAN_POINTS = 512


class Best(NamedTuple):
    """A query's cheapest points so far, in order, and the scratch of its search."""

    k: int
    costs: Pointer  # infinite in a free slot
    rows: Pointer  # -1 in a free slot
    pending: Pointer  # a vector for each level: the costs of the boxes that have not been entered
    leaf: Pointer  # the costs of one leaf


@inline
def take_best(worker: Worker, k: int, real: Any, queries: int) -> Best:
    """Scratch for the results of so many queries at once, which `nth_best` tells apart."""
    costs, rows = take(worker, queries * padded(k), real), take(worker, queries * padded(k), np.int32)
    return Best(k, costs, rows, take(worker, MOST_LEVELS * LANES, real), take(worker, LANES, real))


@inline
def nth_best(best: Best, query: int) -> Best:
    offset = query * padded(best.k)
    return Best(best.k, best.costs + offset, best.rows + offset, best.pending, best.leaf)


@inline
def clear(best: Best) -> None:
    for slot in range(0, best.k, LANES):
        store(best.costs, slot, np.inf)
        store(best.rows, slot, -1)


@inline
def scan_ball(tree: Tree, query: Point, squared_radius: float, best: Best) -> bool:
    """Reads a tree whose points are still in the order of their rows. Gives up, with False, if it finds too few."""
    clear(best)
    found = 0
    for begin in range(0, tree.count, 4 * LANES):
        if begin >= SCAN_POINTS * (found + 2):
            return False
        inside = 0
        for step in range(0, min(4 * LANES, tree.count - begin), LANES):
            inside |= mask_bits(point_distances(tree, begin + step, query) < squared_radius) << step
        while inside:
            best.rows[found] = tree.rows[begin + lowest_bit(inside)]
            found, inside = found + 1, inside & (inside - 1)
            if found == best.k:
                return True
    return True


@jit
def search_tree(tree: Tree, home: int, query: Point, squared_radius: float, best: Best, real: Any) -> None:
    """Searches a ball, or for the nearest points if the radius is negative. It starts at `home`, a leaf or the root."""
    clear(best)
    level, child = tree.levels if home else 0, home
    for above in range(level - 1, -1, -1):
        node = (child - 1) >> 4
        costs = _costs(box_distances(tree, node, query), load(tree.lowest_rows, node * LANES), squared_radius, real)
        store(best.pending, above * LANES, where(lane_numbers() == (child - 1) & 15, np.inf, costs))
        child = node
    worst, worst_row, taken = real(np.inf), np.int32(-1), 0
    # The next step enters the children `first + lane`, for each lane in a mask.
    first, lanes = home, 1
    choices = 2 + best.k // 8  # how many leaves are entered cheapest first, before the rest are read as they come
    while True:
        if first < tree.first_leaf:
            node = first
            costs = _costs(box_distances(tree, node, query), load(tree.lowest_rows, node * LANES), squared_radius, real)
        else:
            while lanes:
                place, lanes = (first + lowest_bit(lanes) - tree.first_leaf) * LANES, lanes & (lanes - 1)
                rows = load(tree.rows, place)
                costs = _costs(point_distances(tree, place, query), rows, squared_radius, real)
                better = mask_bits(_precedes(costs, rows, worst, worst_row))
                if better:
                    taken = insert_lanes(best, taken, costs, tree.rows + place, better)
                    worst, worst_row = best.costs[best.k - 1], best.rows[best.k - 1]
            node, level, choices = (first - 1) >> 4, level - 1, choices - 1
            costs = load(best.pending, level * LANES)
        while True:
            lanes = mask_bits(_precedes(costs, load(tree.lowest_rows, node * LANES), worst, worst_row))
            if lanes:
                break
            if node == 0:
                return
            node, level = (node - 1) >> 4, level - 1
            costs = load(best.pending, level * LANES)
        first, level = node * LANES + 1, level + 1
        if choices > 0 or first < tree.first_leaf:
            lane = lowest_bit(mask_bits(costs == smallest_lane(costs)))
            first, lanes, costs = first + lane, 1, where(lane_numbers() == lane, np.inf, costs)
        else:  # choosing a leaf takes longer than reading it, and a query far from all points reads many
            costs = full(np.inf, real)
        store(best.pending, (level - 1) * LANES, costs)


@inline
def _costs(distances: Vector, rows: Vector, squared_radius: float, real: Any) -> Vector:
    """Large rows may round to equal costs, which is harmless since ties go to the lowest row."""
    return distances if squared_radius < 0 else where(distances < squared_radius, convert(rows, real), np.inf)


@inline
def _precedes(cost: Vector, row: Vector, other_cost: Vector, other_row: Vector) -> Vector:
    return (cost < other_cost) | ((cost == other_cost) & (row < other_row))


@inline
def insert_lanes(best: Best, taken: int, costs: Vector, rows: Pointer, lanes: int) -> int:
    """Inserts some lanes of a leaf into `best`, which has been given `taken` points so far. Returns the new number."""
    store(best.leaf, 0, costs)
    if best.k == 1:
        lanes &= mask_bits(costs == smallest_lane(minimum(costs, np.inf)))
    elif count_bits(lanes) > best.k + 2:  # counting the cheaper lanes for each lane takes as long as two insertions
        cheaper = full(0, np.int32)
        for lane in range(LANES):
            cheaper = where(best.leaf[lane] < costs, cheaper + 1, cheaper)
        lanes &= mask_bits(cheaper < best.k)
    first_costs, first_rows = load(best.costs, 0), load(best.rows, 0)
    while lanes:
        lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
        cost, row = best.leaf[lane], rows[lane]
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
    is_before, is_before_below = cost < costs, cost < below_costs
    # Without a tie, this insertion need not wait for the rows of the last.
    if mask_bits((cost == costs) | (cost == below_costs)):
        is_before, is_before_below = _precedes(cost, row, costs, rows), _precedes(cost, row, below_costs, below_rows)
    rows = where(is_before_below, below_rows, where(is_before, row, rows))
    costs = minimum(costs, maximum(below_costs, cost))
    store(best.costs, slot, costs)
    store(best.rows, slot, rows)
    return costs, rows
