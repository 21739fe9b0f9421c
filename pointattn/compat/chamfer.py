"""A stand-in for `chamfer`, the extension under `extensions/chamfer_dist` in Point-MAE, Point-BERT and PoinTr.

Their own `autograd.Function` calls these two functions. New code can use `pointattn.functional.chamfer_distance`.
"""

from torch import Tensor

from pointattn import functional as F
from pointattn.backend import current_backend
from pointattn.compat.unsupported import missing_names
from pointattn.ops.grouping import NEIGHBOR_SPREAD
from pointattn.scores import sum_dtype

__all__ = ["backward", "forward"]
__getattr__ = missing_names("chamfer")


def forward(xyz1: Tensor, xyz2: Tensor) -> list[Tensor]:
    """Find each point's nearest in the other cloud.

    Args:
        xyz1: (batch, n, 3).
        xyz2: (batch, m, 3).

    Returns:
        The squared distances, (batch, n) and (batch, m), and then the int32 indices, of the same shapes.
    """
    xyz1, xyz2 = xyz1.detach(), xyz2.detach()
    both = F.knn(xyz2, xyz1, 1), F.knn(xyz1, xyz2, 1)
    return [x.distance[..., 0].square() for x in both] + [x.index[..., 0].clamp(min=0).int() for x in both]


def backward(
    xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor, grad_dist1: Tensor, grad_dist2: Tensor
) -> list[Tensor]:
    """The gradients of both clouds, from those of the squared distances.

    Args:
        xyz1: (batch, n, 3).
        xyz2: (batch, m, 3).
        idx1: (batch, n), from `forward`.
        idx2: (batch, m), from `forward`.
        grad_dist1: (batch, n).
        grad_dist2: (batch, m).

    Returns:
        (batch, n, 3) and (batch, m, 3).
    """
    own1, received2 = _gradients(xyz1, xyz2, idx1, grad_dist1)
    own2, received1 = _gradients(xyz2, xyz1, idx2, grad_dist2)
    return [own1 + received1, own2 + received2]


def _gradients(source: Tensor, target: Tensor, index: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """What the distances from the source add to the gradient of each cloud."""
    offsets = source.to(sum_dtype(source)) - F.group(target, index)
    weight = 2 * grad.to(offsets.dtype)[..., None]
    spread = NEIGHBOR_SPREAD(offsets, index.long()[..., None], None, -weight, target.shape[1], current_backend())
    return weight * offsets, spread
