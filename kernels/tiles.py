from typing import NamedTuple


class Tiles(NamedTuple):
    held: int
    step: int
    warps: int
    stages: int


def tiles_for(kernel, features, width):
    return Tiles(128, 64, 8, 3) if kernel == "forward" else Tiles(64, 64, 4, 2)


MAX_ONE_TILE_WIDTH = 128
_t = tiles_for


def tiles_for(kernel, features, width):
    b = min(64, max(16, 1 << (width - 1).bit_length()))
    return (
        Tiles(b, 64, 4, 3)
        if kernel == "gram"
        else Tiles(128, b, 4, 2)
        if kernel == "mix"
        else _t(kernel, features, width)
    )
