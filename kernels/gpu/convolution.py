"""Submanifold convolution. Features are (rows, channels), and the weight is (out, slots, in).

The table puts rows that have the same occupied slots next to each other. A program gathers the neighbours of a tile of
such rows straight into a product, and passes over every slot that is empty for the whole tile.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu import device, tiles
from pointattn.kernels.gpu.products import narrow, precision, product
from pointattn.kernels.gpu.segments import at_least_once
from pointattn.neighbor_table import NeighborTable

# The bits of a word say which of so many slots, or tiles, are occupied.
_WORD = tl.constexpr(32)
_SEARCHED_ROWS = 128
_MERGED_VALUES = 2048
_WARPS_PER_PROCESSOR = 64  # slots differ in their work, so the weight's gradient needs a few waves of programs


class Tiles(NamedTuple):
    """The block of one product: so many rows, input channels and output channels."""

    rows: int
    inputs: int
    outputs: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        blocks = {"ROWS": self.rows, "BLOCK_IN": self.inputs, "BLOCK_OUT": self.outputs}
        return blocks | {"num_warps": self.warps, "num_stages": self.stages}


# As in `tiles.TABLE`, by kernel, tier and bytes per element, for outputs up to some widths.
TABLE: dict[tuple[str, str, int], dict[int, tuple[int, ...]]] = {
    ("convolve", "large", 2): {32: (128, 64, 32, 4, 3), 64: (128, 64, 64, 4, 3), 128: (128, 64, 128, 8, 5)},
    ("convolve", "large", 4): {32: (64, 32, 32, 4, 3), 64: (128, 32, 64, 8, 3), 128: (128, 32, 128, 8, 3)},
    ("convolve", "small", 2): {32: (128, 64, 32, 4, 3), 64: (128, 64, 64, 4, 3), 128: (128, 32, 128, 8, 5)},
    ("convolve", "small", 4): {32: (64, 32, 32, 4, 3), 64: (64, 32, 64, 4, 3)},
    ("weight", "large", 2): {32: (128, 32, 32, 4, 3), 64: (64, 64, 64, 4, 5), 128: (64, 128, 128, 8, 5)},
    ("weight", "large", 4): {32: (64, 32, 32, 4, 3), 64: (32, 64, 64, 4, 3), 128: (32, 64, 128, 8, 3)},
    ("weight", "small", 2): {32: (128, 32, 32, 4, 3), 64: (64, 64, 64, 4, 3), 128: (32, 128, 128, 8, 5)},
    ("weight", "small", 4): {32: (64, 32, 32, 4, 3), 64: (32, 64, 64, 4, 3)},
}


def tiles_for(kernel: str, features: Tensor, inputs: int, outputs: int) -> Tiles:
    row = TABLE[kernel, tiles.tier(device.card(features.device)), features.itemsize]
    widest = Tiles(*row[min((width for width in row if outputs <= width), default=max(row))])
    return widest._replace(inputs=min(widest.inputs, _padded(inputs)), outputs=min(widest.outputs, _padded(outputs)))


def sort_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted keys, and the row of each."""
    return keys.sort(stable=True)


def find_neighbors(keys: Tensor, rows: Tensor, steps: Tensor, sources: Tensor, order: Tensor) -> None:
    """Fills `sources` and `order`."""
    count, slots = len(keys), steps.numel()
    # Among more slots than a word has bits, so few rows are alike that sorting would cost more than it saves.
    patterns = torch.empty_like(order) if 1 < slots <= _WORD.value else None
    found = sources if patterns is None else torch.empty_like(sources)
    device.launch(
        _search, math.ceil(count / _SEARCHED_ROWS), keys.device,
        keys, rows, steps, found, patterns, count, count.bit_length(), SLOTS=slots, ROWS=_SEARCHED_ROWS,
    )  # fmt: skip
    if patterns is not None:
        alike = patterns.argsort(stable=True)
        torch.gather(found, 3, alike.expand_as(found), out=sources)
        rows = rows[alike]
    order.copy_(rows)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, table: NeighborTable, out: Tensor) -> None:
    """Fills `out`."""
    _gathered_product(x.contiguous(), None, weight, None if bias is None else bias.contiguous(), table, out)


