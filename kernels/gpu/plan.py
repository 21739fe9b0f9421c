"""How one launch covers the scores: its tiles, its splits and its number of programs."""

from typing import Any, NamedTuple

from torch import Tensor

from pointattn.kernels.gpu import device
from pointattn.kernels.gpu.merge import count_splits
from pointattn.kernels.gpu.presplit import presplit
from pointattn.kernels.gpu.products import precision
from pointattn.kernels.gpu.segments import count_tiles
from pointattn.kernels.gpu.tiles import Tiles, has_tiles, tiles_for
from pointattn.kernels.gpu.views import view
from pointattn.scores import Scores, count_clouds

# Presplitting reads and writes the streamed side once more, which pays only if this many rows of a cloud use it.
_PRESPLIT_MIN_ROWS = 512


class Plan(NamedTuple):
    """Each program holds a tile of one side of the scores, and streams over one split of the other."""

    scores: Scores
    tiles: Tiles
    programs: int
    splits: int
    presplits: bool = False

    def stream(self, features: Tensor, partner: Tensor) -> tuple[Any, Any]:
        """The two streamed tensors as arguments for `presplit.load_streamed`."""
        return presplit(features, partner) if self.presplits else (view(features), view(partner))

    def launch(self, kernel: Any, *arguments: Any) -> None:
        """Launches a kernel whose parameters end in `scale, heads, splits, BLOCK_M, BLOCK_N, PRECISION`."""
        q, tiles = self.scores.q, self.tiles
        common = self.scores.scale, q.shape[2], self.splits, tiles.block_m, tiles.block_n, precision(q.dtype)
        device.launch(kernel, self.programs, q.device, *arguments, *common, **tiles.options())


def plan_for(kernel: str, scores: Scores, v: Tensor, holds_keys: bool = False, may_split: bool = True) -> Plan:
    return _plan(tiles_for(kernel, v, _width(scores, v)), scores, holds_keys, may_split)


def plan_engine(
    kernel: str, scores: Scores, v: Tensor, streamed: tuple[Tensor, Tensor], holds_keys: bool = False
) -> Plan:
    """A plan for a pass of the attention engine, in the variant that suits its scores."""
    is_plain, width = len(scores.row_terms()) == 2, _width(scores, v)
    variants = ("_plain", "") if is_plain else ("",)
    if _presplitting_pays(scores, v, streamed, holds_keys):
        variants = (*(f"{variant}_presplit" for variant in variants), "")
    name = next((kernel + variant for variant in variants if has_tiles(kernel + variant, v, width)), kernel)
    return plan_for(name, scores, v, holds_keys)._replace(presplits=name.endswith("presplit"))


def _presplitting_pays(scores: Scores, v: Tensor, streamed: tuple[Tensor, Tensor], holds_keys: bool) -> bool:
    held, bounds = (scores.k, scores.key_bounds) if holds_keys else (scores.q, scores.query_bounds)
    return (
        precision(v.dtype) == "tf32x3"
        and held.shape[0] * held.shape[1] >= _PRESPLIT_MIN_ROWS * count_clouds(held, bounds)
        and _has_room_for_halves(scores, v, streamed)
    )


def _has_room_for_halves(scores: Scores, v: Tensor, streamed: tuple[Tensor, Tensor]) -> bool:
    """Whether scratch memory stays within twice the inputs."""
    q, k = scores.q.numel(), scores.k.numel()
    # A gain marks the points of a weighted cross-attention. Its tokens and their gradient take scratch memory too.
    if (scores.key_gain is not None and 2 * q > k) or (scores.query_gain is not None and 2 * k > q):
        return False
    return streamed[0].numel() + streamed[1].numel() <= q + k + v.numel()  # false for a wide output over few keys


def _width(scores: Scores, v: Tensor) -> int:
    return max(scores.q.shape[3], v.shape[3])


def plan_one_tile(kernel: str, scores: Scores, v: Tensor) -> Plan | None:
    """A plan that holds all keys of a cloud in one tile, if they fit."""
    tiles, keys = tiles_for(kernel, v, _width(scores, v)), scores.k.shape[1]
    if scores.key_bounds is not None or not 0 < keys <= tiles.block_m:
        return None
    return _plan(tiles._replace(block_m=max(16, 1 << (keys - 1).bit_length())), scores, holds_keys=True, may_split=True)


def _plan(tiles: Tiles, scores: Scores, holds_keys: bool, may_split: bool) -> Plan:
    queries, keys = (scores.q, scores.query_bounds), (scores.k, scores.key_bounds)
    (held, bounds), streamed = (keys, queries) if holds_keys else (queries, keys)
    programs = count_tiles(held, bounds, tiles.block_m) * held.shape[2]
    splits = count_splits(programs, tiles.warps, held.shape[0] * held.shape[1], *streamed) if may_split else 1
    return Plan(scores, tiles, programs * splits, splits)
