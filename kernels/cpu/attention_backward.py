"""The attention engine's backward pass, in five products.

An item forms the gradients that one block of queries and one block of keys give each other. It adds both to the
results in its turn, so nothing is formed twice, and no buffer grows with the number of threads.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import jit
from pointattn.kernels.cpu.exponentials import exp2
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import (
    Block,
    Grid,
    Item,
    at_head,
    begin_turn,
    end_turn,
    first_item,
    next_item,
    open_grid,
    part_of,
)
from pointattn.kernels.cpu.launch import Kernel, join
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.product import SUM_RUN, product
from pointattn.kernels.cpu.records import is_given, missing, size
from pointattn.kernels.cpu.score_tile import (
    TILE,
    Keys,
    Queries,
    apply_gain,
    count_cycles,
    hidden_units,
    load_keys,
    load_queries,
    score_tile,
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
    store_column,
    store_rows,
    sum_each_vector,
    transpose,
)
from pointattn.kernels.cpu.vectors import LANES, fma, full, load, minimum, store, where
from pointattn.scores import LOG2E, Attended, Scores

_ROWS = 256  # of a block, on either side


class Backward(NamedTuple):
    grid: Grid
    scores: Scores
    v: Tensor
    exp_scores: bool
    attended: Attended
    grad_out: Tensor
    grad_lse: Tensor | None
    grad_v: Tensor
    grads: Scores
    partial_q: Tensor | None
    partial_k: Tensor | None
    partial_v: Tensor | None


class Upstream(NamedTuple):
    """In scratch, for a block of queries. The scores' gradient is `weight * (grad_out.value - delta)`."""

    rows: Pointer  # of grad_out
    channels: Pointer  # the same, transposed
    lse: Pointer
    lse_residual: Pointer
    delta: Pointer


class Shares(NamedTuple):
    """In scratch: an item's share of each gradient."""

    q: Pointer  # transposed
    k: Pointer
    v: Pointer
    u: Pointer  # laid out like the queries' position
    key_terms: Pointer  # for each hidden unit and then the bias, one vector for each key, to be summed over its lanes


def attend_backward(
    scores: Scores, v: Tensor, exp_scores: bool, attended: Attended,
    grad_out: Tensor, grad_lse: Tensor | None, grad_v: Tensor, grads: Scores,
) -> None:  # fmt: skip
    q, k = scores.q, scores.k
    batch, rows, heads, _ = q.shape
    # A small batch gets smaller blocks, so that several threads have work. The threads themselves must not decide this.
    most = _ROWS if batch * rows * heads * k.shape[1] > 2 * _ROWS**2 else _ROWS // 2
    grid = Grid(heads, q, scores.query_bounds, most, k, scores.key_bounds, most)
    partial_q = partial_sums(grads.q, k.shape[1] > most)
    partial_k, partial_v = partial_sums(grads.k, rows > most), partial_sums(grad_v, rows > most)
    inputs = with_adjacent_channels(scores), adjacent(v), exp_scores, attended, adjacent(grad_out), grad_lse
    call = Backward(grid, *inputs, grad_v, grads, partial_q, partial_k, partial_v)
    _backward(call, count_cycles(scores, v, products=5), grads.q, grads.k, grad_v, partial_q, partial_k, partial_v)


