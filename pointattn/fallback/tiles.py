"""Cutting dense and packed batches into dense tiles of bounded size, and the scores of one such tile."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pointattn.scores import LOG2E, Scores, count_clouds, sum_dtype

# Elements in one tile. The largest hides a GPU's launches.
_LARGEST_TILE, _SMALLEST_TILE = 1 << 24, 1 << 19


class Rows(NamedTuple):
    """The same rows of consecutive, equally long clouds."""

    first_cloud: int
    clouds: int
    length: int  # of each cloud
    packed_at: int | None  # the first cloud's first row, if packed
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        """A (clouds, rows, ...) view."""
        if self.packed_at is None:
            clouds = self.per_cloud(tensor)
        else:
            packed = tensor[0, self.packed_at : self.packed_at + self.clouds * self.length]
            clouds = packed.unflatten(0, (self.clouds, self.length))
        return clouds if self.stop - self.start == self.length else clouds[:, self.start : self.stop]

    def by_head(self, tensor: Tensor) -> Tensor:
        """A (clouds, heads, rows, ...) view."""
        return self.of(tensor).transpose(1, 2)

    def load(self, features: Tensor) -> Tensor:
        """(clouds, heads, rows, dim) in `sum_dtype`. It may be a view, so leave it unchanged."""
        tile = self.by_head(features)
        return tile if tile.itemsize > 2 else tile.float()

    def store_result(self, result: Tensor, residual: Tensor, tile: Tensor) -> None:
        """Writes a (clouds, heads, rows, dim) tile and, where that is kept, what rounding takes from it."""
        rounded = self.by_head(result).copy_(tile)
        if residual.numel():
            self.by_head(residual).copy_(tile - rounded)

    def load_result(self, result: Tensor, residual: Tensor) -> Tensor:
        """The tile that `store_result` was given."""
        return self.load(result) + self.by_head(residual) if residual.numel() else self.load(result)

    def per_cloud(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[0] == self.clouds else tensor[self.first_cloud : self.first_cloud + self.clouds]

    def cut_rows(self, size: int) -> list["Rows"]:
        """Near-equal pieces of at most `size` rows."""
        pieces = math.ceil(self.length / max(size, 1))
        edges = [self.length * piece // pieces for piece in range(pieces + 1)] if pieces else []
        return [self._replace(start=start, stop=stop) for start, stop in itertools.pairwise(edges)]

    def cut_clouds(self, size: int) -> Iterator["Rows"]:
        for skipped in range(0, self.clouds, max(size, 1)):
            yield self._replace(
                first_cloud=self.first_cloud + skipped,
                clouds=min(max(size, 1), self.clouds - skipped),
                packed_at=None if self.packed_at is None else self.packed_at + skipped * self.length,
            )


def equal_clouds(*sides: tuple[Tensor, Tensor | None]) -> Iterator[tuple[Rows, ...]]:
    """Runs of clouds whose lengths agree on every side. A side is a tensor and its bounds."""
    clouds = count_clouds(*sides[0])
    starts = [None if bounds is None else bounds.tolist() for _, bounds in sides]
    lengths = [[x.shape[1]] * clouds if bounds is None else bounds.diff().tolist() for x, bounds in sides]
    first = 0
    for run_lengths, run in itertools.groupby(zip(*lengths, strict=True)):
        count = len(list(run))
        yield tuple(
            Rows(first, count, length, None if start is None else start[first], 0, length)
            for length, start in zip(run_lengths, starts, strict=True)
        )
        first += count


def tile_elements(*inputs: Tensor) -> int:
    """The size of a tile, kept in proportion to the inputs."""
    return min(_LARGEST_TILE, max(_SMALLEST_TILE, sum(tensor.nbytes for tensor in inputs) // 16))


def score_tiles(scores: Scores, v: Tensor, all_keys: bool = False) -> Iterator[tuple[list[Rows], list[Rows]]]:
    """For each group of clouds, its pieces of queries and of keys. With `all_keys` the keys stay in one piece."""
    pairs = max(1, tile_elements(scores.q, scores.k, v) // max(1, scores.q.shape[2]))
    width = max(scores.q.shape[3], v.shape[3])  # rows of features must fit the budget too
    for queries, keys in equal_clouds((scores.q, scores.query_bounds), (scores.k, scores.key_bounds)):
        key_rows = keys.length
        if not all_keys:
            key_rows = min(key_rows, max(math.isqrt(2 * pairs), pairs // max(queries.length, width)))
        query_rows = min(queries.length, max(16, pairs // max(key_rows, width)))
        clouds = pairs // max(1, query_rows * key_rows, max(query_rows, key_rows) * width)
        for some_queries, some_keys in zip(queries.cut_clouds(clouds), keys.cut_clouds(clouds), strict=True):
            yield some_queries.cut_rows(query_rows), some_keys.cut_rows(key_rows)


class Workspace:
    """Named buffers that all tiles of a call reuse, so that the heap does not fragment."""

    def __init__(self, features: Tensor) -> None:
        self._empty = features.new_empty(0, dtype=sum_dtype(features))
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].numel() < size:
            self._buffers[name] = self._empty.new_empty(size)
        return self._buffers[name][:size].view(shape)

    def product(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return torch.matmul(a, b, out=self.take(name, *a.shape[:-1], b.shape[-1]))


def load_gained(rows: Rows, features: Tensor, gain: Tensor | None, factor: float = 1.0) -> Tensor:
    """`rows.load`, times each row's gain and a common factor."""
    tile = rows.load(features)
    if gain is not None:
        return tile * (rows.of(gain) * factor)[:, None, :, None]
    return tile if factor == 1 else tile * factor


