"""Farthest point sampling."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from pointattn.backend import current_backend
from pointattn.checks import check_clouds, check_integer, check_shape
from pointattn.functional.arguments import bounds_of
from pointattn.functional.coordinates import read_coordinates
from pointattn.ops.geometry import FARTHEST_POINT_SAMPLE, check_sample_sizes
from pointattn.packing import Integers, Packing, holds_integers
from pointattn.reference import geometry as reference

Ratio = float | Sequence[float] | Tensor

# In floating point 0.07 * 100 is a little more than 7, which must not be rounded up to 8.
_ALMOST_ONE = 1 - 1e-12


def farthest_point_sample(
    xyz: Tensor,
    count: int | Packing | None = None,
    *,
    ratio: Ratio | None = None,
    start: int | Integers = 0,
    packing: Packing | None = None,
) -> Tensor:
    """Pick points one by one, each the farthest from those before it. Ties go to the lowest index; none repeats.

    Args:
        xyz: (batch, points, 3), or (total, 3) with `packing`.
        count: how many to pick from every cloud, or the Packing of the samples. At most a cloud's size.
        ratio: in place of `count`, the share of each cloud to pick, rounded up: one number from 0 to 1, or (clouds,).
            `sample_packing` tells where each cloud's samples lie in the result.
        start: the first pick, counted within its cloud: one number, or (clouds,). A tensor is checked on the host, so
            keep it on the CPU if the call must not wait for the GPU.
        packing: where each cloud lies in `xyz`, if it is packed.

    Returns:
        Indices along the points axis, as int64. They are (clouds, count) for an integer `count`, or for one `ratio`
        and a dense batch. Otherwise they are (samples,), one cloud after another.
    """
    check_clouds("xyz", xyz, packing, 3)
    if (count is None) == (ratio is None):
        raise TypeError(f"give either count or ratio; got {'neither' if count is None else 'both'}")
    if ratio is not None and packing is None and isinstance(ratio, (Real, torch.SymFloat)):
        _check_ratio(float(ratio), float(ratio))
        count = math.ceil(xyz.shape[1] * float(ratio) * _ALMOST_ONE)
    elif ratio is not None:
        count = sample_packing(packing or Packing.from_lengths([xyz.shape[1]] * xyz.shape[0]), ratio)
    return sample_in_any_dimension(xyz, count, start, packing)


def sample_packing(packing: Packing, ratio: Ratio) -> Packing:
    """The packing of the samples that `farthest_point_sample` picks with a ratio.

    Args:
        packing: of the points.
        ratio: the share of each cloud, which is rounded up: one number from 0 to 1, or (clouds,). A tensor is
            multiplied in its own dtype, or in float32 if that is narrower.

    Returns:
        A packing of as many clouds. It can also be given as the `count`.
    """
    dtype = torch.promote_types(ratio.dtype, torch.float32) if isinstance(ratio, Tensor) else torch.float64
    ratios = torch.as_tensor(ratio, dtype=dtype, device="cpu")
    check_shape("ratio", ratios, (), (1,), (packing.clouds,))
    _check_ratio(ratios.min().item(), ratios.max().item())
    lengths = packing.lengths
    return Packing.from_lengths((lengths * ratios * _ALMOST_ONE).ceil().long().minimum(lengths))


def sample_in_any_dimension(
    xyz: Tensor, count: int | Packing | None, start: int | Integers, packing: Packing | None
) -> Tensor:
    """`farthest_point_sample` without its check for three dimensions, which is there to catch (batch, 3, points)."""
    clouds = check_clouds("xyz", xyz, packing, "dims")
    xyz = read_coordinates("xyz", xyz.detach(), xyz, xyz.device)
    first, starts = _read_start(start, clouds)
    samples = count if isinstance(count, Packing) else None
    size = count.total if isinstance(count, Packing) else check_integer("count", count, 0)
    if samples is not None and samples.clouds != clouds:
        raise ValueError(f"count must hold as many clouds as the points do, {clouds}; got {samples.clouds}")
    host_bounds = (None if packing is None else packing.bounds, None if samples is None else samples.bounds)
    backend = current_backend()
    if backend != "reference":
        bounds = (bounds_of(packing, xyz), bounds_of(samples, xyz))
        return FARTHEST_POINT_SAMPLE(xyz, *bounds, *host_bounds, size, first, backend, starts)
    check_sample_sizes(xyz, *host_bounds, size, first if starts is None else starts)
    counts = [size] * clouds if samples is None else samples.lengths.tolist()
    index = reference.farthest_point_sample(
        xyz, counts, [first] * clouds if starts is None else starts.tolist(), packing
    )
    return index.view(clouds, size) if samples is None else index


def _read_start(start: int | Integers, clouds: int) -> tuple[int, Tensor | None]:
    """One start for all clouds, or else 0 and the start of each."""
    if not isinstance(start, (Tensor, list, tuple, range)) and not getattr(start, "ndim", 0):
        return check_integer("start", start, 0), None
    starts = start if isinstance(start, Tensor) else torch.tensor(start, device="cpu")
    if not holds_integers(starts):
        raise TypeError(f"start must hold integers; got {starts.dtype}")
    check_shape("start", starts, (), (clouds,))
    return 0, starts.long().expand(clouds)


def _check_ratio(lowest: float, highest: float) -> None:
    if not (lowest >= 0 and highest <= 1):
        raise ValueError(f"ratio must be from 0 to 1; got {highest if lowest >= 0 else lowest}")
