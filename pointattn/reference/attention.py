"""Point-wise attention, weighted cross-attention and token reconstruction."""

import torch
from einops import einsum, rearrange
from torch import Tensor

from pointattn.position import Position
from pointattn.scores import LOG2E, sum_dtype


def position_bias(position: Position) -> Tensor:
    """(batch, queries, points)."""
    hidden = (position.query[:, :, None] - position.key[:, None, :]).relu()
    return (hidden * position.weight).sum(dim=-1)


def attention_scores(
    q: Tensor,
    k: Tensor,
    scale: float,
    position: Position | None = None,
    key_bias: Tensor | None = None,
    keep: Tensor | None = None,
) -> Tensor:
    """(batch, heads, queries, points), and -inf for a masked point.

    Args:
        q: (batch, queries, heads, dim).
        k: (batch, points, heads, dim).
        key_bias: (batch, points, heads).
        keep: (batch, points), the decision scores.
    """
    if q.dtype == torch.float16:  # the products of raw features leave its range
        q, k = q.float(), k.float()
    with torch.autocast(q.device.type, enabled=False):
        scores = scale * einsum(q, k, "b s h d, b n h d -> b h s n")
    if keep is not None:
        scores = scores * rearrange(keep, "b n -> b 1 1 n")
    if position is not None:
        scores = scores + position_bias(position)[:, None]
    if key_bias is not None:
        is_masked = key_bias < -torch.finfo(key_bias.dtype).max / LOG2E  # the kernels' scores are in base 2
        scores = scores + key_bias.masked_fill(is_masked, -torch.inf).mT[:, :, None]
    return scores


def attention_map(scores: Tensor, may_be_masked: bool = False) -> Tensor:
    """Each query's softmax over the points. A query whose points are all masked has no weights."""
    if not may_be_masked:
        return scores.softmax(dim=-1)
    has_no_key = (scores == -torch.inf).all(dim=-1, keepdim=True)
    return scores.masked_fill(has_no_key, 0).softmax(dim=-1).masked_fill(has_no_key, 0)


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    """(batch, heads, rows, columns) times (batch, columns, heads, dim), as (batch, rows, heads, dim)."""
    return einsum(weights.to(v.dtype), v, "b h s n, b n h d -> b s h d")


def reconstruct_tokens(scores: Tensor, tokens: Tensor, normalize: str) -> Tensor:
    """Spread (batch, tokens, heads, dim) back over the points, by the map of (batch, heads, tokens, points) scores."""
    if normalize == "softmax":
        return weighted_sum(attention_map(scores).mT.softmax(dim=-1), tokens)
    # A point's column of the map divided by its sum, through logarithms since the whole column can underflow.
    return weighted_sum(scores.log_softmax(dim=-1, dtype=sum_dtype(scores)).mT.softmax(dim=-1), tokens)
