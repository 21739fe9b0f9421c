"""Farthest point sampling, a batch of clouds at a time."""

import torch
from torch import Tensor

from pointattn.fallback import host
from pointattn.fallback.padded import padded_batches
from pointattn.fallback.search import sum_squares

# In place of a squared distance to the samples so far. Both lose to any real one.
_NOT_FINITE, _TAKEN = -1.0, -2.0
# Each sample takes several operations on the device, so more than these are picked on the host.
_DEVICE_SAMPLES = 64


def farthest_point_sample(
    xyz: Tensor, bounds: Tensor | None, longest: int, start: int | Tensor, index: Tensor, sample_bounds: Tensor | None
) -> None:
    """Fill `index`: (clouds, count), or flat with `sample_bounds`."""
    if index.shape[-1] > _DEVICE_SAMPLES and xyz.shape[-1] == 3 and host.can_help(xyz):
        from pointattn.kernels.cpu import sampling

        host.run(sampling.farthest_point_sample, [index], xyz, bounds, longest, start, index, sample_bounds)
        return
    for points, samples in padded_batches((xyz, bounds), (index, sample_bounds)):
        if samples.length:
            # The start of a cloud without samples has not been checked.
            first = start[points.clouds, None].clamp(0, points.length - 1) if isinstance(start, Tensor) else start
            samples.write(index, points.renumbered(_sample(points.read(xyz), samples.length, first)))


def _sample(xyz: Tensor, count: int, start: int | Tensor) -> Tensor:
    planes = xyz.permute(2, 0, 1).contiguous()
    nearest = torch.where(xyz.isfinite().all(-1), torch.inf, _NOT_FINITE).to(xyz.dtype)
    picks = [xyz.new_zeros((len(xyz), 1), dtype=torch.int64) + start]
    for _ in range(count - 1):
        offsets = planes - planes.gather(2, picks[-1].expand(len(planes), -1, -1))
        nearest = nearest.fmin(sum_squares(offsets)).scatter_(1, picks[-1], _TAKEN)
        picks.append(nearest.argmax(1, keepdim=True))
    return torch.cat(picks, dim=1)
