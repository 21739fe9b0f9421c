"""Variants of point-wise attention. Each takes (batch, points, dim) or packed (total, dim), and returns the same."""

import torch
from torch import Tensor, nn
from torch.nn.functional import elu

from pointattn import functional as F
from pointattn.checks import check_clouds
from pointattn.nn.blocks.cloudwise import cloud_mean
from pointattn.nn.blocks.layers import LinearNormReLU, at_least_float32, check_positive
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing


class _Projected(nn.Module):
    def __init__(self, dim: int, heads: int = 1) -> None:
        super().__init__()
        _check_multiple(dim, heads, "heads")
        self.dim, self.heads = dim, heads
        self.qkv = nn.Linear(dim, 3 * dim)

    def _attend(self, x: Tensor, packing: Packing | None) -> tuple[Tensor, Tensor]:
        """The attention's result, and its values."""
        check_clouds("x", x, packing, self.dim)
        q, k, v = apply_linear(self.qkv, x).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        return F.point_attention(q, k, v, packing=packing).flatten(-2), v.flatten(-2)


class InputResidualAttention(_Projected):
    """Point Attention (P-A), which computes `x + attention(q, k, v)`.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads that share the channels.
    """

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Let every point attend to every point of its cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        return x + self._attend(x, packing)[0]


class ValueResidualAttention(_Projected):
    """The attentional ShapeContextNet (A-SCN), which computes `v + LinearNormReLU(attention(q, k, v))`.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads that share the channels.
    """

    def __init__(self, dim: int, heads: int = 1) -> None:
        super().__init__(dim, heads)
        self.merge = LinearNormReLU(dim, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Let every point attend to every point of its cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        attended, v = self._attend(x, packing)
        return v + self.merge(attended)


class SelfCorrelation(nn.Module):
    """LighTN's layer, `Linear(attention(x, x, x))`, which has no projection to queries, keys or values.

    Args:
        dim: the number of channels, in and out.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_positive(dim=dim)
        self.dim = dim
        self.projection = nn.Linear(dim, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Let every point attend to every point of its cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        check_clouds("x", x, packing, self.dim)
        x = x.unsqueeze(-2)
        return apply_linear(self.projection, F.point_attention(x, x, x, packing=packing).squeeze(-2))


class ShiftedHeadAttention(nn.Module):
    """PU-Transformer's shifted-channel attention (SC-MSA).

    It has 7 heads. Each is a window of dim / 4 channels that overlaps half of the one before.

    Args:
        dim: the number of channels, in and out, which is a multiple of 8.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        _check_multiple(dim, 8, "the shifts")
        self.dim = dim
        self.qkv = nn.Linear(dim, 3 * dim)
        self.projection = nn.Linear(7 * dim // 4, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Let every point attend to every point of its cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        check_clouds("x", x, packing, self.dim)
        q, k, v = apply_linear(self.qkv, x).unflatten(-1, (3, -1)).unfold(-1, self.dim // 4, self.dim // 8).unbind(-3)
        return apply_linear(self.projection, F.point_attention(q, k, v, packing=packing).flatten(-2))


class GroupShuffleAttention(nn.Module):
    """Group shuffle attention (GSA), which computes `GroupNorm(x + shuffle(attention(u, u, elu(u))))`.

    Each group of channels projects to its own u. The shuffle deals each group's channels out to all groups, and the
    norm takes its statistics over each cloud.

    Args:
        dim: the number of channels, in and out.
        groups: the number of groups that share the channels.
    """

    def __init__(self, dim: int, groups: int = 8) -> None:
        super().__init__()
        _check_multiple(dim, groups, "groups")
        self.dim, self.groups, width = dim, groups, dim // groups
        self.weight = nn.Parameter(torch.empty(groups, width, width).uniform_(-(width**-0.5), width**-0.5))
        self.norm = nn.GroupNorm(groups, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Let every point attend to every point of its cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        check_clouds("x", x, packing, self.dim)
        u = torch.einsum("...gi,goi->...go", x.unflatten(-1, (self.groups, -1)), self.weight)
        x = x + F.point_attention(u, u, elu(u), packing=packing).mT.flatten(-2)
        if packing is None:
            return self.norm(x.mT).mT if x.numel() else x
        grouped = at_least_float32(x).unflatten(1, (self.groups, -1))
        centred = grouped - cloud_mean(grouped.mean(2), packing).unsqueeze(2)
        inverse = (cloud_mean(centred.square().mean(2), packing) + self.norm.eps).rsqrt()
        return torch.addcmul(self.norm.bias, (centred * inverse.unsqueeze(2)).flatten(1), self.norm.weight).to(x.dtype)


def _check_multiple(dim: int, parts: int, name: str) -> None:
    """Require channels that split evenly."""
    if parts < 1 or dim < 1 or dim % parts:
        raise ValueError(f"dim must be a positive multiple of {parts}, to split evenly among {name}; got {dim}")
