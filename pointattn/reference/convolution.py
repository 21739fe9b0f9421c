"""Submanifold convolution."""

from torch import Tensor
from torch.nn.functional import linear, pad


def submanifold_conv(x: Tensor, weight: Tensor, bias: Tensor | None, neighbors: Tensor) -> Tensor:
    """(rows, out), from x (rows, in), weight (out, slots, in) and neighbors (rows, slots), where -1 is empty."""
    gathered = pad(x, (0, 0, 0, 1))[neighbors]
    return linear(gathered.flatten(1), weight.flatten(1), bias)