@Kernel
def _backward(call: Backward) -> None:
    worker, scores, width, value_width = join(call), call.scores, row_width(call.scores.q), row_width(call.v)
    turns, _ = open_grid(worker, call.grid)
    queries, keys = take_queries(worker, scores, _ROWS), take_keys(worker, scores, TILE)
    spacing, hidden = queries.stride, hidden_units(scores)
    weights, grad_scores = floats(worker, TILE * TILE), floats(worker, TILE * TILE)
    values, dots = floats(worker, TILE * value_width), floats(worker, _ROWS * LANES)
    upstream = Upstream(
        floats(worker, _ROWS * value_width), floats(worker, value_width * spacing),
        floats(worker, _ROWS), floats(worker, _ROWS), floats(worker, _ROWS),
    )  # fmt: skip
    shares = Shares(
        floats(worker, width * spacing), floats(worker, _ROWS * width), floats(worker, _ROWS * value_width),
        floats(worker, hidden * spacing), floats(worker, (hidden + 1) * _ROWS * LANES),
    )  # fmt: skip
    key_terms = hidden + is_given(scores.key_bias)

    item = first_item(worker, call.grid)
    while item.cloud >= 0:
        count, key_count = item.queries.rows, item.keys.rows
        load_queries(queries, scores, item.queries)
        _load_upstream(call, upstream, spacing, item.queries, values)
        fill(shares.q, spacing, width, count, 0.0)
        fill(shares.u, spacing, hidden, count, 0.0)
        fill(shares.k, 0, 1, key_count * width, 0.0)
        fill(shares.v, 0, 1, key_count * value_width, 0.0)
        fill(shares.key_terms, _ROWS * LANES, key_terms, key_count * LANES, 0.0)
        for start in range(0, key_count, TILE):
            block = part_of(item.keys, start, TILE)
            load_keys(keys, scores, block)
            load_rows(values, call.v, block)
            rows, grad_k, grad_v = block.rows, shares.k + start * width, shares.v + start * value_width
            for first in range(0, count, TILE):
                lanes, q, grad_out = (
                    min(TILE, count - first),
                    queries.rows + first * width,
                    upstream.rows + first * value_width,
                )
                score_tile(weights, scores, queries, first, lanes, keys, 0, rows)
                channels = upstream.channels + first
                product(
                    grad_scores, TILE, values, value_width, 1, channels, spacing, rows, lanes, size(call.v, 3), False
                )
                _differentiate_softmax(call, weights, grad_scores, rows, upstream, first, lanes)
                product(grad_v, value_width, weights, TILE, 1, grad_out, value_width, rows, value_width, lanes, True)
                if key_terms > 0:
                    _sum_terms(scores, grad_scores, shares, queries, first, lanes, keys, start, rows)
                product(grad_k, width, grad_scores, TILE, 1, q, width, rows, width, lanes, True)
                product(
                    shares.q + first,
                    spacing,
                    keys.rows,
                    1,
                    width,
                    grad_scores,
                    TILE,
                    size(scores.q, 3),
                    lanes,
                    rows,
                    True,
                )

        transpose(queries.rows, width, shares.q, spacing, width, count)
        for term in range(key_terms):
            sum_each_vector(shares.key_terms + term * _ROWS * LANES, key_count)
        begin_turn(turns, item)
        _add_shares(call, item, shares, queries, dots)
        end_turn(turns, item)
        item = next_item(worker, call.grid, item)


