"""Checks and conversions that the geometry functions share."""

import torch
from torch import Tensor

from pointattn.checks import check_clouds, check_float, check_queries
from pointattn.packing import Packing
from pointattn.torch_internals import is_violated

# The searches number the rows of a batch in 32 bits.
MAX_POINTS = 10**9


def read_search(
    xyz: Tensor, queries: Tensor, packing: Packing | None, query_packing: Packing | None, dims: int | str = 3,
    name: str = "queries",
) -> tuple[Tensor, Tensor, Packing | None]:  # fmt: skip
    """Checks the points and the queries. Returns both as `read_coordinates` does, and the packing of the queries."""
    clouds = check_clouds("xyz", xyz, packing, dims)
    query_packing = check_queries(name, queries, clouds, packing, query_packing, xyz.shape[-1])
    points = read_coordinates("xyz", xyz, queries, xyz.device)
    return points, points if queries is xyz else read_coordinates(name, queries, xyz, xyz.device), query_packing


def read_coordinates(name: str, xyz: Tensor, other: Tensor, device: torch.device) -> Tensor:
    """The coordinates in float32, or in float64 if they or the `other` ones are, and in at least three dimensions."""
    check_float(name, xyz, device)
    dims, dtype = xyz.shape[-1], torch.float64 if torch.float64 in (xyz.dtype, other.dtype) else torch.float32
    if dims == 0:
        raise ValueError(f"{name} must have at least one dimension on its last axis; got {tuple(xyz.shape)}")
    if is_violated(xyz.numel() <= dims * MAX_POINTS, "the clouds hold too many points"):
        raise ValueError(f"{name} may hold {MAX_POINTS:,} points in all its clouds; got {xyz.numel() // dims:,}")
    if xyz.dtype != dtype:  # `to` takes a microsecond to do nothing
        xyz = xyz.to(dtype)
    return xyz if dims >= 3 else torch.nn.functional.pad(xyz, (0, 3 - dims))
