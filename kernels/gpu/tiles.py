"""Tile sizes by kernel, shared-memory tier, bytes per element and width. `pointattn.profiling.tune` finds them."""

from typing import NamedTuple

from torch import Tensor

from pointattn.kernels.gpu import device

WIDTHS = (32, 64, 128, 256)


class Tiles(NamedTuple):
    """For `gram`, `block_m` is the side of a block of the result. For `mix`, `block_n` is a block's columns."""

    block_m: int  # rows that one program keeps; for the one-tile kernels, the most tokens that they take
    block_n: int  # rows that it reads at a time from the other side
    warps: int
    stages: int


# One entry for each of WIDTHS. The large tier is sm_90; the small one must fit 101,376 bytes.
TABLE: dict[tuple[str, str, int], list[tuple[int, int, int, int]]] = {
    ("forward", "large", 2): [(128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)],
    ("forward", "large", 4): [(128, 64, 8, 2), (128, 64, 8, 2), (128, 32, 8, 2), (64, 16, 4, 2)],
    ("forward", "small", 2): [(128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 16, 4, 2)],
    ("forward", "small", 4): [(128, 32, 8, 2), (128, 32, 8, 2), (32, 32, 8, 2), (16, 16, 4, 1)],
    ("backward_queries", "large", 2): [(128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3), (128, 16, 8, 3)],
    ("backward_queries", "large", 4): [(128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 1), (64, 16, 4, 1)],
    ("backward_queries", "small", 2): [(64, 64, 4, 2), (64, 32, 4, 3), (64, 32, 4, 2), (32, 32, 8, 1)],
    ("backward_queries", "small", 4): [(64, 32, 4, 2), (64, 32, 4, 2), (32, 32, 8, 1), (16, 16, 4, 1)],
    ("backward_keys", "large", 2): [(128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 4, 2)],
    ("backward_keys", "large", 4): [(128, 32, 8, 2), (128, 32, 8, 2), (128, 32, 8, 1), (32, 32, 8, 1)],
    ("backward_keys", "small", 2): [(64, 64, 4, 2), (64, 32, 4, 3), (64, 32, 4, 2), (32, 32, 8, 1)],
    ("backward_keys", "small", 4): [(64, 32, 4, 2), (64, 32, 4, 2), (32, 32, 8, 1), (16, 16, 4, 1)],
    ("pool", "large", 2): [(128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)],
    ("pool", "large", 4): [(128, 64, 8, 2), (128, 64, 8, 2), (128, 32, 8, 2), (32, 32, 8, 2)],
    ("pool", "small", 2): [(128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (64, 16, 4, 2)],
    ("pool", "small", 4): [(128, 32, 8, 2), (128, 32, 8, 2), (32, 32, 8, 2), (16, 16, 4, 1)],
    ("pool_one_tile", "large", 2): [(64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3), (0, 64, 4, 2)],
    ("pool_one_tile", "large", 4): [(64, 64, 4, 2), (64, 64, 4, 2), (0, 64, 4, 2), (0, 64, 4, 2)],
    ("pool_one_tile", "small", 2): [(64, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 2), (0, 64, 4, 2)],
    ("pool_one_tile", "small", 4): [(64, 64, 4, 2), (64, 32, 4, 2), (0, 64, 4, 2), (0, 64, 4, 2)],
    ("pool_backward_one_tile", "large", 2): [(64, 64, 4, 3), (64, 64, 4, 3), (0, 64, 4, 2), (0, 64, 4, 2)],
    ("pool_backward_one_tile", "large", 4): [(64, 64, 4, 2), (0, 64, 4, 2), (0, 64, 4, 2), (0, 64, 4, 2)],
    ("pool_backward_one_tile", "small", 2): [(64, 64, 4, 3), (64, 32, 4, 3), (0, 64, 4, 2), (0, 64, 4, 2)],
    ("pool_backward_one_tile", "small", 4): [(64, 32, 4, 2), (0, 64, 4, 2), (0, 64, 4, 2), (0, 64, 4, 2)],
    ("gram", "large", 2): [(32, 128, 4, 3), (64, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 3)],
    ("gram", "large", 4): [(32, 64, 4, 3), (64, 32, 4, 3), (128, 32, 8, 3), (128, 32, 8, 3)],
    ("gram", "small", 2): [(32, 128, 4, 3), (64, 64, 4, 3), (128, 32, 8, 3), (128, 32, 8, 3)],
    ("gram", "small", 4): [(32, 64, 4, 3), (64, 32, 4, 3), (64, 32, 4, 3), (64, 32, 4, 3)],
    ("mix", "large", 2): [(128, 32, 4, 2), (128, 64, 4, 2), (128, 128, 8, 2), (128, 128, 8, 3)],
    ("mix", "large", 4): [(128, 32, 4, 2), (64, 64, 4, 2), (64, 64, 4, 3), (64, 64, 4, 3)],
    ("mix", "small", 2): [(128, 32, 4, 2), (128, 64, 4, 2), (128, 128, 8, 2), (128, 128, 8, 2)],
    ("mix", "small", 4): [(128, 32, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2)],
}


def tier(card: device.Card) -> str:
    return "large" if card.shared_bytes > 200_000 else "small"


def tiles_for(kernel: str, features: Tensor, width: int) -> Tiles:
    column = min(max((width - 1).bit_length() - 5, 0), len(WIDTHS) - 1)
    return Tiles._make(TABLE[kernel, tier(device.card(features.device)), features.itemsize][column])