@jit
def _load_upstream(call: Backward, upstream: Upstream, spacing: int, block: Block, spare: Pointer) -> None:
    load_rows(upstream.rows, call.grad_out, block)
    rows_to_lanes(upstream.channels, spacing, upstream.rows, row_width(call.v), block.rows)
    load_lanes(upstream.lse, call.attended.lse, block, np.inf)  # which gives the spare lanes no weight
    load_lanes(upstream.lse_residual, call.attended.lse_residual, block, 0.0)
    if is_given(call.grad_lse):
        load_lanes(upstream.delta, call.grad_lse, block, 0.0)
    else:
        fill(upstream.delta, 0, 1, block.rows, 0.0)
    width = row_width(call.v)
    out, other = spare, spare + LANES * width
    for query in range(0, block.rows, LANES):
        some = part_of(block, query, LANES)
        load_rows(out, call.attended.out, some)
        if size(call.attended.out_residual, 1) > 0:
            load_rows(other, call.attended.out_residual, some)
            add_vectors(out, other, LANES, some.rows * width // LANES)
        rows_to_lanes(other, LANES, out, width, some.rows)
        # This sum runs in the order of `product`. Where one key has all the weight, the gradient is then exactly 0.
        delta = full(0, np.float32)
        for first in range(0, size(call.v, 3), SUM_RUN):
            run = full(0, np.float32)
            for channel in range(first, min(first + SUM_RUN, size(call.v, 3))):
                run = fma(load(other, channel * LANES), load(upstream.channels, channel * spacing + query), run)
            delta += run
        store(upstream.delta, query, fma(load(upstream.delta, query), -LOG2E, delta))


@jit
def _differentiate_softmax(
    call: Backward, weights: Pointer, grad_scores: Pointer, rows: int, upstream: Upstream, first: int, lanes: int
) -> None:
    """Turns scores into weights, and the weights' gradient into that of the scores."""
    for lane in range(0, lanes, LANES):
        lse, residual = load(upstream.lse, first + lane), load(upstream.lse_residual, first + lane)
        delta = load(upstream.delta, first + lane)
        if call.exp_scores:
            for at in range(lane, rows * TILE, TILE):
                inner = exp2(minimum(0.0, load(weights, at)))
                outer = exp2(inner * LOG2E - lse - residual)
                store(weights, at, outer)
                store(grad_scores, at, (load(grad_scores, at) - delta) * outer * inner)
        else:
            for at in range(lane, rows * TILE, TILE):
                weight = exp2(load(weights, at) - lse - residual)
                store(weights, at, weight)
                store(grad_scores, at, (load(grad_scores, at) - delta) * weight)


@jit
def _sum_terms(
    scores: Scores, grad_scores: Pointer, shares: Shares, queries: Queries, first: int, lanes: int,
    keys: Keys, first_key: int, rows: int,
) -> None:  # fmt: skip
    """Sums the scores' gradient over the pairs where each hidden unit is active, and over all pairs for the bias."""
    hidden = hidden_units(scores)
    for lane in range(0, lanes, LANES):
        for unit in range(hidden):
            at = unit * queries.stride + first + lane
            u, query_sums = load(queries.position, at), full(0, np.float32)
            key_sums = shares.key_terms + (unit * _ROWS + first_key) * LANES
            for row in range(rows):
                active = where(u > keys.position[row * hidden + unit], load(grad_scores, row * TILE + lane), 0.0)
                query_sums += active
                store(key_sums, row * LANES, load(key_sums, row * LANES) + active)
            store(shares.u, at, load(shares.u, at) + query_sums)
        if is_given(scores.key_bias):
            add_vectors(shares.key_terms + (hidden * _ROWS + first_key) * LANES, grad_scores + lane, TILE, rows)


@jit
def _add_shares(call: Backward, item: Item, shares: Shares, queries: Queries, dots: Pointer) -> None:
    """A side's sums run over the blocks of the other side. The heads share the positions and gains."""
    scores, grads, rows, columns, hidden = call.scores, call.grads, item.queries, item.keys, hidden_units(call.scores)
    add_up_rows(call.partial_q, rows, queries.rows, columns.is_first, columns.is_last)
    if columns.is_last:
        _finish_side(grads.q, grads.query_gain, scores.q, scores.query_gain, scores.scale, rows, queries.rows, dots)
    add_up_rows(call.partial_k, columns, shares.k, rows.is_first, rows.is_last)
    add_up_rows(call.partial_v, columns, shares.v, rows.is_first, rows.is_last)
    if rows.is_last:
        _finish_side(grads.k, grads.key_gain, scores.k, scores.key_gain, scores.scale, columns, shares.k, dots)
        store_rows(call.grad_v, columns, shares.v)
    for unit in range(hidden):
        of_queries, of_keys = shares.u + unit * queries.stride, shares.key_terms + unit * _ROWS * LANES
        store_column(grads.u, at_head(rows, unit), of_queries, rows.head > 0 or not columns.is_first)
        store_column(grads.t, at_head(columns, unit), of_keys, rows.head > 0 or not rows.is_first)
    if is_given(grads.key_bias):
        store_column(grads.key_bias, columns, shares.key_terms + hidden * _ROWS * LANES, not rows.is_first)


@jit
def _finish_side(
    grad: Tensor, grad_gain: Tensor | None, features: Tensor, gain: Tensor | None, scale: float,
    block: Block, sums: Pointer, dots: Pointer,
) -> None:  # fmt: skip
    """Writes the gradients of features and their gain, given that of their product before the scale."""
    width = row_width(features)
    scale_all(sums, block.rows * width, scale)
    if is_given(gain):
        row_dots(dots, sums, features, missing(), block)
        store_column(grad_gain, at_head(block, 0), dots, block.head > 0)
        apply_gain(sums, width, gain, block)
    store_rows(grad, block, sums)
