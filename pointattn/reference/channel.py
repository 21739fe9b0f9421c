"""Channel-wise attention."""

import torch
from einops import einsum
from torch import Tensor
from torch.nn import functional

from pointattn.scores import sum_dtype

NORM_FLOOR = 1e-12


def channel_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | Tensor, unit_norm: bool = False, dropout: float = 0.0
) -> Tensor:
    """Mix each head's channels by how they correlate over the cloud.

    Args:
        q: (batch, points, heads, dim).
        k: like q.
        v: like q.
        scale: a number, or (heads, 1, 1).
    """
    return mix_channels(functional.dropout(mixing_weights(q, k, scale, unit_norm), dropout), v)


def mixing_weights(q: Tensor, k: Tensor, scale: float | Tensor, unit_norm: bool) -> Tensor:
    """(batch, heads, target, source): how much of each source channel goes into each target channel."""
    if unit_norm:
        q, k = (_unit_channels(x.to(sum_dtype(x))).to(x.dtype) for x in (q, k))
    if q.dtype == torch.float16:  # sums over a large cloud leave its range
        q, k = q.float(), k.float()
    with torch.autocast(q.device.type, enabled=False):
        affinity = einsum(q, k, "b n h target, b n h source -> b h target source")
    return (scale * affinity).softmax(dim=-1)


def _unit_channels(x: Tensor) -> Tensor:
    """Unlike `functional.normalize`, this has second derivatives for a channel of zeros."""
    return x / x.square().sum(1, keepdim=True).clamp(min=NORM_FLOOR**2).sqrt()


def mix_channels(mixing: Tensor, v: Tensor) -> Tensor:
    """Apply (batch, heads, target, source) weights to the channels of (batch, points, heads, source)."""
    return einsum(mixing.to(v.dtype), v, "b h target source, b n h source -> b n h target")
