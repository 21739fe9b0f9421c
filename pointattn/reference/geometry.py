"""Sampling, neighbour search and grouping, with a full matrix of distances for each cloud."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from pointattn.packing import Packing


def farthest_point_sample(xyz: Tensor, counts: list[int], starts: list[int], packing: Packing | None) -> Tensor:
    """The samples of every cloud, one cloud after another: (sum of counts,)."""
    picks = [xyz.new_empty(0, dtype=torch.int64)]
    for (first, points), count, start in zip(_clouds(xyz, packing), counts, starts, strict=True):
        nearest = torch.where(points.isfinite().all(-1), torch.inf, -1).to(points.dtype)
        pick = torch.tensor([start], device=xyz.device)
        for _ in range(count):
            picks.append(first + pick)
            nearest = torch.minimum(nearest, squared_distances(points, points[pick])[0])
            nearest[pick] = -2
            pick = nearest.argmax(0, keepdim=True)
    return torch.cat(picks)


def knn(xyz: Tensor, queries: Tensor, k: int, packing: Packing | None, query_packing: Packing | None) -> Tensor:
    """(..., queries, k): the nearest points, nearest first."""
    return _lowest(lambda squared: squared, xyz, queries, k, packing, query_packing)


def ball_query(
    xyz: Tensor, queries: Tensor, radius: float, k: int, packing: Packing | None, query_packing: Packing | None
) -> Tensor:
    """(..., queries, k): the first points within the radius."""
    return _lowest(
        lambda squared: torch.where(squared < radius * radius, 0, torch.inf), xyz, queries, k, packing, query_packing
    )


def chamfer_distance(
    xyz: Tensor, other: Tensor, squared: bool, packing: Packing | None, other_packing: Packing | None
) -> Tensor:
    """(clouds,): the sum of the mean distances in both directions."""
    sums = [xyz.new_empty(0)]
    for (_, points), (_, others) in zip(_clouds(xyz, packing), _clouds(other, other_packing), strict=True):
        offsets = points[:, None] - others[None]
        distances = (offsets.square().sum(-1) if squared else length(offsets)).nan_to_num(torch.inf, torch.inf)
        nearest = [pad(matrix, (0, 1), value=torch.inf).min(1).values for matrix in (distances, distances.T)]
        there, back = (x.sum(0, keepdim=True) / max(len(x), 1) for x in nearest)
        sums.append(there + back)
    return torch.cat(sums)


def length(vectors: Tensor) -> Tensor:
    """The Euclidean norm over the last axis. At 0 its second derivatives are 0, where those of `norm` are NaN."""
    is_zero = (vectors == 0).all(-1)
    return vectors.masked_fill(is_zero[..., None], 1).norm(dim=-1).masked_fill(is_zero, 0)


def group(features: Tensor, index: Tensor) -> Tensor:
    """(batch, points, channels) at (batch, queries, k) gives (batch, queries, k, channels). Index -1 gives 0."""
    cloud = torch.arange(features.shape[0], device=features.device)[:, None, None]
    return pad(features, (0, 0, 0, 1))[cloud, index]


def neighbor_max(features: Tensor, index: Tensor) -> Tensor:
    """(batch, queries, channels). Of equal values, the first in the group takes the gradient."""
    present = (index >= 0)[..., None]
    grouped = group(features, index)
    largest = grouped.masked_fill(~present, -torch.inf).amax(2, keepdim=True)
    wins = present & ((grouped == largest) | grouped.isnan())
    return grouped.gather(2, wins.byte().argmax(2, keepdim=True)).squeeze(2)


def neighbor_sum(features: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """(batch, queries, channels), with a weight for each entry of the index."""
    return (weight[..., None] * group(features, index)).sum(2).to(features.dtype)


def _lowest(
    cost_of: Callable[[Tensor], Tensor],
    xyz: Tensor,
    queries: Tensor,
    k: int,
    packing: Packing | None,
    query_packing: Packing | None,
) -> Tensor:
    """For each query the k points of lowest finite cost, ties to the lowest index, then -1."""
    rows = [xyz.new_empty(0, k, dtype=torch.int64)]
    for (first, points), (_, centres) in zip(_clouds(xyz, packing), _clouds(queries, query_packing), strict=True):
        cost = pad(cost_of(squared_distances(points, centres)), (0, k), value=torch.inf)
        cost, index = cost.sort(stable=True)
        rows.append(torch.where(cost[:, :k].isfinite(), first + index[:, :k], -1))
    return torch.cat(rows).view(*queries.shape[:-1], k)


def squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """(..., centres, points). Whatever is not finite is infinitely far from everything."""
    squared = (centres[..., :, None, :] - points[..., None, :, :]).square().sum(-1)
    return squared.masked_fill(squared.isnan(), torch.inf)


def _clouds(xyz: Tensor, packing: Packing | None) -> Iterator[tuple[int, Tensor]]:
    """The index of each cloud's first point, and its points."""
    if packing is None:
        return ((0, points) for points in xyz)
    return zip(packing.bounds[:-1].tolist(), xyz.split(packing.lengths.tolist()), strict=True)
