"""Keeping the lowest keys of each query, in registers. Keys are integers, in tiles of (slots, queries).

Triton's own sort would do on a GPU, but its interpreter takes the keys one at a time.
"""

import triton
import triton.language as tl


@triton.jit
def slot_ranks(BITS: tl.constexpr) -> tl.tensor:
    """(2^BITS, 1): which key each slot holds, from the lowest, once sorted.

    It is the slot's number with the bits reversed. A sorting network mostly exchanges close ranks, and this puts
    them in one thread, since a tile's first slots are what Triton deals to different threads.
    """
    slot = tl.arange(0, 1 << BITS)[:, None]
    rank = slot * 0
    for bit in tl.static_range(BITS):
        rank |= ((slot >> bit) & 1) << (BITS - 1 - bit)
    return rank


@triton.jit
def merge_tile(best: tl.tensor, keys: tl.tensor, rank: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The lower half of sorted `best` and as many unsorted `keys`, sorted: a bitonic network."""
    for stage in tl.static_range(1, BITS + 1):
        keys = _sort_bitonic(keys, rank, ~(rank >> stage), stage)
    return _sort_bitonic(tl.minimum(best, keys), rank, 0, BITS)


@triton.jit
def merge_one(best: tl.tensor, key: tl.tensor, rank: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Sorted `best` with one more key for each query, less its highest."""
    return _sort_bitonic(tl.where(rank == (1 << BITS) - 1, tl.minimum(best, key), best), rank, 0, BITS)


@triton.jit
def _sort_bitonic(keys: tl.tensor, rank: tl.tensor, falling: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Sorts each run of 2^BITS ranks that rises and then falls. The lowest bit of `falling` gives its direction."""
    for bit in tl.static_range(BITS - 1, -1, -1):
        pairs = tl.reshape(keys, (1 << bit, 2, keys.numel >> (bit + 1)))
        partner = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, keys.shape)
        if bit < 3:  # one thread holds both, and this way they share a comparison
            swaps = tl.where((rank >> bit) & 1 != 0, partner > keys, keys > partner) != (falling & 1 != 0)
        else:
            swaps = (partner > keys) == (((rank >> bit) ^ falling) & 1 != 0)
        keys = tl.where(swaps, partner, keys)
    return keys
