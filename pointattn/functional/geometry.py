"""Sampling, neighbour search and grouping.

Indices are int64. They count within the points axis, which for packed clouds is the packed axis; -1 is a missing
neighbour. A point with a NaN or infinite coordinate is nobody's neighbour, and has none.
"""

from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pointattn.backend import current_backend
from pointattn.checks import autocast_features, check_clouds, check_float, check_queries, check_shape
from pointattn.functional.arguments import bounds_of
from pointattn.ops.geometry import BALL_QUERY, FARTHEST_POINT_SAMPLE, KNN, check_radius, check_sample_sizes
from pointattn.ops.grouping import NEIGHBOR_MAX, NEIGHBOR_SUM, check_index_range
from pointattn.ops.operator import may_need_gradient
from pointattn.packing import Packing
from pointattn.reference import geometry as reference

# The searches number the rows of a batch in 32 bits.
MAX_POINTS = 10**9


class Neighbors(NamedTuple):
    """The result of `knn`, both (..., queries, k). A missing neighbour has index -1 and distance inf."""

    index: Tensor  # type: ignore[assignment]
    distance: Tensor


def farthest_point_sample(
    xyz: Tensor, count: int | Packing, *, start: int = 0, packing: Packing | None = None
) -> Tensor:
    """Pick points one by one, each the farthest from those before it. Ties go to the lowest index; none repeats.

    Args:
        xyz: (batch, points, 3), or (total, 3) with `packing`.
        count: how many to pick from every cloud, or the Packing of the samples. At most a cloud's size.
        start: the first pick, counted within each cloud.
        packing: where each cloud lies in `xyz`, if it is packed.

    Returns:
        (clouds, count), or (count.total,) if `count` is a Packing.
    """
    clouds = check_clouds("xyz", xyz, packing, 3)
    _check_coordinates("xyz", xyz, xyz.device)
    start = _check_integer("start", start, 0)
    samples = count if isinstance(count, Packing) else None
    size = count.total if isinstance(count, Packing) else _check_integer("count", count, 0)
    if samples is not None and samples.clouds != clouds:
        raise ValueError(f"count must hold as many clouds as the points do, {clouds}; got {samples.clouds}")
    xyz = _as_dtype(xyz.detach(), _coordinate_dtype(xyz, xyz))
    host_bounds = (None if packing is None else packing.bounds, None if samples is None else samples.bounds)
    backend = current_backend()
    if backend != "reference":
        bounds = (bounds_of(packing, xyz), bounds_of(samples, xyz))
        return FARTHEST_POINT_SAMPLE(xyz, *bounds, *host_bounds, size, start, backend)
    check_sample_sizes(xyz, *host_bounds, size, start)
    if samples is None:
        return reference.farthest_point_sample(xyz, [size] * clouds, start, packing).view(clouds, size)
    return reference.farthest_point_sample(xyz, samples.lengths.tolist(), start, packing)


def knn(
    xyz: Tensor, queries: Tensor, k: int, *, packing: Packing | None = None, query_packing: Packing | None = None
) -> Neighbors:
    """The k nearest points to each query, exactly: nearest first, ties to the lowest index.

    Args:
        xyz: (batch, points, 3), or (total, 3) with `packing`.
        queries: (batch, queries, 3), or (total queries, 3) with `query_packing` (by default, `packing`).
        k: any number from 1. A cloud with fewer points gives -1 for the rest.
        packing, query_packing: where each cloud lies in `xyz` and in `queries`, if they are packed.

    Returns:
        The index and the Euclidean distance, both (..., queries, k). The distance carries gradients to the
        coordinates, and is float32 unless they are float64.
    """
    xyz, queries, query_packing = _check_search(xyz, queries, packing, query_packing)
    return _nearest(xyz, queries, _check_integer("k", k, 1), packing, query_packing)


