"""The two products of channel-wise attention. Each is the other's backward pass.

Features are (batch, points, heads, dim), with a batch of 1 when `bounds` marks the clouds. The matrices, one for
each cloud and head, are in `sum_dtype`.
"""

from typing import Any

from torch import Tensor

from pointattn.backend import implementation
from pointattn.ops.operator import Operator
from pointattn.scores import moments_shape, sum_dtype


def channel_gram(a: Tensor, b: Tensor | None, power: int, bounds: Tensor | None, backend: str) -> Tensor:
    """`a^T b` over each cloud, (clouds, heads, dim, dim). Without b, `a^T a`.

    With a `power` of 1 or 2, two more rows follow: the sums of `a ** power` and of `b ** power` over the points.
    """
    return implementation("channel", backend, a).gram(a, a if b is None else b, power, bounds)


def _fake_gram(a: Tensor, b: Tensor | None, power: int, bounds: Tensor | None, backend: str) -> Tensor:
    return a.new_empty(moments_shape(a, power, bounds), dtype=sum_dtype(a))


def channel_gram_backward(
    grad: Tensor, a: Tensor, b: Tensor | None, power: int, bounds: Tensor | None, backend: str
) -> list[Tensor]:
    dim = a.shape[3]
    product, shifts = grad[:, :, :dim], (power * grad[:, :, dim:]).unbind(2) if power else (None, None)
    if b is None:
        shift = shifts[0] + shifts[1] if power else None  # type: ignore[operator]
        products = [(a, product + product.mT, shift, a if power == 2 else None)]
    else:
        products = [
            (b, product.mT, shifts[0], a if power == 2 else None),
            (a, product, shifts[1], b if power == 2 else None),
        ]
    return implementation("channel", backend, a).mix(products, bounds)


def _save_gram(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.power, bounds, ctx.backend = inputs
    ctx.save_for_backward(a, b, bounds)


def _gram_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, bounds = ctx.saved_tensors
    gradients = gram_backward(grad, a, b, ctx.power, bounds, ctx.backend)
    return gradients[0], None if b is None else gradients[1], None, None, None


def channel_mix(x: Tensor, matrix: Tensor, shift: Tensor | None, bounds: Tensor | None, backend: str) -> Tensor:
    """`x @ matrix + shift`, with matrix (clouds, heads, dim, dim) and shift (clouds, heads, dim)."""
    return implementation("channel", backend, x).mix([(x, matrix, shift, None)], bounds)[0]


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


matmul = Operator(
    wide_matmul,
    lambda a, b: a.new_empty((*a.shape[:-1], b.shape[-1])),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    _matmul_backward,
)
gram = Operator(channel_gram, _fake_gram, _save_gram, _gram_backward)
gram_backward = Operator(
    channel_gram_backward, lambda grad, a, b, *_: [x.new_empty(x.shape) for x in (a, b) if x is not None]
)
mix = Operator(channel_mix, lambda x, *_: x.new_empty(x.shape), _save_mix, _mix_backward)
