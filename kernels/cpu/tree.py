"""The tree that sampling and the searches share: a leaf is one vector of points, and a node one vector of boxes.

Points are ordered as in a k-d tree whose cuts fall between leaves, so that every leaf but the last is full. The tree
needs no links: the root is number 0, and the children of node n are numbers 16 n + 1 to 16 n + 16.

Coordinates keep their own precision, float32 or float64. Functions here are compiled once for each.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.pointers import Pointer, reinterpret
from pointattn.kernels.cpu.records import stride
from pointattn.kernels.cpu.vectors import (
    LANES,
    Vector,
    convert,
    lane_numbers,
    largest_lane,
    load,
    maximum,
    minimum,
    padded,
    smallest_lane,
    store,
    store_first,
    where,
)

MOST_LEVELS = 8
NO_ROW = 2**31 - 1
_BUCKETS = 64
# Scratch for `build`, in int32: a counter for each bucket, and a stack of ranges that are still to be cut.
BUILD_SCRATCH = _BUCKETS + 8 * MOST_LEVELS
# One sort cuts a larger range in four. The last cuts only halve, which leaves boxes that are nearer to cubes.
_QUARTERED_POINTS = 256
_PLANES, _BOXES = 9, 6 * LANES
# The lowest level has a node for every 256 points, and those above it have fewer than one for every 240.
_NODE_POINTS = 120

Point = tuple[float, float, float]


class Tree(NamedTuple):
    """Pointers into the memory of one cloud's tree. A point's place is its position in the order of the leaves."""

    points: Pointer  # planes of x, y and z by place. Padding and points that are not finite are NaN, and come last
    rows: Pointer  # the row of each place within its cloud
    spare: Pointer  # five planes, which are free once the tree is built
    boxes: Pointer  # for each node, six vectors: its children's lowest x, y and z, then their highest
    lowest_rows: Pointer  # for each node, a vector of its children's lowest rows
    count: int  # of points
    plane: int  # the distance between planes
    levels: int  # of nodes
    first_leaf: int  # the number of the leaf that holds places 0 to 15


def as_batch(xyz: Tensor) -> Tensor:
    """Dense or packed coordinates as a kernel reads them: (batch, rows, 3). Call it before the launch."""
    return xyz if xyz.ndim == 3 else xyz.unsqueeze(0)


@inline
def room_for(points: int, clouds: int) -> int:
    """How many coordinates' worth of memory the trees of these clouds need. It is also where the next one starts."""
    return _PLANES * LANES * (points // LANES + 2 * clouds) + (_BOXES + LANES) * (points // _NODE_POINTS + clouds)


@inline
def most_nodes(points: int) -> int:
    return points // _NODE_POINTS + 1


@inline
def tree_at(memory: Pointer, count: int) -> Tree:
    plane, levels, first_leaf = padded(count) + LANES, 1, 1
    while LANES << 4 * levels < count:
        levels, first_leaf = levels + 1, LANES * first_leaf + 1
    rows, boxes = reinterpret(memory + 3 * plane, np.int32), memory + _PLANES * plane
    lowest_rows = reinterpret(boxes + _BOXES * most_nodes(count), np.int32)
    return Tree(memory, rows, memory + 4 * plane, boxes, lowest_rows, count, plane, levels, first_leaf)


@inline
def point_at(tree: Tree, place: int) -> Point:
    return tree.points[place], tree.points[tree.plane + place], tree.points[2 * tree.plane + place]


@inline
def point_distances(tree: Tree, place: int, centre: Point) -> Vector:
    """The squared distances to the leaf that starts at a place, rounded as the reference rounds them."""
    points, plane, (x, y, z) = tree.points + place, tree.plane, centre
    dx, dy, dz = load(points, 0) - x, load(points, plane) - y, load(points, 2 * plane) - z
    return dx * dx + dy * dy + dz * dz


@inline
def box_distances(tree: Tree, node: int, centre: Point) -> Vector:
    """The squared distances to a node's children. They are rounded alike, so no point is nearer than its box."""
    boxes, (x, y, z) = tree.boxes + node * _BOXES, centre
    dx = minimum(maximum(x, load(boxes, 0)), load(boxes, 3 * LANES)) - x
    dy = minimum(maximum(y, load(boxes, LANES)), load(boxes, 4 * LANES)) - y
    dz = minimum(maximum(z, load(boxes, 2 * LANES)), load(boxes, 5 * LANES)) - z
    return dx * dx + dy * dy + dz * dz


@jit
def build(tree: Tree, source: Pointer, xyz: Tensor, grain: int, scratch: Pointer) -> None:
    """Fills the tree from the cloud of `xyz` that starts at `source`.

    Ranges of up to `grain` points are not cut further. That saves time where few searches follow, and makes each
    of them slower but no less exact.
    """
    stack, depth = scratch + _BUCKETS, 1
    # The ranges that are still to be cut lie side by side, so the stack holds only their ends.
    begin, stack[0] = 0, _read_points(tree, source, stride(xyz, 1), stride(xyz, 2))
    while depth:
        end = np.int64(stack[depth - 1])
        if end - begin <= max(grain, LANES):
            begin, depth = end, depth - 1
            continue
        cut = _middle(begin, end)
        if _cut(tree, begin, cut, end, scratch) and end - begin > max(2 * grain, _QUARTERED_POINTS):
            stack[depth], stack[depth + 1], stack[depth + 2] = _middle(cut, end), cut, _middle(begin, cut)
            depth += 3
        else:
            stack[depth], depth = cut, depth + 1
    _measure_boxes(tree)


@inline
def _read_points(tree: Tree, source: Pointer, row_step: int, axis_step: int) -> int:
    """Returns how many are finite."""
    points, plane = tree.points, tree.plane
    for axis in range(3):
        store(points, axis * plane + tree.count, np.nan)
    store(tree.rows, tree.count, NO_ROW)
    finite = others = 0
    other_rows = reinterpret(tree.spare, np.int32)
    for row in range(tree.count):
        point = source + row * row_step
        x, y, z = point[0], point[axis_step], point[2 * axis_step]
        if (x - x) + (y - y) + (z - z) == 0:  # an infinity less itself is NaN
            points[finite], points[plane + finite], points[2 * plane + finite], tree.rows[finite] = x, y, z, row
            finite += 1
        else:
            other_rows[others], others = row, others + 1
    for place in range(finite, tree.count):
        points[place] = points[plane + place] = points[2 * plane + place] = np.nan
        tree.rows[place] = other_rows[place - finite]
    return finite


@inline
def _middle(begin: int, end: int) -> int:
    """The place that halves a range's children: the largest subtrees of which it holds several."""
    child = LANES
    while child * LANES < end - begin:
        child *= LANES
    return begin + (end - begin + child - 1) // child // 2 * child


@inline
def _cut(tree: Tree, begin: int, cut: int, end: int, ends: Pointer) -> bool:
    """Moves the points that lie lowest along the range's longest axis before the cut, give or take a few.

    Returns whether that leaves the range just as well ordered for a cut at any other place.
    """
    values = tree.points
    low, extent = _extent(values, begin, end)
    for axis in range(1, 3):
        other_low, other_extent = _extent(tree.points + axis * tree.plane, begin, end)
        if other_extent > extent:
            values, low, extent = tree.points + axis * tree.plane, other_low, other_extent
    few, is_even = 4 + (end - cut) // 8, True
    # A far outlier leaves most points in one bucket. The bucket at the cut is then sorted in its turn.
    while extent > 0:
        before = end - begin
        begin, end, fullest = _sort_into_buckets(tree, values, begin, cut, end, low, extent, ends)
        is_even &= fullest <= few
        if begin == cut or end - begin <= few or end - begin == before:
            break
        low, extent = _extent(values, begin, end)
    return is_even


@inline
def _extent(values: Pointer, begin: int, end: int) -> tuple[float, float]:
    """The lowest value, and how far the highest lies from it."""
    last = begin + (end - begin - 1) // LANES * LANES
    low = high = where(lane_numbers() < end - last, load(values, last), values[last])
    for place in range(begin, last, LANES):
        low, high = minimum(low, load(values, place)), maximum(high, load(values, place))
    return smallest_lane(low), largest_lane(high) - smallest_lane(low)


@inline
def _sort_into_buckets(
    tree: Tree, values: Pointer, begin: int, cut: int, end: int, low: float, extent: float, ends: Pointer
) -> tuple[int, int, int]:
    """A counting sort, which keeps copies of a point in the order of their rows.

    Returns where the bucket at the cut begins and ends, and the size of the fullest bucket.
    """
    points, spare, plane = tree.points, tree.spare, tree.plane
    spare_rows, bucket_of = reinterpret(spare + 3 * plane, np.int32), reinterpret(spare + 4 * plane, np.int32)
    buckets = _BUCKETS if end - begin > 2 * _BUCKETS else LANES
    scale = buckets / extent
    for place in range(begin, end, LANES):
        store(bucket_of, place, convert(minimum((load(values, place) - low) * scale, buckets - 1), np.int32))
    for bucket in range(0, _BUCKETS, LANES):
        store(ends, bucket, 0)
    for place in range(begin, end):
        ends[bucket_of[place]] += 1
    total = first = begin
    last, fullest = end, 0
    for bucket in range(buckets):
        fullest = max(fullest, ends[bucket])
        ends[bucket], total = total, total + ends[bucket]
        first, last = (total, last) if total <= cut else (first, total if total < last else last)
    for place in range(begin, end):
        bucket = bucket_of[place]
        target = ends[bucket]
        ends[bucket] = target + 1
        spare[target], spare[plane + target] = points[place], points[plane + place]
        spare[2 * plane + target], spare_rows[target] = points[2 * plane + place], tree.rows[place]
    for place in range(begin, end, LANES):
        for axis in range(3):
            store_first(points, axis * plane + place, end - place, load(spare, axis * plane + place))
        store_first(tree.rows, place, end - place, load(spare_rows, place))
    return first, last, fullest


@inline
def _measure_boxes(tree: Tree) -> None:
    """Each child, from the last to the first, writes its box into its parent. An empty box is infinitely far."""
    last_leaf = tree.first_leaf + padded(tree.count) // LANES - 1
    nodes = max(1, (last_leaf + LANES - 1) // LANES)
    for node in range(nodes):
        store(tree.lowest_rows, node * LANES, NO_ROW)
        for side in range(6):
            store(tree.boxes, node * _BOXES + side * LANES, np.inf if side < 3 else -np.inf)
    child = last_leaf
    while child > 0:
        if child >= tree.first_leaf:
            place = (child - tree.first_leaf) * LANES
            lows, highs, step, rows = tree.points + place, tree.points + place, tree.plane, tree.rows + place
        else:
            lows, step, rows = tree.boxes + child * _BOXES, LANES, tree.lowest_rows + child * LANES
            highs = lows + 3 * LANES
        box = tree.boxes + ((child - 1) // LANES * _BOXES + (child - 1) % LANES)
        for axis in range(3):
            box[axis * LANES] = smallest_lane(minimum(load(lows, axis * step), np.inf))
            box[(axis + 3) * LANES] = largest_lane(maximum(load(highs, axis * step), -np.inf))
        tree.lowest_rows[child - 1] = smallest_lane(load(rows, 0))
        child = nodes - 1 if child == tree.first_leaf else child - 1
