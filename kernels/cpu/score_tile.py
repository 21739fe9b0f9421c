"""The scores of one tile, in base 2, and their softmax. Every attention and pooling kernel gets them here.

A tile has a row for each key, and its queries along the lanes, so that a softmax crosses no lanes.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.exponentials import exp2
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import Block, at_head
from pointattn.kernels.cpu.launch import Worker
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import product
from pointattn.kernels.cpu.records import elements, is_given, size, stride
from pointattn.kernels.cpu.tiles import (
    column_of,
    fill,
    floats,
    load_column,
    load_lanes,
    load_rows,
    row_width,
    rows_to_lanes,
    scale_rows,
)
from pointattn.kernels.cpu.vectors import LANES, Vector, fma, full, load, maximum, padded, store, where
from pointattn.scores import LOG2E, Scores

TILE = 64  # keys and queries: 16 kB of scores, which stay in the L1 cache
MASKED = -np.inf


class Queries(NamedTuple):
    """Queries in scratch, with their gain applied."""

    rows: Pointer
    channels: Pointer  # the rows, transposed
    position: Pointer  # one hidden unit after another
    stride: int  # from one channel or hidden unit to the next


class Keys(NamedTuple):
    """Keys in scratch, with their gain applied."""

    rows: Pointer
    bias: Pointer  # in base 2
    position: Pointer  # one key after another


def with_adjacent_channels(scores: Scores) -> Scores:
    q, k = adjacent(scores.q), adjacent(scores.k)
    return scores if q is scores.q and k is scores.k else scores._replace(q=q, k=k)


def count_cycles(scores: Scores, v: Tensor, products: int) -> int:
    """A guess at the work of a pass that forms so many products."""
    batch, queries, heads, dim = scores.q.shape
    keys = scores.k.shape[1] // (1 if scores.key_bounds is None else len(scores.key_bounds) - 1)
    return batch * queries * heads * (keys + LANES) * (dim + v.shape[3] + LANES) * products // 64


@inline
def hidden_units(scores: Scores) -> int:
    return size(scores.weight, 0)


@inline
def take_queries(worker: Worker, scores: Scores, capacity: int) -> Queries:
    width, spacing = row_width(scores.q), capacity + LANES  # an odd number of cache lines spreads over all their sets
    rows, channels = floats(worker, capacity * width), floats(worker, width * spacing)
    return Queries(rows, channels, floats(worker, hidden_units(scores) * spacing), spacing)


@inline
def take_keys(worker: Worker, scores: Scores, capacity: int) -> Keys:
    rows, bias = floats(worker, capacity * row_width(scores.k)), floats(worker, padded(capacity))
    return Keys(rows, bias, floats(worker, capacity * hidden_units(scores)))


@inline
def apply_gain(rows: Pointer, width: int, gain: Tensor | None, block: Block) -> None:
    if is_given(gain):
        scale_rows(rows, width, block.rows, column_of(gain, at_head(block, 0)), stride(gain, 1))


@jit
def load_queries(queries: Queries, scores: Scores, block: Block) -> None:
    load_rows(queries.rows, scores.q, block)
    apply_gain(queries.rows, row_width(scores.q), scores.query_gain, block)
    rows_to_lanes(queries.channels, queries.stride, queries.rows, row_width(scores.q), block.rows)
    for unit in range(hidden_units(scores)):
        load_lanes(queries.position + unit * queries.stride, scores.u, at_head(block, unit), 0.0)


@jit
def load_keys(keys: Keys, scores: Scores, block: Block) -> None:
    load_rows(keys.rows, scores.k, block)
    apply_gain(keys.rows, row_width(scores.k), scores.key_gain, block)
    if is_given(scores.key_bias):
        load_column(keys.bias, 1, scores.key_bias, block, LOG2E)
    else:
        fill(keys.bias, 0, 1, block.rows, 0.0)
    for unit in range(hidden_units(scores)):
        load_column(keys.position + unit, hidden_units(scores), scores.t, at_head(block, unit), 1.0)


@jit
def score_tile(
    tile: Pointer, scores: Scores, queries: Queries, first_query: int, lanes: int, keys: Keys, first_key: int, rows: int
) -> None:
    """The scores of `rows` keys and `lanes` queries, counted from the first of each in scratch."""
    width, hidden = row_width(scores.k), hidden_units(scores)
    features, channels = keys.rows + first_key * width, queries.channels + first_query
    product(tile, TILE, features, width, 1, channels, queries.stride, rows, lanes, size(scores.k, 3), False)
    gain = scores.scale * np.float32(LOG2E)
    for lane in range(0, lanes, LANES):
        for row in range(rows):
            at = row * TILE + lane
            store(tile, at, fma(load(tile, at), gain, keys.bias[first_key + row]))
        for unit in range(hidden):
            weight = elements(scores.weight, np.float32)[unit * stride(scores.weight, 0)] * np.float32(LOG2E)
            u, t = load(queries.position, unit * queries.stride + first_query + lane), keys.position + unit
            for row in range(rows):
                at = row * TILE + lane
                store(tile, at, fma(maximum(0.0, u - t[(first_key + row) * hidden]), weight, load(tile, at)))


@inline
def column_max(column: Pointer, rows: int, row_max: Vector) -> Vector:
    """The largest score of each of 16 queries, `row_max` included."""
    other = row_max  # two chains hide each other's latency
    for row in range(0, rows, 2):
        row_max = maximum(load(column, row * TILE), row_max)
        other = maximum(load(column, min(row + 1, rows - 1) * TILE), other)
    return maximum(row_max, other)


@inline
def safe_shift(row_max: Vector) -> Vector:
    """A query's largest score, made safe to subtract when all its scores are masked."""
    return where(row_max == MASKED, 0.0, row_max)


@inline
def exponentiate(column: Pointer, rows: int, shift: Vector) -> Vector:
    """Turns the scores of 16 queries into `2^(score - shift)`, and returns their sums."""
    total = full(0, np.float32)
    for at in range(0, rows * TILE, TILE):
        weights = exp2(load(column, at) - shift)
        store(column, at, weights)
        total += weights
    return total


@inline
def inverse_or_zero(divisor: Vector) -> Vector:
    """0 for a sum so small that its inverse could overflow."""
    return where(divisor < 2.0**-126, 0.0, 1.0 / divisor)
