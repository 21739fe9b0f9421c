"""Finds the rows of `pointattn.kernels.gpu.tiles.TABLE`, and prints them in that table's form.

python -m pointattn.profiling.tune                   time the candidates on this GPU
python -m pointattn.profiling.tune --capability 90   no GPU: step down from the table while that saves instructions
"""

import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any, NamedTuple
from unittest import mock

import torch
import triton
import typer
from torch import Tensor

from pointattn.kernels.gpu import device, offline, tiles
from pointattn.kernels.gpu.tiles import WIDTHS, Tiles
from pointattn.ops import attention, channel, supertokens
from pointattn.position import MAX_HIDDEN_UNITS
from pointattn.scores import Scores

KERNELS = tuple(dict.fromkeys(kernel for kernel, _, _ in tiles.TABLE))
_SPILL_COST = 3  # further instructions that a spilled register's load or store counts for
_NO_ONE_TILE = Tiles(0, 64, 4, 2)


class Row(NamedTuple):
    kernel: str
    dtype: torch.dtype
    width: int


def candidates(row: Row) -> list[Tiles]:
    """From the most promising down."""
    if row.kernel == "gram":
        shapes = [(32, 128, 4)] if row.width == 32 else [(128, 64, 8), (128, 32, 8), (64, 64, 4), (64, 32, 4)]
        shapes = [shape for shape in [*shapes, (32, 64, 4)] if shape[0] <= row.width]
    elif row.kernel == "mix":
        shapes = [shape for shape in [(128, 128, 8), (128, 64, 4), (64, 64, 4), (128, 32, 4)] if shape[1] <= row.width]
    elif row.kernel.endswith("one_tile"):
        shapes = [(128, 64, 4), (64, 64, 4), (64, 32, 4), (32, 32, 4)]
    else:
        shapes = [
            (128, 64, 8),
            (64, 64, 4),
            (128, 32, 8),
            (64, 32, 4),
            (128, 16, 8),
            (64, 16, 4),
            (32, 32, 8),
            (32, 16, 8),
            (16, 16, 4),
        ]
    return [Tiles(*shape, stages) for shape in shapes for stages in (3, 2, 1)]


def launches(row: Row, choice: Tiles | None, on: str, heaviest: bool = False) -> list[Callable[[], None]]:
    """The launches that a row's workload makes with some tiles, or with the table's own, ready to be repeated."""
    recorded: list[Callable[[], None]] = []
    launch, looked_up = device.launch, [""]

    class Table(dict[Any, Any]):
        def __getitem__(self, key: Any) -> Any:
            looked_up[0] = key[0]
            return [choice] * len(WIDTHS) if choice and key[0] == row.kernel else super().__getitem__(key)

    def record(*arguments: Any, **options: Any) -> None:
        if looked_up[0] == row.kernel:
            recorded.append(functools.partial(launch, *arguments, **options))
        if on == "cuda":  # later kernels read what this one writes
            launch(*arguments, **options)

    with mock.patch.object(tiles, "TABLE", Table(tiles.TABLE)), mock.patch.object(device, "launch", record):
        _run_workload(row, on, heaviest)
    return recorded


def _run_workload(row: Row, on: str, heaviest: bool) -> None:
    clouds, points = (16, 4096) if on == "cuda" else (1, 256)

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
        if heaviest:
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


def compile_row(row: Row, choice: Tiles | None, capability: int, heaviest: bool = False) -> list[Any]:
    """A row's kernels, built for a GPU that need not be there."""
    with offline.compiling_for(capability) as compiled:
        for launch in launches(row, choice, "cpu", heaviest):
            launch()
    return compiled


def _cost(row: Row, choice: Tiles, capability: int) -> tuple[float, bool]:
    """The main loop's instructions for each score, and whether it hardly spills."""
    loop = offline.main_loop(compile_row(row, choice, capability)[0])
    spills = sum(name in ("LDL", "STL") for name in loop)
    return (len(loop) + _SPILL_COST * spills) * choice.warps / (choice.block_m * choice.block_n), spills <= len(
        loop
    ) / 20


def _shortlist(row: Row, capability: int, is_timed: bool) -> list[Tiles]:
    """Every candidate that fits the tier's shared memory; or, untimed, the one with the fewest instructions a score."""
    tier = tiles.tier(device.Card(capability, 0))
    limit = device.SHARED_BYTES[90 if tier == "large" else 86]

    def fits(choice: Tiles) -> bool:
        return all(kernel.metadata.shared <= limit for kernel in compile_row(row, choice, capability, heaviest=True))

    choices = candidates(row)
    if is_timed:
        choices = list(filter(fits, choices))
        for choice in choices:
            compile_row(row, choice, capability)  # into the cache on disk
        if row.kernel.endswith("one_tile"):  # spilling, it would lose to the path for many tokens
            choices = [choice for choice in choices if _cost(row, choice, capability)[1]]
        return choices or [_NO_ONE_TILE]
    current = Tiles(*tiles.TABLE[row.kernel, tier, row.dtype.itemsize][WIDTHS.index(row.width)])
    costs: dict[Tiles, float] = {}
    # Only a timing can justify a step up from the table.
    for choice in choices[choices.index(current) :] if current in choices else []:
        if any(tried[:3] == choice[:3] for tried in costs) or not fits(choice):
            continue
        costs[choice], hardly_spills = _cost(row, choice, capability)
        if hardly_spills or len(costs) == 3:
            break
    return [min(costs, key=costs.__getitem__, default=_NO_ONE_TILE)]


def _milliseconds(row: Row, choice: Tiles) -> float:
    calls = launches(row, choice, "cuda")
    elapsed = triton.testing.do_bench(lambda: [call() for call in calls], warmup=5, rep=25, return_mode="median")
    return elapsed / choice.block_m if row.kernel.endswith("one_tile") else elapsed


def main(
    kernel: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(KERNELS)}; all by default.")] = None,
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
    if unknown := set(kernel or ()) - set(KERNELS):
        raise typer.BadParameter(f"expected any of {', '.join(KERNELS)}; got {sorted(unknown)}", param_hint="--kernel")
    rows = [Row(*row) for row in itertools.product(kernel or KERNELS, (torch.bfloat16, torch.float32), WIDTHS)]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        shortlists = pool.map(functools.partial(_shortlist, capability=capability, is_timed=is_timed), rows)
        if is_timed:  # time on a quiet machine
            shortlists = iter(list(shortlists))
        line = []
        for row, shortlist in zip(rows, shortlists, strict=True):
            best = shortlist[0] if len(shortlist) == 1 else min(shortlist, key=functools.partial(_milliseconds, row))
            line.append(tuple(best))
            if row.width == WIDTHS[-1]:
                print(
                    f'    ("{row.kernel}", "{tiles.tier(device.Card(capability, 0))}", {row.dtype.itemsize}): {line},',
                    flush=True,
                )
                line = []


if __name__ == "__main__":
    typer.run(main)
