"""Sums, maxima, sorts and subsets of each cloud, written once for dense and packed clouds.

Points are (batch, points, channels) when `packing` is None, and (total, channels) otherwise. A result with one row for
each cloud is (clouds, channels). Indices count as in `pointattn.functional`: along the points axis, which for packed
clouds is the packed axis. Nothing here loops over the clouds or reads a value from the device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pointattn.backend import current_backend
from pointattn.ops.channel import gram
from pointattn.packing import Packing
from pointattn.portable import larger_size, smaller_size, stable_argsort
from pointattn.segments import extreme_rows, repeat_rows
from pointattn.torch_internals import is_exporting, known_positive, opaque_size

# The number of points in every dense cloud, or the packing of clouds that differ in size.
Count = int | Packing


def cloud_sizes(x: Tensor, packing: Packing | None) -> Tensor:
    """The number of points in each cloud: (clouds, 1) int64, on the device of x."""
    if packing is None:
        return x.new_full((x.shape[0], 1), x.shape[1], dtype=torch.int64)
    return packing.bounds_on(x.device).diff()[:, None]


def to_points(rows: Tensor, packing: Packing | None) -> Tensor:
    """From one row for each cloud, (clouds, ...), a tensor that broadcasts against the points."""
    return rows[:, None] if packing is None else repeat_rows(rows, packing.batch_on(rows.device))


def cloud_products(a: Tensor, b: Tensor, packing: Packing | None) -> Tensor:
    """`a^T b` over the points of each cloud: (clouds, channels of a, channels of b)."""
    if packing is None:
        return a.mT @ b
    width = max(a.shape[-1], b.shape[-1])
    left, right = (nn.functional.pad(x.to(b.dtype), (0, width - x.shape[-1]))[None, :, None] for x in (a, b))
    products = gram(left, right, 0, packing.bounds_on(b.device), current_backend())
    return products[:, 0, : a.shape[-1], : b.shape[-1]].to(b.dtype)


def cloud_mean(x: Tensor, packing: Packing | None, then: Callable[[Tensor], Tensor] = lambda means: means) -> Tensor:
    """Each cloud's mean, made to broadcast against x. `then` is applied to the means, once for each cloud."""
    if packing is None:
        return then(x.mean(1, keepdim=True))
    # Unlike `index_add`, this operator adds in a fixed order, and it keeps its digits over millions of rows.
    sums = gram(x[None, :, None], None, 1, packing.bounds_on(x.device), current_backend())[:, 0, -1]
    return to_points(then((sums / cloud_sizes(x, packing).clamp(min=1)).to(x.dtype)), packing)


def cloud_integer_sum(x: Tensor, packing: Packing | None) -> Tensor:
    """Each cloud's sum of integers, which is the same in whatever order they are added."""
    if packing is None:
        return x.sum(dim=1)
    return x.new_zeros(packing.clouds, x.shape[-1]).index_add(0, packing.batch_on(x.device), x)


def cloud_argmax(x: Tensor, packing: Packing | None) -> Tensor:
    """The index of each cloud's first maximum in each channel. An empty cloud gets 0."""
    if packing is None:
        return x.argmax(dim=1)
    x = x.detach()
    rows = torch.arange(packing.total, dtype=torch.int32, device=x.device)[:, None]
    loses = (x != to_points(_reduce(x, "max", packing), packing)) & ~x.isnan()
    return _reduce(torch.where(loses, packing.total, rows), "min", packing).long()


def cloud_max(x: Tensor, packing: Packing | None) -> Tensor:
    """Each cloud's maximum in each channel. Of equal values the first takes the gradient. An empty cloud gets 0."""
    if packing is None:
        return x.max(dim=1).values
    if not x.requires_grad:
        return _reduce(x, "max", packing)
    return torch.where(cloud_sizes(x, packing) > 0, x.gather(0, cloud_argmax(x, packing)), 0)


def cloud_argsort(keys: Tensor, packing: Packing | None, descending: bool = False) -> Tensor:
    """The indices that sort each cloud by its keys, (batch, points) or (total,). Equal keys keep their order."""
    order = stable_argsort(keys, descending)
    return order if packing is None else order[packing.batch_on(keys.device)[order].argsort(stable=True)]


def point_ranks(x: Tensor, packing: Packing | None) -> Tensor:
    """Each point's position within its own cloud, counted from 0: (batch, points) or (total,)."""
    if packing is None:
        return torch.arange(x.shape[1], device=x.device).expand(x.shape[0], -1)
    return torch.arange(packing.total, device=x.device) - to_points(packing.bounds_on(x.device)[:-1], packing)


def count_points(x: Tensor, packing: Packing | None, rule: Callable[[Any], Any]) -> Count:
    """A new size for each cloud. `rule` gets the present size: a number if dense, or a tensor of them if packed."""
    if packing is None:
        return opaque_size(rule(x.shape[1]))
    count = resized(packing, rule)
    if torch.compiler.is_compiling():
        return Packing.unchecked(count.bounds, known_positive(count.bounds[-1].item()))
    return count


def resized(packing: Packing, rule: Callable[[Tensor], Tensor]) -> Packing:
    """The packing of clouds whose sizes follow from the present ones."""
    bounds = nn.functional.pad(rule(packing.lengths).cumsum(0), (1, 0))
    # Under torch.export, from_cu_seqlens would hide that both packings have the same number of clouds.
    return Packing.unchecked(bounds, None) if is_exporting() else Packing.from_cu_seqlens(bounds)


def packing_of(count: Count) -> Packing | None:
    """The packing of clouds with that many points, or None if they are dense."""
    return count if isinstance(count, Packing) else None


def at_most(size: Any, limit: Any) -> Any:
    """The smaller of two sizes, for the rules of `count_points`. It leaves a traced size free."""
    return size.clamp(max=limit) if isinstance(size, Tensor) else smaller_size(size, limit)


def at_least(size: Any, limit: Any) -> Any:
    """The larger of two sizes, for the rules of `count_points`. It leaves a traced size free."""
    return size.clamp(min=limit) if isinstance(size, Tensor) else larger_size(size, limit)


def quarter(size: Any) -> Any:
    """A quarter of a size, rounded up, for the rules of `count_points`."""
    return (size + 3) // 4


def first_indices(x: Tensor, packing: Packing | None, count: Count, step: int = 1) -> Tensor:
    """The indices of each cloud's first points, `step` apart: (clouds, count), or (count.total,) for a Packing."""
    if not isinstance(count, Packing):
        ranks = step * torch.arange(count, device=x.device)
        return ranks.expand(x.shape[0], -1) if packing is None else packing.bounds_on(x.device)[:-1, None] + ranks
    assert packing is not None
    return to_points(packing.bounds_on(x.device)[:-1], count) + step * point_ranks(x, count)


def first_points(x: Tensor, packing: Packing | None, count: Count) -> Tensor:
    """The first points of each cloud. Any axes may follow the points axis."""
    if packing is not None:
        return x[first_indices(x, packing, count)]
    # Whether a slice is contiguous depends on the sizes, so an exported program would refuse some of them.
    return x.index_select(1, first_indices(x, None, count)[0]) if is_exporting() else x[:, :count]


def _reduce(x: Tensor, reduction: str, packing: Packing) -> Tensor:
    return extreme_rows(x, packing.batch_on(x.device), packing.clouds, reduction)
