"""kNN and ball query. Both keep the k points of lowest key for each query.

For kNN the key is the squared distance's bits and then the row; for a ball it is the row, if the point is inside.
The same formula on a box's gap and lowest row gives a lower bound for the keys of all its points. A box is
skipped only if that bound is too high, so the search is exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu import device, spatial
from pointattn.kernels.gpu.ranking import merge_one, merge_tile, slot_ranks
from pointattn.kernels.gpu.segments import Clouds
from pointattn.kernels.gpu.spatial import (
    FAN,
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
    tile_rows,
    without_nan,
)

# Clouds up to these sizes are scanned, which takes one launch and no sort.
_KNN_SCAN_POINTS = 1024
_BALL_SCAN_POINTS = 4096
# Keys in a tile. One warp runs a program, so that it needs no barrier. The interpreter prefers fewer, larger steps.
_TILE_KEYS = 2**13 if device.INTERPRETED else 2**8
# A larger k takes several searches, each beginning above the last one's keys.
_MOST_SLOT_BITS = 8


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, index: Tensor, distance: Tensor
) -> None:
    """Fill `index` and `distance`, (..., queries, k)."""
    _search(xyz, queries, bounds, query_bounds, None, index, distance)


def ball_query(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, radius: float, index: Tensor
) -> None:
    """Fill `index`, (..., queries, k)."""
    limit = min(radius * radius, torch.finfo(torch.float32).max)
    if xyz.shape[-2] > _BALL_SCAN_POINTS:
        return _search(xyz, queries, bounds, query_bounds, limit, index, None)
    points, centres, rows = Batch(xyz, bounds), Batch(queries, query_bounds), _TILE_KEYS // 32
    device.launch(
        _ball_scan_kernel, centres.tiles(rows), xyz.device,
        points.xyz, points.clouds, centres.xyz, centres.clouds, index, limit, index.shape[-1],
        QUERIES=rows, POINTS=128, num_warps=1,
    )  # fmt: skip


def _search(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, limit: float | None,
    index: Tensor, distance: Tensor | None,
) -> None:  # fmt: skip
    k, length = index.shape[-1], xyz.shape[-2]
    slot_bits = count_slot_bits(k)
    leaf = 2**slot_bits if slot_bits > 3 else 32
    is_self = queries.is_set_to(xyz) and query_bounds is bounds
    points = Batch(xyz, bounds)
    centres = points if is_self else Batch(queries, query_bounds)
    tree: tuple[Tensor, ...] = (points.xyz,)
    order = homes = None
    if limit is not None or length > _KNN_SCAN_POINTS:
        extent = spatial.measure(points)
        curve = spatial.sort_along_curve(points, extent)
        tree = spatial.build_tree(points.xyz, curve, leaf, _levels(length, leaf))
        order = curve.rows
        if not is_self:
            codes, order = spatial.sort_along_curve(centres, extent)
            homes = torch.searchsorted(curve.codes, codes, out_int32=True)
    device.launch(
        _search_kernel, centres.tiles(_TILE_KEYS // leaf), xyz.device,
        tree, points.clouds, points.rows, centres.xyz, centres.clouds, order, homes, index, distance, limit, k,
        SLOT_BITS=slot_bits, LEAF=leaf, QUERIES=_TILE_KEYS // leaf, REPEATS=k > 2**slot_bits, num_warps=1,
    )  # fmt: skip


def count_slot_bits(k: int) -> int:
    """A query keeps 2 to this power of keys at a time."""
    return min(max(2, (k - 1).bit_length()), _MOST_SLOT_BITS)


def _levels(length: int, leaf: int) -> int:
    """How many levels of boxes leave at most FAN top ones over a cloud, wherever it begins."""
    levels = 2
    while leaf * spatial.FAN.value ** (levels - 1) * (spatial.FAN.value - 1) < length:
        levels += 1
    return levels


@triton.jit(do_not_specialize=["total_rows", "k"])
def _search_kernel(
    tree: tl.tuple, clouds: Clouds, total_rows: tl.tensor, queries: tl.tensor, query_clouds: Clouds,
    order: tl.tensor, homes: tl.tensor, index: tl.tensor, distance: tl.tensor, limit: tl.tensor, k: tl.tensor,
    SLOT_BITS: tl.constexpr, LEAF: tl.constexpr, QUERIES: tl.constexpr, REPEATS: tl.constexpr,
) -> None:  # fmt: skip
    """`order` lists the queries along the curve, and `homes` where they fall among the points, if they are others."""
    SLOTS: tl.constexpr = 1 << SLOT_BITS
    cloud, first, query_end = tile_rows(query_clouds, QUERIES)
    if first >= query_end:
        return
    start, end = cloud_rows(clouds, cloud)
    row = first + tl.arange(0, QUERIES)[None, :]
    asked = row < query_end
    if order is not None:
        row = tl.load(order + row, asked, 0)
    centre = without_nan(load_xyz(queries, row, asked))
    home = first + tl.minimum(QUERIES, query_end - first) // 2
    if homes is not None:
        home = tl.minimum(tl.load(homes + home), end - 1)
    span = (start, end, total_rows, home)

    rank = slot_ranks(SLOT_BITS)
    missing = _no_key(limit)
    floor = tl.full((1, QUERIES), -1, missing.dtype)
    for done in range(0, k, SLOTS):
        # A query that is not finite finds nothing, and must not keep the others searching.
        worst = tl.where(is_finite(centre[0], centre[1], centre[2]), missing, -1)
        best = tl.broadcast_to(missing, (SLOTS, QUERIES))
        goal = (centre, floor, rank, rank < k - done)
        if order is None:
            for tile in range(start, end, LEAF):
                at = tile + _slots(LEAF, QUERIES)
                points = load_xyz(tree[0], at, at < end)
                best, worst = _take((points[0], points[1], points[2], at), best, worst, goal, limit, SLOT_BITS, REPEATS)
        else:
            best, worst = _visit(tree, span, -1, best, worst, goal, limit, len(tree) - 1, LEAF, SLOT_BITS, REPEATS)
        floor = worst
        wanted = asked & (rank < k - done)
        store_found(index, distance, row.to(tl.int64) * k + done + rank, wanted, best, missing, clouds, start)


@triton.jit
def store_found(
    index: tl.tensor, distance: tl.tensor, offset: tl.tensor, wanted: tl.tensor, best: tl.tensor, missing: tl.tensor,
    clouds: Clouds, start: tl.tensor,
) -> None:  # fmt: skip
    """Stores the indices and distances that a tile of keys holds. `start` is the first row of their cloud."""
    found = best.to(tl.int32) - (start if clouds.bounds is None else 0)
    _store_tile(index + offset, tl.where(best < missing, found, -1), wanted)
    if distance is not None:
        _store_tile(distance + offset, tl.sqrt_rn((best >> 32).to(tl.int32).to(tl.float32, bitcast=True)), wanted)


@triton.jit
def _visit(
    tree: tl.tuple, span: tl.tuple, parent: tl.tensor, best: tl.tensor, worst: tl.tensor,
    goal: tl.tuple, limit: tl.tensor,
    LEVEL: tl.constexpr, LEAF: tl.constexpr, SLOT_BITS: tl.constexpr, REPEATS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Searches a node's children, which are `tree[LEVEL]`, the most promising first. The root is `parent` -1."""
    start, end, total_rows, home = span
    if LEVEL == 0:
        at = parent * LEAF + _slots(LEAF, best.shape[1])
        points = load_points(tree[0], total_rows, at, (at >= start) & (at < end))
        best, worst = _take(points, best, worst, goal, limit, SLOT_BITS, REPEATS)
    else:
        ROWS: tl.constexpr = LEAF * FAN ** (LEVEL - 1)
        size = (total_rows - 1) // ROWS + 1
        eldest = tl.where(parent < 0, start // ROWS, parent * FAN).to(tl.int32)
        child = tl.arange(0, FAN)
        node = eldest + child
        ours = (node >= start // ROWS) & (node < (end + ROWS - 1) // ROWS)
        boxes = load_boxes(tree[LEVEL], size, node[:, None], ours[:, None])
        keys = _key(tl.min(squared_gap(goal[0], boxes), 1), tl.reshape(boxes[3], (FAN,)), limit)
        # One int32 holds a child's lowest key, rounded down, and its number. The queries' own box goes first.
        queue = tl.where(keys < _no_key(limit), _leading(keys) & -FAN | child, NO_ROW)
        if limit is None:
            queue = tl.where((node == home // ROWS) & (queue < NO_ROW), child - FAN, queue)
        head = tl.min(queue)
        while (head < NO_ROW) & (head & -FAN <= tl.max(_leading(worst))):
            chosen = eldest + (head & (FAN - 1))
            box = load_boxes(tree[LEVEL], size, chosen, True)
            if tl.max((_key(squared_gap(goal[0], box), box[3], limit) < worst).to(tl.int32)) > 0:
                best, worst = _visit(tree, span, chosen, best, worst, goal, limit, LEVEL - 1, LEAF, SLOT_BITS, REPEATS)
            head = tl.min(tl.where(queue > head, queue, NO_ROW))
    return best, worst


@triton.jit
def _take(
    points: tl.tuple, best: tl.tensor, worst: tl.tensor, goal: tl.tuple, limit: tl.tensor,
    SLOT_BITS: tl.constexpr, REPEATS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Merges a tile of points into each query's `best` keys. `worst` is the one that a new key has to beat."""
    centre, floor, rank, wanted = goal
    TILE: tl.constexpr = (points[0].numel // best.shape[1], best.shape[1])
    x, y, z = tl.reshape(points[0], TILE), tl.reshape(points[1], TILE), tl.reshape(points[2], TILE)
    keys = _key(squared_distance(centre, (x, y, z)), tl.reshape(points[3], TILE), limit)
    return merge_keys(keys, best, worst, (floor, rank, wanted), _no_key(limit), SLOT_BITS, REPEATS)


@triton.jit
def merge_keys(
    keys: tl.tensor, best: tl.tensor, worst: tl.tensor, goal: tl.tuple, missing: tl.tensor,
    SLOT_BITS: tl.constexpr, REPEATS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The new `best` and `worst`, given a tile of (points, queries) keys."""
    floor, rank, wanted = goal
    if REPEATS:
        keys = tl.where(keys > floor, keys, missing)
    if keys.shape[0] == best.shape[0]:
        if tl.max((keys < worst).to(tl.int32)) > 0:
            best = merge_tile(best, keys, rank, SLOT_BITS)
            worst = tl.minimum(worst, tl.max(tl.where(wanted, best, -1), 0, keep_dims=True))
    else:  # with few slots a tile seldom holds a better key, so keys enter one at a time
        key = tl.min(keys, 0, keep_dims=True)
        while tl.max((key < worst).to(tl.int32)) > 0:
            best = merge_one(best, tl.where(key < worst, key, missing), rank, SLOT_BITS)
            worst = tl.minimum(worst, tl.max(tl.where(wanted, best, -1), 0, keep_dims=True))
            key = tl.min(tl.where(keys > key, keys, missing), 0, keep_dims=True)
    return best, worst


@triton.jit
def _slots(LEAF: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    """A flattened (LEAF, QUERIES) tile's rows.

    A flat load or store gives each thread keys of one query. For one with two axes, some versions of Triton deal a
    query's keys to different threads, and then every exchange is a shuffle.
    """
    return tl.arange(0, LEAF * QUERIES) // QUERIES


@triton.jit
def _store_tile(target: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(tl.ravel(target), tl.ravel(values), tl.ravel(wanted))


@triton.jit
def nearest_key(squared: tl.tensor, row: tl.tensor) -> tl.tensor:
    # Floats that are not negative order as their bits do.
    bits = tl.where(squared < INF, squared, INF).to(tl.int32, bitcast=True)
    return (bits.to(tl.int64) << 32) | tl.cast(row, tl.uint32).to(tl.int64)


@triton.jit
def _key(squared: tl.tensor, row: tl.tensor, limit: tl.tensor) -> tl.tensor:
    if limit is None:
        key = nearest_key(squared, row)
    else:
        key = tl.where(squared < limit, row, NO_ROW)
    return key


@triton.jit
def _no_key(limit: tl.tensor) -> tl.tensor:
    return _key(tl.full((), INF, tl.float32), 0, limit)


@triton.jit
def _leading(key: tl.tensor) -> tl.tensor:
    """A key's highest 32 bits."""
    return (key >> (key.dtype.primitive_bitwidth - 32)).to(tl.int32)


@triton.jit(do_not_specialize=["k"])
def _ball_scan_kernel(
    xyz: tl.tensor, clouds: Clouds, queries: tl.tensor, query_clouds: Clouds, index: tl.tensor, limit: tl.tensor,
    k: tl.tensor, QUERIES: tl.constexpr, POINTS: tl.constexpr,
) -> None:  # fmt: skip
    """Points come in index order, so a running count gives each its slot, and full balls end the scan."""
    cloud, first, query_end = tile_rows(query_clouds, QUERIES)
    if first >= query_end:
        return
    start, end = cloud_rows(clouds, cloud)
    row = first + tl.arange(0, QUERIES)[:, None]
    centre = load_xyz(queries, row, row < query_end)
    index += row.to(tl.int64) * k
    filled = tl.where(row < query_end, 0, k)
    lane = tl.arange(0, POINTS)[None, :]
    tile = start
    while (tile < end) & (tl.min(filled) < k):
        inside = squared_distance(centre, load_xyz(xyz, tile + lane, tile + lane < end)) < limit
        found = tile + lane - (start if clouds.bounds is None else 0)
        slot = filled + tl.cumsum(inside.to(tl.int32), 1) - 1
        _store_tile(index + slot, tl.broadcast_to(found, slot.shape), inside & (slot < k))
        filled += tl.sum(inside.to(tl.int32), 1, keep_dims=True)
        tile += POINTS
    for done in range(0, k, POINTS):
        unused = (done + lane >= filled) & (done + lane < k)
        _store_tile(index + done + lane, tl.full(unused.shape, -1, tl.int64), unused)
