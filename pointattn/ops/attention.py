"""The attention engine: a softmax over `Scores` applied to values, with a differentiable log-sum-exp."""

from typing import Any

import torch
from torch import Tensor

from pointattn.ops import formulas, scored
from pointattn.ops.higher_order import PlainCall
from pointattn.ops.operator import Operator, is_output_changed
from pointattn.scores import Attended, Scores, empty_like


def attention(v: Tensor, exp_scores: bool, backend: str, *terms: Any) -> tuple[Tensor, ...]:
    """Returns the fields of `Attended`.

    With `exp_scores` the softmax is over `exp(scores)`, which must be at most 1: the printed token reconstruction.
    """
    scores = Scores(*terms)
    attended = Attended.empty(scores, v)
    scored.backend_for(backend, v, scores).attention.attend(scores, v, exp_scores, attended)
    return tuple(attended)


def attention_backward(
    grad_out: Tensor, grad_lse: Tensor | None, v: Tensor, exp_scores: bool, backend: str, *others: Any
) -> list[Tensor]:
    """The gradient of v, then what `Scores.empty_gradients` describes."""
    attended, scores = scored.split_scores(others)
    grad_v, grads = empty_like(v), scores.empty_gradients()
    scored.backend_for(backend, v, scores).attention.attend_backward(
        scores, v, exp_scores, Attended(*attended), grad_out, grad_lse, grad_v, grads
    )
    return [grad_v, *grads.row_terms().values()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (v, ctx.exp_scores, ctx.backend), scores = scored.split_scores(inputs)
    attended = Attended(*output)
    scored.save_with_scores(ctx, scores, v, *attended)
    ctx.mark_non_differentiable(attended.out_residual, attended.lse_residual)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
    (v, *attended), scores = scored.load_with_scores(ctx)
    if is_output_changed(ctx):
        attended = attend(v, ctx.exp_scores, ctx.backend, *scores)
    upstream = Attended(*grad_outputs)
    grad_out = torch.zeros_like(Attended(*attended).out) if upstream.out is None else upstream.out
    grad_v, *others = attend_backward(grad_out, upstream.lse, v, ctx.exp_scores, ctx.backend, *attended, *scores)
    gradients = scored.by_name(scores, others)
    if scores.weight is not None:
        gradients |= _position_gradients(scores, gradients["u"], gradients["t"])
    return grad_v, None, None, *scored.in_field_order(gradients)


def _plain_call(ctx: Any) -> PlainCall:
    (v, *_), scores = scored.load_with_scores(ctx)
    return formulas.attend, (v, ctx.exp_scores, ctx.backend, *scores)


def _position_gradients(scores: Scores, query_sums: Tensor, key_sums: Tensor) -> dict[str, Tensor]:
    u, t, weight = scores.u, scores.t, scores.weight
    assert u is not None and t is not None and weight is not None  # noqa: PT018
    # The bias is homogeneous in u and t, so the weight needs no pass of its own. An offset common to both cancels
    # between the two sums, and is taken out first so that it costs no digits.
    if t.numel():
        origin = t.detach().mean((0, 1))
        u, t = u - origin, t - origin
    grad_weight = (query_sums * u).sum((0, 1)) - (key_sums * t).sum((0, 1))
    return {"u": query_sums * weight, "t": key_sums * -weight, "weight": grad_weight}


attend = Operator(
    attention,
    lambda v, exp_scores, backend, *terms: tuple(Attended.empty(Scores(*terms), v)),
    _save,
    _backward,
    schema=f"(Tensor v, bool exp_scores, str backend, {scored.schema_of(Scores)}) -> {scored.results_of(Attended)}",
    saves_output=True,
    formula=formulas.attend,
    plain_call=_plain_call,
)
attend_backward = Operator(
    attention_backward,
    lambda grad_out, grad_lse, v, *others: scored.empty_gradients(v, scored.split_scores(others)[1]),
    schema="(Tensor grad_out, Tensor? grad_lse, Tensor v, bool exp_scores, str backend, "
    f"{scored.schema_of(Attended)}, {scored.schema_of(Scores)}) -> Tensor[]",
)
