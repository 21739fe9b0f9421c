"""The attention ops in plain PyTorch, from `pointattn.reference`. Each takes its op's arguments and gives its results.

They serve second derivatives, forward-mode derivatives and ONNX. Like the kernels, they sum in float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointattn.interfaces import ChannelScores
from pointattn.reference import attention, channel, supertokens
from pointattn.reference.per_cloud import Clouds, by_cloud, by_scores, join
from pointattn.scores import LOG2E, Attended, Pooled, Scores, sum_dtype


def attend(v: Tensor, exp_scores: bool, backend: str, *terms: Any) -> Attended:
    scores = Scores(*terms)

    def formula(dense: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        weights, lse = _softmax(dense.exp() if exp_scores else dense)
        return attention.weighted_sum(weights, v), lse

    results = _by_wide_scores(formula, scores, (_wide(v), scores.key_bounds))
    out, lse = (join(parts, scores.query_bounds) for parts in results)
    return Attended(*_rounded(out, v.dtype), lse, torch.zeros_like(lse))


def pool(v: Tensor, hard: bool, eps: float, backend: str, *terms: Any) -> Pooled:
    return _pool(v, hard, eps, Scores(*terms), None)


def pool_as_chosen(v: Tensor, hard: bool, eps: float, backend: str, *others: Any) -> Pooled:
    """`pool`, with the kernel's choice as one more argument. Rounding could make the formula choose another token."""
    return _pool(v, hard, eps, Scores(*others[:-1]), others[-1] if hard else None)


def _pool(v: Tensor, hard: bool, eps: float, scores: Scores, choice: Tensor | None) -> Pooled:
    def formula(dense: Tensor, v: Tensor, index: Tensor | None) -> tuple[Tensor, ...]:
        weights, lse = _softmax(dense)
        if hard:
            index = dense.argmax(dim=-1).mT if index is None else index
            weights = supertokens.harden(weights, index)
        else:
            index = lse[:, :0].long()
        return supertokens.supertoken_pool(weights, v, hard, eps), supertokens.token_mass(weights), lse, index

    results = _by_wide_scores(formula, scores, (_wide(v), scores.query_bounds), (choice, scores.query_bounds))
    values, mass = (join(parts, scores.key_bounds) for parts in results[:2])
    lse, index = (join(parts, scores.query_bounds) for parts in results[2:])
    values, residual = _rounded(values, v.dtype)
    return Pooled(values, mass, lse.detach(), index, residual)


def gather(tokens: Tensor, lse: Tensor, choice: Tensor, backend: str, *terms: Any) -> Tensor:
    scores = Scores(*terms)

    def formula(dense: Tensor, tokens: Tensor, index: Tensor) -> tuple[Tensor]:
        return (attention.weighted_sum(supertokens.harden(_softmax(dense)[0], index), tokens),)

    (parts,) = _by_wide_scores(formula, scores, (_wide(tokens), None), (choice, scores.query_bounds))
    return join(parts, scores.query_bounds).to(tokens.dtype)


def attend_channels(v: Tensor, backend: str, *terms: Any) -> tuple[Tensor, None]:
    """Only the op's own backward pass reads its second result, so the formula gives none."""
    scores = ChannelScores(*terms)
    scale = scores.scale if scores.head_scale is None else scores.head_scale[:, None, None]

    def formula(q: Tensor, k: Tensor, v: Tensor, factors: Tensor | None) -> Tensor:
        weights = channel.mixing_weights(q, k, scale, scores.unit_norm)
        return channel.mix_channels(weights if factors is None else weights * factors, v)

    features = [(_wide(x), scores.bounds) for x in (scores.q, scores.k, v)]
    return join(by_cloud(formula, *features, (scores.dropout, None)), scores.bounds).to(v.dtype), None


def gram(a: Tensor, b: Tensor | None, power: int, bounds: Tensor | None, backend: str) -> Tensor:
    def formula(a: Tensor, b: Tensor) -> Tensor:
        sums = [(x if power == 1 else x.square()).sum(1).unsqueeze(2) for x in (a, b)] if power else []
        return torch.cat([a.permute(0, 2, 3, 1) @ b.transpose(1, 2), *sums], dim=2)

    return join(by_cloud(formula, (_wide(a), bounds), (_wide(a if b is None else b), bounds)), None)


def mix(x: Tensor, matrix: Tensor, shift: Tensor | None, bounds: Tensor | None, backend: str) -> Tensor:
    def formula(x: Tensor, matrix: Tensor, shift: Tensor | None) -> Tensor:
        out = channel.mix_channels(matrix.mT, x)
        return out if shift is None else out + shift.unsqueeze(1)

    return join(by_cloud(formula, (_wide(x), bounds), (matrix, None), (shift, None)), bounds).to(x.dtype)


def _by_wide_scores(formula: Callable[..., Any], scores: Scores, *others: Clouds) -> list[list[Tensor]]:
    """For each result of the formula, the list of every cloud's part of it."""
    q = _wide(scores.q) if scores.query_gain is None else _wide(scores.q) * scores.query_gain[:, :, None, None]
    clouds = by_scores(formula, scores._replace(q=q, k=_wide(scores.k)), *others)
    return [list(parts) for parts in zip(*clouds, strict=True)]


def _softmax(dense: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and (batch, queries, heads) the log-sum-exp in base 2. A query without a key has 0 in both."""
    has_no_key = (dense == -torch.inf).all(dim=-1, keepdim=True)
    dense = dense.masked_fill(has_no_key, 0)
    lse = dense.logsumexp(dim=-1, keepdim=True).masked_fill(has_no_key, 0)
    return dense.softmax(dim=-1).masked_fill(has_no_key, 0), lse.squeeze(-1).mT * LOG2E


def _rounded(result: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The result in that dtype, and the residual that `scores.empty_residual` describes."""
    rounded = result.to(dtype)
    return rounded, ((result - rounded).to(dtype) if dtype.itemsize == 2 else rounded[:, :0]).detach()


def _wide(x: Tensor) -> Tensor:
    return x.to(sum_dtype(x))
