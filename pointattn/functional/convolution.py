"""Submanifold convolution: a 3D convolution that reads and writes only the occupied voxels."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from pointattn.backend import current_backend
from pointattn.checks import autocast_features, check_clouds, check_shape
from pointattn.functional.coordinates import MAX_POINTS
from pointattn.neighbor_table import NeighborTable
from pointattn.ops.convolution import NEIGHBOR_TABLE, SUBMANIFOLD_CONV
from pointattn.packing import Packing, holds_integers
from pointattn.reference import convolution as reference
from pointattn.torch_internals import is_violated


def neighbor_table(
    grid: Tensor, kernel_size: int | Sequence[int], packing: Packing | None = None, *, dilation: int | Sequence[int] = 1
) -> NeighborTable:
    """Find the occupied voxels around each point, once for all the convolutions of this size on these voxels.

    Points may share a voxel. Each then reads its own features at the kernel's centre, and its neighbours read the
    first of them.

    Args:
        grid: (batch, points, 3), or (total, 3) with `packing`. Integer voxel coordinates, which may be negative.
        kernel_size: an odd number, or one for each of x, y and z.
        packing: where each cloud lies in `grid`, if it is packed.
        dilation: how many voxels apart the kernel's slots lie: a number, or one for each of x, y and z.

    Returns:
        The table for `submanifold_conv`. It takes 4 bytes for each point and slot.
    """
    clouds = check_clouds("grid", grid, packing, 3)
    if packing is None:
        cloud = torch.arange(clouds, device=grid.device)[:, None].expand(grid.shape[:2])
    else:
        cloud = packing.batch_on(grid.device)
    return table_of_labelled_voxels(grid, cloud, kernel_size, dilation)


def table_of_labelled_voxels(
    grid: Tensor, cloud: Tensor, kernel_size: int | Sequence[int], dilation: int | Sequence[int]
) -> NeighborTable:
    """`neighbor_table` for clouds whose points may be interleaved. `cloud` numbers the cloud of each point."""
    if not holds_integers(grid):
        raise TypeError(f"grid must hold integers, such as (xyz / voxel_size).floor().int(); got {grid.dtype}")
    if is_violated(cloud.numel() <= MAX_POINTS, "the clouds hold too many points"):
        raise ValueError(f"grid may hold {MAX_POINTS:,} points in all its clouds; got {cloud.numel():,}")
    size, spacing = read_kernel_size(kernel_size), read_axes("dilation", dilation)
    table = NeighborTable(*NEIGHBOR_TABLE(grid.flatten(0, -2), cloud.flatten(), size, spacing, current_backend()))
    return NeighborTable(table.sources, table.order, table.is_first.view(cloud.shape), table.next_duplicate)


def submanifold_conv(x: Tensor, weight: Tensor, table: NeighborTable, bias: Tensor | None = None) -> Tensor:
    """`out[p] = bias + sum over d of weight[:, d + k // 2] @ x[p + d]`, over the occupied voxels of p's cloud.

    Args:
        x: (batch, points, in), or (total, in) if the table was made from a pack.
        weight: (out, kx, ky, kz, in), as spconv stores it.
        table: from `neighbor_table`, for the same points and kernel size.
        bias: (out,).

    Returns:
        (batch, points, out) or (total, out).
    """
    if not isinstance(table, NeighborTable):
        raise TypeError(f"table must be a NeighborTable, from neighbor_table; got {type(table).__name__}")
    check_shape("x, with a row for each point of the table,", x, (*table.is_first.shape, "in"))
    check_shape("weight, for this table and x,", weight, ("out", *table.kernel_size, x.shape[-1]))
    if weight.numel() == 0:
        raise ValueError(f"weight must have at least one input and one output channel; got {tuple(weight.shape)}")
    if bias is None:
        x, weight = autocast_features(x=x, weight=weight)
    else:
        check_shape("bias", bias, weight.shape[:1])
        x, weight, bias = autocast_features(x=x, weight=weight, bias=bias)
    if table.sources.device != x.device:
        raise ValueError(f"table must be on the device of x, {x.device}; got {table.sources.device}")
    arguments, backend = (x.flatten(0, -2), weight.flatten(1, 3), bias), current_backend()
    if backend == "reference":
        out = reference.submanifold_conv(*arguments, table.neighbors())
    else:
        out = SUBMANIFOLD_CONV(*arguments, *table, backend)
    return out if x.ndim == 2 else out.unflatten(0, x.shape[:2])


def read_kernel_size(kernel_size: int | Sequence[int]) -> list[int]:
    """The checked size of a kernel along x, y and z."""
    size = read_axes("kernel_size", kernel_size)
    if any(length % 2 == 0 for length in size):
        raise ValueError(f"kernel_size must be odd, so that the kernel has a centre; got {kernel_size}")
    return size


def read_axes(name: str, value: int | Sequence[int]) -> list[int]:
    """A positive integer for each of x, y and z, from one or three."""
    values = list(value) if isinstance(value, Sequence) else [value] * 3
    if len(values) != 3 or not all(isinstance(number, (int, torch.SymInt, Integral)) for number in values):
        raise TypeError(f"{name} must be an integer, or three for x, y and z; got {value!r}")
    if min(values) < 1:
        raise ValueError(f"{name} must be 1 or more; got {value}")
    return [int(number) for number in values]
