"""Linear layers over many points, on the CPU kernels' product where PyTorch's own runs at half speed.

MKL, which PyTorch multiplies with, does not use AVX-512 on AMD's processors. There a network spends more time in its
linear layers than in its attention.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pointattn import torch_internals as internals
from pointattn.backend import current_backend, outruns_blas
from pointattn.checks import are_plain
from pointattn.interfaces import Mix
from pointattn.ops.operator import is_intercepted

# Fewer multiplications do not repay the launches, and more weights leave the L2 cache.
_LEAST_PRODUCTS, _MOST_WEIGHTS = 2**22, 2**18


def apply_linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`."""
    is_plain = not torch.compiler.is_compiling() and type(layer) is nn.Linear and are_plain(layer)
    if is_plain and _suits_kernels(x, layer.weight, layer.bias):
        return _Linear.apply(x, layer.weight, layer.bias, current_backend())
    return layer(x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if torch.compiler.is_compiling() or not _suits_kernels(x, weight, bias):
        return nn.functional.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias, current_backend())


def _suits_kernels(x: Tensor, weight: Tensor, shift: Tensor | None) -> bool:
    """It ignores the backend, so that checkpointing saves the same tensors when it repeats a layer on another."""
    bias = [] if shift is None else [shift]
    return (
        not any(map(is_intercepted, (x, weight, *bias)))
        and x.numel() * weight.shape[0] >= _LEAST_PRODUCTS
        and weight.numel() <= min(_MOST_WEIGHTS, x.numel())
        and all(y.dtype == torch.float32 and y.is_cpu and y.layout == torch.strided for y in (x, weight, *bias))
        and not x.is_nested
        and weight.shape[1:] == x.shape[-1:]
        and all(y.shape == weight.shape[:1] for y in bias)
        and not (
            torch.is_autocast_enabled("cpu")
            or internals.is_transformed()
            or internals.has_tangent(x, weight, *bias)
            or internals.has_lazy_values(x, weight, *bias)
        )
        and outruns_blas("auto")
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
        needs_x, needs_weight, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.backend = backend
        return (
            _multiply(x, weight.mT, bias) if outruns_blas(backend) else nn.functional.linear(x, weight, bias).detach()
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad_rows = grad.reshape(-1, grad.shape[-1])
        # PyTorch's products serve second derivatives, batched gradients and whatever else watches the backward pass.
        is_plain = not (
            torch.is_grad_enabled()
            or internals.is_transformed()
            or is_intercepted(grad)
            or internals.has_lazy_values(grad)
        )
        if is_plain and internals.has_storage(grad) and outruns_blas(ctx.backend):
            grad_x = _multiply(grad, weight, None) if needs_x else None
            grad_weight = _sum_outer_products(grad_rows, x) if needs_weight else None
        else:
            with internals.without_autocast():
                grad_x = grad @ weight if needs_x else None
                grad_weight = grad_rows.mT @ x.reshape(-1, x.shape[-1]) if needs_weight else None
        return grad_x, grad_weight, grad_rows.sum(0) if needs_bias else None, None


def _multiply(x: Tensor, matrix: Tensor, shift: Tensor | None) -> Tensor:
    from pointattn.kernels.cpu.channel import mix

    out = x.new_empty((*x.shape[:-1], matrix.shape[1]))
    shift = None if shift is None else shift[None, None]
    mix([Mix(_as_cloud(x), matrix[None, None], shift, None, _as_cloud(out))], None)
    return out


def _sum_outer_products(a: Tensor, b: Tensor) -> Tensor:
    from pointattn.kernels.cpu.channel import gram

    sums = a.new_empty((a.shape[-1], b.shape[-1]))
    gram(_as_cloud(a), _as_cloud(b), 0, None, sums[None, None])
    return sums


def _as_cloud(x: Tensor) -> Tensor:
    return x.reshape(1, -1, 1, x.shape[-1])
