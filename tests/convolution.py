"""Random problems for the submanifold convolution."""

import torch

from pointattn import functional as F
from tests.parity import Problem
from tests.support import DEVICE


def voxels(*rows, extent=6):
    """Coordinates around the origin. Some repeat."""
    return torch.randint(extent, (*rows, 3), device=DEVICE) - extent // 2


def convolution(grid, inputs=5, outputs=7, size=3, packing=None, bias=True):
    table = F.neighbor_table(grid, size, packing)

    def function(x, k, v=None):
        return {"out": F.submanifold_conv(x, k, table, v)}

    tensors = {"x": torch.randn(*grid.shape[:-1], inputs), "k": torch.randn(outputs, *table.kernel_size, inputs)}
    return Problem(function, tensors | ({"v": torch.randn(outputs)} if bias else {}))
