"""The assignment of 64 points to all the tokens of their cloud, which both passes of pooling hold at once.

Holding it whole saves the second pass that a running softmax would need, and keeps memory linear.
"""

import numpy as np
from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.grid import Block, Grid, block_rows
from pointattn.kernels.cpu.launch import BAD_INDEX, Worker, fail
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import elements, stride
from pointattn.kernels.cpu.score_tile import (
    MASKED,
    TILE,
    Keys,
    Queries,
    column_max,
    exponentiate,
    inverse_or_zero,
    safe_shift,
    score_tile,
)
from pointattn.kernels.cpu.tiles import block_offset, fill
from pointattn.kernels.cpu.vectors import LANES, Vector, lane_numbers, load, maximum, store, where
from pointattn.scores import Scores


def grid_of(scores: Scores) -> Grid:
    q = scores.q
    return Grid(q.shape[2], q, scores.query_bounds, block_rows(q), scores.k, scores.key_bounds)


@jit
def assign(
    weights: Pointer, lanes: Pointer, scores: Scores, points: Queries, count: int, tokens: Keys, token_count: int
) -> None:
    """Fills `weights`, a row of TILE for each token, with each point's softmax before it is divided by its sum.

    `lanes` has two rows of TILE, and the second gets the inverses of the sums.
    """
    row_max, row_sum = lanes, lanes + TILE
    fill(row_max, 0, 1, count, MASKED)
    fill(row_sum, 0, 1, count, 0.0)
    for first in range(0, token_count, TILE):
        tile, rows = weights + first * TILE, min(TILE, token_count - first)
        score_tile(tile, scores, points, 0, count, tokens, first, rows)
        for lane in range(0, count, LANES):
            store(row_max, lane, column_max(tile + lane, rows, load(row_max, lane)))
    for first in range(0, token_count, TILE):
        for lane in range(0, count, LANES):
            column, rows = weights + (first * TILE + lane), min(TILE, token_count - first)
            store(row_sum, lane, load(row_sum, lane) + exponentiate(column, rows, safe_shift(load(row_max, lane))))
    for lane in range(0, count, LANES):  # the spare lanes get no weight
        store(row_sum, lane, where(lane_numbers() < count - lane, inverse_or_zero(load(row_sum, lane)), 0.0))


@inline
def inverse_divisor(mass: Vector, hard: bool, eps: float) -> Vector:
    return inverse_or_zero(maximum(1.0, mass) if hard else mass + eps)


@inline
def read_choice(worker: Worker, choice: Tensor, points: Block, row: int, token_count: int) -> int:
    """A point's token, or 0 if what is stored is none of them."""
    token = elements(choice, np.int64)[block_offset(choice, points) + row * stride(choice, 1)]
    if 0 <= token < token_count:
        return token
    fail(worker, BAD_INDEX)
    return 0


@jit
def add_to_chosen(
    worker: Worker, sums: Pointer, values: Pointer, width: int, choice: Tensor, points: Block, token_count: int
) -> None:
    """Adds each point's row to its token's."""
    for row in range(points.rows):
        target = sums + read_choice(worker, choice, points, row, token_count) * width
        for channel in range(0, width, LANES):
            store(target, channel, load(target, channel) + load(values, row * width + channel))


@jit
def copy_chosen(
    worker: Worker, rows: Pointer, tokens: Pointer, width: int, choice: Tensor, points: Block, token_count: int
) -> None:
    """Gives each point its token's row."""
    for row in range(points.rows):
        source = tokens + read_choice(worker, choice, points, row, token_count) * width
        for channel in range(0, width, LANES):
            store(rows, row * width + channel, load(source, channel))
