"""The attention engine's forward pass: an item holds a block of queries, and streams over its keys."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu import threads
from pointattn.kernels.cpu.compiler import jit
from pointattn.kernels.cpu.exponentials import exp2, expm1, log2_in_parts
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import (
    WHOLE_CLOUD,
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
from pointattn.kernels.cpu.launch import Kernel, join
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import product
from pointattn.kernels.cpu.records import size
from pointattn.kernels.cpu.score_tile import (
    MASKED,
    TILE,
    column_max,
    count_cycles,
    exponentiate,
    inverse_or_zero,
    load_keys,
    load_queries,
    safe_shift,
    score_tile,
    take_keys,
    take_queries,
    with_adjacent_channels,
)
from pointattn.kernels.cpu.tiles import (
    fill,
    floats,
    load_lanes,
    load_rows,
    partial_sums,
    row_width,
    scale_rows,
    store_column,
    store_result,
    store_rows,
    transpose,
)
from pointattn.kernels.cpu.vectors import LANES, fma, full, load, maximum, minimum, store, where
from pointattn.scores import Attended, Scores, count_clouds

_QUERY_ROWS = 256
_SPLIT_KEY_ROWS = 1024  # of a block, where the queries are too few to share out


class Forward(NamedTuple):
    grid: Grid
    scores: Scores
    v: Tensor
    exp_scores: bool
    attended: Attended
    partial: Tensor | None


class Softmax(NamedTuple):
    """What a block of queries has gathered so far, in scratch."""

    row_max: Pointer
    row_sum: Pointer
    sums: Pointer  # of the weighted values, transposed
    stride: int


def attend(scores: Scores, v: Tensor, exp_scores: bool, attended: Attended) -> None:
    q, k = scores.q, scores.k
    batch, rows, heads, _ = q.shape
    is_split = batch * rows <= _QUERY_ROWS * count_clouds(q, scores.query_bounds) and k.shape[1] > _SPLIT_KEY_ROWS
    # A query's result does not depend on its block, so blocks may shrink until every thread has several.
    shares = 1 if is_split else 4 * threads.available()
    query_rows = TILE * min(max(-(-batch * rows * heads // (shares * TILE)), 1), _QUERY_ROWS // TILE)
    key_rows = _SPLIT_KEY_ROWS if is_split else WHOLE_CLOUD
    grid = Grid(heads, q, scores.query_bounds, query_rows, k, scores.key_bounds, key_rows)
    partial = partial_sums(attended.out, is_split)
    call = Forward(grid, with_adjacent_channels(scores), adjacent(v), exp_scores, attended, partial)
    _forward(call, count_cycles(scores, v, products=2), attended.out, attended.out_residual)


@Kernel
def _forward(call: Forward) -> None:
    worker, scores, width, capacity = join(call), call.scores, row_width(call.v), call.grid.query_rows
    turns, _ = open_grid(worker, call.grid)
    queries, keys = take_queries(worker, scores, capacity), take_keys(worker, scores, TILE)
    tile, values, value_sums = floats(worker, TILE * TILE), floats(worker, TILE * width), floats(worker, width)
    sums, spacing = floats(worker, width * queries.stride), queries.stride
    state = Softmax(floats(worker, capacity), floats(worker, capacity), sums, spacing)
    out, spare = floats(worker, capacity * width), floats(worker, 2 * capacity)

    item = first_item(worker, call.grid)
    while item.cloud >= 0:
        count = item.queries.rows
        load_queries(queries, scores, item.queries)
        fill(state.row_max, 0, 1, count, 0.0 if call.exp_scores else MASKED)
        fill(state.row_sum, 0, 1, count, 0.0)
        fill(sums, spacing, width, count, 0.0)
        fill(value_sums, 0, 1, width, 0.0)
        for start in range(0, item.keys.rows, TILE):
            block = part_of(item.keys, start, TILE)
            load_keys(keys, scores, block)
            load_rows(values, call.v, block)
            if call.exp_scores:
                fill(tile, 0, 1, block.rows, 1.0)
                product(value_sums, 0, tile, 0, 1, values, width, 1, width, block.rows, True)
            for first in range(0, count, TILE):
                lanes = min(TILE, count - first)
                score_tile(tile, scores, queries, first, lanes, keys, 0, block.rows)
                _weigh(call, tile, block.rows, state, first, lanes)
                product(sums + first, spacing, values, 1, width, tile, TILE, size(call.v, 3), lanes, block.rows, True)
        if call.exp_scores:
            _add_unit_weights(state, count, value_sums, width, item.keys.rows)

        transpose(out, width, sums, spacing, width, count)
        if not (item.keys.is_first and item.keys.is_last):
            begin_turn(turns, item)
            _merge(call, item, state, out, spare)
            end_turn(turns, item)
        if item.keys.is_last:
            _finish(call, item.queries, state, out, spare)
        item = next_item(worker, call.grid, item)


@jit
def _weigh(call: Forward, tile: Pointer, rows: int, state: Softmax, first: int, lanes: int) -> None:
    """Turns a tile's scores into weights, and rescales what its queries have gathered to their new maximum."""
    for query in range(first, first + lanes, LANES):
        column = tile + (query - first)
        if call.exp_scores:
            # Weights near 1 would round away all that tells the queries apart, so their 1s are added afterwards.
            total = full(0, np.float32)
            for at in range(0, rows * TILE, TILE):
                weights = expm1(exp2(minimum(0.0, load(column, at))))
                store(column, at, weights)
                total += weights
            store(state.row_sum, query, load(state.row_sum, query) + total)
        else:
            before = load(state.row_max, query)
            row_max = column_max(column, rows, before)
            shift = safe_shift(row_max)
            decay = exp2(before - shift)
            store(state.row_max, query, row_max)
            store(state.row_sum, query, fma(load(state.row_sum, query), decay, exponentiate(column, rows, shift)))
            for channel in range(size(call.v, 3)):
                at = channel * state.stride + query
                store(state.sums, at, load(state.sums, at) * decay)


