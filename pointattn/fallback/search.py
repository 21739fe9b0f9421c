"""Neighbour search: a scan in small chunks for small clouds, and SciPy's KD-tree for the rest."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pointattn.fallback import tree
from pointattn.fallback.padded import padded_batches

# Distances held at once: they stay in a CPU's cache, or fill an accelerator.
_CPU_CHUNK, _DEVICE_CHUNK = 2**16, 2**23
# An accelerator scans this many points sooner than the host searches a tree.
_DEVICE_SCAN_POINTS = 2**15
# A CPU scans this many sooner than a tree finds even a small ball.
_BALL_SCAN_POINTS = 512


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, index: Tensor, distance: Tensor
) -> None:
    """Fill `index` and `distance`, (..., queries, k)."""
    k = index.shape[-1]
    for points, centres in padded_batches((xyz, bounds), (queries, query_bounds)):
        batch, query_batch = points.read(xyz), centres.read(queries)
        found = index.new_full((*query_batch.shape[:2], k), -1)
        apart = distance.new_full(found.shape, torch.inf)
        if _scans(batch, query_batch, cpu_points=32):
            _scan_nearest(batch, query_batch, found, apart)
        else:
            for cloud in range(len(batch)):
                results = tree.nearest(batch[cloud].cpu().numpy(), query_batch[cloud].cpu().numpy(), k)
                found[cloud], apart[cloud] = (torch.from_numpy(result) for result in results)
        centres.write(index, points.renumbered(found))
        centres.write(distance, apart)


def ball_query(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, radius: float, index: Tensor
) -> None:
    """Fill `index`, (..., queries, k)."""
    k = index.shape[-1]
    for points, centres in padded_batches((xyz, bounds), (queries, query_bounds)):
        batch, query_batch = points.read(xyz), centres.read(queries)
        if _scans(batch, query_batch, cpu_points=_BALL_SCAN_POINTS):
            found = _scan_ball(batch, query_batch, radius, k)
        else:
            clouds = zip(batch.cpu(), query_batch.cpu(), strict=True)
            found = torch.stack([_split_ball(*cloud, radius, k) for cloud in clouds]).to(index.device)
        centres.write(index, points.renumbered(found))


def _scans(xyz: Tensor, queries: Tensor, cpu_points: int) -> bool:
    """Whether a scan beats a tree: the clouds are small, or too few queries would repay building it."""
    points, count = xyz.shape[1], queries.shape[1]
    return points <= (cpu_points if xyz.is_cpu else _DEVICE_SCAN_POINTS) or count <= 8 or points * count <= 2**13


def _split_ball(xyz: Tensor, queries: Tensor, radius: float, k: int) -> Tensor:
    """One cloud on the CPU. Balls that hold few points are listed; fuller ones try each half of the index range.

    So the cost follows k, and not the size of the balls. A few probes guess that size, which only affects speed.
    """
    if _scans(xyz[None], queries[None], cpu_points=4 * k):
        return _scan_ball(xyz[None], queries[None], radius, k)[0]
    probes = _squared_distances(xyz[None], queries[None, :: 1 + len(queries) // 9][:, :8])
    typical = sum(int(squared.lt_(radius * radius).sum()) for _, squared in probes) // 8
    if typical > 2 * k:
        found, crowded = torch.full((len(queries), k), -1, device="cpu"), torch.arange(len(queries), device="cpu")
    elif len(xyz) <= _BALL_SCAN_POINTS + 64 * typical:
        return _scan_ball(xyz[None], queries[None], radius, k)[0]
    else:
        found, crowded = (torch.from_numpy(result) for result in tree.within(xyz.numpy(), queries.numpy(), radius, k))
    if len(crowded):
        half = len(xyz) // 2
        found[crowded] = _split_ball(xyz[:half], queries[crowded], radius, k)
        unfilled = crowded[found[crowded, -1] < 0]
        early, late = found[unfilled], _split_ball(xyz[half:], queries[unfilled], radius, k)
        slot = torch.arange(k, device="cpu") - (early >= 0).sum(1, keepdim=True)
        late = late.gather(1, slot.clamp(min=0))
        found[unfilled] = torch.where((slot < 0) | (late < 0), early, half + late)
    return found


def _scan_nearest(xyz: Tensor, queries: Tensor, index: Tensor, distance: Tensor) -> None:
    k = min(index.shape[-1], xyz.shape[1])
    number = torch.arange(xyz.shape[1], device=xyz.device)
    for chunk, squared in _squared_distances(xyz, queries):
        # Floats that are not negative order as their bits do, so one integer ranks by distance and then by index.
        bits = squared.nan_to_num_(torch.inf, torch.inf).view(torch.int32)
        keys = torch.add(number, bits, alpha=2**32).topk(k, largest=False).values
        nearest = (keys >> 32).int().view(torch.float32)
        index[chunk][..., :k] = torch.where(nearest < torch.inf, keys & (2**32 - 1), -1)
        distance[chunk][..., :k] = nearest.sqrt()


def _scan_ball(xyz: Tensor, queries: Tensor, radius: float, k: int) -> Tensor:
    index = xyz.new_full((*queries.shape[:2], k), -1, dtype=torch.int64)
    ranks = torch.arange(1, k + 1, dtype=xyz.dtype, device=xyz.device)
    for chunk, squared in _squared_distances(xyz, queries):
        inside = squared.lt_(radius * radius).cumsum_(-1)
        index[chunk] = torch.searchsorted(inside, ranks.expand(*inside.shape[:2], k).contiguous())
    return index.masked_fill_(index == xyz.shape[1], -1)


def _squared_distances(xyz: Tensor, queries: Tensor) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Chunks of (clouds, queries), each with its (clouds, queries, points) squared distances, in one buffer."""
    if not (xyz.numel() and queries.numel()):
        return
    rows = max(1, (_CPU_CHUNK if xyz.is_cpu else _DEVICE_CHUNK) // xyz.shape[1])
    clouds = max(1, rows // queries.shape[1])
    planes, query_planes = (
        xyz.permute(2, 0, 1).contiguous()[:, :, None],
        queries.permute(2, 0, 1).contiguous()[..., None],
    )
    buffer = xyz.new_empty(0)
    for cloud in range(0, len(xyz), clouds):
        for row in range(0, queries.shape[1], rows):
            chunk = slice(cloud, cloud + clouds), slice(row, row + rows)
            here, centres = planes[:, chunk[0]], query_planes[:, chunk[0], chunk[1]]
            x, y, z = torch.sub(here, centres, out=buffer.resize_(3, *centres.shape[1:3], xyz.shape[1]))
            yield chunk, x.mul_(x).addcmul_(y, y).addcmul_(z, z)
