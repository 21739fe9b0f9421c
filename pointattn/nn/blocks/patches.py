"""SCA-Net's blocks: weigh the patches of a cloud, apply those weights, and pool with a gate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pointattn.checks import check_clouds, check_shape
from pointattn.nn.blocks.cloudwise import (
    cloud_argsort,
    cloud_integer_sum,
    cloud_max,
    cloud_products,
    cloud_sizes,
    point_ranks,
    to_points,
)
from pointattn.nn.blocks.layers import LinearNormReLU, check_positive
from pointattn.packing import Packing
from pointattn.scores import sum_dtype
from pointattn.segments import repeat_rows


class PatchWeights(NamedTuple):
    """What `PatchAttention` found.

    Attributes:
        weights: (clouds, patches, dim), between 0 and 1.
        patch: (batch, points) or packed (total,), the patch of each point.
    """

    weights: Tensor
    patch: Tensor


class PatchAttention(nn.Module):
    """PointAT (Tang 4-5): cut the cloud into patches, and give each a weight for every input channel.

    The patches hold equal counts along the cloud's longest axis. A shared MLP embeds the points, a spatial gate
    scales each, and two linear layers and a sigmoid turn each patch's mean into its weights.

    Args:
        dim: the channels of the points.
        hidden: the channels of the embedding.
        patches: how many patches each cloud is cut into.
    """

    def __init__(self, dim: int, hidden: int = 128, patches: int = 3) -> None:
        super().__init__()
        check_positive(dim=dim, hidden=hidden, patches=patches)
        self.dim, self.patches, half = dim, patches, (hidden + 1) // 2
        self.embed = nn.Sequential(LinearNormReLU(dim, half), LinearNormReLU(half, hidden))
        self.spatial = nn.Linear(2, 1)
        self.channel = _gate(hidden, half, dim)

    def forward(self, x: Tensor, xyz: Tensor, packing: Packing | None = None) -> PatchWeights:
        """Cut each cloud and weigh its patches.

        Args:
            x: (batch, points, dim), or (total, dim) with `packing`.
            xyz: like x, with 3 channels.
            packing: where each cloud lies in `x`, if it is packed.
        """
        check_clouds("x", x, packing, self.dim)
        check_shape("xyz", xyz, (*x.shape[:-1], 3))
        patch = self._cut(xyz.detach(), packing)
        embedded = self.embed(x)
        gate = self.spatial(torch.stack([embedded.mean(dim=-1), embedded.max(dim=-1).values], dim=-1)).sigmoid()
        member = _membership(patch, self.patches)
        # Dividing by the count in two halves keeps both the factors and the sums within float16's range.
        counts = cloud_integer_sum(member.long(), packing).to(sum_dtype(gate))
        half_mean = counts.clamp(min=1).rsqrt().to(gate.dtype)
        means = cloud_products(member * gate * to_points(half_mean, packing), embedded, packing) * half_mean[..., None]
        return PatchWeights(self.channel(means), patch)

    def _cut(self, xyz: Tensor, packing: Packing | None) -> Tensor:
        longest = (cloud_max(xyz, packing) + cloud_max(-xyz, packing)).argmax(dim=-1, keepdim=True)
        along = xyz.gather(-1, to_points(longest, packing).expand(*xyz.shape[:-1], 1)).squeeze(-1)
        order = cloud_argsort(along, packing)
        by_rank = point_ranks(xyz, packing) * self.patches // to_points(cloud_sizes(xyz, packing)[:, 0], packing)
        return torch.empty_like(order).scatter_(-1, order, by_rank)


class PatchWeighting(nn.Module):
    """The AT value model (Tang 1-2, 6): each point times its patch's weights, in the input's order."""

    def forward(self, x: Tensor, weights: PatchWeights, packing: Packing | None = None) -> Tensor:
        """Returns the weighted points, shaped like x.

        Args:
            x: (batch, points, dim), or (total, dim) with `packing`.
            weights: from `PatchAttention`.
            packing: where each cloud lies in `x`, if it is packed.
        """
        check_shape("x", x, (*weights.patch.shape, weights.weights.shape[-1]))
        check_shape("weights", weights.weights, (check_clouds("x", x, packing, "dim"), "patches", "dim"))
        if packing is not None:
            rows = packing.batch_on(x.device) * weights.weights.shape[1] + weights.patch
            return x * repeat_rows(weights.weights.flatten(0, 1), rows)
        # As a product, since the gradient of a gather would send every point's atomic add to the same few rows.
        member = _membership(weights.patch, weights.weights.shape[1])
        return x * (member.to(weights.weights.dtype) @ weights.weights)


class AutoPooling(nn.Module):
    """Auto pooling (Tang 7-8): the maximum over the points, times a gate that two linear layers compute from it.

    Args:
        dim: the channels in and out.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        check_positive(dim=dim)
        self.dim = dim
        self.gate = _gate(dim, (dim + 3) // 4, dim)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        """Returns (clouds, dim). An empty cloud gets zeros.

        Args:
            x: (batch, points, dim), or (total, dim) with `packing`.
            packing: where each cloud lies in `x`, if it is packed.
        """
        check_clouds("x", x, packing, self.dim)
        pooled = cloud_max(x, packing)
        return pooled * self.gate(pooled)


def _membership(patch: Tensor, patches: int) -> Tensor:
    return patch[..., None] == torch.arange(patches, device=patch.device)


def _gate(in_dim: int, hidden: int, out_dim: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_dim, hidden), nn.ReLU(), nn.Linear(hidden, out_dim), nn.Sigmoid())
