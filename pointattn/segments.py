"""Gathering rows, and reducing the rows that share a label, in plain PyTorch. Sums run in a fixed order."""

import torch
from torch import Tensor

from pointattn.scores import sum_dtype

REDUCTIONS = ("max", "min", "mean", "sum")


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]` for (rows, ...) and an index of any shape, with a backward pass that repeats bit for bit."""
    # The backward pass of `index_select` adds in a fixed order on a CPU, and that of indexing does on a GPU.
    if not x.is_cpu:
        return x[index]
    return x.index_select(0, index) if index.ndim == 1 else x.index_select(0, index.flatten()).unflatten(0, index.shape)


def repeat_rows(x: Tensor, index: Tensor) -> Tensor:
    """`take_rows` for rows that are taken many times. Their gradients add up in float32: bfloat16 would stop at 256."""
    if not (torch.is_grad_enabled() and x.is_floating_point()):
        return take_rows(x, index)
    return take_rows(x.to(sum_dtype(x)), index).to(x.dtype)


def reduce_rows(x: Tensor, labels: Tensor, sizes: Tensor, reduce: str) -> Tensor:
    """One row for each label. A label that no row has gets 0. Of equal extremes, the first takes the gradient.

    Args:
        x: (rows, channels).
        labels: (rows,) int64, in any order.
        sizes: (count,), how many rows have each label.
        reduce: one of `REDUCTIONS`. The mean of integers is rounded towards zero.
    """
    if reduce in ("max", "min"):
        if not (torch.is_grad_enabled() and x.is_floating_point() and x.shape[0]):
            return extreme_rows(x, labels, sizes.shape[0], reduce)
        winners = first_extremes(x, labels, sizes.shape[0], reduce)
        return x.gather(0, winners).masked_fill(sizes[:, None] == 0, 0)
    terms = x.to(sum_dtype(x)) if x.is_floating_point() else x
    sums = terms.new_zeros(sizes.shape[0], x.shape[1])
    sums = sums.index_add(0, labels, terms) if x.is_cpu else sums.index_put((labels,), terms, accumulate=True)
    if reduce == "mean":
        sums = sums.div(sizes.clamp(min=1)[:, None], rounding_mode=None if x.is_floating_point() else "trunc")
    return sums.to(x.dtype)


def extreme_rows(x: Tensor, labels: Tensor, count: int, reduce: str) -> Tensor:
    """The "max" or "min" of `reduce_rows`, for values that need no gradient."""
    index = labels[:, None].expand_as(x)
    return x.new_zeros(count, x.shape[1]).scatter_reduce(0, index, x, f"a{reduce}", include_self=False)


def first_extremes(x: Tensor, labels: Tensor, count: int, reduce: str) -> Tensor:
    """(count, channels): the first row that holds each label's "max" or "min". A label that no row has gets 0."""
    x = x.detach()
    wins = (x == take_rows(extreme_rows(x, labels, count, reduce), labels)) | x.isnan()
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    return extreme_rows(torch.where(wins, rows, x.shape[0]), labels, count, "min")
