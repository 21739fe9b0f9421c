"""The two products of channel-wise attention. Each is the other's backward pass.

Features are (batch, points, heads, dim), with a batch of 1 when `bounds` marks the clouds. The matrices, one for
each cloud and head, are in `sum_dtype`.
"""

from typing import Any

from torch import Tensor

from pointattn.backend import implementation
from pointattn.interfaces import Mix
from pointattn.ops.operator import Operator
from pointattn.scores import count_clouds, sum_dtype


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
        products = [Mix(a, product + product.mT, shift, a if power == 2 else None, a.new_empty(a.shape))]
    else:
        products = [
            Mix(b, product.mT, shifts[0], a if power == 2 else None, a.new_empty(a.shape)),
            Mix(a, product, shifts[1], b if power == 2 else None, b.new_empty(b.shape)),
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


def channel_mix(x: Tensor, matrix: Tensor, shift: Tensor | None, bounds: Tensor | None, backend: str) -> Tensor:
    """`x @ matrix + shift`, with matrix (clouds, heads, dim, dim) and shift (clouds, heads, dim)."""
    out = x.new_empty(x.shape)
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


matmul = Operator(
    wide_matmul,
    lambda a, b: a.new_empty((*a.shape[:-1], b.shape[-1])),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    _matmul_backward,
)
gram = Operator(channel_gram, _empty_moments, _save_gram, _gram_backward)
gram_backward = Operator(
    channel_gram_backward, lambda grad, a, b, *_: [x.new_empty(x.shape) for x in (a, b) if x is not None]
)
mix = Operator(channel_mix, lambda x, *_: x.new_empty(x.shape), _save_mix, _mix_backward)
