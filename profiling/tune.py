"""Finds the rows of `pointattn.kernels.gpu.tiles.TABLE`, and prints them in that table's form.

python -m pointattn.profiling.tune                   time the candidates on this GPU
python -m pointattn.profiling.tune --capability 90   no GPU: rank the tiles near the table's by their estimated cycles
"""

import functools
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple
from unittest import mock

import torch
import triton
import typer
from torch import Tensor

from pointattn.kernels.gpu import device, loop_cost, offline, plan, replay, tiles, triton_internals
from pointattn.kernels.gpu.tiles import WIDTHS, Tiles
from pointattn.ops import attention, channel, supertokens
from pointattn.position import MAX_HIDDEN_UNITS
from pointattn.scores import Scores

KERNELS = tuple(dict.fromkeys(kernel for kernel, _, _ in tiles.TABLE))
_DTYPES = {2: torch.bfloat16, 4: torch.float32}
_TENSOR_MEMORY_COLUMNS = 512  # on sm_100
_NO_ONE_TILE = Tiles(0, 64, 4, 2)
_MOST_SPILLS = 0.05  # of a loop's instructions, for a one-tile kernel to beat the path for many tokens
_LEAST_CAP = 2 / 3  # of the registers that a kernel takes when left alone
_LEAST_GAIN = 0.03  # an estimate is too rough to displace the table's tiles for less


class Row(NamedTuple):
    kernel: str
    dtype: torch.dtype
    width: int

    def entry(self, capability: int) -> Tiles:
        """What the table holds now."""
        return tiles.pick(tiles.TABLE[self.kernel, _tier(capability), self.dtype.itemsize], self.width)


def table_rows(capability: int, widths: Sequence[int] | None = None) -> list[Row]:
    """The rows of a card's tier, at some widths or else at the widest that each of their entries serves."""
    return [
        Row(kernel, _DTYPES[itemsize], width)
        for (kernel, tier, itemsize), entries in tiles.TABLE.items()
        for width in widths or entries
        if tier == _tier(capability) and width <= max(entries)
    ]


def _tier(capability: int) -> str:
    return tiles.tier(device.Card(capability, 0))


def candidates(row: Row) -> list[Tiles]:
    """Without register caps, which follow from what each candidate compiles to."""
    side = max(32, row.width)
    if row.kernel == "gram":
        shapes = [(32, 128, 4)] if side == 32 else [(128, 64, 8), (128, 32, 8), (64, 64, 4), (64, 32, 4)]
        shapes = [shape for shape in [*shapes, (32, 64, 4)] if shape[0] <= side]
    elif row.kernel == "mix":
        shapes = [shape for shape in [(128, 128, 8), (128, 64, 4), (64, 64, 4), (128, 32, 4)] if shape[1] <= side]
    elif row.kernel.endswith("one_tile"):
        shapes = [(128, 64, 4), (64, 64, 4), (64, 32, 4), (32, 32, 4)]
    else:
        shapes = [(128, 64, 4), (128, 32, 4)] if side == 32 else [(32, 32, 8), (32, 16, 8), (16, 16, 4)]
        shapes += [(16 * warps, block_n, warps) for block_n in (64, 32, 16) for warps in (8, 4)]
    return [Tiles(*shape, stages) for shape in shapes for stages in (3, 2, 1)]


def launches(row: Row, choice: Tiles | None, on: str, heaviest: bool = False) -> list[Callable[[], None]]:
    """The launches that a row's workload makes with some tiles, or with the table's own, ready to be repeated."""
    recorded: list[Callable[[], None]] = []
    launch, looked_up = device.launch, [""]

    class Table(dict[Any, Any]):
        def get(self, key: Any, default: Any = None) -> Any:
            looked_up[0] = key[0]
            if key[0] == row.kernel:
                return {WIDTHS[-1]: choice} if choice else self[key]
            # A variant of the row's kernel must not take its place.
            return default if key[0].startswith(row.kernel + "_p") else super().get(key, default)

    def record(*arguments: Any, **options: Any) -> None:
        if looked_up[0] == row.kernel and "num_stages" in options:  # merging and presplitting take no tiles
            recorded.append(functools.partial(launch, *arguments, **options))
        if on == "cuda":  # later kernels read what this one writes
            launch(*arguments, **options)

    with (
        mock.patch.object(tiles, "TABLE", Table(tiles.TABLE)),
        mock.patch.object(device, "launch", record),
        mock.patch.object(replay, "CALLS_BEFORE_RECORDING", math.inf),
        mock.patch.object(plan, "_has_room_for_halves", return_value=True),
    ):
        _run_workload(row, on, heaviest)
    return recorded


