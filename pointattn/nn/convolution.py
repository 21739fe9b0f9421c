"""Submanifold convolution as a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pointattn.functional.convolution import neighbor_table, read_kernel_size, submanifold_conv
from pointattn.neighbor_table import NeighborTable
from pointattn.packing import Packing


class SubmanifoldConv3d(nn.Module):
    """A 3D convolution that reads and writes only the occupied voxels.

    It loads the state of spconv's `SubMConv3d`, unless the kernel's size is 1, for which spconv orders the weight
    differently. `compat.spconv` loads that too.

    Args:
        in_channels: the width of the input.
        out_channels: the width of the output.
        kernel_size: an odd number, or one for each of x, y and z.
        bias: whether to add a learned bias.

    Attributes:
        weight: (out_channels, kx, ky, kz, in_channels).
        bias: (out_channels,), or None.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int | Sequence[int] = 3, bias: bool = True
    ) -> None:
        super().__init__()
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"in_channels and out_channels must be 1 or more; got {in_channels} and {out_channels}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = read_kernel_size(kernel_size)
        self.weight = nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the parameters as `torch.nn.Conv3d` does."""
        bound = self.weight.shape[1:].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor, voxels: NeighborTable | Tensor, packing: Packing | None = None) -> Tensor:
        """Convolves the features.

        Args:
            x: (batch, points, in_channels), or packed (total, in_channels).
            voxels: the table from `functional.neighbor_table`, which layers can share, or else the integer
                coordinates, (batch, points, 3) or (total, 3).
            packing: where each cloud lies, if `voxels` are packed coordinates. A table already knows.

        Returns:
            (batch, points, out_channels) or (total, out_channels).
        """
        table = voxels if isinstance(voxels, NeighborTable) else neighbor_table(voxels, self.kernel_size, packing)
        return submanifold_conv(x, self.weight, table, self.bias)

    def extra_repr(self) -> str:
        size = tuple(self.kernel_size)
        return f"{self.in_channels}, {self.out_channels}, kernel_size={size}, bias={self.bias is not None}"
