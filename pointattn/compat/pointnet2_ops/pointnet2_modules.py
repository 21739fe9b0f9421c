"""The layers of PointNet++, with the constructors and `state_dict` keys of `pointnet2_ops.pointnet2_modules`."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.compat import pointnet2_utils
from pointattn.compat.unsupported import missing_names
from pointattn.portable import add_tiny

__getattr__ = missing_names("pointnet2_ops.pointnet2_modules")


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    """1 x 1 convolutions with ReLU, for (batch, channels, groups, points).

    Args:
        mlp_spec: the width of the input, and then of each layer.
        bn: whether each convolution has a batch normalisation, in place of a bias.
    """
    mlp = nn.Sequential()
    for inputs, outputs in pairwise(mlp_spec):
        norm = [nn.BatchNorm2d(outputs)] if bn else []
        mlp.extend([nn.Conv2d(inputs, outputs, 1, bias=not bn), *norm, nn.ReLU(inplace=True)])
    return mlp


class PointnetSAModuleMSG(nn.Module):
    """Set abstraction at several scales: sample centres, and pool an MLP over a ball of each radius around them.

    Args:
        npoint: the number of centres, or None to pool the whole cloud.
        radii: the radius of each scale.
        nsamples: the number of points in a ball, for each scale.
        mlps: the widths for each scale, beginning with that of the features.
        bn: whether the MLPs have batch normalisation.
        use_xyz: whether each point's offset from its centre joins its features.
    """

    def __init__(
        self, npoint: int | None, radii: Sequence[float | None], nsamples: Sequence[int | None],
        mlps: Sequence[Sequence[int]], bn: bool = True, use_xyz: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        self.npoint, self.groupers, self.mlps = npoint, nn.ModuleList(), nn.ModuleList()
        if not len(radii) == len(nsamples) == len(mlps):
            raise ValueError(f"radii, nsamples and mlps must be equally long; got {radii}, {nsamples} and {mlps}")
        for radius, nsample, (inputs, *widths) in zip(radii, nsamples, mlps, strict=True):
            if npoint is None:
                self.groupers.append(pointnet2_utils.GroupAll(use_xyz))
            elif radius is None or nsample is None:
                raise ValueError(f"npoint needs a radius and nsample; got {radius} and {nsample}")
            else:
                self.groupers.append(pointnet2_utils.QueryAndGroup(radius, nsample, use_xyz))
            self.mlps.append(build_shared_mlp([inputs + 3 * use_xyz, *widths], bn))

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """Pool a batch.

        Args:
            xyz: (batch, points, 3).
            features: (batch, channels, points), or None.

        Returns:
            The centres, (batch, npoint, 3) or None, and the features of all scales, (batch, their widths, npoint).
        """
        centres = None if self.npoint is None else F.group(xyz, F.farthest_point_sample(xyz, self.npoint))
        scales = zip(self.groupers, self.mlps, strict=True)
        return centres, torch.cat([mlp(group(xyz, centres, features)).max(3).values for group, mlp in scales], 1)


class PointnetSAModule(PointnetSAModuleMSG):
    """Set abstraction at one scale.

    Args:
        mlp: the widths, beginning with that of the features.
        npoint: the number of centres, or None to pool the whole cloud.
        radius: of the balls.
        nsample: the number of points in a ball.
        bn: whether the MLP has batch normalisation.
        use_xyz: whether each point's offset from its centre joins its features.
    """

    def __init__(
        self, mlp: Sequence[int], npoint: int | None = None, radius: float | None = None, nsample: int | None = None,
        bn: bool = True, use_xyz: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Feature propagation: interpolate from the 3 nearest known points, by 1 / (distance + 1e-8), and apply an MLP.

    Args:
        mlp: the widths, beginning with that of both inputs together.
        bn: whether the MLP has batch normalisation.
    """

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self, unknown: Tensor, known: Tensor | None, unknow_feats: Tensor | None, known_feats: Tensor
    ) -> Tensor:
        """Carry features to the unknown points.

        Args:
            unknown: (batch, n, 3).
            known: (batch, m, 3), or None if `known_feats` has one column for the whole cloud.
            unknow_feats: (batch, channels, n), or None.
            known_feats: (batch, known channels, m).

        Returns:
            (batch, last width, n).
        """
        if known is None:
            features = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            distance, index = pointnet2_utils.three_nn(unknown, known)
            weight = add_tiny(distance, 1e-8).reciprocal()
            features = pointnet2_utils.three_interpolate(known_feats, index, weight / weight.sum(2, keepdim=True))
        if unknow_feats is not None:
            features = torch.cat([features, unknow_feats], 1)
        return self.mlp(features[..., None])[..., 0]