def _run_workload(row: Row, on: str, heaviest: bool) -> None:
    clouds, points = (16, 4096) if on == "cuda" else (1, 512)

    def features(rows: int = points) -> Tensor:
        return torch.randn(clouds, rows, 2, row.width, dtype=row.dtype, device=on)

    def terms(*shape: int) -> Tensor:
        return torch.rand(clouds, *shape, device=on)

    q, k, v = features(), features(), features()
    if row.kernel in ("gram", "mix"):
        gradient = channel.channel_gram(q, k, 2, None, "triton")
        channel.channel_gram_backward(gradient, q, k, 2, None, "triton")
        return
    if not row.kernel.startswith("pool"):
        hidden = MAX_HIDDEN_UNITS if heaviest else 3
        u, t, weight = terms(points, hidden), terms(points, hidden), torch.rand(hidden, device=on)
        scores = Scores(q, k, u=u, t=t, weight=weight, scale=row.width**-0.5)
        # The weighted cross-attention, and as the heaviest use of the engine the reconstruction from its map.
        if "plain" in row.kernel:
            scores = Scores(q, k, scale=scores.scale)
        elif heaviest:
            scores = scores._replace(query_gain=terms(points), key_bias=terms(points, 2))
        else:
            scores = scores._replace(key_gain=terms(points))
        attended = attention.attention(v, False, "triton", *scores)
        attention.attention_backward(features(), None, v, False, "triton", *attended, *scores)
        if not (heaviest and row.kernel == "forward"):
            return
    count = tiles.tiles_for(row.kernel, v, row.width).block_m if row.kernel.endswith("one_tile") else 256
    scores = Scores(q, features(count), key_bias=terms(count, 2), scale=row.width**-0.5)
    pooled = supertokens.supertoken_pool(v, False, 1e-6, "triton", *scores)
    supertokens.supertoken_pool_backward(features(count), None, v, False, 1e-6, "triton", *pooled, *scores)


