"""Cutting a scene into blocks of equally many points, on any device."""

import math

import numpy as np
import torch
from torch import Tensor

from pointattn.data.scene import HEIGHTS

MIN_POINTS = 64
_MOST_RADII = 300  # how far a point may lie from its block's centre, in units of the median distance
HEIGHT_RESOLUTION = 0.1
STRAY_DISTANCE = 20.0


def split_evenly(xy: Tensor, index: Tensor, factors: list[int], *, in_order: bool = True) -> Tensor:
    """Cut the points `index` across their longer side into `factors[0]` equal parts, each of those again, and so on.

    Args:
        xy: (total, 2).
        index: (points,) rows of `xy`.
        factors: the number of parts that each round of cuts makes.
        in_order: whether each part is sorted along its last cut. A CPU is several times faster without that.

    Returns:
        (parts, len(index) / parts): the index, regrouped.
    """
    index, x, y = index[None], xy[:, 0][index][None], xy[:, 1][index][None]
    for factor in factors:
        if in_order or not x.is_cpu:
            along = torch.where(x.var(1, correction=0, keepdim=True) >= y.var(1, correction=0, keepdim=True), x, y)
            order = along.argsort(dim=1, stable=True)
        else:
            order = torch.from_numpy(_select_parts(x.numpy(), y.numpy(), factor))
        index, x, y = (values.gather(1, order).view(len(values) * factor, -1) for values in (index, x, y))
    return index


def _select_parts(x: np.ndarray, y: np.ndarray, parts: int) -> np.ndarray:
    """An order for each row that brings the lowest points along its longer side into its first part, and so on."""
    values = np.where(x.var(axis=1, keepdims=True) >= y.var(axis=1, keepdims=True), x, y)
    size = values.shape[1] // parts
    return values.argpartition(size if parts == 2 else range(size, parts * size, size), axis=1)


def partition(xy: Tensor, points: int, thinning: float, seed: int) -> Tensor:
    """Rectangular blocks of about `points` points that cover a scene once. A few points repeat to fill them.

    Args:
        xy: (total, 2).
        thinning: how many times denser the scene is than a block should be. That many blocks share a rectangle.

    Returns:
        (blocks, size) indices, in random order within each block.
    """
    total = len(xy)
    layers = max(1, round(min(thinning, total / points)))
    wanted = total / (points * layers)
    halvings = max(0, round(math.log2(wanted)))
    options = [[2] * halvings, [3] + [2] * max(0, halvings - 1), [3] + [2] * max(0, halvings - 2)]
    factors = min(options, key=lambda factors: abs(math.log(math.prod(factors) / wanted)))
    blocks = math.prod(factors) * layers
    size = max(MIN_POINTS, -(-total // blocks))
    generator = torch.Generator().manual_seed(seed)
    # Spreads the repeated points over the scene.
    index = torch.arange(blocks * size, device=xy.device) * total // (blocks * size)
    shuffle = torch.randperm(layers * size, generator=generator).to(xy.device)
    return split_evenly(xy.float(), index, factors, in_order=False).index_select(1, shuffle).view(blocks, size)


def rotation(angle: float) -> Tensor:
    """(3, 3) float64: turns row vectors about z."""
    cos, sin = math.cos(angle), math.sin(angle)
    return torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], dtype=torch.float64)


def block_inputs(xyz: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """A network's float32 inputs from blocks of a scene, (..., size, 3) and (..., size, channels)."""
    size = xyz.shape[-2]
    xyz = (xyz - _ranked(xyz.mT, (size - 1) // 2).mT).float()
    # A point that lies kilometres astray is drawn in, since a grid of voxels could not span the distance.
    radius = _ranked(torch.maximum(xyz[..., 0].abs(), xyz[..., 1].abs()), size // 2)
    reach = STRAY_DISTANCE + _MOST_RADII * radius[..., None]
    xyz[..., :2].clamp_(-reach, reach)
    # A bird or a multipath echo must not set the scale of everything that attends to it.
    z, rank = xyz[..., 2], max(1, size // 100)
    low, high = _ranked(z, rank), _ranked(z, size - rank - 1)
    z.clamp_(low - STRAY_DISTANCE, high + STRAY_DISTANCE)
    heights = features[..., :HEIGHTS].float() / HEIGHT_RESOLUTION
    heights = (heights + (heights.square() + 1).sqrt()).log() / 2 - 1  # asinh, which PyTorch does not vectorise
    return xyz, torch.cat([heights, features[..., HEIGHTS:].float()], dim=-1)


def _ranked(values: Tensor, rank: int) -> Tensor:
    """(..., 1): the value that sorting the last axis would put at `rank`. NumPy finds it several times faster."""
    if not values.is_cpu:
        return values.kthvalue(rank + 1, keepdim=True).values
    return torch.from_numpy(np.partition(values.contiguous().numpy(), rank)[..., rank, None])


def blend_weights(xyz: Tensor) -> Tensor:
    """(..., size): near 1 in the middle of a block, near 0 at its edges, where points lack neighbours."""
    xy = xyz[..., :2].mT.contiguous()
    low, high = xy.amin(dim=-1, keepdim=True), xy.amax(dim=-1, keepdim=True)
    across = (2 * xy - low - high) / (high - low).clamp(min=1e-6)
    return (1.05 - across.square()).prod(dim=-2)
