"""The cross-covariance attention of XCiT (El-Nouby et al., 2021), as timm lays it out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pointattn import functional as F
from pointattn.packing import Packing


class XCA(nn.Module):
    """Channel-wise attention of unit-length channels, times a learned temperature for each head.

    Args:
        dim: the number of channels, in and out.
        num_heads: the number of heads that share the channels.
        qkv_bias: whether the projection to queries, keys and values has a bias.
        attn_drop: the probability of dropping a mixing weight.
        proj_drop: the probability of dropping a channel of the result.
        device: where to make the parameters.
        dtype: the parameters' dtype.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        qkv_bias: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim < 1 or dim % num_heads:
            raise ValueError(f"dim must be a positive multiple of num_heads; got dim={dim} and num_heads={num_heads}")
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.num_heads = num_heads
        self.temperature = nn.Parameter(torch.ones(num_heads, 1, 1, **place))
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias, **place)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(dim, dim, **place)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor, packing: Packing | None = None, group: ProcessGroup | None = None) -> Tensor:
        """Mix the channels of every point.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.
            group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
                process passes its own points, and gets their results.

        Returns:
            A tensor shaped like x.
        """
        mixed = F.projected_channel_attention(
            x,
            self.qkv,
            self.proj,
            self.num_heads,
            scale=self.temperature.flatten(),
            unit_norm=True,
            dropout=self.attn_drop.p if self.attn_drop.training else 0.0,
            packing=packing,
            group=group,
        )
        return self.proj_drop(mixed)

    def no_weight_decay(self) -> set[str]:
        """Name the parameters that timm's optimisers exempt from weight decay."""
        return {"temperature"}
