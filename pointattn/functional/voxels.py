"""Voxel grids: the order of points along a space-filling curve, and pooling into voxels and back."""

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from pointattn.assertions import require
from pointattn.backend import current_backend
from pointattn.checks import check_clouds, check_float, check_integer, check_shape
from pointattn.functional.coordinates import MAX_POINTS
from pointattn.ops.curves import BITS, CURVE_CODES
from pointattn.packing import Packing, holds_integers, packing_of_rows
from pointattn.portable import stable_argsort
from pointattn.reference import voxels as reference
from pointattn.scores import sum_dtype
from pointattn.segments import REDUCTIONS, extreme_rows, reduce_rows, repeat_rows, take_rows
from pointattn.torch_internals import is_certain, known_positive

CURVES = ("z", "z-trans", "hilbert", "hilbert-trans")


class Voxels(NamedTuple):
    """The occupied voxels of some clouds, from `voxelize`. They are always packed, since their number varies.

    Attributes:
        grid: (voxels, 3), the coordinates of each voxel. Each cloud's voxels lie along the Z curve.
        packing: where each cloud lies in `grid`.
        parents: (batch, points) or (total,) int64, the row of `grid` that holds each point.
        sizes: (voxels,) int64, the number of points in each voxel.
    """

    grid: Tensor
    packing: Packing
    parents: Tensor
    sizes: Tensor


def voxel_grid(xyz: Tensor, voxel_size: float, packing: Packing | None = None) -> Tensor:
    """The voxel of each point: `floor((xyz - minimum) / voxel_size)`, with each cloud's own minimum.

    Args:
        xyz: (batch, points, 3), or (total, 3) with `packing`. Survey coordinates should come as float64.
        voxel_size: the edge of a voxel, in the units of `xyz`. A cloud may span 65,536 voxels along each axis.
        packing: where each cloud lies in `xyz`, if it is packed.

    Returns:
        int32, with the shape of `xyz`.
    """
    check_clouds("xyz", xyz, packing, 3)
    check_float("xyz", xyz, xyz.device)
    if not isinstance(voxel_size, (float, Real)) or not 0 < voxel_size < math.inf:
        raise ValueError(f"voxel_size must be a finite number above 0; got {voxel_size!r}")
    scaled = from_corner(xyz.detach().to(sum_dtype(xyz)), packing) / voxel_size
    require(
        (scaled < 2**BITS).all(),
        f"xyz must be finite, and a cloud may span {2**BITS} voxels along each axis: raise voxel_size or cut the cloud",
    )
    return scaled.int()


def serialize(grid: Tensor, curve: str = "z", packing: Packing | None = None, *, bits: int = BITS) -> Tensor:
    """The indices that sort each cloud along a space-filling curve. Points in the same voxel keep their order.

    Args:
        grid: (batch, points, 3), or (total, 3) with `packing`. Integer voxel coordinates, such as `voxel_grid` gives.
            The curve starts at each cloud's minimum.
        curve: "z" or "hilbert". "z-trans" and "hilbert-trans" swap x and y first.
        packing: where each cloud lies in `grid`, if it is packed.
        bits: the curve fills a cube of 2^bits voxels along each axis, with at most 16 bits. The Hilbert curve's
            orientation depends on it; Pointcept calls it `depth`.

    Returns:
        int64 indices: (batch, points) into each cloud, or (total,) into the pack.
    """
    _check_grid(grid, packing)
    check_curve(curve)
    if check_integer("bits", bits, 1) > BITS:
        raise ValueError(f"bits must be at most {BITS}; got {bits}")
    return _sort_by_cloud(_codes(grid, curve, bits, packing), packing)


