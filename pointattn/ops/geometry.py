"""Farthest point sampling and neighbour search.

Coordinates are float32 or float64, in three dimensions or more. Above three, only kNN in float32 has kernels. Bounds
are None for a dense batch.
"""

from typing import Any

import torch
from torch import Tensor

from pointattn.backend import implementation, resolve_backend
from pointattn.interfaces import Backend
from pointattn.ops import geometry_formulas as formulas
from pointattn.ops.operator import Operator


def farthest_point_sample(
    xyz: Tensor, bounds: Tensor | None, sample_bounds: Tensor | None, host_bounds: Tensor | None,
    host_sample_bounds: Tensor | None, count: int, start: int, backend: str, starts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`count` is the number of samples in each cloud, or in all of them if there are `sample_bounds`.

    `starts`, (clouds,) int64 on any device, takes the place of `start`.
    """
    longest = check_sample_sizes(xyz, host_bounds, host_sample_bounds, count, start if starts is None else starts)
    index = _empty_samples(xyz, bounds, sample_bounds, host_bounds, host_sample_bounds, count)
    if index.numel():
        first = start if starts is None else starts.contiguous().to(xyz.device, non_blocking=xyz.is_cuda)
        _implementation(backend, xyz).sampling.farthest_point_sample(xyz, bounds, longest, first, index, sample_bounds)
    return index


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, k: int, backend: str
) -> tuple[Tensor, Tensor]:
    """The index and the distance, both (..., queries, k)."""
    index, distance = _empty_nearest(xyz, queries, bounds, query_bounds, k)
    if not (xyz.numel() and queries.numel()):
        return index.fill_(-1), distance.fill_(torch.inf)
    if xyz.shape[-1] > 3 and xyz.dtype == torch.float32:
        implementation(backend, xyz).feature_search.knn(xyz, queries, bounds, query_bounds, index, distance)
    else:
        _implementation(backend, xyz).search.knn(xyz, queries, bounds, query_bounds, index, distance)
    return index, distance


def ball_query(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, k: int, radius: float,
    backend: str,
) -> Tensor:  # fmt: skip
    """The index, (..., queries, k)."""
    check_radius(radius)
    index = _empty_neighbors(xyz, queries, bounds, query_bounds, k)
    if not (xyz.numel() and queries.numel()):
        return index.fill_(-1)
    _implementation(backend, xyz).search.ball_query(xyz, queries, bounds, query_bounds, radius, index)
    return index


def check_radius(radius: float) -> None:
    """Require a radius that is neither negative nor NaN."""
    if not radius >= 0:
        raise ValueError(f"radius must be 0 or more; got {radius}")


def check_sample_sizes(
    xyz: Tensor, bounds: Tensor | None, sample_bounds: Tensor | None, count: int, start: int | Tensor
) -> int:
    """Require that every cloud holds its samples and its start. Bounds are on the CPU. Returns the longest length."""
    is_uniform = bounds is None and sample_bounds is None
    if is_uniform and not isinstance(start, Tensor) and (count == 0 or max(count, start + 1) <= xyz.shape[1]):
        return xyz.shape[1]
    lengths = torch.full(xyz.shape[:1], xyz.shape[1], device="cpu") if bounds is None else bounds.diff()
    counts = torch.full_like(lengths, count) if sample_bounds is None else sample_bounds.diff()
    starts = torch.as_tensor(start, device="cpu").expand_as(lengths)
    for cloud in ((counts > lengths) | ((counts > 0) & ((starts >= lengths) | (starts < 0)))).nonzero()[:1, 0].tolist():
        if starts[cloud] < 0:
            raise ValueError(f"start must be 0 or more; got {starts[cloud]} for cloud {cloud}")
        wanted = f"count is {counts[cloud]}" if counts[cloud] > lengths[cloud] else f"start is {starts[cloud]}"
        raise ValueError(f"{wanted}, but cloud {cloud} has only {lengths[cloud]} points")
    return max(lengths.tolist(), default=0)


def _implementation(backend: str, xyz: Tensor) -> Backend:
    """The CPU kernels take float64 coordinates, and the GPU kernels leave them to the fallback.

    They are never narrowed to float32 around an origin, since no one origin serves a cloud whose parts lie far apart.
    """
    if xyz.shape[-1] > 3:
        return implementation("torch", xyz)
    if xyz.dtype != torch.float64:
        return implementation(backend, xyz)
    if resolve_backend(backend, xyz.device, torch.float32)[0] == "numba":
        return implementation("numba", xyz.new_empty(0, dtype=torch.float32))
    return implementation("torch", xyz)


def _empty_samples(
    xyz: Tensor, bounds: Tensor | None, sample_bounds: Tensor | None, _host_bounds: Tensor | None,
    _host_sample_bounds: Tensor | None, count: int, *_: object,
) -> Tensor:  # fmt: skip
    clouds = xyz.shape[0] if bounds is None else bounds.shape[0] - 1
    return xyz.new_empty((clouds, count) if sample_bounds is None else (count,), dtype=torch.int64)


def _empty_neighbors(
    _xyz: Tensor, queries: Tensor, _bounds: Tensor | None, _query_bounds: Tensor | None, k: int, *_: object
) -> Tensor:
    return queries.new_empty((*queries.shape[:-1], k), dtype=torch.int64)


def _empty_nearest(xyz: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    index = _empty_neighbors(xyz, *arguments)
    return index, torch.empty_like(index, dtype=xyz.dtype)


FARTHEST_POINT_SAMPLE = Operator(farthest_point_sample, _empty_samples, formula=formulas.farthest_point_sample)
KNN = Operator(knn, _empty_nearest, formula=formulas.knn)
BALL_QUERY = Operator(ball_query, _empty_neighbors, formula=formulas.ball_query)
