"""Channel-wise attention, and its two products on their own. Each product is the other's backward pass.

Features are (batch, points, heads, dim), with a batch of 1 when `bounds` marks the clouds. The matrices, one for
each cloud and head, are in `sum_dtype`.
"""

from typing import Any

from torch import Tensor

from pointattn.backend import implementation
from pointattn.interfaces import ChannelScores, Mix
from pointattn.ops import formulas
from pointattn.ops.higher_order import PlainCall
from pointattn.ops.operator import Operator
from pointattn.ops.scored import schema_of
from pointattn.scores import count_clouds, empty_like, sum_dtype


def channel_attention(v: Tensor, backend: str, *terms: Any) -> tuple[Tensor, Tensor]:
    """The output, and the moments that the backward pass needs. The terms are the fields of `ChannelScores`."""
    out, moments = _empty_attention(v, backend, *terms)
    implementation(backend, v).channel_attention.attend(ChannelScores(*terms), v, moments, out)
    return out, moments


def _empty_attention(v: Tensor, backend: str, *terms: Any) -> tuple[Tensor, Tensor]:
    scores = ChannelScores(*terms)
    return empty_like(v), _empty_moments(v, None, 2 * scores.unit_norm, scores.bounds)


def channel_attention_backward(grad_out: Tensor, moments: Tensor, v: Tensor, backend: str, *terms: Any) -> list[Tensor]:
    """The gradients of v, q and k and, for each cloud, that of a learned scale."""
    grad_v, grad_q, grad_k, *grad_scale = gradients = _empty_gradients(grad_out, moments, v, backend, *terms)
    implementation(backend, v).channel_attention.attend_backward(
        ChannelScores(*terms), v, moments, grad_out, grad_q, grad_k, grad_v, grad_scale[0] if grad_scale else None
    )
    return gradients


def _empty_gradients(grad_out: Tensor, moments: Tensor, v: Tensor, backend: str, *terms: Any) -> list[Tensor]:
    of_scale = [] if ChannelScores(*terms).head_scale is None else [moments.new_empty(moments.shape[:2])]
    return [empty_like(v), empty_like(v), empty_like(v), *of_scale]


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    v, ctx.backend, *terms = inputs
    scores, (_, moments) = ChannelScores(*terms), output
    ctx.scale, ctx.unit_norm = scores.scale, scores.unit_norm
    ctx.save_for_backward(moments, v, scores.q, scores.k, scores.head_scale, scores.dropout, scores.bounds)
    ctx.mark_non_differentiable(moments)
    ctx.set_materialize_grads(False)


def _attention_backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    moments, v, *tensors = ctx.saved_tensors
    grad_out = v.new_zeros(v.shape) if grad_out is None else grad_out
    grad_v, grad_q, grad_k, *grad_scale = attend_backward(
        grad_out, moments, v, ctx.backend, *tensors, ctx.scale, ctx.unit_norm
    )
    gradients = {"q": grad_q, "k": grad_k, "head_scale": grad_scale[0].sum(0) if grad_scale else None}
    return grad_v, None, *map(gradients.get, ChannelScores._fields)


def _plain_attention(ctx: Any) -> PlainCall:
    _, v, *tensors = ctx.saved_tensors
    return formulas.attend_channels, (v, ctx.backend, *tensors, ctx.scale, ctx.unit_norm)


def channel_gram(a: Tensor, b: Tensor | None, power: int, bounds: Tensor | None, backend: str) -> Tensor:
    """`a^T b` over each cloud, (clouds, heads, dim, dim). Without b, `a^T a`.

    With a `power` of 1 or 2, two more rows follow: the sums of `a ** power` and of `b ** power` over the points.
    """
    moments = _empty_moments(a, b, power, bounds)
    implementation(backend, a).channel.gram(a, a if b is None else b, power, bounds, moments)
    return moments


