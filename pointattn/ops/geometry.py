"""Farthest point sampling and neighbour search. Coordinates are float32 or float64; bounds are None when dense."""

import torch
from torch import Tensor

from pointattn.backend import implementation
from pointattn.ops.operator import Operator

_ORIGIN_SAMPLES = 15


def farthest_point_sample(
    xyz: Tensor, bounds: Tensor | None, sample_bounds: Tensor | None, host_bounds: Tensor | None,
    host_sample_bounds: Tensor | None, count: int, start: int, backend: str,
) -> Tensor:  # fmt: skip
    """`count` is the number of samples in each cloud, or in all of them if there are `sample_bounds`."""
    longest = check_sample_sizes(xyz, host_bounds, host_sample_bounds, count, start)
    index = _empty_samples(xyz, bounds, sample_bounds, host_bounds, host_sample_bounds, count)
    if index.numel():
        (xyz,) = _narrowed((xyz, bounds))
        implementation(backend, xyz).sampling.farthest_point_sample(xyz, bounds, longest, start, index, sample_bounds)
    return index


def knn(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, k: int, backend: str
) -> tuple[Tensor, Tensor]:
    """The index and the float32 distance, both (..., queries, k)."""
    index, distance = _empty_neighbors(queries, k), _empty_neighbors(queries, k, torch.float32)
    if not (xyz.numel() and queries.numel()):
        return index.fill_(-1), distance.fill_(torch.inf)
    xyz, queries = _narrowed((xyz, bounds), (queries, query_bounds))
    implementation(backend, xyz).search.knn(xyz, queries, bounds, query_bounds, index, distance)
    return index, distance


def ball_query(
    xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None, k: int, radius: float,
    backend: str,
) -> Tensor:  # fmt: skip
    """The index, (..., queries, k)."""
    check_radius(radius)
    index = _empty_neighbors(queries, k)
    if not (xyz.numel() and queries.numel()):
        return index.fill_(-1)
    xyz, queries = _narrowed((xyz, bounds), (queries, query_bounds))
    implementation(backend, xyz).search.ball_query(xyz, queries, bounds, query_bounds, radius, index)
    return index


def check_radius(radius: float) -> None:
    """Require a radius that is neither negative nor NaN."""
    if not radius >= 0:
        raise ValueError(f"radius must be 0 or more; got {radius}")


def check_sample_sizes(xyz: Tensor, bounds: Tensor | None, sample_bounds: Tensor | None, count: int, start: int) -> int:
    """Require that every cloud holds its samples and its start. Bounds are on the CPU. Returns the longest length."""
    if bounds is None and sample_bounds is None and (count == 0 or max(count, start + 1) <= xyz.shape[1]):
        return xyz.shape[1]
    lengths = torch.full(xyz.shape[:1], xyz.shape[1], device="cpu") if bounds is None else bounds.diff()
    counts = torch.full_like(lengths, count) if sample_bounds is None else sample_bounds.diff()
    for cloud in ((counts > lengths) | ((counts > 0) & (start >= lengths))).nonzero()[:1, 0].tolist():
        wanted = f"count is {counts[cloud]}" if counts[cloud] > lengths[cloud] else f"start is {start}"
        raise ValueError(f"{wanted}, but cloud {cloud} has only {lengths[cloud]} points")
    return max(lengths.tolist(), default=0)


def _narrowed(*clouds: tuple[Tensor, Tensor | None]) -> list[Tensor]:
    """Coordinates, given with their bounds, in float32. Those in float64 first lose an origin in the first's cloud."""
    if clouds[0][0].dtype != torch.float64:
        return [xyz for xyz, _ in clouds]
    origin = _origin(*clouds[0])
    narrowed = []
    for xyz, bounds in clouds:
        shift = origin[:, None] if bounds is None else origin.repeat_interleave(bounds.diff(), 0, output_size=len(xyz))
        narrowed.append((xyz - shift).float())
    return narrowed


def _origin(xyz: Tensor, bounds: Tensor | None) -> Tensor:
    """(clouds, 3): the median of a few points of each cloud, which neither a stray point nor a NaN drags away."""
    steps = torch.arange(_ORIGIN_SAMPLES, device=xyz.device)
    if bounds is None:
        samples = xyz[:, steps * xyz.shape[1] // _ORIGIN_SAMPLES]
    else:
        samples = xyz[(bounds[:-1, None] + steps * bounds.diff()[:, None] // _ORIGIN_SAMPLES).clamp(max=len(xyz) - 1)]
    finite = samples.isfinite()
    ordered = samples.where(finite, torch.inf).sort(dim=1).values
    return ordered.gather(1, finite.sum(1, keepdim=True) // 2).squeeze(1).nan_to_num(posinf=0)


def _empty_samples(
    xyz: Tensor, bounds: Tensor | None, sample_bounds: Tensor | None, _host_bounds: Tensor | None,
    _host_sample_bounds: Tensor | None, count: int, *_: object,
) -> Tensor:  # fmt: skip
    clouds = xyz.shape[0] if bounds is None else bounds.shape[0] - 1
    return xyz.new_empty((clouds, count) if sample_bounds is None else (count,), dtype=torch.int64)


def _empty_neighbors(queries: Tensor, k: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return queries.new_empty(*queries.shape[:-1], k, dtype=dtype)


FARTHEST_POINT_SAMPLE = Operator(farthest_point_sample, _empty_samples)
KNN = Operator(
    knn, lambda _, queries, _b, _q, k, *__: (_empty_neighbors(queries, k), _empty_neighbors(queries, k, torch.float32))
)
BALL_QUERY = Operator(ball_query, lambda _, queries, _b, _q, k, *__: _empty_neighbors(queries, k))
