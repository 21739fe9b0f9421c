"""kNN in more than three dimensions, where a tree would skip little: each query is measured against every point.

Distances are summed from differences. Tensor cores would need the form |q|^2 - 2 q.p + |p|^2, which loses the nearest
neighbours to cancellation when the points lie far from the origin.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu import device
from pointattn.kernels.gpu.ranking import slot_ranks
from pointattn.kernels.gpu.search import count_slot_bits, merge_keys, nearest_key, store_found
from pointattn.kernels.gpu.segments import Clouds, clouds_of, count_tiles
from pointattn.kernels.gpu.spatial import INF, cloud_rows, tile_rows

# A thread loads this many coordinates of a point at once.
_VECTOR = tl.constexpr(4)
# One warp runs a program. Each thread measures `_THREAD_POINTS` points against `_THREAD_QUERIES` queries, so that every
# load serves several pairs. The interpreter prefers fewer, larger steps.
_THREADS = 2**9 if device.INTERPRETED else 32
_THREAD_POINTS, _THREAD_QUERIES = tl.constexpr(8), tl.constexpr(2)


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, index: Tensor, distance: Tensor
) -> None:
    """Fills `index` and `distance`, (..., queries, k)."""
    k, slot_bits = index.shape[-1], count_slot_bits(index.shape[-1])
    leaf = 2**slot_bits if slot_bits > 3 else 32
    lanes = _THREADS * _THREAD_POINTS.value // leaf
    planes = _as_planes(xyz)
    query_planes = planes if queries.is_set_to(xyz) else _as_planes(queries)
    xyz, queries = (x if x.ndim == 3 else x[None] for x in (xyz, queries))
    device.launch(
        _feature_search_kernel, count_tiles(queries, query_bounds, lanes * _THREAD_QUERIES.value), xyz.device,
        planes, clouds_of(xyz, bounds), planes.shape[1], query_planes, clouds_of(queries, query_bounds),
        query_planes.shape[1], planes.shape[0], index, distance, k,
        SLOT_BITS=slot_bits, LEAF=leaf, LANES=lanes, REPEATS=k > 2**slot_bits, num_warps=1,
    )  # fmt: skip


def _as_planes(xyz: Tensor) -> Tensor:
    """(dims / _VECTOR, rows of all clouds, _VECTOR), padded with zeros."""
    if spare := -xyz.shape[-1] % _VECTOR.value:
        xyz = torch.nn.functional.pad(xyz, (0, spare))
    return xyz.unflatten(-1, (-1, _VECTOR.value)).movedim(-2, 0).contiguous().flatten(1, -2)


@triton.jit(do_not_specialize=["total_rows", "total_queries", "plane_count", "k"])
def _feature_search_kernel(
    planes: tl.tensor, clouds: Clouds, total_rows: tl.tensor, query_planes: tl.tensor, query_clouds: Clouds,
    total_queries: tl.tensor, plane_count: tl.tensor, index: tl.tensor, distance: tl.tensor, k: tl.tensor,
    SLOT_BITS: tl.constexpr, LEAF: tl.constexpr, LANES: tl.constexpr, REPEATS: tl.constexpr,
) -> None:  # fmt: skip
    """`LANES` threads share each point, and have queries of their own."""
    SLOTS: tl.constexpr = 1 << SLOT_BITS
    QUERIES: tl.constexpr = LANES * _THREAD_QUERIES
    cloud, first, query_end = tile_rows(query_clouds, QUERIES)
    if first >= query_end:
        return
    start, end = cloud_rows(clouds, cloud)
    row = first + tl.arange(0, QUERIES)[None, :]
    rank = slot_ranks(SLOT_BITS)
    missing = nearest_key(tl.full((), INF, tl.float32), 0)
    floor = tl.full((1, QUERIES), -1, tl.int64)
    for done in range(0, k, SLOTS):
        best, worst = tl.broadcast_to(missing, (SLOTS, QUERIES)), tl.broadcast_to(missing, (1, QUERIES))
        goal = (floor, rank, rank < k - done)
        for tile in range(start, end, LEAF):
            squared = _measure(
                (planes, total_rows, tile, end), (query_planes, total_queries, first, query_end), plane_count,
                LEAF, LANES,
            )  # fmt: skip
            at = tile + tl.arange(0, LEAF)[:, None]
            keys = nearest_key(tl.where(at < end, squared, INF), at)
            best, worst = merge_keys(keys, best, worst, goal, missing, SLOT_BITS, REPEATS)
        floor = worst
        wanted = (row < query_end) & (rank < k - done)
        store_found(index, distance, row.to(tl.int64) * k + done + rank, wanted, best, missing, clouds, start)


@triton.jit
def _measure(
    points: tl.tuple, queries: tl.tuple, plane_count: tl.tensor, LEAF: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """(LEAF, queries) squared distances. Loads are flat, which fixes the thread that gets each row."""
    THREADS: tl.constexpr = LEAF * LANES // _THREAD_POINTS
    slot = tl.arange(0, _THREAD_QUERIES * THREADS)
    point, point_step = _addresses(points, tl.arange(0, LEAF * LANES) // LANES)
    query, query_step = _addresses(queries, slot // THREADS * LANES + slot % LANES)
    total = tl.zeros((_THREAD_QUERIES, _THREAD_POINTS, THREADS), tl.float32)
    for _ in range(plane_count):
        here = tl.reshape(tl.load(point), (1, _THREAD_POINTS, THREADS, _VECTOR))
        offset = here - tl.reshape(tl.load(query), (_THREAD_QUERIES, 1, THREADS, _VECTOR))
        even, odd = tl.split(tl.reshape(offset, (_THREAD_QUERIES, _THREAD_POINTS, THREADS, 2, 2)))
        total = _add_squares(_add_squares(total, even), odd)
        point, query = point + point_step, query + query_step
    by_slot = tl.permute(tl.reshape(total, (_THREAD_QUERIES, LEAF, LANES)), (1, 0, 2))
    return tl.reshape(by_slot, (LEAF, _THREAD_QUERIES * LANES))


@triton.jit
def _add_squares(total: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """One instruction for each square, where `tl.sum` would take half as many again."""
    first, second = tl.split(pairs)
    return tl.fma(second, second, tl.fma(first, first, total))


@triton.jit
def _addresses(source: tl.tuple, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Some rows of the first plane, and the step to the next plane. Rows past the cloud's end repeat its last."""
    planes, rows, first, end = source
    row = tl.minimum(first + slot, end - 1).to(tl.int64)
    return planes + row[:, None] * _VECTOR + tl.arange(0, _VECTOR)[None, :], rows.to(tl.int64) * _VECTOR
