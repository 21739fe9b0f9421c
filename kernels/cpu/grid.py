"""Cutting a batch into items of work: one head of one block of queries against one block of keys.

Results never depend on the threads. Items that add to the same sums do so in the order of their numbers.
"""

from typing import NamedTuple

from torch import Tensor

from pointattn.kernels.cpu.compiler import inline, jit
from pointattn.kernels.cpu.launch import Worker, await_turn, count_threads, pass_turn, take_turns, tasks
from pointattn.kernels.cpu.pointers import Pointer
from pointattn.kernels.cpu.records import size
from pointattn.kernels.cpu.spans import Span, cloud_span, count_clouds, longest_cloud

WHOLE_CLOUD = 2**40  # as the rows of a block
_BLOCK_UNIT = 64
# A thread takes a cloud whole, and needs no turns, if that is less than this part of its share.
_CLOUDS_PER_THREAD = 8


class Grid(NamedTuple):
    """A kernel argument. The tensors only give the shapes, and the keys may be missing."""

    heads: int
    queries: Tensor
    query_bounds: Tensor | None
    query_rows: int  # the most in a block: a multiple of 64
    keys: Tensor | None = None
    key_bounds: Tensor | None = None
    key_rows: int = WHOLE_CLOUD
    passes: int = 1  # or 2, to go over each cloud's items again once all of them have had their turn


class Block(NamedTuple):
    """Consecutive rows of one head of a (batch, rows, heads, ...) tensor."""

    batch: int
    start: int
    rows: int
    head: int
    is_first: bool  # of its cloud
    is_last: bool


class Item(NamedTuple):
    cloud: int  # -1 when none is left
    number: int  # within the cloud
    turn: int
    is_second_pass: bool
    queries: Block
    keys: Block
    task_end: int  # the number at which this thread needs a new task
    cloud_task: int  # the cloud's first task
    is_shared: bool  # whether other threads work on the same cloud


def block_rows(points: Tensor) -> int:
    """For items that each add to sums over the whole cloud. Large clouds get long blocks, and so fewer turns."""
    batch, rows, _, _ = points.shape
    return _BLOCK_UNIT * min(max(rows // (16 * _BLOCK_UNIT), 2 if batch * rows <= 512 else 4), 32)


@inline
def part_of(block: Block, first: int, most_rows: int) -> Block:
    rows = min(most_rows, block.rows - first)
    return Block(block.batch, block.start + first, rows, block.head, block.is_first, block.is_last)


@inline
def at_head(block: Block, head: int) -> Block:
    return Block(block.batch, block.start, block.rows, head, block.is_first, block.is_last)


@inline
def _count_blocks(rows: int, most_rows: int) -> int:
    """An empty cloud has one empty block, so that the other side's results are still written."""
    return 1 if rows <= most_rows else (rows + most_rows - 1) // most_rows


@jit
def _block(span: Span, blocks: int, number: int, head: int) -> Block:
    """The blocks are nearly equal, so that none waits long for its turn."""
    step = span.rows if blocks == 1 else -(-span.rows // (blocks * _BLOCK_UNIT)) * _BLOCK_UNIT
    rows = min(step, span.rows - number * step)
    return Block(span.batch, span.start + number * step, rows, head, number == 0, number == blocks - 1)


@jit
def open_grid(worker: Worker, grid: Grid) -> tuple[Pointer, int]:
    """Checks the bounds. Returns the turns of the clouds, and the most keys in any of them."""
    longest_cloud(worker, grid.queries, grid.query_bounds)
    turns = take_turns(worker, count_clouds(grid.queries, grid.query_bounds))
    return turns, max(1, longest_cloud(worker, grid.keys, grid.key_bounds))


@inline
def first_item(worker: Worker, grid: Grid) -> Item:
    nothing = Block(0, 0, 0, 0, False, False)
    return next_item(worker, grid, Item(0, 0, 0, False, nothing, nothing, 0, 0, False))


@jit
def next_item(worker: Worker, grid: Grid, item: Item) -> Item:
    """This thread's next item. Its tasks rise, so it finds their clouds in a single walk over the batch."""
    cloud, cloud_task, number, task = item.cloud, item.cloud_task, item.number + 1, -1
    if number >= item.task_end:
        for task in tasks(worker, WHOLE_CLOUD):  # noqa: B007
            break
    shares = _CLOUDS_PER_THREAD * count_threads(worker)
    while cloud < count_clouds(grid.queries, grid.query_bounds) and (task >= 0 or number < item.task_end):
        queries, keys = (
            cloud_span(grid.queries, grid.query_bounds, cloud),
            cloud_span(grid.keys, grid.key_bounds, cloud),
        )
        query_blocks, key_blocks = _count_blocks(queries.rows, grid.query_rows), _count_blocks(keys.rows, grid.key_rows)
        items = grid.heads * query_blocks * key_blocks
        is_shared = _is_large(queries, grid.queries, shares) or _is_large(keys, grid.keys, shares)
        is_shared = is_shared and items > 1
        cloud_tasks = grid.passes * items if is_shared else 1
        if task < cloud_task + cloud_tasks:
            number = number if task < 0 else task - cloud_task
            pair, head = number % items // grid.heads, number % grid.heads
            rows = _block(queries, query_blocks, pair // key_blocks, head)
            columns = _block(keys, key_blocks, pair % key_blocks, head)
            task_end = 0 if is_shared else grid.passes * items
            return Item(
                cloud, number, min(number, items), number >= items, rows, columns, task_end, cloud_task, is_shared
            )
        cloud, cloud_task = cloud + 1, cloud_task + cloud_tasks
    return Item(-1, 0, 0, False, item.queries, item.keys, 0, 0, False)


@inline
def _is_large(span: Span, tensor: Tensor, shares: int) -> bool:
    return span.rows * shares > size(tensor, 0) * size(tensor, 1)


@inline
def begin_turn(turns: Pointer, item: Item) -> None:
    """Waits until the cloud's earlier items have added their sums."""
    if item.is_shared:
        await_turn(turns, item.cloud, item.turn)


@inline
def end_turn(turns: Pointer, item: Item) -> None:
    if item.is_shared:
        pass_turn(turns, item.cloud, item.turn)