def voxelize(grid: Tensor, stride: int = 1, packing: Packing | None = None) -> Voxels:
    """Group the points of each cloud by `grid // stride`. On a GPU this waits once, to learn the number of voxels.

    Args:
        grid: (batch, points, 3), or (total, 3) with `packing`. Integer voxel coordinates, which may be negative.
        stride: how many of those voxels make the edge of a new one.
        packing: where each cloud lies in `grid`, if it is packed.

    Returns:
        The voxels, for `voxel_pool` and `voxel_unpool`.
    """
    _check_grid(grid, packing)
    if check_integer("stride", stride, 1) > 1:
        grid = (grid.long() // stride).to(grid.dtype)
    codes, clouds = _codes(grid, "z", BITS, packing).flatten(), packing_of_rows(grid, packing)
    order, cloud = _sort_by_cloud(codes, clouds), clouds.batch_on(grid.device)
    codes = codes[order]
    is_new = (codes.diff(prepend=codes[:1] - 1) != 0) | (cloud.diff(prepend=cloud[:1]) != 0)
    starts = is_new.nonzero().squeeze(1)
    if torch.compiler.is_compiling() and not is_certain(clouds.total == 0):
        known_positive(starts.shape[0], MAX_POINTS)  # later layers ask whether there are no rows, or too many
    parents = torch.empty_like(order).scatter(0, order, is_new.cumsum(0) - 1)
    return Voxels(
        take_rows(grid.flatten(0, -2), order[starts]),
        Packing.unchecked(torch.searchsorted(starts, clouds.bounds_on(grid.device)), starts.shape[0]),
        parents.view(grid.shape[:-1]),
        starts.diff(append=starts.new_full((1,), clouds.total)),
    )


def voxel_pool(x: Tensor, voxels: Voxels, reduce: str = "max") -> Tensor:
    """Reduce the features of each voxel's points to one row. Of equal extremes, the first takes the gradient.

    Args:
        x: (batch, points, channels), or (total, channels) if the voxels were made from a pack. Autocast leaves it
            as it is, so coordinates can be pooled too.
        voxels: from `voxelize`, for the same points.
        reduce: "max", "min", "mean" or "sum".

    Returns:
        (voxels, channels), packed by `voxels.packing`.
    """
    _check_voxels(voxels)
    check_shape("x, with a row for each point of the voxels,", x, (*voxels.parents.shape, "channels"))
    check_float("x", x, voxels.parents.device)
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}; got {reduce!r}")
    rows, parents = x.flatten(0, -2), voxels.parents.flatten()
    if current_backend() == "reference":
        return reference.voxel_pool(rows, parents, voxels.sizes.shape[0], reduce)
    return reduce_rows(rows, parents, voxels.sizes, reduce)


def voxel_unpool(x: Tensor, voxels: Voxels) -> Tensor:
    """Give each point the features of its voxel.

    Args:
        x: (voxels, channels).
        voxels: from `voxelize`.

    Returns:
        (batch, points, channels), or (total, channels) if the voxels were made from a pack.
    """
    _check_voxels(voxels)
    check_shape("x, with a row for each voxel,", x, (voxels.sizes.shape[0], "channels"))
    check_float("x", x, voxels.parents.device)
    return repeat_rows(x, voxels.parents.flatten()).view(*voxels.parents.shape, x.shape[1])


def from_corner(xyz: Tensor, packing: Packing | None) -> Tensor:
    """Dense or packed coordinates, less their cloud's minimum along each axis."""
    if packing is None:
        return xyz - xyz.detach().amin(1, keepdim=True) if xyz.shape[1] else xyz
    cloud = packing.batch_on(xyz.device)
    return xyz - take_rows(extreme_rows(xyz.detach(), cloud, packing.clouds, "min"), cloud)


def check_curve(curve: str) -> None:
    """Require one of `CURVES`."""
    if curve not in CURVES:
        raise ValueError(f"curve must be one of {', '.join(CURVES)}; got {curve!r}")


def _codes(grid: Tensor, curve: str, bits: int, packing: Packing | None) -> Tensor:
    """Numbers below 2^48 that rise along the curve, with the shape of the grid less its last axis."""
    rows = from_corner(grid.long(), packing).flatten(0, -2)
    require(((rows >> bits) == 0).all(), f"a cloud's grid may span {2**bits} voxels along each axis: use larger voxels")
    if curve.endswith("-trans"):
        rows = rows.roll(1, 1).flip(1)
    if current_backend() == "reference":
        codes = reference.curve_codes(rows, curve.startswith("hilbert"), bits)
    else:  # a curve visits the corners of its coarser cubes in the order of the curve with fewer bits
        codes = CURVE_CODES(rows << (BITS - bits), curve.startswith("hilbert"))
    return codes.view(grid.shape[:-1])


def _sort_by_cloud(codes: Tensor, packing: Packing | None) -> Tensor:
    if packing is None:
        return stable_argsort(codes)
    cloud = packing.batch_on(codes.device)
    if is_certain(packing.clouds <= 2 ** (63 - 3 * BITS)):
        return stable_argsort(codes + (cloud << 3 * BITS))
    order = stable_argsort(codes)
    return order[stable_argsort(cloud[order])]


def _check_grid(grid: Tensor, packing: Packing | None) -> None:
    check_clouds("grid", grid, packing, 3)
    if not holds_integers(grid):
        raise TypeError(f"grid must hold integers, such as voxel_grid(xyz, voxel_size) gives; got {grid.dtype}")


def _check_voxels(voxels: Voxels) -> None:
    if not isinstance(voxels, Voxels):
        raise TypeError(f"voxels must be the result of voxelize; got {type(voxels).__name__}")
