"""Centring and shuffling clouds in 64-bit integers.

Both need more digits than float32 has, and Apple's GPUs have no float64. Integer sums are also exact, so a cloud gets
the same bits whatever the order of its points, and whether it is dense or packed.
"""

import torch
from torch import Tensor

from pointattn.nn.blocks.cloudwise import (
    cloud_argsort,
    cloud_integer_sum,
    cloud_max,
    cloud_mean,
    cloud_sizes,
    to_points,
)
from pointattn.nn.blocks.layers import at_least_float32
from pointattn.packing import Packing
from pointattn.torch_internals import is_exporting_to_onnx

# A height is a product of a coordinate and a slope. Their bits add up to what int64 can hold of three such products.
_MEAN_BITS, _COORDINATE_BITS, _SLOPE_BITS = 60, 40, 18


def centre_clouds(xyz: Tensor, dtype: torch.dtype, packing: Packing | None = None) -> Tensor:
    """The coordinates less their cloud's mean, rounded only once, so that survey coordinates lose nothing.

    Args:
        xyz: (batch, points, 3), or (total, 3) with `packing`.
        dtype: that of the features. The result is float64 if it is, and float32 otherwise.
        packing: where each cloud lies in `xyz`, if it is packed.
    """
    dtype = torch.promote_types(dtype, torch.float32)
    xyz = xyz.to(torch.promote_types(dtype, xyz.dtype))
    unit = to_points(_power_of_two_below(cloud_max(xyz.detach().abs(), packing)) * 2.0**-_MEAN_BITS, packing)
    whole = (xyz.detach() / unit).long()
    centred = (whole - to_points(_integer_mean(whole, packing), packing)).to(xyz.dtype) * unit
    zeros = xyz - xyz.detach()  # integers carry no gradient, so these zeros carry it
    return (centred + (zeros - cloud_mean(zeros, packing))).to(dtype)


def shuffled_order(xyz: Tensor, packing: Packing | None = None) -> Tensor:
    """An order of each cloud's points that looks random, yet follows from the centred coordinates alone.

    Any prefix of it is an even sample of the cloud. Whatever depends on order (the first farthest point, the first
    k in a ball, a tie between neighbours) then gives one result, however the points were stored.

    The cloud is cut into thin slabs across the direction (1, sqrt 2, sqrt 3), which is askew to any grid, and the
    points are sorted by how deep they lie in their slab: `(height / slab + 0.3) % 1`. A slab is
    `mean(abs(height)) / sqrt(points)` thick, which is less than the spacing of points on a surface.

    Args:
        xyz: (batch, points, 3), or (total, 3) with `packing`.
        packing: where each cloud lies in `xyz`, if it is packed.

    Returns:
        Indices, (batch, points) or (total,).
    """
    xyz = at_least_float32(xyz.detach())
    unit = _power_of_two_below(cloud_max(xyz.abs(), packing).amax(dim=-1, keepdim=True)) * 2.0**-_COORDINATE_BITS
    x, y, z = (xyz / to_points(unit, packing)).split(1, dim=-1)
    height = _times(x, 1.0) + _times(y, 2**0.5) + _times(z, 3**0.5)
    slab = to_points(_divide_by_root(_integer_mean(height.abs(), packing), cloud_sizes(xyz, packing)), packing)
    return cloud_argsort(((height + slab // 10 * 3) % slab).squeeze(-1), packing)


def _power_of_two_below(x: Tensor) -> Tensor:
    """Dividing by a power of two is exact. The distance from a float to the next is one."""
    x = x.clamp(min=1e-18)
    if is_exporting_to_onnx():  # ONNX lacks nextafter. A rounded logarithm gives the power or the next one up.
        power = torch.pow(2.0, x.log2().round())
        return torch.where(power > x, power / 2, power)
    return (x.nextafter(2 * x) - x) / torch.finfo(x.dtype).eps


def _integer_mean(x: Tensor, packing: Packing | None) -> Tensor:
    """Each cloud's mean, rounded down. The high and the low halves are added apart, so that no sum overflows."""
    sizes = cloud_sizes(x, packing).clamp(min=1)
    high, low = cloud_integer_sum(x >> 31, packing), cloud_integer_sum(x & (2**31 - 1), packing)
    return high // sizes * 2**31 + (high % sizes * 2**31 + low) // sizes


def _times(x: Tensor, slope: float) -> Tensor:
    """`x * slope * 2**_SLOPE_BITS` as integers. Only the small product with the slope's fraction is rounded."""
    whole, fraction = divmod(slope * 2**_SLOPE_BITS, 1)
    return x.long() * int(whole) + (x * fraction).long()


def _divide_by_root(x: Tensor, sizes: Tensor) -> Tensor:
    """`x / sqrt(sizes)`, at least 1: a division by the root to eight binary places, corrected for the other places."""
    sizes = sizes.clamp(min=1)
    root = (sizes.float().sqrt() * 2**8).round().long()
    excess = (sizes * 2**16 - root * root).float() / (root * root).float()
    rough = x // root * 2**8
    correction = excess * (excess * (3 / 8 - 5 / 16 * excess) - 1 / 2)  # the series of (1 + excess) ** -0.5 - 1
    return (rough + (rough.float() * correction).long()).clamp(min=1)
