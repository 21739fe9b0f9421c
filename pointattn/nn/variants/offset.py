"""PCT's offset attention, and the relation attention that was derived from it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, threshold

from pointattn import functional as F
from pointattn.backend import MAX_KERNEL_WIDTH
from pointattn.checks import check_clouds
from pointattn.nn.blocks.layers import LinearNormReLU, at_least_float32
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing

_EPS = 1e-9


class OffsetAttention(nn.Module):
    """The Point Cloud Transformer's (PCT's) layer, `x + LinearNormReLU(x - offset_attention(q, k, v))`.

    The queries and keys are one projection, a quarter as wide as x.

    Args:
        dim: the number of channels, in and out, which is at least 4.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.qk = nn.Linear(dim, quarter("dim", dim), bias=False)
        self.v = nn.Linear(dim, dim)
        self.merge = LinearNormReLU(dim, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Let every point attend to every point of its cloud.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.

        Returns:
            A tensor shaped like x.
        """
        check_clouds("x", x, packing, self.dim)
        qk = apply_linear(self.qk, x)
        return x + self.merge(x - one_head_offset_attention(qk, qk, apply_linear(self.v, x), packing))


class RelationAttention(nn.Module):
    """The relation attention module (RAM), which computes `relu(W (x - A v))`.

    A is the softmax of the cosines between queries and keys, with each column then divided by its sum.

    Args:
        dim: the number of channels, in and out, which is at least 4.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.q, self.k = (nn.Linear(dim, quarter("dim", dim), bias=False) for _ in range(2))
        self.v = nn.Linear(dim, dim)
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
        v = apply_linear(self.v, x).unsqueeze(-2)
        q, k = (normalize(at_least_float32(layer(x)), dim=-1).to(v.dtype).unsqueeze(-2) for layer in (self.q, self.k))
        # Pooling ones with an eps of 1 gives sum / (sum + 1). Cosines keep each column's sum between e^-2 and e^2.
        share = at_least_float32(F.offset_attention(q, k, torch.ones_like(v[..., :1]), eps=1.0, packing=packing))
        divided = (v / (share / (1 - share) + _EPS)).to(v.dtype)
        out = apply_linear(
            self.projection, x - F.point_attention(q, k, divided, scale=1.0, packing=packing).squeeze(-2)
        )
        return threshold(out, 0, 0)  # unlike relu, it lets callers change the result before the backward pass


def one_head_offset_attention(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None = None) -> Tensor:
    """`F.offset_attention` on (batch, points, width) or packed (total, width)."""
    # Values too wide for the kernels go as several heads with the same scores.
    heads = -(-v.shape[-1] // MAX_KERNEL_WIDTH)
    heads = 1 if v.shape[-1] % heads else heads
    q, k = (x.unsqueeze(-2).expand(*x.shape[:-1], heads, -1) for x in (q, k))
    return F.offset_attention(q, k, v.unflatten(-1, (heads, -1)), eps=_EPS, packing=packing).flatten(-2)


def quarter(name: str, channels: int) -> int:
    """The width of the queries and keys."""
    if channels < 4:
        raise ValueError(f"{name} must be at least 4, since queries and keys are a quarter as wide; got {channels}")
    return channels // 4
