"""Submanifold convolution with a 3 x 3 x 3 kernel. Every contender finds its own neighbours within the timed call."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pointattn import Packing
from pointattn import functional as F
from pointattn.profiling.trial import FORWARD, Trial
from pointattn.profiling.workload import Contender, Inputs, Sweep, Workload, doublings, formula, installed, ours

SPCONV = "spconv"


def voxels_of(xyz: Tensor) -> Tensor:
    """A voxel of its own for each point of a (points, 3) cloud, with about one point for each cell of the ground.

    Points that would share a voxel are stacked upwards, since packages treat duplicates in different ways.
    """
    xyz = xyz - xyz.amin(0)
    size = (xyz.amax(0).topk(2).values.prod() / len(xyz)).sqrt().clamp(min=xyz.max() / len(xyz) + 1e-12)
    x, y, z = (xyz / size).long().unbind(1)
    # Columns lie so far apart in `height` that no stack reaches the next.
    base = (x * (y.max() + 1) + y) * (z.max() + len(xyz) + 1)
    height, order = (base + z).sort(stable=True)
    rank = torch.arange(len(xyz), device=xyz.device)
    height = torch.empty_like(z).scatter_(0, order, (height - rank).cummax(0).values + rank)
    return torch.stack([x, y, height - base], 1).int()


def _inputs(make: Inputs) -> list[Any]:
    """The weight is a matrix here, so that it is not taken for a batch of clouds."""
    width = make.case.width
    grid = torch.cat([voxels_of(cloud) for cloud in make.xyz().view(-1, 3).split(make.lengths)])
    weight = (make.random(width, 27 * width).detach() / width**0.5).requires_grad_()
    return [make.per_point(width), weight, grid.view(*make.rows, 3)]


def _convolve(x: Tensor, weight: Tensor, grid: Tensor, packing: Packing | None = None) -> Tensor:
    return F.submanifold_conv(x, weight.unflatten(1, (3, 3, 3, -1)), F.neighbor_table(grid, 3, packing))


def _slot_by_slot(x: Tensor, weight: Tensor, grid: Tensor) -> Tensor:
    """What users write: a search, a gather and a product for each slot, with a row of zeros for empty voxels."""
    side, cloud = grid.max().long() + 2, torch.arange(len(x), device=x.device)[:, None]
    keys = (((cloud * side + grid[..., 0]) * side + grid[..., 1]) * side + grid[..., 2]).flatten()
    known, rows = keys.sort()
    padded = torch.nn.functional.pad(x.flatten(0, 1), (0, 0, 0, 1))
    out = padded.new_zeros(len(keys), len(weight))
    for (i, j, k), matrix in zip(itertools.product((-1, 0, 1), repeat=3), weight.chunk(27, 1), strict=True):
        wanted = keys + (i * side + j) * side + k
        found = torch.searchsorted(known, wanted).clamp(max=len(keys) - 1)
        out = out.addmm(padded.index_select(0, torch.where(known[found] == wanted, rows[found], len(keys))), matrix.T)
    return out.unflatten(0, x.shape[:2])


def _spconv_layout(inputs: Sequence[Tensor]) -> list[Any]:
    """Each voxel with its cloud in front, and the extents of the grid."""
    x, weight, grid = inputs
    cloud = torch.arange(len(x), device=x.device, dtype=grid.dtype)[:, None, None].expand(*x.shape[:2], 1)
    return [x, weight, torch.cat([cloud, grid], 2).flatten(0, 1), (grid.amax((0, 1)) + 1).tolist()]


@functools.cache
def _spconv_layer(width: int) -> torch.nn.Module:
    from spconv.pytorch import SubMConv3d

    return SubMConv3d(width, width, 3, bias=False)


def _spconv(x: Tensor, weight: Tensor, indices: Tensor, extents: list[int]) -> Tensor:
    from spconv.pytorch import SparseConvTensor

    parameters = {"weight": weight.unflatten(1, (3, 3, 3, -1))}
    voxels = SparseConvTensor(x.flatten(0, 1), indices, extents, len(x))
    return torch.func.functional_call(_spconv_layer(len(weight)), parameters, (voxels,)).features.view_as(x)


def _spconv_applies(trial: Trial, device: torch.device) -> bool:
    """spconv has no bfloat16, and on a CPU no backward pass."""
    if device.type == "cpu":
        return not trial.case.packed and (trial.case.dtype, trial.mode) == ("float32", FORWARD)
    return not trial.case.packed and trial.case.dtype != "bfloat16"


CONVOLUTION = {
    "convolution": Workload(
        "Submanifold convolution",
        _inputs,
        ours(_convolve)
        | formula(_slot_by_slot)
        | {SPCONV: Contender(_spconv, _spconv_layout, applies=installed(SPCONV, _spconv_applies))},
        Sweep(doublings(12, 16), batch=1, width=64),
        Sweep(doublings(13, 18), batch=4, width=64),
        packs=True,
    )
}
