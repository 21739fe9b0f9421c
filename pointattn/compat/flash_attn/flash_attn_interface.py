"""FlashAttention's functions on `functional.point_attention`. They also take float32, and none waits for the GPU.

After its tensors and lengths, each function takes FlashAttention's options in their usual order: `dropout_p`,
`softmax_scale`, `causal`, `window_size`, `softcap`, `alibi_slopes`, `deterministic` and `return_attn_probs`. All but
`softmax_scale` and `deterministic` must keep their defaults. The results always repeat bit for bit. The maximum lengths
only size FlashAttention's launches, so they are not needed here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pointattn.checks import check_shape
from pointattn.compat.unsupported import check_options, missing_names
from pointattn.functional import point_attention
from pointattn.packing import Packing

__getattr__ = missing_names("flash_attn.flash_attn_interface")


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *options: Any, **named: Any) -> Tensor:
    """Returns a tensor like q.

    Args:
        q: (batch, queries, heads, dim).
        k: (batch, keys, heads, dim). It may have fewer heads, which groups of q's heads then share.
        v: like k.
        options: FlashAttention's, by position.
        named: FlashAttention's, by name.
    """
    return _attend(q, k, v, None, None, *options, **named)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **named: Any) -> Tensor:
    """`flash_attn_func` for keys and values that are stacked as (batch, keys, 2, heads, dim)."""
    check_shape("kv", kv, ("batch", "keys", 2, "heads", "dim"))
    k, v = kv.unbind(2)
    return _attend(q, k, v, None, None, *options, **named)


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **named: Any) -> Tensor:
    """`flash_attn_func` for queries, keys and values that are stacked as (batch, points, 3, heads, dim)."""
    check_shape("qkv", qkv, ("batch", "points", 3, "heads", "dim"))
    q, k, v = qkv.unbind(2)
    return _attend(q, k, v, None, None, *options, **named)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    *options: Any, **named: Any,
) -> Tensor:  # fmt: skip
    """Attention within each of many sequences. Returns a tensor like q.

    Args:
        q: (total queries, heads, dim).
        k: (total keys, heads, dim). It may have fewer heads, which groups of q's heads then share.
        v: like k.
        cu_seqlens_q: (sequences + 1,) integers that rise from 0 to the rows of q.
        cu_seqlens_k: the same for k.
        max_seqlen_q: not needed.
        max_seqlen_k: not needed.
        options: FlashAttention's, by position.
        named: FlashAttention's, by name.
    """
    packings = Packing.from_cu_seqlens(cu_seqlens_q, q.shape[0]), Packing.from_cu_seqlens(cu_seqlens_k, k.shape[0])
    return _attend(q, k, v, *packings, *options, **named)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    *options: Any, **named: Any,
) -> Tensor:  # fmt: skip
    """`flash_attn_varlen_func` for keys and values that are stacked as (total keys, 2, heads, dim)."""
    check_shape("kv", kv, ("total", 2, "heads", "dim"))
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, **named)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **named: Any
) -> Tensor:
    """`flash_attn_varlen_func` for queries, keys and values that are stacked as (total, 3, heads, dim)."""
    check_shape("qkv", qkv, ("total", 3, "heads", "dim"))
    (q, k, v), packing = qkv.unbind(1), Packing.from_cu_seqlens(cu_seqlens, qkv.shape[0])
    return _attend(q, k, v, packing, packing, *options, **named)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, query_packing: Packing | None, packing: Packing | None,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Tensor:  # fmt: skip
    check_options(
        "flash_attn", dropout_p=(dropout_p, 0.0), causal=(causal, False), window_size=(window_size, (-1, -1)),
        softcap=(softcap, 0.0), alibi_slopes=(alibi_slopes, None), return_attn_probs=(return_attn_probs, False),
        block_table=(block_table, None),
    )  # fmt: skip
    if k.ndim == q.ndim > 2 and 0 < k.shape[-2] < q.shape[-2]:
        k, v = (x.repeat_interleave(q.shape[-2] // k.shape[-2], dim=-2) for x in (k, v))
    with torch.autocast(q.device.type, enabled=False):  # the original keeps the dtype that it is given
        return point_attention(q, k, v, scale=softmax_scale, packing=packing, query_packing=query_packing)
