"""The products of channel-wise attention, a few points at a time. See `pointattn.ops.channel`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pointattn.fallback import tiles
from pointattn.fallback.tiles import Rows
from pointattn.scores import moments_shape, sum_dtype


def gram(a: Tensor, b: Tensor, power: int, bounds: Tensor | None) -> Tensor:
    dim, moments = a.shape[3], a.new_zeros(moments_shape(a, power, bounds), dtype=sum_dtype(a))
    for rows in _pieces(a, bounds, is_copied=power == 2):
        loaded, sums = [rows.load(x) for x in ((a,) if a is b else (a, b))], rows.per_cloud(moments)
        _multiply(sums[:, :, :dim], loaded[0].mT, loaded[-1], adds=True)
        if power:  # a single tile's sums go to both rows
            totals = [(tile if power == 1 else tile * tile).transpose(1, 2).sum(1) for tile in loaded]
            sums[:, :, dim:].add_(torch.stack(totals, dim=2))
    return moments


def mix(products: Sequence[tuple[Tensor, Tensor, Tensor | None, Tensor | None]], bounds: Tensor | None) -> list[Tensor]:
    """For each (x, matrix, shift, shifted): `x @ matrix + shift * shifted`, where a missing `shifted` is 1."""
    outputs = [x.new_empty(x.shape) for x, *_ in products]
    for rows in _pieces(outputs[0], bounds, is_copied=False):
        for (x, matrix, shift, shifted), out in zip(products, outputs, strict=True):
            target = rows.by_head(out)
            tile = target if out.dtype == matrix.dtype else matrix.new_empty(target.shape)
            _multiply(tile, rows.load(x), rows.per_cloud(matrix), adds=False)
            if shift is not None and shifted is not None:
                tile.addcmul_(rows.by_head(shifted), rows.per_cloud(shift)[:, :, None])
            elif shift is not None:
                tile += rows.per_cloud(shift)[:, :, None]
            if tile is not target:
                target.copy_(tile)
    return outputs


def _multiply(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    """`a @ b` for (clouds, heads, ...) tensors. BLAS takes one batch axis of any stride, where two force a copy."""
    axis = int(out.shape[0] > out.shape[1])
    for target, left, right in zip(out.unbind(axis), a.unbind(axis), b.unbind(axis), strict=True):
        if target.is_contiguous():
            target.baddbmm_(left, right, beta=int(adds))
        else:  # into a strided result, torch multiplies one matrix after another
            (target.add_ if adds else target.copy_)(torch.bmm(left, right))


def _pieces(x: Tensor, bounds: Tensor | None, is_copied: bool) -> Iterator[Rows]:
    # A single head that is neither widened nor copied gains nothing from staying in the cache.
    is_whole = x.shape[2] == 1 and x.itemsize > 2 and not is_copied
    points = x.numel() if is_whole else max(256, tiles.tile_elements(x) // max(1, x.shape[2] * x.shape[3]))
    for (run,) in tiles.equal_clouds((x, bounds)):
        for clouds in run.cut_clouds(points // max(1, run.length)):
            yield from clouds.cut_rows(points)
