"""From a program id to a cloud and its rows, for dense and packed batches alike."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pointattn.kernels.gpu.triton_internals import tensor_variant
from pointattn.scores import count_clouds


def encode(number: int) -> int:
    """Turns a size or a stride into an odd number above 1, which a kernel turns back with `decode`.

    Triton compiles anew when an integer is 1 or a multiple of 16, and inside a tuple it cannot be told not to.
    """
    return 2 * number + 3


@triton.jit
def decode(encoded: tl.tensor) -> tl.tensor:
    return (encoded >> 1) - 1


class Clouds(NamedTuple):
    """A kernel argument: how the rows of (batch, rows, ...) tensors make up clouds. Build it with `clouds_of`."""

    bounds: Any  # None if dense
    encoded_rows: Any
    encoded_count: Any

    def variant(self) -> tuple[Any, ...]:
        bounds, rows, count = self
        return bounds is None or tensor_variant(bounds), rows < 2**31, count < 2**31


class Segment(NamedTuple):
    """Inside a kernel: one head of one cloud."""

    cloud: Any
    batch: Any  # the index on the batch axis, which is 0 if packed
    start: Any  # the first row, which is 0 if dense
    length: Any
    head: Any


def clouds_of(tensor: Tensor, bounds: Tensor | None) -> Clouds:
    return Clouds(bounds, encode(tensor.shape[1]), encode(count_clouds(tensor, bounds)))


def count_tiles(tensor: Tensor, bounds: Tensor | None, tile: int) -> int:
    """How many slots `find_tile` needs. A pack has at most one idle slot for each cloud, however ragged it is."""
    if bounds is None:
        return tensor.shape[0] * -(-tensor.shape[1] // tile)
    return tensor.shape[1] // tile + bounds.shape[0] - 1


@triton.jit
def segment_of(clouds: Clouds, cloud: tl.tensor, head: tl.tensor) -> Segment:
    zero = tl.full((), 0, tl.int64)
    if clouds.bounds is None:
        return Segment(cloud, zero + cloud, zero, decode(clouds.encoded_rows), head)
    else:
        start = tl.load(clouds.bounds + cloud)
        return Segment(cloud, zero, start, (tl.load(clouds.bounds + cloud + 1) - start).to(tl.int32), head)


@triton.jit
def at_head(segment: Segment, head: tl.tensor) -> Segment:
    return Segment(segment.cloud, segment.batch, segment.start, segment.length, tl.cast(head, tl.int32))


@triton.jit
def emptied_if(segment: Segment, condition: tl.tensor) -> Segment:
    """Every load from an emptied segment gives its padding."""
    start, length = tl.where(condition, 0, segment.start), tl.where(condition, 0, segment.length)
    return Segment(segment.cloud, segment.batch, start, length, segment.head)


@triton.jit
def find_tile(clouds: Clouds, slot: tl.tensor, head: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[Segment, tl.tensor]:
    """A slot's cloud, and its first row within that cloud. For an idle slot that row is past the cloud's end."""
    if clouds.bounds is None:
        tiles = (decode(clouds.encoded_rows) + (BLOCK_M - 1)) // BLOCK_M
        return segment_of(clouds, slot // tiles, head), slot % tiles * BLOCK_M
    else:
        # Cloud c owns the slots from bounds[c] // TILE + c on, so bisection finds it without a table.
        low, high = tl.full((), 0, tl.int32), decode(clouds.encoded_count)
        while high - low > 1:
            middle = (low + high) >> 1
            is_at_or_after = tl.load(clouds.bounds + middle) // BLOCK_M + middle <= slot
            low, high = tl.where(is_at_or_after, middle, low), tl.where(is_at_or_after, high, middle)
        segment = segment_of(clouds, low, head)
        return segment, (slot - low - (segment.start // BLOCK_M).to(tl.int32)) * BLOCK_M


@triton.jit
def split_range(length: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """One of `splits` runs of whole tiles that together cover `length` rows."""
    span = (length + splits * BLOCK_N - 1) // (splits * BLOCK_N) * BLOCK_N
    begin = tl.minimum(split * span, length)
    return begin, tl.minimum(begin + span, length)


@triton.jit
def at_least_once(begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The end for a loop over a `split_range`. An empty range then takes one pass, in which every row is masked.

    If a path around a loop of products sets their sums to 0, ptxas waits after every tensor-core instruction on sm_90.
    """
    end = tl.maximum(end, begin + 1)
    tl.assume(begin < end)
    return end


@triton.jit
def find_work(
    held: Clouds, streamed: Clouds, heads: tl.tensor, splits: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """This program holds one tile of one side, and streams over one split of the other side of the same cloud.

    Returns the held segment and the tile's first row in it, the segment to which the results go (partial results
    have splits x heads in place of heads), and the streamed segment with the range of its rows.
    """
    program = tl.program_id(0)
    head, split = program % heads, program // heads % splits
    segment, first = find_tile(held, program // (heads * splits), head, BLOCK_M)
    partial = at_head(segment, split * heads + head)
    streamed_segment = segment_of(streamed, segment.cloud, head)
    begin, end = split_range(streamed_segment.length, split, splits, BLOCK_N)
    return segment, first, partial, streamed_segment, begin, end
