"""Compiles attention kernels for an absent GPU and prints what they need, as JSON. It must run uninterpreted."""

import itertools
import json
import sys
from unittest import mock

import torch
import triton

from pointattn import use_backend
from pointattn.kernels.gpu import loop_cost, offline, relaunch, triton_internals
from pointattn.kernels.gpu.tiles import Tiles
from pointattn.profiling import tune
from tests.parity import OPERATORS, Sizes
from tests.support import DTYPES


def on_cpu(problem, dtype):
    return problem.with_inputs(**{name: x.cpu() for name, x in problem.to(dtype).inputs.items()})


def needs(kernel, capability):
    code = triton_internals.ptx(kernel)
    facts = {"name": kernel.name, "flaw": tune.flaw(kernel, capability)}
    if kernel.name == "_backward":
        facts["barriers"] = loop_cost.main_loop(kernel).barriers
    facts["tensor memory"] = triton_internals.tensor_memory_columns(kernel)
    return facts | {word: word in code for word in ("atom.", "mma", "wgmma", "cp.async.cg", "cvt.rna.tf32")}


def table(capability, is_whole):
    """The needs of the heaviest kernels of the table's entries.

    By default those are all entries for 16 bits, whose products on sm_90 run on while the loop continues.
    """
    rows = tune.table_rows(capability)
    if is_whole:
        builds = {row: tune.heaviest_builds(row, None, capability) for row in rows}
    else:
        rows = [row for row in rows if row.dtype == torch.bfloat16 and row.entry(capability).block_m]
        builds = {row: tune.compile_row(row, None, capability, heaviest=True) for row in rows}
    return {str(row): [needs(x, capability) for x in builds[row]] for row in rows if row.entry(capability).block_m}


def operators(capability, is_whole):
    """Every kernel, or just the engine's, on a pack whose width fills no tile."""
    calls = [("point with biases", 5)]
    if is_whole:
        calls = [("weighted, softmax", 5), ("channel, unit norm", 5), ("hard pooling", 5), ("hard pooling", 200)]
    with offline.compiling_for(capability) as compiled, use_backend("triton"):
        for operator, queries in calls:
            on_cpu(OPERATORS[operator](Sizes([3000], queries, dim=40)), torch.bfloat16).run()
    return [needs(kernel, capability) for kernel in {kernel.hash: kernel for kernel in compiled}.values()]


def loops():
    """Some main loops on sm_90, and what the tuner makes of tiles with and without a flaw."""
    bias, presplit, plain, one_tile, tf32 = (
        tune.Row("backward_queries", torch.bfloat16, 64),
        tune.Row("backward_queries_presplit", torch.float32, 64),
        tune.Row("backward_queries_plain", torch.bfloat16, 64),
        tune.Row("pool_backward_one_tile", torch.bfloat16, 64),
        tune.Row("gram", torch.float32, 32),
    )

    def counts(row):
        loop = loop_cost.main_loop(tune.compile_row(row, None, 90)[0])
        return {"barriers": loop.barriers, "shuffles": loop.count("SHFL"), "spills": loop.spills}

    with mock.patch.object(tune, "candidates", return_value=[Tiles(64, 32, 4, 3), one_tile.entry(90)]):
        kept = tune.shortlist(one_tile, 90, is_timed=True)
    with mock.patch.object(tune, "candidates", return_value=[plain.entry(90)._replace(registers=None)]):
        chosen = tune.shortlist(plain, 90, is_timed=False)
    # So few registers leave ptxas no room for the operands of several products at once.
    starved = tune.compile_row(tune.Row("backward_keys_plain", torch.bfloat16, 32), Tiles(128, 64, 8, 3, 96), 90)
    return {
        "bias": counts(bias),
        "presplit": counts(presplit),
        "capped": counts(plain),
        "racing": tune.flaw(tune.compile_row(one_tile, Tiles(64, 32, 4, 3), 90)[0], 90),
        "kept": kept,
        "chosen": chosen,
        "starved": tune.flaw(starved[0], 90),
        "tf32": needs(tune.compile_row(tf32, None, 90, tf32=True)[0], 90),
    }


def variants(problems):
    """For each launch, our key and the one that Triton would compile for. Nothing is compiled."""
    pairs, launch = [], relaunch.run

    def note_ours(kernel, programs, device, arguments, options):
        pairs.append([relaunch.variant_key(kernel, arguments, options)])
        launch(kernel, programs, device, arguments, options)

    def note_tritons(key, fn, **_):
        pairs[-1].append((fn.name, str(key)))
        return True

    with (
        mock.patch.object(relaunch, "run", note_ours),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note_tritons),
        offline.compiling_for(90),
        use_backend("triton"),
    ):
        for problem in problems:
            problem.run()
    return {tuple(pair) for pair in pairs}


def new_sizes():
    """How many kernels a first sweep of N compiles, and how many more a second."""

    def sweep(sizes):
        for points, name, is_packed in itertools.product(sizes, OPERATORS, (False, True)):
            lengths = [points // 3, points - points // 3] if is_packed else points
            queries = lengths if name.startswith("point") else 50
            yield on_cpu(OPERATORS[name](Sizes(lengths, queries, heads=3, dim=18)), torch.float16)

    first, second = ({key for _, key in variants(sweep(sizes))} for sizes in ([1000, 1200], [1201, 1280, 1399, 9000]))
    return [len(first), len(second - first)]


def relaunch_keys():
    """How many variants Triton tells apart, how many we do, and how many pairs of both there are."""

    def problems():
        for name, dim, heads, shift, dtype in itertools.product(OPERATORS, (1, 16, 18), (1, 16), (0, 1), DTYPES[:2]):
            problem = on_cpu(OPERATORS[name](Sizes(points=dim + 15, heads=heads, dim=dim)), dtype)
            for moved in ("k", "v"):
                x = problem.inputs[moved]
                yield problem.with_inputs(**{moved: x.new_empty(x.numel() + shift)[shift:].view_as(x)})

    pairs = variants(problems())
    return [len({key for _, key in pairs}), len({key for key, _ in pairs}), len(pairs)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
