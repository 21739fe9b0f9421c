"""Tensors of any strides as kernel arguments, and tiles of their rows.

A tile of features is a tuple of one or two blocks whose widths are powers of two, so that a head 40 wide costs 32 + 16
columns and not 64.
"""

import functools
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu.products import narrow, row_dots
from pointattn.kernels.gpu.segments import Segment, decode, encode
from pointattn.kernels.gpu.triton_internals import tensor_variant

# Offsets are 64-bit up to a tile's first row, and 32-bit within it.
_MAX_ROW_STRIDE = 1 << 22


class View(NamedTuple):
    """A kernel argument: features, (batch, rows, heads, width). The strides pass through `segments.encode`.

    In a tuple that may hold None, views go first: Triton 3.6 loses the constants of a nested tuple that follows None.
    """

    pointer: Any
    batch_stride: Any
    row_stride: Any
    head_stride: Any
    width: Any  # constexpr
    unit: Any  # constexpr: the strides count in this many elements, which lets loads be that wide

    def variant(self) -> tuple[Any, ...]:
        """What Triton compiles for. All that it sees of an encoded stride is whether it fits 32 bits."""
        pointer, batch, _, head, width, unit = self
        return tensor_variant(pointer), batch < 2**31, head < 2**31, width.value, unit.value


class Column(NamedTuple):
    """A kernel argument: one number for each row, (batch, rows) or (batch, rows, heads), with encoded strides."""

    pointer: Any
    batch_stride: Any
    row_stride: Any
    head_stride: Any

    def variant(self) -> tuple[Any, ...]:
        pointer, batch, _, head = self
        return tensor_variant(pointer), batch < 2**31, head < 2**31


def view(tensor: Tensor | None) -> View | Column | None:
    """The tensor as a kernel argument. It is copied only if its channels are not adjacent or its rows lie far apart."""
    if tensor is None:
        return None
    shape, strides = tensor.shape, tensor.stride()
    width = shape[3] if len(strides) == 4 else 0
    if strides[1] >= _MAX_ROW_STRIDE or (width > 1 and strides[3] != 1):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
        strides = tensor.stride()
    return (View if width else Column)(tensor, *_layout(strides, width, shape[0] > 1, width and shape[2] > 1))


def if_kept(residual: Tensor) -> Tensor | None:
    """None for a residual without rows, so that the kernel is compiled without it."""
    return residual if residual.numel() else None


