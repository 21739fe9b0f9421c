"""Which voxels touch which: all that a submanifold convolution needs to know about the coordinates."""

from typing import NamedTuple

from torch import Tensor


class NeighborTable(NamedTuple):
    """The result of `functional.neighbor_table`. Rows count the points of all clouds, one cloud after another.

    Attributes:
        sources: (kx, ky, kz, rows) int32. Column j holds the row that each slot of the kernel reads for row
            `order[j]`, or -1 if that voxel is empty.
        order: (rows,) int32, the order in which the kernels visit the rows. It depends on the backend.
        is_first: (batch, points) or (total,) bool, whether a point is the first in its voxel.
        next_duplicate: (rows,) int32, the next row in the same voxel, or -1.
    """

    sources: Tensor
    order: Tensor
    is_first: Tensor
    next_duplicate: Tensor

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """The size of the kernel along x, y and z."""
        return tuple(self.sources.shape[:3])

    def neighbors(self) -> Tensor:
        """(rows, kx * ky * kz) int64: the row that each point reads in each slot, or -1."""
        return self.sources.flatten(0, 2).T[self.order.argsort()].long()
