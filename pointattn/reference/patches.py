"""Attention within patches, as a mask on the attention over a whole cloud, and rotary positions."""

import torch
from torch import Tensor

from pointattn.position import Position
from pointattn.reference.attention import attention_map, attention_scores, weighted_sum


def patch_mask(order: Tensor, patch_size: int) -> Tensor:
    """(batch, points, points): whether point i attends to point j, given the (batch, points) order."""
    rank = order.argsort(dim=1)
    first = (rank // patch_size * patch_size).clamp(max=max(0, order.shape[1] - patch_size))
    return (rank[:, None] >= first[..., None]) & (rank[:, None] < first[..., None] + patch_size)


def patch_attention(
    q: Tensor, k: Tensor, v: Tensor, order: Tensor, patch_size: int, scale: float, position: Position | None
) -> Tensor:
    """q, k and v are (batch, points, heads, dim)."""
    scores = attention_scores(q, k, scale, position).masked_fill(~patch_mask(order, patch_size)[:, None], -torch.inf)
    return weighted_sum(attention_map(scores), v)


def rotary(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """x is (..., heads, dim), and the positions (..., 3) have the dtype in which to take the angles."""
    pairs, channels = x.shape[-1] // 6, list(x.unbind(-1))
    for axis in range(3):
        for pair in range(pairs):
            angle = positions[..., axis, None] * base ** (-pair / pairs)
            cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
            u, v = 2 * axis * pairs + pair, (2 * axis + 1) * pairs + pair
            channels[u], channels[v] = x[..., u] * cos - x[..., v] * sin, x[..., v] * cos + x[..., u] * sin
    return torch.stack(channels, dim=-1)
