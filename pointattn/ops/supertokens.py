"""Pooling by an assignment, and hard unpooling. Here the points are the queries of `Scores`, and tokens its keys."""

from typing import Any

import torch
from torch import Tensor

from pointattn.ops.attention import SCORES_SCHEMA, engine_for
from pointattn.ops.operator import Operator
from pointattn.scores import Scores, empty_output, empty_pooling, sum_dtype


def supertoken_pool(v: Tensor, hard: bool, eps: float, backend: str, *terms: Any) -> tuple[Tensor, ...]:
    """Returns the pooled values, each token's mass, each point's log-sum-exp in base 2, and its token if hard."""
    scores = Scores(*terms)
    return engine_for("supertokens", backend, v, scores).pool(scores, v, hard, eps)


def _fake_pool(v: Tensor, hard: bool, eps: float, backend: str, *terms: Any) -> tuple[Tensor, ...]:
    return empty_pooling(Scores(*terms), v, hard)


def supertoken_pool_backward(
    grad_pooled: Tensor,
    grad_mass: Tensor | None,
    pooled: Tensor,
    mass: Tensor,
    lse: Tensor,
    index: Tensor | None,
    v: Tensor,
    eps: float,
    backend: str,
    *terms: Any,
) -> list[Tensor]:
    """The gradients of v, the points, the tokens and, if they have one, their bias."""
    scores = Scores(*terms)
    engine = engine_for("supertokens", backend, v, scores)
    return engine.pool_backward(scores, v, eps, pooled, mass, lse, index, grad_pooled, grad_mass)


def _fake_pool_backward(*arguments: Any) -> list[Tensor]:
    v, scores = arguments[6], Scores(*arguments[9:])
    return [tensor.new_empty(tensor.shape) for tensor in (v, scores.q, scores.k, scores.key_bias) if tensor is not None]


def _save_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    v, ctx.hard, ctx.eps, ctx.backend, *tensors, ctx.scale = inputs
    ctx.save_for_backward(*output, v, *tensors)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _pool_backward(ctx: Any, grad_pooled: Tensor | None, grad_mass: Tensor | None, *_: Any) -> tuple[Any, ...]:
    pooled, mass, lse, index, v, *tensors = ctx.saved_tensors
    if grad_pooled is None:
        grad_pooled = torch.zeros_like(pooled)
    saved = pooled, mass, lse, index if ctx.hard else None, v
    grad_v, *gradients = pool_backward(grad_pooled, grad_mass, *saved, ctx.eps, ctx.backend, *tensors, ctx.scale)
    return grad_v, None, None, None, *_as_score_gradients(*gradients)


def _as_score_gradients(points: Tensor, tokens: Tensor, bias: Tensor | None = None) -> tuple[Tensor | None, ...]:
    return points, tokens, None, None, bias, None, None, None, None, None, None


def hard_unpool(tokens: Tensor, lse: Tensor, index: Tensor, backend: str, *terms: Any) -> Tensor:
    """Each point's token. The gradient passes straight through to the scores."""
    scores = Scores(*terms)
    return engine_for("supertokens", backend, tokens, scores).gather(scores, tokens, index)


def token_sums(values: Tensor, index: Tensor, backend: str, *terms: Any) -> Tensor:
    """The sum of the values of each token's points."""
    scores = Scores(*terms)
    return engine_for("supertokens", backend, values, scores).scatter(scores, values, index)


def _save_unpool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tokens, lse, index, ctx.backend, *tensors, ctx.scale = inputs
    ctx.save_for_backward(tokens, lse, index, *tensors)


def _unpool_backward(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
    tokens, lse, index, *tensors = ctx.saved_tensors
    terms = ctx.backend, *tensors, ctx.scale
    # The assignment's gradient is grad_out . token, as in a pooling of grad_out that divides by nothing.
    no_mass = tokens.new_zeros(tokens.shape[:3], dtype=sum_dtype(tokens))
    _, *gradients = pool_backward(tokens, None, torch.zeros_like(tokens), no_mass, lse, index, grad_out, 0.0, *terms)
    return scatter(grad_out, index, *terms), None, None, None, *_as_score_gradients(*gradients)


pool = Operator(
    supertoken_pool,
    _fake_pool,
    _save_pool,
    _pool_backward,
    schema=f"(Tensor v, bool hard, float eps, str backend, {SCORES_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
pool_backward = Operator(
    supertoken_pool_backward,
    _fake_pool_backward,
    schema="(Tensor grad_pooled, Tensor? grad_mass, Tensor pooled, Tensor mass, Tensor lse, Tensor? index, Tensor v, "
    f"float eps, str backend, {SCORES_SCHEMA}) -> Tensor[]",
)
gather = Operator(
    hard_unpool,
    lambda tokens, lse, index, backend, q, *_: empty_output(q, tokens),
    _save_unpool,
    _unpool_backward,
    schema=f"(Tensor tokens, Tensor lse, Tensor index, str backend, {SCORES_SCHEMA}) -> Tensor",
)
scatter = Operator(
    token_sums,
    lambda values, index, backend, q, k, *_: empty_output(k, values),
    schema=f"(Tensor values, Tensor index, str backend, {SCORES_SCHEMA}) -> Tensor",
)
