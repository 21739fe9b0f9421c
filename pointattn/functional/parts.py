"""Merges each process's result for its own part of the clouds into the result for the whole clouds."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from pointattn.ops.collectives import check_agreement, from_first, max_over, sum_over
from pointattn.reference.supertokens import divisor_of, infinite_if_zero
from pointattn.scores import Attended, Scores, sum_dtype


def merge_attention(scores: Scores, part: Attended, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of queries that all processes share, over the keys of all processes."""
    lse = torch.where(_has_keys(scores), part.lse, -torch.inf)
    out = _unrounded(part.out, part.out_residual)
    check_agreement(out, group)
    largest = max_over(lse, group).nan_to_num(neginf=0.0)
    share = (lse - largest + part.lse_residual).exp2()
    sums, total = _weighted_sums(out, share, share, group)
    total = torch.where(total == 0, 1, total)  # no process has a point of this cloud
    return (sums / total.unsqueeze(3)).to(part.out.dtype), largest + total.log2()


def merge_pooling(
    pooled: Tensor, residual: Tensor | None, mass: Tensor, hard: bool, eps: float, group: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Each token's mean and mass over the points of all processes."""
    means = _unrounded(pooled, residual)
    check_agreement(means, group)
    sums, mass = _weighted_sums(means, divisor_of(mass, hard, eps), mass, group)
    divisor = infinite_if_zero(divisor_of(mass, hard, eps))
    return (sums / divisor.unsqueeze(3)).to(pooled.dtype), mass


def shared_dropout(weights: Tensor, probability: float, group: ProcessGroup | None) -> Tensor:
    """Dropout on weights that every process holds. All use the first process's mask, so that they stay equal."""
    if group is None or not probability:
        return functional.dropout(weights, probability)
    return weights * from_first(functional.dropout(torch.ones_like(weights), probability), group)


def _weighted_sums(means: Tensor, weight: Tensor, total: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """The sums of `weight * means` and of `total` over the processes, in one message."""
    sums = sum_over(torch.cat([means * weight.unsqueeze(3), total.unsqueeze(3)], dim=3), group)
    return sums[..., :-1], sums[..., -1]


def _unrounded(result: Tensor, residual: Tensor | None) -> Tensor:
    """A 16-bit result as it was before rounding. The backward pass needs that, as `scores.empty_residual` explains."""
    wide = result.to(sum_dtype(result))
    return wide if residual is None or result.itemsize > 2 else wide + residual


def _has_keys(scores: Scores) -> Tensor:
    """Whether this process has a point of each query's cloud. It broadcasts against (batch, queries, heads)."""
    if scores.key_bounds is None:
        return scores.k.new_full((), scores.k.shape[1], dtype=torch.int64) > 0
    has_keys = scores.key_bounds.diff() > 0
    if scores.query_bounds is None:
        return has_keys.view(-1, 1, 1)
    rows = torch.arange(scores.q.shape[1], device=has_keys.device)
    return has_keys[torch.bucketize(rows, scores.query_bounds[1:], right=True)].view(1, -1, 1)
