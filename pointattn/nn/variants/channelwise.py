"""Variants of channel-wise attention."""

import torch
from torch import Tensor, nn

from pointattn.checks import are_plain, check_clouds, check_float, check_not_free, check_shape
from pointattn.nn.attention import ChannelAttention, PointAttention
from pointattn.nn.blocks.fixed_point import centre_clouds
from pointattn.nn.blocks.layers import at_least_float32, check_positive, project_coordinates
from pointattn.packing import Packing


class PointAndChannelAttention(nn.Module):
    """DT-Net: multi-head point-wise and channel-wise attention side by side, summed.

    Args:
        unit_norm: as for `ChannelAttention`. False is the formula as published.
    """

    def __init__(self, dim: int, heads: int = 4, unit_norm: bool = True) -> None:
        super().__init__()
        self.point = PointAttention(dim, heads)
        self.channel = ChannelAttention(dim, heads, unit_norm)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """x: (batch, points, dim), or packed (total, dim). Returns a tensor like x."""
        return self.point(x, packing=packing) + self.channel(x, packing)


class ChannelAffinityAttention(nn.Module):
    """GBNet's CAA: `x + alpha v softmax(-k^T q)`, so each channel draws on those least like it. alpha starts at 0.

    Args:
        points: the size of every cloud. q and k project the points axis to an eighth of it, so order matters too.
    """

    def __init__(self, dim: int, points: int) -> None:
        super().__init__()
        check_positive(dim=dim, points=points)
        self.dim, self.points = dim, points
        self.qk = nn.Linear(points, 2 * max(1, points // 8), bias=False)
        self.v = nn.Linear(dim, dim)
        self.alpha = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        """(batch, points, dim) in and out."""
        check_shape("x", x, ("batch", "points", self.dim))
        check_not_free(x.shape[1], f"ChannelAffinityAttention has weights for each of its {self.points} points")
        check_shape("x", x, ("batch", self.points, self.dim))
        q, k = self.qk(x.mT).chunk(2, dim=2)
        v = self.v(x)
        return x + v @ (self.alpha * (-k @ q.mT).softmax(1)).to(v.dtype)


class CoordinateChannelAttention(nn.Module):
    """Transformer-Conv: `Linear(max(softmax(q * k) * v))`, with q from the coordinates, k from x and v from k.

    Args:
        candidates: q, k and v have this many channels for each of the dim. The softmax and the maximum run over them.
    """

    def __init__(self, dim: int, candidates: int = 4) -> None:
        super().__init__()
        check_positive(dim=dim, candidates=candidates)
        self.dim = dim
        self.q, self.k = nn.Linear(3, dim * candidates), nn.Linear(dim, dim * candidates)
        self.v = nn.Linear(candidates, candidates)
        self.projection = nn.Linear(dim, dim)

    def forward(self, x: Tensor, xyz: Tensor, packing: Packing | None = None) -> Tensor:
        """x: (batch, points, dim) and xyz: (batch, points, 3), or both packed. Each cloud is centred on its mean."""
        check_clouds("x", x, packing, self.dim)
        check_shape("xyz", xyz, (*x.shape[:-1], 3))
        check_float("xyz", xyz, x.device)
        q = self._queries(centre_clouds(xyz, x.dtype, packing))
        q, k = (projected.unflatten(-1, (self.dim, -1)) for projected in (q, self.k(x)))
        return self.projection(((q * k).softmax(-1).to(k.dtype) * self.v(k)).max(-1).values)

    def _queries(self, centred: Tensor) -> Tensor:
        """In float32 at least: in 16 bits or TF32, neighbours far from the centre would get the same query."""
        if not are_plain(self.q):
            with torch.autocast(centred.device.type, enabled=False):
                return self.q(centred.to(self.projection.weight.dtype))
        matrix = at_least_float32(self.q.weight).mT
        return project_coordinates(centred.to(matrix.dtype), matrix) + self.q.bias