def load_queries(scores: Scores, queries: Rows) -> Tensor:
    """The queries, scaled so that their products with the keys are scores in base 2."""
    return load_gained(queries, scores.q, scores.query_gain, scores.scale * LOG2E)


def position_differences(scores: Scores, queries: Rows, keys: Rows, work: Workspace) -> Iterator[Tensor]:
    """`u - t` for each hidden unit, (clouds, queries, keys), in a buffer that the caller may overwrite."""
    assert scores.u is not None and scores.t is not None  # noqa: PT018
    u, t = queries.of(scores.u), keys.of(scores.t).mT.contiguous()
    buffer = work.take("difference", *u.shape[:2], t.shape[2])
    for unit in range(u.shape[2]):
        yield torch.sub(u[:, :, unit, None], t[:, None, unit], out=buffer)


def score_tile(scores: Scores, q: Tensor, k: Tensor, queries: Rows, keys: Rows, work: Workspace) -> Tensor:
    """Scores in base 2, (clouds, heads, queries, keys), from `load_queries` and `load_gained` keys."""
    tile = work.product("scores", q, k.mT)
    if scores.weight is not None:
        # The heads share the bias, so several of them sum its units once.
        bias = tile[:, 0] if tile.shape[1] == 1 else work.take("bias", *tile[:, 0].shape).zero_()
        for difference, weight in zip(position_differences(scores, queries, keys, work), scores.weight, strict=True):
            bias.addcmul_(difference.relu_(), weight, value=LOG2E)
        if tile.shape[1] > 1:
            tile += bias[:, None]
    if scores.key_bias is not None:
        tile += (keys.by_head(scores.key_bias) * LOG2E).contiguous()[:, :, None]
    return tile


def zero_if_infinite(top: Tensor) -> Tensor:
    """A row's largest score, made safe to subtract when all its scores are masked."""
    return top.masked_fill(top == -torch.inf, 0)


def inverse_or_zero(divisor: Tensor) -> Tensor:
    """0 for a sum so small that its inverse could overflow."""
    return divisor.reciprocal().masked_fill_(divisor < torch.finfo(divisor.dtype).tiny, 0)
