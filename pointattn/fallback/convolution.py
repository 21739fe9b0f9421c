"""Submanifold convolution, one slot of the kernel at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pointattn.fallback.grouping import add_at
from pointattn.neighbor_table import NeighborTable
from pointattn.scores import sum_dtype


def sort_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted keys, and the row of each."""
    return keys.sort(stable=True)


def find_neighbors(keys: Tensor, rows: Tensor, steps: Tensor, sources: Tensor, order: Tensor) -> None:
    """Fills `sources` and `order`."""
    order.copy_(rows)
    for slot, step in zip(sources.flatten(0, 2), steps.flatten(), strict=True):
        wanted = keys + step
        found = torch.searchsorted(keys, wanted).clamp_max_(len(keys) - 1)
        slot.copy_(torch.where(keys[found] == wanted, order[found], -1))
    sources.flatten(0, 2)[steps.numel() // 2] = order


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, table: NeighborTable, out: Tensor) -> None:
    """Fills `out`."""
    total = torch.zeros_like(out, dtype=sum_dtype(x))
    for slot, targets, sources in _pairs(table):
        total.index_add_(0, targets, x[sources].to(total.dtype) @ weight[:, slot].T.to(total.dtype))
    out.copy_(total if bias is None else total.add_(bias))


def input_gradient(grad: Tensor, weight: Tensor, table: NeighborTable, out: Tensor) -> None:
    """Fills `out`."""
    total = torch.zeros_like(out, dtype=sum_dtype(grad))
    for slot, targets, sources in _pairs(table):
        add_at(total, sources, grad[targets].to(total.dtype) @ weight[:, slot].to(total.dtype))
    out.copy_(total)


def weight_gradient(x: Tensor, grad: Tensor, table: NeighborTable, out: Tensor) -> None:
    """Fills `out`."""
    for slot, targets, sources in _pairs(table):
        out[:, slot] = grad[targets].T.to(sum_dtype(x)) @ x[sources].to(sum_dtype(x))


def _pairs(table: NeighborTable) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each slot, the rows that have a neighbour there, and those neighbours."""
    for slot, sources in enumerate(table.sources.flatten(0, 2)):
        (columns,) = (sources != -1).nonzero(as_tuple=True)
        yield slot, table.order[columns].long(), sources[columns].long()