@jit
def _add_unit_weights(state: Softmax, count: int, value_sums: Pointer, width: int, keys: int) -> None:
    for query in range(0, count, LANES):
        store(state.row_sum, query, load(state.row_sum, query) + keys)
        for channel in range(width):
            at = channel * state.stride + query
            store(state.sums, at, load(state.sums, at) + value_sums[channel])


@jit
def _merge(call: Forward, item: Item, state: Softmax, out: Pointer, spare: Pointer) -> None:
    """Joins the earlier blocks of keys. Until the last, the results hold the running maximum, sum and output."""
    block, width, earlier = item.queries, row_width(call.v), state.sums
    earlier_gain, own_gain = spare, spare + call.grid.query_rows
    if not item.keys.is_first:
        load_lanes(earlier_gain, call.attended.lse, block, 0.0)
        load_lanes(own_gain, call.attended.lse_residual, block, 0.0)
        for query in range(0, block.rows, LANES):
            earlier_max, own_max = load(earlier_gain, query), load(state.row_max, query)
            row_max = maximum(earlier_max, own_max)
            decay, gain = exp2(earlier_max - safe_shift(row_max)), exp2(own_max - safe_shift(row_max))
            store(state.row_max, query, row_max)
            store(state.row_sum, query, fma(load(own_gain, query), decay, load(state.row_sum, query) * gain))
            store(earlier_gain, query, decay)
            store(own_gain, query, gain)
        load_rows(earlier, call.partial, block)
        for row in range(block.rows):
            for at in range(row * width, (row + 1) * width, LANES):
                store(out, at, fma(load(earlier, at), earlier_gain[row], load(out, at) * own_gain[row]))
    if not item.keys.is_last:
        store_rows(call.partial, block, out)
        store_column(call.attended.lse, block, state.row_max, False)
        store_column(call.attended.lse_residual, block, state.row_sum, False)


@jit
def _finish(call: Forward, block: Block, state: Softmax, out: Pointer, spare: Pointer) -> None:
    width, lse, residual = row_width(call.v), state.row_max, state.row_sum
    for query in range(0, block.rows, LANES):
        shift, total = safe_shift(load(state.row_max, query)), load(state.row_sum, query)
        whole, fraction = log2_in_parts(where(total == 0.0, 1.0, total))
        rounded = shift + (whole + fraction)
        store(lse, query, rounded)
        store(residual, query, shift - rounded + whole + fraction)
        store(spare, query, inverse_or_zero(total))
    store_column(call.attended.lse, block, lse, False)
    store_column(call.attended.lse_residual, block, residual, False)
    scale_rows(out, width, block.rows, spare, 1)
    store_result(call.attended.out, call.attended.out_residual, block, out)