def ball_query(
    xyz: Tensor,
    queries: Tensor,
    radius: float,
    k: int,
    *,
    packing: Packing | None = None,
    query_packing: Packing | None = None,
) -> Tensor:
    """The first k points, in index order, that are nearer than `radius` to each query (PointNet++'s rule).

    Args:
        xyz, queries, packing, query_packing: as for `knn`.
        radius: 0 or more, in the unit of the coordinates.
        k: any number from 1.

    Returns:
        (..., queries, k), rising, and then -1 where the ball holds fewer than k points.
    """
    xyz, queries, query_packing = _check_search(xyz, queries, packing, query_packing)
    k = _check_integer("k", k, 1)
    backend = current_backend()
    if backend == "reference":
        check_radius(radius)
        return reference.ball_query(xyz, queries, radius, k, packing, query_packing)
    bounds = (bounds_of(packing, xyz), bounds_of(query_packing, xyz))
    return BALL_QUERY(xyz.detach(), queries.detach(), *bounds, k, float(radius), backend)


def interpolate(
    features: Tensor,
    xyz: Tensor,
    queries: Tensor,
    *,
    packing: Packing | None = None,
    query_packing: Packing | None = None,
) -> Tensor:
    """Carry features to the queries from their 3 nearest points, weighted by 1 / (squared distance + 1e-8).

    Args:
        features: (batch, points, channels), or (total, channels) with `packing`.
        xyz, queries, packing, query_packing: as for `knn`.

    Returns:
        (..., queries, channels). A query with no neighbour gets 0.
    """
    xyz, queries, query_packing = _check_search(xyz, queries, packing, query_packing)
    check_shape("features", features, (*xyz.shape[:-1], "channels"))
    check_float("features", features, xyz.device)
    (features,) = autocast_features(features=features)
    index, distance = _nearest(xyz, queries, 3, packing, query_packing)
    weight = (distance.square() + 1e-8).reciprocal()  # 0 for a missing neighbour
    first, second, third = weight.unbind(-1)  # on a CPU, `sum` is slow along so short an axis
    weight = weight / (first + second + third).clamp(min=torch.finfo(weight.dtype).tiny)[..., None]
    table, rows = _batched(*_alike(features, index, query_packing))
    weight = weight.reshape(rows.shape).to(torch.promote_types(features.dtype, torch.float32))
    backend = current_backend()
    if backend == "reference":
        out = reference.neighbor_sum(table, rows, weight)
    else:
        out = NEIGHBOR_SUM(table, rows, weight, backend)
    return out.view(*index.shape[:-1], features.shape[-1])


def neighbor_max(features: Tensor, index: Tensor) -> Tensor:
    """Each channel's maximum over a group of points, without building the groups.

    Args:
        features: (batch, points, channels), or packed (total, channels).
        index: (batch, queries, k), or for packed features also (total queries, k). -1 is skipped.

    Returns:
        (..., queries, channels). An empty group gives 0. Of equal values, the first in its group takes the gradient.
    """
    _check_grouping(features, index)
    check_shape("index", index, ("batch", "queries", "k"), *([("queries", "k")] if features.ndim == 2 else []))
    _check_integer("k, the last axis of index,", index.shape[-1], 1)
    (features,) = autocast_features(features=features)
    table, rows = _batched(features, index)
    backend = current_backend()
    if backend == "reference":
        check_index_range(rows, table.shape[1])
        out = reference.neighbor_max(table, rows)
    else:
        out, _ = NEIGHBOR_MAX(table, rows, may_need_gradient(features), backend)
    return out if features.ndim == 3 else out.view(*index.shape[:-1], features.shape[-1])


