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
        q, k, v: (batch, points, heads, dim).
        scale: a number, or (heads, 1, 1).
    """
    if unit_norm:
        q, k = (functional.normalize(x.to(sum_dtype(x)), dim=1, eps=NORM_FLOOR).to(x.dtype) for x in (q, k))
    if q.dtype == torch.float16:  # sums over a large cloud leave its range
        q, k = q.float(), k.float()
    with torch.autocast(q.device.type, enabled=False):
        affinity = einsum(q, k, "b n h target, b n h source -> b h target source")
    mixing = functional.dropout((scale * affinity).softmax(dim=-1), dropout)
    return einsum(mixing.to(v.dtype), v, "b h target source, b n h source -> b n h target")