@functools.lru_cache(maxsize=4096)
def _layout(strides: tuple[int, ...], width: int, has_batch: bool, has_heads: bool) -> tuple[Any, ...]:
    if not width:
        return tuple(map(encode, (*strides, 0)[:3]))
    strides = strides[0] * has_batch, strides[1], strides[2] * has_heads  # an axis of one may have any stride
    unit = math.gcd(8, width, *strides)
    return (*(encode(stride // unit) for stride in strides), _constant(width), _constant(unit))


_constant = functools.cache(tl.constexpr)


@triton.constexpr_function
def block_width(width: int, block: int) -> int:
    """The columns in block 0 or 1 of a tile. The second block may have none."""
    whole = max(16, 1 << (width - 1).bit_length())
    second = max(16, 1 << (width - whole // 2 - 1).bit_length()) if width > 32 else whole
    return ((whole // 2, second) if second < whole // 2 else (whole, 0))[block]


@triton.jit
def picked_pointers(source: View, segment: Segment, rows: tl.tensor) -> tl.tensor:
    """Where one row of a cloud starts, or several, in a view or a column."""
    origin = segment.batch * decode(source.batch_stride) + segment.head.to(tl.int64) * decode(source.head_stride)
    return source.pointer + _elements(source, origin + (segment.start + rows) * decode(source.row_stride))


@triton.jit
def row_pointers(source: View, segment: Segment, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return picked_pointers(source, segment, first) + _elements(source, tl.arange(0, ROWS) * decode(source.row_stride))


@triton.jit
def _elements(source: View, units: tl.tensor) -> tl.tensor:
    if len(source) > 4:  # a view
        units *= source.unit
    return units


@triton.jit
def load_column(
    source: Column, segment: Segment, first: tl.tensor, ROWS: tl.constexpr, padding: tl.tensor
) -> tl.tensor:
    """One number for each row."""
    return tl.load(row_pointers(source, segment, first, ROWS), tl.arange(0, ROWS) < segment.length - first, padding)


@triton.jit
def load_along(
    source: Column, segment: Segment, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """One number for each row of a ROWS x 1 tile, or for each column of a wider one. The padding is 0."""
    if COLUMNS == 1:
        return load_column(source, segment, first, ROWS, 0)[:, None]
    else:
        # Given fewer elements than threads, Triton 3.6 has every thread fetch all the columns that it touches.
        COPIES: tl.constexpr = min(ROWS, max(1, max(128, 2 * ROWS) // COLUMNS))
        pointers = tl.broadcast_to(row_pointers(source, segment, first, COLUMNS)[None, :], (COPIES, COLUMNS))
        copies = tl.load(pointers, tl.arange(0, COLUMNS)[None, :] < segment.length - first, 0)
        return tl.reshape(tl.broadcast_to(copies[None], (ROWS // COPIES, COPIES, COLUMNS)), (ROWS, COLUMNS))


@triton.jit
def store_column(target: Column, segment: Segment, first: tl.tensor, values: tl.tensor) -> None:
    ROWS: tl.constexpr = values.shape[0]
    tl.store(row_pointers(target, segment, first, ROWS), values, tl.arange(0, ROWS) < segment.length - first)


@triton.jit
def _block(
    source: View, segment: Segment, first: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    columns = column + tl.arange(0, COLUMNS)[None, :]
    mask = tl.arange(0, ROWS)[:, None] < segment.length - first
    if source.width % COLUMNS != 0:
        mask = mask & (columns < source.width)
    return row_pointers(source, segment, first, ROWS)[:, None] + columns, mask


@triton.jit
def load_block(
    source: View, segment: Segment, first: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """ROWS x COLUMNS features, with zeros past the cloud's end and the head's width."""
    pointers, mask = _block(source, segment, first, column, ROWS, COLUMNS)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def store_block(target: View, segment: Segment, first: tl.tensor, column: tl.tensor, block: tl.tensor) -> None:
    pointers, mask = _block(target, segment, first, column, block.shape[0], block.shape[1])
    tl.store(pointers, narrow(block, target.pointer.dtype.element_ty), mask)


@triton.jit
def load_tile(source: View, segment: Segment, first: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    FIRST: tl.constexpr = block_width(source.width, 0)
    SECOND: tl.constexpr = block_width(source.width, 1)
    tile = (load_block(source, segment, first, 0, ROWS, FIRST),)
    if SECOND > 0:
        tile = tile + (load_block(source, segment, first, FIRST, ROWS, SECOND),)
    return tile


@triton.jit
def pick_rows(source: View, segment: Segment, rows: tl.tensor) -> tl.tuple:
    """A tile of the rows at some indices, all of which lie in the cloud."""
    tile, like = (), zero_tile(source, rows.shape[0])
    for block in tl.static_range(len(like)):
        columns = block * like[0].shape[1] + tl.arange(0, like[block].shape[1])[None, :]
        tile = tile + (tl.load(picked_pointers(source, segment, rows)[:, None] + columns, columns < source.width, 0.0),)
    return tile


@triton.jit
def store_tile(target: View, segment: Segment, first: tl.tensor, tile: tl.tuple) -> None:
    for block in tl.static_range(len(tile)):
        store_block(target, segment, first, block * tile[0].shape[1], tile[block])


@triton.jit
def store_with_residual(target: View, residual: View, segment: Segment, first: tl.tensor, tile: tl.tuple) -> None:
    """Also stores what rounding takes from the tile, unless `residual` is None."""
    store_tile(target, segment, first, tile)
    if residual is not None:
        errors = ()
        for block in tl.static_range(len(tile)):
            errors = errors + (tile[block] - narrow(tile[block], target.pointer.dtype.element_ty).to(tl.float32),)
        store_tile(residual, segment, first, errors)


@triton.jit
def dots_with_result(tile: tl.tuple, result: View, residual: View, segment: Segment, first: tl.tensor) -> tl.tensor:
    """Each row of a tile times the same row of what `store_with_residual` was given."""
    ROWS: tl.constexpr = tile[0].shape[0]
    dots = row_dots(tile, load_tile(result, segment, first, ROWS))
    if residual is not None:
        dots += row_dots(tile, load_tile(residual, segment, first, ROWS))
    return dots


@triton.jit
def zero_tile(like: View, ROWS: tl.constexpr) -> tl.tuple:
    FIRST: tl.constexpr = block_width(like.width, 0)
    SECOND: tl.constexpr = block_width(like.width, 1)
    tile = (tl.full((ROWS, FIRST), 0, tl.float32),)
    if SECOND > 0:
        tile = tile + (tl.full((ROWS, SECOND), 0, tl.float32),)
    return tile