def group(features: Tensor, index: Tensor) -> Tensor:
    """The features at an index, and 0 where it is -1. Any dtype, which autocast leaves alone.

    Args:
        features: (batch, points, channels), or packed (total, channels).
        index: (batch, ...), or any shape for packed features.

    Returns:
        (*index.shape, channels).
    """
    _check_grouping(features, index)
    points, channels = features.shape[-2:]
    # The zeros go last. An index out of range goes past them and raises, rather than read another cloud.
    table = torch.nn.functional.pad(features.flatten(0, -2), (0, 0, 0, 1))
    zeros = table.shape[0] - 1
    rows = index.long()
    if features.ndim == 3:
        rows = rows + points * torch.arange(index.shape[0], device=index.device).view(-1, *[1] * (index.ndim - 1))
    rows = torch.where((index >= 0) & (index < points), rows, zeros + (index != -1)).flatten()
    # Each is the one whose backward pass adds in a fixed order on that device.
    return (table.index_select(0, rows) if table.is_cpu else table[rows]).view(*index.shape, channels)


def _nearest(xyz: Tensor, queries: Tensor, k: int, packing: Packing | None, query_packing: Packing | None) -> Neighbors:
    """`knn`, for arguments that have been checked."""
    backend = current_backend()
    if backend == "reference":
        index = reference.knn(xyz, queries, k, packing, query_packing)
    else:
        bounds = (bounds_of(packing, xyz), bounds_of(query_packing, xyz))
        if not (_is_differentiated(xyz) or _is_differentiated(queries)):
            return Neighbors(*KNN(xyz, queries, *bounds, k, backend))
        index, _ = KNN(xyz.detach(), queries.detach(), *bounds, k, backend)
    missing = index < 0
    offsets = group(*_alike(xyz, index, query_packing)) - queries[..., None, :]
    return Neighbors(index, offsets.masked_fill(missing[..., None], 0).norm(dim=-1).masked_fill(missing, torch.inf))


def _check_search(
    xyz: Tensor, queries: Tensor, packing: Packing | None, query_packing: Packing | None
) -> tuple[Tensor, Tensor, Packing | None]:
    """Both coordinates in one dtype, and the packing of the queries."""
    clouds = check_clouds("xyz", xyz, packing, 3)
    query_packing = check_queries("queries", queries, clouds, packing, query_packing, 3)
    _check_coordinates("xyz", xyz, xyz.device)
    _check_coordinates("queries", queries, xyz.device)
    dtype = _coordinate_dtype(xyz, queries)
    return _as_dtype(xyz, dtype), _as_dtype(queries, dtype), query_packing


def _check_coordinates(name: str, xyz: Tensor, device: torch.device) -> None:
    check_float(name, xyz, device)
    if xyz.numel() > 3 * MAX_POINTS:
        raise ValueError(f"{name} may hold {MAX_POINTS:,} points in all its clouds; got {xyz.numel() // 3:,}")


def _check_grouping(features: Tensor, index: Tensor) -> None:
    check_shape("features", features, ("batch", "points", "channels"), ("total", "channels"))
    if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"index must be an int64 or int32 tensor; got {getattr(index, 'dtype', type(index).__name__)}")
    if index.device != features.device:
        raise ValueError(f"index must be on the device of the features, {features.device}; got {index.device}")
    if features.ndim == 3 and index.shape[:1] != features.shape[:1]:
        raise ValueError(f"index must hold as many clouds as the features, {len(features)}; got {tuple(index.shape)}")


def _check_integer(name: str, value: int, least: int) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer; got {type(value).__name__}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be {least} or more; got {value}")
    return value


def _coordinate_dtype(xyz: Tensor, queries: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (xyz.dtype, queries.dtype) else torch.float32


def _as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` takes a microsecond to do nothing


def _is_differentiated(xyz: Tensor) -> bool:
    return may_need_gradient(xyz) or forward_ad.unpack_dual(xyz).tangent is not None


def _alike(features: Tensor, index: Tensor, query_packing: Packing | None) -> tuple[Tensor, Tensor]:
    """Packs dense features if the queries are packed, since the index alone does not tell their cloud."""
    if query_packing is None or features.ndim == 2:
        return features, index
    first = features.shape[1] * query_packing.batch_on(index.device)[:, None]
    return features.flatten(0, 1), torch.where(index < 0, index, first + index)


def _batched(features: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Packed features and their index, as a batch of one."""
    return (features, index) if features.ndim == 3 else (features[None], index.flatten(0, -2)[None])
