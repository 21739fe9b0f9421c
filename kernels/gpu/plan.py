"""How one launch covers the scores: its tiles, its splits and its number of programs."""

from typing import Any, NamedTuple

from torch import Tensor

from pointattn.kernels.gpu import device
from pointattn.kernels.gpu.clouds import count_tiles
from pointattn.kernels.gpu.merge import count_splits
from pointattn.kernels.gpu.products import precision
from pointattn.kernels.gpu.tiles import Tiles, tiles_for
from pointattn.scores import Scores


class Plan(NamedTuple):
    """Each program holds a tile of one side of the scores, and streams over one split of the other."""

    scores: Scores
    tiles: Tiles
    programs: int
    splits: int

    def launch(self, kernel: Any, *arguments: Any) -> None:
        """Launches a kernel whose parameters end in `scale, heads, splits, BLOCK_M, BLOCK_N, PRECISION`."""
        q, (block_m, block_n, warps, stages) = self.scores.q, self.tiles
        common = self.scores.scale, q.shape[2], self.splits, block_m, block_n, precision(q.dtype)
        device.launch(kernel, self.programs, q.device, *arguments, *common, num_warps=warps, num_stages=stages)


def plan_for(kernel: str, scores: Scores, v: Tensor, holds_keys: bool = False, may_split: bool = True) -> Plan:
    return _plan(tiles_for(kernel, v, max(scores.q.shape[3], v.shape[3])), scores, holds_keys, may_split)


def plan_one_tile(kernel: str, scores: Scores, v: Tensor) -> Plan | None:
    """A plan that holds all keys of a cloud in one tile, if they fit."""
    width, keys = max(scores.q.shape[3], v.shape[3]), scores.k.shape[1]
    tiles = tiles_for(kernel, v, width)
    if scores.key_bounds is not None or not 0 < keys <= tiles.block_m:
        return None
    return _plan(tiles._replace(block_m=max(16, 1 << (keys - 1).bit_length())), scores, holds_keys=True, may_split=True)


def _plan(tiles: Tiles, scores: Scores, holds_keys: bool, may_split: bool) -> Plan:
    queries, keys = (scores.q, scores.query_bounds), (scores.k, scores.key_bounds)
    (held, bounds), streamed = (keys, queries) if holds_keys else (queries, keys)
    programs = count_tiles(held, bounds, tiles.block_m) * held.shape[2]
    splits = count_splits(programs, tiles.warps, held.shape[0] * held.shape[1], *streamed) if may_split else 1
    return Plan(scores, tiles, programs * splits, splits)
