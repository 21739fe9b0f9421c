"""Variants of channel-wise attention."""

import torch
from torch import Tensor, nn

from pointattn.checks import are_plain, check_clouds, check_float, check_not_free, check_shape
from pointattn.nn.attention import ChannelAttention, PointAttention
from pointattn.nn.blocks.fixed_point import centre_clouds
from pointattn.nn.blocks.layers import at_least_float32, check_positive, project_coordinates
from pointattn.packing import Packing


class PointAndChannelAttention(nn.Module):
    """DT-Net's layer, which adds the results of multi-head point-wise and channel-wise attention.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads that share the channels.
        unit_norm: as for `ChannelAttention`. False gives the formula as published.
    """

    def __init__(self, dim: int, heads: int = 4, unit_norm: bool = True) -> None:
        super().__init__()
        self.point = PointAttention(dim, heads)
        self.channel = ChannelAttention(dim, heads, unit_norm)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Attend over the points and over the channels.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        return self.point(x, packing=packing) + self.channel(x, packing)


class ChannelAffinityAttention(nn.Module):
    """GBNet's channel-wise affinity attention (CAA), which computes `x + alpha v softmax(-k^T q)`.

    Each channel draws on those least like it. The learned factor alpha starts at 0.

    Args:
        dim: the number of channels, in and out.
        points: the size of every cloud. The queries and keys project the points axis to an eighth of its length, so the
            order of the points matters too.
    """

    def __init__(self, dim: int, points: int) -> None:
        super().__init__()
        check_positive(dim=dim, points=points)
        self.dim, self.points = dim, points
        self.qk = nn.Linear(points, 2 * max(1, points // 8), bias=False)
        self.v = nn.Linear(dim, dim)
        self.alpha = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        """Mix the channels of every point.

        Args:
            x: the features, (batch, points, dim), with as many points as the layer was built for.

        Returns:
            A tensor shaped like x.
        """
        check_shape("x", x, ("batch", "points", self.dim))
        check_not_free(x.shape[1], f"ChannelAffinityAttention has weights for each of its {self.points} points")
        check_shape("x", x, ("batch", self.points, self.dim))
        q, k = self.qk(x.mT).chunk(2, dim=2)
        v = self.v(x)
        return x + v @ (self.alpha * (-k @ q.mT).softmax(1)).to(v.dtype)


class CoordinateChannelAttention(nn.Module):
    """Transformer-Conv's layer, which computes `Linear(max(softmax(q * k) * v))`.

    It makes q from the coordinates, k from the features, and v from k.

    Args:
        dim: the number of channels, in and out.
        candidates: how many values q, k and v hold for each channel. The softmax and the maximum run over these.
    """

    def __init__(self, dim: int, candidates: int = 4) -> None:
        super().__init__()
        check_positive(dim=dim, candidates=candidates)
        self.dim = dim
        self.q, self.k = nn.Linear(3, dim * candidates), nn.Linear(dim, dim * candidates)
        self.v = nn.Linear(candidates, candidates)
        self.projection = nn.Linear(dim, dim)

    def forward(self, x: Tensor, xyz: Tensor, packing: Packing | None = None) -> Tensor:
        """Weigh each point's channels by where the point lies.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            xyz: the coordinates, (batch, points, 3), or packed (total, 3). The layer centres each cloud on its mean.
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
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
