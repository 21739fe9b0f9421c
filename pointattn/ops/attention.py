"""The attention engine: a softmax over `Scores` applied to values, with a differentiable log-sum-exp."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pointattn.backend import implementation
from pointattn.ops.operator import Operator
from pointattn.scores import Attended, Scores

SCORES_SCHEMA = (
    "Tensor q, Tensor k, Tensor? query_gain, Tensor? key_gain, Tensor? key_bias, Tensor? u, Tensor? t, "
    "Tensor? weight, Tensor? query_bounds, Tensor? key_bounds, float scale"
)


def engine_for(family: str, backend: str, v: Tensor, scores: Scores) -> ModuleType:
    return implementation(family, backend, v, max(v.shape[3], scores.q.shape[3]))


def attention(v: Tensor, nested: bool, backend: str, *terms: Any) -> tuple[Tensor, ...]:
    """Returns the fields of `Attended`.

    With `nested` the softmax is over `exp(scores)`, which must be at most 1: the printed token reconstruction.
    """
    scores = Scores(*terms)
    return tuple(engine_for("attention", backend, v, scores).attend(scores, v, nested))


def _fake_attention(v: Tensor, nested: bool, backend: str, *terms: Any) -> tuple[Tensor, ...]:
    return tuple(Attended.empty(Scores(*terms), v))


def attention_backward(
    grad_out: Tensor, grad_lse: Tensor | None, v: Tensor, nested: bool, backend: str, *others: Any
) -> list[Tensor]:
    """The gradient of v, then the fields of `ScoreGradients` that are not None."""
    attended, scores = Attended(*others[:4]), Scores(*others[4:])
    engine = engine_for("attention", backend, v, scores)
    grad_v, gradients = engine.attend_backward(scores, v, nested, attended, grad_out, grad_lse)
    return [grad_v, *(gradient for gradient in gradients if gradient is not None)]


def _fake_attention_backward(*arguments: Any) -> list[Tensor]:
    v, terms = arguments[2], arguments[9:16]
    return [tensor.new_empty(tensor.shape) for tensor in (v, *terms) if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    v, ctx.nested, ctx.backend, *tensors, ctx.scale = inputs
    ctx.save_for_backward(v, *output, *tensors)
    ctx.mark_non_differentiable(output[1], output[3])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_out: Tensor | None, _: None, grad_lse: Tensor | None, __: None) -> tuple[Any, ...]:
    v, *others = ctx.saved_tensors
    others.append(ctx.scale)
    scores = Scores._make(others[4:])
    if grad_out is None:
        grad_out = torch.zeros_like(others[0])
    results = iter(attend_backward(grad_out, grad_lse, v, ctx.nested, ctx.backend, *others))
    grad_v = next(results)
    gradients = [None if term is None else next(results) for term in scores[:5]]
    gradients += (None, None, None) if scores.weight is None else _position_gradients(scores, *results)
    return grad_v, None, None, *gradients, None, None, None


def _position_gradients(scores: Scores, query_steps: Tensor, key_steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u, t, weight = scores.u, scores.t, scores.weight
    assert u is not None and t is not None and weight is not None  # noqa: PT018
    # The bias is homogeneous in u and t, so the weight needs no pass of its own. An offset common to both cancels
    # between the two sums, and is taken out first so that it costs no digits.
    if t.numel():
        origin = t.detach().mean((0, 1))
        u, t = u - origin, t - origin
    grad_weight = (query_steps * u).sum((0, 1)) - (key_steps * t).sum((0, 1))
    return query_steps * weight, key_steps * -weight, grad_weight


attend = Operator(
    attention,
    _fake_attention,
    _save,
    _backward,
    schema=f"(Tensor v, bool nested, str backend, {SCORES_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
attend_backward = Operator(
    attention_backward,
    _fake_attention_backward,
    schema="(Tensor grad_out, Tensor? grad_lse, Tensor v, bool nested, str backend, "
    f"Tensor out, Tensor out_rest, Tensor lse, Tensor lse_rest, {SCORES_SCHEMA}) -> Tensor[]",
)
