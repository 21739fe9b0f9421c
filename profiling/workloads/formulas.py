"""The attention operators as a careful PyTorch user would write them. Tensors are (batch, points, heads, dim).

They compute what `pointattn.reference` does, but are written for speed, so as not to flatter us: scales and divisors
touch the small tensors, and the bias is summed unit by unit with no axis of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pointattn.reference.supertokens import harden, token_mass


def attention(q: Tensor, k: Tensor, v: Tensor, *position: Tensor) -> Tensor:
    return mix(_attention_map(q, k, None, position), v)


def sdpa(q: Tensor, k: Tensor, v: Tensor, *position: Tensor) -> Tensor:
    bias = _bias(*position).to(q.dtype) if position else None
    attend = partial(functional.scaled_dot_product_attention, attn_mask=bias)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return (padded(attend, q, k, v) if q.is_cuda else attend(q, k, v)).transpose(1, 2)


def padded(attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The fused GPU kernels refuse heads that are not a multiple of 8 wide, so their users pad them with zeros."""
    width = q.shape[-1]
    if width % 8 == 0:
        return attend(q, k, v)
    return attend(*(functional.pad(x, (0, -width % 8)) for x in (q, k, v)), scale=width**-0.5)[..., :width]


def flex(q: Tensor, k: Tensor, v: Tensor, *position: Tensor) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention  # takes seconds

    add_bias = None
    if position:
        # A captured tensor with a gradient may be indexed only once, so each unit gets planes of its own, and
        # the weight's size moves into them.
        query, key, weight = position
        us, ts = ([plane.contiguous() for plane in (side * weight.abs()).unbind(-1)] for side in (query, key))
        signs = weight.detach().sign()

        def add_bias(score: Tensor, cloud: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            for unit in range(len(us)):
                score = score + signs[unit] * (us[unit][cloud, i] - ts[unit][cloud, j]).relu()
            return score

    out = flex_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), add_bias)
    return out.transpose(1, 2)  # type: ignore[union-attr]


def weighted_cross_attention(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
    return mix(_attention_map(q, k, keep, ()), v)


def wca_then_reconstruct(q: Tensor, k: Tensor, v: Tensor, keep: Tensor, *position: Tensor, normalize: str) -> Tensor:
    wca_map = _attention_map(q, k, keep, position)
    tokens = mix(wca_map, v)
    if normalize == "softmax":
        return mix(wca_map.softmax(-2).mT, tokens)
    return mix(wca_map.mT, tokens) / wca_map.sum(-2).mT[..., None].to(v.dtype)


def channel_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | Tensor, unit_norm: bool = False) -> Tensor:
    """`scale` is a number, or (heads, 1, 1)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    affinity = k.mT @ q
    if unit_norm:
        affinity = affinity / (_length(k).mT * _length(q))
    return (v @ (affinity * scale).softmax(-2).to(v.dtype)).transpose(1, 2)


def assign(tokens: Tensor, k: Tensor, hard: bool) -> Tensor:
    """(batch, heads, points, tokens). A hard assignment has the soft one's gradient."""
    scores = k.transpose(1, 2) @ (tokens * k.shape[-1] ** -0.5).permute(0, 2, 3, 1)
    if not hard:
        return scores.softmax(-1)
    if scores.requires_grad:
        return harden(scores.softmax(-1), scores.argmax(-1).mT)
    return torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1)


def pool(assignment: Tensor, v: Tensor, hard: bool = False, eps: float = 1e-6) -> Tensor:
    mass = token_mass(assignment)[..., None]
    return (mix(assignment.mT, v) / (torch.where(mass >= 1, mass, 1) if hard else mass + eps)).to(v.dtype)


def supertoken_pool(tokens: Tensor, k: Tensor, v: Tensor, hard: bool) -> Tensor:
    return pool(assign(tokens, k, hard), v, hard)


def pool_then_unpool(tokens: Tensor, k: Tensor, v: Tensor, hard: bool = False) -> Tensor:
    assignment = assign(tokens, k, hard)
    return mix(assignment, pool(assignment, v, hard))


def offset_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return pool(assign(k, q, hard=False), v, eps=1e-9)


def mix(weights: Tensor, v: Tensor) -> Tensor:
    """(batch, heads, rows, columns) times (batch, columns, heads, dim), as (batch, rows, heads, dim)."""
    return (weights.to(v.dtype) @ v.transpose(1, 2)).transpose(1, 2)


def _attention_map(q: Tensor, k: Tensor, keep: Tensor | None, position: tuple[Tensor, ...]) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    if keep is not None:
        scores = scores * keep[:, None, None]
    return (scores + _bias(*position) if position else scores).softmax(-1)


def _bias(query: Tensor, key: Tensor, weight: Tensor) -> Tensor:
    units = [weight[m] * (query[:, :, None, m] - key[:, None, :, m]).relu() for m in range(len(weight))]
    return sum(units[1:], units[0])[:, None]


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-2, keepdim=True).clamp(min=1e-12)
