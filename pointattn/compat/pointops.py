"""A stand-in for the searches, sampling, grouping and interpolation of Pointcept's `pointops`.

Points are packed, (total, 3), and `offset` is the end of each cloud. Indices are int32 and count along the packed
axis. A missing neighbour has the index -1 and the distance 1e5. Searches give the coordinates no gradient.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pointattn import functional as F
from pointattn.assertions import is_free_to_read
from pointattn.backend import current_backend
from pointattn.checks import check_float, check_integer, check_shape
from pointattn.compat.offsets import read_offset
from pointattn.compat.unsupported import missing_names
from pointattn.functional.coordinates import read_search
from pointattn.ops.grouping import NEIGHBOR_SUM
from pointattn.packing import Packing
from pointattn.portable import add_tiny
from pointattn.scores import sum_dtype

__all__ = [
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
]
__getattr__ = missing_names("pointops")

_MISSING_DISTANCE = 1e5
# A point this near to a query is in its ball whatever the radii, so that a centre finds itself.
_TOUCHING = math.sqrt(1e-5)
# The original has room for this many points of a ball, and writes past its buffer if there are more.
_BALL_POINTS = 2048
_CHUNK_QUERIES = 4096


def knn_query(
    nsample: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None, new_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The nearest points to each query, nearest first.

    Args:
        nsample: how many.
        xyz: (total, 3).
        offset: (clouds,).
        new_xyz: (queries, 3). Without it or without `new_offset`, the points are the queries.
        new_offset: (clouds,).

    Returns:
        The index and the distance, both (queries, nsample).
    """
    return _as_found(*_nearest(nsample, xyz, offset, new_xyz, new_offset))


