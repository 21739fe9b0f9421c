"""Space-filling curves bit by bit, and voxel pooling voxel by voxel."""

import torch
from torch import Tensor


def curve_codes(grid: Tensor, hilbert: bool, bits: int) -> Tensor:
    """(rows,): the position of each voxel of (rows, 3) along the Z curve or the Hilbert curve of a 2^bits cube.

    The Hilbert curve is that of Skilling, "Programming the Hilbert curve" (2004).
    """
    axes = list(grid.long().unbind(1))
    code, parity = torch.zeros_like(axes[0]), torch.zeros_like(axes[0])
    for level in reversed(range(bits)):
        lower = 2**level - 1
        for axis in range(3):
            bit = (axes[axis] >> level) & 1
            if hilbert:  # a 1 mirrors the lower bits of x, and a 0 exchanges them with those of this axis
                exchanged = (axes[0] ^ axes[axis]) & (lower * (1 - bit))
                axes[axis] = axes[axis] ^ exchanged
                axes[0] = axes[0] ^ exchanged ^ (lower * bit)
                bit = parity = parity ^ bit  # the bits so far are a Gray code
            code = 2 * code + bit
    return code


def voxel_pool(x: Tensor, parents: Tensor, count: int, reduce: str) -> Tensor:
    """(count, channels), from (rows, channels) and the voxel of each row."""
    groups = [x[parents == voxel] for voxel in range(count)]
    if not groups:
        return x
    pooled = [getattr(group, reduce)(dim=0) for group in groups]
    return torch.stack([result.values if reduce in ("max", "min") else result for result in pooled])
