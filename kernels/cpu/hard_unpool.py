"""Moving rows between the points and the tokens that they chose."""

from typing import NamedTuple

from torch import Tensor

from pointattn.kernels.cpu.assignment import add_to_chosen, copy_chosen, grid_of
from pointattn.kernels.cpu.features import adjacent
from pointattn.kernels.cpu.grid import Grid, begin_turn, end_turn, first_item, next_item, open_grid, part_of
from pointattn.kernels.cpu.launch import Kernel, join
from pointattn.kernels.cpu.score_tile import TILE
from pointattn.kernels.cpu.tiles import add_up_rows, fill, floats, load_rows, partial_sums, row_width, store_rows
from pointattn.scores import Scores


class Move(NamedTuple):
    grid: Grid
    source: Tensor
    choice: Tensor
    out: Tensor
    to_tokens: bool
    partial: Tensor | None


def gather(scores: Scores, tokens: Tensor, choice: Tensor, out: Tensor) -> None:
    _move(Move(grid_of(scores), adjacent(tokens), choice, out, False, None), out.numel(), out)


def scatter(scores: Scores, values: Tensor, choice: Tensor, out: Tensor) -> None:
    grid = grid_of(scores)
    partial = partial_sums(out, values.shape[1] > grid.query_rows)
    _move(Move(grid, adjacent(values), choice, out, True, partial), values.numel())


@Kernel
def _move(call: Move) -> None:
    worker, width = join(call), row_width(call.out)
    turns, most_tokens = open_grid(worker, call.grid)
    tokens, points = floats(worker, most_tokens * width), floats(worker, TILE * width)

    item = first_item(worker, call.grid)
    while item.cloud >= 0:
        if call.to_tokens:
            fill(tokens, 0, 1, item.keys.rows * width, 0.0)
        else:
            load_rows(tokens, call.source, item.keys)
        for start in range(0, item.queries.rows, TILE):
            block = part_of(item.queries, start, TILE)
            if call.to_tokens:
                load_rows(points, call.source, block)
                add_to_chosen(worker, tokens, points, width, call.choice, block, item.keys.rows)
            else:
                copy_chosen(worker, points, tokens, width, call.choice, block, item.keys.rows)
                store_rows(call.out, block, points)
        if call.to_tokens:
            begin_turn(turns, item)
            add_up_rows(call.partial, item.keys, tokens, item.queries.is_first, item.queries.is_last)
            end_turn(turns, item)
            if item.queries.is_last:
                store_rows(call.out, item.keys, tokens)
        item = next_item(worker, call.grid, item)