def ball_query(
    nsample: int, max_radius: float, min_radius: float, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The points between two radii of each query, nearest first. A fuller ball gives evenly spaced ones of them.

    The original sorts its candidates only in part, so it orders a ball differently and thins a full one differently.

    Args:
        nsample: how many.
        max_radius: points are nearer than this. Only the first 2,048 rows within it are considered.
        min_radius: points are at least this far, or else within 0.0032 of the query.
        xyz: (total, 3).
        offset: (clouds,).
        new_xyz: (queries, 3). Without it or without `new_offset`, the points are the queries.
        new_offset: (clouds,).

    Returns:
        The index and the distance, both (queries, nsample).
    """

    def choose(distance: Tensor) -> Tensor:
        count = distance.isfinite().sum(1, keepdim=True).clamp(min=nsample)
        return distance.argsort(dim=1, stable=True).gather(
            1, torch.arange(nsample, device=xyz.device) * count // nsample
        )

    return _choose_in_balls(choose, nsample, max_radius, min_radius, *_read_search(xyz, offset, new_xyz, new_offset))


def random_ball_query(
    nsample: int, max_radius: float, min_radius: float, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Random points between two radii of each query.

    Args:
        nsample: how many.
        max_radius: points are nearer than this. At most 2,048 random points within it are considered.
        min_radius: points are at least this far, or else within 0.0032 of the query.
        xyz: (total, 3).
        offset: (clouds,).
        new_xyz: (queries, 3). Without it or without `new_offset`, the points are the queries.
        new_offset: (clouds,).

    Returns:
        The index and the distance, both (queries, nsample).
    """

    def choose(distance: Tensor) -> Tensor:
        return distance.isinf().byte().argsort(dim=1, stable=True)[:, :nsample]

    xyz, queries, packing, query_packing = _read_search(xyz, offset, new_xyz, new_offset)
    order = torch.randperm(len(xyz), device=xyz.device)
    order = order[packing.batch_on(xyz.device)[order].argsort(stable=True)]
    index, distance = _choose_in_balls(
        choose, nsample, max_radius, min_radius, xyz[order], queries, packing, query_packing
    )
    return F.group(order[:, None] + 1, index)[..., 0].int() - 1, distance


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Farthest point sampling from each cloud's first point. Like the original, it waits for the GPU.

    Args:
        xyz: (total, 3).
        offset: (clouds,).
        new_offset: (clouds,), the end of each cloud's samples.

    Returns:
        (samples,).
    """
    return F.farthest_point_sample(xyz, Packing.from_offset(new_offset), packing=Packing.from_offset(offset)).int()


def grouping(idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False) -> Tensor:
    """The features of each query's neighbours, and 0 for a missing one.

    Args:
        idx: (queries, nsample).
        feat: (total, channels).
        xyz: (total, 3).
        new_xyz: (queries, 3). By default the points are the queries.
        with_xyz: whether each neighbour's offset from its query comes before the features.

    Returns:
        (queries, nsample, channels), or with 3 more channels. 16-bit features give float32.
    """
    features = grouping2(feat, idx)
    if not with_xyz:
        return features
    centres = xyz if new_xyz is None else new_xyz
    check_shape("xyz", xyz, (feat.shape[0], 3))
    check_shape("new_xyz", centres, (idx.shape[0], 3))
    offsets = (F.group(xyz, idx) - centres[:, None]).masked_fill(idx[..., None] < 0, 0)
    return torch.cat([offsets.to(features.dtype), features], -1)


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    """`grouping` without coordinates.

    Args:
        input: (total, channels).
        idx: (queries, nsample).

    Returns:
        (queries, nsample, channels).
    """
    check_shape("the features", input, ("total", "channels"))
    check_shape("idx", idx, ("queries", "nsample"))
    return F.group(input.to(sum_dtype(input)), idx)


def interpolation(xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3) -> Tensor:
    """Carry features to the queries from their nearest points, weighted by 1 / (distance + 1e-8).

    Args:
        xyz: (total, 3).
        new_xyz: (queries, 3).
        feat: (total, channels).
        offset: (clouds,).
        new_offset: (clouds,).
        k: how many points. A smaller cloud uses those that it has.

    Returns:
        (queries, channels). 16-bit features give float32.
    """
    index, distance = _nearest(k, xyz, offset, new_xyz, new_offset)
    check_shape("feat", feat, (xyz.shape[0], "channels"))
    check_float("feat", feat, xyz.device)
    features = feat.to(sum_dtype(feat))
    weight = add_tiny(distance, 1e-8).reciprocal()
    weight = weight / weight.sum(1, keepdim=True).clamp(min=torch.finfo(weight.dtype).tiny)
    return NEIGHBOR_SUM(features[None], index[None], weight[None].to(features.dtype), current_backend())[0]


def interpolation2(
    xyz: Tensor, new_xyz: Tensor, input: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """The same as `interpolation`.

    Args:
        xyz: (total, 3).
        new_xyz: (queries, 3).
        input: (total, channels).
        offset: (clouds,).
        new_offset: (clouds,).
        k: how many points.

    Returns:
        (queries, channels).
    """
    return interpolation(xyz, new_xyz, input, offset, new_offset, k)


def knn_query_and_group(
    feat: Tensor, xyz: Tensor, offset: Tensor | None = None, new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None, idx: Tensor | None = None, nsample: int | None = None, with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`knn_query`, unless `idx` is given, and then `grouping`.

    Args:
        feat: (total, channels).
        xyz: (total, 3).
        offset: (clouds,).
        new_xyz: (queries, 3). By default the points are the queries.
        new_offset: (clouds,).
        idx: (queries, nsample), or None to search.
        nsample: how many neighbours to search for.
        with_xyz: whether each neighbour's offset from its query comes before the features.

    Returns:
        The groups, as `grouping` gives them, and the index.
    """
    if idx is None:
        if offset is None or nsample is None:
            raise TypeError("give either idx, or offset and nsample")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def ball_query_and_group(
    feat: Tensor, xyz: Tensor, offset: Tensor | None = None, new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None, idx: Tensor | None = None, max_radio: float | None = None, min_radio: float = 0,
    nsample: int | None = None, with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`ball_query`, unless `idx` is given, and then `grouping`.

    Args:
        feat: (total, channels).
        xyz: (total, 3).
        offset: (clouds,).
        new_xyz: (queries, 3). By default the points are the queries.
        new_offset: (clouds,).
        idx: (queries, nsample), or None to search.
        max_radio: the outer radius, as the original spells it.
        min_radio: the inner radius.
        nsample: how many neighbours to search for.
        with_xyz: whether each neighbour's offset from its query comes before the features.

    Returns:
        The groups, as `grouping` gives them, and the index.
    """
    if idx is None:
        if offset is None or nsample is None or max_radio is None:
            raise TypeError("give either idx, or offset, nsample and max_radio")
        idx, _ = ball_query(nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def query_and_group(
    nsample: int, xyz: Tensor, new_xyz: Tensor | None, feat: Tensor, idx: Tensor | None, offset: Tensor,
    new_offset: Tensor, dilation: int = 0, with_feat: bool = True, with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Group every (dilation + 1)-th of the nearest points. A cloud too small for that is spread over all slots.

    Args:
        nsample: how many.
        xyz: (total, 3).
        new_xyz: (queries, 3), or None for the points.
        feat: (total, channels).
        idx: (queries, nsample), or None to search.
        offset: (clouds,).
        new_offset: (clouds,).
        dilation: how many points to skip after each.
        with_feat: whether to group at all.
        with_xyz: whether each neighbour's offset from its query comes before the features.

    Returns:
        The groups, as `grouping` gives them, and the index. Without `with_feat`, only the index.
    """
    if idx is None:
        found, _ = knn_query(1 + (nsample - 1) * (dilation + 1), xyz, offset, new_xyz, new_offset)
        # The slots are rounded as in the original, which also waits for the GPU here.
        last = ((found >= 0).sum(1, keepdim=True) - 1).clamp(min=0).cpu().double()
        skipped = last / max(nsample - 1, 1) - 1
        idx = found.gather(1, ((skipped + 1) * torch.arange(nsample, device="cpu")).long().to(found.device))
    return (grouping(idx, feat, xyz, new_xyz, with_xyz), idx) if with_feat else idx


def offset2batch(offset: Tensor) -> Tensor:
    """The cloud of each point, (total,) int64, from `offset`, (clouds,)."""
    return Packing.from_offset(offset).batch_on(offset.device)


def batch2offset(batch: Tensor) -> Tensor:
    """The end of each cloud, (clouds,) int32, from `batch`, (total,)."""
    return batch.bincount().cumsum(0).int()


def _read_search(
    xyz: Tensor, offset: Tensor, new_xyz: Tensor | None, new_offset: Tensor | None
) -> tuple[Tensor, Tensor, Packing, Packing]:
    """The points and the queries, detached, and their packings."""
    check_shape("xyz", xyz, ("total", 3))
    packing = query_packing = read_offset("offset", offset, xyz.shape[0])
    if new_xyz is None or new_offset is None:
        new_xyz, new_offset = xyz, offset
    check_shape("new_xyz", new_xyz, ("queries", 3))
    if new_offset is not offset:
        query_packing = read_offset("new_offset", new_offset, new_xyz.shape[0])
    xyz, new_xyz, _ = read_search(xyz.detach(), new_xyz.detach(), packing, query_packing, name="new_xyz")
    return xyz, new_xyz, packing, query_packing


def _nearest(
    k: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None, new_offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    xyz, queries, packing, query_packing = _read_search(xyz, offset, new_xyz, new_offset)
    return F.knn(xyz, queries, k, packing=packing, query_packing=query_packing)


def _choose_in_balls(
    choose: Callable[[Tensor], Tensor], nsample: int, max_radius: float, min_radius: float, xyz: Tensor,
    queries: Tensor, packing: Packing, query_packing: Packing,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`choose` gets the distances of each ball's points, with inf for those left out, and returns `nsample` slots."""
    check_integer("nsample", nsample, 1)
    if not min_radius < max_radius:
        raise ValueError(f"min_radius must be less than max_radius; got {min_radius} and {max_radius}")
    radius, width = max(max_radius, _TOUCHING), max(nsample, min(_BALL_POINTS, xyz.shape[0]))
    bounds, found = query_packing.bounds_on(xyz.device), []
    for number, centres in enumerate(queries.split(_CHUNK_QUERIES)):
        chunk = Packing.unchecked((bounds - number * _CHUNK_QUERIES).clamp(0, centres.shape[0]), centres.shape[0])
        index = F.ball_query(xyz, centres, radius, width, packing=packing, query_packing=chunk)
        if is_free_to_read(index) and index.numel():  # most slots are empty, and a CPU can tell without waiting
            index = index[:, : max(nsample, int((index.amax(0) >= 0).sum()))]
        distance = (F.group(xyz, index) - centres[:, None]).norm(dim=-1)
        distance.masked_fill_((index < 0) | ((distance < min_radius) & (distance > _TOUCHING)), torch.inf)
        slots = choose(distance)
        found.append(_as_found(index.gather(1, slots), distance.gather(1, slots)))
    return torch.cat([index for index, _ in found]), torch.cat([distance for _, distance in found])


def _as_found(index: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
    missing = distance.isinf()
    return index.int().masked_fill_(missing, -1), distance.float().masked_fill_(missing, _MISSING_DISTANCE)
