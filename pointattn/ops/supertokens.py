"""Pooling by an assignment, and hard unpooling. Here the points are the queries of `Scores`, and tokens its keys."""

from typing import Any

import torch
from torch import Tensor

from pointattn.ops import formulas, scored
from pointattn.ops.higher_order import PlainCall
from pointattn.ops.operator import Operator, is_output_changed
from pointattn.scores import Pooled, Scores, empty_like, empty_output, sum_dtype

_SCORES = scored.schema_of(Scores)


def supertoken_pool(v: Tensor, hard: bool, eps: float, backend: str, *terms: Any) -> tuple[Tensor, ...]:
    """Returns the fields of `Pooled`."""
    scores = Scores(*terms)
    pooled = Pooled.empty(scores, v, hard)
    scored.backend_for(backend, v, scores).supertokens.pool(scores, v, hard, eps, pooled)
    return tuple(pooled)


def supertoken_pool_backward(
    grad_pooled: Tensor, grad_mass: Tensor | None, v: Tensor, hard: bool, eps: float, backend: str, *others: Any
) -> list[Tensor]:
    """The gradients of v, the points, the tokens and, if they have one, their bias."""
    pooled, scores = scored.split_scores(others)
    grad_v, grads = empty_like(v), scores.empty_gradients()
    scored.backend_for(backend, v, scores).supertokens.pool_backward(
        scores, v, hard, eps, Pooled(*pooled), grad_pooled, grad_mass, grad_v, grads
    )
    return [grad_v, *grads.row_terms().values()]


def _save_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (v, *ctx.options), scores = scored.split_scores(inputs)
    pooled = Pooled(*output)
    scored.save_with_scores(ctx, scores, v, *pooled)
    ctx.mark_non_differentiable(pooled.lse, pooled.choice, pooled.values_residual)
    ctx.set_materialize_grads(False)


def _pool_backward(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
    (v, *pooled), scores = scored.load_with_scores(ctx)
    if is_output_changed(ctx):
        pooled = pool(v, *ctx.options, *scores)
    upstream = Pooled(*grad_outputs)
    grad_pooled = torch.zeros_like(Pooled(*pooled).values) if upstream.values is None else upstream.values
    grad_v, *others = pool_backward(grad_pooled, upstream.mass, v, *ctx.options, *pooled, *scores)
    return grad_v, None, None, None, *scored.in_field_order(scored.by_name(scores, others))


def _plain_pool(ctx: Any) -> PlainCall:
    (v, *pooled), scores = scored.load_with_scores(ctx)
    return formulas.pool_as_chosen, (v, *ctx.options, *scores, Pooled(*pooled).choice)


def hard_unpool(tokens: Tensor, lse: Tensor, choice: Tensor, backend: str, *terms: Any) -> Tensor:
    """Each point's token. The gradient passes straight through to the scores."""
    scores = Scores(*terms)
    out = empty_output(scores.q, tokens)
    scored.backend_for(backend, tokens, scores).supertokens.gather(scores, tokens, choice, out)
    return out


def token_sums(values: Tensor, choice: Tensor, backend: str, *terms: Any) -> Tensor:
    """The sum of the values of each token's points."""
    scores = Scores(*terms)
    out = empty_output(scores.k, values)
    scored.backend_for(backend, values, scores).supertokens.scatter(scores, values, choice, out)
    return out


def _save_unpool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    (*tensors, ctx.backend), scores = scored.split_scores(inputs)
    scored.save_with_scores(ctx, scores, *tensors)


def _unpool_backward(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
    (tokens, lse, choice), scores = scored.load_with_scores(ctx)
    # The assignment's gradient is grad_out . token, as in a pooling of grad_out that divides by nothing.
    zeros, no_mass = torch.zeros_like(tokens), tokens.new_zeros(tokens.shape[:3], dtype=sum_dtype(tokens))
    nothing = Pooled(zeros, no_mass, lse, choice, values_residual=zeros if zeros.itemsize == 2 else zeros[:, :0])
    _, *others = pool_backward(tokens, None, grad_out, True, 0.0, ctx.backend, *nothing, *scores)
    gradients = scored.in_field_order(scored.by_name(scores, others))
    return scatter(grad_out, choice, ctx.backend, *scores), None, None, None, *gradients


def _plain_unpool(ctx: Any) -> PlainCall:
    tensors, scores = scored.load_with_scores(ctx)
    return formulas.gather, (*tensors, ctx.backend, *scores)


pool = Operator(
    supertoken_pool,
    lambda v, hard, eps, backend, *terms: tuple(Pooled.empty(Scores(*terms), v, hard)),
    _save_pool,
    _pool_backward,
    schema=f"(Tensor v, bool hard, float eps, str backend, {_SCORES}) -> {scored.results_of(Pooled)}",
    saves_output=True,
    formula=formulas.pool,
    plain_call=_plain_pool,
)
pool_backward = Operator(
    supertoken_pool_backward,
    lambda grad_pooled, grad_mass, v, *others: scored.empty_gradients(v, scored.split_scores(others)[1]),
    schema="(Tensor grad_pooled, Tensor? grad_mass, Tensor v, bool hard, float eps, str backend, "
    f"{scored.schema_of(Pooled)}, {_SCORES}) -> Tensor[]",
)
gather = Operator(
    hard_unpool,
    lambda tokens, lse, choice, backend, *terms: empty_output(Scores(*terms).q, tokens),
    _save_unpool,
    _unpool_backward,
    schema=f"(Tensor tokens, Tensor lse, Tensor choice, str backend, {_SCORES}) -> Tensor",
    formula=formulas.gather,
    plain_call=_plain_unpool,
)
scatter = Operator(
    token_sums,
    lambda values, choice, backend, *terms: empty_output(Scores(*terms).k, values),
    schema=f"(Tensor values, Tensor choice, str backend, {_SCORES}) -> Tensor",
)
