"""Submanifold convolution. Features are (rows, channels), and the weight is (out, slots, in).

The convolution and its two gradients are the three derivatives of one trilinear form. The backward pass of each is
therefore made of the other two, and derivatives of any order stay on the kernels.
"""

from typing import Any

import torch
from torch import Tensor

from pointattn import torch_internals as internals
from pointattn.backend import implementation
from pointattn.neighbor_table import NeighborTable
from pointattn.ops.operator import Operator
from pointattn.reference import convolution as reference

_TOO_WIDE = (
    "grid spans too many voxels: the number of clouds times its extents along x, y and z must stay below 2^62. "
    "Subtract each cloud's minimum from its coordinates"
)


def neighbor_table(
    grid: Tensor, cloud: Tensor, size: list[int], dilation: list[int], backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of a `NeighborTable`, from the voxel (rows, 3) and the cloud (rows,) of each row."""
    sources, order, is_first, next_duplicate = table = _empty_table(grid, cloud, size)
    if not len(grid):
        return table
    keys, steps = _number_voxels(grid, cloud, size, dilation)
    kernels = implementation(backend, grid).convolution
    keys, rows = kernels.sort_keys(keys)
    kernels.find_neighbors(keys, rows, steps, sources, order)
    repeats = keys.diff(prepend=keys[:1] - 1) == 0
    is_first.scatter_(0, rows, ~repeats)
    next_duplicate.scatter_(0, rows, torch.where(repeats, rows, -1).int().roll(-1))
    return table


def _number_voxels(grid: Tensor, cloud: Tensor, size: list[int], dilation: list[int]) -> tuple[Tensor, Tensor]:
    """A key for each row's voxel, and (kx, ky, kz), what each slot adds to it. The host reads no value from a GPU."""
    axes = torch.stack([cloud.long(), *grid.long().unbind(1)])
    low, high = axes.aminmax(dim=1)
    reaches = [length // 2 * spacing for length, spacing in zip(size, dilation, strict=True)]
    # A margin of empty voxels keeps a step off one end of an axis from arriving at the other.
    extents = high - low + (1 + max(reaches))
    fits = (extents.float().prod() < 2.0**62) & (extents > max(reaches)).all()
    if not grid.is_cpu or torch.compiler.is_compiling():
        internals.assert_on_device(fits, _TOO_WIDE)
    elif not fits:
        raise ValueError(_TOO_WIDE)
    keys, *others = axes.sub_(low[:, None])
    steps = keys.new_zeros(())
    for axis, extent, reach, spacing in zip(others, extents[1:], reaches, dilation, strict=True):
        keys = torch.addcmul(axis, keys, extent)
        steps = torch.addcmul(torch.arange(-reach, reach + 1, spacing, device=grid.device), steps[..., None], extent)
    return keys, steps


def submanifold_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None,
    sources: Tensor, order: Tensor, is_first: Tensor, next_duplicate: Tensor, backend: str,
) -> Tensor:  # fmt: skip
    """(rows, out)."""
    out = _empty_output(x, weight)
    if len(out):
        table = _checked_table(x, sources, order, is_first, next_duplicate)
        implementation(backend, x).convolution.convolve(x, weight, bias, table, out)
    return out


def submanifold_input_gradient(
    grad: Tensor, weight: Tensor, sources: Tensor, order: Tensor, is_first: Tensor, next_duplicate: Tensor, backend: str
) -> Tensor:
    """(rows, in)."""
    out = _empty_input(grad, weight)
    if len(out):
        table = _checked_table(grad, sources, order, is_first, next_duplicate)
        implementation(backend, grad).convolution.input_gradient(grad, weight, table, out)
    return out


def submanifold_weight_gradient(
    x: Tensor, grad: Tensor, sources: Tensor, order: Tensor, is_first: Tensor, next_duplicate: Tensor, backend: str
) -> Tensor:
    """(out, slots, in)."""
    out = _empty_weight(x, grad, sources)
    if not len(x):
        return out.zero_()
    table = _checked_table(x, sources, order, is_first, next_duplicate)
    implementation(backend, x).convolution.weight_gradient(x, grad, table, out)
    return out


def _checked_table(features: Tensor, *fields: Tensor) -> NeighborTable:
    """The kernels check each row number that they read from a table, but rely on its layout."""
    sources, order, is_first, next_duplicate = fields
    if not (
        sources.shape[3:] == order.shape == next_duplicate.shape == (is_first.numel(),) == features.shape[:1]
        and [field.dtype for field in fields] == [torch.int32, torch.int32, torch.bool, torch.int32]
        and all(field.device == features.device for field in fields)
    ):
        raise ValueError("table must be as neighbor_table returned it, on the device of the features")
    return NeighborTable(*(field.contiguous() for field in fields))


def _empty_table(grid: Tensor, _cloud: Tensor, size: list[int], *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = grid.shape[0]
    order = grid.new_empty(rows, dtype=torch.int32)
    return order.new_empty(*size, rows), order, torch.empty_like(order, dtype=torch.bool), torch.empty_like(order)


def _empty_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _empty_input(grad: Tensor, weight: Tensor, *_: object) -> Tensor:
    return grad.new_empty(grad.shape[0], weight.shape[2])


def _empty_weight(x: Tensor, grad: Tensor, sources: Tensor, *_: object) -> Tensor:
    return x.new_empty(grad.shape[1], sources.shape[:3].numel(), x.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Each of the first two arguments is needed only for the gradient of the other."""
    needs_first, needs_second = ctx.needs_input_grad[:2]
    *table, ctx.backend = inputs[-5:]
    ctx.save_for_backward(inputs[0] if needs_second else None, inputs[1] if needs_first else None, *table)


_NO_TABLE_GRADIENTS = (None,) * 5


def _conv_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, *table = ctx.saved_tensors
    return (
        None if weight is None else INPUT_GRADIENT(grad, weight, *table, ctx.backend),
        None if x is None else WEIGHT_GRADIENT(x, grad, *table, ctx.backend),
        grad.sum(0) if ctx.needs_input_grad[2] else None,
        *_NO_TABLE_GRADIENTS,
    )


def _input_gradient_backward(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    grad, weight, *table = ctx.saved_tensors
    return (
        None if weight is None else SUBMANIFOLD_CONV(x, weight, None, *table, ctx.backend),
        None if grad is None else WEIGHT_GRADIENT(x, grad, *table, ctx.backend),
        *_NO_TABLE_GRADIENTS,
    )


def _weight_gradient_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    x, grad, *table = ctx.saved_tensors
    return (
        None if grad is None else INPUT_GRADIENT(grad, weight, *table, ctx.backend),
        None if x is None else SUBMANIFOLD_CONV(x, weight, None, *table, ctx.backend),
        *_NO_TABLE_GRADIENTS,
    )


def _plain_table(grid: Tensor, cloud: Tensor, size: list[int], dilation: list[int], _: str) -> tuple[Tensor, ...]:
    """`neighbor_table` in operations that ONNX has. In place of a search, it sorts the wanted keys among the keys."""
    keys, steps = _number_voxels(grid, cloud, size, dilation)
    keys, rows = keys.sort()  # ONNX's sort is stable
    wanted = keys + steps.flatten()[:, None]
    merged = torch.cat([wanted.flatten(), keys]).argsort()
    keys_below = torch.zeros_like(merged).scatter(0, merged, (merged >= wanted.numel()).long().cumsum(0))
    found = keys_below.gather(0, torch.arange(wanted.numel(), device=grid.device)).view_as(wanted)
    found = found.masked_fill(found == keys.shape[0], 0)
    is_centre = torch.arange(steps.numel(), device=grid.device)[:, None] == steps.numel() // 2
    sources = torch.where(is_centre, rows, torch.where(keys[found] == wanted, rows[found], -1))
    repeats = keys == torch.cat([keys[:1] - 1, keys])[:-1]
    rank = rows.argsort()
    is_first, next_duplicate = ~repeats[rank], torch.where(repeats, rows, -1).roll(-1, 0)[rank].int()
    return sources.int().unflatten(0, size), rows.int(), is_first, next_duplicate


def _plain_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    return reference.submanifold_conv(x, weight, bias, NeighborTable(*others[:-1]).neighbors())


NEIGHBOR_TABLE = Operator(neighbor_table, _empty_table, formula=_plain_table)
SUBMANIFOLD_CONV = Operator(submanifold_conv, _empty_output, _save, _conv_backward, formula=_plain_conv)
INPUT_GRADIENT = Operator(submanifold_input_gradient, _empty_input, _save, _input_gradient_backward)
WEIGHT_GRADIENT = Operator(submanifold_weight_gradient, _empty_weight, _save, _weight_gradient_backward)
