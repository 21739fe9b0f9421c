"""Pooling's forward pass: assigning and summing in one pass over the points."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.assignment import add_to_chosen, assign, grid_of, inverse_divisor
from pointattn.kernels.cpu.compiler import jit
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import (
    Block,
    Grid,
    Item,
    begin_turn,
    end_turn,
    first_item,
    next_item,
    open_grid,
    part_of,
)
from pointattn.kernels.cpu.launch import Kernel, join, take
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import product
from pointattn.kernels.cpu.records import elements, stride
from pointattn.kernels.cpu.score_tile import (
    MASKED,
    TILE,
    Keys,
    Queries,
    count_cycles,
    load_keys,
    load_queries,
    score_tile,
    take_keys,
    take_queries,
    with_adjacent_channels,
)
from pointattn.kernels.cpu.tiles import (
    add_up_rows,
    block_offset,
    fill,
    floats,
    load_lanes,
    load_rows,
    partial_sums,
    row_width,
    scale_rows,
    store_column,
    store_result,
    sum_each_vector,
)
from pointattn.kernels.cpu.vectors import LANES, load, maximum, padded, store, where
from pointattn.scores import Pooled, Scores


class Pool(NamedTuple):
    grid: Grid
    scores: Scores
    v: Tensor
    hard: bool
    eps: float
    pooled: Pooled
    partial: Tensor | None


def pool(scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled) -> None:
    grid = grid_of(scores)
    partial = partial_sums(pooled.values, v.shape[1] > grid.query_rows)
    _pool(
        Pool(grid, with_adjacent_channels(scores), adjacent(v), hard, eps, pooled, partial), count_cycles(scores, v, 2)
    )


@Kernel
def _pool(call: Pool) -> None:
    worker, scores, width = join(call), call.scores, row_width(call.v)
    turns, most_tokens = open_grid(worker, call.grid)
    points, tokens = take_queries(worker, scores, TILE), take_keys(worker, scores, most_tokens)
    weights, lanes = floats(worker, (TILE if call.hard else most_tokens) * TILE), floats(worker, 2 * TILE)
    values, sums = floats(worker, TILE * width), floats(worker, most_tokens * width)
    mass, choices = floats(worker, padded(most_tokens) * LANES), take(worker, TILE, np.int32)

    item = first_item(worker, call.grid)
    while item.cloud >= 0:
        token_count = item.keys.rows
        load_keys(tokens, scores, item.keys)
        fill(sums, 0, 1, token_count * width, 0.0)
        fill(mass, 0, 1, token_count * LANES, 0.0)
        for start in range(0, item.queries.rows, TILE):
            block = part_of(item.queries, start, TILE)
            load_queries(points, scores, block)
            load_rows(values, call.v, block)
            fill(lanes, 0, 1, TILE, 0.0)
            store_column(call.pooled.lse, block, lanes, False)  # the backward pass finds its own
            if call.hard:
                _choose(call, choices, weights, lanes, points, block, tokens, token_count)
                add_to_chosen(worker, sums, values, width, call.pooled.choice, block, token_count)
                for row in range(block.rows):
                    mass[choices[row] * LANES] += 1
                continue
            assign(weights, lanes, scores, points, block.rows, tokens, token_count)
            for first in range(0, token_count, TILE):
                tile, rows = weights + first * TILE, min(TILE, token_count - first)
                _normalize(tile, rows, lanes + TILE, block.rows, mass + first * LANES)
                product(sums + first * width, width, tile, TILE, 1, values, width, rows, width, block.rows, True)

        sum_each_vector(mass, token_count)
        begin_turn(turns, item)
        _add_share(call, item, sums, mass)
        end_turn(turns, item)
        item = next_item(worker, call.grid, item)


@jit
def _normalize(tile: Pointer, rows: int, inverse_sums: Pointer, count: int, mass: Pointer) -> None:
    for lane in range(0, count, LANES):
        inverse = load(inverse_sums, lane)
        for row in range(rows):
            weights = load(tile, row * TILE + lane) * inverse
            store(tile, row * TILE + lane, weights)
            store(mass, row * LANES, load(mass, row * LANES) + weights)


@jit
def _choose(
    call: Pool, choices: Pointer, tile: Pointer, row_max: Pointer, points: Queries, block: Block,
    tokens: Keys, token_count: int,
) -> None:  # fmt: skip
    """Finds and stores each point's likeliest token, the lowest of equals."""
    fill(row_max, 0, 1, TILE, MASKED)
    for lane in range(0, TILE, LANES):
        store(choices, lane, 0)
    for first in range(0, token_count, TILE):
        rows = min(TILE, token_count - first)
        score_tile(tile, call.scores, points, 0, block.rows, tokens, first, rows)
        for lane in range(0, block.rows, LANES):
            best, choice = load(row_max, lane), load(choices, lane)
            for row in range(rows):
                score = load(tile, row * TILE + lane)
                best, choice = maximum(score, best), where(score > best, np.int32(first + row), choice)
            store(row_max, lane, best)
            store(choices, lane, choice)
    target = elements(call.pooled.choice, np.int64) + block_offset(call.pooled.choice, block)
    for row in range(block.rows):
        target[row * stride(call.pooled.choice, 1)] = choices[row]


@jit
def _add_share(call: Pool, item: Item, sums: Pointer, mass: Pointer) -> None:
    points, tokens = item.queries, item.keys
    store_column(call.pooled.mass, tokens, mass, not points.is_first)
    add_up_rows(call.partial, tokens, sums, points.is_first, points.is_last)
    if points.is_last:
        load_lanes(mass, call.pooled.mass, tokens, 1.0)
        for token in range(0, tokens.rows, LANES):
            store(mass, token, inverse_divisor(load(mass, token), call.hard, call.eps))
        scale_rows(sums, row_width(call.v), tokens.rows, mass, 1)
        store_result(call.pooled.values, call.pooled.values_residual, tokens, sums)
