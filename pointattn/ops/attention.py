"""The attention engine: a softmax over `Scores` applied to values, with a differentiable log-sum-exp."""

from types import ModuleType
from typing import Any

from torch import Tensor

from pointattn.backend import implementation
from pointattn.ops.operator import Operator
from pointattn.scores import Scores, empty_output, empty_statistic

SCORES_SCHEMA = (
    "Tensor q, Tensor k, Tensor? query_gain, Tensor? key_gain, Tensor? key_bias, Tensor? u, Tensor? t, "
    "Tensor? weight, Tensor? query_bounds, Tensor? key_bounds, float scale"
)


def engine_for(family: str, backend: str, v: Tensor, scores: Scores) -> ModuleType:
    return implementation(family, backend, v, max(v.shape[3], scores.q.shape[3]))


def attention(v: Tensor, nested: bool, backend: str, *terms: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, each query's log-sum-exp in base 2, and what rounding took from that.

    With `nested` the softmax is over `exp(scores)`, which must be at most 1: the printed token reconstruction.
    A query without a key gets 0 in all three.
    """
    scores = Scores(*terms)
    return engine_for("attention", backend, v, scores).attend(scores, v, nested)


def _fake_attention(v: Tensor, nested: bool, backend: str, q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_output(q, v), empty_statistic(q), empty_statistic(q)


def attention_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    lse_rest: Tensor,
    v: Tensor,
    nested: bool,
    backend: str,
    *terms: Any,
) -> list[Tensor]:
    """The gradient of v, then the fields of `ScoreGradients` that are not None."""
    scores = Scores(*terms)
    engine = engine_for("attention", backend, v, scores)
    grad_v, gradients = engine.attend_backward(scores, v, nested, out, lse, lse_rest, grad_out, grad_lse)
    return [grad_v, *(gradient for gradient in gradients if gradient is not None)]


def _fake_attention_backward(*arguments: Any) -> list[Tensor]:
    v, terms = arguments[5], arguments[8:15]
    return [tensor.new_empty(tensor.shape) for tensor in (v, *terms) if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    v, ctx.nested, ctx.backend, *tensors, ctx.scale = inputs
    ctx.save_for_backward(*output, v, *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    out, lse, lse_rest, v, *tensors = ctx.saved_tensors
    scores = Scores._make([*tensors, ctx.scale])
    if grad_out is None:
        grad_out = out.new_zeros(out.shape)
    results = iter(attend_backward(grad_out, grad_lse, out, lse, lse_rest, v, ctx.nested, ctx.backend, *scores))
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
    schema=f"(Tensor v, bool nested, str backend, {SCORES_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
attend_backward = Operator(
    attention_backward,
    _fake_attention_backward,
    schema="(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor lse_rest, Tensor v, bool nested, "
    f"str backend, {SCORES_SCHEMA}) -> Tensor[]",
)
