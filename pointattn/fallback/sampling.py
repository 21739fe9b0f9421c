"""Farthest point sampling, a batch of clouds at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointattn.fallback.padded import padded_batches

# In place of a squared distance to the samples so far. Both lose to any real one.
_NOT_FINITE, _TAKEN = -1.0, -2.0


def farthest_point_sample(
    xyz: Tensor, bounds: Tensor | None, longest: int, start: int, index: Tensor, sample_bounds: Tensor | None
) -> None:
    """Fill `index`: (clouds, count), or flat with `sample_bounds`."""
    for points, samples in padded_batches((xyz, bounds), (index, sample_bounds)):
        if samples.length:
            samples.write(index, points.renumbered(_sample(points.read(xyz), samples.length, start)))


def _sample(xyz: Tensor, count: int, start: int) -> Tensor:
    planes = xyz.permute(2, 0, 1).contiguous()
    nearest = torch.where(xyz.isfinite().all(-1), torch.inf, _NOT_FINITE).to(xyz.dtype)
    picks = xyz.new_full((count, len(xyz)), start, dtype=torch.int64)
    cloud = torch.arange(len(xyz), device=xyz.device)
    if xyz.is_cpu:  # a call to NumPy costs a fraction of one to PyTorch
        with np.errstate(all="ignore"):
            _extend(np, planes.numpy(), nearest.numpy(), picks.numpy(), cloud.numpy())
    else:
        _extend(torch, planes, nearest, picks, cloud)
    return picks.T


def _extend(library: Any, planes: Any, nearest: Any, picks: Any, cloud: Any) -> None:
    """Fill (count, clouds) picks from their first row, given (3, clouds, points) planes, in NumPy or PyTorch."""
    offsets = library.empty_like(planes)
    x, y, z = offsets
    for step in range(1, len(picks)):
        last = picks[step - 1]
        library.subtract(planes, planes[:, cloud, last][..., None], out=offsets)
        offsets *= offsets
        x += y
        x += z
        library.fmin(nearest, x, out=nearest)
        nearest[cloud, last] = _TAKEN
        picks[step] = nearest.argmax(1)
