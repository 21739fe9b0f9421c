"""Pooling points into supertokens and spreading them back, and offset attention, which is such a pooling."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from pointattn.backend import current_backend
from pointattn.checks import check_shape
from pointattn.functional import arguments
from pointattn.functional.arguments import unbatched
from pointattn.functional.attention import run_attention
from pointattn.functional.handles import GuardedWeights, Weights, held, in_full_precision
from pointattn.functional.parts import merge_pooling
from pointattn.ops import supertokens as ops
from pointattn.packing import Packing
from pointattn.reference import supertokens as reference
from pointattn.reference.attention import weighted_sum
from pointattn.reference.per_cloud import Clouds, by_map, join
from pointattn.scores import SCORE_TENSORS, Scores

DEFAULT_EPS = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Assignment:
    """How points belong to supertokens, as `supertoken_pool` returns it.

    The assignment carries gradients. It holds no tokens x points tensor, and forms its weights again on each use.
    Of a cloud that is split over processes, it covers this process's points.
    """

    _weights: Weights  # the points are its queries, the tokens its keys, and their mass its statistic
    _index: Tensor | None  # None if soft
    _lse: Tensor | None  # None on the reference backend
    _backend: str

    def index(self) -> Tensor:
        """Find each point's likeliest supertoken. Among equally likely ones, the lowest index wins.

        Returns:
            int64 indices, (batch, points, heads), or packed (total, heads).
        """
        if self._index is not None:
            return unbatched(self._index.clone(), self._weights.scores.query_bounds)
        with torch.no_grad():
            scores, _ = self._weights.read(is_differentiated=False)
            index: Any = _run_pool(scores, scores.q[..., :1], True, 0.0, self._backend)[3]
        return unbatched(index, scores.query_bounds)

    def mass(self) -> Tensor:
        """Give each supertoken's weight, summed over its whole cloud even if that is split over processes.

        Returns:
            (batch, tokens, heads), in float32 and with its gradient.
        """
        return self._weights.read(of_scores=False)[1].clone()

    def dense(self) -> Tensor:
        """Form the weights as a matrix, for a plot.

        Returns:
            (batch, heads, points, tokens), or packed (heads, total, tokens).
        """
        scores, _ = self._weights.read()
        weights = in_full_precision(lambda wide: _by_assignment(lambda weights: weights, wide, self._index), scores)
        return unbatched(torch.cat(weights, dim=2), scores.query_bounds)


def supertoken_pool(
    tokens: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    hard: bool = False,
    scale: float | None = None,
    token_bias: Tensor | None = None,
    eps: float = DEFAULT_EPS,
    packing: Packing | None = None,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Assignment]:
    """Share each point among the tokens by `softmax(scale * token.k + token_bias)`, and average v in each token.

    Args:
        tokens: the supertokens, (batch, tokens, heads, dim), or (tokens, heads, dim) if all clouds share them.
        k: the points' keys, (batch, points, heads, dim), or packed (total, heads, dim).
        v: the points' values, shaped like k but with a width of their own.
        hard: whether to give each point to its likeliest token alone. The gradient is still that of the softmax.
        scale: the factor of `token.k`, which is `dim ** -0.5` by default.
        token_bias: a term added to each token's scores, (batch, tokens, heads) or (tokens, heads).
        eps: what is added to a token's summed weight before dividing by it. Hard pooling divides by at least 1 instead.
        packing: where each cloud lies among packed points.
        group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
            process passes the same tokens and its own points, and gets the same pooled values.

    Returns:
        The pooled values, (batch, tokens, heads, width of v), and the assignment for `supertoken_unpool`.
    """
    scores, v = arguments.read_pooling(tokens, k, v, scale, token_bias, packing)
    return pool(scores, v, hard, eps, SCORE_TENSORS, group)


def supertoken_unpool(assignment: Assignment, tokens: Tensor) -> Tensor:
    """Give each point the mix of tokens that it was pooled into, on the backend that made the assignment.

    Args:
        assignment: the second result of `supertoken_pool`.
        tokens: the values to spread, (batch, tokens, heads, any width), or without the batch axis if all clouds
            share them.

    Returns:
        A tensor shaped like that call's k, with the width of the tokens.
    """
    if not isinstance(assignment, Assignment):
        raise TypeError(f"assignment must be the second result of supertoken_pool; got {type(assignment).__name__}")
    (scores, _), index = assignment._weights.read(), assignment._index
    tokens = arguments.read_tokens(tokens, scores.k, None)
    if index is None:
        return run_attention(scores, tokens, assignment._backend)[0]
    if assignment._lse is None:
        out = join(_by_assignment(weighted_sum, scores, index, (tokens, None)), scores.query_bounds)
    else:
        out = ops.gather(tokens, assignment._lse, index, assignment._backend, *scores)
    return unbatched(out, scores.query_bounds)


def offset_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float = 1.0, eps: float = 1e-9, packing: Packing | None = None
) -> Tensor:
    """Compute the offset attention of the Point Cloud Transformer (PCT), a soft pooling with one token per point.

    With `A = softmax_j(scale * q_i.k_j)`, the result is `out_j = sum_i A_ij v_i / (eps + sum_i A_ij)`.

    Args:
        q: the queries, (batch, points, heads, dim), or packed (total, heads, dim).
        k: the keys, shaped like q.
        v: the values, shaped like q but with a width of their own.
        scale: the factor of `q.k`.
        eps: what is added to a column's sum before dividing by it.
        packing: where each cloud lies among packed points.

    Returns:
        A tensor shaped like v.
    """
    scores, v = arguments.read_attention(q, k, v, scale, None, None, None, packing, None)
    check_shape("q", q, k.shape)
    return unbatched(_run_pool(scores, v, False, eps, current_backend())[0], packing)


def pool(
    scores: Scores,
    v: Tensor,
    hard: bool,
    eps: float = DEFAULT_EPS,
    exposed: Sequence[str] = (),
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Assignment]:
    """`supertoken_pool` for checked arguments.

    Args:
        scores: from `read_pooling`, with the points as queries.
        v: the values, (batch, points, heads, width).
        hard: whether to give each point to its likeliest token alone.
        eps: what is added to a token's summed weight before dividing by it.
        exposed: the names of the terms that whoever gets the assignment could change in place. There are none if the
            assignment stays with the caller.
        group: the processes that each hold a part of every cloud, or None if the clouds are whole.
    """
    scores, backend = held(scores, exposed), current_backend()
    pooled, mass, lse, index, residual = _run_pool(scores, v, hard, eps, backend)
    if group is not None:
        pooled, mass = merge_pooling(pooled, residual, mass, hard, eps, group)
    return pooled, Assignment((GuardedWeights if exposed else Weights)(scores, mass), index, lse, backend)


def _run_pool(
    scores: Scores, v: Tensor, hard: bool, eps: float, backend: str
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The fields of `Pooled`. A soft pooling has no index, and the reference has no log-sum-exp or residual."""
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more; got {eps}")
    if backend != "reference":
        pooled, mass, lse, index, residual = ops.pool(v, bool(hard), float(eps), backend, *scores)
        return pooled, mass, lse, index if hard else None, residual
    index = join(by_map(lambda soft: soft.argmax(dim=-1).mT, scores), scores.query_bounds) if hard else None
    formula = functools.partial(reference.supertoken_pool, hard=hard, eps=eps)
    pooled = join(_by_assignment(formula, scores, index, (v, scores.query_bounds)), scores.key_bounds)
    return pooled, join(_by_assignment(reference.token_mass, scores, index), scores.key_bounds), None, index, None


def _by_assignment(
    formula: Callable[..., Tensor], scores: Scores, index: Tensor | None, *others: Clouds
) -> list[Tensor]:
    def with_assignment(soft: Tensor, index: Tensor | None, *tensors: Tensor) -> Tensor:
        return formula(soft if index is None else reference.harden(soft, index), *tensors)

    return by_map(with_assignment, scores, (index, scores.query_bounds), *others)
