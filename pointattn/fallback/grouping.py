"""Reductions over neighbours. Features are (batch, points, channels), and the index (batch, queries, k)."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

# Gathered values held at once.
_CHUNK = 2**22


def neighbor_max(features: Tensor, index: Tensor, out: Tensor, winners: Tensor | None) -> None:
    """Fill `out`, and `winners` with the slot that gave each maximum."""
    k, channels = index.shape[2], features.shape[2]
    table, present = _table(features), (index != -1).flatten(0, 1)
    # A missing neighbour repeats the first present one, and counts as its slot.
    slots = torch.where(present, torch.arange(k, device=index.device), present.byte().argmax(1, keepdim=True))
    rows = _rows(index, features.shape[1]).gather(1, slots)
    for chunk in _chunks(len(rows), k * channels):
        out.view(-1, channels)[chunk], first = table[rows[chunk]].max(1)
        if winners is not None:
            winners.view(-1, channels)[chunk] = slots[chunk].gather(1, first)


def neighbor_sum(features: Tensor, index: Tensor, weight: Tensor, out: Tensor) -> None:
    """Fill `out` with the weighted sums."""
    rows = _rows(index, features.shape[1])
    out.copy_(embedding_bag(rows, _table(features), mode="sum", per_sample_weights=weight.flatten(0, 1)).view_as(out))


def neighbor_spread(grad: Tensor, index: Tensor, winners: Tensor | None, weight: Tensor | None, out: Tensor) -> None:
    """Fill `out`, the gradient of the features, given the winners of a maximum or the weights of a sum."""
    batch, points, channels = out.shape
    rows = _rows(index, points)
    grad = grad.flatten(0, 1).to(torch.promote_types(grad.dtype, torch.float32))
    total = grad.new_zeros(batch * points + 1, channels)
    channel = torch.arange(channels, device=grad.device)
    for chunk in _chunks(len(rows), index.shape[2] * channels):
        if winners is not None:
            targets = (channels * rows[chunk]).gather(1, winners.flatten(0, 1)[chunk].long()).add_(channel)
            add_at(total.view(-1), targets.flatten(), grad[chunk].flatten())
        elif weight is not None:
            shares = weight.flatten(0, 1)[chunk, :, None] * grad[chunk, None]
            add_at(total, rows[chunk].flatten(), shares.flatten(0, 1))
    out.copy_(total[:-1].view_as(out))


def _chunks(queries: int, width: int) -> list[slice]:
    step = max(1, _CHUNK // width)
    return [slice(begin, begin + step) for begin in range(0, queries, step)]


def add_at(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """Each branch is the one that adds in a fixed order on its device."""
    if total.is_cpu:
        total.index_add_(0, rows, values)
    else:
        total.index_put_((rows,), values, accumulate=True)


def _table(features: Tensor) -> Tensor:
    """(batch * points + 1, channels) in float32 or float64. The last row is zeros, for missing neighbours."""
    table = pad(features.flatten(0, 1), (0, 0, 0, 1))
    return table.to(torch.promote_types(features.dtype, torch.float32)).contiguous()


def _rows(index: Tensor, points: int) -> Tensor:
    """(batch * queries, k): the index as rows of the table. One out of range lies past the table, and raises."""
    first = points * torch.arange(len(index), device=index.device)[:, None, None]
    beyond = len(index) * points + (index != -1)
    return torch.where((index >= 0) & (index < points), first + index, beyond).flatten(0, 1)