def _empty_moments(a: Tensor, b: Tensor | None, power: int, bounds: Tensor | None, *_: object) -> Tensor:
    heads, dim = a.shape[2:]
    return a.new_empty((count_clouds(a, bounds), heads, dim + 2 * (power > 0), dim), dtype=sum_dtype(a))


def channel_gram_backward(
    grad: Tensor, a: Tensor, b: Tensor | None, power: int, bounds: Tensor | None, backend: str
) -> list[Tensor]:
    dim = a.shape[3]
    product, shifts = grad[:, :, :dim], (power * grad[:, :, dim:]).unbind(2) if power else (None, None)
    if b is None:
        shift = shifts[0] + shifts[1] if power else None  # type: ignore[operator]
        products = [Mix(a, product + product.mT, shift, a if power == 2 else None, empty_like(a))]
    else:
        products = [
            Mix(b, product.mT, shifts[0], a if power == 2 else None, empty_like(a)),
            Mix(a, product, shifts[1], b if power == 2 else None, empty_like(b)),
        ]
    implementation(backend, a).channel.mix(products, bounds)
    return [job.out for job in products]


def _save_gram(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.power, bounds, ctx.backend = inputs
    ctx.save_for_backward(a, b, bounds)


def _gram_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, bounds = ctx.saved_tensors
    gradients = gram_backward(grad, a, b, ctx.power, bounds, ctx.backend)
    return gradients[0], None if b is None else gradients[1], None, None, None


def _plain_gram(ctx: Any) -> PlainCall:
    a, b, bounds = ctx.saved_tensors
    return formulas.gram, (a, b, ctx.power, bounds, ctx.backend)


def channel_mix(x: Tensor, matrix: Tensor, shift: Tensor | None, bounds: Tensor | None, backend: str) -> Tensor:
    """`x @ matrix + shift`, with matrix (clouds, heads, dim, dim) and shift (clouds, heads, dim)."""
    out = empty_like(x)
    implementation(backend, x).channel.mix([Mix(x, matrix, shift, None, out)], bounds)
    return out


def _save_mix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, matrix, shift, bounds, ctx.backend = inputs
    ctx.has_shift = shift is not None
    ctx.save_for_backward(x, matrix, bounds)


def _mix_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, matrix, bounds = ctx.saved_tensors
    grad_x = mix(grad, matrix.mT, None, bounds, ctx.backend) if ctx.needs_input_grad[0] else None
    moments = gram(x, grad, int(ctx.has_shift), bounds, ctx.backend)
    if ctx.has_shift:
        return grad_x, moments[:, :, :-2], moments[:, :, -1], None, None
    return grad_x, moments, None, None, None


def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for equal batch axes. Unlike torch's own, its backward pass escapes autocast too."""
    return (a @ b).contiguous()


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), needed = ctx.saved_tensors, ctx.needs_input_grad
    return matmul(grad, b.mT) if needed[0] else None, matmul(a.mT, grad) if needed[1] else None


_INPUTS = f"Tensor v, str backend, {schema_of(ChannelScores)}"
attend = Operator(
    channel_attention,
    _empty_attention,
    _save_attention,
    _attention_backward,
    schema=f"({_INPUTS}) -> (Tensor, Tensor)",
    formula=formulas.attend_channels,
    plain_call=_plain_attention,
)
attend_backward = Operator(
    channel_attention_backward, _empty_gradients, schema=f"(Tensor grad_out, Tensor moments, {_INPUTS}) -> Tensor[]"
)
matmul = Operator(
    wide_matmul,
    lambda a, b: a.new_empty((*a.shape[:-1], b.shape[-1])),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    _matmul_backward,
    formula=wide_matmul,
)
gram = Operator(channel_gram, _empty_moments, _save_gram, _gram_backward, formula=formulas.gram, plain_call=_plain_gram)
gram_backward = Operator(channel_gram_backward, lambda grad, a, b, *_: [empty_like(x) for x in (a, b) if x is not None])
mix = Operator(channel_mix, lambda x, *_: empty_like(x), _save_mix, _mix_backward, formula=formulas.mix)
