"""From a program id to a cloud and its rows, for dense and packed batches alike."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pointattn.scores import count_clouds


def hide(number: int) -> int:
    """A size as an odd number above 1, for `reveal` to read.

    Triton compiles anew when an integer is 1 or a multiple of 16, and inside a tuple it cannot be told not to.
    """
    return 2 * number + 3


@triton.jit
def reveal(hidden: tl.tensor) -> tl.tensor:
    return (hidden >> 1) - 1


class Clouds(NamedTuple):
    """A kernel argument: how the rows of (batch, rows, ...) tensors make up clouds. Build it with `clouds_of`."""

    bounds: Any  # None if dense
    hidden_rows: Any
    hidden_count: Any

    def variant(self) -> tuple[Any, ...]:
        bounds, rows, count = self
        return bounds is None or (bounds.dtype, bounds.data_ptr() % 16 == 0), rows < 2**31, count < 2**31


class Place(NamedTuple):
    """Inside a kernel: one head of one cloud."""

    cloud: Any
    batch: Any  # the index on the batch axis, which is 0 if packed
    start: Any  # the first row, which is 0 if dense
    length: Any
    head: Any


def clouds_of(tensor: Tensor, bounds: Tensor | None) -> Clouds:
    return Clouds(bounds, hide(tensor.shape[1]), hide(count_clouds(tensor, bounds)))


def count_tiles(tensor: Tensor, bounds: Tensor | None, tile: int) -> int:
    """How many slots `find_tile` needs. A pack has at most one idle slot for each cloud, however ragged it is."""
    if bounds is None:
        return tensor.shape[0] * -(-tensor.shape[1] // tile)
    return tensor.shape[1] // tile + bounds.shape[0] - 1


@triton.jit
def place_of(clouds: Clouds, cloud: tl.tensor, head: tl.tensor) -> Place:
    zero = tl.full((), 0, tl.int64)
    if clouds.bounds is None:
        return Place(cloud, zero + cloud, zero, reveal(clouds.hidden_rows), head)
    else:
        start = tl.load(clouds.bounds + cloud)
        return Place(cloud, zero, start, (tl.load(clouds.bounds + cloud + 1) - start).to(tl.int32), head)


@triton.jit
def at_head(place: Place, head: tl.tensor) -> Place:
    return Place(place.cloud, place.batch, place.start, place.length, tl.cast(head, tl.int32))


@triton.jit
def find_tile(clouds: Clouds, slot: tl.tensor, head: tl.tensor, TILE: tl.constexpr) -> tuple[Place, tl.tensor]:
    """A slot's cloud, and its first row within that cloud. For an idle slot that row is past the cloud's end."""
    if clouds.bounds is None:
        tiles = (reveal(clouds.hidden_rows) + (TILE - 1)) // TILE
        return place_of(clouds, slot // tiles, head), slot % tiles * TILE
    else:
        # Cloud c owns the slots from bounds[c] // TILE + c on, so bisection finds it without a table.
        low, high = tl.full((), 0, tl.int32), reveal(clouds.hidden_count)
        while high - low > 1:
            middle = (low + high) >> 1
            is_at_or_after = tl.load(clouds.bounds + middle) // TILE + middle <= slot
            low, high = tl.where(is_at_or_after, middle, low), tl.where(is_at_or_after, high, middle)
        place = place_of(clouds, low, head)
        return place, (slot - low - (place.start // TILE).to(tl.int32)) * TILE


@triton.jit
def split_range(length: tl.tensor, split: tl.tensor, splits: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """One of `splits` runs of whole steps that together cover `length` rows."""
    span = (length + splits * STEP - 1) // (splits * STEP) * STEP
    begin = tl.minimum(split * span, length)
    return begin, tl.minimum(begin + span, length)


@triton.jit
def find_work(
    held: Clouds, streamed: Clouds, heads: tl.tensor, splits: tl.tensor, TILE: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """This program holds one tile of one side, and streams over one split of the other side of the same cloud.

    Returns the held place and first row, the place of the partial results (whose heads count splits x heads), and
    the streamed place with its range.
    """
    program = tl.program_id(0)
    head, split = program % heads, program // heads % splits
    place, first = find_tile(held, program // (heads * splits), head, TILE)
    partial = at_head(place, split * heads + head)
    other = place_of(streamed, place.cloud, head)
    begin, end = split_range(other.length, split, splits, STEP)
    return place, first, partial, other, begin, end
