"""Splitting a long stream of rows over several programs, and merging their partial results in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu import device
from pointattn.kernels.gpu.products import added, scaled
from pointattn.kernels.gpu.score_tile import MASKED, inverse_or_zero, log_sum_exp, safe_shift
from pointattn.kernels.gpu.segments import Clouds, at_head, clouds_of, count_tiles, find_tile
from pointattn.kernels.gpu.views import (
    Column,
    View,
    load_column,
    load_tile,
    store_column,
    store_with_residual,
    view,
    zero_tile,
)
from pointattn.scores import count_clouds

# A launch with fewer warps for each processor than the first number is split until it has about the second.
_ENOUGH_WARPS, _FULL_WARPS = 6, 16
_RAGGEDNESS = 8  # how many times more programs a pack is given
_MAX_SPLITS = 256  # the merge walks them one by one
# A split streams at least this many rows, to repay its start, and this many times the rows that it holds, so that
# the partial results stay smaller than the inputs.
_MIN_SPAN, _MIN_ASPECT = 256, 2
_ROWS = 8


def count_splits(programs: int, warps: int, held_rows: int, streamed: Tensor, bounds: Tensor | None) -> int:
    """Into how many parts to cut each cloud of `streamed` so that the card is full. Rows count over all clouds."""
    processors, clouds = device.card(streamed.device).processors, count_clouds(streamed, bounds)
    # In a pack, the few programs of one long cloud may have most of the work.
    room = processors * (_RAGGEDNESS if bounds is not None and clouds > 1 else 1)
    if not 0 < programs * warps < _ENOUGH_WARPS * room:
        return 1
    # Rounded down to a power of two, so that nearby sizes agree on whether to split.
    rows = 1 << (streamed.shape[0] * streamed.shape[1]).bit_length() >> 1
    worthwhile = rows // max(_MIN_SPAN * clouds, _MIN_ASPECT * held_rows)
    return max(1, min(_FULL_WARPS * room // (programs * warps), worthwhile, _MAX_SPLITS))


def empty_partials(result: Tensor, splits: int) -> Tensor:
    """float32 like (batch, rows, heads, ...), with splits x heads in place of heads."""
    batch, rows, heads, *width = result.shape
    return result.new_empty((batch, rows, splits * heads, *width), dtype=torch.float32)


def merge(
    partials: Tensor,
    out: Tensor,
    row_sums: Tensor | None = None,
    row_maxes: Tensor | None = None,
    statistics: tuple[Tensor, ...] = (),
    out_residual: Tensor | None = None,
    eps: float = 0.0,
    least_divisor: float = 0.0,
) -> None:
    """Sums partial results into `out`.

    With `row_sums` it divides by their sum, plus `eps` and at least `least_divisor`, and writes that sum to
    `statistics`. With `row_maxes` as well, the partials are pieces of a softmax and the statistics its `log_sum_exp`.
    """
    heads = out.shape[2]
    arguments = (
        view(partials),
        view(row_sums),
        view(row_maxes),
        view(out),
        view(out_residual),
        tuple(map(view, statistics)),
    )
    sizes = clouds_of(out, None), heads, partials.shape[2] // heads
    programs = count_tiles(out, None, _ROWS) * heads
    device.launch(_merge, programs, out.device, *arguments, *sizes, eps, least_divisor, _ROWS, num_warps=2)


@triton.jit(do_not_specialize=["heads", "splits"])
def _merge(
    partials: View,
    row_sums: Column,
    row_maxes: Column,
    out: View,
    out_residual: View,
    statistics: tl.tuple,
    clouds: Clouds,
    heads: tl.tensor,
    splits: tl.tensor,
    eps: tl.tensor,
    least_divisor: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    segment, first = find_tile(clouds, tl.program_id(0) // heads, tl.program_id(0) % heads, ROWS)
    acc, row_max, row_sum = zero_tile(out, ROWS), tl.full((ROWS,), MASKED, tl.float32), tl.full((ROWS,), 0, tl.float32)
    # Unrolling keeps several loads in flight.
    for split in tl.range(splits, loop_unroll_factor=8):
        part = at_head(segment, split * heads + segment.head)
        tile, weight = load_tile(partials, part, first, ROWS), tl.full((ROWS,), 1, tl.float32)
        if row_maxes is not None:
            part_max = load_column(row_maxes, part, first, ROWS, 0.0)
            new_max = tl.maximum(row_max, part_max)
            decay, weight = tl.exp2(row_max - safe_shift(new_max)), tl.exp2(part_max - safe_shift(new_max))
            acc, row_sum, row_max = scaled(acc, decay[:, None]), row_sum * decay, new_max
        if row_sums is not None:
            row_sum += weight * load_column(row_sums, part, first, ROWS, 0.0)
        acc = added(acc, scaled(tile, weight[:, None]))
    if row_sums is not None:
        acc = scaled(acc, inverse_or_zero(tl.where(row_sum < least_divisor, least_divisor, row_sum + eps))[:, None])
        if row_maxes is None:
            store_column(statistics[0], segment, first, row_sum)
        else:
            lse, lse_residual = log_sum_exp(row_max, row_sum)
            store_column(statistics[0], segment, first, lse)
            store_column(statistics[1], segment, first, lse_residual)
    store_with_residual(out, out_residual, segment, first, acc)
