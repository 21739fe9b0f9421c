"""Neighbour search and grouping.

Indices are int64. They count within the points axis, which for packed clouds is the packed axis; -1 is a missing
neighbour. A point with a NaN or infinite coordinate is nobody's neighbour, and has none.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pointattn.backend import current_backend
from pointattn.checks import autocast_features, check_float, check_integer, check_shape
from pointattn.functional.arguments import bounds_of
from pointattn.functional.coordinates import read_search
from pointattn.ops.geometry import BALL_QUERY, KNN, check_radius
from pointattn.ops.grouping import NEIGHBOR_MAX, NEIGHBOR_SUM, check_index_range
from pointattn.ops.operator import is_intercepted, may_need_gradient
from pointattn.packing import Packing
from pointattn.portable import add_tiny
from pointattn.reference import geometry as reference
from pointattn.segments import take_rows
from pointattn.torch_internals import has_tangent, is_exporting, is_transformed


class Neighbors(NamedTuple):
    """The result of `knn`.

    Attributes:
        index: (..., queries, k) int64, and -1 for a missing neighbour.
        distance: (..., queries, k), and inf for a missing neighbour.
    """

    index: Tensor  # type: ignore[assignment]
    distance: Tensor


def knn(
    xyz: Tensor, queries: Tensor, k: int, *, packing: Packing | None = None, query_packing: Packing | None = None
) -> Neighbors:
    """The k nearest points to each query, exactly: nearest first, ties to the lowest index.

    Args:
        xyz: (batch, points, dims), or (total, dims) with `packing`. The points may be features of any width.
        queries: (batch, queries, dims), or (total queries, dims) if they are packed.
        k: any number from 1. A cloud with fewer points gives -1 for the rest.
        packing: where each cloud lies in `xyz`, if it is packed.
        query_packing: where each cloud lies in `queries`, if they are packed. By default it is `packing`.

    Returns:
        The index and the Euclidean distance, both (..., queries, k). The distance carries gradients to the
        coordinates, and is float32 unless they are float64.
    """
    xyz, queries, query_packing = read_search(xyz, queries, packing, query_packing, "dims")
    return search_nearest(xyz, queries, check_integer("k", k, 1), packing, query_packing)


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
        xyz: (batch, points, 3), or (total, 3) with `packing`.
        queries: (batch, queries, 3), or (total queries, 3) if they are packed.
        radius: 0 or more, in the unit of the coordinates.
        k: any number from 1.
        packing: where each cloud lies in `xyz`, if it is packed.
        query_packing: where each cloud lies in `queries`, if they are packed. By default it is `packing`.

    Returns:
        (..., queries, k), rising, and then -1 where the ball holds fewer than k points.
    """
    return search_balls(*read_search(xyz, queries, packing, query_packing), packing, radius, k)


def search_balls(
    xyz: Tensor, queries: Tensor, query_packing: Packing | None, packing: Packing | None, radius: float, k: int
) -> Tensor:
    """`ball_query` in any number of dimensions, given the three results of `read_search`."""
    k = check_integer("k", k, 1)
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
        xyz: (batch, points, 3), or (total, 3) with `packing`.
        queries: (batch, queries, 3), or (total queries, 3) if they are packed.
        packing: where each cloud lies in `xyz`, if it is packed.
        query_packing: where each cloud lies in `queries`, if they are packed. By default it is `packing`.

    Returns:
        (..., queries, channels). A query with no neighbour gets 0.
    """
    xyz, queries, query_packing = read_search(xyz, queries, packing, query_packing)
    check_shape("features", features, (*xyz.shape[:-1], "channels"))
    check_float("features", features, xyz.device)
    (features,) = autocast_features(features=features)
    index, squared = search_nearest(xyz, queries, 3, packing, query_packing, squared=True)
    weight = add_tiny(squared, 1e-8).reciprocal()  # 0 for a missing neighbour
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
    check_integer("k, the last axis of index,", index.shape[-1], 1)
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
    # A last row of zeros serves the index -1. Any other index out of range is sent past that row, so that it raises
    # an error and never reads another cloud.
    table = torch.nn.functional.pad(features.flatten(0, -2), (0, 0, 0, 1))
    zeros = table.shape[0] - 1
    rows = index.long()
    if features.ndim == 3:
        rows = rows + points * torch.arange(index.shape[0], device=index.device).view(-1, *[1] * (index.ndim - 1))
    is_wrong = index != -1
    if is_exporting():  # ONNX's exporter cannot add a free size to booleans
        is_wrong = is_wrong.long()
    rows = torch.where((index >= 0) & (index < points), rows, zeros + is_wrong).flatten()
    return take_rows(table, rows).view(*index.shape, channels)


def search_nearest(
    xyz: Tensor, queries: Tensor, k: int, packing: Packing | None, query_packing: Packing | None, squared: bool = False
) -> Neighbors:
    """`knn`, for checked arguments. Squaring its distances afterwards would lose their second derivative at 0."""
    backend = current_backend()
    if backend == "reference":
        index = reference.knn(xyz, queries, k, packing, query_packing)
    else:
        bounds = (bounds_of(packing, xyz), bounds_of(query_packing, xyz))
        if not (_is_differentiated(xyz) or _is_differentiated(queries)):
            index, distance = KNN(xyz, queries, *bounds, k, backend)
            return Neighbors(index, distance.square() if squared else distance)
        index, distance = KNN(xyz.detach(), queries.detach(), *bounds, k, backend)
        if xyz.shape[-1] > 3 and not squared and _is_plain_autograd(xyz, queries):
            return Neighbors(index, _MeasuredDistances.apply(distance, queries, *_alike(xyz, index, query_packing)))
    return Neighbors(index, _measure(queries, *_alike(xyz, index, query_packing), squared))


def _measure(queries: Tensor, xyz: Tensor, index: Tensor, squared: bool = False) -> Tensor:
    """The distances to the neighbours, in operations that autograd can follow."""
    missing = index < 0
    offsets = (group(xyz, index) - queries[..., None, :]).masked_fill(missing[..., None], 0)
    return (offsets.square().sum(-1) if squared else reference.length(offsets)).masked_fill(missing, torch.inf)


class _MeasuredDistances(torch.autograd.Function):
    """Gives the distances from a search the gradients of `_measure`, which runs only in the backward pass.

    In feature space its (queries, k, dims) offsets cost more than the search, and most callers use only the index.
    """

    @staticmethod
    def forward(ctx: Any, distance: Tensor, queries: Tensor, xyz: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(queries, xyz, index.clone())  # callers often change their index in place
        return distance.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *points, index = ctx.saved_tensors
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            queries, xyz = (x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in points)
            grads = torch.autograd.grad(_measure(queries, xyz, index), (queries, xyz), grad, create_graph=create_graph)
        return None, *grads, None


def _is_plain_autograd(xyz: Tensor, queries: Tensor) -> bool:
    if torch.compiler.is_compiling():  # the compiler drops distances that nobody uses
        return False
    return not (is_transformed() or has_tangent(xyz, queries) or is_intercepted(xyz))


def _check_grouping(features: Tensor, index: Tensor) -> None:
    check_shape("features", features, ("batch", "points", "channels"), ("total", "channels"))
    if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"index must be an int64 or int32 tensor; got {getattr(index, 'dtype', type(index).__name__)}")
    if index.device != features.device:
        raise ValueError(f"index must be on the device of the features, {features.device}; got {index.device}")
    if features.ndim == 3 and index.shape[:1] != features.shape[:1]:
        raise ValueError(f"index must hold as many clouds as the features, {len(features)}; got {tuple(index.shape)}")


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
