"""Point-wise attention within patches of consecutive points, and rotary positions."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pointattn.assertions import require
from pointattn.backend import current_backend
from pointattn.checks import check_integer, check_shape
from pointattn.functional.arguments import check_heads, read_attention, unbatched
from pointattn.functional.attention import run_attention
from pointattn.packing import Packing, packing_of_rows
from pointattn.portable import larger_size, smaller_size
from pointattn.position import Position
from pointattn.reference import patches as reference
from pointattn.reference.per_cloud import by_cloud, join
from pointattn.scores import Scores, sum_dtype
from pointattn.segments import take_rows
from pointattn.torch_internals import is_exporting_to_onnx


class Patches(NamedTuple):
    """The patches of some clouds, as two packs of row numbers. Rows count the points of all clouds.

    Attributes:
        queries: (total,), every row once, patch by patch.
        keys: the rows that each patch reads. The last patch of a cloud borrows some from the one before.
        ranks: (total,), where each row lies in `queries`.
        query_packing: where each patch lies in `queries`.
        key_packing: where each patch lies in `keys`.
    """

    queries: Tensor
    keys: Tensor
    ranks: Tensor
    query_packing: Packing
    key_packing: Packing


def patch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor | None = None,
    patch_size: int = 1024,
    *,
    scale: float | None = None,
    position: Position | None = None,
    packing: Packing | None = None,
) -> Tensor:
    """`point_attention` within patches of consecutive points, as in Point Transformer V3. Its time is linear in N.

    A cloud of at most `patch_size` points is one patch. In a larger cloud, the points that are left over at the end
    attend to its last `patch_size` points.

    Args:
        q: (batch, points, heads, dim), or (total, heads, dim) with `packing`.
        k: like q.
        v: like q, with a width of its own.
        order: (batch, points) or (total,), the indices that sort each cloud, such as `serialize` gives. By default
            the points are taken as they are stored.
        patch_size: the number of points that each point attends to.
        scale: `dim ** -0.5` by default.
        position: the position bias, shared by the heads, with the points in their stored order.
        packing: where each cloud lies, if they are packed.

    Returns:
        Like v, with the points in their stored order.
    """
    check_heads("k", k, packing)
    check_shape("q", q, tuple(k.shape))
    scores, values = read_attention(q, k, v, scale, position, None, None, packing, None)
    patches, backend = cut_patches(order, patch_size, k.flatten(-2), packing), current_backend()
    if backend == "reference":
        return unbatched(_masked_attention(scores, values, patches.queries, patch_size), packing)

    if is_exporting_to_onnx():
        return take_rows(_attend_as_batch(scores, values, patches), patches.ranks).view(v.shape)

    def take(x: Tensor, rows: Tensor) -> Tensor:
        return take_rows(x.flatten(0, 1), rows)[None]

    within_patches = scores._replace(
        q=take(scores.q, patches.queries),
        k=take(scores.k, patches.keys),
        u=None if scores.u is None else take(scores.u, patches.queries),
        t=None if scores.t is None else take(scores.t, patches.keys),
        query_bounds=patches.query_packing.bounds_on(k.device),
        key_bounds=patches.key_packing.bounds_on(k.device),
    )
    out, _ = run_attention(within_patches, take(values, patches.keys), backend)
    return take_rows(out, patches.ranks).view(v.shape)


def rotary(x: Tensor, positions: Tensor, base: float = 100.0) -> Tensor:
    """Rotary positions in 3D, as in LitePT. Applied to q and k, they make `q.k` depend on the points' offset.

    Each head is cut into thirds for x, y and z, and each third into halves u and v of `Q = dim // 6` channels. With
    `a_j = position * base ** (-j / Q)`, they become `u cos a - v sin a` and `v cos a + u sin a`. The last `dim % 6`
    channels stay as they are.

    Args:
        x: (batch, points, heads, dim) or (total, heads, dim), with a dim of at least 6.
        positions: (batch, points, 3) or (total, 3), integers or floats, in a unit near the spacing of the points.
            The angles are float32, or float64 if x or the positions are.
        base: the ratio that the wavelengths span.

    Returns:
        Like x.
    """
    check_shape("x", x, ("batch", "points", "heads", "dim"), ("total", "heads", "dim"))
    check_shape("positions", positions, (*x.shape[:-2], 3))
    if not x.is_floating_point() or positions.is_complex():
        raise TypeError(f"x must hold floats, and positions real numbers; got {x.dtype} and {positions.dtype}")
    if positions.device != x.device:
        raise ValueError(f"positions must be on the device of x, {x.device}; got {positions.device}")
    check_rotary(x.shape[-1], base)
    dtype, pairs = sum_dtype(x), x.shape[-1] // 6
    positions = positions.to(torch.promote_types(dtype, positions.dtype))
    if current_backend() == "reference":
        return reference.rotary(x, positions, base)
    angles = positions[..., None] * base ** (torch.arange(pairs, device=x.device, dtype=positions.dtype) / -pairs)
    cos, sin, rest = angles.cos().to(dtype), angles.sin().to(dtype), x.shape[-1] - 6 * pairs
    # Tables as wide as a head keep the products in long, contiguous runs.
    cos = torch.nn.functional.pad(torch.cat([cos, cos], -1).flatten(-2), (0, rest), value=1.0)[..., None, :]
    sin = torch.nn.functional.pad(torch.cat([-sin, sin], -1).flatten(-2), (0, rest))[..., None, :]
    channels = torch.arange(x.shape[-1], device=x.device)
    partners = torch.where(channels < 6 * pairs, channels + pairs - channels // pairs % 2 * 2 * pairs, channels)
    wide = x.to(dtype)
    return torch.addcmul(wide * cos, wide.gather(-1, partners.expand_as(x)), sin).to(x.dtype)


def check_rotary(head_width: int, base: float) -> None:
    """Require what `rotary` needs."""
    if head_width < 6:
        raise ValueError(f"rotary positions need heads of at least 6 channels; got {head_width}")
    if not isinstance(base, (float, Real)) or not 0 < base < math.inf:
        raise ValueError(f"the base of rotary positions must be a finite number above 0; got {base!r}")


def cut_patches(order: Tensor | None, patch_size: int, x: Tensor, packing: Packing | None) -> Patches:
    """The patches of points x, (batch, points, channels) or (total, channels). Nothing waits for a GPU."""
    size, clouds = check_integer("patch_size", patch_size, 1), packing_of_rows(x, packing)
    queries, ranks = _read_order(order, x, clouds)
    if is_exporting_to_onnx():
        return _equal_patches(queries, ranks, size, *x.shape[:2])
    patch_count, key_count = _count_patches(size, x, packing)

    bounds = clouds.bounds_on(x.device)
    firsts = torch.nn.functional.pad(((bounds.diff() + (size - 1)) // size).cumsum(0), (1, 0))
    patch = torch.arange(patch_count + 1, device=x.device)
    cloud = torch.bucketize(patch, firsts[1:], right=True)
    query_bounds = (bounds[cloud] + (patch - firsts[cloud]) * size).clamp(max=clouds.total)
    ends = query_bounds[1:]
    starts = torch.maximum(ends - size, bounds[cloud[:-1]])
    # If `key_count` is only an upper limit, a last patch without queries takes the keys that are left over.
    key_bounds = torch.nn.functional.pad((ends - starts).cumsum(0), (1, 0))
    key_packing = Packing.unchecked(torch.cat([key_bounds[:-1], bounds.new_full((1,), key_count)]), key_count)
    keys = torch.arange(key_count, device=x.device) + (starts - key_bounds[:-1])[key_packing.batch_on(x.device)]
    keys = queries[keys.clamp(max=clouds.total - 1)]
    return Patches(queries, keys, ranks, Packing.unchecked(query_bounds, clouds.total), key_packing)


def _equal_patches(order: Tensor, ranks: Tensor, size: int, clouds: int, points: int) -> Patches:
    """Patches of one length, since ONNX takes no packs. A cloud's last patch overlaps the one before."""
    length: Any = smaller_size(points, size)
    count = (points + size - 1) // size
    starts = (torch.arange(count, device=order.device) * size).clamp(max=points - length)
    places = starts[:, None] + torch.arange(length, device=order.device)
    rows = order.view(clouds, points).index_select(1, places.flatten()).flatten()
    cloud = torch.arange(clouds, device=order.device)[:, None]
    place = ranks.view(clouds, points) - cloud * points
    ranks = ((cloud * count + place // size) * length + place - starts[place // size]).flatten()
    packing = Packing.unchecked(torch.arange(clouds * count + 1, device=order.device) * length, rows.shape[0])
    return Patches(rows, rows, ranks, packing, packing)


def as_batch(x: Tensor, patches: Patches) -> Tensor:
    """For ONNX: the rows of its equally long patches, with an axis for the patch."""
    return x.unflatten(0, (patches.key_packing.clouds, -1))


def _attend_as_batch(scores: Scores, v: Tensor, patches: Patches) -> Tensor:
    def take(x: Tensor) -> Tensor:
        return as_batch(take_rows(x.flatten(0, 1), patches.keys), patches)

    terms: Any = {name: take(term) for name, term in scores.row_terms().items()}
    return run_attention(scores._replace(**terms), take(v), current_backend())[0].flatten(0, 1)


def _count_patches(size: int, x: Tensor, packing: Packing | None) -> tuple[Any, Any]:
    """The numbers of patches (at least 1) and of their keys, or upper limits if the host does not know the lengths."""
    if packing is None:
        patches = (x.shape[1] + size - 1) // size * x.shape[0]
        return larger_size(patches, 1), patches * smaller_size(x.shape[1], size)
    if not packing.is_known:
        full = packing.total // size
        return full + packing.clouds + 1, packing.total + smaller_size(full, packing.clouds) * (size - 1)
    lengths = packing.lengths
    counts = (lengths + (size - 1)) // size
    return max(int(counts.sum()), 1), int((counts * lengths.clamp(max=size)).sum())


def _read_order(order: Tensor | None, x: Tensor, clouds: Packing) -> tuple[Tensor, Tensor]:
    """The checked order as row numbers, and its inverse."""
    rows = torch.arange(clouds.total, device=x.device)
    if order is None:
        return rows, rows
    check_shape("order", order, tuple(x.shape[:-1]))
    if order.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"order must be int64 or int32; got {order.dtype}")
    if order.device != x.device:
        raise ValueError(f"order must be on the device of the features, {x.device}; got {order.device}")
    bounds, cloud = clouds.bounds_on(x.device), clouds.batch_on(x.device)
    order = order.long() if order.ndim == 1 else (order + bounds[:-1, None]).flatten()
    message = "order must hold each index of a cloud's points once, in that cloud's own rows, as serialize gives it"
    require(((order >= bounds[cloud]) & (order < bounds[1:][cloud])).all(), message)
    ranks = torch.full_like(order, -1).scatter(0, order, rows)
    require((ranks >= 0).all(), message)
    return order, ranks


def _masked_attention(scores: Scores, v: Tensor, order: Tensor, patch_size: int) -> Tensor:
    def formula(q: Tensor, k: Tensor, v: Tensor, order: Tensor, u: Tensor, t: Tensor) -> Tensor:
        position = None if scores.weight is None else Position(u, t, scores.weight)
        return reference.patch_attention(q, k, v, order, patch_size, scores.scale, position)

    tensors = (scores.q, scores.k, v, order.view(v.shape[:2]), scores.u, scores.t)
    return join(by_cloud(formula, *((tensor, scores.key_bounds) for tensor in tensors)), scores.key_bounds)
