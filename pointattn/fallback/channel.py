"""The products of channel-wise attention, a few points at a time. See `pointattn.ops.channel`."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from pointattn.fallback import tiles
from pointattn.fallback.tiles import Rows
from pointattn.scores import count_clouds, sum_dtype


def gram(a: Tensor, b: Tensor, power: int, bounds: Tensor | None) -> Tensor:
    heads, dim = a.shape[2:]
    moments = a.new_zeros(count_clouds(a, bounds), heads, dim + 2 * (power > 0), dim, dtype=sum_dtype(a))
    for rows in _pieces(a, bounds):
        left, right, sums = rows.load(a), rows.load(b), rows.per_cloud(moments)
        sums[:, :, :dim] += left.mT @ right
        if power:
            for row, tile in enumerate((left, right)):
                sums[:, :, dim + row] += (tile if power == 1 else tile * tile).transpose(1, 2).sum(1)
    return moments


def mix(products: Sequence[tuple[Tensor, Tensor, Tensor | None, Tensor | None]], bounds: Tensor | None) -> list[Tensor]:
    """For each (x, matrix, shift, shifted): `x @ matrix + shift * shifted`, where a missing `shifted` is 1."""
    outputs = [x.new_empty(x.shape) for x, *_ in products]
    for rows in _pieces(outputs[0], bounds):
        for (x, matrix, shift, shifted), out in zip(products, outputs, strict=True):
            tile = rows.load(x) @ rows.per_cloud(matrix)
            if shift is not None and shifted is not None:
                tile.addcmul_(rows.load(shifted), rows.per_cloud(shift)[:, :, None])
            elif shift is not None:
                tile += rows.per_cloud(shift)[:, :, None]
            rows.by_head(out).copy_(tile)
    return outputs


def _pieces(x: Tensor, bounds: Tensor | None) -> Iterator[Rows]:
    points = max(256, tiles.tile_elements(x, x, x) // max(1, x.shape[2] * x.shape[3]))
    for (run,) in tiles.equal_clouds((x, bounds)):
        for clouds in run.cut_clouds(points // max(1, run.length)):
            yield from clouds.cut_rows(points)
