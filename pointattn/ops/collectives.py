"""What crosses between the processes that each hold a part of the same clouds."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import ProcessGroup

from pointattn import torch_internals as internals

_DISAGREEMENT = (
    "the processes of the group disagree: each must pass the same number of clouds (empty parts count), tokens, heads "
    "and channels, in the same precision, and either all of them or none must need gradients"
)


def check_group(group: ProcessGroup) -> None:
    """Raises an error unless this is a process group that the calling process belongs to."""
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            "group must be a torch.distributed.ProcessGroup that this process belongs to, such as "
            f"torch.distributed.group.WORLD; got {type(group).__name__}"
        )


def check_agreement(summand: Tensor, group: ProcessGroup) -> None:
    """Raises an error on every process unless all are about to sum as many bytes, and as many gradients.

    A collective on unequal tensors would hang, abort the process or return nonsense.
    """
    check_group(group)
    signature = 2 * summand.numel() * summand.element_size() + (1 if summand.requires_grad else 0)
    extremes = max_over(torch.arange(-1, 2, 2, device=summand.device) * signature, group)
    internals.assert_on_device(extremes.sum() == 0, _DISAGREEMENT)


def sum_over(x: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of every process's x. Its gradient is that of the sum of every process's loss."""
    return _Sum.apply(x, group)


def max_over(x: Tensor, group: ProcessGroup) -> Tensor:
    """The elementwise maximum of every process's x, without a gradient."""
    return _reduced(x.detach(), dist.ReduceOp.MAX, group)


def from_first(x: Tensor, group: ProcessGroup) -> Tensor:
    """The first process's x, without a gradient."""
    return _reduced(x.detach() if group.rank() == 0 else torch.zeros_like(x), dist.ReduceOp.SUM, group)


def _reduced(x: Tensor, op: Any, group: ProcessGroup) -> Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, op, group)
    return result


class _Sum(torch.autograd.Function):
    """PyTorch's own differentiable all-reduce is deprecated, and its successor is private."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _reduced(x, dist.ReduceOp.SUM, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_over(grad, ctx.group), None
