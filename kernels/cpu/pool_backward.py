"""Pooling's backward pass, in one pass over the points.

With `upstream = grad_pooled / divisor` and `shift = grad_mass - upstream.pooled` for each token, the assignment's
gradient is `v.upstream + shift`.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.assignment import assign, copy_chosen, grid_of, inverse_divisor
from pointattn.kernels.cpu.compiler import jit
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import Block, Grid, begin_turn, end_turn, first_item, next_item, open_grid, part_of
from pointattn.kernels.cpu.launch import Kernel, join
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import product
from pointattn.kernels.cpu.records import is_given, size
from pointattn.kernels.cpu.score_tile import (
    TILE,
    count_cycles,
    load_keys,
    load_queries,
    take_keys,
    take_queries,
    with_adjacent_channels,
)
from pointattn.kernels.cpu.tiles import (
    add_up_rows,
    add_vectors,
    fill,
    floats,
    load_lanes,
    load_rows,
    partial_sums,
    row_dots,
    row_width,
    rows_to_lanes,
    scale_all,
    scale_rows,
    store_column,
    store_rows,
    sum_each_vector,
    transpose,
)
from pointattn.kernels.cpu.vectors import LANES, full, load, padded, store
from pointattn.scores import Pooled, Scores


class PoolBackward(NamedTuple):
    grid: Grid
    scores: Scores
    v: Tensor
    hard: bool
    eps: float
    pooled: Pooled
    grad_pooled: Tensor
    grad_mass: Tensor | None
    grad_v: Tensor
    grads: Scores
    partial: Tensor | None


def pool_backward(
    scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled,
    grad_pooled: Tensor, grad_mass: Tensor | None, grad_v: Tensor, grads: Scores,
) -> None:  # fmt: skip
    grid = grid_of(scores)
    pooled = pooled._replace(values=adjacent(pooled.values))
    inputs = with_adjacent_channels(scores), adjacent(v), hard, eps, pooled, adjacent(grad_pooled), grad_mass
    partial = partial_sums(grads.k, v.shape[1] > grid.query_rows)
    _pool_backward(
        PoolBackward(grid, *inputs, grad_v, grads, partial), count_cycles(scores, v, products=5), grads.q, grad_v
    )


@Kernel
def _pool_backward(call: PoolBackward) -> None:
    worker, scores, width, value_width = join(call), call.scores, row_width(call.scores.q), row_width(call.v)
    turns, most_tokens = open_grid(worker, call.grid)
    points, tokens = take_queries(worker, scores, TILE), take_keys(worker, scores, most_tokens)
    spacing, widest = points.stride, max(width, value_width)
    weights, grad_weights = floats(worker, most_tokens * TILE), floats(worker, most_tokens * TILE)
    lanes, rows_buffer, channels = (
        floats(worker, 2 * TILE),
        floats(worker, TILE * widest),
        floats(worker, widest * spacing),
    )
    upstream, shift = floats(worker, most_tokens * value_width), floats(worker, padded(most_tokens))
    grad_tokens, grad_bias = floats(worker, most_tokens * width), floats(worker, padded(most_tokens) * LANES)
    grad_values, delta, inverse_sums = floats(worker, value_width * spacing), lanes, lanes + TILE

    item = first_item(worker, call.grid)
    while item.cloud >= 0:
        token_count = item.keys.rows
        load_keys(tokens, scores, item.keys)
        _load_upstream(call, item.keys, upstream, shift, grad_bias)
        fill(grad_tokens, 0, 1, token_count * width, 0.0)
        fill(grad_bias, 0, 1, token_count * LANES, 0.0)
        for start in range(0, item.queries.rows, TILE):
            block = part_of(item.queries, start, TILE)
            count = block.rows
            load_queries(points, scores, block)
            load_rows(rows_buffer, call.v, block)
            rows_to_lanes(channels, spacing, rows_buffer, value_width, count)
            assign(weights, lanes, scores, points, count, tokens, token_count)

            fill(delta, 0, 1, count, 0.0)
            for first in range(0, token_count, TILE):
                tile, grad_tile, rows = (
                    weights + first * TILE,
                    grad_weights + first * TILE,
                    min(TILE, token_count - first),
                )
                own = upstream + first * value_width
                product(grad_tile, TILE, own, value_width, 1, channels, spacing, rows, count, size(call.v, 3), False)
                _average(tile, grad_tile, rows, count, inverse_sums, shift + first, delta)
                if not call.hard:
                    product(
                        grad_values, spacing, own, 1, value_width, tile, TILE, size(call.v, 3), count, rows, first > 0
                    )
            if call.hard:
                copy_chosen(worker, rows_buffer, upstream, value_width, call.pooled.choice, block, token_count)
            else:
                transpose(rows_buffer, value_width, grad_values, spacing, value_width, count)
            store_rows(call.grad_v, block, rows_buffer)

            for first in range(0, token_count, TILE):
                tile, grad_tile, rows = (
                    weights + first * TILE,
                    grad_weights + first * TILE,
                    min(TILE, token_count - first),
                )
                for lane in range(0, count, LANES):
                    mean = load(delta, lane)
                    for at in range(lane, rows * TILE, TILE):
                        store(grad_tile, at, (load(grad_tile, at) - mean) * load(tile, at))
                    if is_given(scores.key_bias):
                        add_vectors(grad_bias + first * LANES, grad_tile + lane, TILE, rows)
                own = tokens.rows + first * width
                product(channels, spacing, own, 1, width, grad_tile, TILE, size(scores.q, 3), count, rows, first > 0)
                product(
                    grad_tokens + first * width, width, grad_tile, TILE, 1, points.rows, width, rows, width, count, True
                )
            transpose(rows_buffer, width, channels, spacing, width, count)
            scale_all(rows_buffer, count * width, scores.scale)
            store_rows(call.grads.q, block, rows_buffer)

        sum_each_vector(grad_bias, token_count)
        begin_turn(turns, item)
        add_up_rows(call.partial, item.keys, grad_tokens, item.queries.is_first, item.queries.is_last)
        if is_given(scores.key_bias):
            store_column(call.grads.key_bias, item.keys, grad_bias, not item.queries.is_first)
        end_turn(turns, item)
        if item.queries.is_last:
            scale_all(grad_tokens, token_count * width, scores.scale)
            store_rows(call.grads.k, item.keys, grad_tokens)
        item = next_item(worker, call.grid, item)


@jit
def _load_upstream(call: PoolBackward, tokens: Block, upstream: Pointer, shift: Pointer, spare: Pointer) -> None:
    load_lanes(shift, call.pooled.mass, tokens, 1.0)
    for token in range(0, tokens.rows, LANES):
        store(shift, token, inverse_divisor(load(shift, token), call.hard, call.eps))
    load_rows(upstream, call.grad_pooled, tokens)
    scale_rows(upstream, row_width(call.v), tokens.rows, shift, 1)
    row_dots(spare, upstream, call.pooled.values, call.pooled.values_residual, tokens)
    if is_given(call.grad_mass):
        load_lanes(shift, call.grad_mass, tokens, 0.0)
    else:
        fill(shift, 0, 1, tokens.rows, 0.0)
    for token in range(0, tokens.rows, LANES):
        store(shift, token, load(shift, token) - load(spare, token))


@jit
def _average(
    tile: Pointer, grad_tile: Pointer, rows: int, count: int, inverse_sums: Pointer, shift: Pointer, delta: Pointer
) -> None:
    """Normalises the weights, completes their gradient, and adds its weighted mean to each point's `delta`."""
    for lane in range(0, count, LANES):
        inverse, mean = load(inverse_sums, lane), full(0, np.float32)
        for row in range(rows):
            at = row * TILE + lane
            weight, gradient = load(tile, at) * inverse, load(grad_tile, at) + shift[row]
            store(tile, at, weight)
            store(grad_tile, at, gradient)
            mean += weight * gradient
        store(delta, lane, load(delta, lane) + mean)
