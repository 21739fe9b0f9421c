"""Pooling points into supertokens and spreading them back, and offset attention, which is such a pooling."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pointattn.backend import current_backend
from pointattn.checks import autocast_features, check_shape
from pointattn.functional import arguments
from pointattn.functional.arguments import batched, unbatched
from pointattn.functional.attention import run_attention
from pointattn.functional.handles import WatchedScores, held, in_full_precision
from pointattn.ops import supertokens as ops
from pointattn.packing import Packing
from pointattn.reference import supertokens as reference
from pointattn.reference.attention import weighted_sum
from pointattn.reference.clouds import Clouds, by_map, join
from pointattn.scores import Scores


@dataclass(frozen=True, eq=False, repr=False)
class Assignment:
    """How points belong to supertokens. It carries gradients, and holds no tokens x points tensor."""

    _scores: WatchedScores  # the points are its queries, and the tokens its keys
    _index: Tensor | None  # None if soft
    _mass: Tensor
    _lse: Tensor | None  # None on the reference backend
    _backend: str

    def index(self) -> Tensor:
        """Each point's likeliest supertoken, the lowest of equals: (batch, points, heads), or (total, heads)."""
        if self._index is not None:
            return unbatched(self._index.clone(), self._scores.unchecked.query_bounds)
        scores = self._scores.checked()
        with torch.no_grad():
            return _pool(scores, scores.q[..., :1], True, 0.0, self._backend)[1].index()

    def mass(self) -> Tensor:
        """Each supertoken's summed weight, with its gradient: (batch, tokens, heads), in float32."""
        return self._mass

    def dense(self) -> Tensor:
        """The weights as a matrix, for a plot: (batch, heads, points, tokens), or packed (heads, total, tokens)."""
        scores = self._scores.checked()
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
    eps: float = 1e-6,
    packing: Packing | None = None,
) -> tuple[Tensor, Assignment]:
    """Share each point among the tokens by `softmax(scale * token.k + token_bias)`, and average v in each token.

    Args:
        tokens: (batch, tokens, heads, dim), or (tokens, heads, dim) if all clouds share them.
        k: (batch, points, heads, dim), or packed (total, heads, dim).
        v: like k, with a width of its own.
        hard: give each point to its likeliest token alone. The gradient is still that of the softmax.
        scale: `dim ** -0.5` by default.
        token_bias: (batch, tokens, heads) or (tokens, heads).
        eps: added to a token's summed weight before dividing by it. Hard pooling divides by at least 1 instead.
        packing: of the points.

    Returns:
        The pooled values, (batch, tokens, heads, width of v), and the assignment for `supertoken_unpool`.
    """
    clouds = arguments.check_heads("k", k, packing)
    arguments.check_values("v", v, k.shape[:-1])
    heads, dim = k.shape[-2:]
    check_shape("tokens", tokens, (clouds, "tokens", heads, dim), ("tokens", heads, dim))
    count = tokens.shape[-3]
    if count == 0:
        raise ValueError(f"tokens must hold at least one token; got shape {tuple(tokens.shape)}")
    k, tokens, v = autocast_features(k=k, tokens=tokens, v=v)
    tokens = held(tokens)
    if tokens.ndim == 3:
        tokens = tokens.expand(clouds, -1, -1, -1)
    if token_bias is not None:
        token_bias = arguments.read_term("token_bias", token_bias, k, (clouds, count, heads), (count, heads))
        token_bias = token_bias.expand(clouds, -1, -1)
    bounds, scale = arguments.bounds_of(packing, k), arguments.read_scale(scale, dim)
    scores = Scores(batched(k, packing), tokens, key_bias=token_bias, query_bounds=bounds, scale=scale)
    return _pool(scores, batched(v, packing), hard, eps, current_backend())


def supertoken_unpool(assignment: Assignment, tokens: Tensor) -> Tensor:
    """Give each point the mix of tokens that it was pooled into, on the backend that made the assignment.

    Args:
        assignment: from `supertoken_pool`.
        tokens: (batch, tokens, heads, any width), or without the batch axis if all clouds share them.

    Returns:
        Like that call's k, with the width of the tokens.
    """
    if not isinstance(assignment, Assignment):
        raise TypeError(f"assignment must be the second result of supertoken_pool; got {type(assignment).__name__}")
    scores, index = assignment._scores.checked(), assignment._index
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
    """PCT's attention: `A = softmax_j(scale * q_i.k_j)`, then `out_j = sum_i A_ij v_i / (eps + sum_i A_ij)`.

    Args:
        q, k: (batch, points, heads, dim), or packed (total, heads, dim).
        v: like k, with a width of its own.
        packing: of the points.

    Returns:
        Like v.
    """
    scores, v = arguments.read_attention(q, k, v, scale, None, None, None, packing, None)
    check_shape("q", q, k.shape)
    return unbatched(_pool(scores, v, False, eps, current_backend())[0], packing)


def _pool(scores: Scores, v: Tensor, hard: bool, eps: float, backend: str) -> tuple[Tensor, Assignment]:
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more; got {eps}")
    if backend != "reference":
        pooled, mass, lse, index, _ = ops.pool(v, bool(hard), float(eps), backend, *scores)
        return pooled, Assignment(WatchedScores(scores), index if hard else None, mass, lse, backend)
    index = join(by_map(lambda soft: soft.argmax(dim=-1).mT, scores), scores.query_bounds) if hard else None
    formula = functools.partial(reference.supertoken_pool, hard=hard, eps=eps)
    pooled = join(_by_assignment(formula, scores, index, (v, scores.query_bounds)), scores.key_bounds)
    mass = join(_by_assignment(reference.token_mass, scores, index), scores.key_bounds)
    return pooled, Assignment(WatchedScores(scores), index, mass, None, backend)


def _by_assignment(
    formula: Callable[..., Tensor], scores: Scores, index: Tensor | None, *others: Clouds
) -> list[Tensor]:
    def with_assignment(soft: Tensor, index: Tensor | None, *tensors: Tensor) -> Tensor:
        return formula(soft if index is None else reference.harden(soft, index), *tensors)

    return by_map(with_assignment, scores, (index, scores.query_bounds), *others)
