"""The cross-covariance attention of XCiT (El-Nouby et al., 2021), as timm lays it out."""

from typing import Any

import torch
from torch import Tensor, nn

from pointattn import functional as F


class XCA(nn.Module):
    """Channel-wise attention of unit-length channels, times a learned temperature for each head.

    Args:
        attn_drop: dropout on the mixing weights.
        proj_drop: dropout on the result.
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

    def forward(self, x: Tensor) -> Tensor:
        """(batch, points, dim) in and out."""
        scale, dropout = self.temperature.flatten(), self.attn_drop.p if self.attn_drop.training else 0.0
        return self.proj_drop(
            F.projected_channel_attention(
                x, self.qkv, self.proj, self.num_heads, scale=scale, unit_norm=True, dropout=dropout
            )
        )

    def no_weight_decay(self) -> set[str]:
        """The parameters that timm's optimisers exempt."""
        return {"temperature"}
