"""The functions of `pointnet2_ops.pointnet2_utils`: coordinates (batch, points, 3), features (batch, channels, points).

Indices are int32 and results are contiguous, as there. Inputs may have any strides, float dtype and device.
"""

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.backend import current_backend
from pointattn.checks import check_float, check_shape
from pointattn.ops.grouping import NEIGHBOR_SUM
from pointattn.scores import sum_dtype


def furthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    """(batch, npoint), from point 0 on. The original never picks a point near the origin; this does."""
    return F.farthest_point_sample(xyz, npoint).int()


def gather_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(batch, channels, npoint): the features at idx, (batch, npoint)."""
    return _gather(features, _read_index(features, idx, "npoint"))


def grouping_operation(features: Tensor, idx: Tensor) -> Tensor:
    """(batch, channels, npoint, nsample): the features at idx, (batch, npoint, nsample)."""
    index = _read_index(features, idx, "npoint", "nsample")
    return _gather(features, index.flatten(1)).unflatten(2, idx.shape[1:])


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """(batch, npoint, nsample): the first points in each ball. Spare slots repeat the first; an empty ball is all 0."""
    index = F.ball_query(xyz, new_xyz, radius, nsample).int()
    return torch.where(index < 0, index[..., :1].clamp(min=0), index)


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """The distance, without a gradient, and the index of each unknown point's 3 nearest known ones: (batch, n, 3).

    With fewer than 3 known points the rest are index 0 at distance inf.
    """
    with torch.no_grad():
        index, distance = F.knn(known, unknown, 3)
    return distance, index.clamp(min=0).int()


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """(batch, channels, n): the sum of the features at idx times the weight, both (batch, n, 3)."""
    index = _read_index(features, idx, "n", 3)
    check_shape("weight", weight, idx.shape)
    check_float("features", features, idx.device)
    check_float("weight", weight, idx.device)
    return NEIGHBOR_SUM(features.mT, index, weight.to(sum_dtype(features)), current_backend()).mT.contiguous()


class QueryAndGroup(nn.Module):
    """Group the points in a ball around each centre. With `use_xyz`, their offsets from it are the first channels."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """Returns (batch, 3 + channels, npoint, nsample) for the centres `new_xyz`, (batch, npoint, 3)."""
        if features is None and not self.use_xyz:
            raise ValueError("features must be given, since use_xyz=False leaves nothing else to group; got None")
        idx = ball_query(self.radius, self.nsample, xyz, new_xyz)
        _check_features(features, xyz)
        if features is not None and not self.use_xyz:
            return grouping_operation(features, idx)
        offsets = grouping_operation(xyz.mT, idx) - new_xyz.mT.unsqueeze(3)
        return offsets if features is None else _join(offsets, grouping_operation(features, idx))


class GroupAll(nn.Module):
    """Make the whole cloud one group. With `use_xyz`, or without features, its coordinates are the first channels."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        """Returns (batch, 3 + channels, 1, points). `new_xyz` is ignored."""
        check_shape("xyz", xyz, ("batch", "points", 3))
        _check_features(features, xyz)
        if features is None:
            return xyz.mT.unsqueeze(2)
        return (_join(xyz.mT, features) if self.use_xyz else features).unsqueeze(2)


def _check_features(features: Tensor | None, xyz: Tensor) -> None:
    if features is not None:
        check_shape("features", features, (xyz.shape[0], "channels", xyz.shape[1]))


def _join(coordinates: Tensor, features: Tensor) -> Tensor:
    # float64 survey coordinates must not widen the features.
    return torch.cat([coordinates.to(sum_dtype(features)) if coordinates.itemsize > 4 else coordinates, features], 1)


def _read_index(features: Tensor, idx: Tensor, *axes: str | int) -> Tensor:
    check_shape("features", features, ("batch", "channels", "points"))
    check_shape("idx", idx, (features.shape[0], *axes))
    if idx.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"idx must be int32 or int64; got {idx.dtype}")
    points = features.shape[2]
    # Unlike in `functional`, -1 does not mean "missing". On a GPU, looking would cost a wait.
    if idx.is_cpu and not torch.compiler.is_compiling() and (outside := idx[(idx < 0) | (idx >= points)]).numel():
        raise IndexError(f"idx must count from 0 within the {points} points; got {int(outside[0])}")
    return idx.long()


def _gather(features: Tensor, index: Tensor) -> Tensor:
    return features.gather(2, index.unsqueeze(1).expand(-1, features.shape[1], -1))
