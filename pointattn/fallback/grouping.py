"""Reductions over neighbours. Features are (batch, points, channels), and the index (batch, queries, k)."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

# Gathered values held at once: they stay in a CPU's cache, or fill an accelerator.
_CPU_CHUNK, _DEVICE_CHUNK = 2**17, 2**24


def neighbor_max(features: Tensor, index: Tensor, out: Tensor, winners: Tensor | None) -> None:
    """Fill `out`, and `winners` with the slot that gave each maximum."""
    k, channels = index.shape[2], features.shape[2]
    table, rows = _table(features), _rows(index, features.shape[1])
    present = (index != -1).flatten(0, 1)
    countdown = torch.arange(k, 0, -1, dtype=table.dtype, device=table.device)[:, None, None]
    # A missing neighbour repeats the first present one, and counts as its slot.
    first = present.byte().argmax(1, keepdim=True)
    rows = torch.where(present, rows, rows.gather(1, first)).T
    countdown = countdown * present.T[..., None]
    # Looking would make an accelerator wait.
    may_be_nan = winners is not None and (not table.is_cpu or bool(table.sum().isnan()))
    step = max(1, (_CPU_CHUNK if features.is_cpu else _DEVICE_CHUNK) // (k * channels))
    buffer = table.new_empty(step * k, channels)
    for begin in range(0, rows.shape[1], step):
        chunk = slice(begin, begin + step)
        wanted = rows[:, chunk].flatten()
        grouped = torch.index_select(table, 0, wanted, out=buffer[: len(wanted)]).view(k, -1, channels)
        out.view(-1, channels)[chunk] = largest = grouped.amax(0)
        if winners is not None:
            # Three vectorised passes take a tenth of the time of argmax.
            wins = grouped.copy_((grouped == largest) | grouped.isnan()) if may_be_nan else grouped.eq_(largest)
            winners.view(-1, channels)[chunk] = (k - wins.mul_(countdown[:, chunk]).amax(0).clamp_(min=1)).int()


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
    step = max(1, (_CPU_CHUNK // 4 if grad.is_cpu else _DEVICE_CHUNK) // channels)
    channel = torch.arange(channels, device=grad.device)
    for begin in range(0, len(rows), step):
        chunk = slice(begin, begin + step)
        if winners is not None:
            targets = (channels * rows[chunk]).gather(1, winners.flatten(0, 1)[chunk].long()).add_(channel)
            _add_at(total.view(-1), targets.flatten(), grad[chunk].flatten())
        elif weight is not None:
            shares = weight.flatten(0, 1)[chunk, :, None] * grad[chunk, None]
            _add_at(total, rows[chunk].flatten(), shares.flatten(0, 1))
    out.copy_(total[:-1].view_as(out))


def _add_at(total: Tensor, rows: Tensor, values: Tensor) -> None:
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
