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
    """Point Attention (P-A): `x + attention(q, k, v)`."""

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        return x + self._attend(x, packing)[0]


class ValueResidualAttention(_Projected):
    """Attentional ShapeContextNet (A-SCN): `v + LBR(attention(q, k, v))`."""

    def __init__(self, dim: int, heads: int = 1) -> None:
        super().__init__(dim, heads)
        self.merge = LinearNormReLU(dim, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        attended, v = self._attend(x, packing)
        return v + self.merge(attended)


class SelfCorrelation(nn.Module):
    """LighTN: `Linear(attention(x, x, x))`, with no projection to queries, keys or values."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_positive(dim=dim)
        self.dim = dim
        self.projection = nn.Linear(dim, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        check_clouds("x", x, packing, self.dim)
        x = x.unsqueeze(-2)
        return apply_linear(self.projection, F.point_attention(x, x, x, packing=packing).squeeze(-2))


class ShiftedHeadAttention(nn.Module):
    """PU-Transformer's SC-MSA: 7 heads, each a window of dim / 4 channels that overlaps half of the one before."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        _check_multiple(dim, 8, "the shifts")
        self.dim = dim
        self.qkv = nn.Linear(dim, 3 * dim)
        self.projection = nn.Linear(7 * dim // 4, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        check_clouds("x", x, packing, self.dim)
        q, k, v = apply_linear(self.qkv, x).unflatten(-1, (3, -1)).unfold(-1, self.dim // 4, self.dim // 8).unbind(-3)
        return apply_linear(self.projection, F.point_attention(q, k, v, packing=packing).flatten(-2))


class GroupShuffleAttention(nn.Module):
    """GSA: `GroupNorm(x + shuffle(attention(u, u, elu(u))))`, where each group of channels projects to its own u.

    The shuffle deals each group's channels out to all groups. The norm takes its statistics over each cloud.
    """

    def __init__(self, dim: int, groups: int = 8) -> None:
        super().__init__()
        _check_multiple(dim, groups, "groups")
        self.dim, self.groups, width = dim, groups, dim // groups
        self.weight = nn.Parameter(torch.empty(groups, width, width).uniform_(-(width**-0.5), width**-0.5))
        self.norm = nn.GroupNorm(groups, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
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
