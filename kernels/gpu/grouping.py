"""Reductions over neighbours. Features are (batch, points, channels), and the index (batch, queries, k)."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu import device

# The interpreter's cost is in its operations and hardly in their size, so it takes many more rows at once.
_GROUP_VALUES = 2**15 if device.INTERPRETED else 2**10
_SPREAD_VALUES = 2**14 if device.INTERPRETED else 2**8
_SPREAD_USES = 8


def neighbor_max(features: Tensor, index: Tensor, out: Tensor, winners: Tensor | None) -> None:
    """Fill `out`, and `winners` with the slot that gave each maximum."""
    _reduce(features, index, None, out, winners)


def neighbor_sum(features: Tensor, index: Tensor, weight: Tensor, out: Tensor) -> None:
    """Fill `out` with the weighted sums."""
    _reduce(features, index, weight.contiguous(), out, None)


def neighbor_spread(grad: Tensor, index: Tensor, winners: Tensor | None, weight: Tensor | None, out: Tensor) -> None:
    """Fill `out`, the gradient of the features, given the winners of a maximum or the weights of a sum.

    Sorting the index lists each point's uses, so a point gathers its gradient in a fixed order, with no atomics.
    """
    batch, points, channels = out.shape
    rows = batch * points
    number = torch.arange(rows + 1, dtype=torch.int32 if rows < 2**31 - 1 else torch.int64, device=out.device)
    sources = index.to(number.dtype) + number[:rows:points, None, None]
    sources, uses = sources.masked_fill_((index < 0) | (index >= points), rows).flatten().sort(stable=True)
    width = _tile_width(channels)
    height = _SPREAD_VALUES // width
    device.launch(
        _spread_kernel, math.ceil(rows / height) * math.ceil(channels / width), out.device,
        grad, winners, None if weight is None else weight.contiguous(), uses, torch.searchsorted(sources, number), out,
        rows, index.shape[1], channels, *grad.stride(),
        K=index.shape[2], ROWS=height, USES=_SPREAD_USES, CHANNELS=width,
    )  # fmt: skip


def _reduce(features: Tensor, index: Tensor, weight: Tensor | None, out: Tensor, winners: Tensor | None) -> None:
    batch, queries, channels = out.shape
    width = _tile_width(channels)
    height = _GROUP_VALUES // width
    device.launch(
        _reduce_kernel, math.ceil(batch * queries / height) * math.ceil(channels / width), out.device,
        features, index, weight, out, winners, batch * queries, queries, features.shape[1], channels, index.shape[2],
        *features.stride(), *index.stride(), ROWS=height, CHANNELS=width,
    )  # fmt: skip


def _tile_width(channels: int) -> int:
    return 16 if channels <= 16 else 32 if channels <= 32 else 64


@triton.jit
def _tile(channels: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, counted over the whole batch, and its channels."""
    across = tl.cdiv(channels, CHANNELS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, (tl.program_id(0) % across).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit(do_not_specialize=["rows", "queries", "points", "k", "index_batch_stride", "index_row_stride"])
def _reduce_kernel(
    features: tl.tensor, index: tl.tensor, weight: tl.tensor, out: tl.tensor, winners: tl.tensor,
    rows: tl.tensor, queries: tl.tensor, points: tl.tensor, channels: tl.tensor, k: tl.tensor,
    batch_stride: tl.tensor, row_stride: tl.tensor, channel_stride: tl.tensor,
    index_batch_stride: tl.tensor, index_row_stride: tl.tensor, index_slot_stride: tl.tensor,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """The maximum over each group, or with `weight` its weighted sum."""
    row, channel = _tile(channels, ROWS, CHANNELS)
    row, channel = row[:, None], channel[None, :]
    features += row // queries * batch_stride + channel * channel_stride
    index += row // queries * index_batch_stride + row % queries * index_row_stride
    result = tl.full((ROWS, CHANNELS), 0, tl.float32)
    winner = tl.full((ROWS, CHANNELS), -1, tl.int32)
    for slot in tl.range(k, loop_unroll_factor=2):
        source = tl.load(index + tl.cast(slot, tl.int64) * index_slot_stride, row < rows, -1).to(tl.int64)
        present = source != -1
        # Raising for an index out of range would make the host wait for the GPU, so such an index reads NaN.
        readable = (source >= 0) & (source < points) & (channel < channels)
        value = tl.load(features + source * row_stride, readable, float("nan")).to(tl.float32)
        if weight is None:
            # A value wins if it is the first, or larger than the maximum so far. Nothing displaces a NaN.
            wins = present & ((winner < 0) | (~(value <= result) & (result == result)))
            result = tl.where(wins, value, result)
            winner = tl.where(wins, slot, winner)
        else:
            result += tl.where(present, value, 0) * tl.load(weight + row * k + slot, row < rows, 0)
    inside = (row < rows) & (channel < channels)
    tl.store(out + row * channels + channel, result, inside)
    if winners is not None:
        tl.store(winners + row * channels + channel, winner, inside)


@triton.jit(do_not_specialize=["rows", "queries"])
def _spread_kernel(
    grad: tl.tensor, winners: tl.tensor, weight: tl.tensor, uses: tl.tensor, use_bounds: tl.tensor, out: tl.tensor,
    rows: tl.tensor, queries: tl.tensor, channels: tl.tensor,
    batch_stride: tl.tensor, row_stride: tl.tensor, channel_stride: tl.tensor,
    K: tl.constexpr, ROWS: tl.constexpr, USES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Row r sums over `uses[use_bounds[r] : use_bounds[r + 1]]`, which are positions in the flattened index."""
    row, channel = _tile(channels, ROWS, CHANNELS)
    begin, end = tl.load(use_bounds + row, row < rows, 0), tl.load(use_bounds + row + 1, row < rows, 0)
    across = channel[None, None, :]
    cloud = tl.load(uses + begin, begin < end, 0)[:, None, None] // K // queries
    grad += cloud * (batch_stride - queries.to(tl.int64) * row_stride) + across * channel_stride
    acc = tl.full((ROWS, USES, CHANNELS), 0, tl.float32)
    for done in range(0, tl.max(end - begin), USES):
        position = begin[:, None, None] + done + tl.arange(0, USES)[None, :, None]
        used = position < end[:, None, None]
        use = tl.load(uses + position, used, 0)
        value = tl.load(grad + use // K * row_stride, used & (across < channels), 0).to(tl.float32)
        if weight is None:
            winner = tl.load(winners + use // K * channels + across, used & (across < channels), 0)
            acc += tl.where(winner.to(tl.int32) == (use % K).to(tl.int32), value, 0)
        else:
            acc += value * tl.load(weight + use, used, 0)
    inside = (row[:, None] < rows) & (channel[None, :] < channels)
    tl.store(out + row[:, None] * channels + channel[None, :], tl.sum(acc, 1), inside)
