"""Farthest point sampling, a batch of clouds at a time."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointattn.fallback.padded import padded_batches
from pointattn.fallback.tree import Tree

# In place of a squared distance to the samples so far. Both lose to any real one.
_NOT_FINITE, _TAKEN = -1.0, -2.0
# Above these, a CPU finds the cells that a pick changes sooner than it updates every point.
_CELL_POINTS, _CELL_SAMPLES = 2**15, 256


def farthest_point_sample(
    xyz: Tensor, bounds: Tensor | None, longest: int, start: int, index: Tensor, sample_bounds: Tensor | None
) -> None:
    """Fill `index`: (clouds, count), or flat with `sample_bounds`."""
    for points, samples in padded_batches((xyz, bounds), (index, sample_bounds)):
        if samples.length:
            samples.write(index, points.renumbered(_sample(points.read(xyz), samples.length, start)))


def _sample(xyz: Tensor, count: int, start: int) -> Tensor:
    if xyz.is_cpu and xyz.shape[1] > _CELL_POINTS and count > _CELL_SAMPLES:
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.stack([_sample_cells(cloud, count, start) for cloud in xyz.numpy()]))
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


def _sample_cells(xyz: NDArray, count: int, start: int) -> NDArray:
    """One cloud, cut into cells of nearby points. A pick updates only the cells whose box it comes near enough."""
    rows = Tree(xyz, len(xyz)).rows()
    last = np.flatnonzero(~np.isfinite(xyz).all(1))
    if not len(rows):
        return np.append(start, last[last != start])[:count]
    size = max(64, int(len(rows) ** 0.5) // 2)
    # Sorted rows let argmax break a cell's ties. The padding repeats a point, and shares its fate.
    rows = np.sort(np.pad(rows, (0, -len(rows) % size), mode="edge").reshape(-1, size))
    planes = np.ascontiguousarray(xyz[rows].transpose(2, 0, 1))
    low, high = planes.min(2), planes.max(2)
    nearest = np.full(rows.shape, np.inf, np.float32)
    top, top_row = nearest[:, 0].copy(), rows[:, 0].copy()
    picks = [start]
    for _ in range(min(count, len(xyz) - len(last) + (start in last)) - 1):
        centre = xyz[picks[-1], :, None]
        gap = np.square(np.minimum(np.maximum(centre, low), high) - centre).sum(0)
        cells = np.flatnonzero((gap < top) | (top_row == picks[-1]) | (len(picks) == 1))
        updated = np.fmin(nearest[cells], np.square(planes[:, cells] - centre[..., None]).sum(0))
        updated[rows[cells] == picks[-1]] = _TAKEN
        nearest[cells], top[cells], top_row[cells] = updated, updated.max(1), rows[cells, updated.argmax(1)]
        picks.append(top_row[top == top.max()].min())
    return np.append(picks, last[last != start])[:count]
