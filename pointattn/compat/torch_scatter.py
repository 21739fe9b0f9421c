"""A stand-in for `torch_scatter`: `segment_csr`, and the `scatter` functions that PyTorch Geometric then calls.

A group without elements gives 0, and of equal extremes the first takes the gradient. Unlike in the original, a NaN
also shows in a minimum or maximum, and sums repeat bit for bit on a GPU. No function takes `out`.
"""

import math

import torch
from torch import Tensor

from pointattn.assertions import require
from pointattn.compat.unsupported import check_options, describe_lack, missing_names
from pointattn.portable import find_spans
from pointattn.segments import REDUCTIONS, first_extremes, reduce_rows

__all__ = ["scatter", "scatter_add", "scatter_max", "scatter_mean", "scatter_min", "scatter_sum", "segment_csr"]
__getattr__ = missing_names("torch_scatter")


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces consecutive ranges of `src`, without waiting for the GPU.

    Args:
        src: (rows, ...).
        indptr: (groups + 1,) int64. Group g is rows `indptr[g]` to `indptr[g + 1]`. Each leading axis of size 1
            moves the reduction one axis to the right.
        out: must be None.
        reduce: "sum", "add", "mean", "min" or "max".

    Returns:
        (groups, ...).
    """
    reduce, dim = _read_reduction("segment_csr", reduce, out), indptr.ndim - 1
    _check_index("indptr", indptr, src)
    if dim < 0 or indptr.shape[-1] == 0:
        raise ValueError(f"indptr must hold at least one boundary; got shape {tuple(indptr.shape)}")
    if indptr.numel() != indptr.shape[-1]:
        raise NotImplementedError(describe_lack("torch_scatter.segment_csr", "an indptr with several rows"))
    src, bounds = src.movedim(dim, 0), indptr.flatten().contiguous()
    # Two further groups take any rows before the first boundary and after the last.
    sizes = bounds.diff(prepend=bounds.new_zeros(1), append=bounds.new_full((1,), src.shape[0]))
    require((sizes >= 0).all(), "indptr must never decrease, and must lie within the rows of src")
    labels = find_spans(torch.arange(src.shape[0], device=src.device), bounds)
    reduced = reduce_rows(_as_rows(src), labels, sizes, reduce)[1:-1]
    return reduced.view(reduced.shape[0], *src.shape[1:]).movedim(0, dim).contiguous()


def scatter(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:  # fmt: skip
    """Reduces the elements of `src` that have the same index.

    Args:
        src: any shape.
        index: int64, either one number for each position along `dim`, or a tensor that broadcasts to `src`.
        dim: the axis to reduce.
        out: must be None.
        dim_size: the size of that axis in the result. By default it is `index.max() + 1`, which waits for the GPU.
        reduce: "sum", "add", "mean", "min" or "max".

    Returns:
        Like `src`, with `dim_size` positions along `dim`.
    """
    reduce, groups = _read_reduction("scatter", reduce, out), _Groups(src, index, dim, dim_size)
    if reduce == "mean" and not src.is_floating_point():  # `segment_csr` rounds towards zero, and this rounds down
        sums = reduce_rows(groups.rows, groups.labels, groups.sizes, "sum")
        return groups.restore(sums // groups.sizes.clamp(min=1)[:, None]).to(src.dtype)
    return groups.restore(reduce_rows(groups.rows, groups.labels, groups.sizes, reduce))


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter` with `reduce="sum"`."""
    return scatter(src, index, dim, out, dim_size, "sum")


scatter_add = scatter_sum


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """`scatter` with `reduce="mean"`."""
    return scatter(src, index, dim, out, dim_size, "mean")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter` with `reduce="min"`, and the position of each minimum, which is `src.size(dim)` for an empty group."""
    return _Groups(src, index, dim, dim_size).extremes(_read_reduction("scatter_min", "min", out))


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`scatter` with `reduce="max"`, and the position of each maximum, which is `src.size(dim)` for an empty group."""
    return _Groups(src, index, dim, dim_size).extremes(_read_reduction("scatter_max", "max", out))


class _Groups:
    """A scatter along any axis, as labelled rows. If the index differs among the other axes, each element is a row."""

    def __init__(self, src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> None:
        _check_index("index", index, src)
        if dim_size is None:
            dim_size = int(index.max()) + 1 if index.numel() else 0
        require(((index >= 0) & (index < dim_size)).all(), "index must count from 0, and stay below dim_size")
        moved = src.movedim(dim, 0)
        self.dim, self.length, self.shape, self.rows = (
            dim,
            moved.shape[0],
            (dim_size, *moved.shape[1:]),
            _as_rows(moved),
        )
        if index.ndim == 1:
            self.columns, self.labels = 1, index.expand(self.length)
        else:
            index = _as_rows(index[(..., *[None] * (src.ndim - index.ndim))].expand_as(src).movedim(dim, 0))
            self.columns, self.rows = index.shape[1], self.rows.reshape(-1, 1)
            self.labels = (index * self.columns + torch.arange(self.columns, device=src.device)).flatten()
        self.sizes = index.new_zeros(dim_size * self.columns).index_add(0, self.labels, torch.ones_like(self.labels))

    def restore(self, reduced: Tensor) -> Tensor:
        return reduced.reshape(self.shape).movedim(0, self.dim).contiguous()

    def extremes(self, reduce: str) -> tuple[Tensor, Tensor]:
        positions = first_extremes(self.rows, self.labels, self.sizes.shape[0], reduce) // max(self.columns, 1)
        values = reduce_rows(self.rows, self.labels, self.sizes, reduce)
        return self.restore(values), self.restore(positions.masked_fill(self.sizes[:, None] == 0, self.length))


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def _read_reduction(function: str, reduce: str, out: Tensor | None) -> str:
    check_options(f"torch_scatter.{function}", out=(out, None), reduce=(reduce, "add", *REDUCTIONS))
    return "sum" if reduce == "add" else reduce


def _check_index(name: str, index: Tensor, src: Tensor) -> None:
    if index.dtype != torch.int64:
        raise TypeError(f"{name} must be int64; got {index.dtype}")
    if index.ndim > src.ndim:
        raise ValueError(f"{name} may have at most the {src.ndim} axes of src; got shape {tuple(index.shape)}")
    if index.device != src.device:
        raise ValueError(f"{name} must be on the device of src, {src.device}; got {index.device}")
