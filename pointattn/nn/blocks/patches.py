"""SCA-Net's blocks: weigh the patches of a cloud, apply those weights, and pool with a gate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pointattn.checks import check_clouds, check_shape
from pointattn.nn.blocks.layers import LinearNormReLU, check_positive, take_points
from pointattn.scores import sum_dtype


class PatchWeights(NamedTuple):
    """What `PatchAttention` found.

    Attributes:
        weights: (batch, patches, dim), between 0 and 1.
        patch: (batch, points), the patch of each point.
    """

    weights: Tensor
    patch: Tensor


class PatchAttention(nn.Module):
    """PointAT (Tang 4-5): cut the cloud into patches, and give each a weight for every input channel.

    The patches hold equal counts along the cloud's longest axis. A shared MLP embeds the points, a spatial gate
    scales each, and two linear layers and a sigmoid turn each patch's mean into its weights.
    """

    def __init__(self, dim: int, hidden: int = 128, patches: int = 3) -> None:
        super().__init__()
        check_positive(dim=dim, hidden=hidden, patches=patches)
        self.dim, self.patches, half = dim, patches, (hidden + 1) // 2
        self.embed = nn.Sequential(LinearNormReLU(dim, half), LinearNormReLU(half, hidden))
        self.spatial = nn.Linear(2, 1)
        self.channel = _gate(hidden, half, dim)

    def forward(self, x: Tensor, xyz: Tensor) -> PatchWeights:
        """From (batch, points, dim) and its coordinates (batch, points, 3)."""
        check_clouds("x", x, None, self.dim)
        check_shape("xyz", xyz, (*x.shape[:2], 3))
        patch = self._cut(xyz.detach())
        embedded = self.embed(x)
        gate = self.spatial(torch.stack([embedded.mean(dim=-1), embedded.max(dim=-1).values], dim=-1)).sigmoid()
        member = _membership(patch, self.patches)
        # Dividing by the count in two halves keeps both the factors and the sums within float16's range.
        counts = member.sum(dim=1, keepdim=True, dtype=sum_dtype(gate))
        half_mean = counts.clamp(min=1).rsqrt().to(gate.dtype)
        means = ((member * gate * half_mean).mT @ embedded) * half_mean.mT
        return PatchWeights(self.channel(means), patch)

    def _cut(self, xyz: Tensor) -> Tensor:
        points = xyz.shape[1]
        longest = (xyz.amax(dim=1) - xyz.amin(dim=1)).argmax(dim=-1)
        order = take_points(xyz.mT, longest[:, None]).squeeze(1).argsort(stable=True)
        by_rank = torch.arange(points, device=xyz.device) * self.patches // points
        return torch.empty_like(order).scatter_(1, order, by_rank.expand_as(order))


class PatchWeighting(nn.Module):
    """The AT value model (Tang 1-2, 6): each point times its patch's weights, in the input's order."""

    def forward(self, x: Tensor, weights: PatchWeights) -> Tensor:
        """(batch, points, dim) in and out."""
        check_shape("x", x, (*weights.patch.shape, weights.weights.shape[-1]))
        # As a product, since the gradient of a gather would send every point's atomic add to the same few rows.
        member = _membership(weights.patch, weights.weights.shape[1])
        return x * (member.to(weights.weights.dtype) @ weights.weights)


class AutoPooling(nn.Module):
    """Auto pooling (Tang 7-8): the maximum over the points, times a gate that two linear layers compute from it."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_positive(dim=dim)
        self.dim = dim
        self.gate = _gate(dim, (dim + 3) // 4, dim)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, points, dim) -> (batch, dim)."""
        check_clouds("x", x, None, self.dim)
        pooled = x.max(dim=1).values
        return pooled * self.gate(pooled)


def _membership(patch: Tensor, patches: int) -> Tensor:
    return patch[..., None] == torch.arange(patches, device=patch.device)


def _gate(in_dim: int, hidden: int, out_dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_dim, hidden), nn.ReLU(), nn.Linear(hidden, out_dim), nn.Sigmoid())