def input_gradient(grad: Tensor, weight: Tensor, table: NeighborTable, out: Tensor) -> None:
    """Fills `out`. The table mirrors itself, so this is a convolution too, of each voxel's summed gradients."""
    grad = grad.contiguous()
    merged, (count, width) = torch.empty_like(grad), grad.shape
    block = min(_padded(width), 128)
    rows = _MERGED_VALUES // block
    device.launch(
        _merge_duplicates, math.ceil(count / rows) * math.ceil(width / block), grad.device,
        grad, table.is_first, table.next_duplicate, merged, count, WIDTH=width, ROWS=rows, BLOCK=block,
    )  # fmt: skip
    _gathered_product(grad, merged, weight, None, table, out)


def weight_gradient(x: Tensor, grad: Tensor, table: NeighborTable, out: Tensor) -> None:
    """Fills `out`."""
    count, (outputs, slots, inputs) = len(x), out.shape
    block = tiles_for("weight", x, inputs, outputs)
    programs = slots * math.ceil(inputs / block.inputs) * math.ceil(outputs / block.outputs)
    wanted = _WARPS_PER_PROCESSOR * device.card(x.device).processors // (programs * block.warps)
    affordable = 2 * (x.nbytes + grad.nbytes) // (4 * out.numel())
    splits = max(1, min(wanted, affordable, count // block.rows))
    partials = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    device.launch(
        _weight_gradient, programs * splits, x.device,
        x.contiguous(), grad.contiguous(), table.sources, table.order, partials, count, splits,
        SLOTS=slots, IN=inputs, OUT=outputs, PRECISION=precision(x.dtype), **block.options(),
    )  # fmt: skip
    if splits > 1:
        out.copy_(partials.sum(0))


def _gathered_product(
    x: Tensor, merged: Tensor | None, weight: Tensor, bias: Tensor | None, table: NeighborTable, out: Tensor
) -> None:
    (count, inputs), outputs = x.shape, out.shape[1]
    block = tiles_for("convolve", x, inputs, outputs)
    device.launch(
        _convolve, math.ceil(count / block.rows) * math.ceil(outputs / block.outputs), x.device,
        x, merged, weight.contiguous(), bias, table.sources, table.order, table.is_first, out, count,
        SLOTS=weight.shape[1], IN=inputs, OUT=outputs, PRECISION=precision(x.dtype), **block.options(),
    )  # fmt: skip


def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit(do_not_specialize=["count", "halvings"])
def _search(
    keys: tl.tensor, rows: tl.tensor, steps: tl.tensor, sources: tl.tensor, patterns: tl.tensor,
    count: tl.tensor, halvings: tl.tensor, SLOTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Bisects the keys for a few slots at a time, so that their loads overlap."""
    AT_ONCE: tl.constexpr = 4
    column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    key, pattern = tl.load(keys + column, column < count, 0), tl.full((AT_ONCE, ROWS), 0, tl.int32)
    for first in range(0, SLOTS, AT_ONCE):
        slot = first + tl.arange(0, AT_ONCE)[:, None]
        wanted = key + tl.load(steps + slot, slot < SLOTS, 0)
        smaller = tl.full((AT_ONCE, ROWS), 0, tl.int32)
        for halving in range(halvings):
            probe = tl.minimum(smaller + (1 << (halvings - 1 - halving)), count)
            smaller = tl.where(tl.load(keys + (probe - 1)) < wanted, probe, smaller)
        found = tl.minimum(tl.where(slot == SLOTS // 2, column, smaller), count - 1)
        is_occupied = (tl.load(keys + found) == wanted) & (slot < SLOTS)
        source = tl.load(rows + found, is_occupied, -1).to(tl.int32)
        tl.store(sources + slot.to(tl.int64) * count + column, source, (slot < SLOTS) & (column < count))
        if patterns is not None:
            pattern |= is_occupied.to(tl.int32) << slot
    if patterns is not None:
        tl.store(patterns + column, tl.sum(pattern, 0, keep_dims=True), column < count)


@triton.jit
def _is_row(row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """False for -1, and for anything else in a damaged table that would lead outside the features."""
    return row.to(tl.uint32, bitcast=True) < count.to(tl.uint32)


@triton.jit
def _row_block(
    matrix: tl.tensor, row: tl.tensor, is_wanted: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and mask of BLOCK channels of some rows."""
    channel, mask = first + tl.arange(0, BLOCK)[None, :], is_wanted[:, None]
    if WIDTH // BLOCK * BLOCK != WIDTH:
        mask = mask & (channel < WIDTH)
    return matrix + row[:, None].to(tl.int64) * WIDTH + channel, mask


@triton.jit
def _load_rows(
    matrix: tl.tensor, row: tl.tensor, is_wanted: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    pointers, mask = _row_block(matrix, row, is_wanted, first, WIDTH, BLOCK)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store_rows(
    matrix: tl.tensor, row: tl.tensor, is_wanted: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, block: tl.tensor
) -> None:
    pointers, mask = _row_block(matrix, row, is_wanted, first, WIDTH, block.shape[1])
    tl.store(pointers, narrow(block, matrix.dtype.element_ty), mask)


@triton.jit
def _occupied_lines(sources: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A word with a bit set for each line of a block of the table that holds a neighbour, and how many are set."""
    is_occupied = (tl.max(sources, 1) >= 0).to(tl.int32)
    return tl.sum(is_occupied << tl.arange(0, _WORD)), tl.sum(is_occupied)


@triton.jit
def _lowest_bit(word: tl.tensor) -> tl.tensor:
    """The position of the lowest set bit, read from its exponent as a float. It is 0 if none is set."""
    exponent = (word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF
    return tl.maximum(exponent - 127, 0)


@triton.jit(do_not_specialize=["count"])
def _convolve(
    x: tl.tensor, merged: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    sources: tl.tensor, order: tl.tensor, is_first: tl.tensor, out: tl.tensor, count: tl.tensor,
    SLOTS: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    """With `merged`, x is the gradient of a convolution's output, and the result is that of its input."""
    ACROSS: tl.constexpr = (OUT + BLOCK_OUT - 1) // BLOCK_OUT
    DEEP: tl.constexpr = (IN + BLOCK_IN - 1) // BLOCK_IN
    # The last tiles have the most slots, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // ACROSS
    column, first_out = tile * ROWS + tl.arange(0, ROWS), tl.program_id(0) % ACROSS * BLOCK_OUT
    row = tl.load(order + column, column < count, -1)
    output = first_out + tl.arange(0, BLOCK_OUT)
    if merged is not None:
        # Only the first row of a voxel was read by its neighbours, so the others may read no row but their own.
        readable = tl.where(tl.load(is_first + row, _is_row(row, count), 0) != 0, count, 0)
    acc = tl.full((ROWS, BLOCK_OUT), 0, tl.float32)
    for first_slot in range(0, SLOTS, _WORD):
        lines = first_slot + tl.arange(0, _WORD)[:, None]
        inside = (lines < SLOTS) & (column[None, :] < count)
        word, occupied = _occupied_lines(tl.load(sources + lines.to(tl.int64) * count + column[None, :], inside, -1))
        for step in range(at_least_once(0, occupied * DEEP)):
            slot, first_in = first_slot + _lowest_bit(word), tl.cast(step, tl.int32) % DEEP * BLOCK_IN
            word = tl.where(first_in + BLOCK_IN >= IN, word & (word - 1), word)
            source = tl.load(sources + slot.to(tl.int64) * count + column, column < count, -1)
            if merged is None:
                left = _load_rows(x, source, _is_row(source, count), first_in, IN, BLOCK_IN)
                right = tl.trans(_load_rows(weight, output * SLOTS + slot, output < OUT, first_in, IN, BLOCK_IN))
            else:
                is_centre = slot == SLOTS // 2
                is_wanted = _is_row(source, tl.where(is_centre, count, readable))
                left = _load_rows(tl.where(is_centre, x, merged), source, is_wanted, first_in, IN, BLOCK_IN)
                channel = first_in + tl.arange(0, BLOCK_IN)
                right = _load_rows(
                    weight, channel * SLOTS + (SLOTS - 1 - slot), channel < IN, first_out, OUT, BLOCK_OUT
                )
            acc = product(left, right, acc, PRECISION)
    if bias is not None:
        acc += tl.load(bias + output, output < OUT, 0.0).to(tl.float32)[None, :]
    _store_rows(out, row, _is_row(row, count), first_out, OUT, acc)


@triton.jit(do_not_specialize=["count"])
def _merge_duplicates(
    grad: tl.tensor, is_first: tl.tensor, next_duplicate: tl.tensor, merged: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The first row of each voxel gets the sum of the voxel's rows."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, first = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS), tl.program_id(0) % ACROSS * BLOCK
    acc = tl.full((ROWS, BLOCK), 0, tl.float32)
    source = tl.where(tl.load(is_first + row, row < count, 0) != 0, row, -1)
    while tl.max(source) >= 0:
        acc += _load_rows(grad, source, source >= 0, first, WIDTH, BLOCK).to(tl.float32)
        following = tl.load(next_duplicate + source, source >= 0, -1)
        source = tl.where((following > source) & (following < count), following, -1)
    _store_rows(merged, row, row < count, first, WIDTH, acc)


@triton.jit(do_not_specialize=["count", "splits"])
def _weight_gradient(
    x: tl.tensor, grad: tl.tensor, sources: tl.tensor, order: tl.tensor, partials: tl.tensor,
    count: tl.tensor, splits: tl.tensor,
    SLOTS: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one block of one slot. The splits take the tiles in turn, since occupied ones come in runs."""
    ACROSS: tl.constexpr = (IN + BLOCK_IN - 1) // BLOCK_IN
    BLOCKS: tl.constexpr = ACROSS * ((OUT + BLOCK_OUT - 1) // BLOCK_OUT)
    block, slot = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS % SLOTS
    split, first_in, first_out = (
        tl.program_id(0) // (BLOCKS * SLOTS),
        block % ACROSS * BLOCK_IN,
        block // ACROSS * BLOCK_OUT,
    )
    sources += slot.to(tl.int64) * count
    stride = splits * ROWS
    acc = tl.full((BLOCK_OUT, BLOCK_IN), 0, tl.float32)
    for first in range(split * ROWS, at_least_once(split * ROWS, count), stride * _WORD):
        columns = first + tl.arange(0, _WORD)[:, None] * stride + tl.arange(0, ROWS)[None, :]
        word, occupied = _occupied_lines(tl.load(sources + columns, columns < count, -1))
        for _ in range(at_least_once(0, occupied)):
            column = first + _lowest_bit(word) * stride + tl.arange(0, ROWS)
            word &= word - 1
            source, row = tl.load(sources + column, column < count, -1), tl.load(order + column, column < count, -1)
            is_pair = _is_row(source, count) & _is_row(row, count)
            left = _load_rows(grad, row, is_pair, first_out, OUT, BLOCK_OUT)
            acc = product(tl.trans(left), _load_rows(x, source, is_pair, first_in, IN, BLOCK_IN), acc, PRECISION)
    output = first_out + tl.arange(0, BLOCK_OUT)
    _store_rows(partials, (split * OUT + output) * SLOTS + slot, output < OUT, first_in, IN, acc)
