"""Neighbour search: a scan, in chunks of queries."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pointattn.fallback import host
from pointattn.fallback.padded import padded_batches

# Differences of coordinates held at once.
_CHUNK = 3 * 2**21
# Larger clouds are searched on the host.
_DEVICE_POINTS = 2**15


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, index: Tensor, distance: Tensor
) -> None:
    """Fill `index` and `distance`, (..., queries, k)."""
    is_features = xyz.shape[-1] > 3 and xyz.dtype == torch.float32
    if host.can_help(xyz) if is_features else _is_for_host(xyz, bounds):
        from pointattn.kernels.cpu import feature_search, search

        kernel = feature_search.knn if is_features else search.knn
        host.run(kernel, [index, distance], xyz, queries, bounds, query_bounds, index, distance)
        return
    for points, centres in padded_batches((xyz, bounds), (queries, query_bounds)):
        batch, query_batch, k = points.read(xyz), centres.read(queries), min(index.shape[-1], points.length)
        found = index.new_full((*query_batch.shape[:2], index.shape[-1]), -1)
        apart = distance.new_full(found.shape, torch.inf)
        for chunk, squared in _squared_distances(batch, query_batch):
            apart[chunk][..., :k], found[chunk][..., :k] = _lowest(squared.nan_to_num_(torch.inf, torch.inf), k)
        centres.write(index, points.renumbered(found.masked_fill_(apart.isinf(), -1)))
        centres.write(distance, apart.sqrt_())


def ball_query(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, radius: float, index: Tensor
) -> None:
    """Fill `index`, (..., queries, k)."""
    if _is_for_host(xyz, bounds):
        from pointattn.kernels.cpu import search

        host.run(search.ball_query, [index], xyz, queries, bounds, query_bounds, radius, index)
        return
    ranks = torch.arange(1, index.shape[-1] + 1, device=xyz.device)
    for points, centres in padded_batches((xyz, bounds), (queries, query_bounds)):
        batch, query_batch = points.read(xyz), centres.read(queries)
        found = index.new_full((*query_batch.shape[:2], len(ranks)), -1)
        for chunk, squared in _squared_distances(batch, query_batch):
            found[chunk] = _find_marked(squared < radius * radius, ranks.expand_as(found[chunk]))
        centres.write(index, points.renumbered(found.masked_fill_(found == points.length, -1)))


def sum_squares(offsets: Tensor) -> Tensor:
    """The sum of squares along the first axis. It overwrites the offsets."""
    squares = offsets.square_()
    return squares[0].add_(squares[1]).add_(squares[2]) if len(squares) == 3 else squares.sum(0)


def _is_for_host(xyz: Tensor, bounds: Tensor | None) -> bool:
    if xyz.shape[-1] > 3 or not host.can_help(xyz):
        return False
    return (xyz.shape[1] if bounds is None else int(bounds.diff().max())) > _DEVICE_POINTS


def _lowest(squared: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k lowest values along the last axis, and their indices. Unlike `topk`, it gives ties to the lowest index."""
    if k == 1:
        return squared.min(-1, keepdim=True)
    values, index = squared.topk(k, largest=False)
    is_last = values == values[..., -1:]
    index = torch.where(is_last, _find_marked(squared == values[..., -1:], is_last.cumsum(-1)), index).sort().values
    values, order = squared.gather(-1, index).sort(stable=True)
    return values, index.gather(-1, order)


def _find_marked(marks: Tensor, ranks: Tensor) -> Tensor:
    """Where the marks of these ranks lie along the last axis. Ranks count from 1; one too high gives the length."""
    return torch.searchsorted(marks.cumsum(-1, dtype=torch.int32), ranks.int().contiguous())


def _squared_distances(xyz: Tensor, queries: Tensor) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Chunks of (clouds, queries), each with its (clouds, queries, points) squared distances, in one buffer."""
    if not (xyz.numel() and queries.numel()):
        return
    rows = max(1, _CHUNK // xyz[0].numel())
    clouds = max(1, rows // queries.shape[1])
    planes, query_planes = (x.permute(2, 0, 1).contiguous() for x in (xyz, queries))
    buffer = xyz.new_empty(0)
    for cloud in range(0, len(xyz), clouds):
        for row in range(0, queries.shape[1], rows):
            chunk = slice(cloud, cloud + clouds), slice(row, row + rows)
            here, centres = planes[:, chunk[0], None], query_planes[:, chunk[0], chunk[1], None]
            yield chunk, sum_squares(torch.sub(here, centres, out=buffer.resize_(*centres.shape[:3], xyz.shape[1])))
