"""Second and higher derivatives of an operator, from its plain formula.

A kernel still computes the first derivative. The formula, with its dense matrices, runs only if that gradient is
differentiated in turn. `torch.func.grad` always asks for a graph, and so stays linear in memory too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pointattn import torch_internals as internals

# A formula, and its arguments. These begin with the operator's own, in their order.
PlainCall = tuple[Callable[..., Any], Sequence[Any]]


def differentiable_again(backward: Callable[..., Any], plain_call: Callable[[Any], PlainCall]) -> Callable[..., Any]:
    """`backward`, with gradients that carry the formula's derivatives under `create_graph=True`."""

    def with_graph(ctx: Any, *upstream: Tensor | None) -> Any:
        if internals.is_batched_by_autograd(upstream):  # the kernels cannot read such a tensor
            formula, arguments = plain_call(ctx)
            wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
            return _placed(_pull_back(formula, arguments, wanted, upstream), wanted, len(ctx.needs_input_grad))
        if not torch.is_grad_enabled():
            return backward(ctx, *upstream)
        ctx = _Unpacked(ctx)
        with torch.no_grad():
            gradients = list(backward(ctx, *upstream))
        formula, arguments = plain_call(ctx)
        wanted = [at for at, x in enumerate(gradients) if x is not None and ctx.needs_input_grad[at]]

        def plain_gradients(*values: Any) -> list[Tensor]:
            return _pull_back(formula, values[: len(arguments)], wanted, values[len(arguments) :])

        known = [gradients[at].detach() for at in wanted]  # no_grad does not reach an autograd outside torch.func
        attached = _Known.apply(plain_gradients, len(known), *known, *arguments, *upstream)
        return _placed(attached, wanted, len(gradients))

    return with_graph


class _Unpacked:
    """A context whose saved tensors may be read twice, which a checkpoint would refuse."""

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.saved_tensors = ctx, ctx.saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


class _Known(torch.autograd.Function):
    """`function(*arguments)`, whose results are already known. They come first among the values."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Callable[..., Any], results: int, *values: Any) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in values[:results])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function, arguments = inputs[0], inputs[2 + len(output) :]
        ctx.constants = {at: x for at, x in enumerate(arguments) if not isinstance(x, Tensor)}
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in arguments))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = [ctx.constants.get(at, x) for at, x in enumerate(ctx.saved_tensors)]
        first = 2 + len(upstream)
        wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad[first:]) if is_needed]
        gradients = _pull_back(ctx.function, arguments, wanted, upstream)
        return (None,) * first + _placed(gradients, wanted, len(arguments))


def _placed(gradients: Sequence[Tensor], places: list[int], count: int) -> tuple[Tensor | None, ...]:
    by_place = dict(zip(places, gradients, strict=True))
    return tuple(by_place.get(at) for at in range(count))


def _pull_back(
    function: Callable[..., Any], arguments: Sequence[Any], wanted: list[int], upstream: Sequence[Tensor | None]
) -> list[Tensor]:
    """The gradients of the arguments at the `wanted` places, given those of the function's results."""
    seeds = [seed for seed in upstream if seed is not None]

    def seeded_results(*variables: Tensor) -> list[Tensor]:
        replaced = dict(zip(wanted, variables, strict=True))
        results = function(*(replaced.get(at, x) for at, x in enumerate(arguments)))
        results = [results] if isinstance(results, Tensor) else results
        return [result for result, seed in zip(results, upstream, strict=True) if seed is not None]

    if internals.is_transformed():
        with internals.without_autocast():
            return list(torch.func.vjp(seeded_results, *(arguments[at] for at in wanted))[1](seeds))
    # torch.func would refuse to run under hooks for saved tensors, such as those of a checkpoint.
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), internals.without_autocast():
        # A view for each argument keeps their derivatives apart, even if one argument was computed from another.
        views = [arguments[at].view_as(arguments[at]) for at in wanted]
        variables = [x if x.requires_grad else x.detach().requires_grad_() for x in views]
        pairs = [pair for pair in zip(seeded_results(*variables), seeds, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in variables]
        results, seeds = map(list, zip(*pairs, strict=True))
        return list(torch.autograd.grad(results, variables, seeds, create_graph=keeps_graph, materialize_grads=True))
