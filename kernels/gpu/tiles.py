"""Tile sizes by kernel, shared-memory tier, bytes per element and width. `pointattn.profiling.tune` finds them."""

from typing import NamedTuple

from torch import Tensor

from pointattn.kernels.gpu import device

WIDTHS = (16, 18, 32, 64, 128, 256)  # heads 18 wide fill the tiles of 32, but take four times the loads


class Tiles(NamedTuple):
    """For `gram`, `block_m` is the side of a block of the result. For `mix`, `block_n` is a block's columns."""

    block_m: int  # rows that one program holds; for the one-tile kernels, the most tokens that they take
    block_n: int  # rows that it reads at a time from the other side
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, which lets more programs share a processor

    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


# Each row gives the tiles for heads up to some widths. The large tier is sm_90; the small one must fit 101,376 bytes.
# The engine has variants, which apply only as far as their rows reach: "plain" for scores without any term, and
# "presplit" for float32 that `presplit.py` has cut.
TABLE: dict[tuple[str, str, int], dict[int, tuple[int, ...]]] = {
    ("forward", "large", 2): {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 3)},
    ("forward", "large", 4): {64: (128, 64, 8, 2), 128: (128, 32, 8, 2), 256: (32, 32, 8, 2)},
    ("forward", "small", 2): {64: (128, 64, 8, 3), 128: (128, 32, 8, 3), 256: (64, 16, 4, 2)},
    ("forward", "small", 4): {64: (128, 32, 8, 2), 128: (32, 32, 8, 2), 256: (16, 16, 4, 1)},
    ("forward_plain", "large", 2): {18: (128, 64, 4, 3), 64: (128, 64, 8, 3, 128)},
    ("forward_plain", "small", 2): {16: (128, 64, 4, 3), 18: (128, 32, 4, 3)},
    ("forward_presplit", "large", 4): {64: (64, 64, 4, 2), 128: (128, 32, 8, 2)},
    ("forward_presplit", "small", 4): {64: (128, 32, 8, 2)},
    ("backward_queries", "large", 2): {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 16, 8, 3)},
    ("backward_queries", "large", 4): {
        32: (128, 64, 8, 2),
        64: (128, 32, 8, 2),
        128: (128, 32, 8, 1),
        256: (32, 32, 8, 1),
    },
    ("backward_queries", "small", 2): {
        32: (64, 64, 4, 2),
        64: (64, 32, 4, 3),
        128: (64, 32, 4, 2),
        256: (32, 32, 8, 1),
    },
    ("backward_queries", "small", 4): {64: (64, 32, 4, 2), 128: (32, 32, 8, 1), 256: (16, 16, 4, 1)},
    ("backward_queries_plain", "large", 2): {18: (128, 64, 4, 3), 64: (128, 64, 8, 3, 128)},
    ("backward_queries_plain", "small", 2): {16: (64, 64, 4, 2), 18: (64, 32, 4, 2)},
    ("backward_queries_presplit", "large", 4): {32: (64, 64, 4, 2), 64: (64, 32, 4, 2), 128: (128, 32, 8, 2)},
    ("backward_queries_presplit", "small", 4): {64: (64, 32, 4, 2)},
    ("backward_queries_plain_presplit", "large", 4): {64: (64, 64, 4, 2)},
    ("backward_keys", "large", 2): {64: (64, 64, 4, 3), 128: (128, 32, 8, 3), 256: (32, 32, 8, 1)},
    ("backward_keys", "large", 4): {64: (128, 32, 8, 2), 128: (128, 32, 8, 1), 256: (32, 32, 8, 1)},
    ("backward_keys", "small", 2): {32: (64, 64, 4, 2), 64: (64, 32, 4, 3), 128: (64, 32, 4, 2), 256: (32, 32, 8, 1)},
    ("backward_keys", "small", 4): {64: (64, 32, 4, 2), 128: (32, 32, 8, 1), 256: (16, 16, 4, 1)},
    ("backward_keys_plain", "large", 2): {16: (128, 64, 4, 3), 18: (128, 32, 4, 3), 32: (64, 64, 4, 3, 168)},
    ("backward_keys_presplit", "large", 4): {32: (64, 64, 4, 2), 64: (64, 32, 4, 2), 128: (128, 32, 8, 2)},
    ("backward_keys_presplit", "small", 4): {32: (64, 32, 4, 2)},
    ("backward_keys_plain_presplit", "large", 4): {64: (64, 64, 4, 2)},
    ("pool", "large", 2): {128: (128, 64, 8, 3), 256: (128, 32, 8, 3)},
    ("pool", "large", 4): {64: (128, 64, 8, 2), 128: (128, 32, 8, 2), 256: (32, 32, 8, 2)},
    ("pool", "small", 2): {64: (128, 64, 8, 3), 128: (128, 32, 8, 3), 256: (64, 16, 4, 2)},
    ("pool", "small", 4): {64: (128, 32, 8, 2), 128: (32, 32, 8, 2), 256: (16, 16, 4, 1)},
    ("pool_one_tile", "large", 2): {128: (64, 64, 4, 3), 256: (0, 64, 4, 2)},
    ("pool_one_tile", "large", 4): {64: (64, 64, 4, 2), 256: (0, 64, 4, 2)},
    ("pool_one_tile", "small", 2): {64: (64, 64, 4, 3), 128: (64, 32, 4, 2), 256: (0, 64, 4, 2)},
    ("pool_one_tile", "small", 4): {32: (64, 64, 4, 2), 64: (64, 32, 4, 2), 256: (0, 64, 4, 2)},
    ("pool_backward_one_tile", "large", 2): {64: (64, 64, 4, 3), 256: (0, 64, 4, 2)},
    ("pool_backward_one_tile", "large", 4): {32: (64, 64, 4, 2), 256: (0, 64, 4, 2)},
    ("pool_backward_one_tile", "small", 2): {32: (64, 64, 4, 3), 64: (64, 32, 4, 3), 256: (0, 64, 4, 2)},
    ("pool_backward_one_tile", "small", 4): {32: (64, 32, 4, 2), 256: (0, 64, 4, 2)},
    ("gram", "large", 2): {32: (32, 128, 4, 3), 64: (64, 64, 4, 3), 256: (128, 64, 8, 3)},
    ("gram", "large", 4): {32: (32, 64, 4, 3), 64: (64, 32, 4, 3), 256: (128, 32, 8, 3)},
    ("gram", "small", 2): {32: (32, 128, 4, 3), 64: (64, 64, 4, 3), 256: (128, 32, 8, 3)},
    ("gram", "small", 4): {32: (32, 64, 4, 3), 256: (64, 32, 4, 3)},
    ("mix", "large", 2): {32: (128, 32, 4, 2), 64: (128, 64, 4, 2), 128: (128, 128, 8, 2), 256: (128, 128, 8, 3)},
    ("mix", "large", 4): {32: (128, 32, 4, 2), 64: (64, 64, 4, 2), 256: (64, 64, 4, 3)},
    ("mix", "small", 2): {32: (128, 32, 4, 2), 64: (128, 64, 4, 2), 256: (128, 128, 8, 2)},
    ("mix", "small", 4): {32: (128, 32, 4, 2), 256: (64, 64, 4, 2)},
}


def tier(card: device.Card) -> str:
    return "large" if card.capability == 90 else "small"


def has_tiles(kernel: str, features: Tensor, width: int) -> bool:
    return width <= max(_row(kernel, features), default=0)


def tiles_for(kernel: str, features: Tensor, width: int) -> Tiles:
    return pick(_row(kernel, features), width)


def pick(row: dict[int, tuple[int, ...]], width: int) -> Tiles:
    """The last tiles of a row also serve any wider head, which only the channel kernels take."""
    tiles = Tiles(*row[min((widest for widest in row if width <= widest), default=max(row))])
    return tiles._replace(registers=None) if width % 8 else tiles  # narrow loads would spill under a cap


def _row(kernel: str, features: Tensor) -> dict[int, tuple[int, ...]]:
    return TABLE.get((kernel, tier(device.card(features.device)), features.itemsize), {})
