"""Reductions over neighbours. Features are (batch, points, channels), and the index (batch, queries, k)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pointattn.backend import implementation
from pointattn.ops.operator import Operator
from pointattn.reference import geometry as reference


def neighbor_max(features: Tensor, index: Tensor, keep_winners: bool, backend: str) -> tuple[Tensor, Tensor]:
    """The maxima, and for the backward pass which of the k slots gave each: both (batch, queries, channels)."""
    out, winners = _empty_maxima(features, index, keep_winners)
    if not (features.numel() and index.numel()):
        check_index_range(index, features.shape[1])
        return out.zero_(), winners.zero_()
    try:
        implementation(backend, features).grouping.neighbor_max(features, index, out, winners if keep_winners else None)
    except IndexError:  # a backend notices a wrong index for free, and only then is it worth naming
        check_index_range(index, features.shape[1])
        raise
    return out, winners


def neighbor_sum(features: Tensor, index: Tensor, weight: Tensor, backend: str) -> Tensor:
    """The weighted sums. The weight is shaped like the index, and is float32 or, for such features, float64."""
    out = _empty_groups(features, index)
    if not (features.numel() and index.numel()):
        return out.zero_()
    implementation(backend, features).grouping.neighbor_sum(features, index, weight, out)
    return out


def neighbor_spread(
    grad: Tensor, index: Tensor, winners: Tensor | None, weight: Tensor | None, points: int, backend: str
) -> Tensor:
    """The gradient of the features: of `neighbor_max` given its winners, of `neighbor_sum` given its weight."""
    if winners is not None and winners.shape != grad.shape:
        raise RuntimeError("neighbor_max has no gradient here, since it was traced or run where none was needed")
    out = _empty_features(grad, index, winners, weight, points)
    if not (grad.numel() and out.numel()):
        return out.zero_()
    implementation(backend, grad).grouping.neighbor_spread(grad, index, winners, weight, out)
    return out


def check_index_range(index: Tensor, points: int) -> None:
    """Require indices from -1 to the last point, if they are on the CPU, where looking costs no wait."""
    if index.is_cpu and index.numel():
        low, high = (int(value) for value in index.aminmax())
        if low < -1 or high >= points:
            raise IndexError(f"index must be -1 (missing) or count within the {points} points; got {low} to {high}")


def _empty_groups(features: Tensor, index: Tensor, *_: object) -> Tensor:
    return features.new_empty(*index.shape[:2], features.shape[2])


def _empty_maxima(features: Tensor, index: Tensor, keep_winners: bool, *_: object) -> tuple[Tensor, Tensor]:
    out = _empty_groups(features, index)
    slot_dtype = torch.uint8 if index.shape[2] <= 256 else torch.int32
    return out, features.new_empty(out.shape if keep_winners else (0,), dtype=slot_dtype)


def _empty_features(
    grad: Tensor, _index: Tensor, _winners: Tensor | None, _weight: Tensor | None, points: int, *_: object
) -> Tensor:
    return grad.new_empty(grad.shape[0], points, grad.shape[2])


def _save_max(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    features, index, _, ctx.backend = inputs
    ctx.points = features.shape[1]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(index, output[1])


def _max_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    index, winners = ctx.saved_tensors
    spread = None if grad is None else NEIGHBOR_SPREAD(grad, index, winners, None, ctx.points, ctx.backend)
    return spread, None, None, None


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, index, weight, ctx.backend = inputs
    ctx.points = features.shape[1]
    ctx.save_for_backward(index, weight, features if ctx.needs_input_grad[2] else None)


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    index, weight, features = ctx.saved_tensors
    grad_features = grad_weight = None
    if ctx.needs_input_grad[0]:
        grad_features = NEIGHBOR_SPREAD(grad, index, None, weight, ctx.points, ctx.backend)
    if features is not None:
        grad_weight = _weight_gradient(features, index, weight, grad, ctx.backend)
    return grad_features, None, grad_weight, None


def _weight_gradient(features: Tensor, index: Tensor, weight: Tensor, grad: Tensor, backend: str) -> Tensor:
    slots = (NEIGHBOR_SUM(features, slot, torch.ones_like(weight[..., :1]), backend) for slot in index.split(1, 2))
    return torch.stack([(slot.to(weight.dtype) * grad).sum(-1) for slot in slots], dim=-1)


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad, index, winners, weight, _, ctx.backend = inputs
    ctx.save_for_backward(index, winners, weight, grad if weight is not None and weight.requires_grad else None)


def _spread_backward(ctx: Any, features: Tensor) -> tuple[Tensor | None, ...]:
    """Spreading is the transpose of a sum, or of picking the winners. So its own backward pass sums or picks."""
    index, winners, weight, grad = ctx.saved_tensors
    if winners is not None:
        rows = index.long().gather(2, winners.long().clamp(0, index.shape[2] - 1))  # an empty group has no winner
        return pad(features, (0, 0, 1, 0)).gather(1, rows + 1), None, None, None, None, None
    grad_weight = None if grad is None else _weight_gradient(features, index, weight, grad, ctx.backend)
    return NEIGHBOR_SUM(features, index, weight, ctx.backend), None, None, grad_weight, None, None


NEIGHBOR_MAX = Operator(
    neighbor_max,
    _empty_maxima,
    _save_max,
    _max_backward,
    formula=lambda features, index, *_: (reference.neighbor_max(features, index), None),
)
NEIGHBOR_SUM = Operator(
    neighbor_sum,
    _empty_groups,
    _save_sum,
    _sum_backward,
    formula=lambda features, index, weight, _: reference.neighbor_sum(features, index, weight),
)
NEIGHBOR_SPREAD = Operator(neighbor_spread, _empty_features, _save_spread, _spread_backward)
