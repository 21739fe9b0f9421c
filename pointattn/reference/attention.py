"""Point-wise attention, weighted cross-attention and token reconstruction."""

import torch
from einops import einsum, rearrange
from torch import Tensor

from pointattn.position import Position


def position_bias(position: Position) -> Tensor:
    """(batch, queries, points)."""
    hidden = (position.query[:, :, None] - position.key[:, None, :]).relu()
    return (hidden * position.weight).sum(dim=-1)


def attention_map(
    q: Tensor,
    k: Tensor,
    scale: float,
    position: Position | None = None,
    key_bias: Tensor | None = None,
    keep: Tensor | None = None,
) -> Tensor:
    """Each query's softmax over the points, (batch, heads, queries, points).

    Args:
        q: (batch, queries, heads, dim).
        k: (batch, points, heads, dim).
        key_bias: (batch, points, heads).
        keep: (batch, points), the decision scores.
    """
    scores = scale * einsum(q, k, "b s h d, b n h d -> b h s n")
    if keep is not None:
        scores = scores * rearrange(keep, "b n -> b 1 1 n")
    if position is not None:
        scores = scores + position_bias(position)[:, None]
    if key_bias is None:
        return scores.softmax(dim=-1)
    key_bias = key_bias.mT[:, :, None]
    has_no_key = (key_bias == -torch.inf).all(dim=-1, keepdim=True)
    return (scores + key_bias.masked_fill(has_no_key, 0)).softmax(dim=-1).masked_fill(has_no_key, 0)


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    """(batch, heads, rows, columns) times (batch, columns, heads, dim), as (batch, rows, heads, dim)."""
    return einsum(weights.to(v.dtype), v, "b h s n, b n h d -> b s h d")


def reconstruct_tokens(wca_map: Tensor, tokens: Tensor, normalize: str) -> Tensor:
    """Spread (batch, tokens, heads, dim) back over the points of a (batch, heads, tokens, points) map."""
    if normalize == "softmax":
        return weighted_sum(wca_map.mT.softmax(dim=-1), tokens)
    return weighted_sum(wca_map.mT / wca_map.mT.sum(dim=-1, keepdim=True), tokens)
