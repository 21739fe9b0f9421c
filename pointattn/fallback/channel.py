"""The products of channel-wise attention, a few points at a time. See `pointattn.ops.channel`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pointattn.fallback import tiles
from pointattn.fallback.tiles import Rows
from pointattn.interfaces import Mix


def gram(a: Tensor, b: Tensor, power: int, bounds: Tensor | None, moments: Tensor) -> None:
    dim = a.shape[3]
    moments.zero_()
    for rows in _pieces(a, bounds):
        left, right, sums = rows.load(a), rows.load(b), rows.per_cloud(moments)
        sums[:, :, :dim] += left.mT @ right
        if power:
            sums[:, :, dim:] += torch.stack([tile.pow(power).sum(2) for tile in (left, right)], dim=2)


def mix(products: Sequence[Mix], bounds: Tensor | None) -> None:
    for x, matrix, shift, shifted, out in products:
        for rows in _pieces(x, bounds):
            tile = rows.load(x) @ rows.per_cloud(matrix)
            if shift is not None:
                tile += rows.per_cloud(shift)[:, :, None] * (1 if shifted is None else rows.by_head(shifted))
            rows.by_head(out).copy_(tile)


def _pieces(x: Tensor, bounds: Tensor | None) -> Iterator[Rows]:
    points = max(256, tiles.tile_elements(x) // max(1, x.shape[2] * x.shape[3]))
    for (run,) in tiles.equal_clouds((x, bounds)):
        for clouds in run.cut_clouds(points // max(1, run.length)):
            yield from clouds.cut_rows(points)