@contextmanager
def _precision(tf32: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def compile_row(
    row: Row, choice: Tiles | None, capability: int, heaviest: bool = False, tf32: bool = False
) -> list[Any]:
    """A row's kernels, built for a GPU that need not be there."""
    with offline.compiling_for(capability) as compiled, _precision(tf32):
        for launch in launches(row, choice, "cpu", heaviest):
            launch()
    return compiled


def flaw(kernel: Any, capability: int) -> str | None:
    """Why a compiled kernel must not be used, if there is a reason. The small tier has to fit its smallest card."""
    if triton_internals.shared_bytes(kernel) > device.SHARED_BYTES[90 if _tier(capability) == "large" else 86]:
        return "it needs too much shared memory"
    if triton_internals.tensor_memory_columns(kernel) > _TENSOR_MEMORY_COLUMNS:
        return "it needs too much tensor memory"
    if offline.refills_too_early(kernel):
        return "it overwrites shared memory that a product still reads"
    if offline.is_serialised(kernel):
        return "ptxas serialises its products"
    return None


def heaviest_builds(row: Row, choice: Tiles | None, capability: int) -> list[Any]:
    """A row's kernels with the most terms, in each precision that uses the row."""
    has_tf32 = row.dtype == torch.float32 and not row.kernel.endswith("presplit")
    return [
        kernel for tf32 in (False, True)[: 1 + has_tf32] for kernel in compile_row(row, choice, capability, True, tf32)
    ]


def is_sound(row: Row, choice: Tiles, capability: int) -> bool:
    """Whether the row's usual and heaviest kernels are all without a flaw."""
    builds = compile_row(row, choice, capability) + heaviest_builds(row, choice, capability)
    return not any(flaw(kernel, capability) for kernel in builds)


def _loop(row: Row, choice: Tiles, capability: int) -> loop_cost.Loop:
    return loop_cost.main_loop(compile_row(row, choice, capability)[0])


def cycles_per_score(row: Row, choice: Tiles, capability: int) -> float:
    scores = choice.block_m * choice.block_n * (choice.block_m if row.kernel == "gram" else 1)
    return _loop(row, choice, capability).cycles(capability) / scores


def with_register_cap(row: Row, choice: Tiles, capability: int) -> list[Tiles]:
    """The tiles, and the same with the cap that lets one more program share a processor, if its loop spills nothing."""
    kernel = compile_row(row, choice, capability)[0]
    programs = loop_cost.resident_programs(kernel, capability)
    capped = choice._replace(registers=loop_cost.register_cap(kernel, programs + 1))
    if row.width % 8 == 0 and _LEAST_CAP <= (capped.registers or 0) / offline.footprint(kernel).registers < 1:
        loop = _loop(row, capped, capability)
        if not loop.spills and loop_cost.resident_programs(loop.kernel, capability) > programs:
            return [choice, capped]
    return [choice]


def shortlist(row: Row, capability: int, is_timed: bool) -> list[Tiles]:
    """Every sound candidate; or, untimed, the one near the table's entry with the fewest estimated cycles."""
    current, choices = row.entry(capability), candidates(row)
    if not is_timed:  # the estimate knows too little of memory's latency to judge the depth of the pipeline
        choices = [x for x in choices if x.stages == current.stages and _is_near(x, current)]
    choices = [x for choice in choices for x in with_register_cap(row, choice, capability)]
    if row.kernel.endswith("one_tile"):
        loops = {choice: _loop(row, choice, capability) for choice in choices}
        choices = [choice for choice, loop in loops.items() if loop.spills <= _MOST_SPILLS * len(loop.instructions)]
    if not is_timed:
        choices.sort(key=lambda x: cycles_per_score(row, x, capability) * (1 - _LEAST_GAIN * (x == current)))
    sound = (choice for choice in choices if is_sound(row, choice, capability))
    found = list(itertools.islice(sound, None if is_timed else 1))
    if not found and not row.kernel.endswith("one_tile"):
        raise RuntimeError(f"no candidate for {row} is without a flaw on sm_{capability}")
    return found or [_NO_ONE_TILE]


def _is_near(choice: Tiles, other: Tiles) -> bool:
    """Whether at most one side of the tile is doubled or halved."""
    steps = (abs(math.log2(a / b)) for a, b in zip(choice[:2], other[:2], strict=True))
    return other.block_m > 0 and sum(steps) <= 1


def _milliseconds(row: Row, choice: Tiles) -> float:
    with _precision(tf32=False):
        calls = launches(row, choice, "cuda")
    elapsed = triton.testing.do_bench(lambda: [call() for call in calls], warmup=5, rep=25, return_mode="median")
    return elapsed / choice.block_m if row.kernel.endswith("one_tile") else elapsed


def main(
    kernel: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(KERNELS)}; all by default.")] = None,
    width: Annotated[list[int] | None, typer.Option(help=f"Widths of a head; {WIDTHS} by default.")] = None,
    capability: Annotated[int | None, typer.Option(help="Choose without timing, for a GPU such as 86 or 90.")] = None,
    workers: Annotated[int, typer.Option(help="Processes that compile.")] = os.cpu_count() or 1,
) -> None:
    is_timed = capability is None
    if capability is None:
        if not torch.cuda.is_available():
            raise typer.BadParameter(
                "there is no GPU to time on, so name one to compile for", param_hint="--capability"
            )
        capability = device.card(torch.device("cuda", torch.cuda.current_device())).capability
    elif capability not in loop_cost.TENSOR_FLOP:
        known = ", ".join(map(str, loop_cost.TENSOR_FLOP))
        raise typer.BadParameter(f"cycles are estimated for {known}; got {capability}", param_hint="--capability")
    if unknown := set(kernel or ()) - set(KERNELS):
        raise typer.BadParameter(f"expected any of {', '.join(KERNELS)}; got {sorted(unknown)}", param_hint="--kernel")
    if min(width or WIDTHS) < 1:
        raise typer.BadParameter(f"a width must be positive; got {width}", param_hint="--width")
    rows = [row for row in table_rows(capability, sorted(width or WIDTHS)) if row.kernel in (kernel or KERNELS)]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        shortlists = pool.map(functools.partial(shortlist, capability=capability, is_timed=is_timed), rows)
        if is_timed:  # time on a quiet machine
            shortlists = iter(list(shortlists))
        for (name, dtype), results in itertools.groupby(zip(rows, shortlists, strict=True), lambda x: x[0][:2]):
            entries = {row.width: _fastest(row, choices) for row, choices in results}
            print(f'    ("{name}", "{_tier(capability)}", {dtype.itemsize}): {_as_in_table(entries)},', flush=True)


def _fastest(row: Row, choices: list[Tiles]) -> Tiles:
    return choices[0] if len(choices) == 1 else min(choices, key=functools.partial(_milliseconds, row))


def _as_in_table(entries: dict[int, Tiles]) -> dict[int, tuple[int, ...]]:
    """Neighbouring widths with equal tiles share one entry."""
    runs = itertools.groupby(entries, entries.__getitem__)
    return {max(widths): tuple(size for size in choice if size is not None) for choice, widths in runs}


if __name__ == "__main__":
    typer.run(main)
